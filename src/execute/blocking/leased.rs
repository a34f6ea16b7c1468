//! A wait on a leased connection, and how it is cut short.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::cluster::{Lease, Node, Outcome, Query};
use crate::execute::Context;
use crate::resp::Reply;

/// CLIENT UNBLOCK can overtake the command that it is meant for, so it is repeated.
const UNBLOCK_PERIOD: Duration = Duration::from_millis(20);

/// How a wait on a node ended.
pub struct WaitEnd {
    pub outcome: Outcome,
    /// The node was told to answer as if the time had run out.
    pub was_cut_short: bool,
}

/// Runs a query that blocks until it is answered or `enough` completes, and ends the lease.
///
/// Closing the connection would cancel the wait too, but would lose a reply that is on its way.
/// On a node that denies CLIENT UNBLOCK, the wait goes on until `over` completes.
pub async fn wait_until(
    context: &Context,
    mut lease: Lease,
    query: &Query,
    enough: impl Future<Output = ()>,
    over: impl Future<Output = ()>,
) -> WaitEnd {
    let (node, id) = (lease.node.clone(), lease.connection.id);
    let (patience, was_cut_short) = (context.settings().cluster.timeout, Cell::new(false));
    // The node is still listening, but cannot be told to stop.
    let mut is_denied = false;
    let cut_short = async {
        enough.await;
        was_cut_short.set(true);
        is_denied = timeout(patience, keep_unblocking(context, &node, id)).await.is_ok();
        if is_denied {
            over.await;
        }
    };
    let outcome = match lease.exchange_unless(query, cut_short).await {
        Some(outcome) => outcome,
        None if !is_denied => Outcome::Lost,
        None => timeout(patience, hang_up(&mut lease)).await.unwrap_or(Outcome::Lost),
    };
    // The connection is not reused, as a late CLIENT UNBLOCK would hit its next user.
    match &outcome {
        _ if was_cut_short.get() => {}
        Outcome::Replied(_) => lease.release(),
        Outcome::Refused(refusal) => lease.end_after(refusal),
        Outcome::Lost => {}
    }
    WaitEnd { outcome, was_cut_short: was_cut_short.get() }
}

/// Ends the wait by closing one direction, so that a reply that is on its way still arrives.
async fn hang_up(lease: &mut Lease) -> Outcome {
    if lease.connection.stop_sending().await.is_err() {
        return Outcome::Lost;
    }
    loop {
        match lease.connection.receive().await {
            // That is the reply to ASKING.
            Ok(reply) if reply == Reply::OK => {}
            Ok(reply) if !reply.is_error() => return Outcome::Replied(reply),
            _ => return Outcome::Lost,
        }
    }
}

/// Returns only if the node does not allow it.
async fn keep_unblocking(context: &Context, node: &Rc<Node>, id: Option<i64>) {
    let Some(id) = id else { return };
    let unblock = Query::read(&["CLIENT", "UNBLOCK", &id.to_string()]);
    loop {
        if let Outcome::Replied(reply) = context.own_gateway().ask(node, &unblock, false).await
            && reply.is_error()
        {
            let address = &node.address;
            return tracing::warn!("node {address} refused CLIENT UNBLOCK: {}", reply.text());
        }
        sleep(UNBLOCK_PERIOD).await;
    }
}
