//! Group patterns, such as `bull:*:`, whose star stands for the name of a key's group.

use std::fmt;
use std::str::FromStr;

use memchr::memmem;

use super::hash_tag;

/// Covers the keys that begin with `start`. The name after it runs up to `end`, or to the key's end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupPattern {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

impl GroupPattern {
    /// The group of a key that the pattern covers. The key is stored in the slot of this name.
    pub fn name_in<'a>(&self, key: &'a [u8]) -> &'a [u8] {
        let rest = &key[self.start.len()..];
        &rest[..self.end_in(rest).unwrap_or(rest.len())]
    }

    /// Whether all keys that begin with `start`, which the pattern covers, share a slot.
    pub fn decides_slot(&self, start: &[u8]) -> bool {
        let rest = &start[self.start.len()..];
        // The last bytes could be the beginning of `end`.
        let surely_name = &rest[..rest.len().saturating_sub(self.end.len().saturating_sub(1))];
        self.end_in(rest).is_some() || hash_tag(surely_name).is_some()
    }

    fn end_in(&self, rest: &[u8]) -> Option<usize> {
        match self.end[..] {
            [] => None,
            [byte] => memchr::memchr(byte, rest),
            _ => memmem::find(rest, &self.end),
        }
    }
}

impl FromStr for GroupPattern {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (start, end) = text.split_once('*').filter(|(_, end)| !end.contains('*')).ok_or(())?;
        Ok(Self { start: start.into(), end: end.into() })
    }
}

impl fmt::Display for GroupPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [start, end] = [&self.start, &self.end].map(|text| String::from_utf8_lossy(text));
        write!(out, "{start}*{end}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_ends_at_the_first_end_or_with_its_key() {
        for (pattern, key, name) in [
            ("bull:*:", "bull:mail:17:lock", "mail"),
            ("bull:*:", "bull:mail", "mail"),
            ("bull:*:", "bull::x", ""),
            ("lock:*", "lock:a:b", "a:b"),
            ("*::", "a:b::c", "a:b"),
        ] {
            let pattern: GroupPattern = pattern.parse().unwrap();
            assert_eq!(pattern.name_in(key.as_bytes()), name.as_bytes());
        }
    }
}
