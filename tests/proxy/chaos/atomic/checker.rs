//! Looks for an order of each book's transactions that explains all that they read, and that agrees
//! with the clock and with each connection's order on a key.
//!
//! A master that goes down with writes has two effects, and only these are excused. A transaction
//! that was using one of its slots may lack writes in the end, and what was read there meanwhile
//! may have been undone.

use std::collections::{BTreeMap, BTreeSet};

use super::{Book, Entries, KEYS, Transaction, amount};
use crate::chaos::checker::{Checker, Violation};
use crate::chaos::history::Fate;
use crate::support::*;

/// For each transaction, those that must come after it, with the reason.
type Graph = Vec<BTreeMap<usize, &'static str>>;

impl Checker<'_> {
    pub fn check_transactions(&mut self) {
        let (history, mut by_book) = (self.history, BTreeMap::<Book, Vec<_>>::new());
        for transaction in &history.transactions.all {
            if let Some(violation) = self.judge_failure(&transaction.fate, &transaction.time) {
                self.report(violation, transaction);
            }
            by_book.entry(transaction.book).or_default().push(transaction);
        }
        for (book, all) in by_book {
            let values = history.transactions.remains[&book].iter().zip(0..);
            let remains = values.map(|(value, key)| self.decode(value, key, &all));
            if let Some(remains) = remains.collect::<Option<Vec<_>>>() {
                self.check_book(&all, &remains);
            }
        }
    }

    /// `None`, and a finding, unless each entry is one that a transaction writes to this key.
    fn decode(&mut self, value: &Value, key: usize, all: &[&Transaction]) -> Option<Entries> {
        let is_written = |&(mark, sign): &(usize, i64)| {
            all.iter().any(|it| it.mark == mark && it.writes.contains(&(key, sign)))
        };
        let book = all[0].book;
        let violation = match book.entries(value).filter(|it| it.iter().all(is_written)) {
            Some(entries) if BTreeSet::from_iter(&entries).len() == entries.len() => {
                return Some(entries);
            }
            Some(_) => Violation::Doubled,
            None => Violation::Foreign,
        };
        self.report(violation, (book.name(key), value));
        None
    }

    fn check_book(&mut self, all: &[&Transaction], remains: &[Entries]) {
        let mut graph: Graph = vec![BTreeMap::new(); all.len()];
        let writers = all.iter().enumerate().filter(|(_, it)| !it.writes.is_empty());
        let writers = BTreeMap::from_iter(writers.map(|(place, it)| (it.mark, place)));
        let landed = |it: &Transaction| {
            it.writes.iter().filter(|(key, sign)| remains[*key].contains(&(it.mark, *sign))).count()
        };
        all.iter().for_each(|it| self.check_effect(it, landed(it)));
        let is_whole = |mark| landed(all[writers[&mark]]) == 2;

        for pair in
            remains.iter().filter(|_| !all[0].book.has_accounts).flat_map(|it| it.windows(2))
        {
            graph[writers[&pair[0].0]].insert(writers[&pair[1].0], "appended before");
        }
        for (reader, transaction) in all.iter().enumerate() {
            let reads = self.reliable_reads(transaction, all, remains);
            for (key, seen) in &reads {
                for entry in &remains[*key] {
                    let writer = writers[&entry.0];
                    if seen.contains(entry) {
                        graph[writer].insert(reader, "was seen by");
                    } else if writer != reader {
                        graph[reader].insert(writer, "did not see");
                    }
                }
            }
            let entries = reads.iter().flat_map(|(_, seen)| seen).copied();
            let sum: i64 = entries.filter(|(mark, _)| is_whole(*mark)).map(amount).sum();
            if transaction.book.has_accounts && reads.len() == KEYS && sum != 0 {
                self.report(Violation::Unbalanced, (sum, transaction));
            }
        }
        let ran = |it: &Transaction| landed(it) > 0 || it.writes.is_empty() && is_answered(it);
        for (first, earlier) in all.iter().enumerate().filter(|(_, it)| ran(it)) {
            for (second, later) in all.iter().enumerate().filter(|(_, it)| ran(it)) {
                let is_next = (earlier.id.0, earlier.connection) == (later.id.0, later.connection)
                    && earlier.id < later.id;
                if is_answered(earlier) && earlier.time.end() < later.time.start() {
                    graph[first].entry(second).or_insert("ended before");
                } else if is_next && earlier.keys().any(|key| later.keys().any(|it| it == key)) {
                    graph[first].entry(second).or_insert("was sent before");
                }
            }
        }
        if let Some(cycle) = find_cycle(&graph) {
            let steps = cycle.into_iter().map(|(place, reason)| (all[place], reason));
            self.report(Violation::Unserializable, Vec::from_iter(steps));
        }
    }

    /// All of its writes are there in the end or none is, as its client was told.
    fn check_effect(&mut self, transaction: &Transaction, landed: usize) {
        let violation = match transaction.has_committed() {
            Some(false) if landed > 0 => Violation::RanThoughRefused,
            Some(false) | None if landed == 0 => return,
            _ if landed == transaction.writes.len() => return,
            _ if transaction.keys().any(|key| self.is_endangered(transaction, key)) => {
                return self.transactions_hurt_in_replication += 1;
            }
            _ if landed > 0 => Violation::Torn,
            _ => Violation::Lost,
        };
        self.report(violation, transaction);
    }

    /// What it saw in the keys whose masters kept their writes. All of that is there in the end.
    fn reliable_reads(
        &mut self,
        transaction: &Transaction,
        all: &[&Transaction],
        remains: &[Entries],
    ) -> Vec<(usize, Entries)> {
        let Fate::Answered(Value::Array(values)) = &transaction.fate else { return Vec::new() };
        if values.len() != transaction.reads.len() {
            self.report(Violation::Foreign, transaction);
        }
        let mut reads = Vec::new();
        for (&key, value) in transaction.reads.iter().zip(values) {
            if self.is_endangered(transaction, key) {
                continue;
            }
            let Some(seen) = self.decode(value, key, all) else { continue };
            let has_lasted = match transaction.book.has_accounts {
                true => seen.iter().all(|entry| remains[key].contains(entry)),
                false => remains[key].starts_with(&seen),
            };
            match has_lasted {
                true => reads.push((key, seen)),
                false => self.report(Violation::Undone, (transaction, key, &remains[key])),
            }
        }
        reads
    }

    /// Whether the key's master was doomed while the transaction was at work. One that was cut
    /// short stays at work until a later one has got through that slot.
    fn is_endangered(&self, transaction: &Transaction, key: usize) -> bool {
        let (slot, time) = (transaction.book.slot(key), &transaction.time);
        let is_successor = |it: &&Transaction| {
            it.time.start() > time.end()
                && is_answered(it)
                && it.keys().any(|key| it.book.slot(key) == slot)
        };
        let end = || match is_answered(transaction) {
            true => Some(time.end()),
            false => {
                let successors = self.history.transactions.all.iter().filter(is_successor);
                successors.map(|it| it.time.end()).min()
            }
        };
        self.history.exposures.iter().any(|it| {
            it.slots.contains(&slot)
                && time.start() <= it.time.end()
                && end().is_none_or(|end| it.time.start() <= end)
        })
    }
}

fn is_answered(transaction: &Transaction) -> bool {
    matches!(transaction.fate, Fate::Answered(Value::Array(_)))
}

fn find_cycle(graph: &Graph) -> Option<Vec<(usize, &'static str)>> {
    // What is left after this has a successor that is left too.
    let mut left = BTreeSet::from_iter(0..graph.len());
    let next = |left: &BTreeSet<usize>, from: usize| {
        graph[from].iter().find(|(to, _)| left.contains(to)).map(|(to, reason)| (*to, *reason))
    };
    while let Some(last) = left.iter().copied().rfind(|it| next(&left, *it).is_none()) {
        left.remove(&last);
    }
    let (mut path, mut place) = (Vec::new(), *left.first()?);
    loop {
        if let Some(start) = path.iter().position(|(it, _)| *it == place) {
            return Some(path.split_off(start));
        }
        let (to, reason) = next(&left, place)?;
        path.push((place, reason));
        place = to;
    }
}
