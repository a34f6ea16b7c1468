//! Remembers what clients write to the databases that the last count found empty, so that INFO can
//! list them without counting again.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::count::{MasterCounts, databases_in, expiry_times};
use crate::cluster::Gateway;
use crate::keyspace::slot_of;

/// Of all databases together. One that gets more has to be counted.
const MOST_KEYS: usize = 10_000;
const LONGEST_KEY: usize = 1024;
/// A key is noted before it is written, so for this long its absence means nothing.
const IN_FLIGHT: Duration = Duration::from_secs(5);
/// Writes to the databases from this number on always take the lock.
const FLAGGED: usize = 256;

pub struct FirstKeys {
    /// All are false until the first count.
    is_noted: [AtomicBool; FLAGGED],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By stored name, with the database and the time of the last write.
    keys: HashMap<Bytes, (u32, Instant)>,
    /// The databases of the last count. `None` until the first begins.
    listed: Option<HashSet<u32>>,
    /// Other databases that may have keys which are not noted: since the last count began, and before.
    untracked: HashSet<u32>,
    untracked_earlier: HashSet<u32>,
}

impl State {
    fn notes(&self, db: u32) -> bool {
        self.listed.as_ref().is_some_and(|it| !it.contains(&db)) && !self.untracked.contains(&db)
    }
}

impl Default for FirstKeys {
    fn default() -> Self {
        Self { is_noted: [const { AtomicBool::new(false) }; FLAGGED], state: Mutex::default() }
    }
}

impl FirstKeys {
    #[inline]
    pub fn may_note(&self, db: u32) -> bool {
        self.is_noted.get(db as usize).is_none_or(|flag| flag.load(Relaxed))
    }

    /// `None` stands for keys whose names are not known.
    #[inline]
    pub fn note(&self, db: u32, key: Option<&[u8]>) {
        if self.may_note(db) {
            self.insert(db, key);
        }
    }

    #[cold]
    fn insert(&self, db: u32, key: Option<&[u8]>) {
        let mut state = self.state.lock();
        match key {
            _ if !state.notes(db) => {}
            Some(key) if key.len() <= LONGEST_KEY && state.keys.len() < MOST_KEYS => {
                state.keys.insert(Bytes::copy_from_slice(key), (db, Instant::now()));
            }
            _ => {
                state.untracked.insert(db);
                self.publish(&state);
            }
        }
    }

    fn publish(&self, state: &State) {
        self.is_noted.iter().zip(0..).for_each(|(flag, db)| flag.store(state.notes(db), Relaxed));
    }

    pub(super) fn count_begins(&self) {
        let state = &mut *self.state.lock();
        state.listed.get_or_insert_default();
        state.untracked_earlier.extend(state.untracked.drain());
        self.publish(state);
    }

    pub(super) fn count_ends(&self, counts: &MasterCounts, began: Instant) {
        let state = &mut *self.state.lock();
        let listed = databases_in(counts);
        // One that has just become empty may have been written to behind the scan.
        state.untracked.extend(state.listed.take().into_iter().flatten());
        state.untracked.retain(|db| !listed.contains(db));
        state.untracked_earlier.clear();
        state.keys.retain(|_, (db, noted)| !listed.contains(db) && *noted + IN_FLIGHT > began);
        state.listed = Some(listed);
        self.publish(state);
    }

    /// Whether only a count can tell which databases this proxy's clients have filled.
    pub(super) fn is_incomplete(&self) -> bool {
        let state = self.state.lock();
        !state.untracked.is_empty() || !state.untracked_earlier.is_empty()
    }

    /// Adds the noted keys that exist to the counts of an earlier count.
    pub async fn add_to(&self, gateway: &Rc<Gateway>, counts: &mut MasterCounts) {
        let asked = Instant::now();
        let listed = databases_in(counts);
        let (keys, databases): (Vec<_>, Vec<_>) = {
            let state = self.state.lock();
            let noted = state.keys.iter().map(|(key, (db, _))| (key.clone(), *db));
            noted.filter(|(_, db)| !listed.contains(db)).unzip()
        };
        let Some(times) = expiry_times(gateway, &keys).await else {
            return databases.into_iter().for_each(|db| self.note(db, None));
        };
        let mut state = self.state.lock();
        for ((key, db), time) in keys.into_iter().zip(databases).zip(times) {
            let Some(ttl) = time else {
                if state.keys.get(&key).is_some_and(|(_, noted)| *noted + IN_FLIGHT < asked) {
                    state.keys.remove(&key);
                }
                continue;
            };
            let owner = gateway.cluster.owner(slot_of(&key)).map(|it| it.id.clone());
            let count = counts.entry(owner.unwrap_or_default()).or_default();
            let figures = count.databases.entry(Some(db)).or_default();
            (figures.keys, count.stats.keys) = (figures.keys + 1, count.stats.keys + 1);
            if let Some(ttl) = ttl {
                (figures.expires, count.stats.expires) =
                    (figures.expires + 1, count.stats.expires + 1);
                figures.ttl += (ttl - figures.ttl) / figures.expires as f64;
            }
        }
    }
}
