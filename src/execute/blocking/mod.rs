//! Commands that wait for data in one slot.
//!
//! A pop is first tried on the shared link, in its form that does not block. If it finds nothing,
//! the server does the waiting, on a leased connection. When the slot leaves that server, the
//! command is sent to the next one with the time that is left. When there is no lease to spare,
//! or others are in line before it, the command shares a wait in the proxy.

mod leased;
mod put_back;
mod timeout;

use std::mem::replace;
use std::rc::Rc;

use tokio::time::sleep;

use super::across::{NO_LAST_ID, Served, SharedWait, resolve_last_ids};
use super::{Cause, Context, Interrupt};
use crate::cluster::{
    Failure, Lease, Node, Outcome, Query, Refusal, Retry, Target, Waited, after_loss,
};
use crate::command::Call;
use crate::keyspace::Slot;
use crate::resp::Reply;

pub(super) use leased::wait_until;
pub use put_back::put_back;
pub use timeout::Timeout;
pub(super) use timeout::{GRACE, ROUTE_CHECK_PERIOD};

/// Runs a prepared call that may block and whose keys are in one slot.
pub async fn run(context: &Context, call: &Call, interrupt: &Interrupt) -> Result<Reply, Reply> {
    // A bad timeout is left to the server, which knows which of several errors to report.
    let (timeout, call, mode) = match Timeout::start(call) {
        Err(_) => (Timeout::NEVER, call.clone(), Some(Mode::Rejected)),
        Ok(None) => (Timeout::NEVER, call.clone(), Some(Mode::Leased)),
        Ok(Some(it)) => match it.unless_held(context, resolve_last_ids(context, call)).await {
            Ok(call) => (it, call, context.is_standalone().then_some(Mode::Leased)),
            Err(error) if error == NO_LAST_ID => (it, call.clone(), Some(Mode::LeasedOnce)),
            Err(error) => return Err(error),
        },
    };
    let shared = || SharedWait::new(context, &call, (timeout, interrupt)).map(Mode::Shared);
    let mode = mode.or_else(shared).unwrap_or(Mode::Rejected);
    let slot = super::slot_for(context, &call);
    let retry = Retry::new(&context.gateway, slot);
    let mut waiter = BlockedCall {
        context,
        call: &call,
        slot,
        timeout,
        interrupt,
        retry,
        mode,
        has_looked: false,
        lost: None,
    };
    let reply = match waiter.run().await {
        Ok(Some(reply)) => reply,
        _ if waiter.lost.is_some() => context.cluster().count(Failure::OutcomeUnknown).into(),
        Ok(None) if interrupt.cause() == Some(Cause::Error) => Interrupt::UNBLOCKED,
        Ok(None) if interrupt.cause().is_none() && !waiter.has_looked => {
            Timeout::did_not_run(context)
        }
        Ok(None) => Reply::null_array(context.protocol()),
        Err(failure) => failure.into(),
    };
    if interrupt.cause() == Some(Cause::ClientLeft) {
        put_back(context, &call, &reply).await;
    }
    Ok(reply)
}

/// How a command comes by its connection.
enum Mode<'a> {
    /// It takes a lease only if one is to spare.
    Shared(SharedWait<'a>),
    /// Only a node can do its waiting.
    Leased,
    /// The same for an XREAD whose `$` only the node can look up, so that it cannot be sent again.
    LeasedOnce,
    /// The node will answer with an error at once.
    Rejected,
}

struct BlockedCall<'a> {
    context: &'a Context,
    call: &'a Call,
    slot: Slot,
    timeout: Timeout,
    interrupt: &'a Interrupt,
    retry: Retry,
    mode: Mode<'a>,
    /// A node has accepted the command, so its keys had nothing.
    has_looked: bool,
    /// The node, with its run id, whose connection ended while it may have been popping.
    lost: Option<(Rc<Node>, String)>,
}

