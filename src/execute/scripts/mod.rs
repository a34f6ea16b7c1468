//! Scripts and functions.
//!
//! Nodes keep their own script caches, so the [`Store`] remembers bodies for those that lack one.
//! Each body is read once, for its [`analysis`], and a call that cannot give the right result is
//! refused by [`check`]. Where keys are not stored under their own names, or the text does not
//! settle what a script calls, it runs behind a prelude: see `prelude.lua` and [`wrapping`]. A
//! script that only hands its KEYS to commands needs none.

mod analysis;
mod cache;
mod check;
mod code;
mod digest;
mod functions;
mod handover;
mod in_cluster;
mod in_multi;
mod kill;
mod libraries;
mod lua;
mod prelude;
mod prepared;
mod reading;
mod refusals;
mod run;
mod store;
mod wrapping;

use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem;

use self::analysis::Analysis;
use self::check::Check;
use self::digest::{hex, parse_digest};
use self::reading::is_outdated;
use self::store::{LONG_SCRIPT, Script};
use self::wrapping::{EVAL, EVALSHA, FCALL, FIRST_KEY, marked_digest};
use super::checks::from_own_lua;
use super::names::{stored_args, without_stored_prefixes};
use super::{Caller, Context, across, unsupported};
use crate::command::{Call, Command, Kind, Scripting, Wide};
use crate::keyspace::is_reserved;
use crate::resp::{Reply, Request, RequestBuf};

pub use code::{Code, may_build, may_reach_atomic_keys, may_stray, text_for_node};
pub use handover::Handover;
pub use in_multi::{Bodies, approve_digests, fetch_bodies, missing_body};
pub use prepared::{may_use_undeclared_keys, needs_whole_slot, send_body_ahead, without_prelude};
pub use run::{Finding, claims_not_to_have_run, may_echo_a_migration, retry, run, verify};
pub use store::Store;
pub use wrapping::is_guarded;

/// Turns a client's EVAL, EVALSHA or FCALL into the one for the cluster, and remembers its body.
pub fn prepare(context: &Context, call: Call) -> Result<Call, Reply> {
    let (request, store) = (call.view(), &context.services().scripts);
    // The server rejects a wrong key count before it looks at the script.
    if request.integer(FIRST_KEY - 1) != Some(call.key_positions.len() as i64) {
        return Ok(call);
    }
    across::note_together(context, call.keys());
    if call.command.kind == FCALL {
        return check_function(context, &call).map(|()| call);
    }
    let (names, db, is_plain) = (context.names(), context.db, context.has_plain_names());
    let mut atomic = code::out_of_bounds(context, &call);
    let script = match parse_digest(request.arg(1)) {
        _ if call.command.kind == EVAL => {
            let script = reading::read_now(context, request.arg(1));
            reading::keep(context, &script);
            script
        }
        Some(digest) => match store.get(digest) {
            Some(script) => script,
            None if is_plain && atomic.is_empty() => return Ok(call),
            None => {
                let home = Check::new(context, &call, &Analysis::default()).home;
                return Ok(wrapping::wrap(names, db, &call, &home, digest, None, &atomic));
            }
        },
        None => return Ok(with_stored_keys(context, call)),
    };
    let analysis = script.analysis.load_full();
    let may_reach_own_keys = || analysis.has_undeclared_keys && request.args().any(is_reserved);
    if !atomic.is_empty() && !code::may_reach(context, &call, &analysis, &atomic) {
        atomic.clear();
    }
    let may_go_bare = is_plain && atomic.is_empty();
    if may_go_bare && !analysis.needs_prelude && !may_reach_own_keys() {
        return Ok(call);
    }
    // An argument that reads like the mark would make it pass for a wrapped call.
    if !is_plain && analysis.takes_stored_names && marked_digest(request).is_none() {
        return Ok(with_stored_keys(context, call));
    }
    let run = Check::new(context, &call, &analysis);
    run.check_script().map_err(|violation| violation.refuse(context, &call))?;
    if is_plain && call.command.kind == EVAL && script.is_yet_to_be_shared() {
        // Only this tells the other proxies what its digest stands for.
        let (context, script) = (context.clone(), script.clone());
        tokio::task::spawn_local(async move {
            in_cluster::save(&context, in_cluster::Origin::Evaluated, &script).await
        });
    }
    if may_go_bare && !run.needs_prelude() && !may_reach_own_keys() {
        drop(run);
        return Ok(call);
    }
    let sent = match call.command.kind {
        EVAL => analysis.edits.apply(&script.text),
        _ => hex(&analysis.wrapped_digest(&script.text)).into(),
    };
    Ok(wrapping::wrap(names, db, &call, &run.home, script.digest, Some(&sent), &atomic))
}

fn with_stored_keys(context: &Context, call: Call) -> Call {
    let request = RequestBuf::new(&stored_args(context.names(), context.db, &call));
    Call { request, ..call }
}

/// Fails if a client's FCALL could get a wrong answer.
fn check_function(context: &Context, call: &Call) -> Result<(), Reply> {
    let is_plain = |key| context.names().pin_of(context.db, key).is_none();
    let has_plain_keys =
        context.db == 0 && !call.key_positions.is_empty() && call.keys().all(is_plain);
    if !context.has_plain_names() && !has_plain_keys {
        return Err(unsupported(
            call.command,
            "a function cannot be given the names that a numbered database or keyspace.pins \
             store keys under; use EVAL, or declare only unpinned keys of database 0",
        ));
    }
    let analysis = prepared::analysis_of(context, call).filter(|it| it.has_undeclared_keys);
    let result = analysis.map_or(Ok(()), |it| Check::new(context, call, &it).check_function());
    result.map_err(|violation| violation.refuse(context, call))
}

