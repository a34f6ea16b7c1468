//! Pins: sets of keys that are stored in one slot.

use super::{RESERVED, Slot, slot_of};

/// The keys of one database that start with one of `prefixes`, or all of them if there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub name: String,
    pub database: u32,
    pub prefixes: Vec<Vec<u8>>,
}

/// Why a list of pins is invalid. `index` is the position of the pin at fault.
#[derive(Debug, PartialEq)]
pub struct PinError {
    pub index: usize,
    pub problem: String,
}

impl Pin {
    /// The slot that holds all of the pin's keys.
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

    pub(super) fn covers(&self, db: u32, key: &[u8]) -> bool {
        self.database == db && self.any_prefix(|prefix| key.starts_with(prefix))
    }

    /// Whether the pin covers at least one key of `db` that begins with `start`.
    pub(super) fn covers_some(&self, db: u32, start: &[u8]) -> bool {
        self.database == db
            && self.any_prefix(|prefix| start.starts_with(prefix) || prefix.starts_with(start))
    }

    /// Listing no prefix is the same as listing the empty one.
    fn any_prefix(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        if self.prefixes.is_empty() {
            return test(b"");
        }
        self.prefixes.iter().any(|prefix| test(prefix))
    }

    fn overlaps(&self, other: &Pin) -> bool {
        self.any_prefix(|prefix| other.covers_some(self.database, prefix))
    }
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

    pub fn pin(name: &str, database: u32, prefixes: &[&str]) -> Pin {
        Pin {
            name: name.into(),
            database,
            prefixes: prefixes.iter().map(|&prefix| prefix.into()).collect(),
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
    fn two_pins_may_not_cover_one_key() {
        for (other, overlaps) in [
            (pin("b", 0, &["job:"]), true),
            (pin("b", 0, &["x", "job:mail"]), true),
            (pin("b", 0, &["j"]), true),
            (pin("b", 0, &[]), true),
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
