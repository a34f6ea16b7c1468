//! Keeps pub/sub and tracking to their share of the process's memory.

use std::cell::Cell;
use std::sync::Arc;

use crate::net::{Budget, Pressure};

/// Memory is reported in steps of this size, so that most changes touch nothing shared.
const STEP: usize = 1024;
/// Whoever holds less than this is not cut short for lack of memory.
const SMALL: usize = 256 << 10;

/// Bytes that count against `clients.memory_limit` until it is dropped.
pub struct Account {
    budget: Arc<Budget>,
    bytes: Cell<usize>,
}

impl Account {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: Cell::new(0) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub fn add(&self, bytes: usize) {
        self.set(self.bytes() + bytes);
    }

    pub fn subtract(&self, bytes: usize) {
        self.set(self.bytes() - bytes);
    }

    pub fn set(&self, bytes: usize) {
        let steps = (bytes / STEP) as i64 - (self.bytes.replace(bytes) / STEP) as i64;
        if steps != 0 {
            self.budget.charge(steps * STEP as i64);
        }
    }

    /// Whether it must not grow: it is past its own limit, or it is large and memory is short.
    pub fn is_full(&self, limit: usize, pressure: Pressure) -> bool {
        self.bytes() > limit || self.bytes() >= SMALL && self.budget.pressure() >= pressure
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.set(0);
    }
}
