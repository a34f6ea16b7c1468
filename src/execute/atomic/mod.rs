//! `keyspace.atomic`: commands on the keys that it covers are serializable across slots and proxies.
//!
//! | Part | Job |
//! |---|---|
//! | `commit/` | A lock for each slot, the guard that keeps commands from running under one, and the commit of a fixed list of commands. |
//! | `copies/`, `shortcuts` | Turn scripts and commands across slots into such a list. |
//! | `source`, `texts` | A script's code, and the texts that are made of it. |
//! | `step`, `plan`, `transaction` | From a client's commands to that list, and back to their replies. |
//! | `single`, `waiting`, `watch` | A command by itself, one that blocks, and WATCH. |
//! | `scope`, `sweep` | Which calls are concerned; what dead proxies have left. |

mod commit;
mod copies;
mod plan;
mod scope;
mod shortcuts;
mod single;
mod source;
mod state;
mod step;
mod sweep;
mod texts;
mod transaction;
mod waiting;
mod watch;

pub use scope::{concerns, has_guarded_keys, is_agreed, is_guarded, is_in_force, refuse_mixture};
pub use single::{under_locks, with_reason};
pub use state::State;
pub use step::Step;
pub use sweep::{has_unfinished, keep_sweeping};
pub use watch::Watch;

use self::commit::nodes::Nodes;
use self::commit::record::Op;
use self::step::Work;
use self::transaction::{Ending, is_in_one_slot};
use super::{Context, Interrupt};
use crate::command::{Call, Kind};
use crate::keyspace::Slot;
use crate::resp::Reply;

/// Runs a client's call that [`concerns`] atomic keys. Without `interrupt` it does not wait for data.
pub async fn run(context: &Context, call: &Call, interrupt: Option<&Interrupt>) -> Reply {
    let result = match interrupt.filter(|_| call.command.blocks(call.view())) {
        Some(interrupt) => Box::pin(waiting::run(context, call, interrupt)).await,
        None => Box::pin(single::run(context, call)).await,
    };
    result.unwrap_or_else(|error| error)
}

/// Runs queued calls, each in its database, as one transaction. `None` if the watch is broken.
pub async fn exec(
    context: &Context,
    calls: &[(u32, &Call)],
    watch: &mut Watch,
) -> Result<Option<Vec<Reply>>, Reply> {
    let is_script = |call: &Call| matches!(call.command.kind, Kind::Script(_));
    // A long script is kept only for as long as someone holds it.
    let mut scripts = Vec::new();
    for (db, call) in calls.iter().filter(|(_, call)| is_script(call)) {
        let context = &context.in_database(*db);
        let is_unfamiliar = super::scripts::is_unfamiliar(context, call.command, call.view());
        scripts.push(if is_unfamiliar {
            super::scripts::look_up(context, call).await
        } else {
            None
        });
    }
    let steps = |may_run_in_place| {
        let step = |(db, call): &(u32, &Call)| {
            Step::new(&context.in_database(*db), call, may_run_in_place)
        };
        Vec::from_iter(calls.iter().map(step))
    };
    let mut steps_to_run = steps(watch.is_empty());
    if !scripts.is_empty() && watch.is_empty() && !is_in_one_slot(&steps_to_run) {
        steps_to_run = steps(false);
    }
    // The other commands may depend on one that the proxy refuses.
    for step in &steps_to_run {
        if let Work::Fails(error) = &step.work
            && error.fault().is_some()
        {
            return Err(error.clone());
        }
    }
    Ok(match transaction::run(context, None, &steps_to_run, watch).await? {
        Ending::Replies(replies) => Some(replies),
        Ending::WatchBroken | Ending::Foreign => None,
    })
}

impl Step {
    /// A client's call with its slot, if one request there serves it and all of its keys are
    /// guarded. A later read of another key would not wait for it.
    pub fn in_one_request(context: &Context, call: &Call) -> Option<(Slot, Self)> {
        if !scope::keys_of(context, call).iter().all(|(db, key)| is_guarded(context, *db, key))
            || super::scripts::may_stray(context, call, |key| is_guarded(context, context.db, key))
        {
            return None;
        }
        let step = Self::new(context, call, true);
        if let Work::Direct(slot, _) = step.work { Some((slot, step)) } else { None }
    }
}

/// Runs steps of one slot from [`Step::in_one_request`], so that none overtakes another.
pub async fn run_in_order(slot: Slot, steps: &[&Step]) -> Vec<Reply> {
    let Some(first) = steps.first() else { return Vec::new() };
    let nodes = Nodes::new(&first.context);
    let op =
        |step: &&Step| if let Work::Direct(_, op) = &step.work { Some(op.clone()) } else { None };
    let ops: Vec<Op> = steps.iter().filter_map(op).collect();
    let replies = match nodes.visit(slot, &ops).await {
        Ok(replies) => replies,
        // The node has refused to queue one of them, which says nothing about the others.
        Err(error) if ops.len() > 1 && error.fault().is_none() => {
            let mut replies = Vec::new();
            for op in ops.chunks(1) {
                let result = nodes.visit(slot, op).await.map_err(single::without_transaction);
                replies.extend(result.unwrap_or_else(|error| vec![error]));
            }
            replies
        }
        Err(error) => vec![single::without_transaction(error); ops.len()],
    };
    let too_short = std::iter::repeat_with(|| Reply::unfinished("a node's reply was too short"));
    steps
        .iter()
        .zip(replies.into_iter().chain(too_short))
        .map(|(step, it)| step.reply(it))
        .collect()
}
