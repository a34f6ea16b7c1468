//! One client's part in the [`Budget`], and what it may do when that runs out.
//!
//! Over the limit, a client that holds a [`GRAIN`] or more gets nothing new until it has read its
//! replies, and is not read from. One at a time may still finish a large request or transaction, so that
//! several half-received ones cannot wait for each other for ever.
//!
//! The size of a reply is unknown until it
//! arrives, so one that finds no room is thrown away, and its read is repeated when there is some.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::order::Ticket;
use super::pipeline::Pipeline;
use super::sweep::Reason;

use super::{Client, Worker};
use crate::cluster::Sending;
use crate::execute::{Budget, Pressure, Snapshot};
use crate::net::{LARGE, TURN_BYTES};

/// A client that holds less than this is not slowed down at the limit itself.
pub const GRAIN: usize = 64 * 1024;
/// Usage is counted in steps of this size, so that ordinary clients touch nothing shared.
pub const STEP: usize = 4 * 1024;
/// How much a subscriber may lag while the process is over its limit.
const TIGHT_PUSH_LIMIT: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const ROOM_POLL_PERIOD: Duration = Duration::from_millis(2);
const NOBODY: u64 = 0;

#[derive(Default)]
pub struct Usage {
    input: Cell<usize>,
    /// The request that is parked or runs as an operation.
    pub current: Cell<usize>,
    charged: Cell<usize>,
    /// Reading has stopped until the client is woken to try again.
    pub is_throttled: Cell<bool>,
}

impl Usage {
    pub fn input(&self) -> usize {
        self.input.get()
    }
}

impl Client {
    pub(super) fn budget(&self) -> &std::sync::Arc<Budget> {
        &self.worker.clients.services.budget
    }

    #[inline]
    pub(super) fn set_unread_input(&self, bytes: usize) {
        self.usage.input.set(bytes);
        let in_flight = self.pipeline.borrow().request_bytes;
        if bytes + self.usage.current.get() >= STEP
            || in_flight >= GRAIN
            || self.usage.charged.get() > 0
        {
            self.account();
        }
    }

    pub(super) fn account(&self) {
        self.account_with(&self.pipeline.borrow());
    }

    pub(super) fn account_with(&self, pipeline: &Pipeline) {
        let requests = self.usage.input() + self.usage.current.get() + pipeline.request_bytes;
        let replies = self.wire.memory() + pipeline.order.held_bytes();
        self.charge(requests + self.transaction.borrow().bytes() + replies);
    }

    pub(super) fn charge(&self, bytes: usize) {
        let bytes = bytes / STEP * STEP;
        let before = self.usage.charged.replace(bytes);
        if bytes == before {
            return;
        }
        self.budget().charge(bytes as i64 - before as i64);
        if bytes.max(before) >= GRAIN {
            self.worker.note_spike();
            if bytes > before && self.budget().is_half_used() {
                super::allocator::adapt_to(self.budget());
            }
        }
        if bytes < before && bytes < GRAIN {
            self.give_up_privilege();
        }
    }

    fn give_up_privilege(&self) {
        let privileged = &self.worker.clients.privileged;
        if privileged.load(Relaxed) == self.id {
            privileged.store(NOBODY, Relaxed);
        }
    }

    pub(super) fn is_over_budget(&self) -> bool {
        match self.usage.charged.get() {
            0 => false,
            1..GRAIN => self.budget().pressure() >= Pressure::High,
            _ => self.budget().pressure() >= Pressure::Over,
        }
    }

    /// How much may be read, beside `unread` bytes. `is_incomplete` if they are part of one request.
    #[inline]
    pub(super) fn input_allowance(&self, unread: usize, is_incomplete: bool) -> usize {
        if unread < STEP && self.usage.charged.get() == 0 {
            return if self.worker.is_short_of_memory() { STEP } else { TURN_BYTES };
        }
        self.weigh_input(unread, is_incomplete)
    }

    #[inline(never)]
    fn weigh_input(&self, unread: usize, is_incomplete: bool) -> usize {
        self.set_unread_input(unread);
        self.worker.note_pressure(self.budget().pressure());
        let allowance = if !self.is_over_budget() {
            if self.worker.is_short_of_memory() { STEP } else { TURN_BYTES }
        } else if unread + self.transaction.borrow().bytes() < STEP {
            STEP
        } else if self.blocked.borrow().is_some() {
            self.allowance_while_blocked(unread)
        } else if self.takes_privilege(is_incomplete) {
            LARGE
        } else {
            0
        };
        self.usage.is_throttled.set(allowance == 0);
        if allowance == 0 {
            self.worker.retry_soon(&self.task);
        }
        allowance
    }

