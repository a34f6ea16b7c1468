//! A socket that one task reads and any task of the worker may write to.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::outbox::Outbox;
use super::reactor::Output;
use super::{Piece, Reactor, Stream, TURN_BYTES, append};

/// An open buffer is sealed at this size, so that a backlog is freed as it drains.
const SEAL_AT: usize = 256 * 1024;
const WORTH_NO_COPY: usize = 4096;
/// Output of this size is worth a write of its own.
const LINGER_BELOW: usize = 32 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Everything has been written.
    Idle,
    /// To be written at the end of this turn.
    Queued,
    /// Held back briefly, because more is about to follow.
    Lingering,
    /// The socket is full, has had its turn, or is not there yet. The owner is woken when it can go on.
    Blocked,
    /// Writing failed; output is discarded.
    Broken,
}

pub struct Wire {
    reactor: Rc<Reactor>,
    stream: RefCell<Option<Stream>>,
    outbox: RefCell<Outbox>,
    state: Cell<State>,
    expects_more: Cell<bool>,
    /// Whether the reactor will see to it that lingering ends.
    has_deadline: Cell<bool>,
    owner: RefCell<Waker>,
}

impl Wire {
    /// Output is kept until a stream is attached.
    pub fn new(reactor: Rc<Reactor>) -> Rc<Self> {
        Rc::new(Self {
            reactor,
            stream: RefCell::new(None),
            outbox: RefCell::default(),
            state: Cell::new(State::Blocked),
            expects_more: Cell::new(false),
            has_deadline: Cell::new(false),
            owner: RefCell::new(Waker::noop().clone()),
        })
    }

    /// Makes the current task the owner, which must call [`Self::resume`] whenever it wakes.
    pub async fn attach(&self, stream: Stream) {
        self.owner.replace(std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
        if self.state.get() != State::Broken {
            self.stream.replace(Some(stream));
        }
    }

    #[inline]
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }

    /// Appends whatever `write` adds to the buffer.
    #[inline(always)]
    pub fn write(self: &Rc<Self>, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(mut buffer) = self.open_buffer() {
            write(&mut buffer);
        }
    }

