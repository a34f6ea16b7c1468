//! Undoes a pop whose client has left.

use crate::cluster::{Query, Waited};
use crate::command::{Call, End};
use crate::execute::Context;
use crate::execute::across::{STRANDED_SECONDS, stranded_key};
use crate::keyspace::{quoted, slot_of};
use crate::resp::Reply;

/// Moves `ARGV[1]` back from `KEYS[2]` to `KEYS[1]`, unless someone has taken it meanwhile. LLEN
/// fails first if the source has become another type.
const MOVE_BACK: &str = "redis.call('LLEN', KEYS[1]) \
    if redis.call('LREM', KEYS[2], ARGV[2], ARGV[1]) == 1 then \
    redis.call(ARGV[3], KEYS[1], ARGV[1]) end";

/// Gives `KEYS[1]` the values that follow the command `ARGV[1]`. A full node allows a pop, but a
/// push only from a script. A member that was added again meanwhile keeps its newer score.
const ADD_BACK: &str = "#!lua flags=allow-oom\n\
    if ARGV[1] == 'ZADD' then \
    for i = 2, #ARGV, 2 do redis.call('ZADD', KEYS[1], 'NX', ARGV[i], ARGV[i + 1]) end \
    else for i = 2, #ARGV do redis.call(ARGV[1], KEYS[1], ARGV[i]) end end";

/// Returns what `reply` took to where it came from. `call` is a list or sorted-set pop, blocking
/// or not, whose reply names the key, or a move within one slot. Anything else is left as it is:
/// entries read for a consumer group stay pending, so they are not lost.
pub async fn put_back(context: &Context, call: &Call, reply: &Reply) {
    let Some(mut args) = undoing(call, reply) else { return };
    Waited::reset();
    let (key, gateway) = (args[3].clone(), context.own_gateway());
    // The client's user may be allowed to pop only.
    let Err(error) = gateway.try_run(slot_of(&key), &Query::write(&args)).await else { return };
    let what = format!("what {} took from {}", call.command.name, quoted(&key));
    // A move's element is safe in its destination.
    if args[1] == MOVE_BACK.as_bytes() {
        let error = error.text();
        return tracing::warn!("{what} for a client that had left was not moved back: {error}");
    }
    // The key's own slot may be what is wrong, so any will do.
    let slot = context.cluster().any_slot();
    let stranded = stranded_key(context, slot);
    args[1] = format!("{ADD_BACK} redis.call('EXPIRE', KEYS[1], {STRANDED_SECONDS})").into();
    args[3] = stranded.clone();
    let fate = match gateway.try_run(slot, &Query::write(&args)).await {
        Ok(_) => {
            format!("it is kept for a week under the key {} on the cluster", quoted(&stranded))
        }
        Err(error) => format!("nor could it be kept: {}", error.text()),
    };
    tracing::error!("{what} for a client that had left was not put back: {}; {fate}", error.text());
}

/// An EVAL whose first key is the one that was taken from.
fn undoing(call: &Call, reply: &Reply) -> Option<Vec<Vec<u8>>> {
    if reply.is_error() || reply.is_null() {
        return None;
    }
    if let Some([from, to]) = call.moved_ends().filter(|_| !call.spans_slots()) {
        let (request, search) = (call.view(), if to == End::Left { "1" } else { "-1" });
        let start = [b"EVAL", MOVE_BACK.as_bytes(), b"2", request.arg(1), request.arg(2)];
        let rest = [reply.as_bytes()?, search.as_bytes(), from.push().as_bytes()];
        return Some(start.into_iter().chain(rest).map(Vec::from).collect());
    }
    let (push, mut taken) = (call.popped_end()?.push(), strings_of(reply).into_iter());
    let start = ["EVAL".into(), ADD_BACK.into(), "1".into(), taken.next()?, push.into()];
    // The last element popped goes back first, and a score goes before its member.
    Some(start.into_iter().chain(taken.rev()).collect())
}

/// The strings and numbers of a reply, at any depth, in order.
fn strings_of(reply: &Reply) -> Vec<Vec<u8>> {
    match reply.as_bytes() {
        Some(string) => vec![string.into()],
        None => reply.elements().flat_map(|element| strings_of(&element)).collect(),
    }
}
