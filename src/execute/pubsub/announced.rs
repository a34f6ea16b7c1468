//! Which markers a node holds for this proxy, and which are outdated.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::markers::Held;
use super::topic::Topic;

/// How long a subscription's confirmation waits for its markers.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Announced {
    state: Mutex<State>,
    pub wanted: Notify,
    /// Changes up to this number are on the node, or have failed to get there.
    settled: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    held: BTreeMap<Topic, Held>,
    /// Each with the number of its first change, by that number and by topic.
    outdated: BTreeMap<u64, Topic>,
    numbers: BTreeMap<Topic, u64>,
    in_flight: Vec<Topic>,
    changes: u64,
    is_failing: bool,
}

impl State {
    fn outdate(&mut self, topic: &Topic) {
        if !self.numbers.contains_key(topic) {
            self.changes += 1;
            self.numbers.insert(topic.clone(), self.changes);
            self.outdated.insert(self.changes, topic.clone());
        }
    }
}

impl Announced {
    pub fn outdate(&self, topic: &Topic) {
        self.state.lock().outdate(topic);
    }

    /// Waits until other proxies can count all that has changed so far.
    pub async fn settle(&self) {
        let (goal, is_failing) = {
            let state = self.state.lock();
            (state.changes, state.is_failing)
        };
        if *self.settled.borrow() < goal && !is_failing {
            self.wanted.notify_one();
            let _ = timeout(PATIENCE, self.settled.subscribe().wait_for(|it| *it >= goal)).await;
        }
    }

    /// This proxy's part of what the nodes say of the topic's markers. `None` while that changes.
    pub fn difference(&self, topic: &Topic) -> Option<i64> {
        let state = self.state.lock();
        (!state.in_flight.contains(topic))
            .then(|| state.held.get(topic).map_or(0, |it| it.difference))
    }

    /// The oldest outdated topics, with the markers that the node has for them.
    pub fn take_outdated(&self, most: usize) -> Vec<(Topic, Held)> {
        let state = &mut *self.state.lock();
        state.in_flight =
            std::iter::from_fn(|| Some(state.outdated.pop_first()?.1)).take(most).collect();
        let with_markers = |topic: &Topic| {
            state.numbers.remove(topic);
            (topic.clone(), state.held.get(topic).cloned().unwrap_or_default())
        };
        state.in_flight.iter().map(with_markers).collect()
    }

    /// Returns whether more are outdated.
    pub fn confirm(&self, topics: Vec<(Topic, Held)>) -> bool {
        let state = &mut *self.state.lock();
        for (topic, held) in topics {
            match held == Held::default() {
                true => state.held.remove(&topic),
                false => state.held.insert(topic, held),
            };
        }
        (state.in_flight, state.is_failing) = (Vec::new(), false);
        let next = state.outdated.keys().next();
        self.settled.send_replace(next.map_or(state.changes, |number| number - 1));
        next.is_some()
    }

    /// The node no longer has the markers.
    pub fn start_over(&self) {
        let state = &mut *self.state.lock();
        let held = std::mem::take(&mut state.held).into_keys();
        held.chain(std::mem::take(&mut state.in_flight)).for_each(|topic| state.outdate(&topic));
        state.is_failing = true;
        self.settled.send_replace(state.changes);
    }
}
