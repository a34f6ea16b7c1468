//! Bytes that have been read from a socket and not yet used.

use std::io;

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::ReadBuf;

use super::{LARGE, Reactor, Wire};

/// Reads into the worker's buffer when it can; only leftovers get memory of their own.
#[derive(Default)]
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    is_borrowed: bool,
}

impl Inbox {
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    #[inline]
    pub fn consume(&mut self, length: usize) {
        self.start += length;
    }

    /// Takes the first `length` bytes, without a copy if they are most of the buffer.
    pub fn take(&mut self, length: usize) -> Bytes {
        let range = self.start..self.start + length;
        if self.is_borrowed || length < self.buffer.capacity() / 2 {
            self.start = range.end;
            return Bytes::copy_from_slice(&self.buffer[range]);
        }
        let rest = self.buffer[range.end..].to_vec();
        let mut whole = std::mem::replace(&mut self.buffer, rest);
        self.start = 0;
        whole.truncate(range.end);
        Bytes::from(whole.into_boxed_slice()).slice(range)
    }

    /// Reads up to `most` bytes; zero means the end. `needed` is the least length of the first frame.
    /// Call [`Self::release`] before the task yields.
    #[inline]
    pub fn poll_fill(
        &mut self,
        wire: &Wire,
        cx: &mut Context<'_>,
        needed: usize,
        most: usize,
    ) -> Poll<io::Result<usize>> {
        self.make_room(wire.reactor(), needed);
        let spare = self.buffer.spare_capacity_mut();
        let room = spare.len().min(most);
        let mut spare = ReadBuf::uninit(&mut spare[..room]);
        ready!(wire.poll_read(cx, &mut spare))?;
        let read = spare.filled().len();
        // SAFETY: `ReadBuf` guarantees that its filled part, which starts at the old length, is
        // initialized.
        unsafe { self.buffer.set_len(self.buffer.len() + read) };
        Poll::Ready(Ok(read))
    }

    /// Gives the worker's buffer back, and frees memory that holds little.
    #[inline]
    pub fn release(&mut self, reactor: &Reactor) {
        if self.is_borrowed || self.unread().len() < self.start / 4 {
            let rest = self.unread().to_vec();
            let old = std::mem::replace(&mut self.buffer, rest);
            if self.is_borrowed {
                reactor.read_buffer.set(old);
            }
            (self.start, self.is_borrowed) = (0, false);
        }
    }

    #[inline]
    fn make_room(&mut self, reactor: &Reactor, needed: usize) {
        let unread = self.unread().len();
        if unread > LARGE / 2 || needed > LARGE {
            return self.grow(reactor, needed);
        }
        if self.is_borrowed {
            self.buffer.drain(..self.start);
        } else {
            let mut shared = reactor.read_buffer.take();
            shared.clear();
            shared.reserve_exact(LARGE);
            shared.extend_from_slice(self.unread());
            (self.buffer, self.is_borrowed) = (shared, true);
        }
        self.start = 0;
    }

    /// Grows in proportion to what has really arrived, so a false length costs no memory.
    fn grow(&mut self, reactor: &Reactor, needed: usize) {
        self.release(reactor);
        let unread = self.unread().len();
        let missing = needed.saturating_sub(unread);
        let spare = self.buffer.capacity() - self.buffer.len();
        if spare < missing.clamp(1024, LARGE / 8) {
            self.buffer.drain(..self.start);
            self.start = 0;
            let step = (missing + 1024).clamp(unread / 4, unread.max(LARGE));
            self.buffer.reserve_exact(step.max(LARGE / 8));
        }
    }
}
