//! The kinds of value that keys take: numbers, sizes, durations, addresses, passwords.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use rustls::pki_types::ServerName;
use tracing::Level;

use super::address::parse_local;
use super::error::Mistake;
use super::yaml::{Value, Yaml};
use super::{Address, ListenAddress, Secret};
use crate::keyspace::{Coverage, GroupPattern, Pin};

/// Far beyond any use, and short enough to add to an `Instant` without overflow.
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

impl Yaml {
    /// The text exactly as written.
    pub fn text(&self) -> Result<&str, Mistake> {
        match &self.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.expected("text, in quotes if it has punctuation")),
        }
    }

    pub fn path(&self) -> Result<PathBuf, Mistake> {
        self.text().map(PathBuf::from)
    }

    pub fn is(&self, word: &str) -> bool {
        self.text().is_ok_and(|text| text.trim().eq_ignore_ascii_case(word))
    }

    pub fn choice<T: ValueEnum>(&self) -> Result<T, Mistake> {
        let words = T::value_variants().iter().filter_map(T::to_possible_value);
        let words: Vec<_> = words.map(|word| word.get_name().to_owned()).collect();
        self.scalar(&format!("one of {}", words.join(", ")), |text| T::from_str(text, false).ok())
    }

    pub fn log_level(&self) -> Result<Level, Mistake> {
        // `Level` would also take a number.
        self.scalar("one of error, warn, info, debug, trace", |text| {
            text.parse().ok().filter(|level: &Level| self.is(level.as_str()))
        })
    }

    pub fn boolean(&self) -> Result<bool, Mistake> {
        self.scalar("true or false", |text| match text {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Result<T, Mistake>
    where
        T: FromStr + PartialOrd + Display,
    {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.scalar(&expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    pub fn auto_or_count(&self, most: usize) -> Result<Option<usize>, Mistake> {
        if self.is("auto") {
            return Ok(None);
        }
        let expected = |_| self.expected(&format!("auto or a whole number from 1 to {most}"));
        self.number(1..=most).map(Some).map_err(expected)
    }

    pub fn duration(&self) -> Result<Duration, Mistake> {
        self.scalar("a duration with a unit, such as 250ms or 10s, of at most a year", |text| {
            humantime::parse_duration(text).ok().filter(|&time| time <= LONGEST_DURATION)
        })
    }

    /// A duration that a timer can run on.
    pub fn positive_duration(&self) -> Result<Duration, Mistake> {
        let long_enough = Some(self.duration()?).filter(|time| time.as_millis() > 0);
        long_enough.ok_or_else(|| self.expected("a duration of at least 1ms"))
    }

    /// A duration that a worker may spend asleep.
    pub fn short_duration(&self) -> Result<Duration, Mistake> {
        let short_enough = Some(self.duration()?).filter(|time| *time <= Duration::from_millis(2));
        short_enough.ok_or_else(|| self.expected("a duration of at most 2ms, such as 200us"))
    }

    /// A number of bytes, with the units of redis.conf.
    pub fn size(&self) -> Result<usize, Mistake> {
        self.scalar("a whole size above zero, such as 4096, 512kb, 64mb or 1gb", |text| {
            let digits = text.trim_end_matches(char::is_alphabetic);
            let unit = match &text[digits.len()..] {
                "" | "b" => 1,
                "k" => 1_000,
                "m" => 1_000_000,
                "g" => 1_000_000_000,
                "kb" | "kib" => 1 << 10,
                "mb" | "mib" => 1 << 20,
                "gb" | "gib" => 1 << 30,
                _ => return None,
            };
            let count: usize = digits.trim_end().parse().ok()?;
            count.checked_mul(unit).filter(|&bytes| bytes > 0)
        })
    }

    pub fn file_mode(&self) -> Result<u32, Mistake> {
        self.scalar("octal permissions such as 0660", |text| {
            let digits = text.strip_prefix("0o").unwrap_or(text);
            u32::from_str_radix(digits, 8).ok().filter(|&mode| mode <= 0o777)
        })
    }

    pub fn password(&self) -> Result<Secret, Mistake> {
        Ok(Secret::Inline(self.text()?.into()))
    }

    pub fn password_file(&self) -> Result<Secret, Mistake> {
        let secret = Secret::File(self.path()?);
        secret.read().map_err(|error| self.mistake(error.to_string()))?;
        Ok(secret)
    }

    pub fn server_name(&self) -> Result<String, Mistake> {
        self.scalar("a host name or an IP address, without a port", |text| {
            ServerName::try_from(text).is_ok().then(|| text.to_owned())
        })
    }

    pub fn byte_strings(&self) -> Result<Vec<Vec<u8>>, Mistake> {
        let bytes = |item: &Yaml| match item.text()? {
            "" => Err(item.expected("some text")),
            text => Ok(text.into()),
        };
        self.items().iter().map(bytes).collect()
    }

    /// The parts of one text or a list of them, split at commas, each with the node that holds it.
    pub fn comma_separated(&self) -> Result<Vec<(&Yaml, &str)>, Mistake> {
        let mut parts = Vec::new();
        for item in self.items() {
            let texts = item.text()?.split(',').map(str::trim);
            parts.extend(texts.filter(|text| !text.is_empty()).map(|text| (item, text)));
        }
        Ok(parts)
    }

    /// A subcommand may be written as in an ACL, `config|set`, or as it is sent.
    pub fn command_rules(&self) -> Result<Vec<String>, Mistake> {
        const EXPECTED: &str =
            "a command, a subcommand such as config|set, or a category such as @admin";
        let rule = |(item, text): (&Yaml, &str)| {
            let words: Vec<_> = text.split(['|', ' ']).filter(|word| !word.is_empty()).collect();
            let is_name = |word: &str| {
                word.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
                    && word.chars().all(|it| it.is_ascii_alphanumeric() || "_-.:".contains(it))
            };
            let is_valid = match words[..] {
                [name] => is_name(name.strip_prefix('@').unwrap_or(name)),
                [family, name] => is_name(family) && is_name(name),
                _ => false,
            };
            let rule = is_valid.then(|| words.join("|").to_ascii_lowercase());
            rule.ok_or_else(|| item.expected(EXPECTED))
        };
        self.comma_separated()?.into_iter().map(rule).collect()
    }

    pub fn listen_addresses(&self) -> Result<Vec<ListenAddress>, Mistake> {
        const EXPECTED: &str = "ip:port, localhost:port, a port or unix:/path";
        let parts = self.comma_separated()?;
        if parts.is_empty() {
            return Err(self.mistake(format!("expected at least one {EXPECTED}")));
        }
        let parse = |(item, text): (&Yaml, &str)| {
            ListenAddress::parse(text).ok_or_else(|| item.expected(EXPECTED))
        };
        parts.into_iter().map(parse).collect()
    }

    pub fn admin_address(&self) -> Result<Option<SocketAddr>, Mistake> {
        self.scalar("ip:port, localhost:port, a port or off", |text| match text {
            "off" | "false" => Some(None),
            _ => parse_local(text).map(Some),
        })
    }

    pub fn address_map(&self) -> Result<HashMap<Address, Address>, Mistake> {
        let address = |node: &Yaml| node.text()?.parse().map_err(|_| node.expected("host:port"));
        let mut map = HashMap::new();
        for [announced, reachable] in self.entries()? {
            if map.insert(address(announced)?, address(reachable)?).is_some() {
                return Err(announced.mistake("expected each announced address once"));
            }
        }
        Ok(map)
    }

    pub fn pin(&self) -> Result<Pin, Mistake> {
        let (mut name, mut database, mut prefixes, mut groups) = (None, None, None, None);
        for [field, value] in self.entries()? {
            let repeated = match field.text()? {
                "name" => name.replace(value.text()?).is_some(),
                "database" => database.replace(value.number(0..=u32::MAX)?).is_some(),
                "prefixes" => prefixes.replace(value.byte_strings()?).is_some(),
                "groups" => groups.replace(value.group_patterns()?).is_some(),
                _ => return Err(field.expected("one of name, database, prefixes, groups")),
            };
            if repeated {
                return Err(field.mistake("expected each key of a pin once"));
            }
        }
        Ok(Pin {
            name: name.ok_or_else(|| self.mistake("expected a name for the pin"))?.to_owned(),
            database: database.unwrap_or(0),
            prefixes: prefixes.unwrap_or_default(),
            groups: groups.unwrap_or_default(),
        })
    }

    pub fn coverage(&self) -> Result<Coverage, Mistake> {
        const EXPECTED: &str = "all, or a list such as [{prefixes: [\"account:\"]}, {database: 2}]";
        if let Ok(false) = self.boolean() {
            return Ok(Coverage::default());
        } else if self.text().is_ok() {
            return self.scalar(EXPECTED, |text| (text == "all").then_some(Coverage::ALL));
        }
        let mut covered = Vec::new();
        for item in self.items() {
            let (mut database, mut prefixes) = (None, None);
            for [field, value] in item.entries().map_err(|_| item.expected(EXPECTED))? {
                let repeated = match field.text()? {
                    "database" => database.replace(value.number(0..=u32::MAX)?).is_some(),
                    "prefixes" => prefixes.replace(value.byte_strings()?).is_some(),
                    _ => return Err(field.expected("one of database, prefixes")),
                };
                if repeated {
                    return Err(field.mistake("expected each key of an entry once"));
                }
            }
            // A slip must not cover a whole database.
            if prefixes.as_ref().map_or(database.is_none(), Vec::is_empty) {
                return Err(item.mistake("expected a database, or at least one prefix"));
            }
            let prefixes = prefixes.unwrap_or_else(|| vec![Vec::new()]);
            // It would cover nothing, and transactions would silently not be atomic.
            if prefixes.iter().any(|prefix| prefix.ends_with(b"*")) {
                return Err(item.mistake("expected prefixes, which are not globs; leave the * out"));
            }
            covered.extend(prefixes.into_iter().map(|prefix| (database.unwrap_or(0), prefix)));
        }
        Ok(Coverage::of(covered))
    }

    fn group_patterns(&self) -> Result<Vec<GroupPattern>, Mistake> {
        const EXPECTED: &str = "a group pattern with exactly one `*`, such as \"bull:*:\"";
        // Without one, the pin would take its whole database.
        if self.items().is_empty() {
            return Err(self.mistake(format!("expected {EXPECTED}")));
        }
        let parse = |item: &Yaml| {
            let text = item.text()?;
            text.parse().map_err(|()| item.mistake(format!("expected {EXPECTED}, found {text:?}")))
        };
        self.items().iter().map(parse).collect()
    }

    /// `parse` gets the text trimmed and in lower case.
    fn scalar<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Mistake> {
        let parsed = self.text().ok().and_then(|text| parse(&text.trim().to_ascii_lowercase()));
        parsed.ok_or_else(|| self.expected(expected))
    }

    /// Repeats only a single word: a URL, or lines that ran together, may hold a password.
    fn expected(&self, what: &str) -> Mistake {
        let plain = |letter: char| letter.is_alphanumeric() || "._-".contains(letter);
        self.mistake(match &self.value {
            Value::Text(text) if text.chars().all(plain) => {
                format!("expected {what}, found {text:?}")
            }
            Value::Text(_) => format!("expected {what}"),
            Value::Null => format!("expected {what}, found nothing"),
            Value::List(_) => format!("expected {what}, found a list"),
            Value::Map(_) => format!("expected {what}, found `key: value`"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(text: &str) -> Yaml {
        Value::Text(text.into()).into()
    }

    #[test]
    fn sizes_follow_redis_conf() {
        for (text, bytes) in [
            ("100", 100),
            ("1k", 1000),
            ("1kb", 1024),
            ("2M", 2_000_000),
            ("2 MB", 2 << 20),
            ("1g", 1_000_000_000),
            ("1GiB", 1 << 30),
        ] {
            assert_eq!(node(text).size().ok(), Some(bytes), "{text}");
        }
        for text in ["", "mb", "0", "-1", "1.5gb", "1,024", "1é", "99999999999999gb"] {
            assert!(node(text).size().is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit_in_any_case() {
        for (text, millis) in [("0", 0), ("250MS", 250), ("1.5s", 1500), ("1M 30S", 90_000)] {
            assert_eq!(node(text).duration().ok(), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "10", "-1s", "2years", "99999999999999999999s"] {
            assert!(node(text).duration().is_err(), "{text}");
        }
    }

    #[test]
    fn modes_are_octal_however_they_are_written() {
        for text in ["640", "0640", "0o640"] {
            assert_eq!(node(text).file_mode().ok(), Some(0o640));
        }
        assert!(node("0680").file_mode().is_err());
        assert!(node("1777").file_mode().is_err());
    }
}
