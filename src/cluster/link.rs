//! A pipelined connection to a node, shared by the clients of a worker.
//!
//! ```text
//! send ──► backlog (the requests' bytes) ──► wire ──► node
//!   └────► batches (who asked, in order)               │
//!                      Receiver ◄── the next reply is for the oldest request
//! ```
//!
//! Requests past the [`Window`] are held back, and go on the wire as replies come in.
//!
//! A link is never repaired. When it ends, every pending request learns whether it was written,
//! and the next request opens a new link, so a late reply cannot reach the wrong client.

mod queue;

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::io;
use std::ops::ControlFlow;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::queue::{Delivery, Receiver};
use self::queue::{Queue, Requester, finish};
use super::exchange::Exception;
use super::pipe::{Frames, serve_pipe};
use super::routes::Routes;
use super::{Connection, LinkSet, Node, Outcome, Query, Refusal, Sending, Watches};
use crate::net::{Output, Piece, Reactor, Wire};
use crate::resp::Reply;

const HEAVY_REPLY: usize = 64 << 10;
const MAX_REMEMBERED_SCRIPTS: usize = 4096;

/// How many held-back requests can pass those of a client that has had a large reply.
const MOST_PASSING: usize = 256;

thread_local! {
    /// Numbers the requests that are held back on any of the thread's links.
    static HELD_BACK: Cell<u64> = const { Cell::new(0) };
}

/// A request that is not on the wire yet.
struct HeldBack {
    requester: Requester,
    ticket: u64,
    request: Bytes,
    /// Lower on older requests, across the thread's links.
    number: u64,
}

