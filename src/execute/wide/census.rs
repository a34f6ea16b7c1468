//! DBSIZE and RANDOMKEY. A node counts the keys of all databases and slotmux's own together.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::scan::{database_page, split_page};
use super::{Context, inspector, visible};
use crate::cluster::{Node, Unit};
use crate::keyspace::{Pin, Slot};
use crate::resp::Reply;

/// A master with at most this many keys has them all listed.
const LISTED: u64 = 2000;
/// How many keys are drawn from a larger one.
const DRAWN: usize = 500;
/// How many keys of a master's lowest slot are searched for slotmux's own.
const LOWEST_SLOT_KEYS: u64 = 10_000;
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
    let listed = list_countable(context, master, total).await?;
    census.own = listed.iter().filter(|key| database_of(key).is_none()).count() as u64;
    let mut count = |key: &Bytes, weight: f64| {
        if let Some(db) = database_of(key) {
            *census.databases.entry(db).or_default() += weight;
        }
    };
    listed.iter().for_each(|key| count(key, 1.0));
    if total > LISTED {
        let mut drawn = draw(context, master, DRAWN).await?;
        if drawn.iter().any(|key| !listed.contains(key)) {
            drawn.retain(|key| !listed.contains(key));
        }
        let weight = total.saturating_sub(listed.len() as u64) as f64 / drawn.len() as f64;
        drawn.iter().for_each(|key| count(key, weight));
    }
    Ok(census)
}

/// The keys that are counted one by one: all of a small master's, and of a large one those of the
/// slots that a sample would misjudge. Own keys that last are kept in its lowest slot.
async fn list_countable(
    context: &Context,
    master: &Rc<Node>,
    total: u64,
) -> Result<HashSet<Bytes>, Reply> {
    if total <= LISTED {
        return Ok(HashSet::from_iter(list(context, master, &Unit::read(&["KEYS", "*"])).await?));
    }
    let (cluster, settings, mut keys) = (context.cluster(), context.settings(), HashSet::new());
    let is_here =
        |slot: &Slot| cluster.owner(*slot).is_some_and(|owner| Rc::ptr_eq(&owner, master));
    let pins = settings.keyspace.names.pins().iter().map(Pin::slot).filter(is_here);
    let lowest = cluster.first_slot_of(master).map(|slot| (slot, LOWEST_SLOT_KEYS));
    for (slot, limit) in pins.map(|slot| (slot, LISTED)).chain(lowest) {
        let question =
            Unit::read(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), &limit.to_string()]);
        keys.extend(list(context, master, &question).await?);
    }
    Ok(keys)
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
