//! A pin as it is written in the settings.

use std::fmt;

use crate::keyspace::Pin;

pub struct Entry<'a>(pub &'a Pin);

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
