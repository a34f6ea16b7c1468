//! Reads a history for broken promises.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Instant;

use super::history::{Action, Fate, History, Id, Operation, is_no_such_key};
use super::workloads::SHELF_PREFIX;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// A reply or a stored value that belongs to another request.
    Foreign,
    Reordered,
    Doubled,
    /// An error that only a cluster gives.
    Leaked,
    /// An acknowledged write is gone, and no crash of its master explains that.
    Lost,
    /// A move landed on top of a write that was acknowledged after its client had been answered.
    Overwritten,
    /// A subscriber missed a message, and was not disconnected.
    Missed,
    /// A subscriber got a message twice.
    Repeated,
    /// A read missed a write that had been acknowledged.
    Stale,
    /// A write ran although the client was told that it had not.
    RanThoughRefused,
    /// A transaction within one slot, or on atomic keys, ran in part.
    Torn,
    /// No order of the transactions on atomic keys explains what they read and left.
    Unserializable,
    /// Accounts that were read together do not add up.
    Unbalanced,
    /// What was read in an atomic key is gone, or in another order.
    Undone,
    /// An operation failed while nothing but planned changes went on, or was never answered.
    Unprovoked,
}

pub struct Checker<'a> {
    pub history: &'a History,
    by_id: HashMap<Id, &'a Operation>,
    pub findings: Vec<(Violation, String)>,
    /// Acknowledged writes that went down with a master before they had reached its replica.
    pub lost_in_replication: usize,
    /// Messages that a subscriber missed as a node went down.
    pub missed_in_crashes: usize,
    /// Transactions on atomic keys that lost some or all of their writes with a master.
    pub transactions_hurt_in_replication: usize,
}

impl<'a> Checker<'a> {
    pub fn check(history: &'a History) -> Self {
        let by_id = history.operations.iter().map(|operation| (operation.id, operation)).collect();
        let mut checker = Self {
            history,
            by_id,
            findings: Vec::new(),
            lost_in_replication: 0,
            missed_in_crashes: 0,
            transactions_hurt_in_replication: 0,
        };
        let mut by_key = BTreeMap::<&str, Vec<_>>::new();
        let mut by_family = BTreeMap::<&str, Vec<_>>::new();
        for operation in &history.operations {
            checker.check_fate(operation);
            if operation.action == Action::Overwrite {
                checker.check_overwrite(operation);
            } else if operation.action.is_on_a_family() {
                let family = operation.keys[0].rsplit_once(':').unwrap().0;
                by_family.entry(family).or_default().push(operation);
            } else if !matches!(operation.action, Action::Prepare | Action::Announce) {
                operation
                    .keys
                    .iter()
                    .for_each(|key| by_key.entry(key).or_default().push(operation));
            }
        }
        for (key, operations) in by_key {
            let has = |action| operations.iter().any(|operation| operation.action == action);
            if has(Action::Increment) {
                checker.check_counter(key, &operations);
                continue;
            }
            checker.check_reads(key, &operations);
            if has(Action::Append) {
                checker.check_log(key, &operations);
            } else {
                checker.check_last_value(key, &operations);
            }
        }
        for (family, operations) in by_family {
            let has = |action| operations.iter().any(|operation| operation.action == action);
            if has(Action::Store) {
                checker.check_unions(family, &operations);
            } else if has(Action::Place) {
                checker.check_journeys(family, &operations);
            } else {
                checker.check_queues(family, &operations);
            }
        }
        history.subscriptions.iter().for_each(|it| checker.check_subscription(it));
        checker.check_transactions();
        checker
    }

    pub fn report(&mut self, violation: Violation, evidence: impl Debug) {
        self.findings.push((violation, format!("{evidence:?}")));
    }

