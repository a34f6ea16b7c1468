//! One client's connection: its output, the memory that it holds, and its end.

mod activity;
mod peer;
mod usage;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

pub use peer::Peer;
pub use usage::{GRAIN, STEP};

use self::activity::Activity;
use self::usage::Usage;
use super::ordering::{Output, Pipeline, Progress, Ticket};
use super::worker::{DropReason, Worker};
use crate::cluster::{Gateway, LinkSet, Risk, Sending};
use crate::execute::{Cause, Interrupt, Pressure};
use crate::net::{Piece, Wire};

/// How much a subscriber may lag while the process is over its limit.
const TIGHT_PUSH_LIMIT: usize = 1 << 20;
/// A wide window may have one part in so many of the memory limit, as a link may.
const WINDOW_SHARES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Open,
    /// Takes no more requests, and closes when its replies are out.
    Closing,
    /// The socket is closed. Requests that were taken still run to their end.
    Killed,
}

pub struct Socket {
    pub id: u64,
    pub peer: Peer,
    pub worker: Rc<Worker>,
    pub wire: Rc<Wire>,
    /// Wakes the connection's task.
    pub task: Waker,
    pub usage: Usage,
    pub activity: Activity,
    life: Cell<Life>,
    pipeline: RefCell<Pipeline>,
    /// Present while a command waits for data.
    blocked: Cell<Option<Rc<Interrupt>>>,
}

impl Socket {
    pub fn new(worker: Rc<Worker>, peer: Peer, wire: Rc<Wire>, task: Waker) -> Rc<Self> {
        Rc::new(Self {
            id: worker.shared.last_id.fetch_add(1, Relaxed) + 1,
            peer,
            wire,
            task,
            usage: Usage::default(),
            activity: Activity::new(worker.now()),
            life: Cell::new(Life::Open),
            pipeline: RefCell::default(),
            blocked: Cell::new(None),
            worker,
        })
    }

    /// A closure that is `Send` holds no `Rc` or `Cell`, so it cannot reach the pipeline again.
    #[inline(always)]
    pub fn pipeline<T>(&self, step: impl FnOnce(&mut Pipeline) -> T + Send) -> T {
        step(&mut self.pipeline.borrow_mut())
    }

    pub fn choose_links(&self, risk: Risk, gateway: &Gateway) -> Option<LinkSet> {
        let (has_limits, now) = (self.worker.nodes_have_limits.get(), self.worker.now());
        self.pipeline
            .borrow_mut()
            .choose_links(risk, has_limits, now, || gateway.free_private_set())
    }

    pub fn note_heavy(&self) {
        self.pipeline.borrow_mut().note_heavy(self.worker.now());
    }

    /// Gives a place its reply, and wakes the connection's task if it waited for that.
    #[inline(always)]
    pub fn fill(&self, ticket: Ticket, reply: Piece<'_>) -> Progress {
        let mut pipeline = self.pipeline.borrow_mut();
        let progress = pipeline.fill(ticket, reply, &self.wire);
        if pipeline.take_wake() {
            self.task.wake_by_ref();
        }
        progress
    }

    /// Gives a place its reply, unless that must be set aside. Call [`Self::write_ready`] after the
    /// last of those that came together.
    #[inline(always)]
    pub fn try_fill(&self, ticket: Ticket, request_bytes: usize, reply: &[u8]) -> Option<Progress> {
        let mut pipeline = self.pipeline.borrow_mut();
        if !pipeline.accept_reply(ticket, request_bytes) {
            return None;
        }
        Some(pipeline.fill_one_of_many(ticket, Piece::Small(reply), &self.wire))
    }

    #[inline(always)]
    pub fn write_ready(&self) {
        let mut pipeline = self.pipeline.borrow_mut();
        pipeline.write_ready(&self.wire);
        if pipeline.take_wake() {
            self.task.wake_by_ref();
        }
    }

    /// Queues a reply behind every one that is on its way.
    pub fn append(&self, reply: Piece<'_>) {
        self.pipeline.borrow_mut().append(reply, &self.wire);
    }

    /// Like [`Self::append`], for a frame that answers no request. Such frames cannot be slowed
    /// down, so a client that lets them pile up is dropped.
    pub fn push(&self, frame: Piece<'_>) {
        if !self.is_open() {
            return;
        }
        let backlog = self.unread_output();
        if backlog >= GRAIN && backlog >= self.push_limit() {
            return self.drop_for(DropReason::SlowSubscriber);
        }
        self.append(frame);
        if backlog >= GRAIN {
            self.account();
        }
    }

    fn push_limit(&self) -> usize {
        let limit = self.worker.executor.snapshot().settings.clients.buffer_limit;
        match self.worker.budget().pressure() {
            Pressure::None => limit,
            Pressure::Over => limit.min(TIGHT_PUSH_LIMIT),
            Pressure::High | Pressure::Critical => GRAIN,
        }
    }

