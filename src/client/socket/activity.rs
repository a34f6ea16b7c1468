//! When a client last sent or read. Times are on the worker's clock.

use std::cell::Cell;

pub struct Activity {
    pub connected_at: u64,
    received: Cell<u64>,
    /// When the requests that wait in its input arrived, at the latest.
    pub last_read: Cell<u64>,
    pub awaits_reader: Cell<bool>,
    /// The bytes that had moved either way at the last sweep, and since when that is so.
    last_seen: Cell<(u64, u64)>,
    pub last_authenticated: Cell<u64>,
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

    /// Since when no byte has moved either way, to within a sweep.
    pub fn still_since(&self, sent: u64, now: u64) -> u64 {
        let moved = self.received.get() + sent;
        if moved != self.last_seen.get().0 {
            self.last_seen.set((moved, now));
        }
        self.last_seen.get().1
    }
}
