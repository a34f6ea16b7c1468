//! A pipelined connection to a node, shared by the clients of a worker.
//!
//! ```text
//! send ──► wire ──────────────────────────► node
//!   └────► pending (who asked, in order)     │
//!   └────► retained (the request's bytes)    ▼
//!                      Receiver ◄── next reply is for the oldest pending request
//! ```
//!
//! Requests past the [`Window`] are held back, and go on the wire as replies come in.
//!
//! A link is never repaired. When it ends, every pending request learns whether it was written,
//! and the next request opens a new link, so a late reply cannot reach the wrong client.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::io;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::exchange::{Errors, Exception};
use super::pipe::{Frames, serve_pipe};
use super::routes::Routes;
use super::window::Window;
use super::{Connection, LinkSet, Node, Outcome, Query, Refusal, Sending, Watches};
use crate::net::{LARGE, Piece, Reactor, Wire};
use crate::resp::Reply;

const HEAVY_REPLY: usize = 64 << 10;
const MAX_REMEMBERED_SCRIPTS: usize = 4096;

/// How many held-back requests can pass those of a client that has had a large reply.
const MOST_PASSING: usize = 256;

thread_local! {
    /// Numbers the requests that are held back on any of the thread's links.
    static HELD_BACK: Cell<u64> = const { Cell::new(0) };
}

/// Told what became of a request. What it sends on the same link from within the call is held back
/// until the replies that have arrived are delivered.
pub trait Receiver {
    fn receive(self: Rc<Self>, ticket: u64, delivery: Delivery<'_>);

    /// Whether the request can word its own error like a refusal, which then arrives as a reply.
    fn is_script(&self, ticket: u64) -> bool;

    /// Whether its request must keep its order with those of other receivers.
    fn acts_for_others(&self) -> bool {
        false
    }

    /// Whether its requests need to keep their order only among themselves.
    fn may_be_passed(&self) -> bool {
        false
    }
}

pub struct Delivery<'a> {
    pub outcome: Outcome<Piece<'a>>,
    /// The bytes that were sent, for a retry.
    pub request: Piece<'a>,
    pub micros: u64,
    pub node: &'a Rc<Node>,
}

/// Who waits for a reply.
struct Requester {
    receiver: Rc<dyn Receiver>,
    ticket: u64,
    since: u64,
}

struct Pending {
    requester: Requester,
    /// The length of the request in `retained`; zero if it is in `retained_large`.
    retained: u32,
    /// Replies to pass over before the one that is wanted.
    earlier_replies: u32,
}

/// A request that is not on the wire yet.
struct HeldBack {
    requester: Requester,
    request: Bytes,
    earlier_replies: u32,
    /// Lower on older requests, across the thread's links.
    number: u64,
}

struct Queue {
    pending: VecDeque<Pending>,
    window: Window,
    retained: Vec<u8>,
    retained_start: usize,
    retained_large: VecDeque<Bytes>,
    /// Where the oldest pending request starts in the stream of all bytes sent.
    answered_bytes: u64,
    errors: Errors,
}

pub struct Link {
    pub node: Rc<Node>,
    pub(super) set: LinkSet,
    wire: Rc<Wire>,
    queue: RefCell<Queue>,
    /// Between turns, it is empty unless the window is full.
    held_back: RefCell<VecDeque<HeldBack>>,
    is_established: Cell<bool>,
    is_closed: Cell<bool>,
    pub(super) closed: CancellationToken,
    last_progress: Cell<u64>,
    last_prompt: Cell<u64>,
    sent_at_last_check: Cell<u64>,
    /// Since when the node has been both silent and without slots.
    pub(super) needless_since: Cell<Option<Instant>>,
    /// The node's name for the connection.
    client_id: Cell<Option<i64>>,
    scripts: RefCell<HashSet<[u8; 20]>>,
}

