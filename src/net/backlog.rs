//! The requests that a connection has yet to get replies to, oldest first.
//!
//! Their bytes are kept for a retry. The socket is written from the same copy.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;

use super::{LARGE, Piece, Wire, append};
use crate::resp::short_reply;

/// The length of an entry whose bytes are shared.
const SHARED: usize = usize::MAX;

#[derive(Clone, Copy)]
struct Entry {
    ticket: u64,
    length: usize,
}

#[derive(Default)]
pub struct Backlog {
    entries: Vec<Entry>,
    first_entry: usize,
    bytes: Vec<u8>,
    first_byte: usize,
    /// How many of `bytes` the wire has been given.
    flushed: usize,
    shared: VecDeque<Bytes>,
    /// How many requests have been removed, and their size.
    removed: u64,
    removed_bytes: u64,
}

/// The oldest requests of a backlog, beside the bytes that begin with their replies.
pub struct ShortReplies<'a> {
    entries: &'a [Entry],
    requests: &'a [u8],
    replies: &'a [u8],
}

impl Backlog {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len() - self.first_entry
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many requests came before the oldest.
    #[inline]
    pub fn removed(&self) -> u64 {
        self.removed
    }

    /// Call [`Self::flush`] when the turn ends.
    #[inline(always)]
    pub fn push(&mut self, ticket: u64, request: Piece<'_>, wire: &Rc<Wire>) {
        match request {
            Piece::Small(bytes) => {
                self.entries.push(Entry { ticket, length: bytes.len() });
                append(&mut self.bytes, bytes);
            }
            Piece::Large(bytes) => self.push_shared(ticket, bytes, wire),
        }
    }

    #[cold]
    fn push_shared(&mut self, ticket: u64, request: &Bytes, wire: &Rc<Wire>) {
        wire.put(Piece::Small(self.take_unflushed()));
        wire.put(Piece::Large(request));
        self.shared.push_back(request.clone());
        self.entries.push(Entry { ticket, length: SHARED });
    }

    pub fn flush(&mut self, wire: &Rc<Wire>) {
        if self.flushed < self.bytes.len() {
            wire.write_through(self.take_unflushed());
        }
    }

    fn take_unflushed(&mut self) -> &[u8] {
        let start = std::mem::replace(&mut self.flushed, self.bytes.len());
        &self.bytes[start..]
    }

    /// With its ticket.
    #[inline]
    pub fn oldest(&self) -> Option<(u64, Piece<'_>)> {
        let Entry { ticket, length } = *self.entries.get(self.first_entry)?;
        match length {
            SHARED => Some((ticket, Piece::Large(self.shared.front()?))),
            _ => Some((ticket, Piece::Small(&self.bytes[self.first_byte..][..length]))),
        }
    }

    /// Where the oldest request ends in the stream of all bytes sent.
    pub fn end_of_oldest(&self) -> Option<u64> {
        Some(self.removed_bytes + self.oldest()?.1.len() as u64)
    }

    #[inline]
    pub fn remove_oldest(&mut self) {
        match self.entries[self.first_entry].length {
            SHARED => {
                self.removed_bytes += self.shared.pop_front().map_or(0, |it| it.len() as u64);
                self.remove(1, 0);
            }
            length => self.remove(1, length),
        }
    }

    /// Lets `take` have the `replies` to at most `most` requests, and removes those that it took.
    /// Returns their number, and the length of their replies.
    #[inline(always)]
    pub fn answer(
        &mut self,
        most: usize,
        replies: &[u8],
        take: impl FnOnce(&mut ShortReplies<'_>),
    ) -> (usize, usize) {
        let (entries, requests) =
            (&self.entries[self.first_entry..][..most], &self.bytes[self.first_byte..]);
        let mut left = ShortReplies { entries, requests, replies };
        take(&mut left);
        let (count, length) = (most - left.entries.len(), replies.len() - left.replies.len());
        self.remove(count, requests.len() - left.requests.len());
        (count, length)
    }

    #[inline]
    fn remove(&mut self, count: usize, bytes: usize) {
        self.first_entry += count;
        self.first_byte += bytes;
        self.removed += count as u64;
        self.removed_bytes += bytes as u64;
    }

    /// Reuses the room of the requests that were removed.
    #[inline]
    pub fn compact(&mut self) {
        let spent = self.first_byte.min(self.flushed);
        if spent * 2 >= self.bytes.len() {
            self.bytes.drain(..spent);
            self.first_byte -= spent;
            self.flushed -= spent;
        }
        if self.first_entry * 2 >= self.entries.len() {
            self.entries.drain(..std::mem::take(&mut self.first_entry));
        }
    }

    /// Frees the memory that a burst left behind.
    pub fn shrink(&mut self) {
        self.bytes.shrink_to(LARGE);
        self.entries.shrink_to(1024);
    }
}

impl ShortReplies<'_> {
    /// Offers each ticket with its request and its reply, until `take` declines one or the next is
    /// not a [`short_reply`]. So none is an error.
    #[inline(always)]
    pub fn take_while(&mut self, mut take: impl FnMut(u64, &[u8], &[u8]) -> bool) {
        let Self { mut entries, mut requests, mut replies } = *self;
        while let [entry, later_entries @ ..] = entries
            && let Some((request, later_requests)) = requests.split_at_checked(entry.length)
            && let Some((reply, later_replies)) =
                short_reply(replies).map(|it| replies.split_at(it))
            && take(entry.ticket, request, reply)
        {
            (entries, requests, replies) = (later_entries, later_requests, later_replies);
        }
        *self = Self { entries, requests, replies };
    }
}
