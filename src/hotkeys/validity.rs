//! Whether a value that was read from a hot key is still valid. Copies and cached replies need that.
//!
//! A [`Validity`] begins before the key is read. It notes the writes of this process so far, and
//! then asks for the key's expiry on a tracking link, after which the owner reports any change.
//! Whatever is read from then on may be served until the validity is over.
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
use super::spreader::Spreader;
use super::status::Obstacle;
use super::writes::Claim;
use crate::cluster::{Query, Watcher};
use crate::keyspace::Slot;
use crate::resp::Reply;

/// How long the owner gets for each of the questions that spreading adds.
const OWNER_PATIENCE: Duration = Duration::from_secs(1);
/// A check without tracking dumps the value, so a validity that needs more than these is given up.
const MAX_COMPARISONS: u32 = 16;
/// What an element of a collection is taken to occupy where only their number is known.
const ELEMENT_SIZE: usize = 64;
/// Keeps deadlines within what an `Instant` can hold.
const LONGEST: Duration = Duration::from_secs(86_400);

pub type Pending<T> = Shared<LocalBoxFuture<'static, T>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Holds,
    Changed,
    /// `hot_keys.max_staleness` has passed, or the key's expiry.
    Lapsed,
}

pub struct Validity {
    pub spreader: Rc<Spreader>,
    pub key: Arc<[u8]>,
    pub slot: Slot,
    pub began: Instant,
    until: Cell<Instant>,
    claim: Claim,
    is_invalidated: Cell<bool>,
    /// The count of doubts up to which the key is known to be unchanged.
    cleared: Cell<u64>,
    /// The latest check, and the count of doubts that it settles.
    check: RefCell<Option<(u64, Pending<()>)>>,
    /// Of the value, if it was dumped.
    digest: RefCell<Option<String>>,
    comparisons: Cell<u32>,
}

impl Validity {
    pub fn begin(spreader: &Rc<Spreader>, key: &Arc<[u8]>, slot: Slot) -> Rc<Self> {
        let began = Instant::now();
        let validity = Rc::new(Self {
            spreader: spreader.clone(),
            key: key.clone(),
            slot,
            began,
            until: Cell::new(began + spreader.settings().hot_keys.max_staleness.min(LONGEST)),
            claim: spreader.writes.claim(key),
            is_invalidated: Cell::new(false),
            cleared: Cell::new(spreader.doubts(slot)),
            check: RefCell::default(),
            digest: RefCell::default(),
            comparisons: Cell::new(0),
        });
        spreader.cluster().watches.add(key, &(validity.clone() as Rc<dyn Watcher>));
        validity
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

    /// Ends the validity before a time to live, in milliseconds, runs out. The server reports an
    /// expiry only when it gets round to deleting the key.
    pub fn expires_in(&self, time_to_live: Option<i64>) {
        if let Some(millis) = time_to_live.and_then(|it| u64::try_from(it).ok()) {
            // Counted from before the question was sent, so neither delay nor clock skew matters.
            let left = Duration::from_millis(millis.saturating_sub(1)).min(LONGEST);
            self.until.set(self.until.get().min(self.began + left));
        }
    }

    /// Roughly the bytes that the value takes; `None` if the key is missing.
    pub async fn size(&self) -> Result<Option<usize>, Obstacle> {
        let key = &*self.key;
        let refusal = match self.ask(&[b"MEMORY", b"USAGE", key]).await {
            Ok(size) => return Ok(size.as_integer().map(|size| size as usize)),
            Err(refusal) => refusal,
        };
        // Some managed services have no MEMORY command.
        let (count, each): (&[u8], _) = match self.ask(&[b"TYPE", key]).await?.as_bytes() {
            Some(b"none") => return Ok(None),
            Some(b"string") => (b"STRLEN", 1),
            Some(b"hash") => (b"HLEN", ELEMENT_SIZE),
            Some(b"list") => (b"LLEN", ELEMENT_SIZE),
            Some(b"set") => (b"SCARD", ELEMENT_SIZE),
            Some(b"zset") => (b"ZCARD", ELEMENT_SIZE),
            Some(b"stream") => (b"XLEN", ELEMENT_SIZE),
            _ => return Err(refusal),
        };
        let count = self.ask(&[count, key]).await?.as_integer().unwrap_or(0);
        Ok(Some((count as usize).saturating_mul(each)))
    }

    /// The milliseconds until the first field expires, if the key is a hash that has such fields.
    pub async fn first_field_expiry(&self) -> Result<Option<i64>, Obstacle> {
        let (spreader, key) = (&self.spreader, &*self.key);
        if spreader.cluster().view().commands.named("hpttl").is_none()
            || self.ask(&[b"TYPE", key]).await?.as_bytes() != Some(b"hash")
        {
            return Ok(None);
        }
        let length = self.ask(&[b"HLEN", key]).await?.as_integer().unwrap_or(0);
        if length as usize > spreader.settings().hot_keys.max_value / ELEMENT_SIZE {
            return Err(Obstacle::TooLarge);
        }
        let fields: Vec<_> = self.ask(&[b"HKEYS", key]).await?.elements().collect();
        if fields.is_empty() {
            return Ok(None);
        }
        let count = fields.len().to_string();
        let mut question = vec![b"HPTTL", key, b"FIELDS", count.as_bytes()];
        question.extend(fields.iter().filter_map(Reply::as_bytes));
        let times = self.ask(&question).await?;
        Ok(times.elements().filter_map(|left| left.as_integer()).filter(|left| *left >= 0).min())
    }

    pub fn invalidate(&self) {
        self.is_invalidated.set(true);
    }

    pub fn state(&self, now: Instant) -> State {
        if self.is_invalidated.get() || self.claim.was_written() {
            State::Changed
        } else if now >= self.until.get() {
            State::Lapsed
        } else {
            State::Holds
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.state(now) != State::Holds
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
            !this.is_invalidated.get()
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
            false => self.invalidate(),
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

impl Watcher for Validity {
    fn key_changed(&self, _: &[u8]) {
        self.invalidate();
    }

    fn everything_changed(&self) {
        self.invalidate();
    }
}

impl Drop for Validity {
    fn drop(&mut self) {
        self.spreader.cluster().watches.remove(&self.key, self);
    }
}
