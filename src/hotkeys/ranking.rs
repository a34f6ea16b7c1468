//! Which keys are hot, from the rates of all workers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;

use super::sketch::Rates;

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
