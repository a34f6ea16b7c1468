//! Finds where an importer's events turn real, at the end of an atomic migration.
//!
//! The importer reports the slot's keys as it loads them, then the exporter's later writes as it
//! replays them, and then, with nothing to mark the change, its own clients' writes.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::time::Instant;

use super::names::Event;
use crate::keyspace::Slot;

const TRAIL_LENGTH: usize = 16;
/// Fewer keys than this can be in the same order by chance. A snapshot needs a whole trail, as Valkey
/// keeps a few keys in the order of their writing.
const TELLING_MATCH: usize = 3;
/// A node's event of longer ago is not being replayed any more.
const REPLAY_LAG: Duration = Duration::from_secs(5);
/// A slot counts as idle with no more events than one command gives, all of one key.
const EVENTS_OF_A_COMMAND: usize = 4;
/// What loading a key can show as, beside a stream's events.
const LOADING: [&str; 10] =
    ["new", "restore", "set", "rpush", "sadd", "zadd", "hset", "hexpire", "expire", "loaded"];

/// The latest keys, oldest first.
#[derive(Clone, Default)]
struct Trail(VecDeque<Run>);

/// A command may give several events, and not the same ones when it is replayed.
#[derive(Clone)]
struct Run {
    digest: u64,
    events: usize,
    heard_at: Instant,
}

impl Trail {
    fn add(&mut self, digest: u64, heard_at: Instant) {
        let place = self.0.partition_point(|run| run.heard_at <= heard_at);
        match self.0.range_mut(..place).last().filter(|run| run.digest == digest) {
            Some(run) => (run.events, run.heard_at) = (run.events + 1, heard_at),
            None => self.0.insert(place, Run { digest, events: 1, heard_at }),
        }
        if self.0.len() > TRAIL_LENGTH {
            self.0.pop_front();
        }
    }

    /// The latest first.
    fn keys(&self) -> impl Iterator<Item = u64> {
        self.0.iter().rev().map(|run| run.digest)
    }

    fn last_events(&self) -> Option<usize> {
        self.0.back().map(|run| run.events)
    }
}

/// What the checkpoints tell about a hand-over.
pub struct Evidence {
    /// The events are of a later time.
    pub since: Instant,
    /// The node's index.
    pub exporter: usize,
    /// So many of the events were heard while the exporter still owned the slot.
    pub known_echoes: usize,
    /// The snapshot may not have been complete before the first event.
    pub may_be_loading: bool,
    /// The exporter may have sent a writer on to the importer.
    pub may_have_redirected: bool,
}

/// A slot, a node's index, and whether the events are echoes.
pub type TrailId = (Slot, usize, bool);

/// What each master has last reported of each slot.
#[derive(Default)]
pub struct Trails {
    hasher: RandomState,
    trails: HashMap<TrailId, Trail>,
}

impl Trails {
    pub fn note(&mut self, trail: TrailId, event: &Event, heard_at: Instant) {
        let digest = self.hasher.hash_one(&event.stored_key);
        self.trails.entry(trail).or_default().add(digest, heard_at);
    }

    /// How many of the events around the hand-over are echoes, if that can be told.
    pub fn count_echoes(
        &self,
        slot: Slot,
        importer: usize,
        events: &[&Event],
        evidence: &Evidence,
    ) -> Option<usize> {
        let trail_of = |id| {
            let mut trail = self.trails.get(&id).cloned().unwrap_or_default();
            trail.0.retain(|run| evidence.since < run.heard_at + REPLAY_LAG);
            trail
        };
        let (original, now) = (trail_of((slot, evidence.exporter, false)), Instant::now());
        let keys = Vec::from_iter(events.iter().map(|it| self.hasher.hash_one(&it.stored_key)));
        // Each place where the importer's keys end as the exporter's did.
        let (mut echoed, mut ends) = (trail_of((slot, importer, true)), Vec::new());
        for count in 0..=keys.len() {
            let shared = original.keys().zip(echoed.keys()).take_while(|(a, b)| a == b).count();
            let is_within_run = keys.get(count).copied() == echoed.keys().next();
            if shared >= TELLING_MATCH && count >= evidence.known_echoes && !is_within_run {
                // More events of the last key than the exporter had may include a client's.
                ends.push((shared, count, echoed.last_events() <= original.last_events()));
            }
            keys.get(count).inspect(|key| echoed.add(**key, now));
        }
        ends.sort_unstable();
        if let Some((shared, count, is_exact)) = ends.pop() {
            let may_be_in_snapshot = evidence.may_be_loading
                && shared < TRAIL_LENGTH
                && events.get(count).is_some_and(|it| is_of_loading(it));
            return (is_exact
                && !may_be_in_snapshot
                && ends.last().is_none_or(|next| next.0 < shared))
            .then_some(count);
        }
        let may_be_echo = |index: &usize| {
            evidence.may_be_loading && is_of_loading(events[*index])
                || original.keys().take(TELLING_MATCH).any(|key| key == keys[*index])
        };
        let unclear = (evidence.known_echoes..keys.len()).take_while(may_be_echo).count();
        let is_idle = !evidence.may_have_redirected
            && original.0.len() <= 1
            && original.last_events() <= Some(EVENTS_OF_A_COMMAND);
        (unclear == 0 || is_idle).then_some(evidence.known_echoes + unclear)
    }
}

