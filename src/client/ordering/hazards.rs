//! Which slots a client's requests in flight make unsafe for its next one.
//!
//! Requests on one key share a link, so they run in order or are refused together. That fails for
//! a *fragile* request: one with several keys, which a migrating slot may refuse while it accepts
//! a later write to one of them, or a read that travels apart from the owner's link. A later write
//! on its slot therefore waits until the pipeline has run dry.

use crate::keyspace::Slot;

/// A set of slots that may hold more than was put in, which only costs a wait.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct SlotFilter([u64; 4]);

impl SlotFilter {
    #[inline]
    fn insert(&mut self, slot: Slot) {
        self.0[usize::from(slot / 64 % 4)] |= 1 << (slot % 64);
    }

    #[inline]
    fn contains(&self, slot: Slot) -> bool {
        self.0[usize::from(slot / 64 % 4)] & 1 << (slot % 64) != 0
    }
}

/// Equal for requests that a migrating slot accepts or refuses alike, such as those with the same
/// keys. `None` is equal to nothing.
pub type Likeness = Option<u64>;

#[derive(Default)]
pub struct Hazards {
    written: SlotFilter,
    fragile: SlotFilter,
    /// What all the fragile requests have in common.
    likeness: Likeness,
}

impl Hazards {
    #[inline]
    pub fn note_write(&mut self, slot: Slot) {
        self.written.insert(slot);
    }

    pub fn note_fragile(&mut self, slot: Slot, likeness: Likeness) {
        let is_first = self.fragile == SlotFilter::default();
        self.likeness = likeness.filter(|_| is_first || self.likeness == likeness);
        self.fragile.insert(slot);
    }

    #[inline]
    pub fn bars_write(&self, slot: Slot, likeness: Likeness) -> bool {
        self.fragile.contains(slot) && (likeness.is_none() || likeness != self.likeness)
    }

    #[inline]
    pub fn is_written(&self, slot: Slot) -> bool {
        self.written.contains(slot)
    }

    pub fn has_writes(&self) -> bool {
        self.written != SlotFilter::default()
    }
}
