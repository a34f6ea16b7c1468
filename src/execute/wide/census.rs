//! DBSIZE and RANDOMKEY. A node counts the keys of all databases and slotmux's own together.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::scan::{database_page, split_page};
use super::{Context, inspector, visible};
use crate::cluster::{Node, Unit};
use crate::resp::Reply;

/// A master with at most this many keys has them all listed.
const LISTED: u64 = 2000;
/// How many keys are drawn from a larger one.
const DRAWN: usize = 500;
/// How many keys of a master's lowest slot are searched for slotmux's own.
const HARBOUR_KEYS: &str = "10000";
/// How many keys RANDOMKEY draws before it takes its database to be sparse, and scans.
const RANDOM_DRAWS: usize = 32;

/// The keys of one master.
#[derive(Default)]
pub struct Census {
    /// How many each database has; estimated if the master is large and has several in use.
    pub databases: BTreeMap<u32, f64>,
    /// How many of slotmux's own are known of.
    pub own: u64,
}

/// `total` is the master's own count.
pub async fn take(context: &Context, master: &Rc<Node>, total: u64) -> Result<Census, Reply> {
    let (settings, mut census) = (context.settings(), Census::default());
    let database_of = |key: &Bytes| settings.keyspace.names.original(key).map(|(db, _)| db);
    let (keys, weight) = if total <= LISTED {
        let keys = list(context, master, &Unit::read(&["KEYS", "*"])).await?;
        census.own = keys.iter().filter(|key| database_of(key).is_none()).count() as u64;
        (keys, 1.0)
    } else {
        // Own keys that last are kept in the lowest slot, so they are counted, not estimated.
        let slot = context.cluster().first_slot_of(master).unwrap_or_default().to_string();
        let question = Unit::read(&["CLUSTER", "GETKEYSINSLOT", &slot, HARBOUR_KEYS]);
        let mut own = list(context, master, &question).await?;
        own.retain(|key| database_of(key).is_none());
        census.own = own.len() as u64;
        let mut keys = draw(context, master, DRAWN).await?;
        keys.retain(|key| database_of(key).is_some() || !own.contains(key));
        let weight = total.saturating_sub(census.own) as f64 / keys.len().max(1) as f64;
        (keys, weight)
    };
    keys.iter()
        .filter_map(database_of)
        .for_each(|db| *census.databases.entry(db).or_default() += weight);
    Ok(census)
}

pub async fn size(context: &Context) -> Result<Reply, Reply> {
    let totals = totals(context).await?;
    let counts =
        try_join_all(totals.iter().map(|(master, total)| take(context, master, *total))).await?;
    let size: f64 = counts.iter().filter_map(|census| census.databases.get(&context.db)).sum();
    Ok(Reply::integer(size.round() as i64))
}

pub async fn random_key(context: &Context) -> Result<Reply, Reply> {
    let mut totals = totals(context).await?;
    totals.retain(|(_, total)| *total > 0);
    // Sorting by exponential delays gives a random order that favours masters by their size.
    totals.sort_by_cached_key(|(_, total)| (-fastrand::f64().ln() / *total as f64).to_bits());
    let choose = |keys: Vec<Bytes>| {
        let keys: Vec<_> = keys.iter().filter_map(|key| visible(context, key, None)).collect();
        fastrand::choice(keys).map(Reply::bulk)
    };
    for (master, _) in &totals {
        if let Some(key) = choose(draw(context, master, RANDOM_DRAWS).await?) {
            return Ok(key);
        }
    }
    for (master, _) in &totals {
        let mut cursor = 0;
        loop {
            let page = inspector(context).try_ask(master, &database_page(context, cursor)).await?;
            let (next, keys) = split_page(page)?;
            match choose(keys) {
                Some(key) => return Ok(key),
                None if next == 0 => break,
                None => cursor = next,
            }
        }
    }
    Ok(Reply::null(context.protocol()))
}

async fn totals(context: &Context) -> Result<Vec<(Rc<Node>, u64)>, Reply> {
    let replies = inspector(context).on_masters(&Unit::read(&["DBSIZE"])).await?;
    let count =
        |reply: Reply| Ok::<_, Reply>(reply.into_result()?.as_integer().unwrap_or_default() as u64);
    replies.into_iter().map(|(master, reply)| Ok((master, count(reply)?))).collect()
}

async fn draw(context: &Context, master: &Rc<Node>, count: usize) -> Result<Vec<Bytes>, Reply> {
    list(context, master, &Unit::transaction(vec![Unit::read(&["RANDOMKEY"]); count])).await
}

async fn list(context: &Context, master: &Rc<Node>, unit: &Unit) -> Result<Vec<Bytes>, Reply> {
    let reply = inspector(context).try_ask(master, unit).await?;
    Ok(reply.elements().filter_map(|key| key.to_bytes()).collect())
}
