//! Pins: sets of keys that are stored in one slot, or in one slot for each of their groups.

use super::{GroupPattern, RESERVED, Slot, slot_of};

/// The keys of one database that start with one of `prefixes` or match one of `groups`, or all of
/// them if it has neither.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pin {
    pub name: String,
    pub database: u32,
    pub prefixes: Vec<Vec<u8>>,
    pub groups: Vec<GroupPattern>,
}

/// Why a list of pins is invalid. `index` is the position of the pin at fault.
#[derive(Debug, PartialEq)]
pub struct PinError {
    pub index: usize,
    pub problem: String,
}

impl Pin {
    /// The slot of the pin's keys that are in no group.
    pub fn slot(&self) -> Slot {
        slot_of(self.name.as_bytes())
    }

    /// What precedes each key in its stored name: `__slotmux:{name}:database:`.
    pub fn stored_prefix(&self) -> Vec<u8> {
        self.stored(b"")
    }

    pub(super) fn stored(&self, key: &[u8]) -> Vec<u8> {
        let mut digits = itoa::Buffer::new();
        let database = digits.format(self.database).as_bytes();
        [RESERVED, b"{", self.name.as_bytes(), b"}:", database, b":", key].concat()
    }

    /// The prefixes of the keys in the pin's own slot. That of a whole database is empty.
    pub fn own_prefixes(&self) -> impl Iterator<Item = &[u8]> {
        let is_whole = self.prefixes.is_empty() && self.groups.is_empty();
        self.prefixes.iter().map(Vec::as_slice).chain(is_whole.then_some(&b""[..]))
    }

    /// What the keys that it covers begin with.
    pub fn starts(&self) -> impl Iterator<Item = &[u8]> {
        self.own_prefixes().chain(self.groups.iter().map(|group| &group.start[..]))
    }

    /// Whether the pin covers at least one key of `db` that begins with `start`.
    pub(super) fn covers_some(&self, db: u32, start: &[u8]) -> bool {
        self.database == db && self.starts().any(|own| overlap(own, start))
    }

    fn overlaps(&self, other: &Pin) -> bool {
        self.starts().any(|start| other.covers_some(self.database, start))
    }

    /// A pattern that shares keys with another entry of this pin, which leaves their slot in doubt.
    fn ambiguous_group(&self) -> Option<&GroupPattern> {
        let sharers =
            |it: &GroupPattern| self.starts().filter(|own| overlap(own, &it.start)).count();
        self.groups.iter().find(|group| sharers(group) > 1)
    }
}

fn overlap(one: &[u8], other: &[u8]) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

pub(super) fn is_pin_name(name: &[u8]) -> bool {
    let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    (1..=32).contains(&name.len()) && name.iter().all(allowed)
}

pub(super) fn validate(pins: &[Pin]) -> Result<(), PinError> {
    for (index, pin) in pins.iter().enumerate() {
        let (name, earlier) = (&pin.name, &pins[..index]);
        let problem = if !is_pin_name(name.as_bytes()) {
            format!("expected a pin name of 1 to 32 letters, digits, `_` or `-`, found {name:?}")
        } else if earlier.iter().any(|other| other.name == *name) {
            format!("expected a name of its own for each pin, found {name:?} twice")
        } else if let Some(Pin { name: other, .. }) = earlier.iter().find(|it| it.overlaps(pin)) {
            format!("pins {other:?} and {name:?} overlap; expected at most one pin to cover a key")
        } else if let Some(group) = pin.ambiguous_group() {
            format!(
                "the group pattern {:?} overlaps another pattern or prefix of pin {name:?}; \
                 expected each key to match one at most",
                group.to_string()
            )
        } else {
            continue;
        };
        return Err(PinError { index, problem });
    }
    Ok(())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// An entry with a star is a group pattern.
    pub fn pin(name: &str, database: u32, entries: &[&str]) -> Pin {
        let (groups, prefixes): (Vec<&str>, _) = entries.iter().partition(|it| it.contains('*'));
        Pin {
            name: name.into(),
            database,
            prefixes: prefixes.into_iter().map(Vec::from).collect(),
            groups: groups.into_iter().map(|it| it.parse().unwrap()).collect(),
        }
    }

    fn fails(pins: &[Pin], index: usize, word: &str) -> bool {
        validate(pins).is_err_and(|error| error.index == index && error.problem.contains(word))
    }

    #[test]
    fn names_are_short_plain_and_unique() {
        for name in ["", "a b", "a}", "é", &"n".repeat(33)] {
            assert!(fails(&[pin(name, 0, &[])], 0, "1 to 32 letters"), "{name}");
        }
        assert_eq!(validate(&[pin("A_z-9", 0, &[]), pin(&"n".repeat(32), 1, &[])]), Ok(()));
        assert!(fails(&[pin("a", 0, &[]), pin("a", 1, &[])], 1, "twice"));
    }

    #[test]
    fn a_key_matches_one_pattern_of_a_pin_at_most() {
        for entries in [["a:*", "a:*"], ["a:*:", "a:*."], ["a:*", "a:b:*"], ["a:b", "a:*"]] {
            assert!(fails(&[pin("a", 0, &entries)], 0, "overlaps"), "{entries:?}");
        }
        assert_eq!(validate(&[pin("a", 0, &["lock:*", "lock-signal:*", "locks"])]), Ok(()));
    }

    #[test]
    fn two_pins_may_not_cover_one_key() {
        for (other, overlaps) in [
            (pin("b", 0, &["job:"]), true),
            (pin("b", 0, &["x", "job:mail"]), true),
            (pin("b", 0, &["j"]), true),
            (pin("b", 0, &[]), true),
            (pin("b", 0, &["job:a:*:"]), true),
            (pin("b", 0, &["*:"]), true),
            (pin("b", 0, &["jobs:*:"]), false),
            (pin("b", 0, &["jobs"]), false),
            (pin("b", 1, &[]), false),
        ] {
            let mut pins = [pin("a", 0, &["job:", "job:slow"]), other];
            for _ in 0..2 {
                assert_eq!(fails(&pins, 1, "overlap"), overlaps, "{pins:?}");
                pins.reverse();
            }
        }
    }
}
