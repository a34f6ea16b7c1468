//! Keeps SPUBLISH back for a moment after its slot has moved.
//!
//! A shard channel can be subscribed to on its new owner only once that owns it. The pause lets
//! every proxy's subscriptions get there before the first message does.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::cluster::{Failure, Node, Outcome, Query, Retry};
use crate::command::Call;
use crate::execute::Context;
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

const PAUSE: Duration = Duration::from_millis(200);

/// For each slot, the index of the node that was last published on, and the end of its pause.
#[derive(Default)]
pub(super) struct Destinations(RefCell<HashMap<Slot, (usize, Option<Instant>)>>);

impl Destinations {
    fn pause(&self, slot: Slot, node: &Node) -> Option<Instant> {
        let mut destinations = self.0.borrow_mut();
        let (index, until) = destinations.entry(slot).or_insert((node.index, None));
        if std::mem::replace(index, node.index) != node.index {
            *until = Some(Instant::now() + PAUSE);
        }
        until.take_if(|until| *until <= Instant::now());
        *until
    }
}

/// Whether an SPUBLISH must go through [`spublish`] instead of being forwarded.
pub fn must_pause(context: &Context, slot: Slot) -> bool {
    let owner = context.cluster().owner(slot);
    owner.is_some_and(|owner| context.executor.hub.destinations.pause(slot, &owner).is_some())
}

pub async fn spublish(context: &Context, call: &Call) -> Result<Reply, Failure> {
    let (slot, query) = (slot_of(call.view().arg(1)), Query::from(call));
    let mut retry = Retry::new(&context.gateway, slot);
    loop {
        let target = retry.target().await?;
        if let Some(until) = context.executor.hub.destinations.pause(slot, &target.node) {
            sleep_until(until).await;
        }
        match context.gateway.ask(&target.node, &query, target.asking).await {
            Outcome::Replied(reply) => return Ok(reply),
            Outcome::Refused(refusal) => retry.absorb(refusal).await?,
            Outcome::Lost => return Err(context.cluster().count(Failure::OutcomeUnknown)),
        }
    }
}
