//! One example of each kind of tie, in bounded memory.
//!
//! Two ties are of one kind if they differ only in ids, in a way that no prefix or group pattern can
//! tell apart. Words that turn out to have many alternatives, such as user names, count as ids too.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use ahash::{AHashMap, AHashSet, RandomState};

use super::words::{self, boundaries, common_length, first_word, is_separator};
use super::{Member, Tie};

/// A word with more alternatives is an id. A key's first word may have four times as many.
const MOST_ALTERNATIVES: usize = 64;
/// What a name or a tie is taken to cost beside its bytes.
const OVERHEAD: usize = 96;

/// Each kind has a `Label`, which keeps it apart from others, and a `Tally` of its occurrences.
pub struct Ties<Label = (), Tally = ()> {
    kinds: AHashMap<(Label, u64), (Tie, Tally)>,
    /// The words that were seen after each prefix.
    alternatives: AHashMap<Vec<u8>, AHashSet<u64>>,
    /// Prefixes that an id follows.
    before_ids: AHashSet<Vec<u8>>,
    hasher: RandomState,
    bytes: usize,
    most_bytes: usize,
    merge: fn(&mut Tally, Tally),
}

impl<Label: Clone + Eq + Hash, Tally: Default> Ties<Label, Tally> {
    pub fn new(most_bytes: usize, merge: fn(&mut Tally, Tally)) -> Self {
        let (kinds, alternatives, before_ids, hasher) = Default::default();
        Self { kinds, alternatives, before_ids, hasher, bytes: 0, most_bytes, merge }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Label, &Tie, &Tally)> + Clone {
        self.kinds.iter().map(|((label, _), (tie, tally))| (label, tie, tally))
    }

    /// The length of the part of a name that other keys of its kind share.
    pub fn fixed_length(&self, name: &[u8]) -> usize {
        let fixed = &name[..words::fixed_length(name)];
        if self.before_ids.is_empty() {
            return fixed.len();
        }
        first_id(&self.before_ids, fixed).unwrap_or(fixed.len())
    }

    /// Whether several words have been seen after this prefix.
    pub(super) fn varies_after(&self, prefix: &[u8]) -> bool {
        self.alternatives.get(prefix).is_some_and(|words| words.len() > 1)
    }

    /// `None` if even the widest kinds do not fit.
    pub fn add(&mut self, label: Label, mut tie: Tie) -> Option<&mut Tally> {
        let mut key = (label, self.reduce(&mut tie));
        if !self.kinds.contains_key(&key) {
            self.learn(&tie);
            key.1 = self.reduce(&mut tie);
            while self.bytes + size_of_tie(&tie) > self.most_bytes {
                self.coarsen().then_some(())?;
                key.1 = self.reduce(&mut tie);
            }
        }
        let (_, tally) = self.kinds.entry(key).or_insert_with(|| {
            self.bytes += size_of_tie(&tie);
            (tie, Tally::default())
        });
        Some(tally)
    }

    /// Leaves few members in a tie that is still growing.
    pub fn shrink(&mut self, tie: &mut Tie, most_members: usize) {
        self.reduce(tie);
        self.learn(tie);
        self.reduce(tie);
        while tie.members.len() > most_members && self.coarsen() {
            self.reduce(tie);
        }
    }

