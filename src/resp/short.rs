//! Finds the frames that most traffic consists of, with no state and in few instructions. Whatever
//! is partial, long, rare or wrong is left to the parser and the scanner.

use super::{Limits, Request, Span, short_header};

const MOST_ARGUMENTS: usize = 32;

/// Room for the arguments of one request at a time. It is meant for the stack.
pub struct ShortRequests {
    spans: [Span; MOST_ARGUMENTS],
    most_arguments: usize,
    longest: usize,
}

impl ShortRequests {
    /// It finds requests that are within the limits, and at most `longest` bytes long.
    #[inline]
    pub fn new(limits: &Limits, longest: usize) -> Self {
        Self {
            spans: Default::default(),
            most_arguments: limits.arguments.min(MOST_ARGUMENTS),
            longest: longest.min(limits.argument_bytes).min(limits.request_bytes),
        }
    }

    /// The request that the bytes start with.
    #[inline(always)]
    pub fn find<'a>(&'a mut self, bytes: &'a [u8]) -> Option<Request<'a>> {
        let (count, mut length, mut start) = short_head(bytes)?;
        if count == 0 || count > self.most_arguments {
            return None;
        }
        let (spans, mut found) = (self.spans.get_mut(..count)?, 0);
        let offset = loop {
            let end = start + length;
            if bytes.get(end..)?.first_chunk()? != b"\r\n" {
                return None;
            }
            spans[found] = Span { start: start as u32, end: end as u32 };
            found += 1;
            if found >= count {
                break end + 2;
            }
            (length, start) = short_header(b'$', bytes, end + 2)?;
        };
        let raw = bytes.get(..offset).filter(|_| offset <= self.longest)?;
        Some(Request::new(raw, spans))
    }
}

/// A request's number of arguments, and the length and the start of its name.
#[inline(always)]
fn short_head(bytes: &[u8]) -> Option<(usize, usize, usize)> {
    const DIGITS: u64 = u64::from_le_bytes([0, 7, 0, 0, 0, 7, 0, 0]);
    // Both numbers are usually below eight, so that one comparison checks both headers.
    let head = u64::from_le_bytes(*bytes.first_chunk()?) ^ u64::from_le_bytes(*b"*0\r\n$0\r\n");
    if head & !DIGITS == 0 {
        return Some(((head >> 8 & 7) as usize, (head >> 40) as usize, 8));
    }
    let (count, offset) = short_header(b'*', bytes, 0)?;
    let (length, start) = short_header(b'$', bytes, offset)?;
    Some((count, length, start))
}

/// The length of a whole reply that is OK, a small count, a string or a null. It may be alone in an
/// array, as a part of an MGET gets it.
#[inline(always)]
pub fn short_reply(bytes: &[u8]) -> Option<usize> {
    let end = match bytes {
        [b'$', ..] => string_end(bytes, 0)?,
        [b'+', b'O', b'K', b'\r', b'\n', ..] => 5,
        [b'*', b'1', b'\r', b'\n', b'_', b'\r', b'\n', ..] => 7,
        [b'*', b'1', b'\r', b'\n', ..] => string_end(bytes, 4)?,
        [b':', b'0'..=b'9', b'\r', b'\n', ..] => 4,
        [b':', ..] => short_header(b':', bytes, 0)?.1,
        [b'_', b'\r', b'\n', ..] => 3,
        _ => return None,
    };
    (end <= bytes.len()).then_some(end)
}

#[inline(always)]
fn string_end(bytes: &[u8], offset: usize) -> Option<usize> {
    match short_header(b'$', bytes, offset) {
        Some((length, body)) => Some(body + length + 2),
        None => bytes.get(offset..)?.starts_with(b"$-1\r\n").then_some(offset + 5),
    }
}
