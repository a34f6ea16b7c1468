//! What a move is to do, and how that is recorded in the cluster.
//!
//! This is a storage format, as proxies of different releases finish each other's moves. An intent
//! is a RESP array of bulk strings: the version `2`, the destination's [`Mark`], then the move as
//! one of these commands, on stored names. Version `1` has no mark, and is only read.
//!
//! ```text
//! LMOVE source destination LEFT|RIGHT LEFT|RIGHT
//! SMOVE source destination member
//! RENAME source destination
//! RENAMENX source destination
//! ```

use bytes::Bytes;

use super::mark::Mark;
use crate::command::Call;
use crate::resp::{Reply, RequestBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Intent {
    pub source: Vec<u8>,
    pub destination: Vec<u8>,
    pub action: Action,
    /// What the destination held before the move, if that is known.
    pub mark: Option<Mark>,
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
        match &record.view().args().collect::<Vec<_>>()[..] {
            [b"1", command @ ..] => Self::parse(command),
            [b"2", mark, command @ ..] => {
                let mark = Some(Mark(str::from_utf8(mark).ok()?.into()));
                Some(Self { mark, ..Self::parse(command)? })
            }
            _ => None,
        }
    }

    pub fn encode(&self) -> Bytes {
        let command = self.action.command();
        let mark = self.mark.as_ref().map_or("none", |mark| &mark.0).as_bytes();
        let args = [&[b"2", mark, command[0], &self.source, &self.destination], &command[1..]];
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
        Some(Self {
            source: source.to_vec(),
            destination: destination.to_vec(),
            action,
            mark: None,
        })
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

    pub fn takes_whole_key(&self) -> bool {
        matches!(self, Self::Key { .. })
    }

    pub fn replaces(&self) -> bool {
        matches!(self, Self::Key { replaces: true })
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
        let old = Intent::parse(&[b"brpoplpush", b"a", b"b", b"0"]).unwrap();
        let command = "$5\r\nLMOVE\r\n$1\r\na\r\n$1\r\nb\r\n$5\r\nRIGHT\r\n$4\r\nLEFT\r\n";
        let decode = |encoded: &str| Intent::decode(encoded.to_string().into());
        assert_eq!(decode(&format!("*6\r\n$1\r\n1\r\n{command}")).as_ref(), Some(&old));

        let intent = Intent { mark: Some(Mark("list".into())), ..old };
        let encoded = format!("*7\r\n$1\r\n2\r\n$4\r\nlist\r\n{command}");
        assert_eq!(intent.encode(), encoded);
        assert_eq!(decode(&encoded), Some(intent));
        assert_eq!(decode(&encoded.replacen("\r\n2\r\n", "\r\n3\r\n", 1)), None);
        assert_eq!(decode(&encoded[..20]), None);
    }
}
