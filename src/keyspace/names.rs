//! The mapping between a key of a database and the name that the cluster stores it under.
//!
//! This is a storage format, version 1: changing it hides existing data.
//!
//! | Key                | Stored as             |
//! |--------------------|-----------------------|
//! | database 0, no pin | `KEY`                 |
//! | database N, no pin | `__slotmux:N:{T}KEY`  |
//! | covered by pin P   | `__slotmux:{P}:N:KEY` |
//! | in a group         | `__slotmux:N:{T}KEY`  |
//!
//! T is [`tag_for_slot`] of the key's own slot, so keys that share a slot do so in every database.
//! In a group it is that of the group's name, and N may be 0.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::glob::literal_prefix;
use super::pin::{self, Pin, PinError};
use super::reserved::tagged_name;
use super::{GroupPattern, RESERVED, Slot, hash_tag, is_reserved, slot_of, tag_for_slot};

const FORMAT_VERSION: u8 = 1;

/// The stored-name mapping under one valid set of pins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names {
    pins: Vec<Pin>,
    is_native: bool,
}

impl Names {
    pub fn new(pins: Vec<Pin>) -> Result<Names, PinError> {
        pin::validate(&pins)?;
        Ok(Names { pins, is_native: false })
    }

    /// Those of a standalone server, which has databases of its own.
    pub fn native() -> &'static Names {
        static NATIVE: Names = Names { pins: Vec::new(), is_native: true };
        &NATIVE
    }

    pub fn is_native(&self) -> bool {
        self.is_native
    }

    pub fn pins(&self) -> &[Pin] {
        &self.pins
    }

    pub fn pins_in(&self, db: u32) -> impl Iterator<Item = &Pin> {
        self.pins.iter().filter(move |pin| pin.database == db)
    }

    /// Whether all keys that begin with `start` are stored in one slot, behind the same prefix.
    pub fn decides_slot(&self, db: u32, start: &[u8]) -> bool {
        match self.place_of(db, start) {
            Some((_, group)) => group.is_none_or(|group| group.decides_slot(start)),
            None => {
                hash_tag(start).is_some() && !self.pins.iter().any(|it| it.covers_some(db, start))
            }
        }
    }

    /// Whether every key of `db` is stored under its own name.
    #[inline]
    pub fn is_identity(&self, db: u32) -> bool {
        db == 0 && self.pins.iter().all(|pin| pin.database != 0) || self.is_native
    }

    pub fn pin_of(&self, db: u32, key: &[u8]) -> Option<&Pin> {
        Some(self.place_of(db, key)?.0)
    }

    /// The pin that covers a key, with the pattern that does if the key is in a group.
    #[inline]
    pub fn place_of(&self, db: u32, key: &[u8]) -> Option<(&Pin, Option<&GroupPattern>)> {
        self.pins_in(db).find_map(|pin| {
            if pin.own_prefixes().any(|prefix| key.starts_with(prefix)) {
                return Some((pin, None));
            }
            Some((pin, Some(pin.groups.iter().find(|group| key.starts_with(&group.start))?)))
        })
    }

    #[inline]
    pub fn stored<'a>(&self, db: u32, key: &'a [u8]) -> Cow<'a, [u8]> {
        match self.form_of(db, key) {
            Form::Plain => key.into(),
            Form::Tagged(slot) => Self::tagged(db, slot, key).into(),
            Form::Pinned(pin) => pin.stored(key).into(),
        }
    }

    /// The stored name of a key of `slot` that is in a group, or in a numbered database and no pin.
    pub fn tagged(db: u32, slot: Slot, key: &[u8]) -> Vec<u8> {
        tagged_name(itoa::Buffer::new().format(db), slot, key)
    }

    #[inline]
    fn form_of(&self, db: u32, key: &[u8]) -> Form<&Pin> {
        match self.place_of(db, key) {
            Some((pin, None)) => Form::Pinned(pin),
            Some((_, Some(group))) => Form::Tagged(slot_of(group.name_in(key))),
            None if db == 0 || self.is_native => Form::Plain,
            None => Form::Tagged(slot_of(key)),
        }
    }

    /// The database and key that clients know `stored` by.
    ///
    /// `None` for slotmux's own keys, and for keys written under other pins, which these hide.
    pub fn original<'a>(&self, stored: &'a [u8]) -> Option<(u32, &'a [u8])> {
        let StoredName { form, db, key } = StoredName::parse(stored)?;
        let is_current = match (form, self.form_of(db, key)) {
            (Form::Plain, Form::Plain) => true,
            (Form::Tagged(slot), Form::Tagged(current)) => slot == current,
            (Form::Pinned(name), Form::Pinned(pin)) => name == pin.name.as_bytes(),
            _ => false,
        };
        is_current.then_some((db, key))
    }

    /// A MATCH pattern that lets through the stored name of each key of `db` that matches
    /// `pattern`; `None` stands for all keys on both sides.
    ///
    /// It may let other names through, so filter with [`Self::original`] and [`super::key_matches`].
    pub fn scan_pattern(&self, db: u32, pattern: Option<&[u8]>) -> Option<Vec<u8>> {
        let pattern = pattern.unwrap_or(b"*");
        let start = literal_prefix(pattern);
        let partly_pinned = self.pins.iter().any(|pin| pin.covers_some(db, start));
        let before_key = match (self.place_of(db, start), db, partly_pinned) {
            (Some((pin, None)), _, _) => pin.stored_prefix(),
            (None, 0, _) if pattern == b"*" => return None,
            (None, 0, false) => Vec::new(),
            (None, 0, true) => b"*".to_vec(),
            (Some(_), _, _) | (None, _, false) => format!("__slotmux:{db}:{{????}}").into_bytes(),
            (None, _, true) => format!("__slotmux*:{db}:*").into_bytes(),
        };
        Some([&before_key, pattern].concat())
    }

    /// A short digest by which proxies tell whether they store keys under the same names.
    pub fn fingerprint(&self) -> String {
        let mut pins: Vec<&Pin> = self.pins.iter().collect();
        pins.sort_by_key(|pin| &pin.name);
        let mut hash = sha1_smol::Sha1::from([FORMAT_VERSION]);
        for pin in pins {
            hash.update(&pin.stored_prefix());
            for prefix in BTreeSet::from_iter(&pin.prefixes) {
                hash.update(format!("{}:", prefix.len()).as_bytes());
                hash.update(prefix);
            }
            for pattern in BTreeSet::from_iter(pin.groups.iter().map(GroupPattern::to_string)) {
                hash.update(format!("*{}:{pattern}", pattern.len()).as_bytes());
            }
        }
        let mut digest = hash.digest().to_string();
        digest.truncate(16);
        digest
    }
}

