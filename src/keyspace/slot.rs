//! From a key to its hash slot, and from a slot to a hash tag that lands on it.

use std::sync::LazyLock;

use crc16::{State, XMODEM};
use memchr::memchr;

pub type Slot = u16;

pub const SLOT_COUNT: usize = 16384;

const SLOT_MASK: u16 = SLOT_COUNT as u16 - 1;

/// The slot of `key`: the CRC16 of its hash tag, or of the whole key when it has none.
///
/// Every request comes here, so the hash is written out. That takes less than half the instructions
/// of a search for the tag followed by the `crc16` crate.
#[inline]
pub fn slot_of(key: &[u8]) -> Slot {
    // Most keys have no tag, so one pass both hashes and watches for a brace.
    let crc = crc_of(key, true).or_else(|| crc_of_braced(key));
    crc.unwrap_or_default() & SLOT_MASK
}

/// The first four-character string over `0-9a-z` that hashes to `slot`.
///
/// Stored names contain it, so it must never change.
pub fn tag_for_slot(slot: Slot) -> [u8; 4] {
    static TAGS: LazyLock<Vec<[u8; 4]>> = LazyLock::new(first_tags);
    TAGS[usize::from(slot & SLOT_MASK)]
}

fn first_tags() -> Vec<[u8; 4]> {
    const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
    const UNSET: [u8; 4] = [0; 4];
    let mut tags = vec![UNSET; SLOT_COUNT];
    let mut missing = SLOT_COUNT;
    for number in 0..36_usize.pow(4) {
        let tag = [36 * 36 * 36, 36 * 36, 36, 1].map(|place| ALPHABET[number / place % 36]);
        let entry = &mut tags[usize::from(State::<XMODEM>::calculate(&tag) & SLOT_MASK)];
        if *entry == UNSET {
            *entry = tag;
            missing -= 1;
            if missing == 0 {
                break;
            }
        }
    }
    tags
}

#[inline(never)]
fn crc_of_braced(key: &[u8]) -> Option<u16> {
    crc_of(hash_tag(key).unwrap_or(key), false)
}

/// The bytes between the first `{` and the next `}`, if there are any.
pub fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let inside = &key[memchr(b'{', key)? + 1..];
    Some(&inside[..memchr(b'}', inside)?]).filter(|tag| !tag.is_empty())
}

#[inline]
pub(super) fn has_byte(word: &[u8; 8], wanted: u8) -> bool {
    // Without an early end, this becomes one comparison of vectors.
    word.iter().fold(false, |found, byte| found | (*byte == wanted))
}

/// `None` if it `stops_at_brace` and meets one.
#[inline(always)]
fn crc_of(bytes: &[u8], stops_at_brace: bool) -> Option<u16> {
    let ((words, tail), mut crc) = (bytes.as_chunks::<8>(), 0);
    let entry = |zeros: usize, byte: u8| CRC_TABLES[zeros][usize::from(byte)];
    // A word takes lookups that do not wait for each other, unlike those of eight single bytes.
    for word in words {
        let own = (0..8).fold(0, |sum, place| sum ^ entry(7 - place, word[place]));
        if stops_at_brace && own & BRACES != 0 {
            return None;
        }
        crc = (own ^ entry(7, (crc >> 8) as u8) ^ entry(6, crc as u8)) as u16;
    }
    for &byte in tail {
        if stops_at_brace && byte == b'{' {
            return None;
        }
        crc = (crc << 8) ^ entry(0, (crc >> 8) as u8 ^ byte) as u16;
    }
    Some(crc)
}

/// Set in the entries for `{`. Each table has its own bit, so two braces cannot cancel out.
const BRACES: u32 = 0xff << 16;

/// The low half of `CRC_TABLES[n][b]` is the CRC of the byte `b` followed by `n` zero bytes.
static CRC_TABLES: [[u32; 256]; 8] = {
    const POLYNOMIAL: u16 = 0x1021;
    let mut tables = [[0; 256]; 8];
    let mut byte = 0;
    while byte < 256 {
        let mut crc = (byte as u16) << 8;
        let mut bit = 0;
        while bit < 64 {
            crc = (crc << 1) ^ ((crc >> 15) * POLYNOMIAL);
            let brace = if byte == b'{' as usize { 1 << (16 + bit / 8) } else { 0 };
            tables[bit / 8][byte] = crc as u32 | brace;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn reference_slot(hashed: &[u8]) -> Slot {
        State::<XMODEM>::calculate(hashed) % 16384
    }

    #[test]
    fn slots_are_the_ones_a_server_reports() {
        assert_eq!(slot_of(b""), 0);
        assert_eq!(slot_of(b"foo"), 12182);
        assert_eq!(slot_of(b"123456789"), 0x31c3);
    }

    #[test]
    fn only_the_first_non_empty_braces_are_a_tag() {
        for (key, hashed) in [
            ("{user}:name", "user"),
            ("a long prefix before {user}", "user"),
            ("a{b}{c}", "b"),
            ("a{{b}}", "{b"),
            ("}{b}", "b"),
            ("a{}{b}", "a{}{b}"),
            ("never{closed", "never{closed"),
        ] {
            assert_eq!(slot_of(key.as_bytes()), reference_slot(hashed.as_bytes()), "{key}");
        }
    }

    #[test]
    fn every_slot_has_a_tag() {
        for slot in 0..SLOT_COUNT as Slot {
            let tag = tag_for_slot(slot);
            assert!(tag.iter().all(u8::is_ascii_alphanumeric), "{slot}");
            assert_eq!(reference_slot(&tag), slot);
        }
        assert_eq!(&tag_for_slot(slot_of(b"0000")), b"0000");
        assert_eq!(&tag_for_slot(slot_of(b"a")), b"0ays");
    }

    proptest! {
        #![proptest_config(crate::keyspace::seeded(2000))]

        #[test]
        fn any_key_hashes_as_the_reference_does(
            key in vec(prop_oneof![20 => any::<u8>(), 1 => Just(b'{'), 1 => Just(b'}')], 0..48)
        ) {
            prop_assert_eq!(slot_of(&key), reference_slot(hash_tag(&key).unwrap_or(&key)));
        }
    }
}
