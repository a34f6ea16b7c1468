//! A client's requests in flight, and how many more may follow.

use std::collections::HashSet;

use super::hazards::Hazards;
use super::order::{Label, ReplyOrder, Ticket};
use super::recovery::{Fate, Unsettled};
use crate::cluster::LinkChoice;

/// A new client's window. The size of its replies is unknown, and nothing can call them back.
const FIRST_WINDOW: usize = 32;
const MAX_WINDOW: usize = 128;

/// The window is narrowed so that about this many bytes of replies are on their way.
const REPLY_BYTES: usize = 4 << 20;
/// No request follows once this many bytes of requests are unanswered.
const REQUEST_BYTES: usize = 2 << 20;

pub struct Pipeline {
    pub order: ReplyOrder,
    pub hazards: Hazards,
    /// Requests that a link or a task has yet to report on.
    pub in_flight: usize,
    /// The size of the requests that are in flight or unsettled.
    pub request_bytes: usize,
    /// Requests that wait for recovery. While there are any, new ones join them.
    pub unsettled: Vec<Unsettled>,
    /// The oldest of them, or `Ticket::MAX`.
    pub first_unsettled: Ticket,
    /// One of them had a reply that there was no room for.
    pub is_shedding: bool,
    pub links: LinkChoice,
    /// The routing table's generation when the requests in flight were sent.
    generation: u64,
    window: usize,
    /// The connection's task is woken when fewer places than this are taken.
    pub wake_below: usize,
}

impl Default for Pipeline {
    fn default() -> Self {
        Self {
            order: ReplyOrder::default(),
            hazards: Hazards::default(),
            in_flight: 0,
            request_bytes: 0,
            unsettled: Vec::new(),
            first_unsettled: Ticket::MAX,
            is_shedding: false,
            links: LinkChoice::default(),
            generation: 0,
            window: FIRST_WINDOW,
            wake_below: 0,
        }
    }
}

impl Pipeline {
    /// Whether requests may be sent under the present routing table. After a change they would
    /// take other links than those in flight, and could overtake them.
    #[inline]
    pub fn adopt_routes(&mut self, generation: u64) -> bool {
        if self.order.is_empty() {
            self.hazards = Hazards::default();
            self.generation = generation;
        }
        self.generation == generation
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.order.len() < self.window && self.request_bytes < REQUEST_BYTES
    }

    /// Has the task woken when half of the places are free again.
    pub fn await_room(&mut self) {
        self.wake_below = self.order.len().min(self.window) / 2 + 1;
    }

    pub fn await_drain(&mut self) {
        self.wake_below = 1;
    }

    #[inline]
    pub fn adapt_window(&mut self, reply_bytes: usize) {
        if reply_bytes > REPLY_BYTES / MAX_WINDOW {
            self.window = (self.window + 1).min(REPLY_BYTES.div_ceil(reply_bytes));
        } else if self.window < MAX_WINDOW {
            self.window += 1;
        }
    }

    /// Whether a request can be sent again without a later write having overtaken it.
    pub fn may_repeat(&self, ticket: Ticket) -> bool {
        let Label { slot, is_write, .. } = self.order.label(ticket);
        let is_overtaken = || self.behind(ticket).any(|it| it.is_write && it.slot == slot);
        !(is_write || self.hazards.is_written(slot) && is_overtaken())
    }

    /// Whether a later request may get a large reply that cannot be fetched again. That would
    /// have to be kept for as long as this one is put off.
    pub fn holds_up_data(&self, ticket: Ticket) -> bool {
        let mut written_later = HashSet::new();
        self.hazards.has_writes()
            && self.behind(ticket).rev().any(|label| match label.command {
                Some(command) if label.is_write => {
                    written_later.insert(label.slot);
                    command.flags.returns_data
                }
                Some(_) => written_later.contains(&label.slot),
                None => false,
            })
    }

    fn behind(&self, ticket: Ticket) -> impl DoubleEndedIterator<Item = Label> {
        (ticket + 1..self.order.oldest + self.order.len() as u64).map(|it| self.order.label(it))
    }

    pub fn unsettle(&mut self, request: Unsettled) {
        self.is_shedding |= matches!(request.fate, Fate::Shed(_));
        self.first_unsettled = self.first_unsettled.min(request.ticket);
        self.unsettled.push(request);
    }

    #[inline]
    pub fn is_ripe_for_recovery(&self) -> bool {
        self.in_flight == 0 && !self.unsettled.is_empty()
    }

    /// Whether the connection's task has something to do now.
    #[inline]
    pub fn take_wake(&mut self) -> bool {
        let is_due = self.order.len() < self.wake_below || self.is_ripe_for_recovery();
        if is_due {
            self.wake_below = 0;
        }
        is_due
    }
}