impl Link {
    /// Requests queue up until [`Self::serve`] is given a connection.
    pub(super) fn new(
        node: Rc<Node>,
        set: LinkSet,
        reactor: Rc<Reactor>,
        reply_budget: usize,
    ) -> Rc<Self> {
        Rc::new(Self {
            node,
            set,
            last_prompt: Cell::new(0),
            last_progress: Cell::new(reactor.now()),
            wire: Wire::new(reactor),
            queue: RefCell::new(Queue::new(reply_budget)),
            is_established: Cell::new(false),
            is_closed: Cell::new(false),
            closed: CancellationToken::new(),
            held_back: RefCell::default(),
            sent_at_last_check: Cell::new(0),
            needless_since: Cell::new(None),
            client_id: Cell::new(None),
            scripts: RefCell::default(),
        })
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    pub(super) fn is_established(&self) -> bool {
        self.is_established.get() && !self.is_closed()
    }

    /// Queues one command. The link must not be closed, as one that the gateway has just given out is not.
    #[inline]
    pub fn send(&self, request: Piece<'_>, receiver: Rc<dyn Receiver>, ticket: u64) {
        self.enqueue(request, 0, receiver, ticket);
    }

    /// Queues a query at once, so that calls go out in the order in which they are made.
    pub fn call(
        &self,
        query: &Query,
        asking: bool,
        is_script: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        let (sender, outcome) = oneshot::channel();
        let request = &query.encoded(asking);
        let caller = Rc::new(Caller { sender: Cell::new(Some(sender)), is_script });
        self.enqueue(Piece::of(request), query.commands - 1 + u32::from(asking), caller, 0);
        async { outcome.await.unwrap_or(Outcome::Lost) }
    }

    /// Returns true the first time that it is given a script's digest.
    pub fn meets_script(&self, digest: [u8; 20]) -> bool {
        let mut scripts = self.scripts.borrow_mut();
        if scripts.len() >= MAX_REMEMBERED_SCRIPTS {
            scripts.clear();
        }
        scripts.insert(digest)
    }

    #[inline(always)]
    fn enqueue(
        &self,
        request: Piece<'_>,
        earlier_replies: u32,
        receiver: Rc<dyn Receiver>,
        ticket: u64,
    ) {
        let requester = Requester { receiver, ticket, since: self.wire.reactor().now() };
        match self.queue.try_borrow_mut() {
            Ok(mut queue) if queue.pending.len() < queue.window.size => {
                self.write(&mut queue, request, earlier_replies, requester);
            }
            _ => self.hold_back(request, earlier_replies, requester),
        }
    }

    #[inline(always)]
    fn write(
        &self,
        queue: &mut Queue,
        request: Piece<'_>,
        earlier_replies: u32,
        requester: Requester,
    ) {
        self.wire.put(request);
        let retained = match request {
            Piece::Small(bytes) => {
                queue.retained.extend_from_slice(bytes);
                bytes.len() as u32
            }
            Piece::Large(bytes) => {
                queue.retained_large.push_back(bytes.clone());
                0
            }
        };
        queue.pending.push_back(Pending { requester, retained, earlier_replies });
    }

    #[cold]
    fn hold_back(&self, request: Piece<'_>, earlier_replies: u32, requester: Requester) {
        let (request, number) = (request.to_bytes(), HELD_BACK.replace(HELD_BACK.get() + 1));
        self.held_back.borrow_mut().push_back(HeldBack {
            requester,
            request,
            earlier_replies,
            number,
        });
    }

    /// Sends what is held back until `most` requests are in flight.
    fn release(&self, queue: &mut Queue, most: usize) {
        while queue.pending.len() < most
            && let Some(held) = self.held_back.borrow_mut().pop_front()
        {
            if queue.pending.is_empty() {
                self.last_progress.set(self.wire.reactor().now());
            }
            self.write(queue, Piece::of(&held.request), held.earlier_replies, held.requester);
        }
    }

    /// A client is not known to be heavy until its first large reply, when the rest of its burst is
    /// already here. So are those that have asked for the same.
    #[cold]
    fn let_light_clients_pass(&self, queue: &Queue) {
        let Some((oldest, request)) = queue.oldest() else { return };
        let name = |requester: &Requester| Rc::as_ptr(&requester.receiver).addr();
        let is_alike =
            |held: &&HeldBack| held.request == request && held.requester.receiver.may_be_passed();
        let mut heavy = HashSet::from([name(&oldest.requester)]);
        heavy.extend(
            (self.held_back.borrow().iter().take(MOST_PASSING))
                .filter(is_alike)
                .map(|held| name(&held.requester)),
        );
        let is_movable = |held: &HeldBack| !held.requester.receiver.acts_for_others();
        if self.held_back.borrow().iter().take(MOST_PASSING).all(is_movable) {
            self.reorder_held_back(|held| heavy.contains(&name(&held.requester)));
        }
    }

    /// The order of one client's requests must be kept.
    #[cold]
    fn reorder_held_back<K: Ord>(&self, key: impl FnMut(&HeldBack) -> K) {
        let mut held_back = self.held_back.borrow_mut();
        let length = held_back.len().min(MOST_PASSING);
        held_back.make_contiguous()[..length].sort_by_cached_key(key);
    }

    /// Puts the request that has been held back for longest in front, and returns its number.
    pub(super) fn oldest_held_back(&self) -> Option<u64> {
        self.reorder_held_back(|held| held.number);
        Some(self.held_back.borrow().front()?.number)
    }

    /// Sends that request in spite of the window, unless one is in flight. Returns whether it did.
    pub(super) fn release_next(&self) -> bool {
        (!self.awaits_reply()).then(|| self.release(&mut self.queue.borrow_mut(), 1)).is_some()
    }

    /// Whether the node has been sent a request that it has not answered.
    pub(super) fn awaits_reply(&self) -> bool {
        !self.queue.try_borrow().is_ok_and(|queue| queue.pending.is_empty())
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.awaits_reply() && self.held_back.borrow().is_empty()
    }

    pub(super) fn idle_time(&self) -> Duration {
        let micros = self.wire.reactor().now() - self.last_progress.get();
        Duration::from_micros(if self.is_idle() { micros } else { 0 })
    }

    pub(super) fn adjust_window(&self, reply_budget: usize) {
        let queue = &mut *self.queue.borrow_mut();
        queue.window.adjust(reply_budget);
        self.release(queue, queue.window.size);
    }

    /// Passes replies on until the connection ends, and returns why it did.
    pub(super) async fn serve(&self, connection: Connection, routes: &Routes) -> io::Error {
        self.client_id.set(connection.id);
        self.is_established.set(true);
        let mut arriving = None;
        serve_pipe(&self.wire, connection, |frames| {
            drop(arriving.take());
            self.deliver_all(frames, routes)?;
            if frames.needed >= HEAVY_REPLY {
                arriving = routes.throttle.count_arriving(frames.needed);
            }
            Ok(())
        })
        .await
    }

    fn deliver_all(&self, frames: &mut Frames, routes: &Routes) -> io::Result<()> {
        let (queue, now) = (&mut *self.queue.borrow_mut(), self.wire.reactor().now());
        self.last_progress.set(now);
        if let Some(oldest) = queue.pending.front() {
            self.wire.reactor().pacer.note_round_trip(now - oldest.requester.since);
        }
        let (in_flight, mut largest) = (queue.pending.len(), 0);
        let waiting = in_flight + self.held_back.borrow().len();
        frames.for_each(
            #[inline(always)]
            |reply| {
                if reply.len() > largest {
                    largest = reply.len();
                    if largest >= HEAVY_REPLY && self.set.is_for_light_clients() {
                        self.let_light_clients_pass(queue);
                    }
                }
                self.deliver(queue, reply, now, &routes.watches)
            },
        )?;
        if frames.is_interrupted {
            return Err(io::Error::other("it sent a reply that nobody asked for"));
        }
        let answered = in_flight - queue.pending.len();
        largest = largest.max(frames.needed);
        queue.window.note_replies(answered, largest, waiting);
        // Each link's window could otherwise be added to what is over the limit.
        if largest >= HEAVY_REPLY && !routes.throttle.has_memory(largest) {
            queue.window.size = 1;
        }
        if routes.sending() != Sending::Open {
            queue.window.adjust(0);
            routes.throttle.changed.notify_one();
        }
        self.release(queue, queue.window.size);
        queue.compact();
        Ok(())
    }

    /// Breaks off at a reply that nobody asked for.
    #[inline(always)]
    fn deliver(
        &self,
        queue: &mut Queue,
        reply: Piece<'_>,
        now: u64,
        watches: &Watches,
    ) -> ControlFlow<()> {
        match (reply.first(), queue.pending.front_mut()) {
            (Some(b'>'), _) => watches.on_push(&Reply::from_raw(reply.to_bytes())),
            (_, None) => return ControlFlow::Break(()),
            (_, Some(oldest)) if oldest.earlier_replies > 0 => {
                oldest.earlier_replies -= 1;
                queue.errors.note_earlier(&reply);
            }
            (first, _) if first == Some(&b'-') || queue.errors.has_any() => {
                self.deliver_error(queue, reply, now)
            }
            _ => self.finish_oldest(queue, Outcome::Replied(reply), now),
        }
        ControlFlow::Continue(())
    }

    #[cold]
    fn deliver_error(&self, queue: &mut Queue, reply: Piece<'_>, now: u64) {
        let is_script = |it: &Pending| it.requester.receiver.is_script(it.requester.ticket);
        let is_script = queue.pending.front().is_some_and(is_script);
        let explained;
        let outcome = match queue.errors.conclude(&reply, is_script) {
            None => Outcome::Replied(reply),
            Some(Exception::Refused(reason)) => {
                Outcome::Refused(Refusal { node: self.node.clone(), reason })
            }
            Some(Exception::Aborted(error)) => {
                explained = error;
                Outcome::Replied(Piece::of(explained.raw()))
            }
        };
        self.finish_oldest(queue, outcome, now);
    }

    #[inline(always)]
    fn finish_oldest(&self, queue: &mut Queue, outcome: Outcome<Piece<'_>>, now: u64) {
        let Some(pending) = queue.pending.pop_front() else { return };
        let large;
        let request = if pending.retained > 0 {
            let start = queue.retained_start;
            queue.retained_start += pending.retained as usize;
            Piece::Small(&queue.retained[start..queue.retained_start])
        } else {
            large = queue.retained_large.pop_front().unwrap_or_default();
            Piece::Large(&large)
        };
        queue.answered_bytes += request.len() as u64;
        self.finish(pending.requester, request, outcome, now);
    }

    #[inline(always)]
    fn finish(
        &self,
        requester: Requester,
        request: Piece<'_>,
        outcome: Outcome<Piece<'_>>,
        now: u64,
    ) {
        let Requester { receiver, ticket, since } = requester;
        let succeeded = matches!(&outcome, Outcome::Replied(reply) if !reply.starts_with(b"-"));
        self.node.timing.record(now - since, !succeeded);
        receiver
            .receive(ticket, Delivery { outcome, request, micros: now - since, node: &self.node });
    }

    /// Closes the socket, and has the next connection to the node end this one there.
    pub(super) fn abandon(&self) {
        self.wire.close();
        if self.awaits_reply() {
            self.node.abandoned.borrow_mut().extend(self.client_id.take());
        }
    }

    /// Ends the link. Requests that the socket never took in full are refused, the rest are lost.
    pub(super) fn close(&self, why: impl std::fmt::Display) {
        if self.is_closed.replace(true) {
            return;
        }
        self.abandon();
        self.closed.cancel();
        let (mut queue, refusal) = (self.queue.replace(Queue::new(0)), self.node.unavailable(why));

        while let Some(end) = queue.end_of_oldest() {
            let was_written = end <= self.wire.sent();
            let outcome =
                if was_written { Outcome::Lost } else { Outcome::Refused(refusal.clone()) };
            self.finish_oldest(&mut queue, outcome, self.wire.reactor().now());
        }
        for held in self.held_back.take() {
            let (request, outcome) = (Piece::of(&held.request), Outcome::Refused(refusal.clone()));
            self.finish(held.requester, request, outcome, self.wire.reactor().now());
        }
    }

    /// After a pause, as in a failover, Valkey 9.1 leaves the rest of a long pipeline unread until
    /// more arrives.
    pub(super) fn prompt_if_silent(&self) {
        const PATIENCE: Duration = Duration::from_millis(300);
        let now = self.wire.reactor().now();
        let since_prompt = Duration::from_micros(now - self.last_prompt.get());
        if self.silence().is_some_and(|silence| silence.min(since_prompt) >= PATIENCE) {
            self.last_prompt.set(now);
            drop(self.call(&Query::read(&["PING"]), false, false));
        }
    }

    /// For how long the node has owed a reply without a sign of life; `None` if it owes none.
    /// Taking in a large request counts as such a sign.
    pub(super) fn silence(&self) -> Option<Duration> {
        let (mut queue, now) = (self.queue.borrow_mut(), self.wire.reactor().now());
        let (sent, sent_before) = (self.wire.sent(), self.sent_at_last_check.get());
        self.sent_at_last_check.set(sent);
        let Some(end) = queue.end_of_oldest() else {
            queue.retained.shrink_to(LARGE);
            queue.pending.shrink_to(1024);
            self.held_back.borrow_mut().shrink_to(0);
            return None;
        };
        if sent > sent_before && sent < end {
            self.last_progress.set(now);
        }
        let since = queue.pending.front()?.requester.since.max(self.last_progress.get());
        Some(Duration::from_micros(now - since))
    }
}

impl Queue {
    fn new(reply_budget: usize) -> Self {
        Self {
            pending: VecDeque::new(),
            window: Window::new(reply_budget),
            retained: Vec::new(),
            retained_start: 0,
            retained_large: VecDeque::new(),
            answered_bytes: 0,
            errors: Errors::default(),
        }
    }

