//! Connections lent to one request at a time, for commands that would stall or change a shared one.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Connection, Failure, Gateway, Node, Outcome, Profile, Query, Reason, Refusal, Retry, Target,
    Waited,
};
use crate::resp::{Protocol, Reply};

/// How long after a failed dial no other is made for a lease.
const DIAL_PAUSE: Duration = Duration::from_millis(50);

/// Dropping a lease closes its connection, which undoes whatever state it was left in.
pub struct Lease {
    pub node: Rc<Node>,
    /// Whether the node is importing the slot, so that each query needs ASKING.
    pub asking: bool,
    pub connection: Connection,
    loan: Loan,
}

struct Loan {
    gateway: Rc<Gateway>,
    _permit: OwnedSemaphorePermit,
    long_permit: Option<OwnedSemaphorePermit>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.gateway.cluster.discovery.counters.leases.dec();
    }
}

impl Retry {
    /// Like [`Gateway::run`] on a lease, which the caller then has to keep or release.
    pub async fn run_leased(&mut self, query: &Query) -> Result<(Lease, Reply), Failure> {
        loop {
            let mut lease = self.lease().await?;
            let outcome = lease.exchange_promptly(query).await;
            match self.gateway.judge(&lease.node, query, outcome)? {
                Ok(reply) => return Ok((lease, reply)),
                Err(refusal) => {
                    lease.end_after(&refusal);
                    self.absorb(refusal).await?;
                }
            }
        }
    }

    /// Leases a connection to the node that should be tried next.
    pub async fn lease(&mut self) -> Result<Lease, Failure> {
        loop {
            let Target { node, asking } = self.target().await?;
            match self.gateway.lease(&node).await? {
                Ok(lease) => return Ok(Lease { asking, ..lease }),
                Err(refusal) => self.absorb(refusal).await?,
            }
        }
    }
}

impl Node {
    pub fn has_free_lease(&self) -> bool {
        self.leases.available_permits() > 0
    }

    /// It has just turned a connection away, being at its `maxclients`.
    pub fn is_full(&self) -> bool {
        self.capacity.is_full()
    }
}

impl Gateway {
    /// Whether a request to the node needs no new connection. If not, one is opened.
    pub fn is_linked(self: &Rc<Self>, node: &Rc<Node>) -> bool {
        self.link(node).is_some_and(|link| link.is_established())
    }

    /// Waits for the rest of `cluster.hold` if the node's leases are all taken.
    pub async fn lease(
        self: &Rc<Self>,
        node: &Rc<Node>,
    ) -> Result<Result<Lease, Refusal>, Failure> {
        let permit = self.wait_for_permit(&node.leases).await?;
        Ok(self.lend(node, permit, self.idle_connections.take(node)).await)
    }

    /// Like [`Self::lease`], for a command that waits for data and cannot do without.
    pub async fn long_lease(
        self: &Rc<Self>,
        Target { node, asking }: &Target,
    ) -> Result<Result<Lease, Refusal>, Failure> {
        let began = Instant::now();
        let permit = self.wait_for_permit(&node.long_leases).await?;
        let lease = Waited::scope(Waited::so_far() + began.elapsed(), self.lease(node)).await?;
        Ok(lease.map(|lease| lease.for_waiting(permit, *asking)))
    }

    /// For a command that can wait for data without a lease. `None` unless a quarter of the leases
    /// is left to others, and the node has room.
    pub async fn spare_lease(self: &Rc<Self>, Target { node, asking }: &Target) -> Option<Lease> {
        let reserve = self.cluster.discovery.dialer().settings.max_leases.div_ceil(4);
        if node.leases.available_permits() <= reserve {
            return None;
        }
        let long_permit = node.long_leases.clone().try_acquire_owned().ok()?;
        let permit = node.leases.clone().try_acquire_owned().ok()?;
        let idle = self.idle_connections.take(node);
        let _dial = if idle.is_none() { Some(node.capacity.admit_waiter()?) } else { None };
        let lease = self.lend(node, permit, idle).await.ok()?;
        if !node.capacity.is_reported() {
            self.open_links_for_waiters(node);
        }
        Some(lease.for_waiting(long_permit, *asking))
    }

