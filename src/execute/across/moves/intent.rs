//! What a move is to do, and how that is recorded in the cluster.
//!
//! This is a storage format, as proxies of different releases finish each other's moves. An intent
//! is a RESP array of bulk strings: the version `2`, the destination's [`Fingerprint`], then the move as
//! one of these commands, on stored names. Version `1` has no fingerprint, and is only read.
//!
//! ```text
//! LMOVE source destination LEFT|RIGHT LEFT|RIGHT
//! SMOVE source destination member
//! RENAME source destination
//! RENAMENX source destination
//! ```

use bytes::Bytes;

use crate::command::{Call, End, Take, take_of};
use crate::resp::{Reply, Request, RequestBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Intent {
    pub source: Vec<u8>,
    pub destination: Vec<u8>,
    pub action: Action,
    /// What the destination held before the move, if that is known.
    pub fingerprint: Option<Fingerprint>,
}

/// The key's type as TYPE names it, and after a space whatever else is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Between these ends of two lists.
    Element {
        from: End,
        to: End,
    },
    Member(Vec<u8>),
    Key {
        replaces: bool,
    },
}

impl Intent {
    pub fn of(call: &Call) -> Result<Self, Reply> {
        let intent = call.command.takes.and_then(|take| Self::parse(take, call.view(), 0));
        intent.ok_or_else(Reply::syntax_error)
    }

    /// `None` for another version, which is left to the proxies that know it.
    pub fn decode(encoded: Bytes) -> Option<Self> {
        let record = RequestBuf::decode(encoded)?;
        let record = record.view();
        let (start, fingerprint) = match record.arg(0) {
            b"1" => (1, None),
            b"2" => (2, Some(Fingerprint(str::from_utf8(record.arg(1)).ok()?.into()))),
            _ => return None,
        };
        let take = take_of(str::from_utf8(record.arg(start)).ok()?)?;
        Some(Self { fingerprint, ..Self::parse(take, record, start)? })
    }

    pub fn encode(&self) -> Bytes {
        let command = self.action.command();
        let fingerprint =
            self.fingerprint.as_ref().map_or("none", |fingerprint| &fingerprint.0).as_bytes();
        let args =
            [&[b"2", fingerprint, command[0], &self.source, &self.destination], &command[1..]];
        RequestBuf::new(&args.concat()).raw().clone()
    }

    pub fn keys(&self) -> [&[u8]; 2] {
        [&self.source, &self.destination]
    }

    /// The command's name is at `start`.
    fn parse(take: Take, request: Request<'_>, start: usize) -> Option<Self> {
        let action = match (take, request.arg_count().checked_sub(start + 3)?) {
            (Take::Member, 1) => Action::Member(request.arg(start + 3).into()),
            (Take::Key { replaces }, 0) => Action::Key { replaces },
            _ => take
                .moved_ends(request, start + 3)
                .map(|[from, to]| Action::Element { from, to })?,
        };
        let [source, destination] = [1, 2].map(|place| request.arg(start + place).into());
        Some(Self { source, destination, action, fingerprint: None })
    }
}

impl Action {
    /// The command without its two keys.
    pub fn command(&self) -> Vec<&[u8]> {
        match self {
            Self::Element { from, to } => {
                vec![b"LMOVE", from.word().as_bytes(), to.word().as_bytes()]
            }
            Self::Member(member) => vec![b"SMOVE", member],
            Self::Key { replaces: true } => vec![b"RENAME"],
            Self::Key { replaces: false } => vec![b"RENAMENX"],
        }
    }

    pub fn takes_whole_key(&self) -> bool {
        matches!(self, Self::Key { .. })
    }

    pub fn replaces(&self) -> bool {
        matches!(self, Self::Key { replaces: true })
    }

    /// What returns a staged value to its source, and overwrites nothing.
    pub fn undoing(&self) -> Self {
        match self {
            &Self::Element { from, .. } => Self::Element { from, to: from },
            Self::Member(_) => self.clone(),
            Self::Key { .. } => Self::Key { replaces: false },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_fixed() {
        let request = RequestBuf::new(&["brpoplpush", "a", "b", "0"]);
        let old = Intent::parse(take_of("brpoplpush").unwrap(), request.view(), 0).unwrap();
        let command = "$5\r\nLMOVE\r\n$1\r\na\r\n$1\r\nb\r\n$5\r\nRIGHT\r\n$4\r\nLEFT\r\n";
        let decode = |encoded: &str| Intent::decode(encoded.to_string().into());
        assert_eq!(decode(&format!("*6\r\n$1\r\n1\r\n{command}")).as_ref(), Some(&old));

        let intent = Intent { fingerprint: Some(Fingerprint("list".into())), ..old };
        let encoded = format!("*7\r\n$1\r\n2\r\n$4\r\nlist\r\n{command}");
        assert_eq!(intent.encode(), encoded);
        assert_eq!(decode(&encoded), Some(intent));
        assert_eq!(decode(&encoded.replacen("\r\n2\r\n", "\r\n3\r\n", 1)), None);
        assert_eq!(decode(&encoded[..20]), None);
    }
}
