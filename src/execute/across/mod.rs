//! Commands whose keys are in several slots, other than fan-outs.

use super::{Context, Interrupt};
use crate::command::Call;
use crate::metrics::Metrics;
use crate::resp::Reply;

/// Shared by the workers.
pub struct Shared {}

impl Shared {
    pub fn new(_metrics: &Metrics) -> Self {
        Self {}
    }
}

/// One worker's clients that wait for keys in several slots.
#[derive(Default)]
pub struct Waiters {}

/// Emulates or refuses a prepared call that spans slots. Without `interrupt` it does not wait.
pub async fn run(context: &Context, call: &Call, _interrupt: Option<&Interrupt>) -> Reply {
    refuse(context, &call.command.name, &call.keys().collect::<Vec<_>>())
}

/// Whether [`run`] would refuse the call whatever the keys hold, and with which error.
pub fn refusal_of(context: &Context, call: &Call) -> Option<Reply> {
    Some(refuse(context, &call.command.name, &call.keys().collect::<Vec<_>>()))
}

/// The CROSSSLOT error for `command` on these stored keys, with the pin that would help. Counted.
pub fn refuse(_context: &Context, _command: &str, _keys: &[&[u8]]) -> Reply {
    Reply::error("CROSSSLOT Keys in request don't hash to the same slot")
}

/// Counts and now and then logs that `command` ran on these stored keys without being atomic.
pub fn note_emulation(_context: &Context, _command: &str, _keys: &[&[u8]]) {}

/// Runs for the life of the process.
pub async fn finish_abandoned_moves(_context: Context) {}

/// Called before a flush of one database, or of all, so that no unfinished move brings data back.
pub async fn cancel_moves(_context: &Context, _db: Option<u32>) -> Result<(), Reply> {
    Ok(())
}
