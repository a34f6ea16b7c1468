//! Finds the group patterns that could serve a tie: those whose star stands for text that all of its
//! keys share.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Tie;
use super::words::{boundaries, common_length, fixed_length, is_major, is_separator, is_writable};
use crate::keyspace::GroupPattern;

/// A name is looked for at this many places, and may have this many words.
const MOST_WORDS: usize = 12;

pub struct Candidate<'a> {
    pub patterns: Vec<GroupPattern>,
    pub name: &'a [u8],
    /// What follows the name in the keys, where that has no id in it.
    pub fixed_tails: BTreeSet<&'a [u8]>,
    pub has_id: bool,
}

/// The likeliest comes first. `fixed` has the length of each member's fixed part.
pub fn candidates<'a>(tie: &'a Tie, fixed: &[usize]) -> Vec<Candidate<'a>> {
    let Some(first) = (0..fixed.len()).min_by_key(|index| tie.members[*index].name.len()) else {
        return Vec::new();
    };
    let (key, mut found) = (&tie.members[first].name, Vec::new());
    for from in places(key, fixed[first]).take(MOST_WORDS) {
        let starts = tie.members.iter().zip(fixed).map(|(member, fixed)| {
            let length = |at: &usize| common_length(&member.name[*at..], &key[from..]);
            places(&member.name, *fixed).max_by_key(|at| (length(at), *at == from)).unwrap_or(0)
        });
        let starts = Vec::from_iter(starts);
        let ends =
            (from + 1..=key.len()).filter(|at| key.get(*at).is_none_or(|it| is_separator(*it)));
        for to in ends.take(MOST_WORDS).chain([key.len()]) {
            let Some(candidate) = candidate(tie, fixed, &starts, &key[from..to]) else { continue };
            let GroupPattern { start, end } = &candidate.patterns[0];
            let has_major_end = end.first().is_none_or(|byte| is_major(*byte));
            let follows_major = start.last().is_some_and(|byte| is_major(*byte));
            // Beside `signal:order:17`, `lock:*` spreads as well as `lock:order:*` and covers more
            // kinds of locks. With one pattern, an early star would take in unrelated keys.
            let is_specific = candidate.patterns.len() > 1 || has_major_end && !end.is_empty();
            let prefers_early =
                follows_major && is_specific && (candidate.has_id || end.is_empty());
            let place = if prefers_early { usize::MAX - from } else { from };
            let is_bounded = candidate.patterns.iter().all(|it| !it.start.is_empty());
            found.push(((is_bounded, candidate.has_id, has_major_end, place, to), candidate));
        }
    }
    found.sort_by_key(|(rank, _)| Reverse(*rank));
    found.into_iter().map(|(_, candidate)| candidate).collect()
}

/// Where a star could begin.
fn places(key: &[u8], fixed: usize) -> impl Iterator<Item = usize> {
    boundaries(&key[..fixed]).filter(move |at| *at < fixed).chain([fixed])
}

fn candidate<'a>(
    tie: &'a Tie,
    fixed: &[usize],
    starts: &[usize],
    name: &'a [u8],
) -> Option<Candidate<'a>> {
    let (mut end, mut has_id, mut fixed_tails, mut plain_members) =
        (None, false, BTreeSet::new(), 0);
    for ((member, &fixed), &start) in tie.members.iter().zip(fixed).zip(starts) {
        let tail = member.name[start..].strip_prefix(name).filter(|_| !name.is_empty())?;
        if let Some(&next) = tail.first() {
            let is_end = is_separator(next) && is_writable(next) && !name.contains(&next);
            (is_end && *end.get_or_insert(next) == next).then_some(())?;
        }
        has_id |= fixed < start + name.len();
        // In `day:2026-12-10` the dash does not end the id.
        if fixed < start + name.len() && tail.first().is_some_and(|next| !is_major(*next)) {
            (fixed_length(&tail[1..]) + 1 == tail.len()).then_some(())?;
        }
        if fixed == member.name.len() && member.is_whole {
            fixed_tails.insert(tail);
            plain_members += 1;
        }
    }
    let mut patterns = BTreeSet::new();
    for (member, &start) in tie.members.iter().zip(starts) {
        let is_last = start + name.len() == member.name.len();
        // A key that is nothing but the name is in the group's slot as it is.
        if start > 0 || !is_last {
            let end = end.filter(|end| !is_last || *end != b'}');
            patterns.insert(GroupPattern {
                start: member.name[..start].into(),
                end: Vec::from_iter(end),
            });
        }
    }
    // Without an id, only the look of `queue:mail:wait` beside `queue:mail:active` tells of a name.
    let is_delimited = |it: &GroupPattern| {
        !it.start.is_empty()
            && it.end.first().is_none_or(|end| is_major(*end) || it.start.ends_with(&it.end))
    };
    let is_likely = has_id || plain_members >= 2 && patterns.iter().all(is_delimited);
    (is_likely && !patterns.is_empty()).then(|| Candidate {
        patterns: Vec::from_iter(patterns),
        name,
        fixed_tails,
        has_id,
    })
}
