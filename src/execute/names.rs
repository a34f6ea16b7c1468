//! Key names in requests and replies, between those that clients use and those that are stored.

use super::Context;
use crate::command::{Call, Command};
use crate::resp::Reply;

/// Given every call that is not a script or `Local`, except plain keyed ones in a database whose
/// keys are stored under their own names. Calls without keys pass unchanged.
pub fn to_stored(context: &Context, call: Call) -> Result<Call, Reply> {
    if context.settings().keyspace.names.is_identity(context.db) || call.key_positions.is_empty() {
        return Ok(call);
    }
    Err(super::refusal(call.command, "databases and pins are not implemented"))
}

/// `None` if the reply needs no change, which must be quick to find out.
pub fn to_original(_context: &Context, _command: &Command, _reply: &[u8]) -> Option<Reply> {
    None
}
