//! Splices two nodes' streams of one topic, so that its upstream can move without a gap or a repeat.
//!
//! Messages carry no id, so they are matched by content. The second stream begins somewhere among
//! the *early* messages of the first, and holds all of the *late* ones.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use crate::resp::Reply;

#[derive(Default)]
pub struct Overlap {
    hasher: RandomState,
    early: HashMap<u64, u32>,
    /// Passed on from the first stream, and not yet matched in the second.
    late: HashMap<u64, u32>,
    is_late: bool,
    /// An early message was repeated, so the second stream's copy could be either.
    is_ambiguous: bool,
}

impl Overlap {
    /// Takes a message that was passed on from the first stream.
    pub fn note(&mut self, frame: &Reply) {
        let digest = self.hasher.hash_one(frame.raw());
        self.is_ambiguous |= self.early.contains_key(&digest);
        *if self.is_late { &mut self.late } else { &mut self.early }.entry(digest).or_default() +=
            1;
    }

    /// All that was published before the second stream began has been noted.
    pub fn end_early(&mut self) {
        self.is_late = true;
    }

    pub fn is_early(&self, frame: &Reply) -> bool {
        self.early.contains_key(&self.hasher.hash_one(frame.raw()))
    }

    pub fn is_ambiguous(&self) -> bool {
        self.is_ambiguous
    }

    /// Whether a late message of the second stream has been passed on already.
    pub fn take_match(&mut self, frame: &Reply) -> bool {
        let digest = self.hasher.hash_one(frame.raw());
        let Some(count) = self.late.get_mut(&digest) else { return false };
        *count -= 1;
        if *count == 0 {
            self.late.remove(&digest);
        }
        true
    }

    pub fn is_matched(&self) -> bool {
        self.late.is_empty()
    }
}
