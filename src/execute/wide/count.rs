//! Counts the keys of each database. A node counts all databases and slotmux's own keys together.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::future::{join, join_all};

use super::walk::{Page, Walk, all_slots, read_from};
use crate::cluster::{Gateway, Node, Query, Survey, info_field};
use crate::keyspace::{Names, Slot, slot_of};
use crate::resp::Reply;

/// Up to this many stored keys are counted exactly, which takes remembering a hash of each: a scan
/// can repeat keys, and a key that moves can be found twice.
pub const EXACT_KEYS: u64 = 2_000_000;

#[derive(Clone, Copy, Default)]
pub struct DbStats {
    pub keys: u64,
    pub expires: u64,
    /// The mean of the times to live, in milliseconds.
    pub ttl: f64,
}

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
pub struct KeyStats {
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

impl KeyStats {
    pub async fn of_all(gateway: &Rc<Gateway>, survey: &Survey) -> Vec<Option<Self>> {
        join_all(survey.masters.iter().map(|master| Self::of(gateway, master))).await
    }

    pub async fn of(gateway: &Rc<Gateway>, master: &Rc<Node>) -> Option<Self> {
        let queries = [&["INFO", "server", "persistence", "stats", "keyspace"][..], &["DBSIZE"]];
        let [info, size] =
            queries.map(async |args| read_from(gateway, master, &Query::read(args)).await);
        let (info, size) = join(info, size).await;
        let mut stats =
            Self { info: info.ok()?.into_result().ok()?.text().into(), ..Self::default() };
        let figures = info_field(&stats.info, "db0").unwrap_or_default().split(',');
        for (name, value) in figures.filter_map(|figure| figure.split_once('=')) {
            let value: f64 = value.parse().unwrap_or_default();
            match name {
                "keys" => stats.keys = value as u64,
                "expires" => stats.expires = value as u64,
                "avg_ttl" => stats.ttl = value,
                _ => stats.others.push((name.into(), value)),
            }
        }
        let size = size.ok()?.as_integer().map_or(stats.keys, i64::unsigned_abs);
        (stats.has_hidden_keys, stats.keys) = (size < stats.keys, size);
        Some(stats)
    }

    pub fn is_unchanged_in(&self, later: &Self) -> bool {
        let is_same = |name| {
            info_field(&self.info, name).is_some_and(|it| Some(it) == info_field(&later.info, name))
        };
        (self.keys, self.expires) == (later.keys, later.expires)
            && SIGNS_OF_CHANGE.into_iter().all(is_same)
    }
}

/// The keys of one master.
#[derive(Clone, Default)]
pub struct MasterCount {
    /// `None` stands for the keys that no client can see.
    pub databases: BTreeMap<Option<u32>, DbStats>,
    /// As they were before the count.
    pub stats: KeyStats,
    /// How many keys of a database could be asked for their expiry; the maximum if that was enough.
    pub probes: usize,
    /// No slot moved meanwhile, so it holds for as long as the master's data does not change.
    pub is_reusable: bool,
}

impl MasterCount {
    pub fn holds_for(&self, stats: &KeyStats, probes: usize) -> bool {
        self.is_reusable && self.probes >= probes && self.stats.is_unchanged_in(stats)
    }

