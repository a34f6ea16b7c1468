//! Commands that are sent, refused and resent as one.

use bytes::Bytes;

use crate::command::Call;
use crate::resp::RespWrite;

/// Whether sending a query twice would do harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Read,
    Write,
}

/// Encoded commands for one slot, of which only the last reply is wanted. Only the last may
/// change anything, as EXEC does.
#[derive(Clone, Debug)]
pub struct Query {
    pub bytes: Bytes,
    pub commands: u32,
    pub effect: Effect,
}

impl Query {
    pub fn new<T: AsRef<[u8]>>(effect: Effect, args: &[T]) -> Self {
        let mut bytes = Vec::new();
        bytes.put_strings(args);
        Self { bytes: bytes.into(), commands: 1, effect }
    }

    pub fn read<T: AsRef<[u8]>>(args: &[T]) -> Self {
        Self::new(Effect::Read, args)
    }

    pub fn write<T: AsRef<[u8]>>(args: &[T]) -> Self {
        Self::new(Effect::Write, args)
    }

    /// A write that does no harm if it runs twice, so that it is sent again after a lost connection.
    pub fn repeatable<T: AsRef<[u8]>>(args: &[T]) -> Self {
        Self::read(args)
    }

    /// A call that may be sent again, whatever its command's flags say.
    pub fn repeating(call: &Call) -> Self {
        Self { effect: Effect::Read, ..call.into() }
    }

    /// Changes nothing, and is redirected or refused whenever a command on these keys would be.
    pub fn exists<'a>(keys: impl IntoIterator<Item = &'a [u8]>) -> Self {
        Self::read(&Vec::from_iter([&b"EXISTS"[..]].into_iter().chain(keys)))
    }

    /// What goes on the wire. Nothing may come between ASKING and its command.
    pub(super) fn encoded(&self, asking: bool) -> Bytes {
        const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";
        if asking { [ASKING, &self.bytes].concat().into() } else { self.bytes.clone() }
    }

    /// Wraps queries of one command each in MULTI and EXEC.
    pub fn transaction(queries: impl IntoIterator<Item = Query>) -> Self {
        let (mut bytes, mut commands, mut effect) = (Vec::new(), 2, Effect::Read);
        bytes.put_strings(&["MULTI"]);
        for query in queries {
            // With room for the EXEC, for which a large buffer would otherwise be doubled.
            bytes.reserve(query.bytes.len() + 16);
            bytes.put_raw(&query.bytes);
            commands += query.commands;
            if query.effect == Effect::Write {
                effect = Effect::Write;
            }
        }
        bytes.put_strings(&["EXEC"]);
        Self { bytes: bytes.into(), commands, effect }
    }
}

impl From<&Call> for Query {
    fn from(call: &Call) -> Self {
        let effect = if call.command.flags.read_only { Effect::Read } else { Effect::Write };
        Self { bytes: call.request.raw().clone(), commands: 1, effect }
    }
}
