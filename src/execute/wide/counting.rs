//! Decides when keys are counted, and shares each count among all who ask.
//!
//! A master's count is reused for as long as the master reports no change to its data. A count
//! also serves everyone who asked before it began. Only a plain INFO, which libraries and agents
//! send all the time, takes an older one, and only when counting has used up its allowance.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::count::{EXACT_KEYS, KeyStats, MasterCounts, count, databases_in};
use super::first_keys::FirstKeys;
use crate::cluster::Gateway;
use crate::keyspace::Names;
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

pub struct KeyCount {
    pub masters: MasterCounts,
    pub began: Instant,
    probes: usize,
}

#[derive(Default)]
pub struct KeyCounts {
    /// Held while counting.
    turn: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    /// A bit for each database that a client has selected, by its number modulo 64.
    selected: AtomicU64,
    pub first_keys: FirstKeys,
}

/// Each has an allowance of its own, so that routine writes do not delay the news of a database.
#[derive(Clone, Copy)]
enum Trigger {
    Written,
    /// A master's number of keys has changed.
    Resized,
    /// And clients use a database that had no keys.
    MaybeFilled,
}

#[derive(Default)]
struct State {
    latest: Option<Arc<KeyCount>>,
    /// For each [`Trigger`], until when its allowance is spent.
    spent_until: [Option<Instant>; 3],
    last_began: Option<Instant>,
    /// When plain INFO last asked for a count, and a token that is cancelled at its end.
    running: Option<(Instant, CancellationToken)>,
}

impl KeyCounts {
    pub fn latest(&self) -> Option<Arc<KeyCount>> {
        self.state.lock().latest.clone()
    }

    pub fn note_selected(&self, db: u32) {
        let bit = 1 << (db % u64::BITS);
        if self.selected.load(Relaxed) & bit == 0 {
            self.selected.fetch_or(bit, Relaxed);
        }
    }

    /// A count that includes every write before this call. `probes` is how many keys of each master
    /// and database may be asked for their expiry.
    pub async fn current(
        &self,
        gateway: &Rc<Gateway>,
        names: &Names,
        probes: usize,
    ) -> Result<Arc<KeyCount>, Reply> {
        let asked = Instant::now();
        let _turn = self.turn.lock().await;
        let (latest, none) = (self.latest(), MasterCounts::new());
        if let Some(latest) = latest.clone().filter(|it| it.began > asked && it.probes >= probes) {
            return Ok(latest);
        }
        let began = *self.state.lock().last_began.insert(Instant::now());
        self.first_keys.count_begins();
        let masters =
            count(gateway, names, latest.as_ref().map_or(&none, |it| &it.masters), probes).await?;
        let count = Arc::new(KeyCount { masters, began, probes });
        self.state.lock().latest = Some(count.clone());
        self.first_keys.count_ends(&count.masters, began);
        Ok(count)
    }

    /// The best count that plain INFO can afford, and whether it is current. `masters` are their ids
    /// and their stats of now.
    pub async fn affordable(
        self: &Arc<Self>,
        gateway: &Rc<Gateway>,
        names: &Names,
        masters: &[(String, KeyStats)],
    ) -> Option<(Arc<KeyCount>, bool)> {
        let (latest, now) = (self.latest(), Instant::now());
        let (mut changed, mut is_resized, mut is_current) = (0, false, true);
        for (id, stats) in masters {
            let count = latest.as_ref().and_then(|it| it.masters.get(id));
            if !count.is_some_and(|it| it.holds_for(stats, PROBES)) {
                (changed, is_current) = (changed + stats.keys, false);
                is_resized |= count.is_none_or(|it| it.stats.keys != stats.keys);
            }
        }
        if is_current {
            return Some((latest?, true));
        }
        let found = latest.iter().flat_map(|it| databases_in(&it.masters));
        let found = found.fold(0, |bits, db| bits | 1 << (db % u64::BITS));
        let trigger = match is_resized {
            false => Trigger::Written,
            true if self.selected.load(Relaxed) & !found == 0 => Trigger::Resized,
            true => Trigger::MaybeFilled,
        };
        let running = {
            let mut state = self.state.lock();
            let spent_until = state.spent_until[trigger as usize].unwrap_or(now).max(now);
            let mut running = state.running.clone().filter(|(_, end)| !end.is_cancelled());
            let is_needed = is_resized && changed <= EXACT_KEYS && self.first_keys.is_incomplete();
            let is_free = changed <= FEW_KEYS || is_needed;
            // One that has yet to begin serves this caller too. A very long one gathers no queue.
            let is_waiting =
                running.as_ref().is_some_and(|(asked, _)| Some(*asked) > state.last_began);
            let has_room = running.is_none() || !is_waiting && changed <= EXACT_KEYS;
            if has_room && (is_free || spent_until < now + SAVED_UP) {
                let cost = Duration::from_secs_f64(changed as f64 / KEYS_PER_SECOND);
                if !is_free {
                    state.spent_until[trigger as usize] = Some(spent_until + cost);
                }
                running = Some((now, self.clone().start(gateway.clone(), names.clone())));
                state.running.clone_from(&running);
            } else if latest.is_some() && !is_waiting {
                running = None;
            }
            running
        };
        match running {
            Some((_, end)) if changed <= EXACT_KEYS => end.cancelled().await,
            Some((began, end)) if latest.is_none() => {
                drop(timeout_at(began + PATIENCE, end.cancelled()).await);
            }
            _ => {}
        }
        self.latest().map(|latest| (latest.clone(), latest.began >= now))
    }

    /// In a task of its own, as it may outlast the patience of whoever wanted it.
    fn start(self: Arc<Self>, gateway: Rc<Gateway>, names: Names) -> CancellationToken {
        let ended = CancellationToken::new();
        let end = ended.clone().drop_guard();
        spawn_local(async move {
            if let Err(error) = self.current(&gateway, &names, PROBES).await {
                tracing::warn!("INFO could not count the keys of each database: {}", error.text());
            }
            drop(end);
        });
        ended
    }
}
