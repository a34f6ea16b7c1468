//! Finds where a reply ends. Nesting needs no stack: it only adds to the count of missing frames.

use super::{parse_integer, short_header, short_reply};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the reply is not valid RESP")]
pub struct MalformedReply;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scanned {
    /// A whole reply of this length.
    Reply(usize),
    /// Nothing whole yet; the reply has at least this length.
    Partial(usize),
}

/// After [`Scanned::Partial`], pass the same bytes again with more behind them.
#[derive(Default)]
pub struct ReplyScanner {
    offset: usize,
    missing_frames: usize,
    /// How far the line at `offset` has been searched for its end.
    searched: usize,
}

impl ReplyScanner {
    #[inline(always)]
    pub fn scan(&mut self, bytes: &[u8]) -> Result<Scanned, MalformedReply> {
        match short_reply(bytes) {
            Some(length) if !self.is_suspended() => Ok(Scanned::Reply(length)),
            _ => self.scan_any(bytes),
        }
    }

    /// Whether it has passed over part of a reply.
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.offset > 0 || self.searched > 0
    }

    fn scan_any(&mut self, bytes: &[u8]) -> Result<Scanned, MalformedReply> {
        let (mut offset, mut missing) = (self.offset, self.missing_frames.max(1));
        let needed = loop {
            let Some(&marker) = bytes.get(offset) else { break offset + 1 };
            let (length, body) = match marker {
                b'$' | b'=' | b'!' | b'*' | b'~' | b'>' | b'%' | b'|' => {
                    match short_header(marker, bytes, offset) {
                        Some((length, body)) => (Some(length), body),
                        None => match self.line_end(bytes, offset) {
                            Some(end) => (long_length(&bytes[offset + 1..end])?, end),
                            None => break bytes.len() + 1,
                        },
                    }
                }
                b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => {
                    match self.line_end(bytes, offset) {
                        Some(end) => (None, end),
                        None => break bytes.len() + 1,
                    }
                }
                _ => return Err(MalformedReply),
            };
            let (end, nested) = match (marker, length) {
                (_, None) => (body, 0),
                (b'$' | b'=' | b'!', Some(length)) => (body + length + 2, 0),
                (b'%', Some(pairs)) => (body, pairs * 2),
                // Attributes belong to the reply that follows them.
                (b'|', Some(pairs)) => (body, pairs * 2 + 1),
                (_, Some(elements)) => (body, elements),
            };
            if end > bytes.len() {
                break end;
            }
            offset = end;
            missing = (missing - 1).checked_add(nested).ok_or(MalformedReply)?;
            if missing == 0 {
                *self = Self::default();
                return Ok(Scanned::Reply(offset));
            }
        };
        (self.offset, self.missing_frames) = (offset, missing);
        Ok(Scanned::Partial(needed))
    }

    #[inline]
    fn line_end(&mut self, bytes: &[u8], offset: usize) -> Option<usize> {
        let from = self.searched.max(offset);
        let found = memchr::memchr(b'\n', &bytes[from..]).map(|at| from + at);
        self.searched = found.unwrap_or(bytes.len());
        found.map(|at| at + 1)
    }
}

/// `None` is RESP2's null.
#[cold]
fn long_length(line: &[u8]) -> Result<Option<usize>, MalformedReply> {
    match line.strip_suffix(b"\r\n").and_then(parse_integer) {
        Some(-1) => Ok(None),
        Some(length @ 0..0x100_0000_0000) => Ok(Some(length as usize)),
        _ => Err(MalformedReply),
    }
}

/// Splits the first frame off bytes that hold whole frames.
#[inline]
pub fn split_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match ReplyScanner::default().scan(bytes) {
        Ok(Scanned::Reply(length)) => Some(bytes.split_at(length)),
        _ => None,
    }
}

/// The elements of an array, set, push or map, still encoded.
#[inline]
pub fn split_aggregate(frame: &[u8]) -> Option<&[u8]> {
    let [b'*' | b'~' | b'>' | b'%', rest @ ..] = frame else { return None };
    let line = rest.iter().position(|byte| *byte == b'\n')?;
    Some(&rest[line + 1..])
}
