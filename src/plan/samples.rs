//! Samples of the keys in the traffic, of a fixed size.

use std::collections::{BTreeMap, HashMap};

use ahash::RandomState;

pub const SAMPLE_SIZE: usize = 20_000;
pub const LARGE_BYTES: u64 = 100_000;
pub const MOST_NAMED: usize = 10;

#[derive(Clone)]
pub struct SampledKey {
    pub db: u32,
    pub name: Vec<u8>,
    pub bytes: u64,
    /// How many keys, or uses of keys, it stands for.
    pub weight: f64,
}

pub struct Samples {
    pub use_count: u64,
    /// Each use is as likely to be here as any other.
    uses: Vec<(u32, Vec<u8>)>,
    /// The keys with the least digests, so each key is as likely to be here as any other.
    keys: BTreeMap<u64, SampledKey>,
    /// By the largest write to each.
    pub largest: Vec<SampledKey>,
    hasher: RandomState,
    rng: fastrand::Rng,
}

impl Samples {
    /// Its seeds are fixed, so that a capture always gives the same plan.
    pub fn new() -> Self {
        let (use_count, uses, keys, largest) = Default::default();
        let (hasher, rng) = (RandomState::with_seeds(1, 2, 3, 4), fastrand::Rng::with_seed(1));
        Self { use_count, uses, keys, largest, hasher, rng }
    }

    pub fn note(&mut self, db: u32, name: &[u8], written: u64) {
        self.use_count += 1;
        if self.uses.len() < SAMPLE_SIZE {
            self.uses.push((db, name.into()));
        } else if let Some(replaced) = self.uses.get_mut(self.rng.u64(..self.use_count) as usize) {
            *replaced = (db, name.into());
        }
        let sampled = || SampledKey { db, name: name.into(), bytes: written, weight: 1.0 };
        let digest = self.hasher.hash_one((db, name));
        if self.keys.len() < SAMPLE_SIZE
            || self.keys.last_key_value().is_some_and(|it| digest <= *it.0)
        {
            let key = self.keys.entry(digest).or_insert_with(sampled);
            key.bytes = key.bytes.max(written);
            if self.keys.len() > SAMPLE_SIZE {
                self.keys.pop_last();
            }
        }
        if written >= LARGE_BYTES {
            self.largest.push(sampled());
            keep_largest(&mut self.largest);
        }
    }

    pub fn keys(&self) -> Vec<SampledKey> {
        self.keys.values().cloned().collect()
    }

    /// The most used comes first.
    pub fn uses(&self) -> Vec<SampledKey> {
        let mut counts = HashMap::<_, f64>::new();
        let weight = self.use_count as f64 / self.uses.len() as f64;
        self.uses.iter().for_each(|key| *counts.entry(key).or_default() += weight);
        let keys = counts.into_iter().map(|((db, name), weight)| SampledKey {
            db: *db,
            name: name.clone(),
            bytes: 0,
            weight,
        });
        let mut keys = Vec::from_iter(keys);
        keys.sort_by(|one, other| {
            other
                .weight
                .total_cmp(&one.weight)
                .then((one.db, &one.name).cmp(&(other.db, &other.name)))
        });
        keys
    }
}

pub fn keep_largest(keys: &mut Vec<SampledKey>) {
    keys.sort_by_key(|key| std::cmp::Reverse(key.bytes));
    let mut kept: Vec<SampledKey> = Vec::new();
    for key in keys.drain(..).take_while(|key| key.bytes >= LARGE_BYTES) {
        if kept.len() < MOST_NAMED && kept.iter().all(|it| (it.db, &it.name) != (key.db, &key.name))
        {
            kept.push(key);
        }
    }
    *keys = kept;
}
