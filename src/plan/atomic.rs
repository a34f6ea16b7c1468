//! Decides where `keyspace.atomic` serves better than a pin.
//!
//! Transactions on atomic keys wait for those that share a slot, and scripts copy their keys. So it
//! suits many small keys that are used alike, such as accounts, and not a queue that all jobs pass.

use super::findings::Verdict;
use super::samples::SampledKey;
use super::traffic::Traffic;
use crate::advice::{Anchor, Tie};
use crate::keyspace::{Names, Pin};

/// Fewer keys than this weigh nothing on a shard, whatever their share.
const LEAST_KEYS: usize = 100;
/// A key with more of the pin's traffic would make transactions wait for each other.
const BUSIEST_SHARE: f64 = 0.02;
const LARGEST_BYTES: u64 = 64 << 10;

/// `keys` are sampled from the data, and `uses` from the traffic.
pub fn suits(
    traffic: &Traffic,
    names: &Names,
    pin: &Pin,
    keys: &[SampledKey],
    uses: &[SampledKey],
) -> bool {
    let covers = |db, name: &[u8]| names.pin_of(db, name) == Some(pin);
    let [keys, uses] =
        [keys, uses].map(|it| Vec::from_iter(it.iter().filter(|key| covers(key.db, &key.name))));
    let total: f64 = uses.iter().map(|key| key.weight).sum();
    let covered = |tie: &Tie| tie.members.iter().filter(|it| covers(tie.db, &it.name)).count();
    // A script is found by the keys that it declares, and a move may not leave the covered keys.
    let is_declared = traffic
        .tied
        .iter()
        .all(|(_, tie, _)| tie.anchor == Anchor::DeclaredKey || covered(tie) == 0);
    let leaves = traffic.loose.iter().any(|((_, verdict), tie, _)| {
        *verdict == Verdict::Emulated && (1..tie.members.len()).contains(&covered(tie))
    });
    pin.groups.is_empty()
        && keys.len() >= LEAST_KEYS
        && keys.iter().all(|key| key.bytes <= LARGEST_BYTES)
        && uses.iter().all(|key| key.weight <= total * BUSIEST_SHARE)
        && is_declared
        && !leaves
}
