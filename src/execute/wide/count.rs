//! Counts the keys of each database. A node counts all databases and slotmux's own keys together.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::future::join_all;

use super::census::Vitals;
use super::walk::{Page, Walk, all_slots};
use super::{Context, inspector};
use crate::cluster::{Query, Survey};
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

/// Up to this many stored keys are counted exactly, which takes remembering a hash of each: a scan
/// can repeat keys, and a key that moves can be found twice.
pub const EXACT_KEYS: u64 = 2_000_000;

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub keys: u64,
    pub expires: u64,
    /// The mean of the times to live, in milliseconds.
    pub ttl: f64,
}

/// The keys of one master.
#[derive(Clone, Default)]
pub struct Tally {
    /// `None` stands for the keys that no client can see.
    pub databases: BTreeMap<Option<u32>, Figures>,
    /// As they were before the count.
    pub vitals: Vitals,
    /// How many keys of a database could be asked for their expiry; the maximum if that was enough.
    pub probes: usize,
    /// No slot moved meanwhile, so it holds for as long as the master's data does not change.
    pub is_reusable: bool,
}

impl Tally {
    pub fn holds_for(&self, vitals: &Vitals, probes: usize) -> bool {
        self.is_reusable && self.probes >= probes && self.vitals.is_unchanged_in(vitals)
    }

    pub fn largest(&self) -> Option<Option<u32>> {
        self.databases.iter().max_by_key(|(db, it)| (db.is_some(), it.keys)).map(|(db, _)| *db)
    }
}

/// By the id of the master.
pub type Tallies = HashMap<String, Tally>;

/// A database's keys on one master: how many, and the first ones.
type Found = BTreeMap<Option<u32>, (u64, Vec<Bytes>)>;

/// Takes over those of `earlier` that still hold.
pub async fn count(context: &Context, earlier: &Tallies, probes: usize) -> Result<Tallies, Reply> {
    let survey = context.cluster().survey().await?;
    let vitals = join_all(survey.masters.iter().map(|master| Vitals::of(context, master))).await;
    let mut tallies = Tallies::new();
    for (master, vitals) in survey.masters.iter().zip(vitals) {
        let vitals = vitals.unwrap_or_default();
        let known = earlier.get(&master.id).filter(|it| it.holds_for(&vitals, probes));
        let tally = known.filter(|_| !survey.is_migrating).cloned();
        tallies.insert(
            master.id.clone(),
            tally.unwrap_or(Tally { vitals, probes: usize::MAX, ..Tally::default() }),
        );
    }
    let mut slots = all_slots();
    let is_known = Vec::from_iter(survey.masters.iter().map(|it| tallies[&it.id].is_reusable));
    slots.retain(|slot| !survey.holders(*slot).iter().any(|index| is_known[*index]));
    let is_migrating = survey.is_migrating;
    let (found, was_repeated) = find(context, survey, slots, probes).await?;
    let is_calm = !is_migrating && !was_repeated;
    for (id, found) in found {
        add(context, tallies.entry(id).or_default(), found, is_calm, probes).await;
    }
    tallies.values_mut().for_each(|tally| tally.is_reusable = is_calm);
    Ok(tallies)
}

/// Also says whether any slot had to be read twice.
async fn find(
    context: &Context,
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
            let db = context.names().original(&key).map(|(db, _)| db);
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
    Walk::new(context, survey, None).over(slots, &note).await?;
    let (found, was_repeated, ..) = state.take();
    Ok((found, was_repeated))
}

/// The master knows how many of its keys expire. So the keys of its largest database need not be
/// asked, as long as that figure is about the keys that were found.
async fn add(context: &Context, tally: &mut Tally, found: Found, is_calm: bool, probes: usize) {
    let vitals = tally.vitals.clone();
    for (db, (keys, _)) in &found {
        tally.databases.entry(*db).or_default().keys += keys;
    }
    let largest = tally.largest().filter(|_| is_calm && !vitals.has_hidden_keys);
    let share = vitals.expires as f64 / vitals.keys.max(1) as f64;
    let (mut others, mut is_complete) = (0, true);
    for (db, (keys, first)) in found.into_iter().filter(|(db, _)| Some(*db) != largest) {
        let (share, ttl) = if largest.is_some() && vitals.expires == 0 {
            (0.0, 0.0)
        } else {
            is_complete &= first.len() as u64 == keys;
            expiry_of(context, &first).await.unwrap_or((share.min(1.0), vitals.ttl))
        };
        let expires = (keys as f64 * share).round() as u64;
        let figures = tally.databases.entry(db).or_default();
        (figures.expires, figures.ttl) = (figures.expires + expires, ttl);
        others += expires;
    }
    if let Some(figures) = largest.and_then(|db| tally.databases.get_mut(&db)) {
        figures.expires = vitals.expires.saturating_sub(others).min(figures.keys);
        figures.ttl = vitals.ttl;
    }
    tally.probes = if is_complete { usize::MAX } else { probes };
}

/// The share of the keys that expire, and their mean time to live. `None` if none could be asked.
pub async fn expiry_of(context: &Context, keys: &[Bytes]) -> Option<(f64, f64)> {
    let found = Vec::from_iter(expiry_times(context, keys).await?.into_iter().flatten());
    let (expiring, ttl) =
        (found.iter().flatten().count() as f64, found.iter().flatten().sum::<f64>());
    (!found.is_empty()).then(|| (expiring / found.len() as f64, ttl / expiring.max(1.0)))
}

/// For each key that exists, its time to live, if it has one.
pub async fn expiry_times(context: &Context, keys: &[Bytes]) -> Option<Vec<Option<Option<f64>>>> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    let (gateway, mut times) = (inspector(context), Vec::new());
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