    /// The operation that wrote a token which was found in `key`, or in the family of that name.
    pub fn writer_of(&mut self, token: &str, key: &str) -> Option<&'a Operation> {
        use Action::*;
        let wrote_it = |writer: &&Operation| {
            let is_source = |own: &String| own.starts_with(key) && writer.id.token(own) == token;
            matches!(writer.action, Append | Set | Enqueue | Place | Announce)
                && writer.keys.iter().any(is_source)
        };
        let writer =
            Id::in_token(token).and_then(|id| self.by_id.get(&id).copied()).filter(wrote_it);
        match writer {
            None => self.report(Violation::Foreign, (token, "found in", key)),
            Some(writer) if writer.was_refused() => {
                self.report(Violation::RanThoughRefused, writer)
            }
            Some(_) => {}
        }
        writer
    }

    pub fn note_missing(&mut self, write: &Operation, key: &str) {
        if self.history.is_exposed(write, key) {
            self.lost_in_replication += 1;
        } else {
            self.report(Violation::Lost, (key, write));
        }
    }

    fn check_fate(&mut self, operation: &Operation) {
        if operation.answer().is_some_and(|reply| !fits(reply, operation)) {
            self.report(Violation::Foreign, operation);
        } else if let Some(violation) = self.judge_failure(&operation.fate, &operation.time) {
            self.report(violation, operation);
        }
    }

    /// `None` for an answer, and for a failure that a disruption explains.
    pub fn judge_failure(&self, fate: &Fate, time: &RangeInclusive<Instant>) -> Option<Violation> {
        let overlaps =
            |it: &RangeInclusive<Instant>| time.start() <= it.end() && it.start() <= time.end();
        let mut disruptions = self.history.disruptions.iter().filter(|it| overlaps(&it.time));
        match fate {
            Fate::Answered(_) => None,
            Fate::Failed(text) if !text.starts_with("ERR slotmux: ") => Some(Violation::Leaked),
            Fate::Failed(_) if disruptions.any(|it| !it.kills_a_proxy) => None,
            // A waiter's timeout is shorter than a planned change can hold it.
            Fate::Failed(text)
                if text.ends_with("its own timeout ran out first")
                    && self.history.handovers.iter().any(overlaps) =>
            {
                None
            }
            Fate::Disconnected if disruptions.any(|it| it.kills_a_proxy) => None,
            _ => Some(Violation::Unprovoked),
        }
    }
}

/// Whether a reply has the shape that the operation calls for.
fn fits(reply: &Value, operation: &Operation) -> bool {
    let is_token = |value: &Value| value.is_nil() || matches!(value, Value::Bulk(_));
    let is_number = |value: &Value| matches!(value, Value::Integer(_));
    let each = |fits: &dyn Fn(&Value) -> bool| match (reply, operation.keys.len()) {
        (single, 1) => fits(single),
        (Value::Array(parts), keys) => parts.len() == keys && parts.iter().all(fits),
        _ => false,
    };
    match operation.action {
        Action::Set | Action::Overwrite => *reply == "OK",
        Action::Prepare => *reply == "OK" || is_no_such_key(reply),
        Action::Announce => *reply == "OK" || is_number(reply),
        Action::Read => each(&is_token),
        Action::Append | Action::Increment | Action::Enqueue => each(&is_number),
        Action::Move => is_token(reply),
        Action::Place => *reply == 1,
        Action::Carry(_) if operation.keys[0].starts_with(SHELF_PREFIX) => {
            *reply == "OK" || is_no_such_key(reply)
        }
        Action::Carry(_) => *reply == 0 || *reply == 1,
        Action::Store => is_number(reply),
        Action::Dequeue => match reply {
            Value::Array(parts) => {
                parts.len() == 2 && operation.keys.iter().any(|key| parts[0] == *key)
            }
            single => is_token(single),
        },
    }
}

/// The part of a fitting reply that is about `key`.
pub fn answer_for<'a>(operation: &'a Operation, key: &str) -> Option<&'a Value> {
    match operation.answer().filter(|reply| fits(reply, operation))? {
        Value::Array(parts) => parts.get(operation.keys.iter().position(|own| own == key)?),
        single => Some(single),
    }
}
