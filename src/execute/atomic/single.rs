//! One command on atomic keys, by itself and without waiting for data.

use super::commit::nodes::Nodes;
use super::commit::protocol::Locks;
use super::commit::record::Parts;
use super::scope::{self, HOLDS_LOCKS};
use super::step::{Step, Work};
use super::transaction::{self, Ending};
use super::watch::Watch;
use crate::command::{AcrossSlots, Call};
use crate::execute::context::Context;
use crate::execute::{self, across};
use crate::keyspace::Slot;
use crate::resp::{ABORTED, Fault, Reply};

/// Takes a client's call.
pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let steps = [Step::new(context, call, true)];
    let is_one_request = matches!(steps[0].work, Work::Direct(..) | Work::Fails(_));
    if !is_one_request && (!scope::is_in_force(context, call) || needs_only_its_lock(&steps[0])) {
        let slots = steps[0].slots();
        let reply = under_locks(context, slots, as_before(context, call)).await??;
        return Ok(with_reason(context, reply));
    }
    match transaction::run(context, Some(call.command), &steps, &mut Watch::default()).await {
        Ok(Ending::Replies(mut replies)) => replies.pop().ok_or_else(Reply::syntax_error),
        Ok(Ending::Foreign | Ending::WatchBroken) => as_before(context, call).await,
        Err(error) if error.fault() == Some(Fault::Refused) && is_gathered_read(&steps[0]) => {
            gather_under_locks(&steps[0]).await
        }
        Err(error) => Err(without_transaction(error)),
    }
}

/// A function on other keys runs where they are, and its node keeps it to their slot.
fn needs_only_its_lock(step: &Step) -> bool {
    matches!(&step.work, Work::Script(source) if !source.may_cross_slots)
        && step.stored.slot().is_some()
        && scope::is_unwatched_function(&step.context, &step.call)
}

fn is_gathered_read(step: &Step) -> bool {
    matches!(step.work, Work::Across)
        && step.command.flags.read_only
        && step.command.across_slots == AcrossSlots::Gather
}

/// For a read that is too large for copies of all its keys. A gather leaves the largest in place.
async fn gather_under_locks(step: &Step) -> Result<Reply, Reply> {
    let nodes = Nodes::new(&step.context);
    loop {
        let mut locks = Locks::new(&nodes);
        let result = match locks.acquire(&step.slots().map(|it| (it, Vec::new())).collect()).await {
            Ok(_) => Box::pin(across::gather(&step.context, &step.stored)).await,
            Err(error) => Err(error),
        };
        if locks.release().await || result.is_err() {
            return result.map(|reply| step.reply(reply));
        }
        nodes.check_time()?;
    }
}

/// The client has sent no MULTI, so it gets the bare cause.
pub fn without_transaction(error: Reply) -> Reply {
    error.text().strip_prefix(ABORTED).map_or(error, Reply::error)
}

async fn as_before(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let prepared = execute::prepare(context, call.clone())?;
    let reply = Box::pin(execute::run(context, &prepared, None)).await;
    Ok(execute::amended(context, call.command, &prepared, reply))
}

/// Says why `keyspace.atomic` has not prevented a CROSSSLOT.
pub fn with_reason(context: &Context, reply: Reply) -> Reply {
    match context.snapshot.atomic().obstacle.as_ref().filter(|_| reply.is_error_of("CROSSSLOT")) {
        Some(why) => {
            let text = format!("{}. keyspace.atomic is not in force: {why}", reply.text());
            Reply::error(text).with_fault(reply.fault())
        }
        None => reply,
    }
}

/// Until all proxies heed locks, commands are served as without the setting. They still take the
/// locks, as another proxy may already know that all do.
pub async fn under_locks<T>(
    context: &Context,
    slots: impl Iterator<Item = Slot>,
    work: impl Future<Output = T>,
) -> Result<T, Reply> {
    let nodes = Nodes::new(context);
    let mut locks = Locks::new(&nodes);
    let result = match locks.acquire(&Parts::from_iter(slots.map(|it| (it, Vec::new())))).await {
        Ok(_) => Ok(HOLDS_LOCKS.scope((), work).await),
        Err(error) => Err(error),
    };
    locks.release().await;
    result
}
