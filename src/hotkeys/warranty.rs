//! The assurance that a key has not changed, on which both copies and cached replies rest.
//!
//! A warranty begins before the key is read. It notes the writes of this process so far, and then
//! asks for the key's expiry on a tracking link, after which the owner reports any change. Whatever
//! is read from then on may be served for as long as the warranty holds.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::spawn_local;

use super::entry::Obstacle;
use super::spreader::Spreader;
use super::writes::Claim;
use crate::cluster::{Unit, Watcher};
use crate::keyspace::Slot;
use crate::resp::Reply;

/// How long the owner gets for each of the questions that spreading adds.
const OWNER_PATIENCE: Duration = Duration::from_secs(1);
/// Keeps the checks after scripts a small part of the load, however many scripts there are.
const READS_PER_CHECK: u32 = 16;
/// Keeps deadlines within what an `Instant` can hold.
const LONGEST: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Holds,
    /// A script or flush has run, and the owner's report of what it changed may be on its way.
    InDoubt,
    Changed,
    /// `hot_keys.max_staleness` has passed, or the key's expiry.
    Lapsed,
}

pub struct Warranty {
    pub spreader: Rc<Spreader>,
    pub key: Arc<[u8]>,
    pub slot: Slot,
    pub began: Instant,
    until: Cell<Instant>,
    claim: Claim,
    is_void: Cell<bool>,
    /// The count of unnamed writes that are known to have left the key alone.
    cleared: Cell<u64>,
    is_checking: Cell<bool>,
    reads_before_check: Cell<u32>,
}

impl Warranty {
    pub fn begin(spreader: &Rc<Spreader>, key: &Arc<[u8]>, slot: Slot) -> Rc<Self> {
        let began = Instant::now();
        let warranty = Rc::new(Self {
            spreader: spreader.clone(),
            key: key.clone(),
            slot,
            began,
            until: Cell::new(began + spreader.settings().hot_keys.max_staleness.min(LONGEST)),
            claim: spreader.writes.claim(key),
            is_void: Cell::new(false),
            cleared: Cell::new(spreader.writes.unnamed(slot)),
            is_checking: Cell::new(false),
            reads_before_check: Cell::new(0),
        });
        spreader.cluster().watches.add(key, &(warranty.clone() as Rc<dyn Watcher>));
        warranty
    }

    /// Has the owner track the key. Nothing that was read before this returns is covered.
    pub async fn register(&self) -> Result<(), Obstacle> {
        let time_to_live = self.ask(&[b"PTTL", &self.key]).await?;
        self.expires_in(&time_to_live);
        if self.spreader.tracking.tracking_refused() {
            self.spreader.registry.tracking_warning.call_once(|| {
                tracing::warn!(
                    "the cluster refuses CLIENT TRACKING, so a hot key that is written around this \
                     proxy can be read stale for up to hot_keys.max_staleness"
                );
            });
        }
        Ok(())
    }

    /// Puts a question about the key to its owner, on the tracking link.
    pub async fn ask(&self, question: &[&[u8]]) -> Result<Reply, Obstacle> {
        let question = Unit::read(question);
        let answer = self.spreader.tracking.try_run(self.slot, &question);
        match tokio::time::timeout(OWNER_PATIENCE, answer).await {
            Ok(answer) => answer.map_err(|error| Obstacle::Failed(error.text())),
            Err(_) => Err(Obstacle::Failed("its master did not answer in time".into())),
        }
    }

    /// Ends the warranty before a time to live, in milliseconds, runs out. The server reports an
    /// expiry only when it gets round to deleting the key.
    pub fn expires_in(&self, time_to_live: &Reply) {
        if let Some(millis) = time_to_live.as_integer().and_then(|it| u64::try_from(it).ok()) {
            // Counted from before the question was sent, so neither delay nor clock skew matters.
            let left = Duration::from_millis(millis.saturating_sub(1)).min(LONGEST);
            self.until.set(self.until.get().min(self.began + left));
        }
    }

    pub fn void(&self) {
        self.is_void.set(true);
    }

    pub fn standing(&self, now: Instant) -> Standing {
        if self.is_void.get() || self.claim.was_written() {
            Standing::Changed
        } else if now >= self.until.get() {
            Standing::Lapsed
        } else if self.spreader.writes.unnamed(self.slot) != self.cleared.get() {
            Standing::InDoubt
        } else {
            Standing::Holds
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        matches!(self.standing(now), Standing::Changed | Standing::Lapsed)
    }

    /// Called for each read that a doubt sends to the owner. A round trip on the tracking link
    /// settles the doubt, as any invalidation arrives before the reply.
    pub fn settle_doubt(self: &Rc<Self>) {
        if self.spreader.tracking.tracking_refused() {
            return self.void();
        }
        let reads_left = self.reads_before_check.get();
        self.reads_before_check.set(reads_left.saturating_sub(1));
        if reads_left > 0 || self.is_checking.replace(true) {
            return;
        }
        self.reads_before_check.set(READS_PER_CHECK);
        let (this, unnamed) = (self.clone(), self.spreader.writes.unnamed(self.slot));
        spawn_local(async move {
            // Unlike PING, this finds out if the slot has begun to move.
            match this.ask(&[b"EXISTS", &this.key]).await {
                Ok(_) if !this.spreader.tracking.tracking_refused() => this.cleared.set(unnamed),
                _ => this.void(),
            }
            this.is_checking.set(false);
        });
    }
}

impl Watcher for Warranty {
    fn key_changed(&self, _: &[u8]) {
        self.void();
    }

    fn everything_changed(&self) {
        self.void();
    }
}

impl Drop for Warranty {
    fn drop(&mut self) {
        self.spreader.cluster().watches.remove(&self.key, self);
    }
}
