//! Transactions on keys that `keyspace.atomic` covers, and whether their history is serializable.
//!
//! The keys come in *books* of five lists or five accounts. Each writer of a book has a *mark* of its
//! own. It appends the mark to lists, or moves 3 to the power of the mark between accounts. So every
//! value that is read tells exactly which writers it has seen.

mod checker;
mod clients;
mod planted;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Instant;

pub use self::clients::{CLIENTS, Library};
use super::history::{Fate, Id};
use crate::support::*;

pub const PREFIX: &str = "atomic:";
/// The writers of a book. Lua can still count to 3 to this power.
const MARKS: usize = 30;
const KEYS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Book {
    round: u64,
    has_accounts: bool,
    number: usize,
}

impl Book {
    /// All books of a round use the same slots, and the last two keys share one.
    fn name(self, key: usize) -> String {
        let kind = if self.has_accounts { "account" } else { "list" };
        format!("{PREFIX}{{place:{}:{}}}{kind}:{}:{key}", self.round, key.min(3), self.number)
    }

    fn slot(self, key: usize) -> u16 {
        slot_of(self.name(key))
    }

    fn read(self, key: usize) -> Vec<String> {
        match self.has_accounts {
            true => vec!["GET".into(), self.name(key)],
            false => vec!["LRANGE".into(), self.name(key), "0".into(), "-1".into()],
        }
    }

    /// The marks in a value, each with the sign of its amount. `None` if no writers can have made it.
    fn entries(self, value: &Value) -> Option<Entries> {
        let number = |value: &Value| match value {
            Value::Bulk(_) => value.text().parse::<i64>().ok(),
            _ => None,
        };
        if !self.has_accounts {
            let Value::Array(items) = value else { return None };
            return items.iter().map(|it| Some((number(it)?.try_into().ok()?, 1))).collect();
        }
        let (mut rest, mut entries) = (if value.is_nil() { 0 } else { number(value)? }, Vec::new());
        for mark in 0..MARKS {
            let sign = (rest + 1).rem_euclid(3) - 1;
            entries.extend((sign != 0).then_some((mark, sign)));
            rest = (rest - sign) / 3;
        }
        (rest == 0).then_some(entries)
    }
}

type Entries = Vec<(usize, i64)>;

fn amount((mark, sign): (usize, i64)) -> i64 {
    sign * 3_i64.pow(mark as u32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// One command on one key.
    Plain,
    Mget,
    Multi,
    Watch,
    Script,
    /// A script that does not declare its keys.
    Undeclared,
}

/// It reads some keys of one book, and then writes some.
#[derive(Clone, Debug)]
pub struct Transaction {
    id: Id,
    connection: usize,
    pub way: Way,
    book: Book,
    mark: usize,
    reads: Vec<usize>,
    /// Each key with the sign of its amount.
    writes: Vec<(usize, i64)>,
    time: RangeInclusive<Instant>,
    /// An answer has one value for each read, or is null if a WATCH has stopped the transaction.
    pub fate: Fate,
}

impl Transaction {
    fn keys(&self) -> impl Iterator<Item = usize> {
        self.reads.iter().copied().chain(self.writes.iter().map(|(key, _)| *key))
    }

    /// Whether it has taken effect, if its client was told.
    pub fn has_committed(&self) -> Option<bool> {
        let says = |words| matches!(&self.fate, Fate::Failed(text) if text.contains(words));
        match &self.fate {
            Fate::Answered(reply) => Some(!reply.is_nil()),
            _ if says("is committed") => Some(true),
            _ if says("did not run") || says("changed nothing") => Some(false),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Transactions {
    /// Each client's are in the order in which it sent them.
    pub all: Vec<Transaction>,
    /// The value of each key at the end.
    remains: BTreeMap<Book, Vec<Value>>,
}

impl Transactions {
    /// Reads through a proxy, which completes or stops what a dead one has left.
    pub fn read_back(all: Vec<Transaction>, proxy: &Proxy) -> Self {
        let (mut client, mut remains) = (proxy.client(), BTreeMap::new());
        for Transaction { book, .. } in &all {
            let read = |key| Command::from(book.read(key).join(" "));
            remains.entry(*book).or_insert_with(|| client.pipeline((0..KEYS).map(read)));
        }
        Self { all, remains }
    }
}
