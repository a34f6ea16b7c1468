//! Commands whose keys are in several slots, other than fan-outs.
//!
//! Each is served by one of four mechanisms, in which a server still does the computing:
//! [`gather`] brings copies of the operands together, [`moves`] carries a value from one slot to
//! another, [`pops`] takes from one key at a time, and [`streams`] reads slot by slot. Their
//! blocking [`forms`] wait in [`waiting`].

mod advice;
mod destination;
mod dump;
mod forms;
mod gather;
mod large_query;
mod lines;
mod memory;
mod moves;
mod pops;
mod report;
mod scratch;
mod state;
mod streams;
mod waiting;

pub use advice::{note_together, remedy, remedy_for};
pub use forms::{Served, SharedWait};
pub use gather::run as gather;
pub use lines::{Collection, Want};
pub use moves::{cancel_moves, finish_abandoned_moves, has_unfinished_moves, until_cleared_up};
pub use report::{note_emulation, note_refusal, refuse, refuse_with};
pub use scratch::{STRANDED_SECONDS, stranded_key};
pub use state::State;
pub use streams::{NO_LAST_ID, Read, resolve_last_ids};
pub use waiting::{Availability, Waiter};

use super::fan_out::MANY_ARGUMENTS;
use super::{Context, Interrupt};
use crate::command::{AcrossSlots, Call, KeyLayout, sort_options};
use crate::config::CrossSlot;
use crate::resp::Reply;

/// Emulates or refuses a prepared call that spans slots. Without `interrupt` it does not wait.
pub async fn run(
    context: &Context,
    call: &Call,
    interrupt: Option<&Interrupt>,
) -> Result<Reply, Reply> {
    check(context, call)?;
    note_emulation(context, &call.command.name, &Vec::from_iter(call.keys().take(MANY_ARGUMENTS)));
    // Boxed, so that the future of every other command stays small.
    match call.command.across_slots {
        AcrossSlots::Move if interrupt.is_none() || !call.command.blocks(call.view()) => {
            Box::pin(moves::run(context, call)).await
        }
        AcrossSlots::Move | AcrossSlots::FirstOf | AcrossSlots::Streams => {
            Box::pin(forms::run(context, call, interrupt)).await
        }
        _ => Box::pin(gather::run(context, call)).await,
    }
}

/// Fails if [`run`] would refuse the call whatever the keys hold.
pub fn check(context: &Context, call: &Call) -> Result<(), Reply> {
    let (command, request) = (call.command, call.view());
    // The server finds a missing value only when it runs the command.
    if command.flags.pairs && request.arg_count().is_multiple_of(2) {
        return Err(command.arity_error());
    }
    // The keys that a pattern forms are beside the sorted key, and no gather can know them.
    let forms_keys = |pattern: &usize| request.arg(*pattern).contains(&b'*');
    let has_patterns =
        command.keys == KeyLayout::Sort && sort_options(request).patterns.iter().any(forms_keys);
    let is_served = match command.across_slots {
        _ if has_patterns => false,
        AcrossSlots::Streams => true,
        AcrossSlots::Gather | AcrossSlots::Move | AcrossSlots::FirstOf => {
            context.settings().keyspace.cross_slot == CrossSlot::Emulate
        }
        // What could be split among its keys has been.
        AcrossSlots::FanOut { .. } | AcrossSlots::Refuse => false,
    };
    is_served
        .then_some(())
        .ok_or_else(|| refuse(context, &command.name, &Vec::from_iter(call.keys())))
}
