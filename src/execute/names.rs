//! Key names in requests and replies, between those that clients use and those that are stored.

use std::borrow::Cow;

use memchr::{memchr, memmem};

use super::{Context, across, reserved_name_error};
use crate::advice::{Member, Tie};
use crate::command::{AcrossSlots, Call, Command, KeyLayout, Kind, sort_options};
use crate::keyspace::{Names, RESERVED, is_reserved, parse_stored, slot_of};
use crate::resp::{Reply, Request, RequestBuf, RespWrite, split_aggregate, split_frame};

/// A request's arguments while some of them are being replaced.
pub(super) type Args<'a> = Vec<Cow<'a, [u8]>>;

/// Given every call that is not a script or `Local`, except plain keyed ones in a database whose
/// keys are stored under their own names. Calls without keys pass unchanged.
pub fn to_stored(context: &Context, call: Call) -> Result<Call, Reply> {
    if call.key_positions.is_empty() {
        return Ok(call);
    }
    let names = context.names();
    let request = match call.command.kind {
        Kind::BetweenDatabases if call.command.has_sole_key() => {
            return move_as_rename(context, &call);
        }
        Kind::BetweenDatabases => plain_copy(context, call.view())?,
        _ if call.command.keys == KeyLayout::Sort => sort_with_stored_patterns(context, &call)?,
        _ if names.is_identity(context.db) => return Ok(call),
        _ => RequestBuf::new(&stored_args(names, context.db, &call)),
    };
    Ok(Call { request, ..call })
}

/// The call on its keys' stored names, with nothing else checked or changed.
pub fn with_stored_keys(context: &Context, call: &Call) -> Call {
    let between = call.command.kind == Kind::BetweenDatabases;
    between.then(|| to_stored(context, call.clone()).ok()).flatten().unwrap_or_else(|| {
        let mut stored = call.clone();
        if !context.has_plain_names() {
            stored.request = RequestBuf::new(&stored_args(context.names(), context.db, call));
        }
        stored
    })
}

pub(super) fn stored_args<'a>(names: &Names, db: u32, call: &'a Call) -> Args<'a> {
    let request = call.view();
    let mut args: Args = request.args().map(Cow::Borrowed).collect();
    for key in &call.key_positions {
        args[key.index] = names.stored(db, request.arg(key.index));
    }
    args
}

fn move_as_rename(context: &Context, call: &Call) -> Result<Call, Reply> {
    let request = call.view();
    let target = database_at(context, request, 2)?;
    if request.arg_count() > 3 {
        return Err(Reply::syntax_error());
    }
    if target == context.db {
        return Err(Reply::error("ERR source and destination objects are the same"));
    }
    let rename = context.commands().named("renamenx");
    let rename =
        rename.ok_or_else(|| super::unsupported(call.command, "the servers lack RENAMENX"))?;
    let (names, key) = (context.names(), request.arg(1));
    let (from, to) = (names.stored(context.db, key), names.stored(target, key));
    Ok(Call::new(rename, RequestBuf::new(&[&b"RENAMENX"[..], &from, &to])))
}

fn plain_copy(context: &Context, request: Request<'_>) -> Result<RequestBuf, Reply> {
    let (mut target, mut replace) = (context.db, None);
    let mut options = 3..request.arg_count();
    while let Some(option) = options.next() {
        if request.is(option, "replace") {
            replace = Some(request.arg(option));
        } else if request.is(option, "db")
            && let Some(number) = options.next()
        {
            target = database_at(context, request, number)?;
        } else {
            return Err(Reply::syntax_error());
        }
    }
    let names = context.names();
    let (from, to) =
        (names.stored(context.db, request.arg(1)), names.stored(target, request.arg(2)));
    let args: Vec<_> = [request.arg(0), &from, &to].into_iter().chain(replace).collect();
    Ok(RequestBuf::new(&args))
}

fn database_at(context: &Context, request: Request<'_>, index: usize) -> Result<u32, Reply> {
    let number = request.integer(index).ok_or_else(Reply::not_an_integer)?;
    let number = i32::try_from(number).map_err(|_| {
        Reply::error("ERR value is out of range, value must between -2147483648 and 2147483647")
    })?;
    database_numbered(context, number.into())
}

pub fn database_numbered(context: &Context, number: i64) -> Result<u32, Reply> {
    let known = u32::try_from(number).ok().filter(|db| *db < context.databases());
    known.ok_or_else(|| Reply::error("ERR DB index is out of range"))
}

/// A pattern is passed on only if every name that it can form is in the slot of the sorted key.
fn sort_with_stored_patterns(context: &Context, call: &Call) -> Result<RequestBuf, Reply> {
    let (names, db, request) = (context.names(), context.db, call.view());
    let mut args = stored_args(names, db, call);
    for index in sort_options(request).patterns {
        let pattern = request.arg(index);
        let star = memchr(b'*', pattern);
        if star.is_none() && (pattern == b"#" || request.is(index - 1, "by")) {
            continue;
        }
        if is_reserved(pattern) {
            return Err(reserved_name_error());
        }
        let (start, rest) = pattern.split_at(star.unwrap_or(pattern.len()));
        let stored_start = names.stored(db, start);
        if !names.decides_slot(db, start) || slot_of(&stored_start) != slot_of(&args[1]) {
            let keys = [&args[1][..], &names.stored(db, pattern)];
            let members = call.keys().map(Member::key).chain([Member::start(start)]).collect();
            let remedy = across::remedy_for(context, Tie { db, members, ..Tie::default() });
            return Err(across::refuse_with(context, &call.command.name, &keys, &remedy));
        }
        args[index] = [&stored_start, rest].concat().into();
    }
    Ok(RequestBuf::new(&args))
}

