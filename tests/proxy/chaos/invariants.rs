//! What must hold for each kind of key.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::checker::{Checker, Violation, answer_for};
use super::clients::MAX_STALENESS;
use super::history::{Action, Id, Operation};
use super::workloads::HOT_PREFIX;
use crate::support::*;

impl<'a> Checker<'a> {
    /// A list holds each acknowledged token once, in the order sent, where its reply said.
    pub fn check_log(&mut self, key: &str, operations: &[&'a Operation]) {
        let (mut places, mut latest) = (HashMap::new(), None::<&Operation>);
        for (token, place) in self.history.remains_of(key).iter().zip(1..) {
            let Some(write) = self.writer_of(token, key) else { continue };
            if places.insert(write.id, place).is_some() {
                self.report(Violation::Doubled, (key, write));
            } else if let Some(later) = latest.filter(|latest| latest.id > write.id) {
                if !may_straggle(write, later) {
                    self.report(Violation::Reordered, (key, write, "ran after", later));
                }
            } else {
                latest = Some(write);
            }
        }
        for write in operations.iter().filter(|it| it.action == Action::Append) {
            match (answer_for(write, key), places.get(&write.id)) {
                (Some(_), None) => self.note_missing(write, key),
                (Some(length), Some(place)) if length != place => {
                    self.report(Violation::Foreign, (key, write, "is at", place));
                }
                _ => {}
            }
            let has_it = |key: &String| self.history.remains_of(key).contains(&write.id.token(key));
            let is_atomic = write.keys.len() > 1 && write.is_in_one_slot();
            if is_atomic && places.contains_key(&write.id) && !write.keys.iter().all(has_it) {
                self.report(Violation::Torn, write);
            }
        }
    }

    /// A read sees the last write that was acknowledged before it, or one that was under way.
    pub fn check_reads(&mut self, key: &str, operations: &[&'a Operation]) {
        let durable = self.durable_writes(key, operations);
        let lag = if key.starts_with(HOT_PREFIX) { MAX_STALENESS } else { Default::default() };
        for read in operations.iter().filter(|it| it.action == Action::Read) {
            let seen = match answer_for(read, key) {
                None => continue,
                Some(nothing) if nothing.is_nil() => None,
                Some(token) => match self.writer_of(&token.text(), key) {
                    None => continue,
                    write => write,
                },
            };
            let precedes = |write: &&Operation| {
                write.shares_connection_with(read) && write.id < read.id
                    || *write.time.end() + lag < *read.time.start()
            };
            let follows = |write: &Operation| {
                write.id.0 == read.id.0 && write.id > read.id && !may_straggle(read, write)
                    || write.time.start() > read.time.end()
            };
            if seen.is_some_and(follows) {
                self.report(Violation::Reordered, (key, read, "saw the later", seen));
            } else if let Some(due) = durable.iter().copied().rfind(precedes)
                && !is_as_new_as(seen, due)
            {
                self.report(Violation::Stale, (key, read, "missed", due));
            }
        }
    }

    pub fn check_last_value(&mut self, key: &str, operations: &[&'a Operation]) {
        let last = self.history.remains_of(key).first().and_then(|it| self.writer_of(it, key));
        if let Some(due) = self.durable_writes(key, operations).pop()
            && !is_as_new_as(last, due)
        {
            self.report(Violation::Lost, (key, due));
        }
    }

    /// The write stays, whatever became of the move before it.
    pub fn check_overwrite(&mut self, write: &Operation) {
        let key = &write.keys[0];
        match self.history.remains_of(key) {
            [token] if *token == write.id.token(key) => {}
            _ if write.answer().is_none() => {}
            [other] if !self.history.is_exposed(write, key) => {
                self.report(Violation::Overwritten, (write, "gave way to", other));
            }
            _ => self.note_missing(write, key),
        }
    }

    /// Each increment counts once, so no two get the same number.
    pub fn check_counter(&mut self, key: &str, operations: &[&'a Operation]) {
        let (mut taken, mut latest) = (HashMap::new(), HashMap::new());
        let (mut acknowledged, mut durable, mut in_doubt) = (0, 0, 0);
        for &operation in operations {
            in_doubt += usize::from(operation.is_in_doubt());
            let Some(number) = answer_for(operation, key).map(Value::integer) else { continue };
            acknowledged += 1;
            if self.history.is_exposed(operation, key) {
                continue;
            }
            durable += 1;
            if let Some(rival) = taken.insert(number, operation) {
                self.report(Violation::Lost, (operation, "got the number of", rival));
            }
            if latest.insert(operation.id.0, number).is_some_and(|before| before > number) {
                self.report(Violation::Reordered, (operation, "got a lower number than before"));
            }
        }
        let total = self.history.remains_of(key).first().map_or(0, |it| it.parse().unwrap());
        if total < durable {
            self.report(Violation::Lost, (key, total, "is less than", durable));
        } else if total > acknowledged + in_doubt {
            self.report(Violation::Doubled, (key, total, "is more than", acknowledged + in_doubt));
        }
        self.lost_in_replication += acknowledged.saturating_sub(total.max(durable));
    }

    /// Each token that entered a family of queues left it once, or is still in it once.
    pub fn check_queues(&mut self, family: &str, operations: &[&'a Operation]) {
        let history = self.history;
        let (mut found, mut exposed) = (BTreeMap::<Id, Vec<_>>::new(), HashSet::new());
        // Each of these may have taken a token that nobody can name.
        let (mut blind_takers, mut blind_movers) = (0, 0);
        for &operation in operations {
            let is_exposed = operation.keys.iter().any(|key| history.is_exposed(operation, key));
            let write = match operation.action {
                Action::Enqueue => Some(operation),
                _ => taken_by(operation).and_then(|token| self.writer_of(&token, family)),
            };
            match (operation.action, write) {
                (Action::Dequeue, Some(write)) => {
                    found.entry(write.id).or_default().push(Some(operation))
                }
                (Action::Dequeue, None) if operation.is_in_doubt() => blind_takers += 1,
                (Action::Move, None) if operation.is_in_doubt() && is_exposed => blind_movers += 1,
                _ => {}
            }
            exposed.extend(write.filter(|_| is_exposed).map(|write| write.id));
        }
        let queues = history.remains.iter().filter(|(key, _)| key.starts_with(family));
        for token in queues.flat_map(|(_, tokens)| tokens) {
            if let Some(write) = self.writer_of(token, family) {
                found.entry(write.id).or_default().push(None);
            }
        }

        let (excused, doubled): (Vec<_>, Vec<_>) =
            found.iter().filter(|(_, it)| it.len() > 1).partition(|(id, _)| exposed.contains(id));
        self.lost_in_replication += excused.len();
        if doubled.len() > blind_movers {
            self.report(Violation::Doubled, (family, doubled));
        }
        let accepted =
            operations.iter().filter(|it| it.action == Action::Enqueue && it.answer().is_some());
        let (excused, missing): (Vec<&&Operation>, Vec<_>) = accepted
            .filter(|it| !found.contains_key(&it.id))
            .partition(|it| exposed.contains(&it.id));
        self.lost_in_replication += excused.len();
        if missing.len() > blind_takers + blind_movers {
            self.report(Violation::Lost, (family, blind_takers, "pops are in doubt", missing));
        }
    }

    /// The acknowledged writes that no crash can have undone, oldest first.
    fn durable_writes(&self, key: &str, operations: &[&'a Operation]) -> Vec<&'a Operation> {
        let is_durable = |it: &&Operation| {
            it.action != Action::Read && it.answer().is_some() && !self.history.is_exposed(it, key)
        };
        operations.iter().copied().filter(is_durable).collect()
    }
}

/// Order is promised within a connection: what a killed proxy had sent may still arrive later.
pub fn may_straggle(earlier: &Operation, later: &Operation) -> bool {
    earlier.is_in_doubt() && !earlier.shares_connection_with(later)
}

fn is_as_new_as(seen: Option<&Operation>, due: &Operation) -> bool {
    seen.is_some_and(|seen| seen.id >= due.id || may_straggle(seen, due))
}

/// The token in the reply to any kind of pop or move.
fn taken_by(operation: &Operation) -> Option<String> {
    let mut reply = operation.answer()?;
    while let Value::Array(parts) = reply {
        reply = parts.last()?;
    }
    matches!(reply, Value::Bulk(_)).then(|| reply.text())
}
