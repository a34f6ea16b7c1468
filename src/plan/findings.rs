//! Commands that would not run as they do on one server, and who sent them.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::advice::{Member, Tie};
use crate::keyspace::{readable, slot_of};

const MOST_CLIENTS: usize = 12;
const MOST_OF_ONE_HOST: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Refused,
    RefusedWithoutPins,
    Emulated,
    NotAtomic,
}

/// A command's name, what becomes of it and why.
pub type Kind = (Verdict, &'static str, &'static str);

#[derive(Clone, Default, Serialize)]
pub struct Tally {
    pub count: u64,
    /// Addresses, each followed by its connection's name if that is known.
    pub clients: Vec<String>,
    pub has_more_clients: bool,
}

impl Tally {
    pub fn note(&mut self, client: &str) {
        self.count += 1;
        self.add_client(client);
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.has_more_clients |= other.has_more_clients;
        other.clients.iter().for_each(|client| self.add_client(client));
    }

    fn add_client(&mut self, client: &str) {
        fn host(client: &str) -> Option<&str> {
            Some(client.split(' ').next()?.rsplit_once(':')?.0)
        }
        if self.clients.iter().any(|known| known == client) {
            return;
        }
        let neighbours = self.clients.iter().filter(|known| host(known) == host(client));
        if self.clients.len() < MOST_CLIENTS && neighbours.count() < MOST_OF_ONE_HOST {
            self.clients.push(client.into());
        } else {
            self.has_more_clients = true;
        }
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub command: &'static str,
    pub reason: &'static str,
    /// An example.
    pub keys: Vec<String>,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Default)]
pub struct Findings(BTreeMap<Kind, Finding>);

impl Findings {
    pub fn of(&mut self, kind @ (verdict, command, reason): Kind) -> &mut Finding {
        let (keys, tally) = Default::default();
        self.0.entry(kind).or_insert(Finding { verdict, command, reason, keys, tally })
    }

    pub fn add(&mut self, kind: Kind, example: &Tie, tally: &Tally) {
        let finding = self.of(kind);
        finding.tally.merge(tally.clone());
        if finding.keys.is_empty() {
            finding.keys = two_keys(example);
        }
    }

    pub fn into_list(self) -> Vec<Finding> {
        self.0.into_values().collect()
    }
}

/// The first and, if there is one, the last of another slot.
pub fn two_keys(tie: &Tie) -> Vec<String> {
    let first = tie.members.first();
    let slot = first.map(|first| slot_of(&first.name));
    let other = tie.members.iter().rfind(|member| Some(slot_of(&member.name)) != slot);
    let shown = first.into_iter().chain(other);
    let show = |member: &Member| match member {
        Member { name, is_whole: false } => readable(name) + "*",
        Member { name, .. } if name.is_empty() => "the empty key".into(),
        Member { name, .. } => readable(name),
    };
    shown.map(show).collect()
}
