//! Runs a script or function, and supplies what its node turns out to lack.

use super::{
    EVAL, EVALSHA, FCALL, NO_SCRIPT, body_of, by_digest, cache, clients_digest, fetch_bodies,
    functions, with_body,
};
use crate::cluster::Unit;
use crate::command::{Call, Command};
use crate::execute::{Context, slot_for};
use crate::resp::{Reply, RequestBuf};

/// Whether a reply says that the node lacks the script or function, so that nothing ran and
/// [`run`] may do better.
#[inline]
pub fn was_missing(command: &Command, reply: &[u8]) -> bool {
    // Whole phrases, and only where a node says them: a script that did run can return any error.
    match command.kind {
        _ if !reply.starts_with(b"-") => false,
        EVAL => forbids_bodies(reply),
        EVALSHA => NO_SCRIPT.contains(&reply) || forbids_bodies(reply),
        FCALL => reply == b"-ERR Function not found\r\n",
        _ => false,
    }
}

/// A user may be allowed EVALSHA but not EVAL.
fn forbids_bodies(reply: &[u8]) -> bool {
    let endings: [&[u8]; 2] = [b" run the 'eval' command\r\n", b" run the 'eval_ro' command\r\n"];
    reply.starts_with(b"-NOPERM ") && endings.iter().any(|ending| reply.ends_with(ending))
}

/// Runs a prepared call of one slot, supplying what the node lacks.
pub async fn run(context: &Context, call: &Call) -> Reply {
    let slot = slot_for(context, call);
    let send = async |request: &RequestBuf| {
        let unit = Unit { bytes: request.raw().clone(), ..Unit::from(call) };
        context.gateway.run(slot, &unit).await.unwrap_or_else(Reply::from)
    };
    let missing = send(&call.request).await;
    if !was_missing(call.command, missing.raw()) {
        return missing;
    }
    if call.command.kind == FCALL {
        let may_have_arrived = functions::supply_slot(context, slot).await;
        return if may_have_arrived { send(&call.request).await } else { missing };
    }
    let (store, request) = (&context.services().scripts, call.view());
    let digest = clients_digest(request);
    if call.command.kind == EVALSHA {
        fetch_bodies(context, std::iter::once(call)).await;
        let Some(request) = with_body(context, call) else { return missing };
        store.resends.inc();
        let reply = send(&request).await;
        if !forbids_bodies(reply.raw()) {
            return reply;
        }
    }
    // The user may not send bodies. That of a forbidden EVAL is in the store too, and must not get
    // to run this way.
    let Some(script) = body_of(context, request).filter(|_| store.was_loaded(digest)) else {
        return missing;
    };
    cache::load_everywhere(&context.own_gateway(), &script.text).await;
    send(&by_digest(call, &script)).await
}
