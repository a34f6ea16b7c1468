//! Decides when keys are counted, and shares each count among all who ask.
//!
//! A master's tally is reused for as long as the master reports no change to its data. A count
//! also serves everyone who asked before it began. Only a plain INFO, which libraries and agents
//! send all the time, takes an older one, and only when counting has used up its allowance.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use super::count::{EXACT_KEYS, Tallies, count};
use super::first_keys::FirstKeys;
use super::{Context, read_from};
use crate::cluster::{Node, Query, info_field};
use crate::resp::Reply;

/// This many keys cost too little to count for any allowance.
pub const FEW_KEYS: u64 = 10_000;
/// How many keys a second plain INFO may have counted, and for how long that can be saved up.
const KEYS_PER_SECOND: f64 = 20_000.0;
const SAVED_UP: Duration = Duration::from_secs(60);
/// How long after its start plain INFO waits for the first count of a very large cluster.
const PATIENCE: Duration = Duration::from_secs(10);
/// How many keys of each master and database plain INFO asks for their expiry.
const PROBES: usize = 1000;

/// The fields of INFO of which one changes whenever a key does.
const SIGNS_OF_CHANGE: [&str; 6] = [
    "run_id",
    "rdb_changes_since_last_save",
    "rdb_last_save_time",
    "rdb_saves",
    "expired_keys",
    "evicted_keys",
];

/// What a master says about its keys as a whole.
#[derive(Clone, Default)]
pub struct Vitals {
    pub keys: u64,
    pub expires: u64,
    pub ttl: f64,
    /// The other figures of its line in INFO keyspace.
    pub others: Vec<(String, f64)>,
    /// In an atomic migration, Redis's INFO counts the keys that are being imported or trimmed.
    pub has_hidden_keys: bool,
    /// The text that these were read from.
    pub info: Arc<str>,
}

impl Vitals {
    pub async fn of(context: &Context, master: &Rc<Node>) -> Option<Self> {
        let queries = [&["INFO", "server", "persistence", "stats", "keyspace"][..], &["DBSIZE"]];
        let [info, size] =
            queries.map(async |args| read_from(context, master, &Query::read(args)).await);
        let (info, size) = join(info, size).await;
        let mut vitals =
            Self { info: info.ok()?.into_result().ok()?.text().into(), ..Self::default() };
        let figures = info_field(&vitals.info, "db0").unwrap_or_default().split(',');
        for (name, value) in figures.filter_map(|figure| figure.split_once('=')) {
            let value: f64 = value.parse().unwrap_or_default();
            match name {
                "keys" => vitals.keys = value as u64,
                "expires" => vitals.expires = value as u64,
                "avg_ttl" => vitals.ttl = value,
                _ => vitals.others.push((name.into(), value)),
            }
        }
        let size = size.ok()?.as_integer().map_or(vitals.keys, i64::unsigned_abs);
        (vitals.has_hidden_keys, vitals.keys) = (size < vitals.keys, size);
        Some(vitals)
    }

    pub fn is_unchanged_in(&self, later: &Self) -> bool {
        let is_same = |name| {
            info_field(&self.info, name).is_some_and(|it| Some(it) == info_field(&later.info, name))
        };
        (self.keys, self.expires) == (later.keys, later.expires)
            && SIGNS_OF_CHANGE.into_iter().all(is_same)
    }
}

pub struct Census {
    pub tallies: Tallies,
    pub began: Instant,
    probes: usize,
}

#[derive(Default)]
pub struct Counts {
    /// Held while counting.
    turn: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    /// A bit for each database that a client has selected, by its number modulo 64.
    selected: AtomicU64,
    pub first_keys: FirstKeys,
}

/// Each has an allowance of its own, so that routine writes do not delay the news of a database.
#[derive(Clone, Copy)]
enum Occasion {
    Written,
    /// A master's number of keys has changed.
    Resized,
    /// And clients use a database that had no keys.
    MaybeFilled,
}

#[derive(Default)]
struct State {
    latest: Option<Arc<Census>>,
    /// For each [`Occasion`], until when its allowance is spent.
    spent_until: [Option<Instant>; 3],
    last_began: Option<Instant>,
    /// When plain INFO last asked for a count, and a channel that closes at its end.
    running: Option<(Instant, watch::Receiver<()>)>,
}

