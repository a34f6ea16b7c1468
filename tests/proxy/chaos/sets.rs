//! What must hold for SMOVE, RENAME and SUNIONSTORE across slots. One client uses each family, so
//! its operations are in the order in which they should take effect.

use std::collections::{BTreeMap, HashSet};

use super::checker::{Checker, Violation};
use super::history::{Action, Exposure, Id, Operation};
use super::invariants::may_straggle;
use crate::support::*;

impl<'a> Checker<'a> {
    /// Each token that was placed is in one place, whatever became of the moves that carried it.
    pub fn check_journeys(&mut self, family: &str, operations: &[&'a Operation]) {
        let (history, mut found) = (self.history, BTreeMap::<Id, Vec<_>>::new());
        for (place, tokens) in history.remains.iter().filter(|(key, _)| key.starts_with(family)) {
            for token in tokens {
                if let Some(placing) = self.writer_of(token, family) {
                    found.entry(placing.id).or_default().push(place);
                }
            }
        }
        for journey in operations.chunk_by(|_, next| next.action != Action::Place) {
            let places = found.remove(&journey[0].id).unwrap_or_default();
            let violation = match places.len() {
                0 if journey[0].answer().is_some() => Some(Violation::Lost),
                0 | 1 => None,
                _ => Some(Violation::Doubled),
            };
            if journey.iter().any(|operation| self.may_be_undone(operation)) {
                self.lost_in_replication += usize::from(violation.is_some());
            } else if let Some(violation) = violation {
                self.report(violation, (journey, "ended in", places));
            } else {
                self.check_route(journey, places.first().copied());
            }
        }
    }

    /// Up to the first operation in doubt, a move finds its token exactly if it should be there.
    fn check_route(&mut self, journey: &[&Operation], end: Option<&String>) {
        let mut place = None;
        for operation in journey.iter().filter(|it| !it.was_refused()) {
            let Some(reply) = operation.answer() else { return };
            let has_acted = *reply == 1 || *reply == "OK";
            if operation.action != Action::Place && has_acted != (place == operation.keys.first()) {
                return self.report(Violation::Stale, (operation, "with its token in", place));
            }
            if has_acted {
                place = operation.keys.last();
            }
        }
        if place != end {
            self.report(Violation::Lost, (journey, "ended in", end));
        }
    }

    /// A move in doubt may be finished at any later time, and only if its intent survived, which
    /// any master may hold.
    fn may_be_undone(&self, operation: &Operation) -> bool {
        let is_unfinished = operation.action != Action::Place && operation.is_in_doubt();
        let threatens = |it: &Exposure| {
            let holds_a_key = operation.keys.iter().any(|key| it.slots.contains(&slot_of(key)));
            if operation.overlaps(&it.time) {
                holds_a_key || is_unfinished
            } else {
                holds_a_key && is_unfinished && it.time.start() > operation.time.end()
            }
        };
        self.history.exposures.iter().any(threatens)
    }

    /// A stored union has every member that was safely added before it, and none from after it.
    pub fn check_unions(&mut self, family: &str, operations: &[&'a Operation]) {
        let history = self.history;
        let is_durable =
            |it: &Operation| it.answer().is_some() && !history.is_exposed(it, &it.keys[0]);
        let (mut durable, mut possible, mut stores) = (Vec::new(), 0, Vec::new());
        for &operation in operations {
            let key = &operation.keys[0];
            if operation.action == Action::Place {
                possible += usize::from(!operation.was_refused());
                durable.extend(is_durable(operation).then_some(operation));
                let is_kept = history.remains_of(key).contains(&operation.id.token(key));
                if operation.answer().is_some() && !is_kept {
                    self.note_missing(operation, key);
                }
                continue;
            }
            stores.push(operation);
            let Some(&Value::Integer(size)) = operation.answer() else { continue };
            if size < durable.len() as i64 {
                self.report(Violation::Stale, (operation, "is less than", durable.len()));
            } else if size > possible as i64 {
                self.report(Violation::Foreign, (operation, "is more than", possible));
            }
        }

        let members = history.remains_of(&stores[0].keys[0]).iter();
        let stored: HashSet<_> =
            members.filter_map(|token| Some(self.writer_of(token, family)?.id)).collect();
        let Some(&last) = stores.iter().rfind(|it| is_durable(it)) else { return };
        let straggler = stores.iter().find(|it| it.id < last.id && may_straggle(it, last));
        let oldest = straggler.copied().unwrap_or(last);
        durable.retain(|it| it.id < oldest.id && !stored.contains(&it.id));
        if !durable.is_empty() {
            self.report(Violation::Lost, (oldest, "left out", durable));
        }
    }
}
