//! Suggests the pin that would keep some keys in one slot.

use std::collections::BTreeSet;
use std::fmt;

use crate::keyspace::{Names, Pin};

/// Keys of more kinds than this are taken to have nothing in common.
const MOST_PREFIXES: usize = 4;
const LONGEST_PREFIX: usize = 32;

pub struct Suggestion {
    pin: Pin,
    /// The names of the pins that it takes in.
    replaces: Vec<String>,
}

/// `None` if the stored keys are in several databases, which no pin spans.
pub fn suggest_pin(names: &Names, keys: &[&[u8]]) -> Option<Suggestion> {
    let keys: Vec<_> = keys.iter().filter_map(|key| names.original(key)).collect();
    let database = keys.first()?.0;
    if keys.iter().any(|(db, _)| *db != database) {
        return None;
    }
    let unpinned = keys.iter().filter(|(db, key)| names.pin_of(*db, key).is_none());
    let mut prefixes: BTreeSet<_> = unpinned.map(|(_, key)| family_of(key)).collect();
    // A numbered database usually belongs to one application, so it is pinned whole more readily.
    if prefixes.len() > if database == 0 { MOST_PREFIXES } else { 1 } {
        prefixes = [&b""[..]].into();
    }
    let is_involved = |pin: &&Pin| {
        let overlaps = |own: &Vec<u8>| prefixes.iter().any(|prefix| own.starts_with(prefix));
        pin.database == database && pin.prefixes.iter().any(overlaps)
            || keys.iter().any(|(db, key)| names.pin_of(*db, key) == Some(pin))
    };
    let replaced: Vec<_> = names.pins().iter().filter(is_involved).collect();
    prefixes.extend(replaced.iter().flat_map(|pin| &pin.prefixes).map(Vec::as_slice));
    let mut prefixes: Vec<_> = prefixes.into_iter().map(Vec::from).collect();
    prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
    prefixes.retain(|prefix| !prefix.is_empty());
    let name = match replaced.first() {
        Some(pin) => pin.name.clone(),
        None => unused_name(names, database, &prefixes)?,
    };
    let replaces = replaced.iter().map(|pin| pin.name.clone()).collect();
    Some(Suggestion { pin: Pin { name, database, prefixes }, replaces })
}

/// What a key has in common with the others of its kind: its first segment, such as `bull:`.
/// It ends early at a wildcard of SORT, and at a byte that settings cannot hold.
fn family_of(key: &[u8]) -> &[u8] {
    let is_plain = |byte: &&u8| byte.is_ascii_graphic() && **byte != b'*';
    let plain = &key[..key.iter().take(LONGEST_PREFIX).take_while(is_plain).count()];
    plain.split_inclusive(|byte| b":_-./".contains(byte)).next().unwrap_or_default()
}

fn unused_name(names: &Names, database: u32, prefixes: &[Vec<u8>]) -> Option<String> {
    let letters = prefixes.iter().take(1).flatten().filter(|byte| byte.is_ascii_alphabetic());
    let mut stem: String = letters.take(LONGEST_PREFIX / 2).map(|byte| char::from(*byte)).collect();
    if stem.is_empty() {
        stem = format!("db{database}");
    }
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    let is_unused = |name: &String| names.pins().iter().all(|pin| pin.name != *name);
    std::iter::once(stem.clone()).chain(numbered).find(is_unused)
}

impl fmt::Display for Suggestion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "put {{name: {}", self.pin.name)?;
        if self.pin.database != 0 || self.pin.prefixes.is_empty() {
            write!(out, ", database: {}", self.pin.database)?;
        }
        if !self.pin.prefixes.is_empty() {
            let prefixes = self.pin.prefixes.iter().map(|prefix| String::from_utf8_lossy(prefix));
            write!(out, ", prefixes: {}", serde_json::Value::from_iter(prefixes))?;
        }
        write!(out, "}} in keyspace.pins")?;
        if !self.replaces.is_empty() {
            write!(out, " in place of {}", self.replaces.join(" and "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> Names {
        let pin = |name: &str, database, prefix: &str| Pin {
            name: name.into(),
            database,
            prefixes: vec![prefix.into()],
        };
        Names::new(vec![pin("rq", 0, "rq:"), pin("mail", 0, "job:mail:"), pin("bull", 3, "bull:")])
            .unwrap()
    }

    #[test]
    fn the_suggested_pin_is_valid_and_covers_the_keys() {
        for (db, keys, expected) in [
            (0, "lock:q:wait lock:q:active", r#"{name: lock, prefixes: ["lock:"]}"#),
            (0, "ids weight_*", r#"{name: ids, prefixes: ["ids","weight_"]}"#),
            (0, "bull:a bull:b", r#"{name: bull-2, prefixes: ["bull:"]}"#),
            (0, "rq:a lock:a", r#"{name: rq, prefixes: ["lock:","rq:"]} of rq"#),
            (0, "job:a job:b", r#"{name: mail, prefixes: ["job:"]} of mail"#),
            (0, "a b c d e", "{name: rq, database: 0} of rq and mail"),
            (1, "celery celery\x06\x163", r#"{name: celery, database: 1, prefixes: ["celery"]}"#),
            (1, "celery unacked", "{name: db1, database: 1}"),
            (1, "é:a é:b", "{name: db1, database: 1}"),
            (1, "\":a \":b", r#"{name: db1, database: 1, prefixes: ["\":"]}"#),
        ] {
            let names = names();
            let keys: Vec<_> = keys.split(' ').map(str::as_bytes).collect();
            let stored: Vec<_> = keys.iter().map(|key| names.stored(db, key)).collect();
            let suggestion =
                suggest_pin(&names, &stored.iter().map(|key| &**key).collect::<Vec<_>>()).unwrap();
            let text = suggestion.to_string().replace(" in keyspace.pins", "");
            assert_eq!(text.replace(" in place", ""), format!("put {expected}"));

            let mut pins = names.pins().to_vec();
            pins.retain(|pin| !suggestion.replaces.contains(&pin.name));
            pins.push(suggestion.pin.clone());
            let adopted = Names::new(pins).unwrap();
            assert!(keys.iter().all(|key| adopted.pin_of(db, key) == Some(&suggestion.pin)));
        }
    }

    #[test]
    fn no_pin_spans_databases() {
        assert!(suggest_pin(&names(), &[b"a", &names().stored(1, b"b")]).is_none());
    }
}
