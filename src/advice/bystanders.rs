//! Keys that need no pin, and that a pin should therefore leave spread.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use super::words::{is_major, last_segment_start};
use super::{Member, Ties};
use crate::keyspace::GroupPattern;

/// Those of one database, in order.
#[derive(Default)]
pub struct Bystanders {
    keys: Vec<Vec<u8>>,
    /// The rest of the sample.
    kin: Vec<Vec<u8>>,
}

impl Bystanders {
    /// This many do not go into one slot unless a tie demands it.
    pub const CROWD: usize = 10;

    /// The keys of `sample` that are not of a kind that is `tied`, or is used `beside` such a kind.
    /// A key that is listed several times weighs more.
    pub fn among<Label: Clone + Eq + Hash, Tally: Default>(
        mut sample: Vec<Vec<u8>>,
        db: u32,
        tied: &Ties<Label, Tally>,
        beside: &Ties<Label, Tally>,
    ) -> Self {
        let (mut kin, mut related) = (BTreeSet::new(), BTreeSet::new());
        for (_, tie, _) in tied.iter().filter(|it| it.1.db == db && !it.1.holds_by_itself()) {
            kin.extend(tie.members.iter().map(|it| family(it, tied.fixed_length(&it.name))));
        }
        for (_, tie, _) in beside.iter().filter(|it| it.1.db == db) {
            if tie.members.iter().any(|member| is_among(&kin, &member.name)) {
                related
                    .extend(tie.members.iter().map(|it| family(it, beside.fixed_length(&it.name))));
            }
        }
        kin.append(&mut related);
        sample.sort();
        let (kin, keys) = sample.into_iter().partition(|key| is_among(&kin, key));
        Self { keys, kin }
    }

    pub(super) fn allow_prefix(&self, prefix: &[u8]) -> bool {
        under(&self.keys, prefix).len() < Self::CROWD
    }

    pub(super) fn are_outnumbered(&self, prefix: &[u8]) -> bool {
        under(&self.keys, prefix).len() < under(&self.kin, prefix).len()
    }

    /// Whether no group would be a crowd of bystanders. One is not if `is_known` accepts its name
    /// and what follows that in any of its keys.
    pub(super) fn allow_group(
        &self,
        pattern: &GroupPattern,
        is_known: impl Fn(&[u8], &[u8]) -> bool,
    ) -> bool {
        let mut groups = HashMap::<_, (usize, bool)>::new();
        for key in under(&self.keys, &pattern.start) {
            let name = pattern.name_in(key);
            let (size, known) = groups.entry(name).or_default();
            *size += 1;
            *known |= is_known(name, &key[pattern.start.len() + name.len()..]);
        }
        groups.into_values().all(|(size, is_known)| size < Self::CROWD || is_known)
    }
}

fn under<'a>(sorted: &'a [Vec<u8>], prefix: &[u8]) -> &'a [Vec<u8>] {
    let later = &sorted[sorted.partition_point(|key| **key < *prefix)..];
    &later[..later.partition_point(|key| key.starts_with(prefix))]
}

/// What the keys of a member's kind begin with, and whether further segments may follow. That of
/// `app:queue:mail` is `app:queue:`, but `app:total` stands for itself, as all may begin with `app:`.
fn family(member: &Member, fixed: usize) -> (&[u8], bool) {
    let start = &member.name[..fixed];
    let is_deep = start.iter().filter(|byte| is_major(**byte)).count() > 1;
    match fixed == member.name.len() && member.is_whole && is_deep {
        true => (&start[..last_segment_start(start)], false),
        false => (start, true),
    }
}

fn is_among(families: &BTreeSet<(&[u8], bool)>, key: &[u8]) -> bool {
    families.contains(&(&key[..last_segment_start(key)], false))
        || (0..=key.len()).any(|length| families.contains(&(&key[..length], true)))
}
