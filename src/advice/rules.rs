//! The pins of one database while they are being worked out.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use super::words::{first_word, is_separator};
use super::{Anchor, Member, Tie};
use crate::keyspace::{GroupPattern, Pin, hash_tag};

const LONGEST_NAME: usize = 16;

/// By the start of the keys that each covers. No start begins with another.
#[derive(Clone, Default)]
pub struct Rules {
    by_start: BTreeMap<Vec<u8>, Rule>,
    next_pin: usize,
}

#[derive(Clone)]
pub struct Rule {
    /// Numbers below that of the given pins are theirs.
    pub pin: usize,
    /// `None` for a prefix.
    pub group: Option<GroupPattern>,
    /// Keys that were not seen may rely on it, so it can only become a wider prefix.
    is_given: bool,
}

/// Keys with equal homes share a slot, and not by chance.
#[derive(PartialEq)]
enum Home<'a> {
    Pin(usize),
    Hashed(&'a [u8]),
}

impl Rules {
    pub fn given(pins: &[&Pin]) -> Self {
        let mut rules = Self { next_pin: pins.len(), ..Self::default() };
        for (pin, given) in pins.iter().enumerate() {
            let prefixes = given.own_prefixes().map(|prefix| (prefix, None));
            let groups = given.groups.iter().map(|group| (&group.start[..], Some(group.clone())));
            for (start, group) in prefixes.chain(groups) {
                if rules.covering(start).is_none() {
                    rules.replace(start, Rule { pin, group, is_given: true });
                }
            }
        }
        rules
    }

    pub fn covering(&self, name: &[u8]) -> Option<(&[u8], &Rule)> {
        let (start, rule) =
            self.by_start.range::<[u8], _>((Unbounded, Included(name))).next_back()?;
        name.starts_with(start).then_some((start, rule))
    }

    /// The rules whose start begins with `prefix`.
    pub fn under<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = (&'a [u8], &'a Rule)> {
        let later = self.by_start.range::<[u8], _>((Included(prefix), Unbounded));
        later.map(|(start, rule)| (&start[..], rule)).take_while(|it| it.0.starts_with(prefix))
    }

    pub fn starts(&self) -> Vec<Vec<u8>> {
        self.by_start.keys().cloned().collect()
    }

    pub fn serve(&self, tie: &Tie) -> bool {
        let first = tie.members.first().and_then(|member| self.home(member, tie.anchor));
        tie.members.iter().all(|member| first.is_some() && self.home(member, tie.anchor) == first)
    }

    fn home<'a>(&self, member: &'a Member, anchor: Anchor) -> Option<Home<'a>> {
        let Member { name, is_whole } = member;
        let hashed = match self.covering(name).map(|(_, rule)| (rule.pin, &rule.group)) {
            Some((pin, None)) => return Some(Home::Pin(pin)),
            Some((_, Some(group))) if anchor != Anchor::Nothing => {
                (*is_whole || group.decides_slot(name)).then(|| group.name_in(name))?
            }
            None if anchor == Anchor::DeclaredKey => {
                (*is_whole || self.under(name).next().is_none()).then(|| member.hashed())??
            }
            _ => return None,
        };
        Some(Home::Hashed(hash_tag(hashed).unwrap_or(hashed)))
    }

    /// Adds to one pin the patterns that no wider rule covers. False if one would displace a given rule.
    pub fn add_groups(&mut self, patterns: &[GroupPattern]) -> bool {
        let mut pins = vec![self.new_pin()];
        for pattern in patterns {
            match self.covering(&pattern.start) {
                Some((start, Rule { group: Some(group), is_given: false, .. }))
                    if *start == pattern.start
                        && group.end.is_empty()
                        && !pattern.end.is_empty() => {}
                Some((_, rule)) => {
                    pins.extend(rule.group.as_ref().map(|_| rule.pin));
                    continue;
                }
                None if self.under(&pattern.start).any(|(_, rule)| rule.is_given) => return false,
                None => {}
            }
            pins.extend(
                self.under(&pattern.start).filter(|it| it.1.group.is_some()).map(|it| it.1.pin),
            );
            let rule = Rule { pin: pins[0], group: Some(pattern.clone()), is_given: false };
            self.replace(&pattern.start, rule);
        }
        self.join(&pins, false);
        true
    }

    /// Puts the keys with these prefixes in one slot, with all that shared a pin with any of them.
    pub fn add_prefixes<'a>(&mut self, prefixes: impl IntoIterator<Item = &'a [u8]>) {
        let mut pins = vec![self.new_pin()];
        for prefix in prefixes {
            if let Some((_, rule)) = self.covering(prefix) {
                pins.push(rule.pin);
            } else {
                pins.extend(self.under(prefix).map(|(_, rule)| rule.pin));
                let is_given = self.under(prefix).any(|(_, rule)| rule.is_given);
                self.replace(prefix, Rule { pin: pins[0], group: None, is_given });
            }
        }
        self.join(&pins, true);
    }

    fn new_pin(&mut self) -> usize {
        self.next_pin += 1;
        self.next_pin - 1
    }

    fn replace(&mut self, start: &[u8], rule: Rule) {
        self.by_start.retain(|other, _| !other.starts_with(start));
        self.by_start.insert(start.into(), rule);
    }

    fn join(&mut self, pins: &[usize], in_one_slot: bool) {
        let least = pins.iter().copied().min().unwrap_or_default();
        // Two pins with prefixes have two slots, and must keep them.
        let joins = |rule: &Rule| pins.contains(&rule.pin) && (in_one_slot || rule.group.is_some());
        for rule in self.by_start.values_mut().filter(|rule| joins(rule)) {
            rule.pin = least;
            rule.group.take_if(|_| in_one_slot);
        }
    }

    /// A pin that has taken in given ones keeps the name of the first.
    pub fn into_pins(self, database: u32, given: &[&Pin], taken: &mut Vec<String>) -> Vec<Pin> {
        let mut pins = BTreeMap::<usize, Pin>::new();
        for (start, rule) in self.by_start {
            let pin = pins.entry(rule.pin).or_insert_with(|| {
                let name = given.get(rule.pin).map(|pin| pin.name.clone());
                let name = name.unwrap_or_else(|| take_name(database, &start, taken));
                Pin { name, database, ..Pin::default() }
            });
            match rule.group {
                Some(group) => pin.groups.push(group),
                None => pin.prefixes.extend((!start.is_empty()).then_some(start)),
            }
        }
        pins.into_values().collect()
    }
}

fn take_name(database: u32, start: &[u8], taken: &mut Vec<String>) -> String {
    let word = first_word(&start[start.iter().take_while(|byte| is_separator(**byte)).count()..]);
    let letters = word.iter().filter(|byte| byte.is_ascii_alphabetic()).take(LONGEST_NAME);
    let mut stem = String::from_iter(letters.map(|byte| char::from(byte.to_ascii_lowercase())));
    // YAML reads these as no text.
    if stem.is_empty() || stem == "null" {
        stem = format!("db{database}");
    }
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    let name = std::iter::once(stem.clone()).chain(numbered).find(|name| !taken.contains(name));
    taken.extend(name.clone());
    name.unwrap_or(stem)
}
