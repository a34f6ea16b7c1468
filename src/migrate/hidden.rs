//! Finds the stored keys that the `keyspace` settings keep clients from seeing.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::Error;
use super::follow::ledger_of;
use super::report::{Key, keys};
use super::scan::{PAGE, Scan};
use crate::cluster::{Connection, Discovery, Gateway};
use crate::config::{KeyspaceSettings, Settings};
use crate::execute::wide::split_page;
use crate::fleet::{Home, Server, disagreement};
use crate::keyspace::parse_stored;

/// A check stops after about this many keys.
const KEYS_CHECKED: u64 = 1_000_000;
const PAGES_AT_START: usize = 200;
const PAUSE_AT_START: Duration = Duration::from_millis(10);
const DEADLINE_AT_START: Duration = Duration::from_secs(30);

pub async fn scan(gateway: &Rc<Gateway>, keyspace: &KeyspaceSettings) -> Result<Scan<Key>, Error> {
    let keyspace = keyspace.clone();
    Scan::start(gateway, move |_, name| if_hidden(&keyspace, name)).await
}

fn if_hidden(keyspace: &KeyspaceSettings, source: Bytes) -> Option<Key> {
    let (db, name) = parse_stored(&source)?;
    let is_hidden = db >= keyspace.databases || keyspace.names.original(&source).is_none();
    is_hidden.then(|| Key { db, name: source.slice_ref(name), source: source.clone() })
}

/// One line for each way in which the settings disagree with the cluster's keys or other proxies.
pub async fn problems(gateway: &Rc<Gateway>, settings: &Settings) -> Result<Vec<String>, Error> {
    let decisions = ledger_of(gateway).read_cluster().await.unwrap_or_default().decisions;
    let keyspace = &settings.keyspace;
    let own = match &settings.source {
        Some(url) => Home::Server(Server::new(url, String::new())),
        None => Home::Cluster(keyspace.layout()),
    };
    let home = decisions.resolve(&own);
    if *home != own {
        return Ok(vec![format!(
            "these settings are outdated: the proxies have switched to {home}"
        )]);
    }
    // Each key of a remap has two names until the end, of which one is hidden.
    if decisions.following.iter().chain(&decisions.untidy).any(|it| it.server().is_none()) {
        return Err(Error::Refused("a `remap --follow` has not ended".into()));
    }
    let mut scan = scan(gateway, keyspace).await?;
    let (mut by_pins, mut by_databases) = (None, None);
    let mut scope = String::new();
    while let Some(hidden) = scan.next(PAGE).await? {
        for key in hidden {
            let found = if key.db < keyspace.databases { &mut by_pins } else { &mut by_databases };
            found.get_or_insert((0, key)).0 += 1;
        }
        if scan.scanned >= KEYS_CHECKED {
            scope = format!(" of the first {}", scan.scanned);
            break;
        }
    }
    let causes = [
        (by_pins, "keyspace.pins", "`slotmux remap` moves them into sight"),
        (by_databases, "keyspace.databases", "raise it to see them"),
    ];
    let hidden = causes.into_iter().filter_map(|(found, setting, remedy)| {
        let (count, example) = found?;
        Some(format!("{setting} hides {}{scope}, such as {example}; {remedy}", keys(count)))
    });
    let disagreement = disagreement(&gateway.cluster.discovery, keyspace).await;
    Ok(hidden.chain(disagreement.ok().flatten()).collect())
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
            let page =
                connection.call(&["SCAN", &cursor.to_string(), "COUNT", &PAGE.to_string()]).await?;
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