/// Whether [`look_up`] must come before [`prepare`], or before a command is queued.
pub fn is_unfamiliar(context: &Context, command: &Command, request: Request<'_>) -> bool {
    let (store, name) = (&context.services().scripts, request.arg(1));
    let needs_reading = |script: Arc<Script>| is_outdated(context, &script.analysis.load());
    match command.kind {
        EVALSHA => parse_digest(name).is_some_and(|digest| {
            let may_be_found = || cache::needs_bodies(context) || !store.is_foreign(digest);
            store.get(digest).map_or_else(may_be_found, needs_reading)
        }),
        EVAL => store.find(name).map_or(name.len() > LONG_SCRIPT, needs_reading),
        FCALL => {
            (context.db == 0 || context.snapshot.has_guards)
                && (!store.libraries.is_up_to_date(name)
                    || unread_function(context, name).is_some())
        }
        kind => kind == Kind::Wide(Wide::Scripting(Scripting::LoadScript)),
    }
}

fn unread_function(context: &Context, name: &[u8]) -> Option<Arc<libraries::Function>> {
    let function = context.services().scripts.libraries.get(name);
    function.filter(|it| it.analysis.load().as_ref().is_none_or(|it| is_outdated(context, it)))
}

/// Finds and reads the code of an unfamiliar call, which may have been loaded by another way.
/// Keep the result until the call has run, or a long script may have to be read again.
pub async fn look_up(context: &Context, call: &Call) -> Option<Arc<Script>> {
    let (store, name) = (&context.services().scripts, call.view().arg(1));
    let read = async |index| {
        reading::read(context, call.request.raw().slice_ref(call.view().arg(index))).await
    };
    match call.command.kind {
        EVAL => return Some(read(1).await).inspect(|script| reading::keep(context, script)),
        EVALSHA => {
            let digest = parse_digest(name)?;
            if let Some(script) = store.get(digest) {
                reading::read(context, script.text.clone()).await;
            } else if in_cluster::fetch(context, digest).await.is_none()
                && context.has_plain_names()
                && cache::fetch_from_nodes(context, digest).await.is_none()
            {
                store.set_foreign(digest, true);
            }
        }
        FCALL => {
            store.libraries.refresh(name, functions::list(context)).await;
            while let Some(function) = unread_function(context, name) {
                reading::read_function(context, function).await;
            }
        }
        _ => {
            let script = read(2).await;
            // The rest of a transaction is prepared before its SCRIPT LOAD has run.
            if script.analysis.load().needs_prelude {
                reading::keep(context, &script);
            }
            return Some(script);
        }
    }
    None
}

/// The background work of one process.
pub async fn spread_functions(caller: Caller) {
    tokio::join!(functions::spread(&caller), in_cluster::keep_heeding_flushes(&caller));
}

/// `None` if the reply needs no change, which must be quick to find out.
#[inline]
pub fn amend(caller: &Caller, request: &[u8], reply: &[u8]) -> Option<Reply> {
    reply
        .starts_with(b"-")
        .then(|| amend_error(&caller.context(), request, reply))?
        .map(from_own_lua)
}

#[cold]
fn amend_error(context: &Context, request: &[u8], error: &[u8]) -> Option<Reply> {
    let request = RequestBuf::decode(Bytes::copy_from_slice(request))?;
    let (request, store) = (request.view(), &context.services().scripts);
    if run::NO_SCRIPT.contains(&error) {
        store.unknown.inc();
        // The client will load it next, perhaps through another proxy.
        prepared::named_digest(request).inspect(|digest| store.set_foreign(*digest, false));
    }
    let has = |phrase: &str| memmem::find(error, phrase.as_bytes()).is_some();
    if ["Error compiling script", " shebang", "find scripting engine"].into_iter().any(has) {
        prepared::script_of(context, request)
            .inspect(|script| store.forget_evaluated(script.digest));
    }
    let explained = refusals::explain(context, request, error);
    let Some(own) = marked_digest(request).as_ref().map(hex) else {
        let unmapped = || without_stored_prefixes(error).filter(|_| !context.has_plain_names());
        return explained.or_else(unmapped).map(Reply::from_raw);
    };
    let mut error =
        explained.or_else(|| without_stored_prefixes(error)).unwrap_or_else(|| error.to_vec());
    const BEFORE_DIGEST: &[u8] = b" script: ";
    if let Some(start) = memmem::rfind(&error, BEFORE_DIGEST).map(|at| at + BEFORE_DIGEST.len())
        && let Some(digest) = error.get_mut(start..start + own.len())
        && parse_digest(digest).is_some()
    {
        digest.copy_from_slice(&own);
    }
    Some(Reply::from_raw(error))
}

/// The subcommands of SCRIPT and FUNCTION.
pub async fn administer(
    context: &Context,
    subcommand: Scripting,
    call: &Call,
) -> Result<Reply, Reply> {
    match subcommand {
        Scripting::LoadScript => cache::load(context, call).await,
        Scripting::ScriptExists => cache::exists(context, call).await,
        Scripting::FlushScripts => cache::flush(context, call).await,
        Scripting::ShowScript => cache::show(context, call).await,
        Scripting::Kill => kill::kill(context, call).await,
        Scripting::Stats => kill::stats(context, call).await,
        Scripting::ReadLibraries => functions::read(context, call).await,
        Scripting::LoadLibrary | Scripting::RestoreLibraries | Scripting::RemoveLibraries => {
            functions::change(context, call).await
        }
    }
}
