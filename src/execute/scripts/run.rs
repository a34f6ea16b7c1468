//! Runs a script or function once, and supplies what its node turns out to lack.
//!
//! A script can return any error, also one that reads as if it had not run. So such an error is
//! only a claim, and is believed if the node says the same to a request that can do nothing.

use std::rc::Rc;

use super::in_multi::fetch_bodies;
use super::prepared::{Body, needs_whole_slot};
use super::wrapping::{EVAL, EVALSHA, FCALL, FIRST_KEY};
use super::{cache, functions, in_cluster};
use crate::cluster::{Failure, Gateway, Outcome, Query, Reason, Refusal, Retry, Target};
use crate::command::{Call, Command, Kind};
use crate::execute::{Context, slot_for};
use crate::keyspace::{Slot, own_key};
use crate::resp::{Reply, Request, RequestBuf};

/// As Redis and as Valkey say it.
pub const NO_SCRIPT: [&[u8]; 2] =
    [b"-NOSCRIPT No matching script. Please use EVAL.\r\n", b"-NOSCRIPT No matching script.\r\n"];
pub const NO_FUNCTION: &[u8] = b"-ERR Function not found\r\n";

/// What stands behind a script's reply.
pub enum Finding {
    Ran(Reply),
    /// The node lacks the script or function, or takes no body from this user.
    Missing(Reply),
    Refused(Refusal),
}

/// Whether a reply reads as if its script had not run, so that it must be [`verify`]ed.
#[inline]
pub fn claims_not_to_have_run(command: &Command, reply: &[u8]) -> bool {
    reply.starts_with(b"-")
        && matches!(command.kind, Kind::Script(_))
        && (NO_SCRIPT.contains(&reply)
            || reply == NO_FUNCTION
            || forbids_bodies(reply)
            || Reason::in_reply(reply).is_some())
}

/// Whether an argument reads like the refusal of a migrating slot. A script that deletes one of its
/// keys there and returns that text makes the node say the same, so no later check can tell. Such a
/// call is [`run`] only once the node accepts its keys, and its reply is believed.
pub fn may_echo_a_migration(request: Request<'_>) -> bool {
    request.args().any(is_about_migration)
}

fn is_about_migration(text: &[u8]) -> bool {
    text.starts_with(b"ASK ") || text.starts_with(b"TRYAGAIN Multiple keys")
}

/// A user may be allowed EVALSHA but not EVAL.
fn forbids_bodies(reply: &[u8]) -> bool {
    let endings: [&[u8]; 2] = [b" run the 'eval' command\r\n", b" run the 'eval_ro' command\r\n"];
    reply.starts_with(b"-NOPERM ") && endings.iter().any(|ending| reply.ends_with(ending))
}

/// Checks the reply of `target` to `call`. Call it at once, while the node's state is the same.
pub async fn verify(context: &Context, target: &Target, call: &Call, reply: Reply) -> Finding {
    let (kind, text, name) = (call.command.kind, &reply.raw()[..], call.view().arg(1));
    let ask_as_proxy = async |args: &[&[u8]]| {
        context.plain_gateway().try_ask(&target.node, &Query::read(args)).await
    };
    let is_missing = if let Some(reason) = Reason::in_reply(text) {
        if reply.is_error_of("READONLY") || reply.is_error_of("MASTERDOWN") {
            let role = ask_as_proxy(&[b"HELLO"]).await.ok().and_then(|it| it.field("role"));
            if role.is_none_or(|role| role.text() != "master") {
                return Finding::Refused(Refusal { node: target.node.clone(), reason });
            }
        } else if names_slot_of(call, &reason, &reply)
            && let Err(refusal) = rehearse(context, target, call).await.or_refusal(&target.node)
            && can_follow(&reason, &refusal.reason)
        {
            return Finding::Refused(refusal);
        }
        false
    } else if kind == EVAL && forbids_bodies(text) {
        !matches!(rehearse(context, target, call).await, Outcome::Replied(it) if it != reply)
    } else if kind == EVALSHA && NO_SCRIPT.contains(&text) {
        let answer = ask_as_proxy(&[b"SCRIPT", b"EXISTS", name]).await;
        !answer.is_ok_and(|answer| answer.raw() == "*1\r\n:1\r\n")
    } else if kind == FCALL && text == NO_FUNCTION {
        !ask_as_proxy(&[b"FUNCTION", b"LIST"]).await.is_ok_and(|list| lists_function(&list, name))
    } else {
        false
    };
    if is_missing { Finding::Missing(reply) } else { Finding::Ran(reply) }
}

/// The same command on the same keys, so that it needs the same rights and meets the same
/// redirects, with an empty script or a name that none has.
async fn rehearse(context: &Context, target: &Target, call: &Call) -> Outcome {
    let args = call.view().args().take(FIRST_KEY + call.key_positions.len());
    let mut args: Vec<_> = args.collect();
    args[1] = b"";
    context.gateway.ask(&target.node, &Query::read(&args), target.asking).await
}

