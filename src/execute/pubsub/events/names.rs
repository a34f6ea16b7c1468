//! Keyspace notifications under the names that clients know and under those that nodes use.
//!
//! A node reports every key as one of database 0, by its stored name.

use bytes::Bytes;

use crate::execute::pubsub::topic::{Family, Message, Topic};
use crate::keyspace::{Names, literal_prefix};
use crate::resp::parse_integer;

/// Redis 8.8's notifications about hash fields, which are not mapped.
const FIELD_EVENTS: &[u8] = b"__subkey";
const NEW: &[u8] = b"new";
const RESTORE: &[u8] = b"restore";
const DEL: &[u8] = b"del";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    /// The key is in the channel, and the event is the payload.
    Keyspace,
    /// The event is in the channel, and the key is the payload.
    Keyevent,
}

impl Style {
    const ALL: [Self; 2] = [Self::Keyspace, Self::Keyevent];

    fn start(self) -> &'static [u8] {
        [b"__keyspace@", b"__keyevent@"][self as usize]
    }

    fn channel(self, db: u32, subject: &[u8]) -> Vec<u8> {
        [self.start(), itoa::Buffer::new().format(db).as_bytes(), b"__:", subject].concat()
    }

    /// The database's place in a channel or pattern, and what follows it.
    fn split(self, name: &[u8]) -> Option<(&[u8], &[u8])> {
        let rest = name.strip_prefix(self.start())?;
        let end = memchr::memmem::find(rest, b"__:")?;
        Some((&rest[..end], &rest[end + 3..]))
    }

    /// What follows the start of a node's own channel.
    fn subject(self, name: &[u8]) -> Option<&[u8]> {
        name.strip_prefix(self.start())?.strip_prefix(b"0__:")
    }
}

/// Whether a channel, or all that a pattern matches, is one that each node publishes on by itself.
pub fn is_node_local(name: &[u8]) -> bool {
    Style::ALL.iter().any(|style| style.subject(name).is_some()) || is_about_fields(name)
}

pub fn is_about_fields(name: &[u8]) -> bool {
    let kinds: [&[u8]; 4] = [b"space@", b"event@", b"spaceitem@", b"spaceevent@"];
    name.strip_prefix(FIELD_EVENTS).is_some_and(|it| kinds.iter().any(|kind| it.starts_with(kind)))
}

/// What to subscribe to on the nodes to hear each event of a client's topic once. It may let
/// others through.
pub fn sources_of(topic: &Topic, names: &Names) -> Vec<Topic> {
    let source = |style: Style| {
        let subject = match topic.family {
            Family::Channel => channel_subject(style, &topic.name, names),
            Family::Pattern => pattern_subject(style, &topic.name, names),
            Family::Shard => None,
        };
        Some(Topic { family: topic.family, name: style.channel(0, &subject?).into() })
    };
    let mut sources: Vec<_> = Style::ALL.into_iter().filter_map(source).collect();
    // MIGRATE gives `new` and `restore` on one node and `del` on another. Each tells of the others.
    let is_heard = |sources: &[Topic], action: &[u8]| {
        sources.iter().any(|source| source.covers(&Style::Keyevent.channel(0, action)))
    };
    if [NEW, RESTORE, DEL].iter().any(|action| is_heard(&sources, action)) {
        for action in [RESTORE, DEL] {
            if !is_heard(&sources, action) {
                sources.push(Topic::new(Family::Channel, &Style::Keyevent.channel(0, action)));
            }
        }
    }
    sources
}

fn channel_subject(style: Style, channel: &[u8], names: &Names) -> Option<Vec<u8>> {
    let (db, subject) = style.split(channel)?;
    let db = parse_database(db)?;
    Some(if style == Style::Keyspace { names.stored(db, subject).into() } else { subject.into() })
}

fn pattern_subject(style: Style, pattern: &[u8], names: &Names) -> Option<Vec<u8>> {
    let literal = literal_prefix(pattern);
    if !literal.starts_with(style.start()) && !style.start().starts_with(literal) {
        return None;
    }
    let everything = || b"*".to_vec();
    Some(match style.split(pattern).map(|(db, subject)| (db, parse_database(db), subject)) {
        Some((_, Some(db), subject)) if style == Style::Keyspace => {
            names.scan_pattern(db, Some(subject)).unwrap_or_else(everything)
        }
        Some((_, Some(_), subject)) => subject.into(),
        // The star can reach into the subject, and a stored name ends with its key.
        Some((b"*", _, subject)) => [b"*", subject].concat(),
        _ => everything(),
    })
}

