//! Finds the words that stand for names, such as users or tenants, though only a few were seen.
//!
//! Ties that are alike show them before any rule is made, and pins that are alike show the rest.

use std::collections::{BTreeSet, HashMap};

use super::rules::Rules;
use super::words::{
    boundaries, first_word, is_major, is_separator, is_writable, last_segment_start,
};
use super::{Bystanders, Tie};
use crate::keyspace::GroupPattern;

/// This many ties or pins that are alike but for one segment show that it varies.
const ALIKE: usize = 3;
/// A first segment takes more, and pins the most, as each library has a first segment of its own.
const TIES_AT_THE_TOP: usize = 5;
const PINS_AT_THE_TOP: usize = 8;

/// Whether the pattern's star stands for a name. Each sibling comes with the words it has there.
fn is_name(
    pattern: &GroupPattern,
    siblings: &BTreeSet<BTreeSet<&[u8]>>,
    least_at_the_top: usize,
    bystanders: &Bystanders,
) -> bool {
    let words = BTreeSet::from_iter(siblings.iter().flatten().copied());
    siblings.len() >= if pattern.start.is_empty() { least_at_the_top } else { ALIKE }
        && bystanders.allow_group(pattern, |word, _| words.contains(word))
}

/// The prefixes that such a name follows: `acct:` for `acct:ann:balance` and `acct:bob:balance`.
pub fn prefixes_of_names(
    ties: &[&Tie],
    fixed_length: impl Fn(&[u8]) -> usize,
    bystanders: &Bystanders,
) -> BTreeSet<Vec<u8>> {
    let mut variants = HashMap::<_, BTreeSet<_>>::new();
    for tie in ties.iter().filter(|tie| !tie.holds_by_itself()) {
        let keys = Vec::from_iter(tie.members.iter().map(|it| &it.name[..fixed_length(&it.name)]));
        let prefixes = keys.iter().flat_map(|key| {
            let starts_segment = |at: &usize| *at == 0 || is_major(key[at - 1]);
            boundaries(key)
                .filter(starts_segment)
                .filter(|at| split_name(&key[*at..]).is_some())
                .map(|at| &key[..at])
        });
        for prefix in BTreeSet::from_iter(prefixes) {
            let (mut names, mut rests) = (BTreeSet::new(), BTreeSet::new());
            for key in &keys {
                let split = key.strip_prefix(prefix).and_then(split_name);
                names.extend(split.map(|(name, rest)| (name, rest[0])));
                rests.insert(split.map_or(Err(*key), |(_, rest)| Ok(rest)));
            }
            variants.entry((prefix, rests)).or_default().insert(names);
        }
    }
    let found = variants.into_iter().filter_map(|((prefix, _), names)| {
        let pattern = GroupPattern { start: prefix.into(), end: vec![names.first()?.first()?.1] };
        let siblings = names.iter().map(|names| names.iter().map(|it| it.0).collect()).collect();
        is_name(&pattern, &siblings, TIES_AT_THE_TOP, bystanders).then_some(pattern.start)
    });
    found.collect()
}

/// `user:*:` for the pins on `user:ann:`, `user:bob:` and `user:cy:`, of which `start` is one.
pub fn group_of_pins(rules: &Rules, start: &[u8], bystanders: &Bystanders) -> Option<GroupPattern> {
    let (&end, name) = start.split_last().filter(|(end, _)| is_major(**end))?;
    let pattern = GroupPattern { start: name[..last_segment_start(name)].into(), end: vec![end] };
    let (mut pins, mut siblings) = (BTreeSet::new(), BTreeSet::new());
    for (sibling, rule) in rules.under(&name[..pattern.start.len()]) {
        let word = pattern.name_in(sibling);
        let is_named = pattern.start.len() + word.len() + 1 == sibling.len();
        (is_named && rule.group.is_none() && pins.insert(rule.pin)).then_some(())?;
        siblings.insert(BTreeSet::from([word]));
    }
    is_name(&pattern, &siblings, PINS_AT_THE_TOP, bystanders).then_some(pattern)
}

/// A segment and what follows it, if that has a fixed word. In `cart:17` the id is what varies.
fn split_name(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, rest) = text.split_at(text.iter().position(|byte| is_major(*byte))?);
    let word = first_word(&rest[rest.iter().position(|byte| !is_separator(*byte))?..]);
    (!name.is_empty() && !word.is_empty() && is_writable(rest[0])).then_some((name, rest))
}
