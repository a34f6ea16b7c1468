//! An encoded reply that can be looked into without building a tree.

use std::fmt;

use bytes::Bytes;

use super::{Protocol, RespWrite, parse_integer, split_aggregate, split_frame};

/// What comes before the cause, in the reply to an EXEC that runs nothing.
pub const ABORTED: &str = "EXECABORT Transaction discarded because of: ";

/// Who failed, when the proxy answers with an error of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The proxy does not run the request as things are. It changed nothing.
    Refused,
    /// The cluster could not serve it in time. It is safe to send again.
    Unavailable,
    /// A connection ended. It may have run, so it is not safe to send again.
    Lost,
    /// A request of several steps stopped on the way. Some of them may have run.
    Unfinished,
}

/// One reply, as it goes on the wire. Clones and elements share its memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Reply(Bytes, Option<Fault>);

impl Reply {
    pub const OK: Self = Self::fixed(b"+OK\r\n");

    pub const fn fixed(encoded: &'static [u8]) -> Self {
        Self(Bytes::from_static(encoded), None)
    }

    pub fn from_raw(encoded: impl Into<Bytes>) -> Self {
        Self(encoded.into(), None)
    }

    pub fn build(write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut encoded = Vec::new();
        write(&mut encoded);
        Self::from_raw(encoded)
    }

    /// `text` starts with the error's code, such as `ERR`.
    pub fn error(text: impl AsRef<[u8]>) -> Self {
        Self::build(|out| out.put_line(b'-', text.as_ref()))
    }

    /// An error of the proxy's own.
    pub fn own_error(fault: Fault, text: impl fmt::Display) -> Self {
        Self(Self::error(format!("ERR slotmux: {text}")).0, Some(fault))
    }

    pub fn refusal(text: impl fmt::Display) -> Self {
        Self::own_error(Fault::Refused, text)
    }

    pub fn unfinished(text: impl fmt::Display) -> Self {
        Self::own_error(Fault::Unfinished, text)
    }

    /// For an error of the proxy's own that has other words than [`Self::own_error`] gives it.
    pub fn with_fault(self, fault: Option<Fault>) -> Self {
        Self(self.0, fault)
    }

    /// `None` for whatever a node said, however it is worded.
    pub fn fault(&self) -> Option<Fault> {
        self.1
    }

    pub fn syntax_error() -> Self {
        Self::error("ERR syntax error")
    }

    pub fn not_an_integer() -> Self {
        Self::error("ERR value is not an integer or out of range")
    }

    /// The reply to an EXEC that runs nothing. `cause` is the text of an error.
    pub fn aborted(cause: impl AsRef<[u8]>) -> Self {
        Self::error([ABORTED.as_bytes(), cause.as_ref()].concat())
    }

    pub fn integer(value: i64) -> Self {
        Self::build(|out| out.put_integer(value))
    }

    pub fn bulk(value: impl AsRef<[u8]>) -> Self {
        Self::build(|out| out.put_bulk(value))
    }

    pub fn null(protocol: Protocol) -> Self {
        Self::build(|out| out.put_null(protocol))
    }

    pub fn null_array(protocol: Protocol) -> Self {
        Self::build(|out| out.put_null_array(protocol))
    }

    pub fn array(elements: &[Reply]) -> Self {
        Self::build(|out| {
            out.put_array(elements.len());
            out.reserve_exact(elements.iter().map(|element| element.raw().len()).sum());
            elements.iter().for_each(|element| out.put_raw(element.raw()));
        })
    }

    pub fn raw(&self) -> &Bytes {
        &self.0
    }

    pub fn is_error(&self) -> bool {
        matches!(self.0.first(), Some(b'-' | b'!'))
    }

    /// Turns an error reply into `Err`, for use with `?`.
    pub fn into_result(self) -> Result<Self, Self> {
        if self.is_error() { Err(self) } else { Ok(self) }
    }

    /// Whether this is an error that starts with `prefix`.
    pub fn is_error_of(&self, prefix: &str) -> bool {
        self.is_error() && self.as_bytes().is_some_and(|text| text.starts_with(prefix.as_bytes()))
    }

    pub fn is_push(&self) -> bool {
        self.0.starts_with(b">")
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.0[..], b"_\r\n" | b"$-1\r\n" | b"*-1\r\n")
    }

    /// The content of a string, error or number.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        let (marker, rest) = self.0.split_first()?;
        let rest = rest.strip_suffix(b"\r\n")?;
        let body = || rest.get(memchr::memchr(b'\n', rest)? + 1..);
        match marker {
            b'+' | b'-' | b':' | b',' | b'(' => Some(rest),
            b'$' | b'!' => body(),
            b'=' => body()?.get("txt:".len()..),
            _ => None,
        }
    }

    /// Like [`Self::as_bytes`], sharing the reply's memory.
    pub fn to_bytes(&self) -> Option<Bytes> {
        self.as_bytes().map(|content| self.0.slice_ref(content))
    }

    /// The content as text; empty for a null or an aggregate.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.as_bytes().unwrap_or_default()).into_owned()
    }

    /// An integer, or a string that holds one.
    pub fn as_integer(&self) -> Option<i64> {
        parse_integer(self.as_bytes()?)
    }

    /// The elements of an aggregate; a map's keys and values alternate. Other replies have none.
    pub fn elements(&self) -> Elements {
        Elements(self.0.slice_ref(split_aggregate(&self.0).unwrap_or_default()))
    }

    /// The keys and values of a map, or of the flat array that stands for one in RESP2.
    pub fn pairs(&self) -> impl Iterator<Item = (Reply, Reply)> + use<> {
        let mut elements = self.elements();
        std::iter::from_fn(move || Some((elements.next()?, elements.next()?)))
    }

    pub fn field(&self, name: &str) -> Option<Reply> {
        let (_, value) = self.pairs().find(|(key, _)| key.as_bytes() == Some(name.as_bytes()))?;
        Some(value)
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The elements of an aggregate reply.
pub struct Elements(Bytes);

impl Iterator for Elements {
    type Item = Reply;

    fn next(&mut self) -> Option<Reply> {
        let length = split_frame(&self.0)?.0.len();
        Some(Reply::from_raw(self.0.split_to(length)))
    }
}
