//! Keeps the buffers of all clients together near `clients.memory_limit`.
//!
//! Over the limit, a client that holds a [`GRAIN`] or more gets nothing new until it has read its
//! replies, and is not read from. One at a time may still finish a large request, so that several
//! half-received ones cannot wait for each other for ever.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus::IntGauge;

use super::Client;
use super::worker::Snapshot;
use crate::metrics::Metrics;

/// Usage is counted in steps of this size, so that ordinary clients touch nothing shared.
pub const GRAIN: usize = 64 * 1024;
/// How much a subscriber may lag while the process is over its limit.
const TIGHT_PUSH_LIMIT: usize = 1 << 20;
const NOBODY: u64 = 0;

pub struct Budget {
    used: IntGauge,
    /// The id of the client that may go on sending although the limit is reached.
    privileged: AtomicU64,
}

impl Budget {
    pub fn new(metrics: &Metrics) -> Self {
        let help = "Requests and replies buffered for clients that hold 64 KiB or more.";
        Self {
            used: metrics.gauge("client_buffer_bytes", help),
            privileged: AtomicU64::new(NOBODY),
        }
    }
}

#[derive(Default)]
pub struct Usage {
    input: Cell<usize>,
    charged: Cell<usize>,
    /// Reading has stopped until the sweep wakes the client.
    pub is_throttled: Cell<bool>,
}

impl Usage {
    pub fn input(&self) -> usize {
        self.input.get()
    }
}

impl Client {
    #[inline]
    pub(super) fn set_unread_input(&self, bytes: usize) {
        self.usage.input.set(bytes);
        if bytes >= GRAIN || self.usage.charged.get() > 0 {
            self.account();
        }
    }

    pub(super) fn account(&self) {
        let in_flight = self.pipeline.borrow().request_bytes;
        let queued = self.transaction.borrow().bytes();
        self.charge(self.usage.input() + self.unread_output() + in_flight + queued);
    }

    pub(super) fn charge(&self, bytes: usize) {
        let (budget, bytes) = (&self.worker.clients.budget, bytes / GRAIN * GRAIN);
        let before = self.usage.charged.replace(bytes);
        if bytes != before {
            budget.used.add(bytes as i64 - before as i64);
            self.worker.note_spike();
        }
        if before > 0 && (bytes == 0 || self.usage.input() < GRAIN) {
            // Failing only means that the privilege is another client's.
            let _ = budget.privileged.compare_exchange(self.id, NOBODY, Relaxed, Relaxed);
        }
    }

    pub(super) fn is_over_budget(&self) -> bool {
        let limit = || self.worker.snapshot().settings.clients.memory_limit;
        self.usage.charged.get() > 0 && self.worker.clients.budget.used.get() as usize >= limit()
    }

    pub(super) fn may_grow_input(&self) -> bool {
        let privileged = &self.worker.clients.budget.privileged;
        let may_grow = !self.is_over_budget()
            || privileged
                .compare_exchange(NOBODY, self.id, Relaxed, Relaxed)
                .unwrap_or_else(|id| id)
                == NOBODY
            || privileged.load(Relaxed) == self.id;
        self.usage.is_throttled.set(!may_grow);
        may_grow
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
        if self.is_over_budget() { limit.min(TIGHT_PUSH_LIMIT) } else { limit }
    }
}
