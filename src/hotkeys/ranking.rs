//! Which keys are hot, from the rates of all workers, and which have the largest replies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;

use super::sketch::Rates;
use crate::keyspace::{key_matches, parse_stored};

/// How often the rates are settled and ranked.
pub const TICK: Duration = Duration::from_millis(200);
/// Longer names are never hot, which bounds the memory that names take.
pub const MAX_KEY: usize = 1024;
pub const REPORTED_KEYS: usize = 100;
const MAX_HOT_KEYS: usize = 1024;
/// A hot key is released once it has stayed below half the threshold for this long.
const COOLING: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct HotKey {
    pub key: Arc<[u8]>,
    pub rates: Rates,
    /// Through all proxies.
    pub fleet_rates: Rates,
    here: Heat,
    in_fleet: Heat,
}

/// Until when a key counts as hot, by its reads and by its writes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Heat {
    reads: Option<Instant>,
    writes: Option<Instant>,
}

impl Heat {
    fn update(&mut self, rates: Rates, threshold: f32, now: Instant) {
        for (until, rate) in [(&mut self.reads, rates.reads), (&mut self.writes, rates.writes)] {
            let needed = if until.is_some() { threshold / 2.0 } else { threshold };
            *until =
                if rate >= needed { Some(now + COOLING) } else { until.filter(|it| *it > now) };
        }
    }
}

impl HotKey {
    pub fn is_read_hot(&self) -> bool {
        self.here.reads.or(self.in_fleet.reads).is_some()
    }

    /// By this proxy's reads alone.
    pub fn is_read_hot_here(&self) -> bool {
        self.here.reads.is_some()
    }

    pub fn is_write_hot(&self) -> bool {
        self.here.writes.or(self.in_fleet.writes).is_some()
    }
}

/// The rates of keys, and the rate at which one is hot.
pub struct Load {
    pub rates: AHashMap<Arc<[u8]>, Rates>,
    pub threshold: f32,
}

impl Load {
    /// `parts` may name a key several times.
    pub fn sum(parts: impl IntoIterator<Item = (Arc<[u8]>, Rates)>, threshold: f32) -> Self {
        let mut rates = AHashMap::<_, Rates>::new();
        for (key, part) in parts {
            let sum = rates.entry(key).or_default();
            sum.reads += part.reads;
            sum.writes += part.writes;
        }
        Self { rates, threshold }
    }
}

/// The keys that are hot now, hottest first.
pub fn rank(before: &[HotKey], here: &Load, fleet: &Load, now: Instant) -> Vec<HotKey> {
    let mut keys =
        AHashMap::from_iter(before.iter().map(|hot| (&hot.key, (hot.here, hot.in_fleet))));
    here.rates.keys().chain(fleet.rates.keys()).for_each(|key| _ = keys.entry(key).or_default());
    let hot = keys.into_iter().filter_map(|(key, (mut heat, mut fleet_heat))| {
        let [rates, others] =
            [here, fleet].map(|it| it.rates.get(key).copied().unwrap_or_default());
        // The totals are older than this proxy's own part of them, and lack it while it is alone.
        let fleet_rates =
            Rates { reads: others.reads.max(rates.reads), writes: others.writes.max(rates.writes) };
        heat.update(rates, here.threshold, now);
        fleet_heat.update(fleet_rates, fleet.threshold, now);
        ([heat, fleet_heat] != [Heat::default(); 2]).then(|| HotKey {
            key: key.clone(),
            rates,
            fleet_rates,
            here: heat,
            in_fleet: fleet_heat,
        })
    });
    let mut hot: Vec<_> = hot.collect();
    hot.sort_unstable_by(|left, right| {
        right.fleet_rates.total().total_cmp(&left.fleet_rates.total())
    });
    hot.truncate(MAX_HOT_KEYS);
    hot
}

/// So many large replies are listed, each for so long.
const KEPT: usize = 32;
const MEMORY: Duration = Duration::from_secs(600);

pub struct LargeReply {
    pub key: Box<[u8]>,
    /// The size of the largest.
    pub bytes: usize,
    pub count: u64,
    last_seen: Instant,
}

/// Largest first.
#[derive(Default)]
pub struct LargeReplies(Vec<LargeReply>);

impl LargeReplies {
    pub fn record(&mut self, key: &[u8], bytes: usize, now: Instant) {
        self.0.retain(|reply| now - reply.last_seen < MEMORY);
        match self.0.iter_mut().find(|reply| *reply.key == *key) {
            Some(reply) => {
                reply.bytes = reply.bytes.max(bytes);
                reply.count += 1;
                reply.last_seen = now;
            }
            None => self.0.push(LargeReply { key: key.into(), bytes, count: 1, last_seen: now }),
        }
        self.0.sort_by_key(|reply| std::cmp::Reverse(reply.bytes));
        self.0.truncate(KEPT);
    }

    pub fn recent(&self) -> impl Iterator<Item = &LargeReply> {
        self.0.iter().filter(|reply| reply.last_seen.elapsed() < MEMORY)
    }
}
/// Whether the name that clients know a key by matches one of the globs.
pub fn matches_any(globs: &[Vec<u8>], stored: &[u8]) -> bool {
    !globs.is_empty()
        && parse_stored(stored)
            .is_some_and(|(_, key)| globs.iter().any(|glob| key_matches(glob, key)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads(key: &str, reads: f32) -> (Arc<[u8]>, Rates) {
        (key.as_bytes().into(), Rates { reads, writes: 0.0 })
    }

    #[test]
    fn the_rates_of_workers_add_up() {
        let rates = [reads("a", 600.0), reads("b", 900.0), reads("c", 5000.0), reads("a", 600.0)];
        let hot = rank(&[], &Load::sum(rates, 1000.0), &Load::sum([], f32::MAX), Instant::now());
        let hot: Vec<_> = hot.iter().map(|hot| (hot.key.clone(), hot.rates)).collect();
        assert_eq!(hot, [reads("c", 5000.0), reads("a", 1200.0)]);
    }

    #[test]
    fn a_key_can_be_hot_in_the_fleet_alone() {
        let here = Load::sum([reads("a", 400.0), reads("b", 400.0)], 1000.0);
        let fleet = Load::sum([reads("a", 8000.0), reads("b", 4000.0), reads("c", 6000.0)], 5000.0);
        let hot = rank(&[], &here, &fleet, Instant::now());
        assert!(hot.iter().all(|it| it.is_read_hot() && !it.is_read_hot_here()));
        let rates = hot.iter().map(|it| (it.key[0], it.rates.reads, it.fleet_rates.reads));
        assert_eq!(Vec::from_iter(rates), [(b'a', 400.0, 8000.0), (b'c', 0.0, 6000.0)]);
    }

    #[test]
    fn a_key_around_the_threshold_does_not_flap() {
        let each_second = [900, 1000, 700, 1100, 500, 100, 600, 400, 0, 400, 900];
        let (start, mut hot, mut seen) = (Instant::now(), Vec::new(), String::new());
        for (second, rate) in (0..).zip(each_second) {
            let now = start + Duration::from_secs(second);
            let here = Load::sum([reads("a", rate as f32)], 1000.0);
            hot = rank(&hot, &here, &Load::sum([], f32::MAX), now);
            seen.push(if hot.is_empty() { '-' } else { 'H' });
        }
        assert_eq!(seen, "-HHHHHHHH--");
    }
}
