//! One client's part in the memory budget.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use crate::client::worker::{Worker, allocator};
use crate::execute::Pressure;

/// A client that holds less than this is not slowed down at the limit itself.
pub const GRAIN: usize = 64 * 1024;
/// Usage is counted in steps of this size, so that ordinary clients touch nothing shared.
pub const STEP: usize = 4 * 1024;

#[derive(Default)]
pub struct Usage {
    pub input: Cell<usize>,
    /// The request that is parked or runs as an operation.
    pub current: Cell<usize>,
    /// The commands that MULTI has queued, and the watched keys.
    pub transaction: Cell<usize>,
    charged: Cell<usize>,
    /// Reading has stopped until the client is woken to try again.
    pub is_throttled: Cell<bool>,
    is_privileged: Cell<bool>,
}

impl Usage {
    #[inline]
    pub fn charged(&self) -> usize {
        self.charged.get()
    }

    /// Replaces what the budget counts for the client.
    pub fn charge(&self, worker: &Worker, bytes: usize) {
        let bytes = bytes / STEP * STEP;
        let before = self.charged.replace(bytes);
        if bytes == before {
            return;
        }
        worker.budget().charge(bytes as i64 - before as i64);
        if bytes.max(before) >= GRAIN {
            worker.has_spike.set(true);
            if bytes > before {
                allocator::adapt_to(worker.budget());
            }
        }
        if bytes < before && bytes < GRAIN {
            self.give_up_privilege(worker);
        }
    }

    pub fn is_over_budget(&self, worker: &Worker) -> bool {
        match self.charged.get() {
            0 => false,
            1..GRAIN => worker.budget().pressure() >= Pressure::High,
            _ => worker.budget().pressure() >= Pressure::Over,
        }
    }

    /// One client at a time may send past the limit. Returns whether this is the one.
    pub fn take_privilege(&self, worker: &Worker) -> bool {
        self.is_privileged.update(|held| held || !worker.shared.has_privileged.swap(true, Relaxed));
        self.is_privileged.get()
    }

    pub fn give_up_privilege(&self, worker: &Worker) {
        if self.is_privileged.take() {
            worker.shared.has_privileged.store(false, Relaxed);
        }
    }
}