    /// With its request.
    fn oldest(&self) -> Option<(&Pending, &[u8])> {
        let oldest = self.pending.front()?;
        match oldest.retained as usize {
            0 => Some((oldest, self.retained_large.front()?)),
            length => Some((oldest, &self.retained[self.retained_start..][..length])),
        }
    }

    fn end_of_oldest(&self) -> Option<u64> {
        Some(self.answered_bytes + self.oldest()?.1.len() as u64)
    }

    #[inline]
    fn compact(&mut self) {
        if self.retained_start * 2 >= self.retained.len() {
            self.retained.drain(..self.retained_start);
            self.retained_start = 0;
        }
    }
}

/// Wakes an async caller.
struct Caller {
    sender: Cell<Option<oneshot::Sender<Outcome>>>,
    is_script: bool,
}

impl Receiver for Caller {
    fn is_script(&self, _: u64) -> bool {
        self.is_script
    }

    fn receive(self: Rc<Self>, _: u64, delivery: Delivery<'_>) {
        let Some(sender) = self.sender.take() else { return };
        // A caller that has gone away has no use for the outcome.
        let _ = sender.send(match delivery.outcome {
            Outcome::Replied(reply) => Outcome::Replied(Reply::from_raw(reply.to_bytes())),
            Outcome::Refused(refusal) => Outcome::Refused(refusal),
            Outcome::Lost => Outcome::Lost,
        });
    }
}
