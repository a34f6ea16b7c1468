//! Drops the events that replicas repeat, and passes each on once when a shard's roles change.
//!
//! A report lies between two answers to HELLO on its feed. If they differ, it may be an original or
//! an echo. Each node of a shard reports each write once, so counting tells which.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use tokio::time::Instant;

/// A key's counts last for one or two generations after its last event. A failover after a crash
/// takes longer, so writes that were never replicated hide no later ones.
const GENERATION: Duration = Duration::from_secs(1);
const KEYS_IN_A_GENERATION: usize = 28_000;
const NODES_FOR_A_KEY: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Master,
    Replica,
    /// The node was promoted or demoted at about that time.
    Changing,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    passed: u32,
    /// Each node's index, and how often it has reported the key.
    reported: [(u32, u32); NODES_FOR_A_KEY],
}

impl Counts {
    fn note(&mut self, node: u32) {
        let place =
            self.reported.iter_mut().min_by_key(|(it, count)| (*it != node || *count == 0, *count));
        if let Some((index, count)) = place {
            *count = if std::mem::replace(index, node) == node { *count + 1 } else { 1 };
        }
    }

    fn highest(&self) -> u32 {
        self.reported.iter().map(|(_, count)| *count).max().unwrap_or(0)
    }
}

pub struct Repeats {
    hasher: RandomState,
    young: HashMap<u64, Counts>,
    old: HashMap<u64, Counts>,
    began: Instant,
}

impl Repeats {
    pub fn new() -> Self {
        let (hasher, young, old) = Default::default();
        Self { hasher, young, old, began: Instant::now() }
    }

    /// Call it before each batch, with the time at which that began to arrive.
    pub fn age(&mut self, now: Instant) {
        let age = now.saturating_duration_since(self.began);
        if age >= GENERATION || self.young.len() > KEYS_IN_A_GENERATION {
            let young = std::mem::take(&mut self.young);
            self.old = if age < GENERATION * 2 { young } else { HashMap::new() };
            self.began = now;
        }
    }

    /// Whether to pass a report on. In a batch, those of changing nodes must be given last.
    pub fn admits(&mut self, key: impl Hash, node: usize, role: Role) -> bool {
        let (key, node) = (self.hasher.hash_one(key), node as u32);
        let counts = self.young.entry(key);
        let counts = counts.or_insert_with(|| self.old.remove(&key).unwrap_or_default());
        let is_known = counts.reported.iter().any(|(it, count)| *it == node && *count > 0);
        if role == Role::Master && !is_known && counts.passed > 0 {
            // The key has come from another shard.
            *counts = Counts::default();
        }
        counts.note(node);
        let is_new =
            role == Role::Master || role == Role::Changing && counts.highest() > counts.passed;
        counts.passed += u32::from(is_new);
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;

    /// The reports are all of one key. Returns those that pass, by their place.
    fn passed(reports: &[(usize, Role)]) -> Vec<usize> {
        let mut repeats = Repeats::new();
        let admits = |place: &usize| repeats.admits("key", reports[*place].0, reports[*place].1);
        (0..reports.len()).filter(admits).collect()
    }

    #[test]
    fn a_promoted_replica_repeats_what_it_owes_and_then_has_events_of_its_own() {
        let (original, doubtful) = ((0, Master), (1, Changing));
        let reports = [original, original, original, (1, Replica), doubtful, doubtful, doubtful];
        assert_eq!(passed(&reports), [0, 1, 2, 6]);
    }

    #[test]
    fn a_demoted_master_has_events_of_its_own_and_then_repeats() {
        assert_eq!(passed(&[(1, Replica), (1, Master), (0, Changing), (0, Changing)]), [1, 2]);
        assert_eq!(passed(&[(1, Master), (0, Changing)]), [0]);
    }

    #[test]
    fn every_node_is_counted_in_full() {
        let reports = [(1, Master), (0, Replica), (0, Changing), (0, Changing)];
        assert_eq!(passed(&reports), [0, 2, 3]);
    }

    #[test]
    fn what_both_report_amid_the_change_passes_once() {
        assert_eq!(passed(&[(0, Changing), (1, Changing), (1, Changing), (0, Changing)]), [0, 2]);
    }
}
