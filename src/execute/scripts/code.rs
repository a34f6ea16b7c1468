//! The code that a call names, for `keyspace.atomic`, which puts a text of its own around it.

use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem;

use super::analysis::Analysis;
use super::check::Check;
use super::digest::{hex, parse_digest};
use super::lua::split_shebang;
use super::prepared::{Body, analysis_of};
use super::run::{NO_FUNCTION, NO_SCRIPT};
use super::store::Script;
use super::wrapping::{EVAL, FCALL};
use super::{in_cluster, reading};
use crate::command::{Call, Kind};
use crate::execute::context::Context;
use crate::resp::Reply;

pub struct Code {
    /// What an error calls it: its digest, or the function's name.
    pub name: String,
    /// The script, or the function's library.
    pub text: Bytes,
    /// Those of a function.
    pub flags: Vec<String>,
    analysis: Option<Arc<Analysis>>,
    script: Option<Arc<Script>>,
}

impl Code {
    /// Takes a client's call, and fails as a server that lacks its code does.
    pub fn of(context: &Context, call: &Call) -> Result<Self, Reply> {
        if call.command.kind == FCALL {
            let function = context.services().scripts.libraries.get(call.view().arg(1));
            let function = function.ok_or(Reply::fixed(NO_FUNCTION))?;
            return Ok(Self {
                name: String::from_utf8_lossy(&function.name).into(),
                text: function.library.clone(),
                flags: function.flags.clone(),
                analysis: function.analysis.load_full(),
                script: None,
            });
        }
        let script = script_of(context, call).ok_or_else(|| no_script(context))?;
        Ok(Self {
            name: String::from_utf8_lossy(&hex(&script.digest)).into(),
            text: script.text.clone(),
            flags: Vec::new(),
            analysis: Some(script.analysis.load_full()),
            script: Some(script),
        })
    }

    /// The text without `return redis.call(...)`, which would lose the line of an error.
    pub fn traceable(&self) -> Vec<u8> {
        let ((shebang, text), mut copied) = (split_shebang(&self.text), 0);
        let mut traceable = shebang.to_vec();
        for &at in self.analysis.iter().flat_map(|analysis| &analysis.tail_calls) {
            traceable.extend_from_slice(&text[std::mem::replace(&mut copied, at)..at]);
            traceable.extend_from_slice(b" nil or");
        }
        traceable.extend_from_slice(&text[copied..]);
        traceable
    }

    pub fn has_undeclared_keys(&self) -> bool {
        self.analysis.as_ref().is_none_or(|analysis| analysis.has_undeclared_keys)
    }

    /// Whether the proxy cannot read it as Lua. It may still be Lua with other text around it.
    pub fn is_unreadable(&self) -> bool {
        self.analysis.as_ref().is_some_and(|analysis| analysis.is_unreadable)
    }

    /// For a script that a server has rejected.
    pub fn forget(&self, context: &Context) {
        self.script.iter().for_each(|it| context.services().scripts.forget_evaluated(it.digest));
    }
}

fn no_script(context: &Context) -> Reply {
    context.services().scripts.unknown.inc();
    Reply::fixed(NO_SCRIPT[usize::from(context.facts().is_valkey())])
}

/// No node gets the text of an EVAL as it is, so the store and the other proxies must learn it here.
fn script_of(context: &Context, call: &Call) -> Option<Arc<Script>> {
    if call.command.kind != EVAL {
        return context.services().scripts.get(parse_digest(call.view().arg(1))?);
    }
    let script = reading::read_now(context, call.view().arg(1));
    reading::keep(context, &script);
    if !script.analysis.load().is_unreadable && script.is_yet_to_be_shared() {
        let (context, script) = (context.clone(), script.clone());
        tokio::task::spawn_local(async move {
            in_cluster::save(&context, in_cluster::Origin::Evaluated, &script).await
        });
    }
    Some(script)
}

/// Whether a client's call may use a key that it does not declare, and that begins with one of
/// `prefixes`. Only its text and its arguments can tell.
pub fn may_build<'a>(
    context: &Context,
    call: &Call,
    mut prefixes: impl Iterator<Item = &'a [u8]>,
) -> bool {
    let text = match call.command.kind {
        FCALL => context
            .services()
            .scripts
            .libraries
            .get(call.view().arg(1))
            .map(|it| it.library.clone()),
        EVAL => {
            let script = reading::read_now(context, call.view().arg(1));
            reading::keep(context, &script);
            Some(script.text.clone())
        }
        _ => script_of(context, call).map(|script| script.text.clone()),
    };
    let words = || call.view().args().skip(2).chain(text.as_deref());
    analysis_of(context, call).is_none_or(|analysis| analysis.has_undeclared_keys)
        && prefixes.any(|prefix| words().any(|word| memmem::find(word, prefix).is_some()))
}

/// Whether a client's call may use an undeclared key outside the slot of its declared ones, or one
/// whose start does not suit.
pub fn may_stray(context: &Context, call: &Call, suits: impl Fn(&[u8]) -> bool) -> bool {
    matches!(call.command.kind, Kind::Script(_))
        && analysis_of(context, call).is_none_or(|analysis| {
            analysis.has_undeclared_keys && !Check::new(context, call, &analysis).stays_home(suits)
        })
}

/// The prefixes of the atomic keys, unless a client's call declares such a key and so has its lock.
pub(super) fn out_of_bounds<'a>(context: &'a Context, call: &Call) -> Vec<&'a [u8]> {
    let (atomic, db) = (context.snapshot.atomic(), context.db);
    let is_guarded = |key| context.is_covered(&atomic.guarded, db, key);
    match atomic.agreed.is_empty() || call.keys().any(is_guarded) {
        true => Vec::new(),
        false => atomic.agreed.prefixes_in(db).collect(),
    }
}

pub(super) fn may_reach(
    context: &Context,
    call: &Call,
    analysis: &Analysis,
    prefixes: &[&[u8]],
) -> bool {
    analysis.has_undeclared_keys && Check::new(context, call, analysis).may_reach(prefixes)
}

/// Whether a client's call declares no atomic key, and its text does not rule out that it uses one.
pub fn may_reach_atomic_keys(context: &Context, call: &Call) -> bool {
    let prefixes = out_of_bounds(context, call);
    !prefixes.is_empty()
        && analysis_of(context, call).is_some_and(|it| may_reach(context, call, &it, &prefixes))
}

/// The text that a node needs for a prepared call.
pub fn text_for_node(context: &Context, call: &Call) -> Result<Vec<u8>, Reply> {
    match call.command.kind {
        EVAL => Ok(call.view().arg(1).into()),
        _ => Ok(Body::of(context, call.view()).ok_or_else(|| no_script(context))?.text().into()),
    }
}
