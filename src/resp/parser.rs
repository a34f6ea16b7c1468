//! Finds requests in a client's bytes, resuming a partial one where scanning stopped.

use bytes::Bytes;

use super::{Request, RequestBuf, Span, inline, parse_integer, short_header};

/// The longest inline request or header line, as in the server.
const MAX_LINE: usize = 64 * 1024;

/// The sizes past which a request is refused, from its headers alone.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub arguments: usize,
    pub argument_bytes: usize,
    pub request_bytes: usize,
}

impl Limits {
    /// Only what the encoding itself can hold.
    pub const NONE: Self = Self {
        arguments: i32::MAX as usize,
        argument_bytes: 512 << 20,
        request_bytes: u32::MAX as usize,
    };

    /// The server's limits for a client that has yet to authenticate.
    pub const UNAUTHENTICATED: Self = Self { arguments: 10, argument_bytes: 16384, ..Self::NONE };
}

/// A request that cannot be framed. The texts are the server's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("too big inline request")]
    InlineTooBig,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("too big mbulk count string")]
    CountLineTooBig,
    #[error("invalid multibulk length")]
    InvalidCount,
    #[error("unauthenticated multibulk length")]
    UnauthenticatedCount,
    #[error("too big bulk count string")]
    LengthLineTooBig,
    #[error("expected '$', got '{}'", char::from(*.0))]
    ExpectedBulk(u8),
    #[error("invalid bulk length")]
    InvalidLength,
    #[error("unauthenticated bulk length")]
    UnauthenticatedLength,
    /// Some servers skip these two bytes unseen and others hang up, which a shared connection
    /// cannot risk.
    #[error("invalid CRLF in request")]
    InvalidLineEnd,
    #[error("request is larger than clients.query_limit")]
    RequestTooBig,
}

/// What the bytes start with. Each length counts from their start.
#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    /// A whole request, available from [`RequestParser::request`].
    Request(usize),
    /// An inline request, encoded anew.
    Inline(usize, Box<RequestBuf>),
    /// A blank line or an empty array, which gets no reply.
    Blank(usize),
    /// Nothing whole yet; the request has at least this length.
    Partial(usize),
}

/// After [`Parsed::Partial`], pass the same bytes again with more behind them.
#[derive(Default)]
pub struct RequestParser {
    spans: Vec<Span>,
    missing_arguments: usize,
    /// The start of the first header that has not been accepted.
    offset: usize,
    /// How far the line at `offset` has been searched for its end.
    searched: usize,
}

impl RequestParser {
    pub fn parse(&mut self, bytes: &[u8], limits: &Limits) -> Result<Parsed, ProtocolError> {
        let (mut offset, mut missing) = (self.offset, self.missing_arguments);
        if missing == 0 {
            match bytes.first() {
                Some(b'*') => {}
                Some(_) => return self.parse_inline(bytes),
                None => return Ok(Parsed::Partial(1)),
            }
            (missing, offset) = match short_header(b'*', bytes, 0) {
                Some(header) => header,
                None => match self.parse_count(bytes)? {
                    Some(header) => header,
                    None => return Ok(Parsed::Partial(bytes.len() + 1)),
                },
            };
            if missing == 0 {
                self.searched = 0;
                return Ok(Parsed::Blank(offset));
            }
            if missing > limits.arguments {
                return Err(ProtocolError::UnauthenticatedCount);
            }
            self.spans.clear();
        }
        while missing > 0 {
            let (length, start) = match short_header(b'$', bytes, offset) {
                Some(header) => header,
                None => match self.parse_length(bytes, offset)? {
                    Some(header) => header,
                    None => return Ok(self.suspend(offset, missing, bytes.len() + 1)),
                },
            };
            let end = start + length;
            if length > limits.argument_bytes || end + 2 > limits.request_bytes {
                return Err(oversized(length, limits));
            }
            match bytes.get(end..end + 2) {
                Some(b"\r\n") => {}
                Some(_) => return Err(ProtocolError::InvalidLineEnd),
                None => return Ok(self.suspend(offset, missing, end + 2)),
            }
            self.spans.push(Span { start: start as u32, end: end as u32 });
            offset = end + 2;
            missing -= 1;
        }
        (self.offset, self.missing_arguments, self.searched) = (0, 0, 0);
        Ok(Parsed::Request(offset))
    }

    /// The request just found, given exactly its bytes.
    #[inline]
    pub fn request<'a>(&'a self, raw: &'a [u8]) -> Request<'a> {
        Request::new(raw, &self.spans)
    }

