//! Finds the stored keys that the `keyspace` settings keep clients from seeing.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::Error;
use super::report::Key;
use crate::cluster::{Connection, Discovery, Gateway, Node, Query, Survey};
use crate::config::KeyspaceSettings;
use crate::execute::wide::split_page;
use crate::keyspace::parse_stored;

pub const SCAN_COUNT: &str = "1000";
const PAGES_AT_START: usize = 200;
const PAUSE_AT_START: Duration = Duration::from_millis(10);
const DEADLINE_AT_START: Duration = Duration::from_secs(30);

/// A scan of all masters, which take turns so that one cut short has still sampled each.
pub struct HiddenKeys<'a> {
    gateway: &'a Rc<Gateway>,
    keyspace: &'a KeyspaceSettings,
    layout: (u64, Vec<String>),
    cursors: VecDeque<(Rc<Node>, u64)>,
    /// The keys on all masters at the start.
    pub total: u64,
    pub scanned: u64,
}

impl<'a> HiddenKeys<'a> {
    pub async fn start(
        gateway: &'a Rc<Gateway>,
        keyspace: &'a KeyspaceSettings,
    ) -> Result<Self, Error> {
        let survey = gateway.cluster.survey().await?;
        let mut total = 0;
        for master in &survey.masters {
            let size = gateway.try_ask(master, &Query::read(&["DBSIZE"])).await?;
            total += size.as_integer().unwrap_or(0).unsigned_abs();
        }
        let layout = layout_of(&survey);
        let cursors = survey.masters.into_iter().map(|master| (master, 0)).collect();
        Ok(Self { gateway, keyspace, layout, cursors, total, scanned: 0 })
    }

    /// The hidden keys of the next page, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<Key>>, Error> {
        let Some((master, cursor)) = self.cursors.pop_front() else { return Ok(None) };
        let scan = Query::read(&["SCAN", &cursor.to_string(), "COUNT", SCAN_COUNT]);
        let (cursor, names) = split_page(self.gateway.try_ask(&master, &scan).await?)?;
        self.cursors.extend((cursor != 0).then_some((master, cursor)));
        self.scanned += names.len() as u64;
        Ok(Some(names.into_iter().filter_map(|name| if_hidden(self.keyspace, name)).collect()))
    }

    /// Fails if keys may have escaped the scan by moving to a master that it had finished with.
    pub async fn confirm(&self) -> Result<(), Error> {
        let survey = self.gateway.cluster.survey().await?;
        if survey.is_migrating || layout_of(&survey) != self.layout {
            return Err(Error::Resharded);
        }
        Ok(())
    }
}

fn if_hidden(keyspace: &KeyspaceSettings, source: Bytes) -> Option<Key> {
    let (db, name) = parse_stored(&source)?;
    let is_hidden = db >= keyspace.databases || keyspace.names.original(&source).is_none();
    is_hidden.then(|| Key { db, name: source.slice_ref(name), source: source.clone() })
}

/// The warning for a proxy that starts with pins, which may be new. Many proxies can start at once,
/// so this stops at the first hidden key, and is slow about it.
pub async fn hidden_by_pins(discovery: &Discovery, keyspace: &KeyspaceSettings) -> Option<String> {
    keyspace.names.pins().first()?;
    let (topology, dialer) = (discovery.view().topology.clone(), discovery.dialer());
    let pages = PAGES_AT_START.div_ceil(topology.owners().count().max(1));
    let search = async |mut connection: Connection, _| {
        let mut cursor = 0;
        for _ in 0..pages {
            let page = connection.call(&["SCAN", &cursor.to_string(), "COUNT", SCAN_COUNT]).await?;
            let Ok((next, names)) = split_page(page) else { break };
            let mut hidden = names.into_iter().filter_map(|name| if_hidden(keyspace, name));
            match hidden.find(|key| key.db < keyspace.databases) {
                None if next != 0 => cursor = next,
                found => return Ok(found),
            }
            sleep(PAUSE_AT_START).await;
        }
        Ok(None)
    };
    let found = dialer.visit(topology.owners(), DEADLINE_AT_START, search).await;
    let example = found.into_iter().flatten().flatten().next()?;
    Some(format!(
        "keyspace.pins hides keys that were written under other pins, such as {example}; \
         `slotmux remap` moves them into sight"
    ))
}

/// A restart voids a cursor as surely as a failover does.
fn layout_of(survey: &Survey) -> (u64, Vec<String>) {
    (survey.layout, survey.masters.iter().map(|master| master.run_id()).collect())
}
