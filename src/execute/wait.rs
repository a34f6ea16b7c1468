//! WAIT and WAITAOF.

use super::{Context, Interrupt};
use crate::cluster::Node;
use crate::command::Call;
use crate::resp::Reply;

/// The masters that one client has written to.
#[derive(Default)]
pub struct WriteLog {}

impl WriteLog {
    /// Called for every write, so it must be cheap.
    #[inline]
    pub fn note(&self, _master: &Node) {}

    pub fn clear(&self) {}
}

/// Without `interrupt` it does not wait, as inside MULTI.
pub async fn run(
    _context: &Context,
    call: &Call,
    _writes: &WriteLog,
    _interrupt: Option<&Interrupt>,
) -> Reply {
    super::refusal(call.command, "it is not implemented")
}
