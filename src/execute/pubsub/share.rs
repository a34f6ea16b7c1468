//! Keeps pub/sub and tracking to their share of a worker's time and of the process's memory.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::{spawn_local, yield_now};

use crate::execute::{Budget, Pressure};

const TURN: Duration = Duration::from_micros(500);
/// So many subscriptions or keys are dealt with at once. More are spread over turns.
pub const AT_ONCE: usize = 128;
/// Memory is reported in steps of this size, so that most changes touch nothing shared.
const STEP: usize = 1024;
/// Whoever holds less than this is not cut short for lack of memory.
const SMALL: usize = 256 << 10;

/// Lets the worker's sockets be served in the course of a long loop.
pub struct Turn(Instant);

impl Turn {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    pub async fn pass_if_over(&mut self) {
        if self.0.elapsed() >= TURN {
            yield_now().await;
            self.0 = Instant::now();
        }
    }
}

/// The same for a loop that also waits, which must not count as its work.
#[derive(Default)]
pub struct Work(Duration);

impl Work {
    pub async fn spend(&mut self, work: impl FnOnce()) {
        let began = Instant::now();
        work();
        self.0 += began.elapsed();
        if self.0 >= TURN {
            self.0 = Duration::ZERO;
            yield_now().await;
        }
    }
}

/// Deals with a few items now, and with the rest in the background.
pub fn in_turns<T>(
    items: impl IntoIterator<Item = T, IntoIter: 'static>,
    mut each: impl FnMut(T) + 'static,
) where
    T: 'static,
{
    let mut items = items.into_iter().peekable();
    items.by_ref().take(AT_ONCE).for_each(&mut each);
    if items.peek().is_some() {
        spawn_local(async move {
            let mut turn = Turn::begin();
            for item in items {
                each(item);
                turn.pass_if_over().await;
            }
        });
    }
}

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