    pub fn request_buf(&mut self, raw: Bytes) -> RequestBuf {
        RequestBuf::from_parts(raw, std::mem::take(&mut self.spans))
    }

    /// Gives back the memory that a request with many arguments took.
    pub fn shrink(&mut self) {
        if self.missing_arguments == 0 && self.spans.capacity() > 64 {
            self.spans = Vec::new();
        }
    }

    /// Whether it has seen part of a request.
    pub fn is_suspended(&self) -> bool {
        self.missing_arguments > 0 || self.searched > 0
    }

    fn suspend(&mut self, offset: usize, missing: usize, needed: usize) -> Parsed {
        (self.offset, self.missing_arguments) = (offset, missing);
        Parsed::Partial(needed)
    }

    #[cold]
    fn parse_count(&mut self, bytes: &[u8]) -> Result<Option<(usize, usize)>, ProtocolError> {
        let Some(line) = self.header_line(bytes, 0, ProtocolError::CountLineTooBig)? else {
            return Ok(None);
        };
        let count = number_in(line).filter(|count| *count <= i64::from(i32::MAX));
        let count = count.ok_or(ProtocolError::InvalidCount)?;
        Ok(Some((count.max(0) as usize, line.len())))
    }

    #[cold]
    fn parse_length(
        &mut self,
        bytes: &[u8],
        offset: usize,
    ) -> Result<Option<(usize, usize)>, ProtocolError> {
        let Some(line) = self.header_line(bytes, offset, ProtocolError::LengthLineTooBig)? else {
            return Ok(None);
        };
        if line[0] != b'$' {
            return Err(ProtocolError::ExpectedBulk(line[0]));
        }
        let length = number_in(line).and_then(|length| usize::try_from(length).ok());
        let length = length.filter(|length| *length <= Limits::NONE.argument_bytes);
        Ok(Some((length.ok_or(ProtocolError::InvalidLength)?, offset + line.len())))
    }

    /// The line at `offset`, up to its carriage return and the byte after it.
    fn header_line<'a>(
        &mut self,
        bytes: &'a [u8],
        offset: usize,
        too_big: ProtocolError,
    ) -> Result<Option<&'a [u8]>, ProtocolError> {
        let end = self.find(b'\r', bytes, offset, too_big)?;
        Ok(end.and_then(|end| bytes.get(offset..end + 2)))
    }

    fn find(
        &mut self,
        terminator: u8,
        bytes: &[u8],
        offset: usize,
        too_big: ProtocolError,
    ) -> Result<Option<usize>, ProtocolError> {
        let from = self.searched.max(offset);
        let until = bytes.len().min(offset + MAX_LINE + 1);
        let found = memchr::memchr(terminator, &bytes[from..until]).map(|at| from + at);
        self.searched = found.unwrap_or(until);
        match found {
            None if until > offset + MAX_LINE => Err(too_big),
            found => Ok(found),
        }
    }

    #[cold]
    fn parse_inline(&mut self, bytes: &[u8]) -> Result<Parsed, ProtocolError> {
        let Some(end) = self.find(b'\n', bytes, 0, ProtocolError::InlineTooBig)? else {
            return Ok(Parsed::Partial(bytes.len() + 1));
        };
        self.searched = 0;
        let words = inline::split(&bytes[..end]).ok_or(ProtocolError::UnbalancedQuotes)?;
        if words.is_empty() {
            return Ok(Parsed::Blank(end + 1));
        }
        Ok(Parsed::Inline(end + 1, Box::new(RequestBuf::new(&words))))
    }
}

fn number_in(line: &[u8]) -> Option<i64> {
    parse_integer(line[1..].strip_suffix(b"\r\n")?)
}

#[cold]
fn oversized(length: usize, limits: &Limits) -> ProtocolError {
    if length <= limits.argument_bytes {
        ProtocolError::RequestTooBig
    } else if limits.arguments == Limits::UNAUTHENTICATED.arguments {
        ProtocolError::UnauthenticatedLength
    } else {
        ProtocolError::InvalidLength
    }
}

impl RequestBuf {
    /// Finds the arguments of an encoded request again.
    pub fn decode(raw: Bytes) -> Option<Self> {
        let mut parser = RequestParser::default();
        match parser.parse(&raw, &Limits::NONE) {
            Ok(Parsed::Request(length)) => Some(parser.request_buf(raw.slice(..length))),
            _ => None,
        }
    }
}
