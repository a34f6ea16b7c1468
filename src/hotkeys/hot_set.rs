//! The keys whose reads one worker spreads.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ahash::AHashMap;

use super::cache::Cache;
use super::copies::Copies;
use super::entry::Entry;
use super::ranking::{HotKey, MAX_KEY, REPORTED_KEYS, matches_any};
use super::registry::Handled;
use super::sketch::Smoothing;
use super::spreader::Spreader;
use super::status::{HotRead, Obstacle, Status};
use crate::cluster::Gateway;
use crate::command::Command;
use crate::config::HotKeyMode;
use crate::keyspace::{Slot, slot_of};
use crate::resp::Request;

/// Past these numbers, `hot_keys.always` adds no more keys.
const MAX_CACHED_KEYS: usize = 32_768;
const MAX_COPIED_KEYS: usize = 1024;
/// The reads that make up for a renewal, which is due about once per `hot_keys.max_staleness`.
const LEAST_CACHED_READS: f32 = 8.0;
const LEAST_COPIED_READS: f32 = 200.0;
/// A key that `hot_keys.always` added is forgotten when it has not been read for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

pub struct HotSet {
    pub spreader: Rc<Spreader>,
    members: RefCell<AHashMap<Arc<[u8]>, Member>>,
    has_patterns: Cell<bool>,
}

struct Member {
    method: Method,
    /// It is here because of `hot_keys.always`.
    is_listed: bool,
    /// It is hot only with the other proxies' reads, and this worker has too few to gain anything.
    is_rare: bool,
    kept_until: Instant,
    fresh_reads: u32,
    reads_per_second: f32,
}

enum Method {
    Cache(Rc<Cache>),
    Copies(Rc<Copies>),
}

impl HotSet {
    pub fn new(spreader: Rc<Spreader>) -> Self {
        let has_patterns = Cell::new(!spreader.settings().hot_keys.always.is_empty());
        Self { spreader, members: RefCell::default(), has_patterns }
    }

    #[inline]
    pub fn read(
        &self,
        gateway: &Rc<Gateway>,
        command: &Command,
        request: Request<'_>,
        key: &[u8],
        slot: Slot,
    ) -> HotRead {
        let mut members = self.members.borrow_mut();
        if let Some(member) = members.get_mut(key) {
            return member.read(gateway, command, request);
        }
        if !self.has_patterns.get() || !self.admits_by_pattern(key, members.len()) {
            return HotRead::Owner;
        }
        let key = Arc::<[u8]>::from(key);
        let member = members.entry(key.clone()).or_insert(self.member(key, slot));
        member.read(gateway, command, request)
    }

    /// Takes on the keys that have become hot, lets go of the rest, and tells what is being done.
    pub fn update(&self, hot: &[HotKey], smoothing: Smoothing) -> Vec<Handled> {
        let (mut members, now) = (self.members.borrow_mut(), Instant::now());
        if self.spreader.reload() {
            members.clear();
        }
        let settings = &self.spreader.settings().hot_keys;
        self.has_patterns.set(!settings.always.is_empty());
        let is_wanted =
            |hot: &&HotKey| hot.is_read_hot() && !matches_any(&settings.never, &hot.key);
        let least_reads = match self.spreader.registry.mode {
            HotKeyMode::Cache => LEAST_CACHED_READS,
            _ => LEAST_COPIED_READS,
        } / settings.max_staleness.as_secs_f32().min(1.0);
        for hot @ HotKey { key, .. } in hot.iter().filter(is_wanted) {
            let member = members.entry(key.clone());
            let member = member.or_insert_with(|| self.member(key.clone(), slot_of(key)));
            let needed = if member.is_rare { least_reads } else { least_reads / 2.0 };
            let reads = member
                .reads_per_second
                .max(hot.rates.reads / self.spreader.settings().workers as f32);
            member.is_rare = !(hot.is_read_hot_here() || member.is_listed || reads >= needed);
            member.kept_until = now;
        }
        members.retain(|_, member| member.age(smoothing, now));
        self.make_room(&members);
        self.spreader.flush_counters();

        let mut listed: Vec<_> = members.iter().filter(|(_, member)| member.is_listed).collect();
        if listed.len() > REPORTED_KEYS {
            listed.select_nth_unstable_by(REPORTED_KEYS, |(_, left), (_, right)| {
                right.reads_per_second.total_cmp(&left.reads_per_second)
            });
            listed.truncate(REPORTED_KEYS);
        }
        let found = hot.iter().take(REPORTED_KEYS).filter_map(|it| members.get_key_value(&it.key));
        let found = found.filter(|(_, member)| !member.is_listed);
        found.chain(listed).map(|(key, member)| member.describe(key)).collect()
    }

