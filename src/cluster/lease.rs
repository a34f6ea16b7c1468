//! Connections lent to one request at a time, for commands that would stall or change a shared one.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::link::ASKING;
use super::outcome::{Setback, Verdict};
use super::{Connection, Failure, Gateway, Node, Outcome, Pursuit, Refusal, Target, Unit};

/// How long an unused connection is kept for the next lease.
const IDLE_LIFETIME: Duration = Duration::from_secs(30);

pub(super) struct IdleConnection {
    node: Rc<Node>,
    connection: Connection,
    since: Instant,
}

/// Dropping a lease closes its connection, which undoes whatever state it was left in.
pub struct Lease {
    pub node: Rc<Node>,
    /// Whether the node is importing the slot, so that each unit needs ASKING.
    pub asking: bool,
    pub connection: Connection,
    loan: Loan,
}

struct Loan {
    gateway: Rc<Gateway>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.gateway.cluster.discovery.counters.leases.dec();
    }
}

impl Pursuit {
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
}

impl Gateway {
    /// Waits up to `cluster.hold` if the node's leases are all taken.
    pub async fn lease(
        self: &Rc<Self>,
        node: &Rc<Node>,
    ) -> Result<Result<Lease, Refusal>, Failure> {
        let dialer = self.cluster.discovery.dialer();
        let Ok(Ok(permit)) = timeout(
            dialer.settings.hold.saturating_sub(super::Waited::so_far()),
            node.leases.clone().acquire_owned(),
        )
        .await
        else {
            return Err(self.cluster.count(Failure::NoLease(dialer.settings.max_leases)));
        };
        self.cluster.discovery.counters.leases.inc();
        let loan = Loan { gateway: self.clone(), _permit: permit };
        let connection = match self.take_idle(node) {
            Some(connection) => connection,
            None => tokio::select! {
                biased;
                connection = self.connect(node) => match connection {
                    Ok(connection) => connection,
                    Err(error) => return Ok(Err(node.unavailable(error))),
                },
                () = self.cluster.written_off(node) => return Ok(Err(node.unavailable("it failed"))),
            },
        };
        Ok(Ok(Lease { node: node.clone(), asking: false, connection, loan }))
    }

    fn take_idle(&self, node: &Rc<Node>) -> Option<Connection> {
        let mut idle = self.idle_connections.borrow_mut();
        loop {
            let newest = idle.iter().rposition(|idle| Rc::ptr_eq(&idle.node, node))?;
            let mut connection = idle.remove(newest).connection;
            if connection.is_quiet() {
                return Some(connection);
            }
        }
    }

    pub(super) fn close_stale_idle_connections(&self) {
        let mut idle = self.idle_connections.borrow_mut();
        idle.retain(|idle| idle.since.elapsed() < IDLE_LIFETIME && !idle.node.is_written_off());
    }
}

impl Connection {
    /// A script's error arrives as a reply, however it is worded.
    pub(super) async fn exchange(
        &mut self,
        target: &Target,
        unit: &Unit,
        is_script: bool,
    ) -> Outcome {
        let exchange = async {
            let asking = if target.asking { ASKING } else { b"" };
            if let Err(error) = self.send(&[asking, &unit.bytes].concat()).await {
                return Ok(Outcome::Refused(target.node.unavailable(error)));
            }
            let mut verdict = Verdict::default();
            for _ in 1..unit.commands + u32::from(target.asking) {
                verdict.note_earlier(self.receive().await?.raw());
            }
            let reply = self.receive().await?;
            std::io::Result::Ok(match verdict.conclude(reply.raw()) {
                Some(Setback::Refused(reason)) if !is_script => {
                    Outcome::Refused(Refusal { node: target.node.clone(), reason })
                }
                Some(Setback::Aborted(error)) => Outcome::Replied(error),
                _ => Outcome::Replied(reply),
            })
        };
        exchange.await.unwrap_or(Outcome::Lost)
    }
}

impl Lease {
    /// Sends a unit and waits for its outcome, for as long as the node is not written off.
    /// If this is cancelled or the outcome is `Lost`, the lease must be dropped.
    pub async fn exchange(&mut self, unit: &Unit) -> Outcome {
        let (target, cluster) =
            (Target { node: self.node.clone(), asking: self.asking }, &self.loan.gateway.cluster);
        tokio::select! {
            biased;
            outcome = self.connection.exchange(&target, unit, false) => outcome,
            () = cluster.written_off(&target.node) => Outcome::Lost,
        }
    }

    /// Like [`Self::exchange`], for a unit that does not block: `cluster.timeout` applies.
    pub async fn exchange_promptly(&mut self, unit: &Unit) -> Outcome {
        let limit = self.loan.gateway.cluster.discovery.dialer().settings.timeout;
        timeout(limit, self.exchange(unit)).await.unwrap_or(Outcome::Lost)
    }

    /// Returns the connection for reuse. It must owe no reply and watch no key.
    pub fn release(self) {
        let idle =
            IdleConnection { node: self.node, connection: self.connection, since: Instant::now() };
        self.loan.gateway.idle_connections.borrow_mut().push(idle);
    }
}