fn parse_database(digits: &[u8]) -> Option<u32> {
    parse_integer(digits)?.try_into().ok()
}

/// An event of a key that clients can see.
pub struct Event {
    pub stored_key: Bytes,
    /// Such as `set` or `expired`.
    pub action: Bytes,
    /// As clients know it.
    pub channel: Vec<u8>,
    pub payload: Bytes,
}

impl Event {
    pub fn parse(message: &Message, names: &Names) -> Option<Self> {
        let (style, subject) =
            Style::ALL.into_iter().find_map(|it| Some((it, it.subject(&message.channel)?)))?;
        let (subject, payload) = (message.channel.slice_ref(subject), message.payload.clone());
        let (stored_key, action) =
            if style == Style::Keyspace { (subject, payload) } else { (payload, subject) };
        let (db, key) = names.original(&stored_key)?;
        let (channel, payload) = match style {
            Style::Keyspace => (style.channel(db, key), action.clone()),
            Style::Keyevent => (style.channel(db, &action), stored_key.slice_ref(key)),
        };
        Some(Self { stored_key, action, channel, payload })
    }

    pub fn is_new(&self) -> bool {
        self.action == NEW
    }

    pub fn is_restore(&self) -> bool {
        self.action == RESTORE
    }

    pub fn is_del(&self) -> bool {
        self.action == DEL
    }

    pub fn concerns(&self, topic: &Topic) -> bool {
        topic.covers(&self.channel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keyspace::{Pin, glob_matches};

    fn names() -> Names {
        let pin = Pin { name: "jobs".into(), prefixes: vec![b"b:".to_vec()], ..Pin::default() };
        Names::new(vec![pin]).unwrap()
    }

    #[test]
    fn sources_are_narrow() {
        for (pattern, expected) in [
            ("news.*", &[][..]),
            ("__keyevent@*__:expired", &["__keyevent@0__:*expired"]),
            ("__keyspace@0__:user:*", &["__keyspace@0__:user:*"]),
            ("__keyspace@3__:a*", &["__keyspace@0__:__slotmux:3:{????}a*"]),
            ("__key*", &["__keyspace@0__:*", "__keyevent@0__:*"]),
        ] {
            let sources = sources_of(&Topic::new(Family::Pattern, pattern.as_bytes()), &names());
            assert_eq!(sources.iter().map(|it| &it.name).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn each_event_that_a_pattern_matches_comes_from_exactly_one_source() {
        let starts = ["*", "__key*@", "__keyspace@", "__keyevent@", "_?keyspace@"];
        let middles = ["", "0__:", "1__:", "*__:", "?__:", "[01]__:", "1*__:"];
        let ends = ["", "*", "a", "b:*", "b*", "*a", "set", "s?t"];
        let patterns = starts.map(|it| middles.map(|mid| ends.map(|end| [it, mid, end].concat())));
        for pattern in patterns.as_flattened().as_flattened() {
            let topic = Topic::new(Family::Pattern, pattern.as_bytes());
            let sources = sources_of(&topic, &names());
            for (db, key) in [(0, "a"), (0, "b:a"), (0, ""), (1, "a"), (1, "x__:a"), (10, "b:")] {
                let stored = names().stored(db, key.as_bytes());
                for (channel, payload) in [
                    (Style::Keyspace.channel(0, &stored), b"set".to_vec()),
                    (Style::Keyevent.channel(0, b"set"), stored.to_vec()),
                ] {
                    let heard =
                        sources.iter().filter(|it| glob_matches(&it.name, &channel)).count();
                    let (channel, payload) = (channel.into(), payload.into());
                    let message = Message { topic: topic.clone(), channel, payload };
                    let event = Event::parse(&message, &names()).unwrap();
                    assert!(heard == 1 || !event.concerns(&topic), "{pattern} on {key} in {db}");
                }
            }
        }
    }
}
