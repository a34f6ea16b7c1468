//! The call of a script that has the prelude before it.
//!
//! The node checks slots before Lua runs, so the keys travel under their stored names. What the
//! prelude must know travels as further arguments: one wrapped script then serves every database,
//! and no setting becomes Lua code.
//!
//! ```text
//! EVALSHA <wrapped> <count> <stored key>... [<guard> <guard>] <argument>...
//!         (<pinned prefix> <its stored prefix; empty if in another slot> <empty>
//!          | <start of a group pattern> <stored prefix of the slot's groups> <rest of the pattern>)...
//!         (<prefix of atomic keys, which it must not use> <empty> !)...
//!         <database> <argument count> <key count> <slot> <stored prefix of unpinned keys> <mark>
//! ```
//!
//! The mark names the client's own digest, so a prepared call needs no other record.

use std::borrow::Cow;

use super::digest::{Digest, hex, parse_digest};
use crate::command::{Call, Kind, Script};
use crate::execute::names::{Args, stored_args};
use crate::keyspace::{Names, Pin, RESERVED, Slot, slot_of};
use crate::resp::{Request, RequestBuf};

pub const EVAL: Kind = Kind::Script(Script::Eval);
pub const EVALSHA: Kind = Kind::Script(Script::EvalSha);
pub const FCALL: Kind = Kind::Script(Script::Function);
pub const FIRST_KEY: usize = 3;

/// Where a script runs.
#[derive(Default)]
pub struct Home {
    pub slot: Option<Slot>,
    /// A stored name there, if the script needs all of the slot to be on one node.
    pub guarded: Option<Vec<u8>>,
}

/// While a slot migrates, the source refuses a call with a missing key, and the importer one with
/// several keys of which one is missing. So a script with two keys that never exist waits until it
/// can reach all of its undeclared keys. They extend a real name, which ACL patterns then cover.
const GUARD_SUFFIXES: [&[u8]; 2] = [b":__slotmux:1", b":__slotmux:2"];

/// `script` is the wrapped text or its digest. Without one, the node will answer NOSCRIPT.
pub fn wrap(
    names: &Names,
    db: u32,
    call: &Call,
    home: &Home,
    own: Digest,
    script: Option<&[u8]>,
    atomic: &[&[u8]],
) -> Call {
    let mark = [RESERVED, &hex(&own)].concat();
    let mut args = stored_args(names, db, call);
    args[1] = script.unwrap_or(&mark).into();

    let key_count = call.key_positions.len();
    let after_keys = FIRST_KEY + key_count;
    let argument_count = args.len() - after_keys;
    let (keys, slot) = (&args[FIRST_KEY..after_keys], home.slot);
    if let Some(name) = &home.guarded
        && keys.iter().all(|key| Some(slot_of(key)) == slot)
    {
        let guards = GUARD_SUFFIXES.map(|suffix| [name, suffix].concat().into());
        args.splice(after_keys..after_keys, guards);
        args[2] = number(key_count + GUARD_SUFFIXES.len());
    }

    names.pins_in(db).for_each(|pin| describe(pin, slot, &mut args));
    args.extend(atomic.iter().flat_map(|prefix| [prefix, &b""[..], b"!"]).map(Cow::from));
    let plain_prefix = slot.map(|slot| plain_prefix(db, slot)).unwrap_or_default();
    args.extend([number(db), number(argument_count), number(key_count)]);
    args.extend([number(slot.map_or(-1, i32::from)), plain_prefix.into(), mark[..].into()]);
    Call::new(call.command, RequestBuf::new(&args))
}

fn describe<'a>(pin: &'a Pin, slot: Option<Slot>, args: &mut Args<'a>) {
    let stored = if Some(pin.slot()) == slot { pin.stored_prefix() } else { Vec::new() };
    for prefix in pin.own_prefixes() {
        args.extend([prefix.into(), stored.clone().into(), Cow::default()]);
    }
    for group in &pin.groups {
        let stored = slot.map(|slot| Names::tagged(pin.database, slot, b"")).unwrap_or_default();
        args.extend([
            group.start[..].into(),
            stored.into(),
            [b"*", &group.end[..]].concat().into(),
        ]);
    }
}

/// What precedes the unpinned keys of `slot` in their stored names.
fn plain_prefix(db: u32, slot: Slot) -> Vec<u8> {
    if db == 0 { Vec::new() } else { Names::tagged(db, slot, b"") }
}

fn number(value: impl itoa::Integer) -> Cow<'static, [u8]> {
    itoa::Buffer::new().format(value).as_bytes().to_vec().into()
}

/// The client's own digest, if the request is a wrapped one.
pub fn marked_digest(request: Request<'_>) -> Option<Digest> {
    parse_digest(request.args().next_back()?.strip_prefix(RESERVED)?)
}

/// The arguments of a wrapped request without those that [`wrap`] added. Keys stay stored names.
pub fn without_additions(request: Request<'_>) -> Option<Vec<&[u8]>> {
    let count_at = |index| usize::try_from(request.integer(index)?).ok();
    let tail = request.arg_count().checked_sub(5)?;
    let (arguments, keys, declared) = (count_at(tail)?, count_at(tail + 1)?, count_at(2)?);
    let start = [request.arg(0), request.arg(1), request.arg(tail + 1)];
    let keys = request.args().skip(FIRST_KEY).take(keys);
    let arguments = request.args().skip(FIRST_KEY).skip(declared).take(arguments);
    Some(start.into_iter().chain(keys).chain(arguments).collect())
}

pub fn is_guarded(call: &Call) -> bool {
    call.keys().last().is_some_and(is_guard)
}

pub fn is_guard(key: &[u8]) -> bool {
    GUARD_SUFFIXES.iter().any(|suffix| key.ends_with(suffix))
}