impl BlockedCall<'_> {
    /// `None` if it was interrupted or overdue before it got anything.
    async fn run(&mut self) -> Result<Option<Reply>, Failure> {
        let (mut was_sent, mut refusal) = (false, None);
        loop {
            let interrupt = self.interrupt;
            // Whether a lost pop has run must be settled, however long that takes.
            let timeout = if self.lost.is_none() { self.timeout } else { Timeout::NEVER };
            let target = tokio::select! {
                biased;
                _ = interrupt.raised() => return Ok(None),
                target = self.next_target(refusal.take()) => target?,
                () = timeout.runs_out_in_hold() => return Ok(None),
            };
            let mut place = None;
            let lease = match &self.mode {
                Mode::Shared(wait) => match Box::pin(wait.serve(target)).await {
                    Ok((Served::Lease(lease), in_line)) => {
                        place = Some(in_line);
                        Ok(lease)
                    }
                    Ok((Served::Reply(reply), _)) | Err(reply) => return Ok(Some(reply)),
                    Ok((Served::Lost(node, run_id), _)) => {
                        refusal = Some(node.connection_lost());
                        self.lost = Some((node, run_id));
                        continue;
                    }
                },
                _ => tokio::select! {
                    biased;
                    _ = interrupt.raised() => return Ok(None),
                    lease = self.lease(&target) => lease?,
                    () = timeout.overdue_by(GRACE) => return Ok(None),
                },
            };
            let Ok(lease) = lease.map_err(|refused| refusal = Some(refused)) else { continue };
            if replace(&mut was_sent, true) && matches!(self.mode, Mode::LeasedOnce) {
                return Ok(Some(NO_LAST_ID));
            }
            let (node, run_id, asking) = (lease.node.clone(), lease.node.run_id(), lease.asking);
            let query = self.timeout.remaining_query(self.call);
            let (context, timeout) = (self.context, self.timeout);
            // First polled once the command is written, so the next in line cannot overtake it.
            let enough = async {
                drop(place);
                self.enough(&node, asking).await;
            };
            let over = is_over(interrupt, timeout);
            let waited = wait_until(context, lease, &query, enough, over).await;
            refusal = Some(match waited.outcome {
                Outcome::Replied(reply) if waited.was_cut_short && reply.is_null() => {
                    self.has_looked = true;
                    if self.timeout.has_run_out() {
                        return Ok(None);
                    }
                    continue;
                }
                Outcome::Replied(reply) => match self.refusal_behind(&reply, &node, asking).await {
                    Some(refusal) => refusal,
                    None => return Ok(Some(reply)),
                },
                Outcome::Refused(refusal) => refusal,
                Outcome::Lost => {
                    self.lost = after_loss(query.effect).is_err().then(|| (node.clone(), run_id));
                    node.connection_lost()
                }
            });
        }
    }

    async fn lease(&self, target: &Target) -> Result<Result<Lease, Refusal>, Failure> {
        let gateway = &self.context.gateway;
        if matches!(self.mode, Mode::Leased | Mode::LeasedOnce) {
            return gateway.long_lease(target).await;
        }
        let mut lease = gateway.lease(&target.node).await?;
        lease.iter_mut().for_each(|lease| lease.asking = target.asking);
        Ok(lease)
    }

    /// After a lost connection, a pop is sent again only if its server has gone as well. One that
    /// still serves the slot may have popped, and the client must learn that.
    async fn next_target(&mut self, mut refusal: Option<Refusal>) -> Result<Target, Failure> {
        loop {
            if let Some(refusal) = refusal {
                self.retry.absorb(refusal).await?;
            }
            let target = self.retry.target().await?;
            let Some((_, run_id)) =
                self.lost.as_ref().filter(|(node, _)| node.id == target.node.id)
            else {
                self.lost = None;
                return Ok(target);
            };
            // A new connection finds out whether the server has restarted.
            refusal = Some(match self.context.gateway.lease(&target.node).await? {
                Err(refusal) => refusal,
                Ok(lease) if *run_id != lease.node.run_id() => {
                    lease.release();
                    self.lost = None;
                    return Ok(target);
                }
                Ok(mut lease) => {
                    lease.asking = target.asking;
                    let outcome = lease.exchange_promptly(&Query::exists(self.call.keys())).await;
                    outcome.or_refusal(&lease.node).err().ok_or(Failure::OutcomeUnknown)?
                }
            });
        }
    }

    /// Completes when there is no point in waiting on `node` any longer.
    async fn enough(&mut self, node: &Rc<Node>, asking: bool) {
        let (cluster, slot) = (self.context.cluster(), self.slot);
        // Once a migration begins, a missing key is created on the importer, and nothing wakes the
        // waiter until it ends. The importer takes no command with several missing keys, though.
        let can_go_ahead = self.call.key_positions.len() == 1 && !cluster.is_migrating(slot);
        let has_moved = || {
            let is_owner = cluster.owner(slot).is_none_or(|owner| owner.id == node.id);
            !asking && (!is_owner || can_go_ahead && cluster.is_migrating(slot))
        };
        // A waiter that can do without its lease gives it up to a full node, if it can tell that one.
        let (context, can_share) = (self.context, matches!(self.mode, Mode::Shared(_)));
        let is_in_the_way = || can_share && node.is_full() && context.own_gateway().is_linked(node);
        let over = is_over(self.interrupt, self.timeout);
        let rerouted = async {
            sleep(ROUTE_CHECK_PERIOD).await;
            // The node has accepted the command, so the next outage gets `cluster.hold` in full.
            self.retry = Retry::new(&self.context.gateway, slot);
            Waited::reset();
            self.has_looked = true;
            while !has_moved() && !is_in_the_way() {
                sleep(ROUTE_CHECK_PERIOD).await;
            }
        };
        tokio::select! {
            () = over => {}
            () = rerouted => {}
        }
    }

    /// Redis 7.0 tells a group's reader that its stream is gone when the key has only migrated.
    async fn refusal_behind(
        &self,
        reply: &Reply,
        node: &Rc<Node>,
        asking: bool,
    ) -> Option<Refusal> {
        if !reply.is_error_of("UNBLOCKED the stream key") {
            return None;
        }
        match self.context.own_gateway().ask(node, &Query::exists(self.call.keys()), asking).await {
            Outcome::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }
}

/// Completes when the client is owed an answer, or has left.
async fn is_over(interrupt: &Interrupt, timeout: Timeout) {
    tokio::select! {
        _ = interrupt.raised() => {}
        () = timeout.overdue_by(GRACE) => {}
    }
}
