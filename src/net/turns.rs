//! Spreads long work over a worker's turns, so that its other clients are served meanwhile.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::{spawn_local, yield_now};

const TURN: Duration = Duration::from_micros(500);
/// So many items are dealt with at once. More are spread over turns.
pub const AT_ONCE: usize = 128;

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