    /// Drops the members that tell nothing more, and returns a digest of the tie's kind.
    fn reduce(&self, tie: &mut Tie) -> u64 {
        let holds = tie.holds_by_itself();
        let fixed = Vec::from_iter(tie.members.iter().map(|it| self.fixed_length(&it.name)));
        let rest = |index: usize| &tie.members[index].name[fixed[index]..];
        let with_id = || (0..fixed.len()).filter(|index| !rest(*index).is_empty());
        // What all ids begin with is what the least and the greatest do.
        let extremes =
            with_id().min_by_key(|it| rest(*it)).zip(with_id().max_by_key(|it| rest(*it)));
        let shared = extremes.map_or(&[][..], |(least, greatest)| {
            &rest(least)[..common_length(rest(least), rest(greatest))]
        });
        let separators = shared.iter().filter(|byte| is_separator(**byte));
        let separators = separators.fold(0_u128, |set, byte| set | 1 << byte);
        let outline = |index: usize| {
            let member = &tie.members[index];
            let next = rest(index).get(shared.len()).map(|it| is_separator(*it).then_some(*it));
            (&member.name[..fixed[index]], rest(index).is_empty(), next, member.is_whole)
        };
        let mut kept = Vec::from_iter(0..fixed.len());
        kept.sort_by_key(|index| outline(*index));
        kept.dedup_by_key(|index| outline(*index));
        let outlines = Vec::from_iter(kept.iter().map(|index| outline(*index)));
        let digest = self.hasher.hash_one((tie.db, tie.anchor, holds, separators, outlines));

        kept.extend(extremes.into_iter().flat_map(<[usize; 2]>::from));
        let differs = |index: &usize| tie.members[*index].hashed() != tie.members[kept[0]].hashed();
        let of_another_slot = (0..fixed.len()).find(differs);
        kept.extend(of_another_slot);
        kept.sort_unstable();
        let mut indexes = 0..;
        tie.members.retain(|_| indexes.next().is_some_and(|it| kept.binary_search(&it).is_ok()));
        tie.members.sort();
        tie.members.dedup();
        digest
    }

    fn learn(&mut self, tie: &Tie) {
        for Member { name, .. } in &tie.members {
            let fixed = &name[..self.fixed_length(name)];
            for at in boundaries(fixed).filter(|at| *at < fixed.len()) {
                let word = first_word(&fixed[at..]);
                let word = self.hasher.hash_one(&fixed[at..fixed.len().min(at + word.len() + 1)]);
                let seen = self.alternatives.entry(fixed[..at].into()).or_default();
                if seen.insert(word) {
                    self.bytes += at + OVERHEAD;
                }
                if weight(&fixed[..at], seen) > MOST_ALTERNATIVES {
                    self.before_ids.insert(fixed[..at].into());
                    break;
                }
            }
            if self.bytes > 2 * self.most_bytes {
                self.coarsen();
            }
        }
    }

    /// Takes the words with the most alternatives for ids. False if no word is left.
    fn coarsen(&mut self) -> bool {
        self.alternatives.retain(|prefix, _| first_id(&self.before_ids, prefix).is_none());
        let weights =
            || self.alternatives.iter().map(|(prefix, seen)| (prefix, weight(prefix, seen)));
        let Some(most) = weights().map(|(_, weight)| weight).max() else { return false };
        let widest = weights().filter(|(_, weight)| weight * 2 > most || most == 0);
        self.before_ids.extend(widest.map(|(prefix, _)| prefix.clone()));
        let is_fixed = |prefix: &[u8]| first_id(&self.before_ids, prefix).is_none();
        self.alternatives.retain(|prefix, _| is_fixed(prefix));
        let shadowed = |prefix: &[u8]| !prefix.is_empty() && !is_fixed(&prefix[..prefix.len() - 1]);
        self.before_ids = self.before_ids.iter().filter(|it| !shadowed(it)).cloned().collect();

        let sizes =
            self.alternatives.iter().map(|(prefix, seen)| (prefix.len() + OVERHEAD) * seen.len());
        self.bytes = sizes.chain(self.before_ids.iter().map(|it| it.len() + OVERHEAD)).sum();
        for ((label, _), (mut tie, tally)) in std::mem::take(&mut self.kinds) {
            let digest = self.reduce(&mut tie);
            match self.kinds.entry((label, digest)) {
                Entry::Occupied(known) => (self.merge)(&mut known.into_mut().1, tally),
                Entry::Vacant(new) => self.bytes += size_of_tie(&new.insert((tie, tally)).0),
            }
        }
        true
    }
}

/// Where the first id of a name begins.
fn first_id(before_ids: &AHashSet<Vec<u8>>, name: &[u8]) -> Option<usize> {
    boundaries(name).find(|at| before_ids.contains(&name[..*at]))
}

/// Taking first words for ids pins whole databases, so that comes last.
fn weight(prefix: &[u8], alternatives: &AHashSet<u64>) -> usize {
    alternatives.len() / if prefix.is_empty() { 4 } else { 1 }
}

fn size_of_tie(tie: &Tie) -> usize {
    4 * OVERHEAD + tie.members.iter().map(|it| it.name.len() + OVERHEAD).sum::<usize>()
}
