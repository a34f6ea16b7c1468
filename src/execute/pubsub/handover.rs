//! Finds where an importer's events turn real, at the end of an atomic migration.
//!
//! The importer reports the slot's keys as it loads them, then the exporter's later writes as it
//! replays them, and then, with nothing to mark the change, its own clients' writes.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::time::Instant;

use super::event_names::Event;
use crate::keyspace::Slot;

const TRAIL_LENGTH: usize = 16;
/// Fewer keys than this can be in the same order by chance.
const TELLING_MATCH: usize = 3;
/// An exporter's event of longer ago is not being replayed any more.
const REPLAY_LAG: Duration = Duration::from_secs(5);
/// What loading a key can show as, beside a stream's events.
const LOADING: [&str; 10] =
    ["new", "restore", "set", "rpush", "sadd", "zadd", "hset", "hexpire", "expire", "loaded"];

/// The digests of the latest keys, without immediate repeats: a command may give several events,
/// and not the same ones when it is replayed.
#[derive(Clone, Default)]
struct Trail(VecDeque<u64>);

impl Trail {
    fn push(&mut self, key: u64) {
        if self.0.back() != Some(&key) {
            self.0.push_back(key);
        }
        if self.0.len() > TRAIL_LENGTH {
            self.0.pop_front();
        }
    }

    fn shared_end(&self, other: &Self) -> usize {
        self.0.iter().rev().zip(other.0.iter().rev()).take_while(|(a, b)| a == b).count()
    }
}

/// What each owner of a slot has reported, and when last.
type Originals = HashMap<usize, (Trail, Instant)>;

/// Nodes are given by their index.
#[derive(Default)]
pub struct Handovers {
    hasher: RandomState,
    originals: RefCell<HashMap<Slot, Originals>>,
    echoes: RefCell<HashMap<(Slot, usize), Trail>>,
}

impl Handovers {
    pub fn clear(&self) {
        drop((self.originals.take(), self.echoes.take()));
    }

    pub fn note_original(&self, slot: Slot, node: usize, event: &Event) {
        let (mut originals, now) = (self.originals.borrow_mut(), Instant::now());
        let entry = originals.entry(slot).or_default().entry(node);
        let (trail, at) = entry.or_insert_with(|| (Trail::default(), now));
        trail.push(self.digest(event));
        *at = now;
    }

    pub fn note_echo(&self, slot: Slot, node: usize, event: &Event) {
        self.echoes.borrow_mut().entry((slot, node)).or_default().push(self.digest(event));
    }

    /// How many of the events around the hand-over are echoes. They end where the exporter's
    /// events did, if the keys tell; otherwise before the first that clients here may have caused.
    pub fn count_echoes(&self, slot: Slot, importer: usize, events: &[(&Event, bool)]) -> usize {
        let originals = self.originals.borrow();
        let others = originals.get(&slot).into_iter().flatten().filter(|(it, _)| **it != importer);
        let recent: Vec<_> = others.filter(|(_, (_, at))| at.elapsed() < REPLAY_LAG).collect();
        let likeness = |echoed: &Trail| {
            recent.iter().map(|(_, (original, _))| original.shared_end(echoed)).max().unwrap_or(0)
        };
        let mut echoed = self.echoes.borrow().get(&(slot, importer)).cloned().unwrap_or_default();
        let mut best = (likeness(&echoed).min(TELLING_MATCH), 0);
        for (count, (event, _)) in (1..).zip(events) {
            echoed.push(self.digest(event));
            // An earlier owner's events may match too, so the last match is the one that counts.
            best = best.max((likeness(&echoed).min(TELLING_MATCH), count));
        }
        if best.0 >= TELLING_MATCH {
            return best.1;
        }
        let is_echo = |(event, is_expected): &&(&Event, bool)| {
            !is_expected && (!recent.is_empty() || is_of_loading(event))
        };
        events.iter().take_while(is_echo).count()
    }

    fn digest(&self, event: &Event) -> u64 {
        self.hasher.hash_one(&event.stored_key)
    }
}

fn is_of_loading(event: &Event) -> bool {
    event.action.starts_with(b"x") || LOADING.iter().any(|action| event.action == action)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a key, and a capital one an event that this worker may have caused.
    fn count(exported: &str, echoed: &str, action: &'static str, doubtful: &str) -> usize {
        let event = |key: char| Event {
            stored_key: key.to_lowercase().to_string().into(),
            action: action.into(),
            channel: Vec::new(),
            payload: "".into(),
        };
        let handovers = Handovers::default();
        exported.chars().for_each(|key| handovers.note_original(0, 0, &event(key)));
        echoed.chars().for_each(|key| handovers.note_echo(0, 1, &event(key)));
        let events: Vec<_> = doubtful.chars().map(|key| (event(key), key.is_uppercase())).collect();
        let events: Vec<_> = events.iter().map(|(event, it)| (event, *it)).collect();
        handovers.count_echoes(0, 1, &events)
    }

    #[test]
    fn echoes_end_where_the_exporters_events_did() {
        assert_eq!(count("abcde", "xab", "set", "cdefg"), 3);
        assert_eq!(count("abcde", "cde", "set", "fg"), 0);
        assert_eq!(count("aabbcc", "", "set", "zaabbCCdd"), 7);
    }

    #[test]
    fn without_telling_keys_the_routing_table_and_the_action_decide() {
        assert_eq!(count("aaa", "a", "incrby", "aaAA"), 2);
        assert_eq!(count("", "", "set", "abcD"), 3);
        assert_eq!(count("", "", "del", "a"), 0);
    }
}
