//! A wait on a leased connection, and how it is cut short.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::cluster::{Lease, Node, Outcome, Reason, Refusal, Unit};
use crate::execute::Context;

/// CLIENT UNBLOCK can overtake the command that it is meant for, so it is repeated.
const UNBLOCK_PERIOD: Duration = Duration::from_millis(20);

/// How a wait on a node ended.
pub struct Waited {
    pub outcome: Outcome,
    /// The node was told to answer as if the time had run out.
    pub was_cut_short: bool,
}

/// Runs a unit that blocks until it is answered or `enough` completes, and ends the lease.
///
/// Closing the connection would cancel the wait too, but would lose a reply that is on its way.
pub async fn wait_on(
    context: &Context,
    mut lease: Lease,
    unit: &Unit,
    enough: impl Future<Output = ()>,
) -> Waited {
    let (node, id) = (lease.node.clone(), lease.connection.id);
    let outcome = {
        let mut exchange = pin!(lease.exchange(unit));
        tokio::select! {
            biased;
            outcome = &mut exchange => outcome,
            () = enough => {
                let patience = context.settings().cluster.timeout;
                let outcome = tokio::select! {
                    biased;
                    outcome = exchange => outcome,
                    _ = timeout(patience, keep_unblocking(context, &node, id)) => Outcome::Lost,
                };
                // The connection is not reused, as a late CLIENT UNBLOCK would hit its next user.
                return Waited { outcome, was_cut_short: true };
            }
        }
    };
    match &outcome {
        Outcome::Replied(_) => lease.release(),
        Outcome::Refused(refusal) => end_refused_lease(lease, refusal),
        Outcome::Lost => {}
    }
    Waited { outcome, was_cut_short: false }
}

/// A redirect leaves a connection clean, and a migration brings one with every attempt.
pub fn end_refused_lease(lease: Lease, refusal: &Refusal) {
    if !matches!(refusal.reason, Reason::Unavailable(_)) {
        lease.release();
    }
}

/// Returns only if the node does not allow it.
async fn keep_unblocking(context: &Context, node: &Rc<Node>, id: Option<i64>) {
    let Some(id) = id else { return };
    let unblock = Unit::read(&["CLIENT", "UNBLOCK", &id.to_string()]);
    loop {
        if let Outcome::Replied(reply) = context.own_gateway().ask(node, &unblock, false).await
            && reply.is_error()
        {
            return tracing::warn!(
                "node {} refused CLIENT UNBLOCK: {}",
                node.address,
                reply.text()
            );
        }
        sleep(UNBLOCK_PERIOD).await;
    }
}