fn names_slot_of(call: &Call, claim: &Reason, reply: &Reply) -> bool {
    let named = reply.text().split(' ').nth(1).and_then(|slot| slot.parse().ok());
    !matches!(claim, Reason::Moved(_) | Reason::Ask(_)) || named.is_some() && named == call.slot()
}

/// Whether a node that has said `claim` can say `later` a moment after.
fn can_follow(claim: &Reason, later: &Reason) -> bool {
    !matches!((claim, later), (Reason::Unavailable(_), Reason::Ask(_) | Reason::TryAgain))
}

fn lists_function(libraries: &Reply, name: &[u8]) -> bool {
    let functions = libraries.elements().filter_map(|library| library.field("functions"));
    let mut names = functions.flat_map(|list| list.elements()).filter_map(|it| it.field("name"));
    names.any(|listed| listed.as_bytes().is_some_and(|listed| listed.eq_ignore_ascii_case(name)))
}

/// Runs a prepared call of one slot, supplying what the node lacks.
pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (store, request) = (&context.services().scripts, call.view());
    let send = async |request: RequestBuf| {
        let command = context.commands().find(request.view());
        let sent = Call::new(command.unwrap_or(call.command), request);
        send(context, call, &sent).await
    };
    if call.command.kind == EVALSHA {
        in_cluster::heed_flush(context).await;
    }
    // Another client may supply a script between its NOSCRIPT and the check, so none is risked.
    fetch_bodies(context, std::iter::once(call)).await;
    let with_body = (call.command.kind == EVALSHA).then(|| Body::of(context, request)).flatten();
    let with_body = with_body.map(|body| body.as_eval(call));
    store.resends.inc_by(u64::from(with_body.is_some()));
    let missing = match send(with_body.unwrap_or_else(|| call.request.clone())).await? {
        Ok(reply) => return Ok(reply),
        Err(missing) => missing,
    };
    let again = if call.command.kind == FCALL {
        functions::supply_slot(context, slot_for(context, call)).await.then(|| call.request.clone())
    } else if let Some(body) = Body::of(context, request) {
        // The user may not send bodies. That of a forbidden EVAL is in the store too, and must
        // not get to run this way.
        if store.was_loaded(body.script.digest) {
            cache::load_everywhere(&context.own_gateway(), body.text().into()).await;
            Some(body.as_evalsha(call))
        } else {
            (call.command.kind == EVALSHA).then(|| call.request.clone())
        }
    } else {
        None
    };
    send(again.ok_or(missing)?).await?
}

/// The way to a slot. If all of it is needed, this waits for a migration that is known of.
pub async fn retry(
    context: &Context,
    slot: Slot,
    needs_whole_slot: bool,
) -> Result<Retry, Failure> {
    let by = |gateway: &Rc<Gateway>| {
        let mut retry = Retry::new(gateway, slot);
        retry.needs_whole_slot = needs_whole_slot;
        retry
    };
    if needs_whole_slot && context.cluster().is_migrating(slot) {
        // The source serves the keys that it still has, but not one that never exists.
        let (gateway, missing) = (context.own_gateway(), own_key(slot, "scripts", b"missing"));
        gateway.run_with(by(&gateway), &Query::read(&[&b"EXISTS"[..], &missing])).await?;
    }
    Ok(by(&context.gateway))
}

fn is_echo(call: &Call, error: &[u8]) -> bool {
    is_about_migration(error) && call.view().args().any(|arg| arg == error.trim_ascii_end())
}

/// The reply to `call`, which stands for `original`, or the error by which the node says what it
/// lacks.
async fn send(
    context: &Context,
    original: &Call,
    call: &Call,
) -> Result<Result<Reply, Reply>, Failure> {
    let query = Query::from(call);
    let slot = slot_for(context, call);
    let mut retry = retry(context, slot, needs_whole_slot(context, original)).await?;
    loop {
        let target = retry.target().await?;
        // An obstacle can be gone before a claim is checked, so the script waits until it is.
        match rehearse(context, &target, original).await.or_refusal(&target.node) {
            Err(refusal) => {
                retry.absorb(refusal).await?;
                continue;
            }
            // An EVAL must not stand in for an EVALSHA that is denied.
            Ok(reply) if original.command.kind == EVALSHA && reply.is_error_of("NOPERM") => {
                return Ok(Ok(reply));
            }
            Ok(_) => {}
        }
        let finding = match retry.attempt(&target, &query, true).await? {
            Ok(reply) if reply.is_error() && is_echo(original, &reply.raw()[1..]) => {
                Finding::Ran(reply)
            }
            Ok(reply) => verify(context, &target, call, reply).await,
            Err(refusal) => Finding::Refused(refusal),
        };
        match finding {
            Finding::Ran(reply) => return Ok(Ok(reply)),
            Finding::Missing(reply) => return Ok(Err(reply)),
            Finding::Refused(refusal) => retry.absorb(refusal).await?,
        }
    }
}
