//! Remembers what clients write to the databases that the last count found empty, so that INFO can
//! list them without counting again.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::count::{Tallies, expiry_times};
use crate::command::{Call, KeyAccess};
use crate::execute::{Caller, Context, scripts};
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
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn may_note(&self, db: u32) -> bool {
        self.is_noted.get(db as usize).is_none_or(|flag| flag.load(Relaxed))
    }

    /// `None` stands for keys whose names are not known.
    #[cold]
    fn note(&self, db: u32, key: Option<&[u8]>) {
        let mut state = self.state();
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
        let state = &mut *self.state();
        state.listed.get_or_insert_default();
        state.untracked_earlier.extend(state.untracked.drain());
        self.publish(state);
    }

    pub(super) fn count_ends(&self, tallies: &Tallies, began: Instant) {
        let state = &mut *self.state();
        let found = tallies.values().flat_map(|it| it.databases.keys()).flatten();
        let listed: HashSet<u32> = found.copied().collect();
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
        let state = self.state();
        !state.untracked.is_empty() || !state.untracked_earlier.is_empty()
    }
}

fn first_keys(context: &Caller) -> &FirstKeys {
    &context.services().wide.counts.first_keys
}

/// Call it before a write to a stored key of the client's database is sent.
#[inline]
pub fn note_written(context: &Caller, key: &[u8]) {
    if first_keys(context).may_note(context.db) {
        first_keys(context).note(context.db, Some(key));
    }
}

/// The same for any prepared call.
pub fn note_call(context: &Context, call: &Call) {
    if call.command.flags.read_only {
        return;
    }
    let first_keys = first_keys(context);
    for position in call.key_positions.iter().filter(|it| it.access != KeyAccess::Read) {
        let key = call.view().arg(position.index);
        if let Some((db, _)) = context.names().original(key)
            && first_keys.may_note(db)
        {
            first_keys.note(db, Some(key));
        }
    }
    if first_keys.may_note(context.db) && scripts::may_use_undeclared_keys(context, call) {
        first_keys.note(context.db, None);
    }
}

/// Adds the noted keys that exist to the tallies of an earlier count.
pub async fn add_to(context: &Context, tallies: &mut Tallies) {
    let (first_keys, asked) = (first_keys(context), Instant::now());
    let listed = tallies.values().flat_map(|it| it.databases.keys()).flatten();
    let listed: HashSet<u32> = listed.copied().collect();
    let (keys, databases): (Vec<_>, Vec<_>) = {
        let state = first_keys.state();
        let noted = state.keys.iter().map(|(key, (db, _))| (key.clone(), *db));
        noted.filter(|(_, db)| !listed.contains(db)).unzip()
    };
    let Some(times) = expiry_times(context, &keys).await else {
        return databases.into_iter().for_each(|db| first_keys.note(db, None));
    };
    let mut state = first_keys.state();
    for ((key, db), time) in keys.into_iter().zip(databases).zip(times) {
        let Some(ttl) = time else {
            if state.keys.get(&key).is_some_and(|(_, noted)| *noted + IN_FLIGHT < asked) {
                state.keys.remove(&key);
            }
            continue;
        };
        let owner = context.cluster().owner(slot_of(&key)).map(|it| it.id.clone());
        let tally = tallies.entry(owner.unwrap_or_default()).or_default();
        let figures = tally.databases.entry(Some(db)).or_default();
        (figures.keys, tally.vitals.keys) = (figures.keys + 1, tally.vitals.keys + 1);
        if let Some(ttl) = ttl {
            (figures.expires, tally.vitals.expires) =
                (figures.expires + 1, tally.vitals.expires + 1);
            figures.ttl += (ttl - figures.ttl) / figures.expires as f64;
        }
    }
}
