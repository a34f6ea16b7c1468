//! Commands that wait for data in one slot.

use super::{Context, Interrupt};
use crate::command::Call;
use crate::resp::Reply;

pub async fn run(_context: &Context, call: &Call, _interrupt: &Interrupt) -> Reply {
    super::refusal(call.command, "it is not implemented")
}
