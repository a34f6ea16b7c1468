//! The keys with the largest recent replies.

use std::time::{Duration, Instant};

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
