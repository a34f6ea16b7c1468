//! The keys that `keyspace.atomic` names.

use std::collections::BTreeSet;
use std::fmt;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

/// A set of keys, by their databases and the beginnings of their names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    is_all: bool,
    /// Sorted, and none begins with another of its database. That of a whole database is empty.
    prefixes: Vec<(u32, Vec<u8>)>,
    /// Those of the keys in any database.
    pub initials: Initials,
}

/// A set of keys by their first byte, which takes one lookup to ask.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Initials([bool; 256]);

impl Initials {
    pub const NONE: Self = Self([false; 256]);
    pub const ALL: Self = Self([true; 256]);

    #[inline(always)]
    pub fn include(&self, key: &[u8]) -> bool {
        self.0[usize::from(*key.first().unwrap_or(&0))]
    }
}

impl Default for Initials {
    fn default() -> Self {
        Self::NONE
    }
}

impl Coverage {
    pub const ALL: Self = Self { is_all: true, prefixes: Vec::new(), initials: Initials::ALL };

    pub fn of(prefixes: impl IntoIterator<Item = (u32, Vec<u8>)>) -> Self {
        let mut prefixes = Vec::from_iter(BTreeSet::from_iter(prefixes));
        prefixes.dedup_by(|later, kept| later.0 == kept.0 && later.1.starts_with(&kept.1));
        let mut initials = Initials::NONE;
        for (_, prefix) in &prefixes {
            match prefix.first() {
                Some(&byte) => initials.0[usize::from(byte)] = true,
                None => initials = Initials::ALL,
            }
        }
        Self { is_all: false, prefixes, initials }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.is_all && self.prefixes.is_empty()
    }

    #[inline]
    pub fn covers(&self, db: u32, key: &[u8]) -> bool {
        let has_prefix = || self.prefixes.iter().any(|it| it.0 == db && key.starts_with(&it.1));
        self.is_all || self.initials.include(key) && has_prefix()
    }

    /// What the covered keys of a database begin with.
    #[inline]
    pub fn prefixes_in(&self, db: u32) -> impl Iterator<Item = &[u8]> {
        let own = self.prefixes.iter().filter(move |it| it.0 == db).map(|it| &it.1[..]);
        own.chain(self.is_all.then_some(&b""[..]))
    }

    pub fn highest_database(&self) -> Option<u32> {
        self.prefixes.last().map(|(db, _)| *db)
    }

    pub fn union(&self, other: &Self) -> Self {
        match self.is_all || other.is_all {
            true => Self::ALL,
            false => Self::of(self.prefixes.iter().chain(&other.prefixes).cloned()),
        }
    }

    /// The keys that are in both.
    pub fn intersection(&self, other: &Self) -> Self {
        if self.is_all && other.is_all {
            return Self::ALL;
        }
        let within = |narrow: &Self, wide: &Self| {
            Vec::from_iter(narrow.prefixes.iter().filter(|it| wide.covers(it.0, &it.1)).cloned())
        };
        Self::of([within(self, other), within(other, self)].concat())
    }

    /// Reads the form in which it is displayed. What it cannot read is left out.
    pub fn parse(text: &str) -> Self {
        let prefix = |word: &str| {
            let (db, prefix) = word.split_once(':')?;
            Some((db.parse().ok()?, percent_decode_str(prefix).collect()))
        };
        if text == "all" { Self::ALL } else { Self::of(text.split(' ').filter_map(prefix)) }
    }
}

/// As a proxy announces it: `all`, or such as `0:account%3A 2:`.
impl fmt::Display for Coverage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word =
            |(db, it): &(u32, Vec<u8>)| format!("{db}:{}", percent_encode(it, NON_ALPHANUMERIC));
        let words = Vec::from_iter(self.prefixes.iter().map(word)).join(" ");
        formatter.write_str(if self.is_all { "all" } else { &words })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_combine_and_survive_being_announced() {
        let (left, right) = (Coverage::parse("0:a 0:ab 2:"), Coverage::parse("0:ac 1:x 2:%0A%20"));
        assert_eq!(left.to_string(), "0:a 2:");
        assert!(right.covers(2, b"\n x") && !right.covers(0, b"\n x") && !right.covers(0, b"a"));
        assert_eq!(left.union(&right).to_string(), "0:a 1:x 2:");
        assert_eq!(left.intersection(&right).to_string(), "0:ac 2:%0A%20");
        assert_eq!(Coverage::parse("all").intersection(&left), left);
        assert!(Coverage::parse("").is_empty() && left.union(&Coverage::ALL).covers(9, b""));
    }
}
