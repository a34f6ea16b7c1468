//! DBSIZE, and the Keyspace section of INFO.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::count::{DbStats, EXACT_KEYS, KeyStats, MasterCount, expiry_of};
use super::counting::FEW_KEYS;
use super::keys::draw;
use super::walk::listing;
use crate::cluster::{Node, Query};
use crate::command::{Call, KeyAccess};
use crate::execute::{Caller, Context, scripts};
use crate::resp::Reply;

/// How many keys of each master an estimate rests on.
const DRAWN: usize = 500;
/// A database that a sample hits less often than this is counted instead.
const ENOUGH_HITS: usize = 100;
/// How many keys of a master's lowest slot are searched for slotmux's own.
const LOWEST_SLOT_KEYS: usize = 10_000;
/// How many keys of each master and database INFO keyspace asks for their expiry.
const PROBES: usize = 100_000;

pub fn note_selected(caller: &Caller, db: u32) {
    caller.services().key_counts.note_selected(db);
}

/// Call it before a write to a stored key of the client's database is sent.
#[inline]
pub fn note_written(caller: &Caller, key: &[u8]) {
    caller.services().key_counts.first_keys.note(caller.db, Some(key));
}

/// The same for any prepared call.
pub fn note_call(context: &Context, call: &Call) {
    if call.command.flags.read_only {
        return;
    }
    let first_keys = &context.services().key_counts.first_keys;
    for position in call.key_positions.iter().filter(|it| it.access != KeyAccess::Read) {
        let key = call.view().arg(position.index);
        context.names().original(key).inspect(|(db, _)| first_keys.note(*db, Some(key)));
    }
    if first_keys.may_note(context.db) && scripts::may_use_undeclared_keys(context, call) {
        first_keys.note(context.db, None);
    }
}

pub async fn size(context: &Context) -> Result<Reply, Reply> {
    let is_alone = context.settings().keyspace.databases == 1;
    let before = if is_alone { Some(context.cluster().survey().await?) } else { None };
    let mut totals = Vec::new();
    for (master, reply) in context.plain_gateway().on_masters(&Query::read(&["DBSIZE"])).await? {
        totals.push((master, reply.into_result()?.as_integer().unwrap_or(0).unsigned_abs()));
    }
    let total: u64 = totals.iter().map(|(_, total)| total).sum();
    let size = if total > EXACT_KEYS && !is_alone {
        estimate(context, &totals).await
    } else if let Some(before) = before.filter(|_| total > FEW_KEYS) {
        let after = context.cluster().survey().await?;
        let is_calm = after.version == before.version && !after.is_migrating;
        let own = join_all(totals.iter().map(|(master, _)| own_keys(context, master))).await;
        let own: Option<u64> = own.iter().map(|own| Some(own.as_ref()?.len() as u64)).sum();
        match total > EXACT_KEYS {
            true => Some(total.saturating_sub(own.unwrap_or(0))),
            false => own.filter(|_| is_calm).map(|own| total.saturating_sub(own)),
        }
    } else {
        None
    };
    if let Some(size) = size {
        return Ok(Reply::integer(size as i64));
    }
    let (key_counts, gateway) = (&context.services().key_counts, context.plain_gateway());
    let count = key_counts.current(&gateway, context.names(), 0).await?;
    let figures = count.masters.values().flat_map(|it| it.databases.get(&Some(context.db)));
    Ok(Reply::integer(figures.map(|figures| figures.keys as i64).sum()))
}

/// `None` if the database is too small for a sample to tell.
async fn estimate(context: &Context, totals: &[(Rc<Node>, u64)]) -> Option<u64> {
    let samples = try_join_all(totals.iter().map(|(it, _)| draw(context, it, DRAWN))).await.ok()?;
    let own = join_all(totals.iter().map(|(master, _)| own_keys(context, master))).await;
    let (mut size, mut all_hits) = (0.0, 0);
    for (((_, total), mut sample), own) in totals.iter().zip(samples).zip(own) {
        let own = own.unwrap_or_default();
        sample.retain(|key| !own.contains(key));
        let rest = total.saturating_sub(own.len() as u64);
        if sample.is_empty() && rest > 0 {
            return None;
        }
        let hits = sample.iter().filter(|key| context.visible_name(key, None).is_some()).count();
        size += rest as f64 * hits as f64 / sample.len().max(1) as f64;
        all_hits += hits;
    }
    (all_hits >= ENOUGH_HITS).then_some(size.round() as u64)
}

/// Those of slotmux's own keys that last, which it keeps in a master's lowest slot.
async fn own_keys(context: &Context, master: &Rc<Node>) -> Option<Vec<Bytes>> {
    let Some(slot) = context.cluster().first_slot_of(master) else { return Some(Vec::new()) };
    let listed =
        context.plain_gateway().try_ask(master, &listing(slot, LOWEST_SLOT_KEYS)).await.ok()?;
    let keys = listed.elements().filter_map(|key| key.to_bytes());
    Some(keys.filter(|key| context.names().original(key).is_none()).collect())
}

