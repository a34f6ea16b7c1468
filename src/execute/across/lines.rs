//! The order in which the waiters of all workers arrived.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

/// Waiters that want the same thing of the same key stand in one line.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Want {
    pub key: Vec<u8>,
    pub kind: Collection,
    /// For a stream: the consumer group and its CLAIM, or the id after which entries are wanted.
    pub detail: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Collection {
    List,
    SortedSet,
    Stream,
    GroupStream,
    /// Read for a group, with CLAIM.
    ClaimedStream,
}

/// A waiter's number, which is its place in every line that it joins, and the way to wake it.
pub struct Turn {
    number: u64,
    pub bell: Arc<Notify>,
}

impl Turn {
    pub fn new(number: u64) -> Self {
        Self { number, bell: Arc::default() }
    }
}

#[derive(Default)]
struct Line {
    bells: BTreeMap<u64, Arc<Notify>>,
    /// The latest look by its first waiter found nothing.
    is_stalled: bool,
}

#[derive(Default)]
pub struct Lines {
    arrivals: AtomicU64,
    lines: Mutex<HashMap<Want, Line>>,
}

impl Lines {
    pub fn next_number(&self) -> u64 {
        self.arrivals.fetch_add(1, Relaxed)
    }

    pub fn count(&self) -> usize {
        self.lock().len()
    }

    pub fn is_stalled(&self, want: &Want) -> bool {
        self.lock().get(want).is_some_and(|line| line.is_stalled)
    }

    /// Does nothing unless the waiter is the first.
    pub fn set_stalled(&self, turn: &Turn, want: &Want, is_stalled: bool) {
        let is_first = |line: &&mut Line| line.bells.keys().next() == Some(&turn.number);
        if let Some(line) = self.lock().get_mut(want).filter(is_first) {
            line.is_stalled = is_stalled;
        }
    }

    pub fn join(&self, turn: &Turn, want: &Want) {
        self.lock().entry(want.clone()).or_default().bells.insert(turn.number, turn.bell.clone());
    }

    /// Wakes the next waiter if that one is now first.
    pub fn leave(&self, turn: &Turn, want: &Want) {
        let mut lines = self.lock();
        let Some(line) = lines.get_mut(want) else { return };
        line.bells.remove(&turn.number);
        match line.bells.first_key_value() {
            Some((next, bell)) if *next > turn.number => bell.notify_one(),
            Some(_) => {}
            None => drop(lines.remove(want)),
        }
    }

    /// Whether one of `count` things is left when each waiter ahead has had one.
    pub fn reaches(&self, turn: &Turn, want: &Want, count: usize) -> bool {
        let is_short = |line: &Line| {
            line.bells.len() < count || line.bells.range(..turn.number).nth(count - 1).is_none()
        };
        count > 0 && self.lock().get(want).is_none_or(is_short)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Want, Line>> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