impl Counts {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn latest(&self) -> Option<Arc<Census>> {
        self.state().latest.clone()
    }
}

pub fn note_selected(context: &Context, db: u32) {
    let (selected, bit) = (&context.services().wide.counts.selected, 1 << (db % u64::BITS));
    if selected.load(Relaxed) & bit == 0 {
        selected.fetch_or(bit, Relaxed);
    }
}

/// A count that includes every write before this call. `probes` is how many keys of each master
/// and database may be asked for their expiry.
pub async fn current(context: &Context, probes: usize) -> Result<Arc<Census>, Reply> {
    let (counts, asked) = (&context.services().wide.counts, Instant::now());
    let _turn = counts.turn.lock().await;
    let (latest, none) = (counts.latest(), Tallies::new());
    if let Some(latest) = latest.clone().filter(|it| it.began > asked && it.probes >= probes) {
        return Ok(latest);
    }
    let began = *counts.state().last_began.insert(Instant::now());
    counts.first_keys.count_begins();
    let tallies = count(context, latest.as_ref().map_or(&none, |it| &it.tallies), probes).await?;
    let census = Arc::new(Census { tallies, began, probes });
    counts.state().latest = Some(census.clone());
    counts.first_keys.count_ends(&census.tallies, began);
    Ok(census)
}

/// The best count that plain INFO can afford, and whether it is current. `masters` are their ids
/// and their vitals of now.
pub async fn affordable(
    context: &Context,
    masters: &[(String, Vitals)],
) -> Option<(Arc<Census>, bool)> {
    let (counts, now) = (&context.services().wide.counts, Instant::now());
    let latest = counts.latest();
    let (mut changed, mut is_resized, mut is_current) = (0, false, true);
    for (id, vitals) in masters {
        let tally = latest.as_ref().and_then(|it| it.tallies.get(id));
        if !tally.is_some_and(|it| it.holds_for(vitals, PROBES)) {
            (changed, is_current) = (changed + vitals.keys, false);
            is_resized |= tally.is_none_or(|it| it.vitals.keys != vitals.keys);
        }
    }
    if is_current {
        return Some((latest?, true));
    }
    let found = latest.iter().flat_map(|it| it.tallies.values()).flat_map(|it| it.databases.keys());
    let found = found.flatten().fold(0, |bits, db| bits | 1 << (db % u64::BITS));
    let occasion = match is_resized {
        false => Occasion::Written,
        true if counts.selected.load(Relaxed) & !found == 0 => Occasion::Resized,
        true => Occasion::MaybeFilled,
    };
    let running = {
        let mut state = counts.state();
        let spent_until = state.spent_until[occasion as usize].unwrap_or(now).max(now);
        let mut running = state.running.clone().filter(|(_, end)| end.has_changed().is_ok());
        let is_needed = is_resized && changed <= EXACT_KEYS && counts.first_keys.is_incomplete();
        let is_free = changed <= FEW_KEYS || is_needed;
        // One that has yet to begin serves this caller too. A very long one gathers no queue.
        let is_waiting = running.as_ref().is_some_and(|(asked, _)| Some(*asked) > state.last_began);
        let has_room = running.is_none() || !is_waiting && changed <= EXACT_KEYS;
        if has_room && (is_free || spent_until < now + SAVED_UP) {
            let cost = Duration::from_secs_f64(changed as f64 / KEYS_PER_SECOND);
            if !is_free {
                state.spent_until[occasion as usize] = Some(spent_until + cost);
            }
            running = Some((now, start(context)));
            state.running.clone_from(&running);
        } else if latest.is_some() && !is_waiting {
            running = None;
        }
        running
    };
    match running {
        Some((_, mut end)) if changed <= EXACT_KEYS => drop(end.changed().await),
        Some((began, mut end)) if latest.is_none() => {
            drop(timeout_at(began + PATIENCE, end.changed()).await);
        }
        _ => {}
    }
    counts.latest().map(|latest| (latest.clone(), latest.began >= now))
}

/// In a task of its own, as it may outlast the patience of whoever wanted it.
fn start(context: &Context) -> watch::Receiver<()> {
    let (context, (end, ended)) = (context.executor.own_caller().context(), watch::channel(()));
    spawn_local(async move {
        if let Err(error) = current(&context, PROBES).await {
            tracing::warn!("INFO could not count the keys of each database: {}", error.text());
        }
        drop(end);
    });
    ended
}