/// The database and key that `stored` was written for, under whatever pins applied then.
pub fn parse_stored(stored: &[u8]) -> Option<(u32, &[u8])> {
    StoredName::parse(stored).map(|name| (name.db, name.key))
}

/// What precedes a key in its stored name.
enum Form<P> {
    Plain,
    Tagged(Slot),
    Pinned(P),
}

struct StoredName<'a> {
    form: Form<&'a [u8]>,
    db: u32,
    key: &'a [u8],
}

impl<'a> StoredName<'a> {
    fn parse(stored: &'a [u8]) -> Option<Self> {
        let name = match stored.strip_prefix(RESERVED) {
            None => Self { form: Form::Plain, db: 0, key: stored },
            Some([b'{', rest @ ..]) => Self::parse_pinned(rest)?,
            Some(rest) => Self::parse_numbered(rest)?,
        };
        (!is_reserved(name.key)).then_some(name)
    }

    /// Parses `P}:N:KEY`.
    fn parse_pinned(text: &'a [u8]) -> Option<Self> {
        let (braced, rest) = split_at_colon(text)?;
        let pin = braced.strip_suffix(b"}").filter(|name| pin::is_pin_name(name))?;
        let (db, key) = split_database(rest)?;
        Some(Self { form: Form::Pinned(pin), db, key })
    }

    /// Parses `N:{T}KEY`.
    fn parse_numbered(text: &'a [u8]) -> Option<Self> {
        let (db, rest) = split_database(text)?;
        let (tag, rest) = rest.strip_prefix(b"{")?.split_first_chunk()?;
        let key = rest.strip_prefix(b"}")?;
        let slot = slot_of(tag);
        (*tag == tag_for_slot(slot)).then_some(Self { form: Form::Tagged(slot), db, key })
    }
}

/// Splits `N:rest`, where N has no sign or leading zero.
fn split_database(text: &[u8]) -> Option<(u32, &[u8])> {
    let (digits @ ([b'0'] | [b'1'..=b'9', ..]), rest) = split_at_colon(text)? else {
        return None;
    };
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest))
}

