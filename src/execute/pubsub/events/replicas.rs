//! Drops the events that replicas repeat, and passes each on once when a shard's roles change.
//!
//! A report lies between two checkpoints. If their roles differ, it may be an original or an echo.
//! Each node of a shard reports each write once, so counting a key's events tells which. The counts
//! are forgotten sooner than a crash leads to a failover, so lost writes hide no later ones.

const NODES_FOR_A_KEY: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Master,
    Replica,
    /// The node was promoted or demoted at about that time.
    Changing,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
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

    /// Whether to pass a report on. In a batch, those of changing nodes must be given last.
    pub fn admits(&mut self, node: usize, role: Role) -> bool {
        let node = node as u32;
        let is_known = self.reported.iter().any(|(it, count)| *it == node && *count > 0);
        if role == Role::Master && !is_known && self.passed > 0 {
            // The key has come from another shard.
            *self = Self::default();
        }
        self.note(node);
        let is_new = role == Role::Master || role == Role::Changing && self.highest() > self.passed;
        self.passed += u32::from(is_new);
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;

    /// The reports are all of one key. Returns those that pass, by their place.
    fn passed(reports: &[(usize, Role)]) -> Vec<usize> {
        let mut counts = Counts::default();
        let admits = |place: &usize| counts.admits(reports[*place].0, reports[*place].1);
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
