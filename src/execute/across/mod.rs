//! Commands whose keys are in several slots, other than fan-outs.
//!
//! Each is served by one of four mechanisms, in which a server still does the computing:
//! [`gather`] brings copies of the operands together, [`moves`] carries a value from one slot to
//! another, [`first_of`] pops from one key at a time, and [`streams`] reads slot by slot. Their
//! blocking forms wait in [`waiting`].

mod advice;
mod alarm;
mod first_of;
mod freight;
mod gather;
mod guard;
mod lines;
mod moves;
mod one_slot;
mod parcel;
mod report;
mod room;
mod streams;
mod turn;
mod waiting;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::Semaphore;

pub use moves::{cancel_moves, finish_abandoned_moves};
pub use one_slot::{Served, SharedWait};
pub use report::{note_emulation, note_refusal, refuse, remedy};

use super::fan_out::MANY_ARGUMENTS;
use super::{Context, Interrupt};
use crate::cluster::Query;
use crate::command::{AcrossSlots, Call, KeyLayout, sort_options};
use crate::config::CrossSlot;
use crate::keyspace::{Slot, own_key, slot_of};
use crate::metrics::Metrics;
use crate::resp::Reply;

/// The requests of one command that are in flight at a time.
const CONCURRENT_REQUESTS: usize = 512;
/// How long a value that no key would take is kept: a week.
pub const STRANDED_SECONDS: u32 = 604_800;

/// Shared by the workers.
pub struct Shared {
    report: report::Report,
    lines: lines::Lines,
    guards: Arc<Semaphore>,
    rooms: room::Rooms,
}

impl Shared {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            report: report::Report::new(metrics),
            lines: lines::Lines::default(),
            guards: Arc::new(Semaphore::new(guard::MAX_GUARDS)),
            rooms: room::Rooms::default(),
        }
    }
}

/// Emulates or refuses a prepared call that spans slots. Without `interrupt` it does not wait.
pub async fn run(context: &Context, call: &Call, interrupt: Option<&Interrupt>) -> Reply {
    if let Some(refusal) = refusal_of(context, call) {
        return refusal;
    }
    note_emulation(context, &call.command.name, &Vec::from_iter(call.keys().take(MANY_ARGUMENTS)));
    // Boxed, so that the future of every other command stays small.
    let (Ok(reply) | Err(reply)) = match call.command.across_slots {
        AcrossSlots::Move => Box::pin(moves::run(context, call, interrupt)).await,
        AcrossSlots::FirstOf => Box::pin(first_of::run(context, call, interrupt)).await,
        AcrossSlots::Streams => Box::pin(streams::run(context, call, interrupt)).await,
        _ => Box::pin(gather::run(context, call)).await,
    };
    reply
}

/// Whether [`run`] would refuse the call whatever the keys hold, and with which error.
pub fn refusal_of(context: &Context, call: &Call) -> Option<Reply> {
    let (command, request) = (call.command, call.view());
    // The server finds a missing value only when it runs the command.
    if command.flags.pairs && request.arg_count().is_multiple_of(2) {
        return Some(call.command.arity_error());
    }
    // The keys that a pattern forms are beside the sorted key, and no gather can know them.
    let forms_keys = |pattern: &usize| request.arg(*pattern).contains(&b'*');
    let is_served = match call.command.across_slots {
        _ if command.keys == KeyLayout::Sort
            && sort_options(request).patterns.iter().any(forms_keys) =>
        {
            false
        }
        AcrossSlots::FanOut { .. } | AcrossSlots::Streams => true,
        AcrossSlots::Gather | AcrossSlots::Move | AcrossSlots::FirstOf => {
            context.settings().keyspace.cross_slot == CrossSlot::Emulate
        }
        AcrossSlots::Refuse => false,
    };
    (!is_served).then(|| refuse(context, &command.name, &call.keys().collect::<Vec<_>>()))
}

/// A key that lives no longer than one command. One ACL pattern covers them all.
fn scratch_key(slot: Slot, name: &str) -> Vec<u8> {
    own_key(slot, "across", name.as_bytes())
}

/// A new key for a value that could not be put back. Counted.
pub fn stranded_key(context: &Context, slot: Slot) -> Vec<u8> {
    context.services().across.report.stranded_moves.inc();
    scratch_key(slot, &format!("stranded:{}", unique_id()))
}

/// 128 bits from the hasher's keys, which the operating system seeds.
fn unique_id() -> String {
    let random = RandomState::new();
    format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

/// Runs `command key args` as the proxy's own user. It may be sent twice.
async fn ask_as_proxy(
    context: &Context,
    command: &[&str],
    key: &[u8],
    args: &[&[u8]],
) -> Result<Reply, Reply> {
    let words = command.iter().map(|word| word.as_bytes()).chain([key]).chain(args.iter().copied());
    context.own_gateway().try_run(slot_of(key), &Query::repeatable(&Vec::from_iter(words))).await
}

/// The results of `requests`, in order.
fn concurrently<F: Future>(requests: impl IntoIterator<Item = F>) -> impl Stream<Item = F::Output> {
    stream::iter(requests).buffered(CONCURRENT_REQUESTS)
}
