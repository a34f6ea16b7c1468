//! From ties to pins: each tie that is not served adds the narrowest rules that mend it, until all are.

use std::hash::Hash;

use memchr::memchr;

use super::candidates::{Candidate, candidates};
use super::names::prefixes_of_names;
use super::rules::Rules;
use super::widening::{generalise, limit};
use super::words::{boundaries, common_length, is_major, is_separator, last_segment_start};
use super::{Bystanders, Member, Tie, Ties};
use crate::keyspace::{Names, Pin, hash_tag};

/// The pins for database `db` that serve its ties, and all that the `given` ones do. A new pin gets
/// a name that is not `taken`, and takes it.
pub fn solve<Label: Clone + Eq + Hash, Tally: Default>(
    db: u32,
    ties: &Ties<Label, Tally>,
    given: &Names,
    bystanders: &Bystanders,
    taken: &mut Vec<String>,
) -> Vec<Pin> {
    let mut given = Vec::from_iter(given.pins_in(db));
    given.sort_by_key(|pin| &pin.name);
    let mut examples = Vec::from_iter(ties.iter().map(|it| it.1).filter(|tie| tie.db == db));
    // The largest tell the most about how the keys are named.
    examples.sort_by_key(|tie| (std::cmp::Reverse(tie.members.len()), *tie));
    let before_names = prefixes_of_names(&examples, |key| ties.fixed_length(key), bystanders);
    let fixed_length = |key: &[u8]| {
        let fixed = &key[..ties.fixed_length(key)];
        boundaries(fixed).find(|at| before_names.contains(&fixed[..*at])).unwrap_or(fixed.len())
    };
    let serve_all = |rules: &mut Rules| {
        // A repair can undo an earlier one, but rules only ever get wider.
        let mut is_done = false;
        while !std::mem::replace(&mut is_done, true) {
            for tie in &examples {
                if !rules.serve(tie) {
                    let fixed = tie.members.iter().map(|it| fixed_length(&it.name));
                    repair(rules, tie, &Vec::from_iter(fixed), bystanders, |it| {
                        ties.varies_after(it)
                    });
                    limit(rules);
                    is_done = false;
                }
            }
        }
    };
    let mut rules = Rules::given(&given);
    let unchanged = rules.starts();
    serve_all(&mut rules);
    generalise(&mut rules, &unchanged, bystanders, |rules| {
        examples.iter().all(|it| rules.serve(it))
    });
    serve_all(&mut rules);
    rules.into_pins(db, &given, taken)
}

fn repair(
    rules: &mut Rules,
    tie: &Tie,
    fixed: &[usize],
    bystanders: &Bystanders,
    varies_after: impl Fn(&[u8]) -> bool,
) {
    for candidate in candidates(tie, fixed) {
        if candidate.has_id || is_plausible(&candidate, bystanders, &varies_after) {
            let mut tried = rules.clone();
            if tried.add_groups(&candidate.patterns) && tried.serve(tie) {
                return *rules = tried;
            }
        }
    }
    let stems = tie.members.iter().zip(fixed).flat_map(|(member, fixed)| {
        // Some libraries pass a time or a count among a script's keys.
        let is_number = member.is_whole
            && !member.name.is_empty()
            && member.name.iter().all(u8::is_ascii_digit);
        if is_number { b"0123456789".chunks(1).collect() } else { vec![stem(member, *fixed)] }
    });
    rules.add_prefixes(stems);
}

/// For a group whose name is a word, which may as well be a constant.
fn is_plausible(
    candidate: &Candidate<'_>,
    bystanders: &Bystanders,
    varies_after: impl Fn(&[u8]) -> bool,
) -> bool {
    let Candidate { patterns, name: own, fixed_tails, .. } = candidate;
    // `app:lock:report` beside `app:signal:report` looks like `acct:ann:total` beside `acct:bob:total`.
    let shared = common_length(&patterns[0].start, &patterns[patterns.len() - 1].start);
    let is_in_doubt =
        patterns.len() > 1 && patterns[0].start[..shared].iter().any(|it| is_major(*it));
    patterns.iter().all(|pattern| {
        let is_known = |name: &[u8], tail: &[u8]| match name == *own {
            true => bystanders.are_outnumbered(&[&pattern.start, name, &pattern.end].concat()),
            false => !tail.is_empty() && fixed_tails.contains(tail),
        };
        (!is_in_doubt || varies_after(&pattern.start)) && bystanders.allow_group(pattern, is_known)
    })
}

/// The narrowest prefix that also covers the keys with other ids.
fn stem(member: &Member, fixed: usize) -> &[u8] {
    let mut stem = &member.name[..fixed];
    // A hash tag varies, at least in its last segment.
    if let Some((open @ 1.., tag)) = memchr(b'{', stem).zip(hash_tag(stem)) {
        stem = &stem[..open + 1 + last_segment_start(tag)];
    }
    // `shard1` has siblings.
    while let [rest @ .., last] = stem
        && (last.is_ascii_digit() || *last == b'{')
        && rest.iter().any(|byte| !is_separator(*byte))
    {
        stem = rest;
    }
    stem
}
