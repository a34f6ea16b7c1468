//! A map that forgets what has not been used for a second or two.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use tokio::time::Instant;

const GENERATION: Duration = Duration::from_secs(1);
const KEYS_IN_A_GENERATION: usize = 28_000;

/// Only the digests of the keys are kept.
#[derive(Default)]
pub struct Recent<V> {
    hasher: RandomState,
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
    began: Option<Instant>,
}

impl<V: Default> Recent<V> {
    /// Call it before each batch, with the time at which that began to arrive.
    pub fn age(&mut self, now: Instant) {
        let age = now.saturating_duration_since(*self.began.get_or_insert(now));
        if age >= GENERATION || self.young.len() > KEYS_IN_A_GENERATION {
            let young = std::mem::take(&mut self.young);
            self.old = if age < GENERATION * 2 { young } else { HashMap::new() };
            self.began = Some(now);
        }
    }

    pub fn entry(&mut self, key: impl Hash) -> &mut V {
        let key = self.hasher.hash_one(key);
        self.young.entry(key).or_insert_with(|| self.old.remove(&key).unwrap_or_default())
    }
}
