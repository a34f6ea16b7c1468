//! Bytes that wait to be written to a socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use super::{Stream, TURN_BYTES};

const MAX_SLICES: usize = 64;

/// Sealed chunks, followed by an open buffer to which small frames are appended.
#[derive(Default)]
pub struct Outbox {
    chunks: VecDeque<Bytes>,
    chunk_bytes: usize,
    /// What has been written of the first chunk, which is freed only as a whole.
    spent: usize,
    pub open: Vec<u8>,
    /// How much has ever been written.
    pub sent: u64,
}

impl Outbox {
    #[inline]
    pub fn unsent(&self) -> usize {
        self.chunk_bytes + self.open.len()
    }

    pub fn memory(&self) -> usize {
        self.unsent() + self.spent
    }

    pub fn push_shared(&mut self, bytes: Bytes) {
        self.seal();
        self.chunk_bytes += bytes.len();
        self.chunks.push_back(bytes);
    }

    pub fn discard(&mut self) {
        *self = Self { sent: self.sent, ..Self::default() };
    }

    pub fn seal(&mut self) {
        if !self.open.is_empty() {
            self.chunk_bytes += self.open.len();
            self.chunks.push_back(std::mem::take(&mut self.open).into_boxed_slice().into());
        }
    }

    /// Returns whether all has been written, rather than only a turn's share.
    pub fn poll_drain(
        &mut self,
        stream: &mut Stream,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<bool>> {
        let (mut stream, end_of_turn) = (Pin::new(stream), self.sent + TURN_BYTES as u64);
        while self.unsent() > 0 {
            if self.sent >= end_of_turn {
                return Poll::Ready(Ok(false));
            }
            let written = if self.chunks.is_empty() {
                ready!(stream.as_mut().poll_write(cx, &self.open))?
            } else {
                let all = self.chunks.iter().map(|chunk| &chunk[..]).chain([&self.open[..]]);
                let shares = all.take(MAX_SLICES).scan(TURN_BYTES, |left, chunk| {
                    let share = &chunk[..chunk.len().min(*left)];
                    (std::mem::replace(left, *left - share.len()) > 0).then(|| IoSlice::new(share))
                });
                let slices: Vec<_> = shares.collect();
                ready!(stream.as_mut().poll_write_vectored(cx, &slices))?
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.advance(written);
        }
        stream.poll_flush(cx).map_ok(|()| true)
    }

    fn advance(&mut self, mut written: usize) {
        self.sent += written as u64;
        if written == self.unsent() {
            (self.chunks, self.chunk_bytes, self.spent) = (VecDeque::new(), 0, 0);
            self.open.clear();
            return;
        }
        if written > self.chunk_bytes {
            self.seal();
        }
        self.chunk_bytes -= written;
        while let Some(chunk) = self.chunks.front_mut() {
            if written < chunk.len() {
                self.spent += written;
                return chunk.advance(written);
            }
            self.spent = 0;
            written -= chunk.len();
            self.chunks.pop_front();
        }
    }
}
