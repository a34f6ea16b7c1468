//! Takes a request to its slot, doing what the [`RetryPolicy`] decides on the way.

use std::rc::Rc;

use super::policy::{Next, RetryPolicy};
use super::{Failure, Gateway, Hold, Node, Query, Reason, Refusal, Suspicion, Target};
use crate::config::Address;
use crate::keyspace::Slot;
use crate::resp::Reply;

/// Follows one slot through the cluster. Alternate [`Self::target`] and [`Self::absorb`] until a
/// request is answered.
pub struct Retry {
    pub(super) gateway: Rc<Gateway>,
    slot: Slot,
    importer: Option<Rc<Node>>,
    policy: RetryPolicy,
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
            policy: RetryPolicy::default(),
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
            if cluster.discovery.assurance.is_outdated() {
                return Err(cluster.count(Failure::Outdated));
            }
            let asking = self.importer.is_some();
            match self.importer.take().or_else(|| cluster.owner(self.slot)) {
                Some(node) if self.gateway.can_reach(&node) => return Ok(Target { node, asking }),
                Some(node) => {
                    let why = node.down.borrow().as_ref().map(|(_, why)| why.to_string());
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
        let next = self.policy.after_refusal(&reason, self.needs_whole_slot);
        match &next {
            Next::Move { to, .. } => {
                count("moved");
                if let Some(owner) = self.identify(to, &node).await? {
                    cluster.follow_move(self.slot, &node, &owner);
                }
            }
            Next::Ask { to, .. } => {
                count("ask");
                self.importer = self.identify(to, &node).await?;
                cluster.note_migration(self.slot, self.importer.as_ref());
            }
            Next::AwaitMigration => {
                count("tryagain");
                cluster.note_migration(self.slot, None);
                self.hold.pause("its keys are in a slot that is still migrating").await?;
            }
            Next::Reconnect => {}
            Next::AwaitNode(why) => self.hold.wait_out(Some(&node), why).await?,
        }
        if let Next::Move { pause: true, .. } | Next::Ask { pause: true, .. } = next {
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

impl Gateway {
    /// Runs a query on the owner of a slot, following redirects and waiting out outages for up to
    /// `cluster.hold`. Concurrent calls may overtake one another.
    pub async fn run(self: &Rc<Self>, slot: Slot, query: &Query) -> Result<Reply, Failure> {
        self.run_with(Retry::new(self, slot), query).await
    }

    /// Like [`Self::run`], with a [`Retry`] of the caller's own.
    pub async fn run_with(
        self: &Rc<Self>,
        mut retry: Retry,
        query: &Query,
    ) -> Result<Reply, Failure> {
        loop {
            let target = retry.target().await?;
            match retry.attempt(&target, query, false).await? {
                Ok(reply) => return Ok(reply),
                Err(refusal) => retry.absorb(refusal).await?,
            }
        }
    }

    /// Like [`Self::run`], but `None` if a migration has torn the query's keys apart, which may last.
    pub async fn run_unless_torn(
        self: &Rc<Self>,
        slot: Slot,
        query: &Query,
    ) -> Result<Option<Reply>, Failure> {
        let mut retry = Retry::new(self, slot);
        loop {
            let target = retry.target().await?;
            match retry.attempt(&target, query, false).await? {
                Ok(reply) => return Ok(Some(reply)),
                Err(refusal) if refusal.reason == Reason::TryAgain => return Ok(None),
                Err(refusal) => retry.absorb(refusal).await?,
            }
        }
    }

    /// Like [`Self::run`], with the node's errors and the proxy's both as `Err`.
    pub async fn try_run(self: &Rc<Self>, slot: Slot, query: &Query) -> Result<Reply, Reply> {
        self.run(slot, query).await?.into_result()
    }

    /// Like [`Self::try_run`], for a query that any master can answer.
    pub async fn try_run_anywhere(self: &Rc<Self>, query: &Query) -> Result<Reply, Reply> {
        self.try_run(self.cluster.any_slot(), query).await
    }
}
