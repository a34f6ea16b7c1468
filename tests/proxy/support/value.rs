//! Replies. The parser shares no code with the proxy's, so the two cannot share a mistake.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::str::FromStr;

/// One reply, with every distinction that the wire makes. It compares with `&str` and `i64`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Simple(String),
    Error(String),
    Integer(i64),
    Bulk(Vec<u8>),
    Array(Vec<Value>),
    /// RESP2's `$-1`.
    NullBulk,
    /// RESP2's `*-1`.
    NullArray,
    /// RESP3's `_`.
    Null,
    Boolean(bool),
    Double(String),
    BigNumber(String),
    /// Includes the format prefix, such as `txt:`.
    Verbatim(Vec<u8>),
    Map(Vec<(Value, Value)>),
    Set(Vec<Value>),
    Push(Vec<Value>),
    WithAttributes(Vec<(Value, Value)>, Box<Value>),
}

impl Value {
    pub fn read(input: &mut impl BufRead) -> io::Result<Self> {
        let mut line = Vec::new();
        if input.read_until(b'\n', &mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let Some([kind, rest @ ..]) = line.strip_suffix(b"\r\n") else {
            return Err(malformed(&line));
        };
        let text = String::from_utf8_lossy(rest).into_owned();
        Ok(match (kind, rest) {
            (b'+', _) => Self::Simple(text),
            (b'-', _) => Self::Error(text),
            (b':', _) => Self::Integer(number(&text)?),
            (b'$', b"-1") => Self::NullBulk,
            (b'*', b"-1") => Self::NullArray,
            (b'_', b"") => Self::Null,
            (b'#', b"t" | b"f") => Self::Boolean(rest == b"t"),
            (b',', _) => Self::Double(text),
            (b'(', _) => Self::BigNumber(text),
            (b'$', _) => Self::Bulk(read_body(input, number(&text)?)?),
            (b'=', _) => Self::Verbatim(read_body(input, number(&text)?)?),
            (b'*', _) => Self::Array(read_items(input, number(&text)?)?),
            (b'~', _) => Self::Set(read_items(input, number(&text)?)?),
            (b'>', _) => Self::Push(read_items(input, number(&text)?)?),
            (b'%', _) => Self::Map(read_pairs(input, number(&text)?)?),
            (b'|', _) => {
                let attributes = read_pairs(input, number(&text)?)?;
                Self::WithAttributes(attributes, Box::new(Self::read(input)?))
            }
            _ => return Err(malformed(&line)),
        })
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Null | Self::NullBulk | Self::NullArray)
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Error(_))
    }

    #[track_caller]
    pub fn error(&self) -> &str {
        let Self::Error(message) = self else { panic!("expected an error, got {self:?}") };
        message
    }

    #[track_caller]
    pub fn integer(&self) -> i64 {
        let Self::Integer(number) = self else { panic!("expected an integer, got {self:?}") };
        *number
    }

    /// The content of any kind of string.
    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        let Some(bytes) = self.as_bytes() else { panic!("expected a string, got {self:?}") };
        bytes
    }

    #[track_caller]
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    /// The elements of an array, a set or a push.
    #[track_caller]
    pub fn items(&self) -> &[Value] {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) => items,
            _ => panic!("expected a list, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn texts(&self) -> Vec<String> {
        self.items().iter().map(Self::text).collect()
    }

    /// The entries of a map, or of the flat array that stands for one in RESP2.
    #[track_caller]
    pub fn pairs(&self) -> Vec<(Value, Value)> {
        match self {
            Self::Map(pairs) => pairs.clone(),
            _ => self.items().chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect(),
        }
    }

    /// One entry of [`Value::pairs`].
    #[track_caller]
    pub fn get(&self, name: &str) -> Value {
        let entry = self.pairs().into_iter().find(|(key, _)| *key == name);
        let Some((_, value)) = entry else { panic!("no {name:?} in {self:?}") };
        value
    }

    /// The value of `name:value` in INFO, or of `name=value` in CLIENT INFO.
    #[track_caller]
    pub fn field(&self, name: &str) -> Option<String> {
        let text = self.text();
        let value = text
            .split_whitespace()
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix([':', '=']));
        value.map(str::to_owned)
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Simple(text) => Some(text.as_bytes()),
            Self::Bulk(bytes) => Some(bytes),
            Self::Verbatim(bytes) => bytes.get("txt:".len()..),
            _ => None,
        }
    }
}

impl PartialEq<&str> for Value {
    fn eq(&self, text: &&str) -> bool {
        self.as_bytes() == Some(text.as_bytes())
    }
}

impl PartialEq<String> for Value {
    fn eq(&self, text: &String) -> bool {
        *self == text.as_str()
    }
}

impl PartialEq<i64> for Value {
    fn eq(&self, number: &i64) -> bool {
        *self == Self::Integer(*number)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simple(text) => write!(f, "+{text}"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Integer(number) => write!(f, ":{number}"),
            Self::Bulk(bytes) => Escaped(bytes).fmt(f),
            Self::Array(items) => items.fmt(f),
            Self::NullBulk => f.write_str("$-1"),
            Self::NullArray => f.write_str("*-1"),
            Self::Null => f.write_str("_"),
            Self::Boolean(truth) => write!(f, "#{truth}"),
            Self::Double(text) => write!(f, ",{text}"),
            Self::BigNumber(text) => write!(f, "({text}"),
            Self::Verbatim(bytes) => write!(f, "={:?}", Escaped(bytes)),
            Self::Map(pairs) => write!(f, "%{pairs:?}"),
            Self::Set(items) => write!(f, "~{items:?}"),
            Self::Push(items) => write!(f, ">{items:?}"),
            Self::WithAttributes(attributes, value) => write!(f, "|{attributes:?} {value:?}"),
        }
    }
}

/// Shows bytes as a string literal, shortened so that a failure stays readable.
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Debug for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(300) {
            Some((start, _)) => {
                write!(f, "\"{}\"... ({} bytes)", start.escape_ascii(), self.0.len())
            }
            None => write!(f, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

fn read_body(input: &mut impl BufRead, length: u64) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    input.take(length).read_to_end(&mut body)?;
    let mut end = [0; 2];
    input.read_exact(&mut end)?;
    if end == *b"\r\n" { Ok(body) } else { Err(malformed(&end)) }
}

fn read_items(input: &mut impl BufRead, count: usize) -> io::Result<Vec<Value>> {
    (0..count).map(|_| Value::read(input)).collect()
}

fn read_pairs(input: &mut impl BufRead, count: usize) -> io::Result<Vec<(Value, Value)>> {
    (0..count).map(|_| Ok((Value::read(input)?, Value::read(input)?))).collect()
}

fn number<N: FromStr>(text: &str) -> io::Result<N> {
    text.parse().map_err(|_| malformed(text.as_bytes()))
}

fn malformed(bytes: &[u8]) -> io::Error {
    let message = format!("malformed reply at {:?}", Escaped(bytes));
    io::Error::new(io::ErrorKind::InvalidData, message)
}
