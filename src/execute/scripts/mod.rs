//! Scripts and functions.
//!
//! Nodes keep their own script caches, so the [`Store`] remembers bodies for those that lack one.
//! Each body is read once, for its [`profile`], and a call that cannot give the right result is
//! refused by its [`verdict`]. Where keys are not stored under their own names, or the text does not
//! settle what a script calls, it runs behind a prelude: see `prelude.lua` and [`wrapping`].

mod cache;
mod functions;
mod in_multi;
mod kill;
mod libraries;
mod lua;
mod prelude;
mod profile;
mod refusals;
mod run;
mod shared;
mod store;
mod verdict;
mod wrapping;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memchr::memmem;

pub use in_multi::{Bodies, approve_digests, fetch_bodies, missing_body};
pub use run::{Finding, claims_not_to_have_run, retry, run, verify};
pub use store::Store;
pub use wrapping::is_guarded;

use self::lua::{Code, split_shebang};
use self::profile::{Profile, ProfileCell};
use self::store::{Digest, Script, hex, parse_digest};
use self::verdict::Run;
use self::wrapping::{FIRST_KEY, marked_digest};
use super::names::{stored_args, without_stored_prefixes};
use super::{Caller, Context};
use crate::cluster::{Link, Query};
use crate::command::{self, Call, Command, Kind, Scripting, Wide};
use crate::keyspace::is_reserved;
use crate::resp::{Reply, Request, RequestBuf};

/// How long a node is waited for when a command can do without its answer.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);

/// As Redis and as Valkey say it.
const NO_SCRIPT: [&[u8]; 2] =
    [b"-NOSCRIPT No matching script. Please use EVAL.\r\n", b"-NOSCRIPT No matching script.\r\n"];

/// Reading a longer one would keep a worker from its other clients.
const LONG_SCRIPT: usize = 4096;
const MEMORY_TO_READ_A_BYTE: usize = 100;

const EVAL: Kind = Kind::Script(command::Script::Eval);
const EVALSHA: Kind = Kind::Script(command::Script::EvalSha);
const FCALL: Kind = Kind::Script(command::Script::Function);

/// Turns a client's EVAL, EVALSHA or FCALL into the one for the cluster, and remembers its body.
pub fn prepare(context: &Context, call: Call) -> Result<Call, Reply> {
    let (request, store) = (call.view(), &context.services().scripts);
    // The server rejects a wrong key count before it looks at the script.
    if request.integer(FIRST_KEY - 1) != Some(call.key_positions.len() as i64) {
        return Ok(call);
    }
    if call.command.kind == FCALL {
        return libraries::check(context, &call).map(|()| call);
    }
    let (names, db, commands) = (context.names(), context.db, context.commands());
    let is_plain = names.is_identity(db);
    let script = match parse_digest(request.arg(1)) {
        _ if call.command.kind == EVAL => store.add_evaluated(request.arg(1)),
        Some(digest) => match store.get(digest) {
            Some(script) => script,
            None if is_plain => return Ok(call),
            None => {
                let home = Run::new(context, &call, &Profile::default()).home;
                return Ok(wrapping::wrap(names, db, &call, &home, digest, None));
            }
        },
        None => {
            return Ok(Call::new(call.command, RequestBuf::new(&stored_args(names, db, &call))));
        }
    };
    let profile = script.profile(commands);
    let may_reach_own_keys = || profile.has_undeclared_keys && request.args().any(is_reserved);
    if is_plain && !profile.needs_prelude && !may_reach_own_keys() {
        return Ok(call);
    }
    let run = Run::new(context, &call, &profile);
    run.check_script().map_err(|objection| objection.refuse(context, &call))?;
    if is_plain && call.command.kind == EVAL && script.is_yet_to_be_shared() {
        // Only this tells the other proxies what its digest stands for.
        let (context, script) = (context.clone(), script.clone());
        tokio::task::spawn_local(async move {
            shared::save(&context, shared::Origin::Evaluated, &script).await
        });
    }
    if is_plain && !run.needs_prelude() && !may_reach_own_keys() {
        drop(run);
        return Ok(call);
    }
    let wrapped = store.wrapped(&script, commands);
    let name = hex(&wrapped.digest);
    let sent = if call.command.kind == EVAL { &wrapped.text[..] } else { &name };
    Ok(wrapping::wrap(names, db, &call, &run.home, script.digest, Some(sent)))
}