/// The lines of INFO's Keyspace section, and how many seconds old they are if they are not current.
/// `is_named` says that the client asked for this very section.
pub async fn section(
    context: &Context,
    masters: &[(Rc<Node>, KeyStats)],
    is_named: bool,
) -> Result<Option<(String, Option<u64>)>, Reply> {
    let total: u64 = masters.iter().map(|(_, stats)| stats.keys).sum();
    if context.settings().keyspace.databases == 1 && total > FEW_KEYS {
        let counts = join_all(masters.iter().map(|(it, stats)| alone(context, it, stats))).await;
        if total > EXACT_KEYS || counts.iter().all(|(_, is_exact)| *is_exact) {
            return Ok(Some((lines(counts.iter().map(|(count, _)| count)), None)));
        }
    }
    let masters = Vec::from_iter(masters.iter().map(|(it, stats)| (it.id.clone(), stats.clone())));
    let (key_counts, gateway) = (&context.services().key_counts, &context.plain_gateway());
    let count = match is_named {
        true => Some((key_counts.current(gateway, context.names(), PROBES).await?, true)),
        false => key_counts.affordable(gateway, context.names(), &masters).await,
    };
    let Some((count, is_current)) = count else { return Ok(None) };
    let mut counts = count.masters.clone();
    if !is_current {
        key_counts.first_keys.add_to(gateway, &mut counts).await;
    }
    for (id, stats) in &masters {
        if let Some(count) = counts.get_mut(id) {
            follow(count, stats, is_current);
        }
    }
    Ok(Some((lines(counts.values()), (!is_current).then(|| count.began.elapsed().as_secs()))))
}

/// Puts down to a master's largest database what has changed since its count.
fn follow(count: &mut MasterCount, now: &KeyStats, is_current: bool) {
    let (largest, then) = (count.largest(), &count.stats);
    let Some(figures) = largest.and_then(|db| count.databases.get_mut(&db)) else { return };
    if !is_current && count.is_reusable && !now.has_hidden_keys && !then.has_hidden_keys {
        figures.keys = (figures.keys + now.keys).saturating_sub(then.keys).max(1);
        figures.expires =
            (figures.expires + now.expires).saturating_sub(then.expires).min(figures.keys);
    }
    if now.ttl > 0.0 {
        figures.ttl = now.ttl;
    }
}

/// What is known of the keyspace without asking anyone, and its age in seconds.
pub fn last_section(context: &Context) -> Option<(String, Option<u64>)> {
    let count = context.services().key_counts.latest()?;
    Some((lines(count.masters.values()), Some(count.began.elapsed().as_secs())))
}

/// With one database, a master's own figures need only a small correction. Also says whether
/// that could be made.
async fn alone(context: &Context, master: &Rc<Node>, stats: &KeyStats) -> (MasterCount, bool) {
    let own = own_keys(context, master).await;
    let is_exact = own.is_some() && !stats.has_hidden_keys;
    let own = own.unwrap_or_default();
    let expiring = expiry_of(&context.plain_gateway(), &own).await.map_or(1.0, |(share, _)| share);
    let keys = stats.keys.saturating_sub(own.len() as u64);
    let expires = stats.expires.saturating_sub((own.len() as f64 * expiring).round() as u64);
    let figures = DbStats { keys, expires: expires.min(keys), ttl: stats.ttl };
    let databases = [(Some(0), figures)].into();
    (MasterCount { databases, stats: stats.clone(), ..MasterCount::default() }, is_exact)
}

/// The figures that only a master knows are shared out among its databases by their keys.
fn lines<'a>(counts: impl IntoIterator<Item = &'a MasterCount>) -> String {
    let mut databases = BTreeMap::<u32, (DbStats, Vec<(&str, f64)>)>::new();
    for count in counts {
        let visible = count.databases.iter().filter_map(|(db, it)| Some(((*db)?, it)));
        let all: u64 = visible.clone().map(|(_, figures)| figures.keys).sum();
        for (db, figures) in visible.filter(|(_, figures)| figures.keys > 0) {
            let (sum, others) = databases.entry(db).or_default();
            sum.keys += figures.keys;
            sum.expires += figures.expires;
            sum.ttl += figures.ttl * figures.expires as f64;
            for (name, value) in &count.stats.others {
                let share = value * figures.keys as f64 / all as f64;
                match others.iter_mut().find(|(summed, _)| summed == name) {
                    Some((_, sum)) => *sum += share,
                    None => others.push((name, share)),
                }
            }
        }
    }
    let line = |(db, (DbStats { keys, expires, ttl }, others)): (_, (_, Vec<(&str, f64)>))| {
        let others =
            String::from_iter(others.iter().map(|(name, sum)| format!(",{name}={sum:.0}")));
        let ttl = ttl / expires.max(1) as f64;
        format!("db{db}:keys={keys},expires={expires},avg_ttl={ttl:.0}{others}\r\n")
    };
    databases.into_iter().map(line).collect()
}
