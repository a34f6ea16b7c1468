//! A request as its encoded bytes plus the places of its arguments.

use std::ops::Range;

use bytes::Bytes;

use super::RespWrite;

/// Where an argument lies within its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub(super) start: u32,
    pub(super) end: u32,
}

/// A borrowed request. It has at least one argument, the command's name.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    raw: &'a [u8],
    spans: &'a [Span],
    /// Set when `raw` is reference-counted, so that a large request is kept without a copy.
    owner: Option<&'a Bytes>,
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn new(raw: &'a [u8], spans: &'a [Span]) -> Self {
        Self { raw, spans, owner: None }
    }

    /// The request as it goes on the wire.
    #[inline]
    pub fn raw(&self) -> &'a [u8] {
        self.raw
    }

    #[inline]
    pub fn owner(&self) -> Option<&'a Bytes> {
        self.owner
    }

    /// The number of arguments, the command's name included.
    #[inline]
    pub fn arg_count(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        let span = self.spans.get(index)?;
        self.raw.get(span.start as usize..span.end as usize)
    }

    /// An argument, or nothing but an empty string past the last one.
    #[inline]
    pub fn arg(&self, index: usize) -> &'a [u8] {
        self.get(index).unwrap_or_default()
    }

    /// Arguments after the name with their headers and line ends, ready to be part of another request.
    #[inline]
    pub fn encoded_args(&self, indexes: Range<usize>) -> &'a [u8] {
        let end_of = |index: usize| self.spans[index - 1].end as usize + 2;
        &self.raw[end_of(indexes.start)..end_of(indexes.end)]
    }

    /// Like [`Self::encoded_args`], for the command's name.
    pub fn encoded_name(&self) -> &'a [u8] {
        let start = self.raw.iter().position(|byte| *byte == b'$').unwrap_or_default();
        &self.raw[start..self.spans[0].end as usize + 2]
    }

    /// Appends the request with its first argument after the name replaced.
    pub fn write_with_key(&self, key: &[u8], out: &mut Vec<u8>) {
        out.put_raw(&self.raw[..self.spans[0].end as usize + 2]);
        out.put_bulk(key);
        out.put_raw(&self.raw[self.spans[1].end as usize + 2..]);
    }

    pub fn args(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + DoubleEndedIterator + use<'a> {
        let request = *self;
        (0..self.arg_count()).map(move |index| request.arg(index))
    }

    /// Whether the server takes an argument for `word`: in any case, and up to a zero byte.
    pub fn is(&self, index: usize, word: &str) -> bool {
        matches!(self.arg(index).split_at_checked(word.len()),
            Some((start, [] | [0, ..])) if start.eq_ignore_ascii_case(word.as_bytes()))
    }

    pub fn integer(&self, index: usize) -> Option<i64> {
        super::parse_integer(self.arg(index))
    }

    pub fn to_buf(self) -> RequestBuf {
        let raw = self.owner.cloned();
        RequestBuf {
            raw: raw.unwrap_or_else(|| Bytes::copy_from_slice(self.raw)),
            spans: self.spans.to_vec(),
        }
    }
}

/// An owned request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestBuf {
    raw: Bytes,
    spans: Vec<Span>,
}

impl RequestBuf {
    pub fn new<T: AsRef<[u8]>>(args: &[T]) -> Self {
        let size: usize = args.iter().map(|arg| arg.as_ref().len() + 16).sum();
        let mut raw = Vec::with_capacity(size + 16);
        raw.put_array(args.len());
        let spans = args.iter().map(|arg| {
            raw.put_bulk(arg);
            let end = raw.len() - 2;
            Span { start: (end - arg.as_ref().len()) as u32, end: end as u32 }
        });
        let spans = spans.collect();
        Self { raw: raw.into(), spans }
    }

    pub(super) fn from_parts(raw: Bytes, spans: Vec<Span>) -> Self {
        Self { raw, spans }
    }

    pub fn view(&self) -> Request<'_> {
        Request { raw: &self.raw, spans: &self.spans, owner: Some(&self.raw) }
    }

    pub fn raw(&self) -> &Bytes {
        &self.raw
    }
}
