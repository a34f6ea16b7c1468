//! How proxies on one cluster notice that their `keyspace` settings differ.
//!
//! They share one sorted set. Its members name the settings in use, and each score is the time at
//! which that claim expires, by the node's clock. The set expires with its last claim.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Error;
use crate::cluster::Discovery;
use crate::config::KeyspaceSettings;
use crate::keyspace::{Slot, own_key};
use crate::resp::Protocol;

/// The first slot of whichever master owns it, where DBSIZE leaves out own keys exactly.
const SLOT: Slot = 0;
/// A claim outlasts this many of its proxy's periods.
const PERIODS_CLAIMED: u32 = 3;
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PERIOD: Duration = Duration::from_secs(10);
const STARTUP_PAUSE: Duration = Duration::from_millis(50);
const DEADLINE: Duration = Duration::from_secs(5);

/// Keeps this proxy's settings listed, and reports others in the log and the metrics. Also
/// warns, once, of keys that no settings can show.
pub async fn watch_other_proxies(discovery: Arc<Discovery>, keyspace: KeyspaceSettings) {
    let own = describe(&keyspace);
    let differing = discovery.metrics.gauge(
        "keyspace_mismatches",
        "Other sets of pins and databases that running proxies use on this cluster.",
    );
    while !discovery.view().is_ready {
        sleep(STARTUP_PAUSE).await;
    }
    let searcher = discovery.clone();
    tokio::task::spawn_local(async move {
        super::native_databases(&searcher).await.inspect(|problem| tracing::warn!("{problem}"))
    });
    let mut known = Vec::new();
    loop {
        let period = discovery.dialer().settings.refresh;
        let period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        let claim = Some(period * PERIODS_CLAIMED);
        if let Some(others) = exchange(&discovery, &own, claim).await
            && others != known
        {
            if others.is_empty() {
                tracing::info!("all running proxies have the same keyspace settings again");
            } else {
                tracing::warn!("{}", explain(&own, &others));
            }
            differing.set(others.len() as i64);
            known = others;
        }
        sleep(period.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
    }
}

/// Says so if a running proxy has other settings. Writes nothing.
pub async fn disagreement(
    discovery: &Discovery,
    keyspace: &KeyspaceSettings,
) -> Result<Option<String>, Error> {
    let own = describe(keyspace);
    let others = exchange(discovery, &own, None).await.ok_or(Error::UnknownProxies)?;
    Ok((!others.is_empty()).then(|| explain(&own, &others)))
}

fn describe(keyspace: &KeyspaceSettings) -> String {
    let (names, databases) = (&keyspace.names, keyspace.databases);
    format!("databases={databases} pins={} digest={}", names.pins().len(), names.fingerprint())
}

fn explain(own: &str, others: &[String]) -> String {
    format!(
        "running proxies have other keyspace settings, and so see other keys: \
         {others:?} there, {own:?} here"
    )
}

/// Lists `own` for the time of `claim`, and returns the other settings that are listed, sorted.
/// `None` if the list cannot be read.
async fn exchange(
    discovery: &Discovery,
    own: &str,
    claim: Option<Duration>,
) -> Option<Vec<String>> {
    let exchange = async {
        let (topology, dialer) = (discovery.view().topology.clone(), discovery.dialer());
        let range = topology.ranges.iter().find(|range| range.slots.contains(&SLOT))?;
        // On a shared connection, a write that the node pauses would hold up clients.
        let owner = &topology.nodes[range.owner];
        let (mut connection, _) = dialer.dial_member(owner, Protocol::Resp2).await.ok()?;
        let time = connection.call(&["TIME"]).await.ok()?;
        let mut parts = time.elements().filter_map(|part| part.as_integer());
        let millis = parts.next()?.checked_mul(1000)?.checked_add(parts.next()? / 1000)?;
        let key = String::from_utf8(own_key(SLOT, "keyspace", b"")).ok()?;
        let now = millis.to_string();
        if let Some(claim) = claim {
            let end = millis.saturating_add(claim.as_millis() as i64).to_string();
            let renewal: [&[&str]; 4] = [
                &["ZADD", &key, "GT", &end, own],
                &["PEXPIREAT", &key, &end, "NX"],
                &["PEXPIREAT", &key, &end, "GT"],
                &["ZREMRANGEBYSCORE", &key, "-inf", &now],
            ];
            // Errors are ignored: a proxy that may not write can still read what the others wrote.
            connection.call_all(renewal).await.ok()?;
        }
        let read = ["ZRANGE", &key, &now, "+inf", "BYSCORE", "LIMIT", "0", "16"];
        let members = connection.call(&read).await.ok()?.into_result().ok()?;
        let mut others: Vec<_> = members.elements().map(|member| member.text()).collect();
        others.retain(|settings| settings != own);
        others.sort();
        Some(others)
    };
    timeout(DEADLINE, exchange).await.ok()?
}
