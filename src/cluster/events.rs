//! What has happened to the cluster, in words.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use super::{NodeInfo, Topology};
use crate::config::Address;

const KEPT: usize = 50;
/// Slots that move between the same two masters within this time are part of one reshard.
const RESHARD_PAUSE: Duration = Duration::from_secs(600);

/// How one topology differs from the one before.
pub struct Change {
    nodes: Vec<String>,
    moves: Vec<Move>,
}

#[derive(Clone)]
struct Move {
    from: Option<Address>,
    to: Option<Address>,
    slots: usize,
}

impl Change {
    /// `None` if routing is the same.
    pub fn between(old: &Topology, new: &Topology) -> Option<Self> {
        let mut nodes = Vec::new();
        for node in &new.nodes {
            let role = if node.master_id.is_some() { "replica" } else { "master" };
            let change = match old.node(&node.id) {
                None => format!("joined as a {role}"),
                Some(was) if was.address != node.address => format!("replaced {}", was.address),
                Some(was) if was.master_id.is_some() != node.master_id.is_some() => {
                    format!("became a {role}")
                }
                Some(was) if node.failed && !was.failed => "failed".into(),
                Some(was) if was.failed && !node.failed => "is back".into(),
                Some(_) => continue,
            };
            nodes.push(format!("{} {change}", node.address));
        }
        let gone = old.nodes.iter().filter(|node| new.node(&node.id).is_none());
        nodes.extend(gone.map(|node| format!("{} left", node.address)));

        let mut moves = Vec::<Move>::new();
        let address = |owner: Option<&NodeInfo>| owner.map(|owner| owner.address.clone());
        for (from, to) in new.slots_moved_since(old) {
            let moved = Move { from: address(from), to: address(to), slots: 1 };
            match moves.iter_mut().rfind(|known| known.goes_the_way_of(&moved)) {
                Some(known) => known.slots += 1,
                None => moves.push(moved),
            }
        }
        (!nodes.is_empty() || !moves.is_empty()).then_some(Self { nodes, moves })
    }
}

impl Move {
    fn goes_the_way_of(&self, other: &Self) -> bool {
        self.from == other.from && self.to == other.to
    }
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.nodes.iter().cloned().chain(self.moves.iter().map(Move::to_string));
        out.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Move {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, to] = [&self.from, &self.to]
            .map(|owner| owner.as_ref().map_or("no owner".into(), Address::to_string));
        let plural = if self.slots == 1 { "" } else { "s" };
        write!(out, "{} slot{plural} moved from {from} to {to}", self.slots)
    }
}

#[derive(Clone)]
pub struct Event {
    pub time: SystemTime,
    pub text: String,
    /// Set if nothing else happened.
    reshard: Option<Move>,
}

/// The latest events, oldest first.
#[derive(Default)]
pub struct Events(Mutex<VecDeque<Event>>);

impl Events {
    pub fn list(&self) -> Vec<Event> {
        self.lock().iter().cloned().collect()
    }

    pub(super) fn record(&self, text: String) {
        push(&mut self.lock(), text, None);
    }

    /// A reshard has one event for each pair of masters, which grows with it.
    pub(super) fn record_change(&self, change: Change) {
        if !change.nodes.is_empty() {
            return self.record(change.to_string());
        }
        let mut events = self.lock();
        for mut moved in change.moves {
            events.retain(|event| {
                let is_recent = event.time.elapsed().is_ok_and(|age| age < RESHARD_PAUSE);
                let start =
                    event.reshard.as_ref().filter(|it| is_recent && it.goes_the_way_of(&moved));
                moved.slots += start.map_or(0, |start| start.slots);
                start.is_none()
            });
            push(&mut events, moved.to_string(), Some(moved));
        }
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Event>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn push(events: &mut VecDeque<Event>, text: String, reshard: Option<Move>) {
    events.push_back(Event { time: SystemTime::now(), text, reshard });
    if events.len() > KEPT {
        // A reshard among many masters must not push a failover out.
        let reshards: Vec<_> =
            (0..events.len()).filter(|at| events[*at].reshard.is_some()).collect();
        events.remove(if reshards.len() > KEPT / 2 { reshards[0] } else { 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reshard(from: u16, to: u16) -> Change {
        let [from, to] = [from, to].map(|port| Some(Address { host: "node".into(), port }));
        Change { nodes: Vec::new(), moves: vec![Move { from, to, slots: 2 }] }
    }

    #[test]
    fn a_reshard_takes_one_line_for_each_pair_and_leaves_room_for_a_failover() {
        let events = Events::default();
        let texts = || events.list().into_iter().map(|event| event.text).collect::<Vec<_>>();
        events.record("a failover".into());
        (0..200).for_each(|step| events.record_change(reshard(1 + step % 2, 3)));
        let lines = [1, 2].map(|from| format!("200 slots moved from node:{from} to node:3"));
        assert_eq!(texts(), ["a failover", &lines[0], &lines[1]]);

        (4..200).for_each(|from| events.record_change(reshard(from, 3)));
        assert_eq!((texts().len(), &*texts()[0]), (KEPT, "a failover"));
    }
}
