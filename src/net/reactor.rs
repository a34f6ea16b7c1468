//! What the connections of one thread share: buffers, a clock and the end-of-turn flush.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::pacer::Pacer;

/// Output buffers that grew past this are never kept for reuse.
const MAX_SPARE_CAPACITY: usize = 512 * 1024;
/// The most that one socket reads or writes before the others get their turn.
pub const TURN_BYTES: usize = 512 * 1024;
/// How often output that waits for more is written anyway.
const LINGER: Duration = Duration::from_millis(2);

thread_local! {
    /// The runtime's hooks cannot own anything that is tied to a thread.
    static PACED: RefCell<Weak<Reactor>> = const { RefCell::new(Weak::new()) };
}

/// A socket's output, which the reactor has written when its time has come.
pub trait Output {
    fn end_turn(self: Rc<Self>);

    fn end_lingering(&self) {}
}

pub struct Reactor {
    pub pacer: Pacer,
    unflushed: RefCell<Vec<Rc<dyn Output>>>,
    /// Present while the flusher sleeps.
    flusher: Cell<Option<Waker>>,
    lingering: RefCell<Vec<Rc<dyn Output>>>,
    began_lingering: Notify,
    /// Tasks that have had their turn and have more to do.
    deferred: RefCell<Vec<Waker>>,
    began_deferring: Notify,
    origin: Instant,
    now: Cell<Option<u64>>,
    pub(super) read_buffer: Cell<Vec<u8>>,
    spare_buffers: RefCell<Vec<Vec<u8>>>,
    largest_spare: Cell<usize>,
}

impl Reactor {
    pub fn start() -> Rc<Self> {
        let reactor = Rc::new(Self {
            pacer: Pacer::default(),
            unflushed: RefCell::default(),
            flusher: Cell::new(None),
            lingering: RefCell::default(),
            began_lingering: Notify::new(),
            deferred: RefCell::default(),
            began_deferring: Notify::new(),
            origin: Instant::now(),
            now: Cell::new(None),
            read_buffer: Cell::default(),
            spare_buffers: RefCell::default(),
            largest_spare: Cell::new(MAX_SPARE_CAPACITY),
        });
        // The runtime's fairness budget would cut a flush of many sockets into pieces.
        tokio::task::spawn_local(tokio::task::unconstrained(reactor.clone().flush_each_turn()));
        tokio::task::spawn_local(tokio::task::unconstrained(reactor.clone().end_lingering()));
        tokio::task::spawn_local(tokio::task::unconstrained(reactor.clone().wake_deferred()));
        reactor
    }

    /// Has [`Self::pause_before_polling`] follow this reactor's pacer, on this thread.
    pub fn pace_thread(self: &Rc<Self>) {
        PACED.set(Rc::downgrade(self));
        // By default a sleep may overrun by 50 µs, which is much of a pause.
        #[cfg(target_os = "linux")]
        // SAFETY: this option takes one number, of nanoseconds, and changes only the calling thread.
        unsafe {
            libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong);
        }
    }

    /// For the runtime to call when it has no task left. Sleeping here, rather than on the sockets,
    /// keeps what arrives meanwhile from waking the thread.
    pub fn pause_before_polling() {
        let reactor = PACED.with_borrow(Weak::upgrade);
        if let Some(pause) = reactor.and_then(|it| it.pacer.end_turn(|| it.elapsed())) {
            std::thread::sleep(pause);
        }
    }

    /// Microseconds since the start. The clock is read once per turn.
    #[inline]
    pub fn now(&self) -> u64 {
        self.now.get().unwrap_or_else(|| self.read_clock())
    }

    /// Wakes a task once the sockets have been polled again. One that woke itself would run first.
    #[cold]
    pub fn wake_next_turn(&self, task: &Waker) {
        self.deferred.borrow_mut().push(task.clone());
        self.began_deferring.notify_one();
    }

    /// Spare buffers do not count against the memory limit, so a thousand of them must fit in it.
    pub fn fit_spares_to(&self, memory_limit: usize) {
        self.largest_spare.set((memory_limit / 1024).min(MAX_SPARE_CAPACITY));
    }

    /// Frees the buffers that a burst left behind.
    pub fn release_spares(&self) {
        self.spare_buffers.take();
    }

    fn elapsed(&self) -> u64 {
        self.origin.elapsed().as_micros() as u64
    }

    fn read_clock(&self) -> u64 {
        let now = self.elapsed();
        self.pacer.note_time(now);
        self.now.set(Some(now));
        self.wake_flusher();
        now
    }

    /// Has [`Output::end_turn`] called when this turn ends.
    pub fn flush_later(&self, wire: Rc<dyn Output>) {
        self.unflushed.borrow_mut().push(wire);
        self.wake_flusher();
    }

    pub(super) fn flush_soon(&self, wire: Rc<dyn Output>) {
        let mut lingering = self.lingering.borrow_mut();
        if lingering.is_empty() {
            self.began_lingering.notify_one();
        }
        lingering.push(wire);
    }

    pub(super) fn lend_buffer(&self) -> Vec<u8> {
        self.spare_buffers.borrow_mut().pop().unwrap_or_default()
    }

    pub(super) fn take_back(&self, mut buffer: Vec<u8>) {
        if (1..=self.largest_spare.get()).contains(&buffer.capacity()) {
            buffer.clear();
            self.spare_buffers.borrow_mut().push(buffer);
        }
    }

    /// A woken task goes to the back of the run queue, so the flusher runs after every task that
    /// the same poll of the sockets woke.
    fn wake_flusher(&self) {
        if let Some(flusher) = self.flusher.take() {
            flusher.wake();
        }
    }

    async fn wake_deferred(self: Rc<Self>) {
        loop {
            self.began_deferring.notified().await;
            tokio::task::yield_now().await;
            self.deferred.take().into_iter().for_each(Waker::wake);
        }
    }

    async fn end_lingering(self: Rc<Self>) {
        loop {
            self.began_lingering.notified().await;
            tokio::time::sleep(LINGER).await;
            self.lingering.borrow_mut().drain(..).for_each(|wire| wire.end_lingering());
        }
    }

    async fn flush_each_turn(self: Rc<Self>) {
        let mut due = Vec::new();
        std::future::poll_fn(|cx| {
            // One output can pass its bytes to another.
            while !self.unflushed.borrow().is_empty() {
                std::mem::swap(&mut due, &mut *self.unflushed.borrow_mut());
                due.drain(..).for_each(Output::end_turn);
            }
            self.now.set(None);
            self.flusher.set(Some(cx.waker().clone()));
            Poll::Pending
        })
        .await
    }
}
