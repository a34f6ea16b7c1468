//! The assurance that a key has not changed, on which both copies and cached replies rest.
//!
//! A warranty begins before the key is read. It notes the writes of this process so far, and then
//! asks for the key's expiry on a tracking link, after which the owner reports any change. Whatever
//! is read from then on may be served for as long as the warranty holds.
//!
//! The owner's report travels apart from its replies, so a client can learn of a change first.
//! Whatever may have shown one raises a *doubt*, and nothing is served until a check that began
//! after the doubt has found the key unchanged. A client thus never goes back to an older value.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::task::spawn_local;

use super::copy::{Dump, digest_of};
use super::entry::Obstacle;
use super::spreader::Spreader;
use super::writes::Claim;
use crate::cluster::{Query, Watcher};
use crate::keyspace::Slot;
use crate::resp::Reply;

/// How long the owner gets for each of the questions that spreading adds.
const OWNER_PATIENCE: Duration = Duration::from_secs(1);
/// A check without tracking dumps the value, so a warranty that needs more than these is given up.
const MAX_COMPARISONS: u32 = 16;
/// Keeps deadlines within what an `Instant` can hold.
const LONGEST: Duration = Duration::from_secs(86_400);

pub type Pending<T> = Shared<LocalBoxFuture<'static, T>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Holds,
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
    /// The count of doubts up to which the key is known to be unchanged.
    cleared: Cell<u64>,
    /// The latest check, and the count of doubts that it settles.
    check: RefCell<Option<(u64, Pending<()>)>>,
    /// Of the value, if it was dumped.
    digest: RefCell<Option<String>>,
    comparisons: Cell<u32>,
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
            cleared: Cell::new(spreader.doubts(slot)),
            check: RefCell::default(),
            digest: RefCell::default(),
            comparisons: Cell::new(0),
        });
        spreader.cluster().watches.add(key, &(warranty.clone() as Rc<dyn Watcher>));
        warranty
    }

    /// Has the owner track the key. Nothing that was read before this returns is covered.
    pub async fn register(&self) -> Result<(), Obstacle> {
        let time_to_live = self.ask(&[b"PTTL", &self.key]).await?;
        self.expires_in(time_to_live.as_integer());
        if !self.is_tracked() {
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
        let question = Query::read(question);
        let answer = self.spreader.tracking.try_run(self.slot, &question);
        match tokio::time::timeout(OWNER_PATIENCE, answer).await {
            Ok(answer) => answer.map_err(|error| Obstacle::Failed(error.text())),
            Err(_) => Err(Obstacle::Failed("its master did not answer in time".into())),
        }
    }

    /// Ends the warranty before a time to live, in milliseconds, runs out. The server reports an
    /// expiry only when it gets round to deleting the key.
    pub fn expires_in(&self, time_to_live: Option<i64>) {
        if let Some(millis) = time_to_live.and_then(|it| u64::try_from(it).ok()) {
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
        } else {
            Standing::Holds
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.standing(now) != Standing::Holds
    }

    /// Whether the owner reports changes.
    pub fn is_tracked(&self) -> bool {
        !self.spreader.tracking.tracking_refused()
    }

    /// Gives the checks something to compare with where the owner reports nothing.
    pub fn covers(&self, dump: &Dump) {
        self.digest.replace(Some(dump.digest.clone()));
    }

    pub fn is_in_doubt(&self) -> bool {
        self.spreader.doubts(self.slot) != self.cleared.get()
    }

    /// Settles the doubts so far, and tells whether the key is unchanged. The check starts at once,
    /// and is shared by all reads that have the same doubts.
    pub fn confirm(self: &Rc<Self>) -> impl Future<Output = bool> + use<> {
        let (this, doubts) = (self.clone(), self.spreader.doubts(self.slot));
        let check = (doubts != self.cleared.get()).then(|| {
            let mut latest = self.check.borrow_mut();
            latest.take_if(|(settled, _)| *settled != doubts);
            let start =
                || spawn_local(self.clone().settle(doubts)).map(drop).boxed_local().shared();
            latest.get_or_insert_with(|| (doubts, start())).1.clone()
        });
        async move {
            if let Some(check) = check {
                check.await;
            }
            !this.is_void.get()
        }
    }

    async fn settle(self: Rc<Self>, doubts: u64) {
        let is_unchanged = if self.is_tracked() {
            // Any invalidation arrives before the reply. Unlike PING, this also finds out if the
            // slot has begun to move.
            self.ask(&[b"PTTL", &self.key]).await.is_ok() && self.is_tracked()
        } else {
            self.has_same_dump().await
        };
        match is_unchanged {
            true => self.cleared.set(self.cleared.get().max(doubts)),
            false => self.void(),
        }
    }

    async fn has_same_dump(&self) -> bool {
        let Some(digest) = self.digest.borrow().clone() else { return false };
        self.comparisons.update(|count| count.saturating_add(1));
        if self.comparisons.get() > MAX_COMPARISONS {
            return false;
        }
        let Ok(payload) = self.ask(&[b"DUMP", &self.key]).await else { return false };
        digest_of(&payload).await == digest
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
