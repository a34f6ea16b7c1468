//! Finds keys in the nodes' own databases other than 0, which Valkey's `cluster-databases` allows.
//! The proxy keeps all of its databases in the nodes' database 0, and never selects another.

use std::collections::BTreeMap;
use std::time::Duration;

use super::report::keys;
use super::standalone::database_sizes;
use crate::cluster::{Connection, DialError, Discovery};

const DEADLINE: Duration = Duration::from_secs(10);
const DATABASES_NAMED: usize = 16;
/// How many databases are looked into one by one, where INFO is denied.
const DATABASES_TRIED: u32 = 10_000;

/// Says which of those databases have keys, and what to do. A master that does not answer is left
/// out: the callers report that themselves.
pub async fn native_databases(discovery: &Discovery) -> Option<String> {
    let (topology, dialer) = (discovery.view().topology.clone(), discovery.dialer());
    let answers = dialer.visit(topology.owners(), DEADLINE, async |it, _| sizes_on(it).await).await;
    let mut sizes = BTreeMap::<u32, u64>::new();
    for (db, size) in answers.into_iter().flatten().flatten() {
        let total = sizes.entry(db).or_default();
        *total = total.saturating_add(size);
    }
    sizes.retain(|db, size| *db > 0 && *size > 0);
    let first = *sizes.keys().next()?;
    let named = sizes.iter().map(|(db, size)| format!("{} in database {db}", keys(*size)));
    let mut named: Vec<_> = named.take(DATABASES_NAMED).collect();
    named.extend((sizes.len() > named.len()).then(|| "and more".into()));
    Some(format!(
        "the nodes' own databases (cluster-databases) hold keys that the proxy's clients cannot \
         see: {}; copy them with `slotmux import MASTER --database {first} --apply` for each \
         master and database, then empty those databases on the masters",
        named.join(", ")
    ))
}

async fn sizes_on(mut connection: Connection) -> Result<Vec<(u32, u64)>, DialError> {
    if let Ok(info) = connection.call(&["INFO", "keyspace"]).await?.into_result() {
        return Ok(database_sizes(&info.text()));
    }
    let mut sizes = Vec::new();
    for db in 1..DATABASES_TRIED {
        let [selected, size] =
            connection.call_all([&["SELECT", &db.to_string()], &["DBSIZE"]]).await?;
        let Some(size) = size.as_integer().filter(|_| !selected.is_error()) else { break };
        sizes.push((db, size.unsigned_abs()));
    }
    Ok(sizes)
}