    /// Bytes that are ready for the client and that its socket has not taken.
    #[inline]
    pub fn unread_output(&self) -> usize {
        self.wire.unsent() + self.pipeline(|it| it.reply_bytes())
    }

    /// Whether it is open, has room for a request, and has less than `output_limit` to read.
    #[inline(always)]
    pub fn takes_request(&self, output_limit: usize) -> bool {
        let pipeline = self.pipeline.borrow();
        self.is_open()
            && pipeline.has_room()
            && self.wire.unsent() + pipeline.reply_bytes() < output_limit
    }

    /// The client has filled its window. That may grow only while memory is plentiful.
    pub fn await_room(&self) {
        let budget = self.worker.budget();
        let room = if budget.is_half_used() { 0 } else { budget.limit() / WINDOW_SHARES };
        let mut pipeline = self.pipeline.borrow_mut();
        pipeline.fit_window(room);
        pipeline.await_room();
    }

    /// Tells the budget what the client holds now.
    pub fn account(&self) {
        let Usage { input, current, transaction, .. } = &self.usage;
        let in_flight = self.pipeline(|it| it.request_bytes() + it.overhead() + it.reply_bytes());
        let requests = input.get() + current.get() + transaction.get();
        self.usage.charge(&self.worker, requests + in_flight + self.wire.memory());
    }

    /// After the client has been given a reply of `bytes` that could not be put off.
    #[inline(never)]
    pub fn account_for_reply(&self, bytes: usize) {
        if self.unread_output() < GRAIN {
            return;
        }
        self.account();
        // One huge reply is no reason, as the limit must not keep it from being served.
        let worker = &self.worker;
        let excused = bytes.saturating_sub(worker.budget().limit() / 8);
        if worker.budget().pressure_with(-(excused as i64)) == Pressure::Critical
            && worker.executor.cluster.sending() == Sending::Open
        {
            worker.executor.cluster.set_sending(Sending::Paused);
            worker.overload.send_replace(excused);
        }
    }

    pub fn is_over_budget(&self) -> bool {
        self.usage.is_over_budget(&self.worker)
    }

    /// For how long no byte has moved either way, to within a sweep.
    pub fn stillness(&self) -> Duration {
        self.worker.since(self.activity.still_since(self.wire.sent(), self.worker.now()))
    }

    /// Begins a wait for data.
    pub fn block(&self) -> Rc<Interrupt> {
        let interrupt = Rc::<Interrupt>::default();
        self.blocked.set(Some(interrupt.clone()));
        self.worker.shared.blocked.inc();
        if !self.is_open() {
            interrupt.raise(Cause::ClientLeft);
        }
        interrupt
    }

    pub fn unblock(&self) {
        if self.blocked.take().is_some() {
            // A server would only now have begun the requests behind it.
            self.activity.last_read.set(self.worker.now());
            self.worker.shared.blocked.dec();
        }
    }

    fn wait(&self) -> Option<Rc<Interrupt>> {
        let wait = self.blocked.take();
        self.blocked.set(wait.clone());
        wait
    }

    pub fn is_blocked(&self) -> bool {
        self.wait().is_some()
    }

    /// Returns whether the client was waiting for data.
    pub fn interrupt(&self, cause: Cause) -> bool {
        self.wait().inspect(|wait| wait.raise(cause)).is_some()
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.life.get() == Life::Open
    }

    pub fn is_killed(&self) -> bool {
        self.life.get() == Life::Killed
    }

    /// Takes no more requests, and closes the connection once the replies are out.
    pub fn close_after_replies(&self) {
        if self.is_open() {
            self.life.set(Life::Closing);
            self.interrupt(Cause::ClientLeft);
            self.task.wake_by_ref();
        }
    }

    /// Closes the connection at once.
    pub fn kill(&self) {
        self.life.set(Life::Killed);
        self.interrupt(Cause::ClientLeft);
        self.wire.close();
    }

    pub fn drop_for(&self, reason: DropReason) {
        if !self.is_killed() {
            self.note_drop(reason);
            self.kill();
        }
    }

    pub fn note_drop(&self, reason: DropReason) {
        let (_, why) = reason.describe();
        match reason {
            DropReason::Idle => tracing::debug!("closed client {}: {why}", self.peer),
            _ => tracing::warn!("closed client {}: {why}", self.peer),
        }
        self.worker.shared.count_drop(reason);
    }
}

impl Output for Rc<Wire> {
    #[inline(always)]
    fn put(&self, frame: Piece<'_>) {
        Wire::put(self, frame);
    }

    #[inline(always)]
    fn put_last(&self, frame: Piece<'_>) {
        Wire::put_last(self, frame);
    }

    fn write(&self, write: impl FnOnce(&mut Vec<u8>)) {
        Wire::write(self, write);
    }

    #[inline(always)]
    fn expect_more(&self, is_expected: bool) {
        Wire::expect_more(self, is_expected);
    }
}
