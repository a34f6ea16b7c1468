//! Keeps a message back for a moment after its channel's slot has moved.
//!
//! The pause lets the messages that went to the former owner arrive first. It also lets every
//! proxy's subscriptions to a shard channel reach the new owner, which takes none before it is that.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::cluster::{Failure, Node, Query, Retry};
use crate::command::Call;
use crate::execute::Context;
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

const PAUSE: Duration = Duration::from_millis(200);

/// When a message may go to the node, if not at once.
fn end_of_pause(context: &Context, slot: Slot, node: &Node) -> Option<Instant> {
    let mut destinations = context.executor.hub.destinations.borrow_mut();
    let (index, until) = destinations.entry(slot).or_insert((node.index, None));
    if std::mem::replace(index, node.index) != node.index {
        *until = Some(Instant::now() + PAUSE);
    }
    until.take_if(|until| *until <= Instant::now());
    *until
}

/// Whether a message must go through [`publish`] instead of being forwarded.
pub fn must_pause(context: &Context, slot: Slot) -> bool {
    context.cluster().owner(slot).is_some_and(|it| end_of_pause(context, slot, &it).is_some())
}

pub async fn publish(context: &Context, call: &Call) -> Result<Reply, Failure> {
    let (slot, query) = (slot_of(call.view().arg(1)), Query::from(call));
    let mut retry = Retry::new(&context.gateway, slot);
    loop {
        let target = retry.target().await?;
        if let Some(until) = end_of_pause(context, slot, &target.node) {
            sleep_until(until).await;
        }
        let outcome = context.gateway.ask(&target.node, &query, target.asking).await;
        match context.gateway.judge(&target.node, &query, outcome)? {
            Ok(reply) => return Ok(reply),
            Err(refusal) => retry.absorb(refusal).await?,
        }
    }
}