fn split_at_colon(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = text.iter().position(|&byte| byte == b':')?;
    Some((&text[..colon], &text[colon + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::keyspace::key_matches;
    use crate::keyspace::pin::tests::pin;

    fn pinned() -> Names {
        let pins = vec![
            pin("bull", 0, &["b:", "aa"]),
            pin("rq", 1, &["b:", "a*"]),
            pin("celery", 2, &[]),
            pin("groups", 0, &["ab*:", ":*}:"]),
        ];
        Names::new(pins).unwrap()
    }

    #[test]
    fn the_stored_format_is_fixed() {
        for (db, key, stored) in [
            (0, "a", "a"),
            (3, "a", "__slotmux:3:{0ays}a"),
            (0, "aba:1", "__slotmux:0:{0ays}aba:1"),
            (0, "abx{a}:1", "__slotmux:0:{0ays}abx{a}:1"),
            (1, "aa", "__slotmux:1:{0ays}aa"),
            (15, "{a}:q", "__slotmux:15:{0ays}{a}:q"),
            (0, "b:1", "__slotmux:{bull}:0:b:1"),
            (1, "b:{a}", "__slotmux:{rq}:1:b:{a}"),
            (2, "", "__slotmux:{celery}:2:"),
        ] {
            assert_eq!(pinned().stored(db, key.as_bytes()), stored.as_bytes());
            assert_eq!(pinned().original(stored.as_bytes()), Some((db, key.as_bytes())));
        }
    }

    #[test]
    fn only_an_unpinned_database_zero_is_the_identity() {
        let elsewhere = Names::new(vec![pin("celery", 2, &[])]).unwrap();
        assert!(elsewhere.is_identity(0));
        assert!(!elsewhere.is_identity(1));
        assert!(!pinned().is_identity(0));
    }

    #[test]
    fn keys_written_under_other_pins_are_hidden_but_can_be_remapped() {
        for (stored, db, key) in [
            ("b:1", 0, "b:1"),
            ("__slotmux:2:{0ays}a", 2, "a"),
            ("__slotmux:{gone}:0:b:1", 0, "b:1"),
            ("__slotmux:{bull}:0:z", 0, "z"),
            ("__slotmux:0:{0ays}a", 0, "a"),
            ("__slotmux:3:{0000}a", 3, "a"),
            ("__slotmux:1:{0ays}a", 1, "a"),
            ("aba:1", 0, "aba:1"),
        ] {
            assert_eq!(pinned().original(stored.as_bytes()), None);
            assert_eq!(parse_stored(stored.as_bytes()), Some((db, key.as_bytes())));
        }
    }

    #[test]
    fn names_that_no_mapping_writes_belong_to_no_database() {
        for stored in [
            "__slotmux:",
            "a:__slotmux:copy",
            "__slotmux:01:{0ays}a",
            "__slotmux:+1:{0ays}a",
            "__slotmux:4294967297:{0ays}a",
            "__slotmux:1:{zzzz}a",
            "__slotmux:1:{0a",
            "__slotmux:{}:0:a",
            "__slotmux:{bull}:0",
            "__slotmux:{bull}:0:b:__slotmux:copy",
        ] {
            assert_eq!(parse_stored(stored.as_bytes()), None, "{stored}");
        }
    }

    #[test]
    fn scan_patterns_are_narrow() {
        for (db, pattern, expected) in [
            (0, None, None),
            (0, Some("user:*"), Some("user:*")),
            (0, Some("b:*"), Some("__slotmux:{bull}:0:b:*")),
            (0, Some("b*"), Some("*b*")),
            (1, None, Some("__slotmux*:1:**")),
            (0, Some("abc:*"), Some("__slotmux:0:{????}abc:*")),
            (2, None, Some("__slotmux:{celery}:2:*")),
            (3, Some("a?"), Some("__slotmux:3:{????}a?")),
        ] {
            let narrowed = pinned().scan_pattern(db, pattern.map(str::as_bytes));
            assert_eq!(narrowed.as_deref(), expected.map(str::as_bytes));
        }
    }

    #[test]
    fn the_fingerprint_follows_the_mapping_and_not_the_order() {
        let of = |pins: &[Pin]| Names::new(pins.to_vec()).unwrap().fingerprint();
        let (first, second) = (pin("a", 0, &["x", "y"]), pin("b", 1, &[]));
        let both = of(&[first, second.clone()]);
        assert_eq!(both, "c44d40dbb44a3968");
        assert_eq!(both, of(&[second.clone(), pin("a", 0, &["y", "x"])]));
        for changed in [
            pin("c", 0, &["x", "y"]),
            pin("a", 2, &["x", "y"]),
            pin("a", 0, &["xy"]),
            pin("a", 0, &["x", "y*"]),
        ] {
            assert_ne!(both, of(&[changed, second.clone()]));
        }
    }

    proptest! {
        #![proptest_config(crate::keyspace::seeded(2000))]

        #[test]
        fn a_stored_name_maps_back_and_is_in_the_right_slot(db in 0..4_u32, key in "[ab:{}]{0,8}") {
            let (names, key) = (pinned(), key.as_bytes());
            let stored = names.stored(db, key);
            prop_assert_eq!(names.original(&stored), Some((db, key)));
            let slot = match names.place_of(db, key) {
                Some((pin, group)) => group.map_or(pin.slot(), |it| slot_of(it.name_in(key))),
                None => slot_of(key),
            };
            prop_assert_eq!(slot_of(&stored), slot);
        }

        #[test]
        fn a_start_that_decides_the_slot_does_so_for_every_key(
            db in 0..4_u32, start in "(ab|:|a)?[a:{}]{0,5}", rest in "[ab:{}]{0,3}",
        ) {
            let (names, key) = (pinned(), start.clone() + &rest);
            let slot = |key: &str| slot_of(&names.stored(db, key.as_bytes()));
            prop_assert!(!names.decides_slot(db, start.as_bytes()) || slot(&start) == slot(&key));
        }

        #[test]
        fn a_scan_pattern_loses_no_key(db in 0..4_u32, pattern in r"[ab:*?\[\\]{0,3}") {
            let (names, pattern) = (pinned(), pattern.as_bytes());
            let narrowed = names.scan_pattern(db, Some(pattern)).unwrap_or(b"*".to_vec());
            for key in ["", "a", "aa", "aab", "ab", "b", "b:", "b:a", ":", "*"].map(str::as_bytes) {
                prop_assert!(!key_matches(pattern, key) || key_matches(&narrowed, &names.stored(db, key)));
            }
        }
    }
}
