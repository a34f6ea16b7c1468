//! Finds the words that stand for names, such as users or tenants, though only a few were seen.

use std::collections::{BTreeSet, HashMap};

use super::words::{boundaries, first_word, is_major, is_separator, is_writable};
use super::{Bystanders, Tie};
use crate::keyspace::GroupPattern;

/// This many ties that are alike but for one segment show that it varies.
const ALIKE: usize = 3;
const ALIKE_AT_THE_TOP: usize = 5;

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
        (names.len() >= if prefix.is_empty() { ALIKE_AT_THE_TOP } else { ALIKE }).then_some(())?;
        let pattern = GroupPattern { start: prefix.into(), end: vec![names.first()?.first()?.1] };
        let names = BTreeSet::from_iter(names.into_iter().flatten().map(|(name, _)| name));
        bystanders.allow_group(&pattern, |name, _| names.contains(name)).then_some(pattern.start)
    });
    found.collect()
}

/// A segment and what follows it, if that has a fixed word. In `cart:17` the id is what varies.
fn split_name(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, rest) = text.split_at(text.iter().position(|byte| is_major(*byte))?);
    let word = first_word(&rest[rest.iter().position(|byte| !is_separator(*byte))?..]);
    (!name.is_empty() && !word.is_empty() && is_writable(rest[0])).then_some((name, rest))
}
