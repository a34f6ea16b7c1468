//! Key names: the slot they hash to, the name they are stored under, and the patterns they match.

mod coverage;
mod glob;
mod group;
mod layout;
mod names;
mod pin;
mod reserved;
mod shown;
mod slot;

pub(crate) use coverage::{Coverage, Initials};
pub(crate) use glob::{glob_matches, key_matches, literal_prefix};
pub(crate) use group::GroupPattern;
pub(crate) use layout::Layout;
pub(crate) use names::{Names, parse_stored};
pub(crate) use pin::Pin;
pub use reserved::own_key;
pub(crate) use reserved::{RESERVED, RESERVED_NAME, is_reserved};
pub(crate) use shown::{quoted, readable};
pub use slot::tag_for_slot;
pub(crate) use slot::{SLOT_COUNT, Slot, hash_tag, slot_of};

/// Property tests use a fixed seed, so a failure repeats.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(16384),
        failure_persistence: None,
        ..Default::default()
    }
}