/// `None` if the reply needs no change, which must be quick to find out.
#[inline]
pub fn to_original(command: &Command, reply: &[u8]) -> Option<Reply> {
    match (reply.first()?, command.across_slots) {
        (b'-', _) => original_error(command, reply),
        (b'*' | b'%', _) if command.flags.names_in_reply => {
            with_original_names(reply, usize::MAX, &|_, _| true)
        }
        (b'*', AcrossSlots::FirstOf) => with_original_names(reply, 1, &|_, index| index == 0),
        (b'%', AcrossSlots::Streams) => with_original_names(reply, 1, &|_, index| index % 2 == 0),
        // RESP2 has an array of pairs in place of a map.
        (b'*', AcrossSlots::Streams) => {
            with_original_names(reply, 2, &|left, index| left == 0 && index == 0)
        }
        _ => None,
    }
}

#[cold]
fn original_error(command: &Command, error: &[u8]) -> Option<Reply> {
    if command.kind == Kind::BetweenDatabases && error == b"-ERR no such key\r\n" {
        return Some(Reply::integer(0));
    }
    if command.keys == KeyLayout::Sort && memmem::find(error, b"denied in Cluster mode").is_some() {
        return Some(Reply::refusal(
            "this server version allows no BY or GET pattern for SORT in a cluster, \
             even within keyspace.pins; Redis 8 and Valkey 9 do",
        ));
    }
    without_stored_prefixes(error).map(Reply::from_raw)
}

/// A text with each stored name in it made the original one. `None` if it has no stored name.
pub fn without_stored_prefixes(text: &[u8]) -> Option<Vec<u8>> {
    let (mut plain, mut copied) = (Vec::new(), 0);
    for start in memmem::find_iter(text, RESERVED) {
        if start >= copied
            && let Some(length) = stored_prefix_length(&text[start..])
        {
            plain.extend_from_slice(&text[copied..start]);
            copied = start + length;
        }
    }
    (copied > 0).then(|| [&plain, &text[copied..]].concat())
}

/// Goes by the prefix's shape alone, as nothing tells where a name ends within a text.
fn stored_prefix_length(text: &[u8]) -> Option<usize> {
    const LONGEST: usize = "__slotmux:{}:4294967295:".len() + 32;
    let mut fields = text[..text.len().min(LONGEST)].splitn(4, |byte| *byte == b':').skip(1);
    let is_number = |field: &[u8]| !field.is_empty() && field.iter().all(u8::is_ascii_digit);
    let (first, second) = (fields.next()?, fields.next()?);
    let second_length = match (first, second) {
        ([b'{', .., b'}'], _) if is_number(second) && fields.next().is_some() => second.len() + 1,
        (_, [b'{', _, _, _, _, b'}', ..]) if is_number(first) => "{tttt}".len(),
        _ => return None,
    };
    Some(RESERVED.len() + first.len() + 1 + second_length)
}

/// Looks `depth` levels into an aggregate. `is_name` is given the levels that are left below an
/// element, and its index.
fn with_original_names(
    reply: &[u8],
    depth: usize,
    is_name: &dyn Fn(usize, usize) -> bool,
) -> Option<Reply> {
    let (mut out, mut copied) = (Vec::new(), 0);
    for_each_stored_name(reply, depth, is_name, &mut |frame, original| {
        let start = frame.as_ptr().addr() - reply.as_ptr().addr();
        out.put_raw(&reply[copied..start]);
        out.put_bulk(original);
        copied = start + frame.len();
    });
    (copied > 0).then(|| {
        out.put_raw(&reply[copied..]);
        Reply::from_raw(out)
    })
}

/// Calls `visit` with each one's frame and its original name.
fn for_each_stored_name(
    aggregate: &[u8],
    depth: usize,
    is_name: &dyn Fn(usize, usize) -> bool,
    visit: &mut dyn FnMut(&[u8], &[u8]),
) {
    let Some((mut rest, left)) = split_aggregate(aggregate).zip(depth.checked_sub(1)) else {
        return;
    };
    for index in 0.. {
        let Some((frame, later)) = split_frame(rest) else { break };
        let stored =
            (frame.starts_with(b"$") && is_name(left, index)).then(|| split_bulk(frame)).flatten();
        match stored.and_then(|(name, _)| parse_stored(name)) {
            Some((_, original)) => visit(frame, original),
            None => for_each_stored_name(frame, left, is_name, visit),
        }
        rest = later;
    }
}

/// The content of the bulk string that `frames` start with, and the other frames.
pub(super) fn split_bulk(frames: &[u8]) -> Option<(&[u8], &[u8])> {
    let (frame, rest) = split_frame(frames)?;
    Some((frame.get(memchr(b'\n', frame)? + 1..)?.strip_suffix(b"\r\n")?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_names_within_a_text_lose_their_prefix() {
        let text = b"'__slotmux:1:{0ays}a:b' or '__slotmux:{p}:12:k:1', __slotmux:{p}:0:";
        assert_eq!(without_stored_prefixes(text).unwrap(), b"'a:b' or 'k:1', ");
        for text in ["plain", "'__slotmux:' is", "__slotmux:move:{0ays}7", "__slotmux:{p}:1"] {
            assert_eq!(without_stored_prefixes(text.as_bytes()), None, "{text}");
        }
    }
}
