//! Scripts and functions.
//!
//! Nodes keep their own script caches, so the [`Store`] remembers bodies for those that lack one.
//! Where keys are not stored under their own names, a script runs behind a prelude that maps the
//! names it uses: see `prelude.lua` and [`wrapping`].

mod cache;
mod functions;
mod in_multi;
mod kill;
mod prelude;
mod run;
mod shared;
mod store;
mod tail_calls;
mod wrapping;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memchr::memmem;

pub use functions::spread_functions;
pub use in_multi::{Bodies, fetch_bodies, missing_body};
pub use run::{Finding, claims_not_to_have_run, run, verify};
pub use store::Store;
pub use wrapping::is_guarded;

use self::store::{Digest, Script, hex, parse_digest};
use self::wrapping::{FIRST_KEY, marked_digest};
use super::names::{stored_args, without_stored_prefixes};
use super::{Context, refusal};
use crate::cluster::Link;
use crate::command::{self, Call, Kind};
use crate::resp::{Reply, Request, RequestBuf};

/// How long a node is waited for when a command can do without its answer.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);

/// As Redis and as Valkey say it.
const NO_SCRIPT: [&[u8]; 2] =
    [b"-NOSCRIPT No matching script. Please use EVAL.\r\n", b"-NOSCRIPT No matching script.\r\n"];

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
    let evaluated = (call.command.kind == EVAL).then(|| store.add_evaluated(request.arg(1)));
    let (names, db) = (context.names(), context.db);
    if names.is_identity(db) {
        return Ok(call);
    }
    if call.command.kind == FCALL {
        let is_plain = |key| names.pin_of(db, key).is_none();
        if db == 0 && !call.key_positions.is_empty() && call.keys().all(is_plain) {
            return Ok(call);
        }
        return Err(refusal(
            call.command,
            "a function cannot be given the names that a numbered database or keyspace.pins \
             store keys under; use EVAL, or declare only unpinned keys of database 0",
        ));
    }
    let commands = &context.cluster().view().commands;
    if let Some(script) = evaluated {
        let wrapped = store.wrapped(&script, commands);
        return Ok(wrapping::wrap(names, db, &call, script.digest, Some(&wrapped.text)));
    }
    let Some(digest) = parse_digest(request.arg(1)) else {
        return Ok(Call::new(call.command, RequestBuf::new(&stored_args(names, db, &call))));
    };
    let wrapped = store.get(digest).map(|script| hex(&store.wrapped(&script, commands).digest));
    Ok(wrapping::wrap(names, db, &call, digest, wrapped.as_ref().map(|hex| &hex[..])))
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

/// [`with_body`], if the link has not carried the script since the last SCRIPT FLUSH. Sending it
/// unasked spares a NOSCRIPT, which the client's later requests could overtake.
pub fn with_body_if_new(context: &Context, call: &Call, link: &Link) -> Option<RequestBuf> {
    let (store, mut digest) = (&context.services().scripts, digest_of(call)?);
    store.get(marked_digest(call.view()).unwrap_or(digest))?;
    digest.iter_mut().zip(store.flushes().to_le_bytes()).for_each(|(byte, salt)| *byte ^= salt);
    link.meets_script(digest).then(|| with_body(context, call))?
}

/// A prepared EVALSHA as an EVAL, if the body is known. For a node that may lack it.
pub fn with_body(context: &Context, call: &Call) -> Option<RequestBuf> {
    let script = (call.command.kind == EVALSHA).then(|| body_of(context, call.view()))??;
    let name = if call.command.name.ends_with("_ro") { "EVAL_RO" } else { "EVAL" };
    Some(with_start(call.view(), name, &script.text))
}

/// A prepared EVAL or EVALSHA as an EVALSHA of `script`.
fn by_digest(call: &Call, script: &Script) -> RequestBuf {
    let name = if call.command.name.ends_with("_ro") { "EVALSHA_RO" } else { "EVALSHA" };
    with_start(call.view(), name, &hex(&script.digest))
}

/// The script that a node needs for a prepared request.
fn body_of(context: &Context, request: Request<'_>) -> Option<Arc<Script>> {
    let store = &context.services().scripts;
    let script = store.get(clients_digest(request))?;
    Some(match marked_digest(request) {
        Some(_) => store.wrapped(&script, &context.cluster().view().commands),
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
pub fn amend(context: &Context, request: &[u8], reply: &[u8]) -> Option<Reply> {
    reply.starts_with(b"-").then(|| amend_error(context, request, reply))?
}

#[cold]
fn amend_error(context: &Context, request: &[u8], error: &[u8]) -> Option<Reply> {
    let request = RequestBuf::decode(Bytes::copy_from_slice(request))?;
    let request = request.view();
    if NO_SCRIPT.contains(&error) {
        context.services().scripts.unknown.inc();
    }
    let has = |phrase: &str| memmem::find(error, phrase.as_bytes()).is_some();
    if ["Error compiling script", " shebang", "find scripting engine"].into_iter().any(has) {
        context.services().scripts.forget_evaluated(clients_digest(request));
    }
    let own = hex(&marked_digest(request)?);
    let mut error = without_stored_prefixes(error).unwrap_or_else(|| error.to_vec());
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
pub async fn administer(context: &Context, call: &Call) -> Reply {
    let result = match call.command.name.as_str() {
        "script|load" => cache::load(context, call.view().arg(2)).await,
        "script|exists" => cache::exists(context, call).await,
        "script|flush" => cache::flush(context, call).await,
        "script|show" => cache::show(context, call).await,
        "script|kill" | "function|kill" => kill::kill(context, call).await,
        "function|stats" => kill::stats(context, call).await,
        "function|list" | "function|dump" => functions::read(context, call).await,
        "function|load" | "function|restore" | "function|delete" | "function|flush" => {
            functions::change(context, call).await
        }
        _ => Err(refusal(call.command, "it is not known which nodes it concerns")),
    };
    result.unwrap_or_else(|error| error)
}