    /// A node that does not say how full it is may have no room for them when they are needed.
    fn open_links_for_waiters(self: &Rc<Self>, node: &Rc<Node>) {
        let own = Profile { user: None, ..self.profile };
        let tracking = Profile { tracking: true, ..Profile::own(Protocol::Resp3) };
        for profile in [&self.profile, &own, &tracking] {
            self.cluster.gateway(profile).link(node);
        }
    }

    async fn wait_for_permit(
        &self,
        permits: &Arc<Semaphore>,
    ) -> Result<OwnedSemaphorePermit, Failure> {
        let dialer = self.cluster.discovery.dialer();
        let left = dialer.settings.hold.saturating_sub(Waited::so_far());
        let permit = timeout(left, permits.clone().acquire_owned()).await.ok().and_then(Result::ok);
        permit.ok_or_else(|| self.cluster.count(Failure::NoLease(dialer.settings.max_leases)))
    }

    async fn lend(
        self: &Rc<Self>,
        node: &Rc<Node>,
        permit: OwnedSemaphorePermit,
        idle: Option<Connection>,
    ) -> Result<Lease, Refusal> {
        self.cluster.discovery.counters.leases.inc();
        let loan = Loan { gateway: self.clone(), _permit: permit, long_permit: None };
        let connection = match idle {
            Some(connection) => connection,
            None => Box::pin(self.dial_for_lease(node)).await?,
        };
        Ok(Lease { node: node.clone(), asking: false, connection, loan })
    }

    async fn dial_for_lease(&self, node: &Rc<Node>) -> Result<Connection, Refusal> {
        if let Some((_, why)) =
            node.failed_lease.borrow().as_ref().filter(|(at, _)| at.elapsed() < DIAL_PAUSE)
        {
            return Err(node.unavailable(why));
        }
        let connection = tokio::select! {
            biased;
            connection = self.connect(node) => connection,
            () = self.cluster.written_off(node) => return Err(node.unavailable("it failed")),
        };
        connection.map_err(|error| {
            // One user's wrong password says nothing about the node.
            if !self.is_revoked() {
                node.failed_lease.replace(Some((Instant::now(), error.to_string())));
            }
            node.unavailable(error)
        })
    }
}

impl Lease {
    fn for_waiting(mut self, permit: OwnedSemaphorePermit, asking: bool) -> Self {
        (self.loan.long_permit, self.asking) = (Some(permit), asking);
        self
    }

    /// Sends a query and waits for its outcome, for as long as the node is not written off.
    /// If this is cancelled or the outcome is `Lost`, the lease must be dropped.
    pub async fn exchange(&mut self, query: &Query) -> Outcome {
        self.exchange_unless(query, std::future::pending()).await.unwrap_or(Outcome::Lost)
    }

    /// `None` if `give_up` completes before the reply has begun, or the node falls silent within it.
    pub async fn exchange_unless(
        &mut self,
        query: &Query,
        give_up: impl Future<Output = ()>,
    ) -> Option<Outcome> {
        if let Some(error) = self.loan.gateway.refuse_transaction(query.commands) {
            return Some(Outcome::Replied(error));
        }
        let (target, cluster) =
            (Target { node: self.node.clone(), asking: self.asking }, &self.loan.gateway.cluster);
        tokio::select! {
            biased;
            outcome = self.connection.exchange(cluster, &target, query, false, give_up) => outcome,
            () = cluster.written_off(&target.node) => Some(Outcome::Lost),
        }
    }

    /// Like [`Self::exchange`], for a query that does not block: `cluster.timeout` applies.
    pub async fn exchange_promptly(&mut self, query: &Query) -> Outcome {
        let limit = self.loan.gateway.cluster.discovery.dialer().settings.timeout;
        self.exchange_unless(query, sleep(limit)).await.unwrap_or(Outcome::Lost)
    }

    /// A redirect leaves a connection clean, and a migration brings one with every attempt.
    pub fn end_after(self, refusal: &Refusal) {
        if !matches!(refusal.reason, Reason::Unavailable(_)) {
            self.release();
        }
    }

    /// Returns the connection for reuse. It must owe no reply and watch no key.
    pub fn release(self) {
        self.loan.gateway.idle_connections.put(self.node, self.connection);
    }
}