fn is_of_loading(event: &Event) -> bool {
    event.action.starts_with(b"x") || LOADING.iter().any(|action| event.action == action)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unseen() -> Evidence {
        let since = Instant::now();
        Evidence {
            since,
            exporter: 0,
            known_echoes: 0,
            may_be_loading: true,
            may_have_redirected: true,
        }
    }

    fn loaded() -> Evidence {
        Evidence { may_be_loading: false, ..unseen() }
    }

    /// Each letter is an event of a key: `set`, or `del` if it is a capital.
    fn count(exported: &str, echoed: &str, doubtful: &str, evidence: Evidence) -> Option<usize> {
        let event = |key: char| Event {
            stored_key: key.to_lowercase().to_string().into(),
            action: if key.is_uppercase() { "del" } else { "set" }.into(),
            channel: Vec::new(),
            payload: "".into(),
        };
        let mut trails = Trails::default();
        exported.chars().for_each(|key| trails.note((0, 0, false), &event(key), Instant::now()));
        echoed.chars().for_each(|key| trails.note((0, 1, true), &event(key), Instant::now()));
        let events = Vec::from_iter(doubtful.chars().map(event));
        trails.count_echoes(0, 1, &Vec::from_iter(&events), &evidence)
    }

    #[test]
    fn echoes_end_where_the_exporters_events_did() {
        assert_eq!(count("abcde", "xab", "cdefg", loaded()), Some(3));
        assert_eq!(count("abcde", "cde", "fg", loaded()), Some(0));
        assert_eq!(count("aabbcc", "", "zaabbccDD", unseen()), Some(7));
        assert_eq!(count("abcdefghijklmnop", "", "zabcdefghijklmnopq", unseen()), Some(17));
    }

    #[test]
    fn a_few_keys_that_a_snapshot_has_in_order_do_not_end_it() {
        assert_eq!(count("abc", "", "abcxyz", unseen()), None);
        assert_eq!(count("abc", "", "xyzabc", unseen()), Some(6));
    }

    #[test]
    fn keys_that_are_written_again_leave_the_end_in_doubt() {
        assert_eq!(count("abcde", "xab", "cdee", loaded()), None);
        assert_eq!(count("abc", "x", "abcabc", loaded()), None);
        assert_eq!(count("aaaaa", "a", "aa", loaded()), None);
    }

    #[test]
    fn without_telling_keys_the_checkpoints_must_decide() {
        assert_eq!(count("abcde", "", "xcyz", unseen()), None);
        assert_eq!(count("abcde", "", "xy", loaded()), Some(0));
        assert_eq!(count("abcde", "", "xyZ", Evidence { known_echoes: 2, ..unseen() }), Some(2));
    }

    #[test]
    fn a_slot_that_shows_no_sign_of_a_writer_is_only_loaded() {
        let undisturbed = || Evidence { may_have_redirected: false, ..unseen() };
        assert_eq!(count("", "", "abcD", undisturbed()), Some(3));
        assert_eq!(count("", "", "abc", unseen()), None);
        assert_eq!(count("abcde", "", "xyz", undisturbed()), None);
    }
}
