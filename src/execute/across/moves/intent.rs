//! What a move is to do, and how that is recorded in the cluster.
//!
//! This is a storage format, version 1, as proxies of different releases finish each other's
//! moves. An intent is a RESP array of bulk strings: `1`, then the move as one of these commands,
//! on stored names.
//!
//! ```text
//! LMOVE source destination LEFT|RIGHT LEFT|RIGHT
//! SMOVE source destination member
//! RENAME source destination
//! RENAMENX source destination
//! ```

use bytes::Bytes;

use crate::command::Call;
use crate::resp::{Reply, RequestBuf};

const VERSION: &[u8] = b"1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Intent {
    pub source: Vec<u8>,
    pub destination: Vec<u8>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Between these ends of two lists.
    Element {
        from: &'static [u8],
        to: &'static [u8],
    },
    Member(Vec<u8>),
    Key {
        replaces: bool,
    },
}

impl Intent {
    pub fn of(call: &Call) -> Result<Self, Reply> {
        Self::parse(&call.view().args().collect::<Vec<_>>()).ok_or_else(Reply::syntax_error)
    }

    /// `None` for another version, which is left to the proxies that know it.
    pub fn decode(encoded: Bytes) -> Option<Self> {
        let record = RequestBuf::decode(encoded)?;
        Self::parse(record.view().args().collect::<Vec<_>>().strip_prefix(&[VERSION])?)
    }

    pub fn encode(&self) -> Bytes {
        let command = self.action.command();
        let args = [&[VERSION, command[0], &self.source, &self.destination], &command[1..]];
        RequestBuf::new(&args.concat()).raw().clone()
    }

    pub fn keys(&self) -> [&[u8]; 2] {
        [&self.source, &self.destination]
    }

    fn parse(args: &[&[u8]]) -> Option<Self> {
        let [name, source, destination, rest @ ..] = args else { return None };
        let end = |word: &[u8]| {
            [&b"LEFT"[..], b"RIGHT"].into_iter().find(|end| end.eq_ignore_ascii_case(word))
        };
        let action = match (&name.to_ascii_uppercase()[..], rest) {
            (b"LMOVE" | b"BLMOVE", [from, to, ..]) => {
                Action::Element { from: end(from)?, to: end(to)? }
            }
            (b"RPOPLPUSH" | b"BRPOPLPUSH", _) => Action::Element { from: b"RIGHT", to: b"LEFT" },
            (b"SMOVE", [member]) => Action::Member(member.to_vec()),
            (b"RENAME", []) => Action::Key { replaces: true },
            (b"RENAMENX", []) => Action::Key { replaces: false },
            _ => return None,
        };
        Some(Self { source: source.to_vec(), destination: destination.to_vec(), action })
    }
}

impl Action {
    /// The command without its two keys.
    pub fn command(&self) -> Vec<&[u8]> {
        match self {
            Self::Element { from, to } => vec![b"LMOVE", from, to],
            Self::Member(member) => vec![b"SMOVE", member],
            Self::Key { replaces: true } => vec![b"RENAME"],
            Self::Key { replaces: false } => vec![b"RENAMENX"],
        }
    }

    /// What returns a staged value to its source, and overwrites nothing.
    pub fn undoing(&self) -> Self {
        match self {
            Self::Element { from, .. } => Self::Element { from, to: from },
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
        let intent = Intent::parse(&[b"brpoplpush", b"a", b"b", b"0"]).unwrap();
        let encoded = "*6\r\n$1\r\n1\r\n$5\r\nLMOVE\r\n$1\r\na\r\n$1\r\nb\r\n\
                       $5\r\nRIGHT\r\n$4\r\nLEFT\r\n";
        assert_eq!(intent.encode(), encoded);
        assert_eq!(Intent::decode(encoded.into()), Some(intent));
        assert_eq!(Intent::decode(encoded.replacen("\r\n1\r\n", "\r\n2\r\n", 1).into()), None);
        assert_eq!(Intent::decode(encoded[..20].into()), None);
    }
}
