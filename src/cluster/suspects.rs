//! Sends a read again after its connection ended, which the read itself may have caused.
//!
//! A node hangs up on a reply that is over its limit, and the proxy on one that is too slow. On a
//! shared link that would strike the other clients again and again. So the reads that a node has
//! left unanswered go to it one at a time, on a connection of their own.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::node::Trouble;
use super::{Connection, Failure, Gateway, Node, Outcome, Query, Target, after_loss};

const MOST_RETRIES: u32 = 2;
/// After a read has ended a connection of its own. Making such a reply keeps a node busy, and a
/// client of one server would have to connect again.
const PAUSE: Duration = Duration::from_millis(50);
/// A reply of this size can have taken a link over a limit, together with others like it.
const TELLING_REPLY: usize = 32 << 10;

/// The node that has left a read unanswered, and how often it has done so again.
#[derive(Default)]
pub struct Suspicion(Option<(Rc<Node>, u32)>);

impl Suspicion {
    pub fn at(node: &Rc<Node>) -> Self {
        Self(Some((node.clone(), 0)))
    }

    /// A read that a node took, and went silent over, cannot be said not to have run.
    pub(super) fn explain(&self, failure: Failure) -> Failure {
        let is_silent = |(node, _): &(Rc<Node>, u32)| {
            !node.is_written_off() && matches!(*node.down.borrow(), Some((_, Trouble::Silent)))
        };
        match failure {
            Failure::HoldExpired { .. } if self.0.as_ref().is_some_and(is_silent) => {
                Failure::StillBusy
            }
            other => other,
        }
    }
}

impl Gateway {
    /// One attempt at a query that is sent again if it is a read and its connection ends.
    pub async fn attempt(
        self: &Rc<Self>,
        target: &Target,
        query: &Query,
        is_script: bool,
        suspicion: &mut Suspicion,
    ) -> Result<Outcome, Failure> {
        let node = &target.node;
        let Some((_, retries)) = suspicion.0.as_mut().filter(|(at, _)| Rc::ptr_eq(at, node)) else {
            let outcome = self.ask_as(target, query, is_script).await;
            if matches!(outcome, Outcome::Lost) && after_loss(query.effect).is_ok() {
                *suspicion = Suspicion::at(node);
            }
            return Ok(outcome);
        };
        let (outcome, was_slow) = self.ask_alone(target, query, is_script).await;
        match &outcome {
            Outcome::Replied(reply) if reply.raw().len() >= TELLING_REPLY => {
                self.cluster.presume_limit();
            }
            Outcome::Lost if !node.is_written_off() => {
                *retries += 1;
                sleep(PAUSE).await;
            }
            _ => {}
        }
        if *retries < MOST_RETRIES {
            return Ok(outcome);
        }
        Err(self.cluster.count(if was_slow {
            Failure::TooSlow(self.cluster.discovery.dialer().settings.timeout)
        } else {
            self.cluster.presume_limit();
            Failure::EndsConnection
        }))
    }

    /// Also returns whether `cluster.timeout` has passed. One that is slow would make the others
    /// look so too, which is why they take turns, and each failure leads to a new handshake.
    async fn ask_alone(&self, target: &Target, query: &Query, is_script: bool) -> (Outcome, bool) {
        let (cluster, node) = (&self.cluster, &target.node);
        let attempt = async {
            let mut kept = node.suspects.lock().await;
            let reusable = kept.take().filter(|(profile, _)| *profile == self.profile);
            let mut reusable = reusable.map(|(_, connection)| connection);
            let mut connection = match reusable.take_if(Connection::is_quiet) {
                Some(connection) => connection,
                None if node.is_down() => return (Outcome::Refused(node.connection_lost()), false),
                None => match self.connect(node).await {
                    Ok(connection) => connection,
                    Err(error) => {
                        return (
                            Outcome::Refused(node.unavailable(self.blame(node, error))),
                            false,
                        );
                    }
                },
            };
            let patience = cluster.discovery.dialer().settings.timeout;
            let exchange = connection.exchange(cluster, target, query, is_script, sleep(patience));
            let Some(outcome) = exchange.await else { return (Outcome::Lost, true) };
            if !matches!(outcome, Outcome::Lost) {
                *kept = Some((self.profile.clone(), connection));
            }
            // Its keys were read without tracking.
            if self.profile.tracking {
                cluster.watches.invalidate_all();
            }
            (outcome, false)
        };
        tokio::select! {
            biased;
            result = attempt => result,
            () = cluster.written_off(node) => (Outcome::Refused(node.unavailable("it failed")), false),
        }
    }
}
