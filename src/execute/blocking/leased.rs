//! What commands on a leased connection have in common.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::cluster::{Lease, Node, Outcome, Profile, Unit};
use crate::command::Call;
use crate::execute::Context;
use crate::keyspace::slot_of;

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
    if let Outcome::Replied(_) = outcome {
        lease.release();
    }
    Waited { outcome, was_cut_short: false }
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

/// A node reports changes only to keys that were read on a tracking link, which a lease is not. So
/// before a tracking client reads on a lease, its keys are read on such a link as well.
pub async fn track_reads(context: &Context, calls: impl Iterator<Item = &Call>) {
    if !context.gateway.profile.tracking {
        return;
    }
    let profile = Profile { user: None, ..context.gateway.profile.clone() };
    let gateway = context.cluster().gateway(&profile);
    let keys = calls.filter(|call| call.command.flags.read_only).flat_map(Call::keys);
    // What makes one of these fail also invalidates the key.
    let read = async |key| gateway.run(slot_of(key), &Unit::read(&[b"EXISTS", key])).await;
    join_all(keys.map(read)).await;
}
