//! How a request that has not run waits, for up to `cluster.hold`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::policy::Backoff;
use super::{Cluster, Failure, Node, Reason, Refusal};

/// How long into an outage a promotion is watched for closely, however short `cluster.hold` is.
const CLOSE_WATCH: Duration = Duration::from_secs(60);

tokio::task_local! {
    static WAITED: Cell<Duration>;
}

/// How much of `cluster.hold` the request that the current task works on has used up. All of its
/// holds share that time, and the wait behind its client's earlier requests counts too.
pub struct Waited;

impl Waited {
    /// Runs the work for a request that arrived `waited` ago.
    pub fn scope<F: Future>(waited: Duration, work: F) -> impl Future<Output = F::Output> {
        WAITED.scope(Cell::new(waited), work)
    }

    pub fn so_far() -> Duration {
        WAITED.try_with(Cell::get).unwrap_or_default()
    }

    /// Counts a wait other than a [`Hold`].
    pub fn add(wait: Duration) {
        let _ = WAITED.try_with(|waited| waited.set(waited.get() + wait));
    }

    /// For a request that the cluster has accepted, and that may meet another outage much later.
    pub fn reset() {
        // Work that no client waits for has no such time.
        let _ = WAITED.try_with(Cell::take);
    }
}

/// The patience of a request that has not run: pauses that grow, for up to `cluster.hold`.
pub struct Hold {
    cluster: Rc<Cluster>,
    since: Option<Instant>,
    backoff: Backoff,
}

impl Hold {
    pub fn new(cluster: &Rc<Cluster>) -> Self {
        Self { cluster: cluster.clone(), since: None, backoff: Backoff::default() }
    }

    /// Pauses before the next attempt, or fails if the time is up.
    pub async fn pause(&mut self, reason: &str) -> Result<(), Failure> {
        self.pause_since(Instant::now(), reason).await
    }

    /// Like [`Self::pause`], when `node` (or the lack of one) is in the way: the topology is
    /// watched, and the time counts from the start of the outage, so that requests fail at once
    /// when it has lasted for longer than `cluster.hold`.
    pub async fn wait_out(&mut self, node: Option<&Node>, reason: &str) -> Result<(), Failure> {
        let (discovery, began) = (&self.cluster.discovery, self.cluster.outages.start(node));
        if began.elapsed() <= discovery.dialer().settings.hold.max(CLOSE_WATCH) {
            discovery.refresh_urgently();
        } else {
            discovery.refresh_soon();
        }
        self.pause_since(began, reason).await
    }

    /// Waits after a refusal of a command that is meant for one node rather than for a slot.
    pub async fn wait_for(&mut self, refusal: &Refusal) -> Result<(), Failure> {
        let reason = match &refusal.reason {
            Reason::Unavailable(reason) => reason,
            _ => "the topology is changing",
        };
        self.wait_out(Some(&refusal.node), reason).await
    }

    async fn pause_since(&mut self, began: Instant, reason: &str) -> Result<(), Failure> {
        let discovery = &self.cluster.discovery;
        let since = *self.since.get_or_insert_with(|| {
            discovery.counters.holds.inc();
            discovery.counters.held.inc();
            Instant::now() - Waited::so_far()
        });
        let hold = discovery.dialer().settings.hold;
        let Some(pause) = self.backoff.next_pause(since.min(began).elapsed(), hold) else {
            return Err(self.cluster.count(Failure::HoldExpired { hold, reason: reason.into() }));
        };
        // A change ends the pause early; its running out is just as good.
        let _ = timeout(pause, self.cluster.changed()).await;
        let _ = WAITED.try_with(|waited| waited.set(waited.get().max(since.elapsed())));

        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.since.is_some() {
            self.cluster.discovery.counters.held.dec();
        }
    }
}
