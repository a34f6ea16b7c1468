//! Commands that take more than passing one request to one node.
//!
//! This is ordinary async code over [`crate::cluster::Gateway`]. A caller first turns a client's
//! call into one on stored names with [`prepare`], then [`run`]s it, and last passes the reply
//! through [`amend`]. It has no earlier request of the same client in flight, sends no later one,
//! and never cancels the future: a client that leaves is signalled by an [`Interrupt`].

mod across;
pub mod atomic;
pub mod blocking;
mod checks;
mod context;
pub mod fan_out;
mod hooks;
mod interrupt;
mod log_limit;
pub mod names;
pub mod pubsub;
mod rehearsal;
pub mod rights;
pub mod scripts;
mod snapshot;
pub mod standalone;
pub mod transaction;
pub mod wait;
pub mod wide;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::task::spawn_local;

use crate::cluster::Query;
use crate::command::{Call, Command, Kind, Wide};
use crate::keyspace::is_reserved;
use crate::net::LARGE;
use crate::resp::Reply;
pub use across::{has_unfinished_moves, until_cleared_up};
pub use checks::NO_ROUTE;
use checks::{check_length, check_module, check_supported};

pub use crate::net::{Budget, Pressure, Reservation};
pub use checks::{reserved_name_error, unsupported};
pub use context::{Caller, Context, Executor, Services, slot_for};
pub use hooks::{Finished, Ran};
pub use interrupt::{Cause, Interrupt};
pub use snapshot::Snapshot;

/// Call once on each worker. The first of a process also does its background chores.
pub fn start(services: Arc<Services>) -> Rc<Executor> {
    let executor = Executor::new(services);
    if !executor.services.chores_are_taken.swap(true, Relaxed) {
        spawn_local(across::finish_abandoned_moves(executor.own_caller()));
        spawn_local(atomic::keep_sweeping(executor.own_caller()));
        spawn_local(scripts::spread_functions(executor.own_caller()));
        let fleet = executor.services.fleet.clone();
        spawn_local(pubsub::announce_subscribers(executor.hub.clone(), fleet));
    }
    executor
}

/// Turns a client's call into the one for the cluster, which may be of another command.
pub fn prepare(context: &Context, call: Call) -> Result<Call, Reply> {
    if call.keys().any(is_reserved) {
        return Err(reserved_name_error());
    }
    if context.snapshot.rehearsal.is_some() {
        let as_it_is = context.is_standalone().then(|| standalone::prepare(context, call.clone()));
        let as_it_is = as_it_is.transpose()?;
        // A WATCH is judged with its EXEC.
        if !call.command.is_simple() && !matches!(call.command.kind, Kind::Local(_)) {
            context.rehearse(&call.command.name, |context| try_out(context, &call));
        }
        if let Some(call) = as_it_is {
            return Ok(call);
        }
    }
    prepare_for_cluster(context, call)
}

fn prepare_for_cluster(context: &Context, call: Call) -> Result<Call, Reply> {
    check_module(context, call.command)?;
    check_supported(context, &call)?;
    let call = match call.command.kind {
        Kind::Script(_) => scripts::prepare(context, call),
        _ => names::to_stored(context, call),
    }?;
    let length = call.request.raw().len();
    if length >= LARGE && length > context.facts().limits.request_bytes {
        return Err(Reply::refusal(
            "in its stored form, the request is longer than the nodes' \
             client-query-buffer-limit",
        ));
    }
    call.view().args().try_for_each(|arg| check_length(context, arg))?;
    Ok(call)
}

/// Fails if a client's call is refused whatever its keys hold.
fn try_out(context: &Context, call: &Call) -> Result<(), Reply> {
    if atomic::concerns(context, call) && atomic::is_in_force(context, call) {
        return Ok(());
    }
    match prepare_for_cluster(context, call.clone())? {
        it if it.spans_slots() && !it.fans_out() => across::check(context, &it),
        _ => Ok(()),
    }
}

/// An XREAD with its `$` looked up, so that it can be sent again after a switch.
pub async fn with_last_ids(context: &Context, call: Call) -> Call {
    let resolved = async {
        let prepared = names::to_stored(context, call.clone())?;
        across::resolve_last_ids(context, &prepared).await
    };
    let Ok(resolved) = resolved.await else { return call };
    let mut args = Vec::from_iter(resolved.view().args());
    call.key_positions.iter().for_each(|key| args[key.index] = call.view().arg(key.index));
    Call { request: crate::resp::RequestBuf::new(&args), ..call.clone() }
}

/// Runs a prepared call of any kind but `Local`. Without `interrupt`, a call that spans slots does
/// not wait for data, as inside MULTI.
pub async fn run(context: &Context, call: &Call, interrupt: Option<&Interrupt>) -> Reply {
    let command = call.command;
    let result = match (command.kind, interrupt) {
        (Kind::Refused(_), ..) if context.is_standalone() => standalone::run(context, call).await,
        (Kind::Refused(_) | Kind::Unlisted | Kind::Local(_), ..) => {
            Err(unsupported(command, NO_ROUTE))
        }
        (Kind::Wide(Wide::Scripting(it)), ..) => scripts::administer(context, it, call).await,
        (Kind::Wide(Wide::PubSubQuery(it)), ..) => Ok(pubsub::query(context, it, call).await),
        (kind, interrupt) if context.is_standalone() => match interrupt {
            Some(interrupt) => blocking::run(context, call, interrupt).await,
            None if matches!(kind, Kind::Script(_)) => scripts::run(context, call).await,
            None => standalone::run(context, call).await,
        },
        (Kind::Wide(wide), ..) if wide != Wide::Module => wide::run(context, wide, call).await,
        _ if call.fans_out() => fan_out::run(context, call).await,
        _ if call.spans_slots() => across::run(context, call, interrupt).await,
        (Kind::Publish, ..) => pubsub::publish(context, call).await.map_err(Reply::from),
        (Kind::Script(_), ..) => scripts::run(context, call).await,
        (.., Some(interrupt)) if command.blocks(call.view()) => {
            blocking::run(context, call, interrupt).await
        }
        _ => context.gateway.try_run(slot_for(context, call), &Query::from(call)).await,
    };
    result.unwrap_or_else(|error| error)
}

/// What the client should get instead of the cluster's reply, if that differs. `command` is the
/// client's own, and `request` the encoded, prepared one.
pub fn amend(caller: &Caller, command: &Command, request: &[u8], reply: &[u8]) -> Option<Reply> {
    match command.kind {
        Kind::Publish => pubsub::amend_publish(caller, command, request, reply),
        Kind::Script(_) => scripts::amend(caller, request, reply),
        Kind::Local(crate::command::Local::Exec) => transaction::amend(caller, reply),
        Kind::Wide(wide) if caller.cluster().view().is_standalone => {
            standalone::amend(&caller.context(), wide, reply)
        }
        _ => names::to_original(command, reply),
    }
}

/// The client's reply to its `command`, from the one to the prepared call.
pub fn amended(caller: &Caller, command: &Command, prepared: &Call, reply: Reply) -> Reply {
    let Some(new) = amend(caller, command, prepared.request.raw(), reply.raw()) else {
        return reply;
    };
    let fault = reply.fault().or(new.fault());
    new.with_fault(fault)
}
