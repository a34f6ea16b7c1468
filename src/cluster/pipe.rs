//! What links and feeds have in common: a connection that any task of the worker writes to, and
//! whose frames one task hands out, a turn's share at a time.

use std::io;
use std::ops::ControlFlow;
use std::task::{Context, Poll, ready};

use super::Connection;
use crate::net::{Inbox, LARGE, Piece, TURN_BYTES, Wire};
use crate::resp::{ReplyScanner, Scanned};

/// What has been read from a node.
#[derive(Default)]
pub struct Frames {
    inbox: Inbox,
    scanner: ReplyScanner,
    /// The least length of the frame that has arrived in part.
    pub(super) needed: usize,
    pub(super) is_interrupted: bool,
}

impl Frames {
    /// Hands out the whole frames. After a `Break`, the rest follows in the next turn.
    #[inline(always)]
    pub fn for_each(
        &mut self,
        mut handle: impl FnMut(Piece<'_>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.for_each_left(&mut (), |(), _| 0, |(), frame| handle(frame))
    }

    /// Like [`Self::for_each`], but `skim` may first take whole frames from the front of the bytes.
    /// It returns their length.
    #[inline(always)]
    pub(super) fn for_each_left<T>(
        &mut self,
        state: &mut T,
        mut skim: impl FnMut(&mut T, &[u8]) -> usize,
        mut handle: impl FnMut(&mut T, Piece<'_>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.is_interrupted = loop {
            if self.inbox.unread().is_empty() {
                self.needed = 1;
                break false;
            }
            if !self.scanner.is_suspended()
                && let length @ 1.. = skim(state, self.inbox.unread())
            {
                self.inbox.consume(length);
                continue;
            }
            let length = match self.scanner.scan(self.inbox.unread()).map_err(io::Error::other)? {
                Scanned::Reply(length) => length,
                Scanned::Partial(needed) => {
                    self.needed = needed;
                    break false;
                }
            };
            let next = if length < LARGE {
                let next = handle(state, Piece::Small(&self.inbox.unread()[..length]));
                self.inbox.consume(length);
                next
            } else {
                handle(state, Piece::Large(&self.inbox.take(length)))
            };
            if next.is_break() {
                break true;
            }
        };
        Ok(())
    }

    /// Reads nothing more until the next turn.
    pub fn pause(&mut self) {
        self.is_interrupted = true;
    }

    #[inline(always)]
    fn poll(
        &mut self,
        wire: &Wire,
        cx: &mut Context<'_>,
        mut on_read: impl FnMut(&mut Self) -> io::Result<()>,
    ) -> Poll<io::Result<std::convert::Infallible>> {
        let mut allowance = TURN_BYTES;
        loop {
            if !self.is_interrupted {
                // After a failed write the replies that did arrive are still read, up to the error.
                match ready!(self.inbox.poll_fill(wire, cx, self.needed, TURN_BYTES))? {
                    0 => return Poll::Ready(Err(io::Error::other("it closed the connection"))),
                    length => allowance = allowance.saturating_sub(length),
                }
            }
            on_read(self)?;
            if allowance == 0 || self.is_interrupted {
                wire.reactor().wake_next_turn(cx.waker());
                return Poll::Pending;
            }
        }
    }
}

/// Sends what is written to `wire` and calls `on_read` after each read. Returns why it ended.
pub async fn serve_pipe(
    wire: &Wire,
    connection: Connection,
    mut on_read: impl FnMut(&mut Frames) -> io::Result<()>,
) -> io::Error {
    wire.attach(connection.into_stream()).await;
    let mut frames = Frames::default();
    std::future::poll_fn(|cx| {
        wire.resume();
        let ended = frames.poll(wire, cx, &mut on_read);
        frames.inbox.release(wire.reactor());
        ended.map(|Err(error)| error)
    })
    .await
}