/// Whether [`look_up`] must come before [`prepare`], or before a command is queued.
pub fn is_unfamiliar(context: &Context, command: &Command, request: Request<'_>) -> bool {
    let store = &context.services().scripts;
    match command.kind {
        EVALSHA => parse_digest(request.arg(1)).is_some_and(|digest| {
            store.get(digest).is_none() && !(context.has_plain_names() && store.is_foreign(digest))
        }),
        EVAL => {
            request.arg(1).len() > LONG_SCRIPT && store.get(store::digest(request.arg(1))).is_none()
        }
        FCALL => context.db == 0 && !store.libraries.is_up_to_date(request.arg(1)),
        kind => kind == Kind::Wide(Wide::Scripting(Scripting::LoadScript)),
    }
}

/// Finds the code of an unfamiliar call, which may have been loaded by another way.
pub async fn look_up(context: &Context, call: &Call) {
    let (store, request) = (&context.services().scripts, call.view());
    if call.command.kind == FCALL {
        store.libraries.refresh(context, request.arg(1)).await;
    } else if call.command.kind == EVAL {
        read_ahead(context, store.add_evaluated(request.arg(1))).await;
    } else if call.command.kind != EVALSHA {
        // The rest of a transaction is prepared before its SCRIPT LOAD has run.
        let (load, commands) = (call.request.clone(), context.commands().clone());
        let needs_prelude = move || {
            let code = || Code::read(split_shebang(load.view().arg(2)).1);
            ProfileCell::default().get(&commands, code).needs_prelude
        };
        if aside_if_long(context, request.arg(2).len(), needs_prelude).await {
            store.add_evaluated(request.arg(2));
        }
    } else if let Some(digest) = digest_of(call)
        && shared::fetch(context, digest).await.is_none()
        && context.has_plain_names()
        && cache::fetch_from_nodes(context, digest).await.is_none()
    {
        store.set_foreign(digest, true);
    }
}

/// Has a script read, and wrapped if it may need that, so that its calls find this done.
async fn read_ahead(context: &Context, script: Arc<Script>) {
    let (services, commands) = (context.executor.services.clone(), context.commands().clone());
    let is_mapped = !context.has_plain_names();
    aside_if_long(context, script.text.len(), move || {
        if script.profile(&commands).needs_prelude || is_mapped {
            services.scripts.wrapped(&script, &commands);
        }
    })
    .await;
}

async fn aside_if_long<T: Send + 'static>(
    context: &Context,
    length: usize,
    read: impl FnOnce() -> T + Send + 'static,
) -> T {
    if length <= LONG_SCRIPT {
        return read();
    }
    let _room = context.services().budget.reserve(length * MEMORY_TO_READ_A_BYTE).await;
    super::aside(read).await
}

/// Whether a prepared call may use keys that it does not declare. A node that is importing their
/// slot would take those that it does not have yet for missing.
pub fn needs_whole_slot(context: &Context, call: &Call) -> bool {
    !call.key_positions.is_empty() && may_use_undeclared_keys(context, call)
}

pub fn may_use_undeclared_keys(context: &Context, call: &Call) -> bool {
    matches!(call.command.kind, Kind::Script(_))
        && profile_of(context, call).is_none_or(|profile| profile.has_undeclared_keys)
}

/// Of the code that a prepared call runs, if that is known.
fn profile_of(context: &Context, call: &Call) -> Option<Arc<Profile>> {
    let (store, commands) = (&context.services().scripts, context.commands());
    match call.command.kind {
        FCALL => store.libraries.profile(call.view().arg(1), commands),
        _ => Some(store.get(clients_digest(call.view()))?.profile(commands)),
    }
}

/// The background work of one process.
pub async fn spread_functions(caller: Caller) {
    tokio::join!(functions::spread(&caller), shared::keep_heeding_flushes(&caller));
}

/// A prepared call as its client wrote it, but for the names of its keys, if it has the prelude.
pub fn without_prelude(context: &Context, call: &Call) -> Option<Call> {
    let digest =
        marked_digest(call.view()).filter(|_| [EVAL, EVALSHA].contains(&call.command.kind))?;
    let (script, name) = (context.services().scripts.get(digest), hex(&digest));
    let mut args = wrapping::without_additions(call.view())?;
    args[1] = match &script {
        Some(script) if call.command.kind == EVAL => &script.text,
        _ => &name,
    };
    Some(Call::new(call.command, RequestBuf::new(&args)))
}

/// The digest that a prepared EVALSHA names.
fn digest_of(call: &Call) -> Option<Digest> {
    (call.command.kind == EVALSHA).then(|| parse_digest(call.view().arg(1)))?
}

