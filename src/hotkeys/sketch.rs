//! One worker's estimate of its busiest keys, in fixed memory.
//!
//! A key may live in any counter of one small bucket. A newcomer takes over the weakest of them
//! with a chance of one in that counter's samples, so rare keys displace one another and leave the
//! busy ones alone. A counter starts from nothing, so a key is never credited with another's load.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::Effect;

const BUCKETS: usize = 512;
const WAYS: usize = 4;
/// The time constant of the rates, in seconds: a new load shows by nine tenths within a second.
const MEMORY: f32 = 0.4;

/// Requests per second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub reads: f32,
    pub writes: f32,
}

impl Rates {
    pub fn total(self) -> f32 {
        self.reads + self.writes
    }
}

/// Folds the requests of one period into a moving rate.
#[derive(Clone, Copy)]
pub struct Smoothing {
    kept: f32,
    per_request: f32,
}

impl Smoothing {
    pub fn over(period: Duration) -> Self {
        let seconds = period.as_secs_f32().max(1e-3);
        let kept = (-seconds / MEMORY).exp();
        Self { kept, per_request: (1.0 - kept) / seconds }
    }

    pub fn apply(self, rate: f32, requests: f32) -> f32 {
        rate * self.kept + requests * self.per_request
    }
}

#[derive(Clone, Default)]
struct Counter {
    hash: u64,
    /// The recent requests that it stands for; zero if it is free.
    weight: f32,
    /// Requests since the last [`Sketch::settle`].
    fresh: Rates,
    rates: Rates,
    /// Kept only for keys that are busy enough to be listed, so that the rest cost no allocation.
    key: Option<Arc<[u8]>>,
}

pub struct Sketch {
    buckets: Vec<[Counter; WAYS]>,
    hasher: ahash::RandomState,
    random: fastrand::Rng,
    /// Keys with fewer requests per second are not listed.
    pub floor: f32,
}

impl Sketch {
    pub fn new(seed: u64) -> Self {
        Self {
            buckets: Vec::new(),
            hasher: ahash::RandomState::with_seeds(seed, 1, 2, 3),
            random: fastrand::Rng::with_seed(seed),
            floor: 0.0,
        }
    }

    /// Counts a sample that stands for `requests`.
    pub fn add(&mut self, key: &[u8], effect: Effect, requests: f32) {
        if self.buckets.is_empty() {
            self.buckets.resize(BUCKETS, Default::default());
        }
        let hash = self.hasher.hash_one(key);
        let bucket = &mut self.buckets[hash as usize % BUCKETS];
        let counter = match bucket.iter().position(|counter| counter.hash == hash) {
            Some(way) => &mut bucket[way],
            None => {
                let [first, others @ ..] = bucket;
                let weakest = others.iter_mut().fold(first, |weakest, counter| {
                    if counter.weight < weakest.weight { counter } else { weakest }
                });
                if self.random.f32() * weakest.weight > requests {
                    return;
                }
                *weakest = Counter { hash, ..Counter::default() };
                weakest
            }
        };
        match effect {
            Effect::Read => counter.fresh.reads += requests,
            Effect::Write => counter.fresh.writes += requests,
        }
        counter.weight += requests;
        if counter.key.is_none() && counter.weight >= self.floor * MEMORY {
            counter.key = Some(key.into());
        }
    }

    /// Ends a period, and lists the keys whose rates reach the floor.
    pub fn settle(&mut self, smoothing: Smoothing) -> Vec<(Arc<[u8]>, Rates)> {
        let mut listed = Vec::new();
        for counter in self.buckets.iter_mut().flatten().filter(|counter| counter.weight > 0.0) {
            let (rates, fresh) = (&mut counter.rates, std::mem::take(&mut counter.fresh));
            rates.reads = smoothing.apply(rates.reads, fresh.reads);
            rates.writes = smoothing.apply(rates.writes, fresh.writes);
            counter.weight = rates.total() * MEMORY;
            if counter.weight < 0.1 {
                *counter = Counter::default();
            } else if rates.total() >= self.floor {
                listed.extend(counter.key.clone().map(|key| (key, *rates)));
            }
        }
        listed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A second of a million requests for keys that never repeat, sampled one in 32, with one
    /// sample in `one_in` for the key `hot`.
    fn listed_after_a_second(seed: u64, one_in: u32) -> Vec<(Arc<[u8]>, Rates)> {
        let (mut sketch, mut listed) = (Sketch::new(seed), Vec::new());
        sketch.floor = 333.0;
        for period in 0..5 {
            for sample in period * 6250..(period + 1) * 6250u32 {
                let cold = sample.to_le_bytes();
                let key = if sample % one_in == 0 { b"hot" } else { &cold[..] };
                sketch.add(key, Effect::Read, 32.0);
            }
            listed = sketch.settle(Smoothing::over(Duration::from_millis(200)));
        }
        listed
    }

    #[test]
    fn a_key_with_a_thousandth_of_the_load_stands_out_within_a_second() {
        for seed in 0..20 {
            let [(key, rates)] = &listed_after_a_second(seed, 800)[..] else {
                panic!("seed {seed}: not exactly one key is listed");
            };
            assert_eq!(&key[..], b"hot");
            assert!((1000.0..1300.0).contains(&rates.reads), "{rates:?} of 1,250 a second");
        }
    }

    #[test]
    fn reads_and_writes_are_told_apart_and_fade() {
        let (mut sketch, second) = (Sketch::new(1), Smoothing::over(Duration::from_secs(1)));
        sketch.add(b"a", Effect::Read, 300.0);
        sketch.add(b"a", Effect::Write, 100.0);
        let (_, rates) = sketch.settle(second)[0];
        assert_eq!((rates.reads.round(), rates.writes.round()), (275.0, 92.0));
        assert_eq!(sketch.settle(Smoothing::over(Duration::from_secs(10))), []);
    }
}
