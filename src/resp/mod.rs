//! The Redis protocol, without sockets: find frames and arguments in bytes, and write replies.

mod inline;
mod parser;
mod reply;
mod request;
mod scanner;
mod write;

#[cfg(test)]
mod tests;

pub use parser::{Limits, Parsed, ProtocolError, RequestParser};
pub use reply::Reply;
pub(crate) use reply::{ABORTED, Fault};
pub(crate) use request::{Request, RequestBuf, Span};
pub(crate) use scanner::split_aggregate;
pub use scanner::{ReplyScanner, Scanned, split_frame};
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

/// Reads the one to five digits and the line end that nearly every length is made of.
/// Returns the length and the offset after the line; anything else is left to a slower path.
#[inline(always)]
fn short_length(bytes: &[u8], start: usize) -> Option<(usize, usize)> {
    let digit = |byte: u8| usize::from(byte - b'0');
    match bytes.get(start..start + 4) {
        Some(&[ones @ b'0'..=b'9', b'\r', b'\n', _]) => Some((digit(ones), start + 3)),
        Some(&[tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n']) => {
            Some((digit(tens) * 10 + digit(ones), start + 4))
        }
        _ => short_length_by_digit(bytes, start),
    }
}

#[inline(never)]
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
