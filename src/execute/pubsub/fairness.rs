//! Keeps pub/sub and tracking to their share of a worker's time and of the process's memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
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

    pub fn is_over(&self) -> bool {
        self.0.elapsed() >= TURN
    }

    pub async fn pass_if_over(&mut self) {
        if self.is_over() {
            yield_now().await;
            self.0 = Instant::now();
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

/// Walks a map that may change meanwhile, over as many turns as that takes.
pub async fn visit<K: Ord + Clone, V: Clone>(
    map: &RefCell<BTreeMap<K, V>>,
    mut each: impl FnMut(V),
) {
    let mut from = Unbounded;
    loop {
        let values: Vec<_> = {
            let map = map.borrow();
            let part = map.range((std::mem::replace(&mut from, Unbounded), Unbounded));
            from =
                part.clone().nth(AT_ONCE - 1).map_or(Unbounded, |(key, _)| Excluded(key.clone()));
            part.take(AT_ONCE).map(|(_, value)| value.clone()).collect()
        };
        values.into_iter().for_each(&mut each);
        if matches!(from, Unbounded) {
            return;
        }
        yield_now().await;
    }
}

/// Wakes all who wait for it, but only a few in each turn. A wait can also end for no reason.
#[derive(Default)]
pub struct Signal(Rc<Waiters>);

#[derive(Default)]
struct Waiters {
    line: Notify,
    /// Each waiter holds a clone, so that it is counted for as long as it waits.
    count: Rc<()>,
    to_wake: Cell<usize>,
}

impl Signal {
    pub async fn wait(&self) {
        let _counted = self.0.count.clone();
        self.0.line.notified().await;
    }

    pub fn fire(&self) {
        let (waiters, count) = (self.0.clone(), Rc::strong_count(&self.0.count) - 1);
        if count <= AT_ONCE {
            waiters.line.notify_waiters();
        } else if waiters.to_wake.replace(count) == 0 {
            spawn_local(async move {
                while let Some(left) = waiters.to_wake.get().checked_sub(1) {
                    waiters.to_wake.set(left);
                    waiters.line.notify_one();
                    if left > 0 && left.is_multiple_of(AT_ONCE) {
                        yield_now().await;
                    }
                }
            });
        }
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