    fn admits_by_pattern(&self, key: &[u8], members: usize) -> bool {
        let settings = &self.spreader.settings().hot_keys;
        let is_cache = self.spreader.registry.mode == HotKeyMode::Cache;
        members < if is_cache { MAX_CACHED_KEYS } else { MAX_COPIED_KEYS }
            && key.len() <= MAX_KEY
            && matches_any(&settings.always, key)
            && !matches_any(&settings.never, key)
    }

    fn member(&self, key: Arc<[u8]>, slot: Slot) -> Member {
        let is_listed = matches_any(&self.spreader.settings().hot_keys.always, &key);
        let entry = Entry::new(&self.spreader, key, slot);
        let method = match self.spreader.registry.mode {
            HotKeyMode::Cache => Method::Cache(Cache::new(entry)),
            _ => Method::Copies(Copies::new(entry)),
        };
        let kept_until = Instant::now();
        Member {
            method,
            is_listed,
            is_rare: !is_listed,
            kept_until,
            fresh_reads: 0,
            reads_per_second: 0.0,
        }
    }

    /// Keeps an eighth of the cache free for hotter keys, at the cost of this worker's coldest.
    fn make_room(&self, members: &AHashMap<Arc<[u8]>, Member>) {
        let (settings, registry) = (self.spreader.settings(), &self.spreader.registry);
        let (used, goal) =
            (registry.cache_bytes.load(Relaxed), settings.hot_keys.cache_size / 8 * 7);
        registry.counters.cache_bytes.set(used as i64);
        if used <= goal {
            return;
        }
        let caches = members.values().filter_map(|member| match &member.method {
            Method::Cache(cache) => Some((member.reads_per_second, cache)),
            Method::Copies(_) => None,
        });
        let mut caches: Vec<_> = caches.collect();
        caches.sort_unstable_by(|(left, _), (right, _)| left.total_cmp(right));
        let own: usize = caches.iter().map(|(_, cache)| cache.bytes()).sum();
        let mut excess = (used - goal).min(own.saturating_sub(goal / settings.workers));
        for (_, cache) in caches {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(cache.bytes());
            cache.clear();
        }
    }
}

impl Member {
    fn read(&mut self, gateway: &Rc<Gateway>, command: &Command, request: Request<'_>) -> HotRead {
        self.fresh_reads = self.fresh_reads.saturating_add(1);
        match &self.method {
            _ if self.is_rare => HotRead::Owner,
            Method::Cache(cache) => cache.read(gateway, request),
            Method::Copies(copies) => copies.read(gateway, command, request),
        }
    }

    /// Ends a period, and returns whether the key stays.
    fn age(&mut self, smoothing: Smoothing, now: Instant) -> bool {
        let reads = std::mem::take(&mut self.fresh_reads);
        self.reads_per_second = smoothing.apply(self.reads_per_second, reads as f32);
        if self.is_listed && reads > 0 {
            self.kept_until = now + IDLE_LIMIT;
        }
        if let Method::Cache(cache) = &self.method {
            cache.tidy(now);
        }
        self.kept_until >= now
    }

    fn describe(&self, key: &Arc<[u8]>) -> Handled {
        let status = match &self.method {
            _ if self.is_rare => Status::LeftAlone(Obstacle::TooFewReads),
            Method::Cache(cache) => cache.status(),
            Method::Copies(copies) => copies.status(),
        };
        Handled { key: key.clone(), reads_per_second: self.reads_per_second, status }
    }
}