    /// `None` if output is no longer wanted.
    #[inline(always)]
    fn open_buffer(self: &Rc<Self>) -> Option<RefMut<'_, Vec<u8>>> {
        let mut outbox = self.outbox.borrow_mut();
        let is_prepared = self.state.get() == State::Queued && outbox.open.len() < SEAL_AT;
        (is_prepared || self.prepare(&mut outbox)).then(|| RefMut::map(outbox, |it| &mut it.open))
    }

    #[inline(always)]
    pub fn put(self: &Rc<Self>, piece: Piece<'_>) {
        match piece {
            Piece::Large(bytes) => self.put_shared(bytes),
            Piece::Small(bytes) => {
                if let Some(mut buffer) = self.open_buffer() {
                    append(&mut buffer, bytes);
                }
            }
        }
    }

    /// Like [`Self::put`], when nothing else will follow in this turn. A frame of some size is then
    /// written from where it lies, which saves a copy.
    #[inline(always)]
    pub fn put_last(self: &Rc<Self>, piece: Piece<'_>) {
        match piece {
            Piece::Small(bytes) if bytes.len() >= WORTH_NO_COPY => self.write_through(bytes),
            _ => self.put(piece),
        }
    }

    /// Writes from where the bytes lie if nothing is ahead of them, and copies only what is left.
    pub(super) fn write_through(self: &Rc<Self>, bytes: &[u8]) {
        let (mut written, mut needs_flush) = (0, false);
        if let (State::Idle, Some(stream)) = (self.state.get(), &mut *self.stream.borrow_mut()) {
            let share = &bytes[..bytes.len().min(TURN_BYTES)];
            // An error shows again when the rest is flushed.
            written = match stream {
                Stream::Tcp(socket) => socket.try_write(share).unwrap_or(0),
                Stream::Other(stream) => {
                    let owner = self.owner.borrow();
                    needs_flush = true;
                    match Pin::new(stream).poll_write(&mut Context::from_waker(&owner), share) {
                        Poll::Ready(Ok(written)) => written,
                        Poll::Ready(Err(_)) | Poll::Pending => 0,
                    }
                }
            };
            self.outbox.borrow_mut().sent += written as u64;
        }
        // TLS may have kept what it took.
        if written < bytes.len() || needs_flush {
            self.put(Piece::Small(&bytes[written..]));
        }
    }

    fn put_shared(self: &Rc<Self>, bytes: &Bytes) {
        let mut outbox = self.outbox.borrow_mut();
        if self.prepare(&mut outbox) {
            outbox.push_shared(bytes.clone());
        }
    }

    /// While more is expected, a little output waits for it, for a few milliseconds at most. A write
    /// costs far more than the bytes in it.
    #[inline]
    pub fn expect_more(&self, is_expected: bool) {
        self.expects_more.set(is_expected);
    }

    /// Returns false if output is no longer wanted.
    fn prepare(self: &Rc<Self>, outbox: &mut Outbox) -> bool {
        match self.state.get() {
            State::Broken => return false,
            State::Idle => {
                self.state.set(State::Queued);
                self.reactor.flush_later(self.clone());
                outbox.open = self.reactor.lend_buffer();
            }
            State::Lingering => {
                self.state.set(State::Queued);
                self.reactor.flush_later(self.clone());
            }
            State::Queued | State::Blocked if outbox.open.len() >= SEAL_AT => outbox.seal(),
            State::Queued | State::Blocked => {}
        }
        true
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.outbox.borrow().unsent()
    }

    /// The bytes that its output keeps from being freed.
    pub fn memory(&self) -> usize {
        self.outbox.borrow().memory()
    }

    /// How many bytes the socket has ever taken.
    pub fn sent(&self) -> u64 {
        self.outbox.borrow().sent
    }

    /// Goes on with output that had filled the socket.
    #[inline]
    pub fn resume(&self) {
        if self.state.get() == State::Blocked {
            self.flush();
        }
    }

    /// Writes now. Returns false if something is left; the owner is woken when it can go on.
    pub fn flush(&self) -> bool {
        let (mut stream, mut outbox) = (self.stream.borrow_mut(), self.outbox.borrow_mut());
        let Some(stream) = stream.as_mut().filter(|_| self.state.get() != State::Broken) else {
            return true;
        };
        let owner = self.owner.borrow();
        let state = match outbox.poll_drain(stream, &mut Context::from_waker(&owner)) {
            Poll::Pending => State::Blocked,
            Poll::Ready(Ok(false)) => {
                self.reactor.wake_next_turn(&owner);
                State::Blocked
            }
            Poll::Ready(Ok(true)) => {
                self.reactor.take_back(std::mem::take(&mut outbox.open));
                State::Idle
            }
            Poll::Ready(Err(_)) => {
                outbox.discard();
                owner.wake_by_ref();
                State::Broken
            }
        };
        self.state.set(state);
        state != State::Blocked
    }

    #[inline]
    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.stream.borrow_mut().as_mut() {
            Some(stream) => Pin::new(stream).poll_read(cx, buffer),
            None => Poll::Ready(Err(io::ErrorKind::NotConnected.into())),
        }
    }

    /// Closes the socket and discards what it has not taken.
    pub fn close(&self) {
        self.state.set(State::Broken);
        self.outbox.borrow_mut().discard();
        if let Some(Stream::Other(mut stream)) = self.stream.take() {
            // One try at TLS's goodbye; a peer that is not reading goes without.
            let _ = Pin::new(&mut stream).poll_shutdown(&mut Context::from_waker(Waker::noop()));
        }
        self.owner.replace(Waker::noop().clone()).wake();
    }
}

impl Output for Wire {
    fn end_turn(self: Rc<Self>) {
        if self.state.get() != State::Queued {
            return;
        }
        if !self.expects_more.get() || self.unsent() >= LINGER_BELOW {
            self.flush();
            return;
        }
        self.state.set(State::Lingering);
        if !self.has_deadline.replace(true) {
            self.reactor.flush_soon(self.clone());
        }
    }

    fn end_lingering(&self) {
        self.has_deadline.set(false);
        if self.state.get() == State::Lingering {
            self.flush();
        }
    }
}
