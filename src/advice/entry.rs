//! A pin as it is written in the settings, and as the entry of `keyspace.atomic` for the same keys.

use std::fmt;

use crate::keyspace::Pin;

pub struct Entry<'a>(pub &'a Pin);

pub struct AtomicEntry<'a>(pub &'a Pin);

impl fmt::Display for AtomicEntry<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefixes = Vec::from_iter(self.0.starts().map(String::from_utf8_lossy));
        match (self.0.database, prefixes.iter().any(|it| it.is_empty())) {
            (database, true) => write!(out, "{{database: {database}}}"),
            (0, false) => write!(out, "{{prefixes: {}}}", serde_json::json!(prefixes)),
            (database, false) => {
                write!(out, "{{database: {database}, prefixes: {}}}", serde_json::json!(prefixes))
            }
        }
    }
}

impl fmt::Display for Entry<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pin { name, database, prefixes, groups } = self.0;
        write!(out, "{{name: {name}")?;
        if *database != 0 || prefixes.is_empty() && groups.is_empty() {
            write!(out, ", database: {database}")?;
        }
        let prefixes = prefixes.iter().map(|prefix| String::from_utf8_lossy(prefix).into_owned());
        let lists = [Vec::from_iter(prefixes), groups.iter().map(ToString::to_string).collect()];
        for (key, list) in ["prefixes", "groups"].into_iter().zip(lists) {
            if !list.is_empty() {
                write!(out, ", {key}: {}", serde_json::Value::from(list))?;
            }
        }
        write!(out, "}}")
    }
}
