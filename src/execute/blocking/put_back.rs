//! Undoes a pop whose client has left.

use crate::cluster::Unit;
use crate::command::Call;
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

/// Moves `ARGV[1]` back from `KEYS[2]` to `KEYS[1]`, unless someone has taken it meanwhile.
const MOVE_BACK: &str = "redis.call('LLEN', KEYS[1]) \
    if redis.call('LREM', KEYS[2], ARGV[2], ARGV[1]) == 1 then \
    redis.call(ARGV[3], KEYS[1], ARGV[1]) end";

/// Returns what `reply` took to where it came from. `call` is a list or sorted-set pop, blocking
/// or not, whose reply names the key, or a move within one slot. Anything else is left as it is:
/// entries read for a consumer group stay pending, so they are not lost.
pub async fn put_back(context: &Context, call: &Call, reply: &Reply) {
    let Some(args) = undoing(call, reply) else { return };
    let key = if args[0] == b"EVAL" { &args[3] } else { &args[1] };
    // The client's user may be allowed to pop only.
    if let Err(error) = context.own_gateway().try_run(slot_of(key), &Unit::write(&args)).await {
        tracing::warn!(
            "what {} took from {} for a client that had left was not put back: {}",
            call.command.name,
            key.escape_ascii(),
            error.text()
        );
    }
}

fn undoing(call: &Call, reply: &Reply) -> Option<Vec<Vec<u8>>> {
    if reply.is_error() || reply.is_null() {
        return None;
    }
    let request = call.view();
    let push = |left: bool| if left { "LPUSH" } else { "RPUSH" };
    let move_back = |from_left: bool, to_left: bool| {
        let (element, search) = (reply.as_bytes()?, if to_left { "1" } else { "-1" });
        let start = [b"EVAL", MOVE_BACK.as_bytes(), b"2", request.arg(1), request.arg(2), element];
        let args = start.into_iter().chain([search, push(from_left)].map(str::as_bytes));
        (!call.spans_slots()).then(|| args.map(Vec::from).collect())
    };
    let (key, taken) = match call.command.name.as_str() {
        "blmove" => return move_back(request.is(3, "left"), request.is(4, "left")),
        "brpoplpush" => return move_back(false, true),
        _ => {
            let mut strings = strings_of(reply).into_iter();
            (strings.next()?, strings)
        }
    };
    // The last element popped goes back first, and a score goes before its member.
    let (name, option) = match call.command.name.as_str() {
        "blpop" => (push(true), None),
        "brpop" => (push(false), None),
        "lmpop" | "blmpop" => {
            (push(request.is(call.key_positions.last()?.index + 1, "left")), None)
        }
        // A member that was added again meanwhile keeps its newer score.
        "bzpopmin" | "bzpopmax" | "zmpop" | "bzmpop" => ("ZADD", Some("NX".into())),
        _ => return None,
    };
    Some([name.into(), key].into_iter().chain(option).chain(taken.rev()).collect())
}

/// The strings and numbers of a reply, at any depth, in order.
fn strings_of(reply: &Reply) -> Vec<Vec<u8>> {
    match reply.as_bytes() {
        Some(string) => vec![string.into()],
        None => reply.elements().flat_map(|element| strings_of(&element)).collect(),
    }
}
