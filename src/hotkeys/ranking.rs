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
    reads_hot_until: Option<Instant>,
    writes_hot_until: Option<Instant>,
}

impl HotKey {
    pub fn is_read_hot(&self) -> bool {
        self.reads_hot_until.is_some()
    }

    pub fn is_write_hot(&self) -> bool {
        self.writes_hot_until.is_some()
    }
}

/// The keys that are hot now, hottest first. `rates` may name a key once for each worker.
pub fn rank<'a>(
    before: &'a [HotKey],
    rates: impl Iterator<Item = &'a (Arc<[u8]>, Rates)>,
    threshold: f32,
    now: Instant,
) -> Vec<HotKey> {
    let mut keys: AHashMap<_, _> = before
        .iter()
        .map(|hot| (&hot.key, (Rates::default(), hot.reads_hot_until, hot.writes_hot_until)))
        .collect();
    for (key, part) in rates {
        let (sum, ..) = keys.entry(key).or_default();
        sum.reads += part.reads;
        sum.writes += part.writes;
    }
    let hot_until = |until: Option<Instant>, rate: f32| {
        let needed = if until.is_some() { threshold / 2.0 } else { threshold };
        if rate >= needed { Some(now + COOLING) } else { until.filter(|until| *until > now) }
    };
    let hot = keys.into_iter().filter_map(|(key, (rates, reads, writes))| {
        let (reads_hot_until, writes_hot_until) =
            (hot_until(reads, rates.reads), hot_until(writes, rates.writes));
        reads_hot_until.or(writes_hot_until)?;
        Some(HotKey { key: key.clone(), rates, reads_hot_until, writes_hot_until })
    });
    let mut hot: Vec<_> = hot.collect();
    hot.sort_unstable_by(|left, right| right.rates.total().total_cmp(&left.rates.total()));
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
        let hot = rank(&[], rates.iter(), 1000.0, Instant::now());
        let hot: Vec<_> = hot.iter().map(|hot| (hot.key.clone(), hot.rates)).collect();
        assert_eq!(hot, [reads("c", 5000.0), reads("a", 1200.0)]);
    }

    #[test]
    fn a_key_around_the_threshold_does_not_flap() {
        let each_second = [900, 1000, 700, 1100, 500, 100, 600, 400, 0, 400, 900];
        let (start, mut hot, mut seen) = (Instant::now(), Vec::new(), String::new());
        for (second, rate) in (0..).zip(each_second) {
            let now = start + Duration::from_secs(second);
            hot = rank(&hot, [reads("a", rate as f32)].iter(), 1000.0, now);
            seen.push(if hot.is_empty() { '-' } else { 'H' });
        }
        assert_eq!(seen, "-HHHHHHHH--");
    }
}
