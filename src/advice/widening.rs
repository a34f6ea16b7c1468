//! Makes rules cover keys that were not seen but are likely, where that gathers few other keys.

use std::collections::BTreeSet;

use super::Bystanders;
use super::names::group_of_pins;
use super::rules::Rules;
use super::words::{boundaries, first_word, is_separator, last_segment_start};

/// A proxy tries the rules one by one for each key.
const MOST_RULES: usize = 96;
/// A prefix with this many kinds of tied keys is taken to belong to one library.
const BRANCHES_OF_A_LIBRARY: usize = 4;

/// Leaves the `unchanged` starts as they are, unless a new one is beside them.
pub fn generalise(
    rules: &mut Rules,
    unchanged: &[Vec<u8>],
    bystanders: &Bystanders,
    serves_all: impl Fn(&Rules) -> bool,
) {
    let is_new = |start: &&Vec<u8>| !unchanged.contains(start);
    for start in rules.starts().iter().filter(is_new) {
        if let Some(wider) = wider_prefix(rules, start, bystanders) {
            rules.add_prefixes([wider]);
        }
    }
    for start in rules.starts().iter().filter(is_new) {
        let Some(pattern) = group_of_pins(rules, start, bystanders) else { continue };
        let mut tried = rules.clone();
        if tried.add_groups(&[pattern]) && serves_all(&tried) {
            *rules = tried;
        }
    }
}

/// `rq:` for `rq:job:` beside `rq:queue:`, and `queue:` for `queue:mail`.
fn wider_prefix<'a>(rules: &Rules, start: &'a [u8], bystanders: &Bystanders) -> Option<&'a [u8]> {
    let (_, rule) =
        rules.covering(start).filter(|(own, rule)| *own == start && rule.group.is_none())?;
    let has_word = |at: &usize| start[..*at].iter().any(|byte| !is_separator(*byte));
    let at = boundaries(start).filter(has_word).find(|&at| {
        let (own, others): (Vec<_>, Vec<_>) =
            rules.under(&start[..at]).partition(|it| it.1.pin == rule.pin);
        let branches = BTreeSet::from_iter(own.iter().map(|(start, _)| first_word(&start[at..])));
        let is_last_name = at == last_segment_start(start) && others.is_empty();
        at < start.len()
            && (branches.len() >= 2 + 2 * others.len() || is_last_name)
            && (bystanders.allow_prefix(&start[..at])
                || branches.len() >= BRANCHES_OF_A_LIBRARY
                    && bystanders.are_outnumbered(&start[..at]))
    })?;
    Some(start[..at].strip_suffix(b"{").unwrap_or(&start[..at]))
}

/// Joins the rules under the most crowded prefix until few are left.
pub fn limit(rules: &mut Rules) {
    loop {
        let starts = rules.starts();
        if starts.len() <= MOST_RULES {
            return;
        }
        let prefixes =
            starts.iter().flat_map(|start| boundaries(start).skip(1).map(|at| &start[..at]));
        let crowds = BTreeSet::from_iter(prefixes)
            .into_iter()
            .map(|it| (rules.under(it).count(), it.len(), it));
        let crowded = crowds.filter(|(count, ..)| *count > 1).max();
        rules.add_prefixes([crowded.map_or(&[][..], |(.., prefix)| prefix)]);
    }
}
