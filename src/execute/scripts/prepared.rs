//! What a call of a script runs once it has been prepared, and other forms to send it in.

use std::borrow::Cow;
use std::sync::Arc;

use super::analysis::Analysis;
use super::digest::{Digest, hex, parse_digest};
use super::store::Script;
use super::wrapping::{EVAL, EVALSHA, FCALL, marked_digest, without_additions};
use crate::cluster::{Link, Query};
use crate::command::{Call, Kind};
use crate::execute::Context;
use crate::resp::{Request, RequestBuf};

/// Whether a call may use keys that it does not declare. A node that is importing their slot would
/// take those that it does not have yet for missing.
pub fn needs_whole_slot(context: &Context, call: &Call) -> bool {
    !call.key_positions.is_empty() && may_use_undeclared_keys(context, call)
}

pub fn may_use_undeclared_keys(context: &Context, call: &Call) -> bool {
    matches!(call.command.kind, Kind::Script(_))
        && analysis_of(context, call).is_none_or(|analysis| analysis.has_undeclared_keys)
}

pub fn analysis_of(context: &Context, call: &Call) -> Option<Arc<Analysis>> {
    match call.command.kind {
        FCALL => context.services().scripts.libraries.get(call.view().arg(1))?.analysis.load_full(),
        _ => Some(script_of(context, call.view())?.analysis.load_full()),
    }
}

/// The client's own script.
pub fn script_of(context: &Context, request: Request<'_>) -> Option<Arc<Script>> {
    let store = &context.services().scripts;
    named_digest(request).map_or_else(|| store.find(request.arg(1)), |digest| store.get(digest))
}

/// The digest by which the client knows the script, if the request has it.
pub fn named_digest(request: Request<'_>) -> Option<Digest> {
    marked_digest(request).or_else(|| parse_digest(request.arg(1)))
}

/// The script that a node needs for a request.
pub struct Body {
    pub script: Arc<Script>,
    /// Present if the script has the prelude before it.
    wrapped_by: Option<Arc<Analysis>>,
}

impl Body {
    pub fn of(context: &Context, request: Request<'_>) -> Option<Self> {
        let script = script_of(context, request)?;
        let wrapped_by = marked_digest(request).map(|_| script.analysis.load_full());
        Some(Self { script, wrapped_by })
    }

    pub fn digest(&self) -> Digest {
        let script = &self.script;
        self.wrapped_by.as_ref().map_or(script.digest, |it| it.wrapped_digest(&script.text))
    }

    pub fn text(&self) -> Cow<'_, [u8]> {
        let text = &self.script.text[..];
        self.wrapped_by.as_ref().map_or(text.into(), |it| it.edits.apply(text).into())
    }

    pub fn as_eval(&self, call: &Call) -> RequestBuf {
        with_start(call, ["EVAL", "EVAL_RO"], &self.text())
    }

    pub fn as_evalsha(&self, call: &Call) -> RequestBuf {
        with_start(call, ["EVALSHA", "EVALSHA_RO"], &hex(&self.digest()))
    }
}

fn with_start(call: &Call, names: [&str; 2], script: &[u8]) -> RequestBuf {
    let name = names[usize::from(call.command.flags.read_only_script)].as_bytes();
    RequestBuf::new(&Vec::from_iter([name, script].into_iter().chain(call.view().args().skip(2))))
}

/// The call as its client wrote it, but for the names of its keys, if it has the prelude.
pub fn without_prelude(context: &Context, call: &Call) -> Option<Call> {
    let digest =
        marked_digest(call.view()).filter(|_| [EVAL, EVALSHA].contains(&call.command.kind))?;
    let (script, name) = (context.services().scripts.get(digest), hex(&digest));
    let mut args = without_additions(call.view())?;
    args[1] = match &script {
        Some(script) if call.command.kind == EVAL => &script.text,
        _ => &name,
    };
    Some(Call::new(call.command, RequestBuf::new(&args)))
}

/// Loads the script of an EVALSHA if the link has not carried it since the last SCRIPT FLUSH. That
/// spares a NOSCRIPT, which later requests could overtake. Returns whether it did; the node may
/// deny it.
pub fn send_body_ahead(context: &Context, call: &Call, link: &Link) -> bool {
    let digest = (call.command.kind == EVALSHA).then(|| parse_digest(call.view().arg(1))).flatten();
    let Some(mut digest) = digest else { return false };
    let Some(body) = Body::of(context, call.view()) else { return false };
    let flushes = context.services().scripts.flushes();
    digest.iter_mut().zip(flushes.to_le_bytes()).for_each(|(byte, salt)| *byte ^= salt);
    let is_new = link.meets_script(digest);
    if is_new {
        drop(link.call(&Query::read(&[b"SCRIPT", &b"LOAD"[..], &body.text()]), false, false));
    }
    is_new
}