pub struct Link {
    pub node: Rc<Node>,
    pub(super) set: LinkSet,
    wire: Rc<Wire>,
    queue: RefCell<Queue>,
    /// Itself, unless the reactor has been given it to flush.
    unlisted: Cell<Weak<Self>>,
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
        Rc::new_cyclic(|link| Self {
            unlisted: Cell::new(link.clone()),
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

    /// Like [`Self::send`], for several commands of which the last one's reply is wanted.
    pub fn send_query(&self, query: &Query, receiver: Rc<dyn Receiver>, ticket: u64) {
        self.enqueue(Piece::of(&query.bytes), query.commands - 1, receiver, ticket);
    }

    /// Like [`Self::send`], for a receiver that may send many commands in a row.
    #[inline(always)]
    pub fn send_for(
        &self,
        request: Piece<'_>,
        receiver: &Rc<impl Receiver + 'static>,
        ticket: u64,
    ) {
        match self.queue.try_borrow_mut() {
            Ok(mut queue) if queue.has_room() => {
                let name = Rc::as_ptr(receiver).addr();
                if queue.open_batch != name {
                    self.begin_batch(&mut queue, self.requester(receiver.clone(), 0));
                    queue.open_batch = name;
                }
                queue.backlog.push(ticket, request, &self.wire);
            }
            _ => self.hold_back(request, self.requester(receiver.clone(), 0), ticket),
        }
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

    #[inline]
    fn requester(&self, receiver: Rc<dyn Receiver>, earlier_replies: u32) -> Requester {
        Requester { receiver, since: self.wire.reactor().now(), earlier_replies }
    }

    fn enqueue(
        &self,
        request: Piece<'_>,
        earlier_replies: u32,
        receiver: Rc<dyn Receiver>,
        ticket: u64,
    ) {
        let requester = self.requester(receiver, earlier_replies);
        match self.queue.try_borrow_mut() {
            Ok(mut queue) if queue.has_room() => {
                self.begin_batch(&mut queue, requester);
                queue.backlog.push(ticket, request, &self.wire);
            }
            _ => self.hold_back(request, requester, ticket),
        }
    }

    fn begin_batch(&self, queue: &mut Queue, requester: Requester) {
        queue.begin_batch(requester);
        if let Some(link) = self.unlisted.take().upgrade() {
            self.wire.reactor().flush_later(link);
        }
    }

    #[cold]
    fn hold_back(&self, request: Piece<'_>, requester: Requester, ticket: u64) {
        let (request, number) = (request.to_bytes(), HELD_BACK.replace(HELD_BACK.get() + 1));
        self.held_back.borrow_mut().push_back(HeldBack { requester, ticket, request, number });
    }

    /// Sends what is held back until `most` requests are in flight.
    fn release(&self, queue: &mut Queue, most: usize) {
        let mut batch = None;
        while queue.backlog.len() < most
            && let Some(held) = self.held_back.borrow_mut().pop_front()
        {
            if queue.backlog.is_empty() {
                self.last_progress.set(self.wire.reactor().now());
            }
            let own = (held.requester.name(), held.requester.since);
            if batch.replace(own) != Some(own) || held.requester.earlier_replies > 0 {
                self.begin_batch(queue, held.requester);
            }
            queue.backlog.push(held.ticket, Piece::of(&held.request), &self.wire);
        }
    }

    /// A client is not known to be heavy until its first large reply, when the rest of its burst is
    /// already here. So are those that have asked for the same.
    #[cold]
    fn let_light_clients_pass(&self, queue: &mut Queue) {
        let oldest = queue.oldest().map(|it| it.name());
        let Some((oldest, (_, request))) = oldest.zip(queue.backlog.oldest()) else { return };
        let is_alike =
            |held: &&HeldBack| held.request == *request && held.requester.receiver.may_be_passed();
        let mut heavy = HashSet::from([oldest]);
        heavy.extend(
            (self.held_back.borrow().iter().take(MOST_PASSING))
                .filter(is_alike)
                .map(|held| held.requester.name()),
        );
        let is_movable = |held: &HeldBack| !held.requester.receiver.acts_for_others();
        if self.held_back.borrow().iter().take(MOST_PASSING).all(is_movable) {
            self.reorder_held_back(|held| heavy.contains(&held.requester.name()));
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
        !self.queue.try_borrow().is_ok_and(|queue| queue.backlog.is_empty())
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
        let round_trip = queue.oldest().map(|oldest| now - oldest.since);
        let (in_flight, mut largest) = (queue.backlog.len(), 0);
        let waiting = in_flight + self.held_back.borrow().len();
        frames.for_each_left(
            queue,
            #[inline(always)]
            |queue, bytes| queue.finish_short(bytes, &self.node, now),
            #[inline(always)]
            |queue, reply| {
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
        let answered = in_flight - queue.backlog.len();
        if let Some(micros) = round_trip.filter(|_| answered > 0) {
            self.wire.reactor().pacer.note_replies(answered as u64, micros);
            queue.round_trip = Some(queue.round_trip.map_or(micros, |least| least.min(micros)));
        }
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
        queue.backlog.compact();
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
        match (reply.first(), queue.oldest()) {
            (Some(b'>'), _) => watches.on_push(&Reply::from_raw(reply.to_bytes())),
            (_, None) => return ControlFlow::Break(()),
            (_, Some(oldest)) if oldest.earlier_replies > 0 => {
                oldest.earlier_replies -= 1;
                queue.errors.note_earlier(&reply);
            }
            (first, _) => match first == Some(&b'-') || queue.errors.has_any() {
                true => self.deliver_error(queue, reply, now),
                false => queue.finish_oldest(Outcome::Replied(reply), &self.node, now),
            },
        }
        ControlFlow::Continue(())
    }

    #[cold]
    fn deliver_error(&self, queue: &mut Queue, reply: Piece<'_>, now: u64) {
        let ticket = queue.backlog.oldest().map(|(ticket, _)| ticket);
        let is_script =
            queue.oldest().zip(ticket).is_some_and(|(it, ticket)| it.receiver.is_script(ticket));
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
        queue.finish_oldest(outcome, &self.node, now);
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
        let now = self.wire.reactor().now();
        while let Some(end) = queue.backlog.end_of_oldest() {
            let was_written = end <= self.wire.sent();
            let outcome =
                if was_written { Outcome::Lost } else { Outcome::Refused(refusal.clone()) };
            queue.finish_oldest(outcome, &self.node, now);
        }
        for HeldBack { requester, ticket, request, .. } in self.held_back.take() {
            let (request, outcome) = (Piece::of(&request), Outcome::Refused(refusal.clone()));
            let (micros, node) = (now - requester.since, &self.node);
            finish(requester.receiver, ticket, Delivery { outcome, request, micros, node });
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
        let Some(end) = queue.backlog.end_of_oldest() else {
            queue.shrink();
            self.held_back.borrow_mut().shrink_to(0);
            return None;
        };
        if sent > sent_before && sent < end {
            self.last_progress.set(now);
        }
        let since = queue.oldest()?.since.max(self.last_progress.get());
        Some(Duration::from_micros(now - since))
    }
}

impl Output for Link {
    fn end_turn(self: Rc<Self>) {
        let queue = &mut *self.queue.borrow_mut();
        queue.open_batch = 0;
        queue.backlog.flush(&self.wire);
        self.unlisted.set(Rc::downgrade(&self));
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
