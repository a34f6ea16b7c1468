//! Tells every worker, without a lock or a message, what has been written through this process.
//!
//! A write is counted after it has run and before its client is told. Whoever relies on a value
//! notes the count before reading it, and compares before each use.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const BUCKETS: usize = 16384;
const FILTER_BITS: u64 = 32;
const ONE_CLAIM: u64 = 1 << FILTER_BITS;

/// Shared by the keys that hash to it.
#[derive(Default)]
struct Bucket {
    /// The number of claims, above a Bloom filter of their keys. It keeps writes to other keys from
    /// being counted, so they neither disturb hot keys nor contend for the cache line.
    claims: AtomicU64,
    writes: AtomicU64,
}

pub struct Writes {
    hasher: ahash::RandomState,
    buckets: Box<[Bucket]>,
    anywhere: AtomicU64,
}

impl Writes {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            hasher: ahash::RandomState::new(),
            buckets: (0..BUCKETS).map(|_| Bucket::default()).collect(),
            anywhere: AtomicU64::new(0),
        })
    }

    #[inline]
    pub fn key_written(&self, key: &[u8]) {
        let (index, bits) = self.locate(key);
        let bucket = &self.buckets[index];
        if bucket.claims.load(SeqCst) & bits == bits {
            bucket.writes.fetch_add(1, SeqCst);
        }
    }

    pub fn anything_written(&self) {
        self.anywhere.fetch_add(1, SeqCst);
    }

    /// Counts the commands that may have written keys without naming them.
    pub fn unnamed(&self) -> u64 {
        self.anywhere.load(SeqCst)
    }

    /// Has the key's writes counted from now on.
    pub fn claim(self: &Arc<Self>, key: &[u8]) -> Claim {
        let (index, bits) = self.locate(key);
        let bucket = &self.buckets[index];
        bucket.claims.update(SeqCst, SeqCst, |claims| (claims + ONE_CLAIM) | bits);
        Claim { table: self.clone(), index, writes: bucket.writes.load(SeqCst) }
    }

    #[inline]
    fn locate(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        let bit = |shift: u32| 1 << ((hash >> shift) % FILTER_BITS);
        (hash as usize % BUCKETS, bit(32) | bit(40) | bit(48))
    }
}

pub struct Claim {
    table: Arc<Writes>,
    index: usize,
    writes: u64,
}

impl Claim {
    /// True after any write to the key, and rarely after one to another key.
    pub fn was_written(&self) -> bool {
        self.table.buckets[self.index].writes.load(SeqCst) != self.writes
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let release = |claims| if claims < 2 * ONE_CLAIM { 0 } else { claims - ONE_CLAIM };
        self.table.buckets[self.index].claims.update(SeqCst, SeqCst, release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_claim_sees_its_write_however_crowded_its_bucket() {
        let (writes, keys) = (Writes::new(), (0..50_000u32).map(u32::to_le_bytes));
        let passing: Vec<_> = keys.clone().map(|key| writes.claim(&key)).collect();
        let claims: Vec<_> = keys.clone().map(|key| writes.claim(&key)).collect();
        drop(passing);
        assert!(!claims.iter().any(Claim::was_written));
        for (key, claim) in keys.zip(claims) {
            let fresh = writes.claim(&key);
            writes.key_written(&key);
            assert!(claim.was_written() && fresh.was_written());
        }
        assert!(writes.buckets.iter().all(|bucket| bucket.claims.load(SeqCst) == 0));
    }
}