    pub fn largest(&self) -> Option<Option<u32>> {
        self.databases.iter().max_by_key(|(db, it)| (db.is_some(), it.keys)).map(|(db, _)| *db)
    }
}

/// By the id of the master.
pub type MasterCounts = HashMap<String, MasterCount>;

pub fn databases_in(counts: &MasterCounts) -> HashSet<u32> {
    counts.values().flat_map(|it| it.databases.keys()).flatten().copied().collect()
}

/// A database's keys on one master: how many, and the first ones.
type Found = BTreeMap<Option<u32>, (u64, Vec<Bytes>)>;

/// Takes over those of `earlier` that still hold.
pub async fn count(
    gateway: &Rc<Gateway>,
    names: &Names,
    earlier: &MasterCounts,
    probes: usize,
) -> Result<MasterCounts, Reply> {
    let survey = gateway.cluster.survey().await?;
    let stats = KeyStats::of_all(gateway, &survey).await;
    let mut counts = MasterCounts::new();
    for (master, stats) in survey.masters.iter().zip(stats) {
        let stats = stats.unwrap_or_default();
        let known = earlier.get(&master.id).filter(|it| it.holds_for(&stats, probes));
        let known = known.filter(|_| !survey.is_migrating).cloned();
        let empty = MasterCount { stats, probes: usize::MAX, ..MasterCount::default() };
        counts.insert(master.id.clone(), known.unwrap_or(empty));
    }
    let mut slots = all_slots();
    let is_known = Vec::from_iter(survey.masters.iter().map(|it| counts[&it.id].is_reusable));
    slots.retain(|slot| !survey.holders(*slot).iter().any(|index| is_known[*index]));
    let is_migrating = survey.is_migrating;
    let (found, was_repeated) = find(gateway, names, survey, slots, probes).await?;
    let is_calm = !is_migrating && !was_repeated;
    for (id, found) in found {
        add(gateway, counts.entry(id).or_default(), found, is_calm, probes).await;
    }
    counts.values_mut().for_each(|count| count.is_reusable = is_calm);
    Ok(counts)
}

/// Also says whether any slot had to be read twice.
async fn find(
    gateway: &Rc<Gateway>,
    names: &Names,
    survey: Survey,
    slots: Vec<Slot>,
    kept: usize,
) -> Result<(HashMap<String, Found>, bool), Reply> {
    let hasher = ahash::RandomState::new();
    // Many small sets, as the growth of a single one would stall the worker.
    let seen = vec![HashSet::<u64, ahash::RandomState>::default(); 256];
    let state = RefCell::new((HashMap::<String, Found>::new(), false, seen, 0));
    let note = async |page: Page| {
        let (found, was_repeated, seen, total) = &mut *state.borrow_mut();
        *was_repeated |= page.is_repeat;
        let found = found.entry(page.master.id.clone()).or_default();
        for key in page.keys {
            let db = names.original(&key).map(|(db, _)| db);
            let hash = hasher.hash_one(&key);
            let set = &mut seen[hash as usize % 256];
            let is_new = match *total < EXACT_KEYS {
                true => set.insert(hash),
                false => !(set.contains(&hash) || page.is_repeat && found.contains_key(&db)),
            };
            if is_new {
                let (count, first) = found.entry(db).or_default();
                (*count, *total) = (*count + 1, *total + 1);
                first.extend((first.len() < kept).then(|| Bytes::copy_from_slice(&key)));
            }
        }
        Ok(())
    };
    Walk::new(gateway.clone(), survey, None).over(slots, &note).await?;
    let (found, was_repeated, ..) = state.take();
    Ok((found, was_repeated))
}

/// The master knows how many of its keys expire. So the keys of its largest database need not be
/// asked, as long as that figure is about the keys that were found.
async fn add(
    gateway: &Rc<Gateway>,
    count: &mut MasterCount,
    found: Found,
    is_calm: bool,
    probes: usize,
) {
    let stats = count.stats.clone();
    for (db, (keys, _)) in &found {
        count.databases.entry(*db).or_default().keys += keys;
    }
    let largest = count.largest().filter(|_| is_calm && !stats.has_hidden_keys);
    let share = stats.expires as f64 / stats.keys.max(1) as f64;
    let (mut others, mut is_complete) = (0, true);
    for (db, (keys, first)) in found.into_iter().filter(|(db, _)| Some(*db) != largest) {
        let (share, ttl) = if largest.is_some() && stats.expires == 0 {
            (0.0, 0.0)
        } else {
            is_complete &= first.len() as u64 == keys;
            expiry_of(gateway, &first).await.unwrap_or((share.min(1.0), stats.ttl))
        };
        let expires = (keys as f64 * share).round() as u64;
        let figures = count.databases.entry(db).or_default();
        (figures.expires, figures.ttl) = (figures.expires + expires, ttl);
        others += expires;
    }
    if let Some(figures) = largest.and_then(|db| count.databases.get_mut(&db)) {
        figures.expires = stats.expires.saturating_sub(others).min(figures.keys);
        figures.ttl = stats.ttl;
    }
    count.probes = if is_complete { usize::MAX } else { probes };
}

/// The share of the keys that expire, and their mean time to live. `None` if none could be asked.
pub async fn expiry_of(gateway: &Rc<Gateway>, keys: &[Bytes]) -> Option<(f64, f64)> {
    let found = Vec::from_iter(expiry_times(gateway, keys).await?.into_iter().flatten());
    let (expiring, ttl) =
        (found.iter().flatten().count() as f64, found.iter().flatten().sum::<f64>());
    (!found.is_empty()).then(|| (expiring / found.len() as f64, ttl / expiring.max(1.0)))
}

/// For each key that exists, its time to live, if it has one.
pub async fn expiry_times(
    gateway: &Rc<Gateway>,
    keys: &[Bytes],
) -> Option<Vec<Option<Option<f64>>>> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    let mut times = Vec::new();
    for keys in keys.chunks(1000) {
        let questions = keys.iter().map(async |key| {
            let query = Query::read(&[&b"PEXPIRETIME"[..], key]);
            gateway.try_run(slot_of(key), &query).await.ok()?.as_integer()
        });
        for time in join_all(questions).await {
            times.push(match time? {
                -1 => Some(None),
                ..0 => None,
                time => Some(Some((time - now).max(0) as f64)),
            });
        }
    }
    Some(times)
}
