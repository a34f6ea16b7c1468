//! The requests that a link has at its node, and who waits for them.
//!
//! What one receiver sends in a row and in one turn is a *batch*. Its requests share one reference
//! to the receiver, and their replies one call and one update of each histogram.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::cluster::exchange::Errors;
use crate::cluster::window::Window;
use crate::cluster::{Node, Outcome};
use crate::net::{Backlog, Piece, ShortReplies};
use crate::resp::short_reply;

/// With a shorter round trip, in microseconds, the usual window keeps a client busy enough.
const NEARBY: u64 = 1000;

/// Told what became of a request. What it sends on the same link from within the call is held back
/// until the replies that have arrived are delivered.
pub trait Receiver {
    fn receive(self: Rc<Self>, ticket: u64, delivery: Delivery<'_>);

    /// Takes the replies to several of its requests in one call, as far as they need nothing
    /// special. The first that it leaves comes through [`Self::receive`].
    fn receive_short(&self, _replies: &mut ShortReplies<'_>, _micros: u64, _node: &Node) {}

    /// How far away the node is that is answering it, without the time spent in line.
    fn note_round_trip(&self, _micros: u64) {}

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
pub(super) struct Requester {
    pub receiver: Rc<dyn Receiver>,
    pub since: u64,
    /// Replies to pass over before the one that is wanted. Such a request is a batch of its own.
    pub earlier_replies: u32,
}

impl Requester {
    /// Tells receivers apart for as long as they are held.
    #[inline]
    pub fn name(&self) -> usize {
        Rc::as_ptr(&self.receiver).addr()
    }
}

struct Batch {
    requester: Requester,
    /// How many requests the link had before this one's first.
    start: u64,
}

pub(super) struct Queue {
    pub backlog: Backlog,
    batches: VecDeque<Batch>,
    /// The name of the receiver whose next request can join the newest batch, or zero.
    pub open_batch: usize,
    pub window: Window,
    pub errors: Errors,
    /// The fewest microseconds that a reply has taken.
    pub round_trip: Option<u64>,
}

impl Queue {
    pub fn new(reply_budget: usize) -> Self {
        Self {
            backlog: Backlog::default(),
            batches: VecDeque::new(),
            open_batch: 0,
            window: Window::new(reply_budget),
            errors: Errors::default(),
            round_trip: None,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.backlog.len() < self.window.size
    }

    /// The next request that enters the backlog is the requester's.
    #[inline]
    pub fn begin_batch(&mut self, requester: Requester) {
        let start = self.backlog.removed() + self.backlog.len() as u64;
        self.open_batch = 0;
        self.batches.push_back(Batch { requester, start });
    }

    #[inline]
    pub fn oldest(&mut self) -> Option<&mut Requester> {
        Some(&mut self.batches.front_mut()?.requester)
    }

    #[inline]
    fn left_of_oldest_batch(&self) -> usize {
        let until = |next: &Batch| (next.start - self.backlog.removed()) as usize;
        self.batches.get(1).map_or(self.backlog.len(), until)
    }

    #[inline]
    fn end_oldest_batch(&mut self) -> Option<Requester> {
        self.open_batch = 0;
        let requester = self.batches.pop_front()?.requester;
        if let Some(micros @ NEARBY..) = self.round_trip {
            requester.receiver.note_round_trip(micros);
        }
        Some(requester)
    }

    /// Offers the replies that `bytes` start with to the oldest batch's receiver. Returns the length
    /// of those that it took.
    #[inline(always)]
    pub fn finish_short(&mut self, bytes: &[u8], node: &Node, now: u64) -> usize {
        let Some(Batch { requester, .. }) = self.batches.front() else { return 0 };
        if requester.earlier_replies > 0 || self.errors.has_any() || short_reply(bytes).is_none() {
            return 0;
        }
        let (left, micros) = (self.left_of_oldest_batch(), now - requester.since);
        let (count, length) = self
            .backlog
            .answer(left, bytes, |replies| requester.receiver.receive_short(replies, micros, node));
        node.timing.record_many(micros, count as u64);
        if count == left {
            self.end_oldest_batch();
        }
        length
    }

    #[inline(always)]
    pub fn finish_oldest(&mut self, outcome: Outcome<Piece<'_>>, node: &Rc<Node>, now: u64) {
        let requester = match self.left_of_oldest_batch() {
            1 => self.end_oldest_batch(),
            _ => self.oldest().map(|it| Requester { receiver: it.receiver.clone(), ..*it }),
        };
        if let Some((requester, (ticket, request))) = requester.zip(self.backlog.oldest()) {
            let micros = now - requester.since;
            finish(requester.receiver, ticket, Delivery { outcome, request, micros, node });
            self.backlog.remove_oldest();
        }
    }

    /// Frees the memory that a burst left behind.
    pub fn shrink(&mut self) {
        self.backlog.shrink();
        self.batches.shrink_to(1024);
    }
}

#[inline(always)]
pub(super) fn finish(receiver: Rc<dyn Receiver>, ticket: u64, delivery: Delivery<'_>) {
    let succeeded = matches!(&delivery.outcome, Outcome::Replied(it) if !it.starts_with(b"-"));
    delivery.node.timing.record(delivery.micros, !succeeded);
    receiver.receive(ticket, delivery);
}
