//! Scripts and functions.

use super::Context;
use crate::cluster::Unit;
use crate::command::Call;
use crate::metrics::Metrics;
use crate::resp::{Reply, RequestBuf};

/// Script bodies, shared by the workers.
pub struct Store {}

impl Store {
    pub fn new(_metrics: &Metrics) -> Self {
        Self {}
    }
}

/// Turns a client's EVAL, EVALSHA or FCALL into the one for the cluster, and remembers its body.
pub fn prepare(_context: &Context, call: Call) -> Result<Call, Reply> {
    Ok(call)
}

/// The digest that a prepared EVALSHA names.
pub fn digest_of(_call: &Call) -> Option<[u8; 20]> {
    None
}

/// A prepared EVALSHA as an EVAL, if the body is known. For a node that may lack it, and for MULTI.
pub fn with_body(_context: &Context, _call: &Call) -> Option<RequestBuf> {
    None
}

/// Whether a prepared call declares keys that make a migrating slot refuse it up front.
pub fn is_guarded(_call: &Call) -> bool {
    false
}

/// Whether a reply says that the node lacks the script or function, so that nothing ran and
/// [`run`] may do better.
pub fn was_missing(_reply: &[u8]) -> bool {
    false
}

/// Runs a prepared call of one slot, supplying what the node lacks.
pub async fn run(context: &Context, call: &Call) -> Reply {
    let reply = context.gateway.run(super::slot_for(context, call), &Unit::from(call)).await;
    reply.unwrap_or_else(Reply::from)
}

/// `None` if the reply needs no change, which must be quick to find out.
pub fn amend(_context: &Context, _request: &[u8], _reply: &[u8]) -> Option<Reply> {
    None
}

/// The subcommands of SCRIPT and FUNCTION.
pub async fn administer(_context: &Context, call: &Call) -> Reply {
    super::refusal(call.command, "it is not implemented")
}

/// Brings loaded functions to masters that join. Runs for the life of the process.
pub async fn spread_functions(_context: Context) {}
