//! The script bodies that this proxy has seen, within a budget of bytes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::{ArcSwap, ArcSwapOption};
use bytes::Bytes;
use dashmap::DashMap;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};

use super::analysis::Analysis;
use super::digest::{Digest, digest};
use super::libraries::Libraries;
use super::prelude::Prelude;
use crate::command::CommandTable;
use crate::metrics::Metrics;

/// For each of the two caches.
const BUDGET: usize = 32 << 20;
/// A longer script is not kept.
pub const LONGEST_SCRIPT: usize = BUDGET / 4;
/// Reading or hashing a longer one would keep a worker from its other clients.
pub const LONG_SCRIPT: usize = 4096;
/// Roughly what an entry takes beside its text.
const ENTRY_SIZE: usize = 256;

/// How long it is remembered that a script's body could not be found.
const FOREIGN_FOR: Duration = Duration::from_secs(10);
/// The size at which an index of digests is cleared out.
const MOST_INDEXED: usize = 1 << 16;

/// Microseconds by the wall clock, which other proxies have too.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

#[derive(Default)]
pub struct Script {
    pub digest: Digest,
    pub text: Bytes,
    pub analysis: ArcSwap<Analysis>,
    was_used: AtomicBool,
    /// When a client last sent its body.
    sent_at: AtomicU64,
    was_shared: AtomicBool,
}

impl Script {
    pub fn new(text: &[u8], analysis: Analysis) -> Arc<Self> {
        let (text, analysis) = (Bytes::copy_from_slice(text), ArcSwap::from_pointee(analysis));
        Arc::new(Self { digest: digest(&text), text, analysis, ..Self::default() })
    }

    /// True only once.
    pub fn is_yet_to_be_shared(&self) -> bool {
        !self.was_shared.swap(true, Relaxed)
    }
}

/// Evicts by the clock algorithm, so that a look-up needs no exclusive lock.
#[derive(Default)]
struct Cache {
    scripts: DashMap<Digest, Arc<Script>, ahash::RandomState>,
    clock: Mutex<Clock>,
}

#[derive(Default)]
struct Clock {
    digests: VecDeque<Digest>,
    bytes: usize,
}

impl Cache {
    fn get(&self, digest: &Digest) -> Option<Arc<Script>> {
        let script = self.scripts.get(digest)?;
        if !script.was_used.load(Relaxed) {
            script.was_used.store(true, Relaxed);
        }
        Some(script.clone())
    }

    fn insert(&self, script: &Arc<Script>, budget: usize) {
        if script.text.len() > LONGEST_SCRIPT || self.scripts.contains_key(&script.digest) {
            return;
        }
        let mut clock = self.clock.lock();
        clock.bytes += script.text.len() + ENTRY_SIZE;
        while clock.bytes > budget
            && let Some(oldest) = clock.digests.pop_front()
        {
            if self.scripts.get(&oldest).is_some_and(|it| it.was_used.swap(false, Relaxed)) {
                clock.digests.push_back(oldest);
            } else {
                clock.bytes -= self.remove(&oldest) + ENTRY_SIZE;
            }
        }
        clock.bytes -=
            self.scripts.insert(script.digest, script.clone()).map_or(0, |it| it.text.len());
        clock.digests.push_back(script.digest);
    }

    /// Returns the length of its text. Its place in the clock stays until the hand gets there.
    fn remove(&self, digest: &Digest) -> usize {
        self.scripts.remove(digest).map_or(0, |(_, script)| script.text.len())
    }

    fn keep_sent_after(&self, time: u64) {
        let mut clock = self.clock.lock();
        self.scripts.retain(|_, script| script.sent_at.load(Relaxed) > time);
        clock.digests = self.scripts.iter().map(|it| it.digest).collect();
        clock.bytes = self.scripts.iter().map(|it| it.text.len() + ENTRY_SIZE).sum();
    }
}

/// Script bodies, shared by the workers.
pub struct Store {
    /// Apart from the others, so that a flood of EVALs cannot push out what SCRIPT LOAD has promised.
    loaded: Cache,
    evaluated: Cache,
    /// The long scripts that are kept or in use, by a hash that is far quicker than their digest.
    long: DashMap<u64, Weak<Script>>,
    /// The digests of the short ones that came more than once, by the same hash.
    short: DashMap<u64, Digest, ahash::RandomState>,
    hasher: ahash::RandomState,
    /// Scripts that only the nodes may have, with the time of the search for their bodies.
    foreign: DashMap<Digest, Instant>,
    prelude: ArcSwapOption<Prelude>,
    flushes: AtomicU32,
    /// The time of the last SCRIPT FLUSH that was heeded.
    flushed_at: AtomicU64,
    pub(super) libraries: Libraries,
    size: IntGauge,
    pub(super) resends: IntCounter,
    pub(super) unknown: IntCounter,
    pub(super) function_copies: IntCounter,
}