    /// What waits behind a blocking command may never be freed, so it must not pass the limit. Nor
    /// can the socket stay unread for long: data would be popped for a client that has left.
    fn allowance_while_blocked(&self, unread: usize) -> usize {
        self.give_up_privilege();
        if unread >= GRAIN && self.stillness() > LONGEST_PAUSE {
            self.drop_for(Reason::QueryLimit);
        }
        if unread < GRAIN { STEP } else { 0 }
    }

    /// A whole pipeline that is written before any reading has no end that could be waited for.
    fn takes_privilege(&self, is_incomplete: bool) -> bool {
        let (privileged, pipeline) = (&self.worker.clients.privileged, self.pipeline.borrow());
        let is_only_request = is_incomplete && pipeline.request_bytes < GRAIN;
        if !is_only_request && self.budget().pressure() >= Pressure::High {
            // Until it reads, which may be never, it would keep the others from finishing a request.
            if !is_incomplete {
                self.give_up_privilege();
            }
            return false;
        }
        let holder = privileged.compare_exchange(NOBODY, self.id, Relaxed, Relaxed);
        holder.is_ok() || holder == Err(self.id)
    }

    /// The unread output at which no more requests are taken.
    #[inline]
    pub(super) fn output_limit(&self, snapshot: &Snapshot) -> usize {
        if self.wire.unsent() >= GRAIN {
            self.account();
        }
        let is_tight = !self.session.borrow().is_authenticated || self.is_over_budget();
        if is_tight { GRAIN } else { snapshot.settings.clients.buffer_limit.max(1) }
    }

    pub(super) fn push_limit(&self) -> usize {
        let limit = self.worker.snapshot().settings.clients.buffer_limit;
        match self.budget().pressure() {
            Pressure::None => limit,
            Pressure::Over => limit.min(TIGHT_PUSH_LIMIT),
            Pressure::High | Pressure::Critical => GRAIN,
        }
    }

    /// Whether a reply of a [`STEP`] or more is to be thrown away and fetched again later.
    #[inline(never)]
    pub(super) fn must_shed(&self, pipeline: &Pipeline, ticket: Ticket, bytes: usize) -> bool {
        let unread = self.wire.unsent() + pipeline.order.held_bytes();
        if unread + bytes < GRAIN || pipeline.order.label(ticket).is_write {
            return false;
        }
        self.account_with(pipeline);
        let lacks_room = match self.budget().pressure() {
            Pressure::None => false,
            Pressure::Over => unread >= GRAIN,
            Pressure::High | Pressure::Critical => true,
        };
        lacks_room && pipeline.may_repeat(ticket) && !pipeline.holds_up_data(ticket)
    }

    /// After the client has been given a reply of `bytes` that could not be put off.
    #[inline(never)]
    pub(super) fn account_for_reply(&self, pipeline: &Pipeline, bytes: usize) {
        if self.wire.unsent() + pipeline.order.held_bytes() < GRAIN {
            return;
        }
        self.account_with(pipeline);
        // One huge reply is no reason, as the limit must not keep it from being served.
        let bytes = bytes.saturating_sub(self.worker.snapshot().settings.clients.memory_limit / 8);
        if self.budget().pressure_with(-(bytes as i64)) == Pressure::Critical
            && self.worker.executor.cluster.sending() == Sending::Open
        {
            self.worker.executor.cluster.set_sending(Sending::Paused);
            spawn_local(self.worker.clone().make_room(bytes));
        }
    }
}

impl Worker {
    /// The reply to a write cannot be fetched again, so only sending no more stops such replies.
    /// That holds up every client, and so cannot last until `clients.stall_timeout`.
    async fn make_room(self: Rc<Self>, excused: usize) {
        let (budget, began) = (&self.executor.services.budget, Instant::now());
        let is_critical = || budget.pressure_with(-(excused as i64)) == Pressure::Critical;
        while is_critical() && began.elapsed() < LONGEST_PAUSE {
            let (mut is_any_behind, mut is_any_holding) = (false, false);
            self.each_client(|client| {
                if client.usage.charged.get() < GRAIN {
                    return;
                }
                // Output that has yet to be tried says nothing about the client.
                let is_behind = client.wire.unsent() > 0 && !client.wire.flush();
                if is_behind && client.stillness() > LONGEST_PAUSE / 2 && is_critical() {
                    client.drop_for(Reason::Stalled);
                }
                is_any_behind |= is_behind;
                is_any_holding |= client.pipeline.borrow().order.held_bytes() > 0;
                client.account();
            });
            // Replies that wait for earlier ones are freed only by sending more.
            self.executor.cluster.set_sending(match (is_any_behind, is_any_holding) {
                (true, _) => Sending::Paused,
                (false, true) => Sending::InOrder,
                (false, false) => break,
            });
            sleep(ROOM_POLL_PERIOD).await;
        }
        self.executor.cluster.set_sending(Sending::Open);
    }
}
