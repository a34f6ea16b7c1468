//! The Redis protocol, without sockets: find frames and arguments in bytes, and write replies.

mod inline;
mod parser;
mod reply;
mod request;
mod scanner;
mod short;
mod write;

#[cfg(test)]
mod tests;

pub use parser::{Limits, Parsed, ProtocolError, RequestParser};
pub use reply::Reply;
pub(crate) use reply::{ABORTED, Fault};
pub(crate) use request::{Request, RequestBuf, Span};
pub(crate) use scanner::split_aggregate;
pub use scanner::{ReplyScanner, Scanned, split_frame};
pub(crate) use short::{ShortRequests, short_reply};
pub(crate) use write::Protocol;
pub use write::RespWrite;

/// Parses a decimal integer as strictly as the server does: no `+`, spaces or leading zeros.
pub(crate) fn parse_integer(text: &[u8]) -> Option<i64> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if text != b"0" && !matches!(digits.first(), Some(b'1'..=b'9')) {
        return None;
    }
    str::from_utf8(text).ok()?.parse().ok()
}

/// Reads the `marker`, one to five digits and the line end that nearly every header is made of.
/// Returns the length and the offset after the line; anything else is left to a slower path.
#[inline(always)]
fn short_header(marker: u8, bytes: &[u8], offset: usize) -> Option<(usize, usize)> {
    let &[first, ref after @ ..] = bytes.get(offset..)?.first_chunk::<5>()?;
    if first != marker {
        return None;
    }
    // Only a digit is less than ten away from a zero, and only the same byte is none away.
    let word = u32::from_le_bytes(*after);
    let ones = (word ^ u32::from_le_bytes(*b"0\r\n\0")) & 0xff_ffff;
    if ones < 10 {
        return Some((ones as usize, offset + 4));
    }
    let digits = word ^ u32::from_le_bytes(*b"00\r\n");
    if digits >> 8 >= 10 {
        return short_length_by_digit(bytes, offset + 1);
    }
    let (tens, ones) = (digits & 0xff, digits >> 8);
    (1..10).contains(&tens).then_some(((tens * 10 + ones) as usize, offset + 5))
}

#[inline(always)]
fn short_length_by_digit(bytes: &[u8], start: usize) -> Option<(usize, usize)> {
    let mut length = usize::from(bytes.get(start)?.wrapping_sub(b'0'));
    if length > 9 {
        return None;
    }
    for at in start + 1..start + 6 {
        let [byte, next] = *bytes.get(at..)?.first_chunk()?;
        if [byte, next] == *b"\r\n" {
            return Some((length, at + 2));
        }
        if !byte.is_ascii_digit() || length == 0 {
            return None;
        }
        length = length * 10 + usize::from(byte - b'0');
    }
    None
}
