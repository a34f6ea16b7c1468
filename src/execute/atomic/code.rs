//! The text of the script that a call names.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;

use crate::command::{Call, Kind, Script};
use crate::execute::context::Context;
use crate::execute::scripts;
use crate::resp::Reply;

pub const FCALL: Kind = Kind::Script(Script::Function);

pub struct Code {
    /// What an error calls it: its digest, or the function's name.
    pub name: String,
    pub text: Bytes,
    /// The text without tail calls, which would lose the line of an error.
    pub traceable: Vec<u8>,
    /// Those of a function.
    pub flags: Vec<String>,
}

/// The text that a node needs for a prepared call.
pub fn text_for_node(context: &Context, call: &Call) -> Result<Bytes, Reply> {
    let request = match call.command.kind {
        Kind::Script(Script::Eval) => Some(call.request.clone()),
        _ => scripts::Bodies::default().request(context, 0, 0, call),
    };
    request.map(|it| it.raw().slice_ref(it.view().arg(1))).ok_or_else(|| {
        let advice = if context.facts().is_valkey() { "" } else { " Please use EVAL." };
        let error = Reply::error(format!("NOSCRIPT No matching script.{advice}"));
        scripts::amend(context, call.request.raw(), error.raw());
        error
    })
}

pub fn code_of(context: &Context, call: &Call) -> Result<Code, Reply> {
    let text = text_for_node(context, call)?;
    let name = super::commit::lua::digest_of(&text);
    Ok(Code { name, traceable: text.to_vec(), text, flags: Vec::new() })
}

pub fn mentions(context: &Context, call: &Call, word: &[u8]) -> bool {
    call.command.kind == Kind::Script(Script::EvalSha)
        && scripts::Bodies::default()
            .request(context, 0, 0, call)
            .is_some_and(|it| memchr::memmem::find(it.view().arg(1), word).is_some())
}

/// Keep the result until the call has run.
pub async fn make_known(context: &Context, call: &Call) -> Option<Arc<dyn Any>> {
    let is_due = call.command.kind == Kind::Script(Script::Eval)
        || scripts::is_unfamiliar(context, call.command, call.view());
    if is_due { Some(scripts::look_up(context, call).await?) } else { None }
}

pub fn forget_rejected(context: &Context, code: &Code, error: &Reply) {
    let request = crate::resp::RequestBuf::new(&[&b"EVAL"[..], &code.text, b"0"]);
    scripts::amend(context, request.raw(), error.raw());
}
