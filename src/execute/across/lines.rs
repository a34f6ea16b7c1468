//! The order in which the waiters of all workers arrived.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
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
pub struct Arrival {
    pub number: u64,
    pub wakeup: Arc<Notify>,
}

#[derive(Default)]
struct Line {
    waiters: BTreeMap<u64, Arc<Notify>>,
    /// The latest look by its first waiter found nothing.
    is_stalled: bool,
}

#[derive(Default)]
pub struct Lines {
    arrivals: AtomicU64,
    lines: DashMap<Want, Line>,
}

impl Lines {
    pub fn next_number(&self) -> u64 {
        self.arrivals.fetch_add(1, Relaxed)
    }

    pub fn count(&self) -> usize {
        self.lines.len()
    }

    pub fn is_stalled(&self, want: &Want) -> bool {
        self.lines.get(want).is_some_and(|line| line.is_stalled)
    }

    /// Does nothing unless the waiter is the first.
    pub fn set_stalled(&self, arrival: &Arrival, want: &Want, is_stalled: bool) {
        if let Some(mut line) = self.lines.get_mut(want)
            && line.waiters.keys().next() == Some(&arrival.number)
        {
            line.is_stalled = is_stalled;
        }
    }

    pub fn join(&self, arrival: &Arrival, want: &Want) {
        let mut line = self.lines.entry(want.clone()).or_default();
        line.waiters.insert(arrival.number, arrival.wakeup.clone());
    }

    /// Wakes the next waiter if that one is now first.
    pub fn leave(&self, arrival: &Arrival, want: &Want) {
        self.lines.remove_if_mut(want, |_, line| {
            line.waiters.remove(&arrival.number);
            if let Some((next, wakeup)) = line.waiters.first_key_value()
                && *next > arrival.number
            {
                wakeup.notify_one();
            }
            line.waiters.is_empty()
        });
    }

    /// Whether one of `count` things is left when each waiter ahead has had one.
    pub fn reaches(&self, arrival: &Arrival, want: &Want, count: usize) -> bool {
        let is_short = |line: &Line| {
            line.waiters.len() < count
                || line.waiters.range(..arrival.number).nth(count - 1).is_none()
        };
        count > 0 && self.lines.get(want).as_deref().is_none_or(is_short)
    }
}