impl Store {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            loaded: Cache::default(),
            evaluated: Cache::default(),
            long: DashMap::new(),
            short: DashMap::default(),
            hasher: ahash::RandomState::new(),
            foreign: DashMap::new(),
            prelude: ArcSwapOption::empty(),
            flushes: AtomicU32::new(0),
            flushed_at: AtomicU64::new(0),
            libraries: Libraries::default(),
            size: metrics.gauge(
                "script_store_bytes",
                "Memory taken by the script bodies that are kept for nodes that lack them.",
            ),
            resends: metrics.counter(
                "script_resends_total",
                "EVALSHA calls that were sent again with their body after a node said NOSCRIPT.",
            ),
            unknown: metrics.counter(
                "unknown_scripts_total",
                "EVALSHA calls that got NOSCRIPT because the proxy did not have the body either.",
            ),
            function_copies: metrics.counter(
                "function_copies_total",
                "Times that the loaded function libraries were copied to a master that had none.",
            ),
        }
    }

    pub(super) fn get(&self, digest: Digest) -> Option<Arc<Script>> {
        self.loaded.get(&digest).or_else(|| self.evaluated.get(&digest))
    }

    pub(super) fn find(&self, text: &[u8]) -> Option<Arc<Script>> {
        let (hash, is_it) = (self.hasher.hash_one(text), |it: &Arc<Script>| it.text == text);
        if text.len() > LONG_SCRIPT {
            return self.long.get(&hash)?.upgrade().filter(is_it);
        }
        let known = self.short.get(&hash).map(|digest| *digest);
        known.and_then(|digest| self.get(digest)).filter(is_it).or_else(|| {
            let script = self.get(digest(text))?;
            if self.short.len() >= MOST_INDEXED {
                self.short.clear();
            }
            self.short.insert(hash, script.digest);
            Some(script)
        })
    }

    /// Lets [`Self::find`] find a long script for as long as anyone holds it.
    pub(super) fn index(&self, script: &Arc<Script>) {
        if self.long.len() >= MOST_INDEXED {
            self.long.retain(|_, script| script.strong_count() > 0);
        }
        self.long.insert(self.hasher.hash_one(&script.text[..]), Arc::downgrade(script));
    }

    /// Whether a server has accepted it from a user who may load scripts.
    pub(super) fn was_loaded(&self, digest: Digest) -> bool {
        self.loaded.scripts.contains_key(&digest)
    }

    pub(super) fn add_loaded(&self, script: &Arc<Script>) {
        script.sent_at.store(now(), Relaxed);
        self.loaded.insert(script, BUDGET);
        self.show_size();
    }

    /// Nothing was promised about these, so they take at most a quarter of `memory_limit`.
    pub(super) fn add_evaluated(&self, script: &Arc<Script>, memory_limit: usize) {
        script.sent_at.store(now(), Relaxed);
        if self.get(script.digest).is_none() {
            self.evaluated.insert(script, BUDGET.min(memory_limit / 4));
            self.show_size();
        }
    }

    /// For a script that turned out not to compile.
    pub(super) fn forget_evaluated(&self, digest: Digest) {
        let mut clock = self.evaluated.clock.lock();
        clock.bytes -= self.evaluated.remove(&digest);
        drop(clock);
        self.show_size();
    }

    /// Every script, with whether it was loaded rather than evaluated.
    pub(super) fn all(&self) -> Vec<(bool, Arc<Script>)> {
        let of = |cache: &Cache, is_loaded| {
            Vec::from_iter(cache.scripts.iter().map(|it| (is_loaded, it.clone())))
        };
        [of(&self.evaluated, false), of(&self.loaded, true)].concat()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.loaded.scripts.is_empty() && self.evaluated.scripts.is_empty()
    }

    pub(super) fn is_foreign(&self, digest: Digest) -> bool {
        self.foreign.get(&digest).is_some_and(|since| since.elapsed() < FOREIGN_FOR)
    }

    pub(super) fn set_foreign(&self, digest: Digest, is_foreign: bool) {
        if self.foreign.len() >= MOST_INDEXED {
            self.foreign.clear();
        }
        match is_foreign {
            true => drop(self.foreign.insert(digest, Instant::now())),
            false => drop(self.foreign.remove(&digest)),
        }
    }

    /// Forgets the scripts that were sent before a SCRIPT FLUSH, through whichever proxy.
    pub(super) fn flush(&self, time: u64) {
        if self.flushed_at.swap(time, Relaxed) != time {
            self.loaded.keep_sent_after(time);
            self.evaluated.keep_sent_after(time);
            self.foreign.clear();
            self.show_size();
            self.flushes.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn flushes(&self) -> u32 {
        self.flushes.load(Relaxed)
    }

    pub(super) fn prelude(&self, commands: &CommandTable) -> Arc<Prelude> {
        let known = self.prelude.load_full().filter(|it| it.version == commands.version());
        known.unwrap_or_else(|| {
            let prelude = Arc::new(Prelude::new(commands));
            self.prelude.store(Some(prelude.clone()));
            prelude
        })
    }

    fn show_size(&self) {
        let loaded = self.loaded.clock.lock().bytes;
        self.size.set((loaded + self.evaluated.clock.lock().bytes) as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_stays_within_the_budget_and_spares_what_is_in_use() {
        let (cache, key) = (Cache::default(), |number| digest(&[number; 1024]));
        for number in 0..100 {
            cache.insert(&Script::new(&[number; 1024], Analysis::default()), 32 << 10);
            assert!(cache.get(&key(0)).is_some());
            assert!(cache.clock.lock().bytes <= 32 << 10);
            if number % 10 == 5 {
                cache.clock.lock().bytes -= cache.remove(&key(number));
            }
        }
        assert!(cache.get(&key(1)).is_none() && cache.get(&key(99)).is_some());
        let clock = cache.clock.lock();
        assert_eq!(clock.bytes, (cache.scripts.len() << 10) + clock.digests.len() * ENTRY_SIZE);
    }
}
