//! A worker's periodic look at its clients: time limits, and memory to give back.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::allocator;
use super::budget::GRAIN;
use super::{Client, Life, Worker};
use crate::config::ClientSettings;

const PERIOD: Duration = Duration::from_millis(500);
/// Memory is given back after a spike, and this often while there is no end of them.
const SWEEPS_BETWEEN_TRIMS: u32 = 10;
const TIME_TO_AUTHENTICATE: Duration = Duration::from_secs(10);
/// While others wait for its memory, a client gets one part in so many of `clients.stall_timeout`.
const STALL_PARTS: u32 = 10;

/// Why the proxy ends a connection.
#[derive(Clone, Copy)]
pub enum Reason {
    Idle,
    Unauthenticated,
    Stalled,
    SlowSubscriber,
    QueryLimit,
    Protocol,
    Http,
    Revoked,
    MissedMessages,
}

impl Reason {
    pub const ALL: [Self; 9] = [
        Self::Idle,
        Self::Unauthenticated,
        Self::Stalled,
        Self::SlowSubscriber,
        Self::QueryLimit,
        Self::Protocol,
        Self::Http,
        Self::Revoked,
        Self::MissedMessages,
    ];

    /// Its label in the metrics, and its explanation in the log.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Idle => ("idle", "it was idle for clients.idle_timeout"),
            Self::Unauthenticated => ("unauthenticated", "it did not authenticate in time"),
            Self::Stalled => (
                "stalled",
                "it left its replies unread for clients.stall_timeout, or while clients.memory_limit was used up",
            ),
            Self::SlowSubscriber => {
                ("slow_subscriber", "its unread messages reached clients.buffer_limit")
            }
            Self::QueryLimit => (
                "query_limit",
                "while blocked it sent clients.query_limit bytes, or more than clients.memory_limit had room for",
            ),
            Self::Protocol => ("protocol", "it sent a malformed request"),
            Self::Http => ("http", "it sent an HTTP request to the data port"),
            Self::Revoked => ("revoked", "the cluster no longer accepts its credentials"),
            Self::MissedMessages => ("missed_messages", "it may have missed a message or an event"),
        }
    }
}

/// Times are on the worker's clock.
pub struct Activity {
    pub connected_at: u64,
    received: Cell<u64>,
    /// When the requests that wait in its input arrived, at the latest.
    pub last_read: Cell<u64>,
    pub awaits_reader: Cell<bool>,
    /// The bytes that had moved either way at the last sweep, and since when that is so.
    last_seen: Cell<(u64, u64)>,
    last_authenticated: Cell<u64>,
}

impl Activity {
    pub fn new(now: u64) -> Self {
        let (received, last_seen) = (Cell::new(0), Cell::new((0, now)));
        Self {
            connected_at: now,
            last_read: Cell::new(now),
            awaits_reader: Cell::new(false),
            received,
            last_seen,
            last_authenticated: Cell::new(now),
        }
    }

    #[inline]
    pub fn note_input(&self, bytes: usize, now: u64) {
        self.last_read.set(now);
        self.received.set(self.received.get() + bytes as u64);
    }
}

impl Client {
    /// For how long no byte has moved either way, to within a sweep.
    pub(super) fn stillness(&self) -> Duration {
        let (activity, now) = (&self.activity, self.worker.now());
        let moved = activity.received.get() + self.wire.sent();
        if moved != activity.last_seen.get().0 {
            activity.last_seen.set((moved, now));
        }
        Duration::from_micros(now - activity.last_seen.get().1)
    }

    pub(super) fn drop_for(&self, reason: Reason) {
        if self.life.get() != Life::Killed {
            self.note_drop(reason);
            self.kill();
        }
    }

    pub(super) fn note_drop(&self, reason: Reason) {
        let (_, why) = reason.describe();
        match reason {
            Reason::Idle => tracing::debug!("closed client {}: {why}", self.peer),
            _ => tracing::warn!("closed client {}: {why}", self.peer),
        }
        self.worker.clients.count_drop(reason);
    }

    fn inspect(&self, settings: &ClientSettings) {
        let (stillness, now) = (self.stillness(), self.worker.now());
        self.account();

        if stillness > Duration::ZERO {
            self.pipeline.borrow_mut().order.shrink();
        }
        let session = self.session.borrow();
        if session.is_authenticated {
            self.activity.last_authenticated.set(now);
        }
        let anonymous_for = Duration::from_micros(now - self.activity.last_authenticated.get());
        // Only what the client can change counts against it: not replies that wait for a node,
        // nor input that the proxy has chosen not to read.
        let (unsent, owes_nothing) = (self.wire.unsent(), self.pipeline.borrow().order.is_empty());
        let is_full = unsent >= settings.buffer_limit.max(1)
            || unsent > 0 && self.life.get() == Life::Closing
            || self.is_over_budget()
                && (unsent > 0 || owes_nothing && !self.usage.is_throttled.get());
        let is_listening =
            session.is_monitor || self.is_subscribed() || self.blocked.borrow().is_some();
        let may_idle = settings.idle_timeout.is_zero() || is_listening || !owes_nothing;
        let is_in_the_way = unsent >= GRAIN && self.budget().is_awaited();
        let patience = settings.stall_timeout / if is_in_the_way { STALL_PARTS } else { 1 };
        if anonymous_for > TIME_TO_AUTHENTICATE {
            self.drop_for(Reason::Unauthenticated);
        } else if is_full && stillness > patience {
            self.drop_for(Reason::Stalled);
        } else if !may_idle && stillness > settings.idle_timeout {
            self.drop_for(Reason::Idle);
        }
    }
}

impl Worker {
    pub(super) async fn keep_sweeping(self: Rc<Self>) {
        let mut sweeps_with_spikes = 0;
        loop {
            tokio::time::sleep(PERIOD).await;
            let snapshot = self.snapshot();
            self.slowlog.renew(&snapshot.settings.clients);
            self.each_client(|client| client.inspect(&snapshot.settings.clients));
            self.check_tracking_links();
            let has_spike = self.take_spike();
            let budget = &self.executor.services.budget;
            self.note_pressure(budget.pressure());
            allocator::adapt_to(budget);
            if sweeps_with_spikes > 0 && !has_spike || sweeps_with_spikes == SWEEPS_BETWEEN_TRIMS {
                sweeps_with_spikes = 0;
                self.executor.cluster.reactor.release_spares();
                // It can take milliseconds.
                tokio::task::spawn_blocking(allocator::return_free_memory);
            }
            sweeps_with_spikes += u32::from(has_spike);
        }
    }
}
