//! The list of proxies: a sorted set of entries, each scored with the moment at which it lapses.

use std::time::Duration;

use serde::Serialize;

use super::records::{Moment, Problem, Records, after, command, key};

use super::home::Home;

const NAME: &str = "members";
/// No entry is written for longer, so the list may expire this long after its last renewal.
pub const LONGEST_TERM: Duration = Duration::from_secs(30);
pub const SHORTEST_TERM: Duration = Duration::from_secs(5);
/// The score of a proxy that has stopped.
pub const LEFT: Moment = 0;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Member {
    pub id: String,
    pub version: String,
    pub host: String,
    pub layout: String,
    /// Its `keyspace.atomic`.
    pub atomic: String,
    /// Missing if it is too old to switch.
    #[serde(skip)]
    pub home: Option<Home>,
}

impl Member {
    pub fn this_proxy(settings: &crate::config::Settings) -> Self {
        let (id, layout) =
            (crate::cluster::Identity::own().id.clone(), settings.keyspace.layout().to_string());
        let home = Some(Home::in_force(settings));
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Self {
            id,
            version: env!("CARGO_PKG_VERSION").into(),
            host: host.trim().into(),
            layout,
            atomic: settings.in_force.atomic.announced.to_string(),
            home,
        }
    }

    fn encode(&self) -> String {
        let Self { id, version, host, layout, atomic, home } = self;
        let home = serde_json::to_string(home).unwrap_or_default();
        format!(
            "id {id}\nversion {version}\nhost {host}\nlayout {layout}\nhome {home}\natomic {atomic}"
        )
    }

    /// Lines that a later release adds are passed over.
    fn decode(text: &str) -> Self {
        let field = |name| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            value.unwrap_or_default().to_owned()
        };
        let [id, version, host, layout, atomic] =
            ["id", "version", "host", "layout", "atomic"].map(field);
        Self { id, version, host, layout, atomic, home: serde_json::from_str(&field("home")).ok() }
    }
}

pub struct Entry {
    pub member: Member,
    pub end: Moment,
    text: Vec<u8>,
}

/// Up to `most` entries, those that lapse first.
pub async fn read(records: &Records, most: usize) -> Result<Vec<Entry>, Problem> {
    let entries = records.scored(NAME, &format!("0 {}", most - 1)).await?.into_iter();
    let entries = entries.map(|(text, end)| Entry {
        member: Member::decode(&text.text()),
        end: end as Moment,
        text: text.as_bytes().unwrap_or_default().into(),
    });
    Ok(entries.collect())
}

/// All whose entries have not lapsed.
pub async fn living(records: &Records) -> Result<Vec<Member>, Problem> {
    let range = format!("({} +inf BYSCORE", records.now().await?);
    let entries = records.scored(NAME, &range).await?;
    Ok(entries.iter().map(|(text, _)| Member::decode(&text.text())).collect())
}

/// Lapsed entries included.
pub async fn count(records: &Records) -> Result<usize, Problem> {
    Ok(records.call(&[command!["ZCARD", key(NAME)]]).await?.as_integer().unwrap_or(0) as usize)
}

/// Returns whether the entry was missing.
pub async fn write(records: &Records, member: &Member, end: Moment) -> Result<bool, Problem> {
    let (key, expiry) = (key(NAME), after(records.now().await?, LONGEST_TERM));
    let renewal =
        [command!["ZADD", key, end, &*member.encode()], command!["PEXPIREAT", key, expiry]];
    Ok(records.call(&renewal).await?.as_integer() == Some(1))
}

/// Writes those of the entries that are missing.
pub async fn restore(records: &Records, entries: &[Entry]) -> Result<(), Problem> {
    let (key, expiry) = (key(NAME), after(records.now().await?, LONGEST_TERM));
    let writes = entries.iter().map(|it| command!["ZADD", key, "NX", it.end, it.text]);
    records
        .call(&Vec::from_iter(writes.chain([command!["PEXPIREAT", key, expiry]])))
        .await
        .map(drop)
}

/// Returns whether the entry was still there. If its proxy lives after all, it writes it back.
pub async fn remove(records: &Records, entry: &Entry) -> Result<bool, Problem> {
    // The documented rights do not include ZREM, so the entry is first given a score of its own.
    let (key, mark) = (key(NAME), -fastrand::i64(1..1 << 50));
    let marking = command!["ZADD", key, "XX", "CH", mark, entry.text];
    let removal = command!["ZREMRANGEBYSCORE", key, mark, mark];
    Ok(records.call(&[marking, removal]).await?.as_integer() == Some(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_reads_back_and_may_have_further_lines() {
        let member = Member::this_proxy(&Default::default());
        assert_eq!(Member::decode(&member.encode()), member);
        assert_eq!(Member::decode(&format!("idle yes\n{}\nzone a", member.encode())), member);
    }
}
