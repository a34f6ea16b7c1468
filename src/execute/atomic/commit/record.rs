//! What a transaction leaves in the cluster while it runs. This is a storage format, version 1.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;

use crate::keyspace::{SLOT_COUNT, Slot, own_key};
use crate::resp::{Reply, RequestBuf, RespWrite};

const VERSION: &str = "1";

/// The hash that holds a slot's lock, its line of waiters and the intents that it is primary for.
pub fn record_key(slot: Slot) -> Vec<u8> {
    own_key(slot, "atomic", b"")
}

/// A key that never exists. A node refuses a request that names it while its slot migrates.
pub fn absent_key(slot: Slot) -> Vec<u8> {
    own_key(slot, "atomic", b"absent")
}

/// One attempt at a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub id: u128,
    /// The slot whose record says whether it has committed.
    pub primary: Slot,
}

impl Claim {
    /// Reads a claim, or the start of a token. `None` for a later version.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.split(' ');
        words.next().filter(|version| *version == VERSION)?;
        let id = u128::from_str_radix(words.next()?, 16).ok()?;
        let primary = words.next()?.parse().ok().filter(|it| usize::from(*it) < SLOT_COUNT)?;
        Some(Self { id, primary })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{VERSION} {:032x} {}", self.id, self.primary)
    }
}

/// One holding of one lock: the claim, and the node's time when it was granted. So a request for
/// a lock that arrives late cannot make a part run twice.
pub type Token = Bytes;

/// How a command is kept from running under another's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// It runs in any case, in one transaction with a look at the lock.
    Read = 0,
    /// Lua looks at the lock and calls it.
    Write = 1,
    /// Lua would change its reply or cannot call it, so it runs under a WATCH of the lock.
    Watched = 2,
    /// An EVAL whose text begins with the look at the lock. It is never part of an intent.
    Script = 3,
}

/// A command on stored names in one slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Op {
    pub manner: Manner,
    pub request: RequestBuf,
    /// Its reply is known to have none of the types that only RESP3 has.
    pub has_plain_reply: bool,
}

impl Op {
    /// Lua passes at most 8,000 values to a function.
    pub const MOST_ARGUMENTS: usize = 7900;

    pub fn new(manner: Manner, request: RequestBuf) -> Self {
        Self { manner, request, has_plain_reply: false }
    }

    pub fn read(args: &[&[u8]]) -> Self {
        Self::new(Manner::Read, RequestBuf::new(args))
    }

    pub fn write(args: &[&[u8]]) -> Self {
        Self::new(Manner::Write, RequestBuf::new(args))
    }

    pub fn writes(&self) -> bool {
        self.manner != Manner::Read
    }

    pub fn suits_lua(&self) -> bool {
        matches!(self.manner, Manner::Read | Manner::Write)
            && self.request.view().arg_count() <= Self::MOST_ARGUMENTS
    }
}

/// Commands by their slots.
pub type Parts = BTreeMap<Slot, Vec<Op>>;

/// What a committed transaction has yet to do outside its primary slot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Intent(pub BTreeMap<Slot, (Token, Vec<Op>)>);

impl Intent {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_array(self.0.len());
        for (slot, (token, ops)) in &self.0 {
            out.put_array(2 + 2 * ops.len());
            out.put_integer((*slot).into());
            out.put_bulk(token);
            for op in ops {
                out.put_integer(op.manner as i64);
                out.put_raw(op.request.raw());
            }
        }
        out
    }

    pub fn decode(encoded: Bytes) -> Option<Self> {
        let op = |(manner, request): (Reply, Reply)| {
            let manners = [Manner::Read, Manner::Write, Manner::Watched];
            let manner = *manners.get(usize::try_from(manner.as_integer()?).ok()?)?;
            Some(Op::new(manner, RequestBuf::decode(request.raw().clone())?))
        };
        let part = |part: Reply| {
            let mut pairs = part.pairs();
            let (slot, token) = pairs.next()?;
            let slot = Slot::try_from(slot.as_integer()?).ok();
            let slot = slot.filter(|it| usize::from(*it) < SLOT_COUNT)?;
            Some((slot, (token.to_bytes()?, pairs.map(op).collect::<Option<_>>()?)))
        };
        let parts = Reply::from_raw(encoded).elements().map(part).collect::<Option<_>>();
        parts.map(Self).filter(|intent| !intent.0.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_forms_are_fixed() {
        let claim = Claim { id: 0xab, primary: 7 };
        assert_eq!(claim.to_string(), "1 000000000000000000000000000000ab 7");
        assert_eq!(Claim::parse(format!("{claim} 1700000000000000").as_bytes()), Some(claim));
        assert_eq!(Claim::parse(b"2 ab 7"), None);
        assert_eq!(Claim::parse(b"1 ab 16384"), None);

        let intent = Intent([(9, ("t".into(), vec![Op::write(&[b"DEL", b"k"])]))].into());
        let encoded = "*1\r\n*4\r\n:9\r\n$1\r\nt\r\n:1\r\n*2\r\n$3\r\nDEL\r\n$1\r\nk\r\n";
        assert_eq!(intent.encode(), encoded.as_bytes());
        assert_eq!(Intent::decode(encoded.into()), Some(intent));
        assert_eq!(Intent::decode("nonsense".into()), None);
    }
}
