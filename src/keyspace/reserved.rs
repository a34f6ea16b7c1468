//! The names that slotmux keeps for itself.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::slot::has_byte;
use super::{Slot, tag_for_slot};

/// Clients can neither see nor use a name that contains this.
pub const RESERVED: &[u8] = b"__slotmux:";
/// Why such a name is refused. The prelude of scripts uses the same words.
pub const RESERVED_NAME: &str = "key names that contain '__slotmux:' are reserved";

#[inline(always)]
pub fn is_reserved(name: &[u8]) -> bool {
    // Few names have an `x`, and looking for one is much less work than a search.
    let has_x = |word: &[u8; 8]| has_byte(word, b'x');
    name.len() >= RESERVED.len()
        && (name.len() > 64 || name.as_chunks().0.iter().chain(name.last_chunk()).any(has_x))
        && contains_marker(name)
}

#[inline(never)]
fn contains_marker(name: &[u8]) -> bool {
    static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(RESERVED));
    FINDER.find(name).is_some()
}

/// A key in `slot` for slotmux's own use: `__slotmux:<purpose>:{T}<id>`.
///
/// `purpose` is a lower-case word, which sets the name apart from those of databases and pins.
pub fn own_key(slot: Slot, purpose: &str, id: &[u8]) -> Vec<u8> {
    debug_assert!(purpose.starts_with(|first: char| first.is_ascii_lowercase()));
    tagged_name(purpose, slot, id)
}

/// `__slotmux:<label>:{T}<rest>`. The tag precedes any brace in `rest`, so it decides the slot.
pub(super) fn tagged_name(label: &str, slot: Slot, rest: &[u8]) -> Vec<u8> {
    [RESERVED, label.as_bytes(), b":{", &tag_for_slot(slot), b"}", rest].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keyspace::{parse_stored, slot_of};

    #[test]
    fn the_marker_is_found_at_any_offset_of_any_length() {
        for before in 0..40 {
            for after in 0..40 {
                let around =
                    |middle| [&vec![b'_'; before][..], middle, &vec![b'x'; after]].concat();
                assert!(is_reserved(&around(RESERVED)));
                assert!(!is_reserved(&around(b"__slotmux")));
            }
        }
        assert!(!is_reserved(b""));
    }

    #[test]
    fn an_own_key_is_in_its_slot_and_belongs_to_no_database() {
        let slot = slot_of(b"a");
        let key = own_key(slot, "move", b"{other}7");
        assert_eq!(key, b"__slotmux:move:{0ays}{other}7");
        assert_eq!(slot_of(&key), slot);
        assert_eq!(parse_stored(&key), None);
    }
}
