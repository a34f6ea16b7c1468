//! Decides what each redirect or outage leads to: another node, a wait, or giving up.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Cluster, Failure, Gateway, Node, Query, Reason, Refusal, Suspicion};
use crate::config::Address;
use crate::keyspace::Slot;
use crate::resp::Reply;

/// Refusals in a row that are followed without a pause: a MOVED, an ASK, and one to spare.
const FREE_HOPS: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_millis(32);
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
    pause: Duration,
}

impl Hold {
    pub fn new(cluster: &Rc<Cluster>) -> Self {
        Self { cluster: cluster.clone(), since: None, pause: Duration::from_millis(1) }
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

    async fn pause_since(&mut self, began: Instant, reason: &str) -> Result<(), Failure> {
        let discovery = &self.cluster.discovery;
        let since = *self.since.get_or_insert_with(|| {
            discovery.counters.holds.inc();
            discovery.counters.held.inc();
            Instant::now() - Waited::so_far()
        });
        let hold = discovery.dialer().settings.hold;
        if since.min(began).elapsed() >= hold {
            return Err(self.cluster.count(Failure::HoldExpired { hold, reason: reason.into() }));
        }
        // A change ends the pause early; its running out is just as good.
        let _ = timeout(self.pause, self.cluster.changed()).await;
        let _ = WAITED.try_with(|waited| waited.set(waited.get().max(since.elapsed())));
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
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

pub struct Target {
    pub node: Rc<Node>,
    /// Each request must be preceded by ASKING.
    pub asking: bool,
}

/// Follows one slot through the cluster. Alternate [`Self::target`] and [`Self::absorb`] until a
/// request is answered.
pub struct Retry {
    pub(super) gateway: Rc<Gateway>,
    slot: Slot,
    importer: Option<Rc<Node>>,
    hops: u32,
    hold: Hold,
    /// The request may use keys that it does not name, so an importer would serve it wrongly.
    pub needs_whole_slot: bool,
    pub suspicion: Suspicion,
}

impl Retry {
    pub fn new(gateway: &Rc<Gateway>, slot: Slot) -> Self {
        let hold = Hold::new(&gateway.cluster);
        Self {
            gateway: gateway.clone(),
            slot,
            importer: None,
            hops: 0,
            hold,
            needs_whole_slot: false,
            suspicion: Suspicion::default(),
        }
    }

    /// The node to try next, as soon as there is one that can be reached.
    pub async fn target(&mut self) -> Result<Target, Failure> {
        let cluster = &self.gateway.cluster;
        loop {
            if self.gateway.is_revoked() {
                return Err(cluster.count(Failure::UserRevoked));
            }
            let asking = self.importer.is_some();
            match self.importer.take().or_else(|| cluster.owner(self.slot)) {
                Some(node) if self.gateway.can_reach(&node) => return Ok(Target { node, asking }),
                Some(node) => {
                    let why = node.down.borrow().as_ref().map(|(_, why)| why.clone());
                    let reason = format!("node {}: {}", node.address, why.unwrap_or_default());
                    let waited = self.hold.wait_out(Some(&node), &reason).await;
                    waited.map_err(|failure| self.suspicion.explain(failure))?;
                }
                None => {
                    let problem = cluster.view().problem.clone();
                    self.hold
                        .wait_out(None, problem.as_deref().unwrap_or("no node serves the slot"))
                        .await?;
                }
            }
        }
    }

    /// Sends a query once, and fails for a write that may have run.
    pub async fn attempt(
        &mut self,
        target: &Target,
        query: &Query,
        is_script: bool,
    ) -> Result<Result<Reply, Refusal>, Failure> {
        let outcome = self.gateway.attempt(target, query, is_script, &mut self.suspicion).await?;
        self.gateway.judge(&target.node, query, outcome)
    }

    /// Learns from a refusal, and pauses if trying again at once would not help.
    pub async fn absorb(&mut self, Refusal { node, reason }: Refusal) -> Result<(), Failure> {
        let cluster = self.gateway.cluster.clone();
        let count = |kind| cluster.discovery.counters.redirects.with_label_values(&[kind]).inc();
        self.hops += 1;
        match reason {
            Reason::Moved(address) => {
                count("moved");
                if let Some(owner) = self.identify(&address, &node).await? {
                    cluster.follow_move(self.slot, &node, &owner);
                }
            }
            Reason::Ask(address) if !self.needs_whole_slot => {
                count("ask");
                self.importer = self.identify(&address, &node).await?;
                cluster.note_migration(self.slot, self.importer.as_ref());
            }
            Reason::Ask(_) | Reason::TryAgain => {
                count("tryagain");
                cluster.note_migration(self.slot, None);
                return self.hold.pause("its keys are in a slot that is still migrating").await;
            }
            // One dropped connection is no outage.
            Reason::Unavailable(_) if self.hops == 1 => {}
            Reason::Unavailable(reason) => return self.hold.wait_out(Some(&node), &reason).await,
        }
        if self.hops > FREE_HOPS && !self.hops.is_multiple_of(2) {
            self.hold.pause("the nodes disagree about who serves its slot").await?;
        }
        Ok(())
    }

    /// Only nodes that the topology lists are ever connected to, so a new one means a wait.
    async fn identify(
        &mut self,
        address: &Address,
        by: &Node,
    ) -> Result<Option<Rc<Node>>, Failure> {
        let cluster = &self.gateway.cluster;
        let node = cluster.node_announced_as(address, by);
        if node.is_none() {
            cluster.discovery.refresh_urgently();
            self.hold
                .pause(&format!("its slot went to {address}, which the topology lacks"))
                .await?;
        }
        Ok(node)
    }
}
