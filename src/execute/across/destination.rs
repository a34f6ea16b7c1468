//! Keeps a command that was held up from overwriting what was written in the meantime.
//!
//! Two writes that overlap may take effect in either order, so a command that runs at its usual
//! speed overwrites its destination. One that is slower, or whose proxy has died, does so only
//! under a WATCH that saw no write.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::large_query::LargeQuery;
use crate::cluster::{Gateway, Lease, Outcome, Query};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

const LEAST_TIME: Duration = Duration::from_millis(250);
/// The least speed at which a value is expected to be dumped, sent and loaded.
const BYTES_PER_MILLISECOND: usize = 10_000;

pub const DESTINATION_CHANGED: &str = "the command did not run: it was held up \
    between slots, and its destination was written meanwhile; send it again to overwrite that";

/// How long a command may take before it counts as held up.
#[derive(Clone, Copy)]
pub struct TimeLimit {
    since: Instant,
    pub length: Duration,
}

impl TimeLimit {
    /// Starts now, for a command whose first look at its keys took `round_trip`.
    pub fn start(round_trip: Duration, bytes: usize) -> Self {
        let copying = Duration::from_millis((bytes / BYTES_PER_MILLISECOND) as u64);
        let length = LEAST_TIME + 8 * round_trip.min(LEAST_TIME) + copying;
        Self { since: Instant::now(), length }
    }

    pub fn is_spent(&self) -> bool {
        self.since.elapsed() > self.length
    }
}

/// A connection that watches one key, and is inside MULTI.
pub struct DestinationWatch {
    gateway: Rc<Gateway>,
    lease: Lease,
    _place: OwnedSemaphorePermit,
}

pub enum Commit {
    /// The reply to EXEC.
    Ran(Reply),
    /// The key was written, so nothing ran.
    Changed,
    /// The node would not run the transaction. The caller finds out why by doing without a watch.
    Refused,
    /// It may have run, and still may.
    Lost,
}

impl DestinationWatch {
    /// `None` if the user may not watch, or the key's master cannot lend a connection at once.
    pub async fn set(context: &Context, gateway: &Rc<Gateway>, key: &[u8]) -> Option<Self> {
        let place = Arc::clone(&context.services().across.watches).try_acquire_owned().ok()?;
        let owner = context.cluster().owner(slot_of(key));
        let node = owner.filter(|node| !node.is_down() && node.has_free_lease())?;
        let lease = async {
            let mut lease = gateway.lease(&node).await.ok()?.ok()?;
            if !succeeds(&mut lease, &[b"WATCH", key]).await? {
                lease.release();
                return None;
            }
            // By itself, as a node that denies MULTI would run the commands behind it.
            succeeds(&mut lease, &[b"MULTI"]).await?.then_some(lease)
        };
        let lease = timeout(4 * LEAST_TIME, lease).await.ok()??;
        Some(Self { gateway: gateway.clone(), lease, _place: place })
    }

    /// Runs the steps as a transaction, unless the key has been written.
    pub async fn commit(mut self, steps: &LargeQuery) -> Commit {
        let mut steps = steps.clone();
        steps.push(&[b"EXEC"]);
        let commit = match steps.exchange(&self.gateway, &mut self.lease).await {
            Some(Outcome::Replied(reply)) if reply.is_null() => Commit::Changed,
            Some(Outcome::Replied(reply)) if !reply.is_error() => Commit::Ran(reply),
            Some(Outcome::Lost) => return Commit::Lost,
            _ => return Commit::Refused,
        };
        steps.release(self.lease);
        commit
    }
}

/// `None` if the connection is of no more use.
async fn succeeds(lease: &mut Lease, command: &[&[u8]]) -> Option<bool> {
    let reply = lease.exchange(&Query::read(command)).await.or_refusal(&lease.node).ok()?;
    Some(!reply.is_error())
}