/// Loads the script of a prepared EVALSHA if the link has not carried it since the last SCRIPT
/// FLUSH. That spares a NOSCRIPT, which later requests could overtake. Returns whether it did; the
/// node may deny it.
pub fn send_body_ahead(context: &Context, call: &Call, link: &Link) -> bool {
    let store = &context.services().scripts;
    let Some(mut digest) = digest_of(call) else { return false };
    if store.get(marked_digest(call.view()).unwrap_or(digest)).is_none() {
        return false;
    }
    digest.iter_mut().zip(store.flushes().to_le_bytes()).for_each(|(byte, salt)| *byte ^= salt);
    let script = link.meets_script(digest).then(|| body_of(context, call.view())).flatten();
    let load = |script: Arc<Script>| Query::read(&[b"SCRIPT", &b"LOAD"[..], &script.text]);
    script.map(|script| drop(link.call(&load(script), false, false))).is_some()
}

/// A prepared EVALSHA as an EVAL, if the body is known. For a node that may lack it.
pub fn with_body(context: &Context, call: &Call) -> Option<RequestBuf> {
    let script = (call.command.kind == EVALSHA).then(|| body_of(context, call.view()))??;
    let name = if call.command.flags.read_only_script { "EVAL_RO" } else { "EVAL" };
    Some(with_start(call.view(), name, &script.text))
}

/// A prepared EVAL or EVALSHA as an EVALSHA of `script`.
fn by_digest(call: &Call, script: &Script) -> RequestBuf {
    let name = if call.command.flags.read_only_script { "EVALSHA_RO" } else { "EVALSHA" };
    with_start(call.view(), name, &hex(&script.digest))
}

/// The script that a node needs for a prepared request.
fn body_of(context: &Context, request: Request<'_>) -> Option<Arc<Script>> {
    let store = &context.services().scripts;
    let script = store.get(clients_digest(request))?;
    Some(match marked_digest(request) {
        Some(_) => store.wrapped(&script, context.commands()),
        None => script,
    })
}

/// The digest by which the client knows the script of a prepared EVAL or EVALSHA.
fn clients_digest(request: Request<'_>) -> Digest {
    let named = marked_digest(request).or_else(|| parse_digest(request.arg(1)));
    named.unwrap_or_else(|| store::digest(request.arg(1)))
}

fn with_start(request: Request<'_>, name: &str, script: &[u8]) -> RequestBuf {
    let args = [name.as_bytes(), script].into_iter().chain(request.args().skip(2));
    RequestBuf::new(&args.collect::<Vec<_>>())
}

/// `None` if the reply needs no change, which must be quick to find out.
#[inline]
pub fn amend(caller: &Caller, request: &[u8], reply: &[u8]) -> Option<Reply> {
    reply.starts_with(b"-").then(|| amend_error(&caller.context(), request, reply))?
}

#[cold]
fn amend_error(context: &Context, request: &[u8], error: &[u8]) -> Option<Reply> {
    let request = RequestBuf::decode(Bytes::copy_from_slice(request))?;
    let request = request.view();
    if NO_SCRIPT.contains(&error) {
        context.services().scripts.unknown.inc();
        // The client will load it next, perhaps through another proxy.
        context.services().scripts.set_foreign(clients_digest(request), false);
    }
    let has = |phrase: &str| memmem::find(error, phrase.as_bytes()).is_some();
    if ["Error compiling script", " shebang", "find scripting engine"].into_iter().any(has) {
        context.services().scripts.forget_evaluated(clients_digest(request));
    }
    let explained = refusals::explain(context, request, error);
    let Some(own) = marked_digest(request).as_ref().map(hex) else {
        return explained.map(Reply::from_raw);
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
pub async fn administer(context: &Context, subcommand: Scripting, call: &Call) -> Reply {
    let result = match subcommand {
        Scripting::LoadScript => cache::load(context, call.view().arg(2)).await,
        Scripting::ScriptExists => cache::exists(context, call).await,
        Scripting::FlushScripts => cache::flush(context, call).await,
        Scripting::ShowScript => cache::show(context, call).await,
        Scripting::Kill => kill::kill(context, call).await,
        Scripting::Stats => kill::stats(context, call).await,
        Scripting::ReadLibraries => functions::read(context, call).await,
        Scripting::LoadLibrary | Scripting::RestoreLibraries | Scripting::RemoveLibraries => {
            functions::change(context, call).await
        }
    };
    result.unwrap_or_else(|error| error)
}
