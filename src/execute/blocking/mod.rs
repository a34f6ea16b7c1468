//! Commands that wait for data in one slot.

mod put_back;
mod streams;
mod timeout;

pub use put_back::put_back;
pub use streams::resolve_last_ids;
pub use timeout::Timeout;

use super::{Context, Interrupt};
use crate::command::Call;
use crate::resp::Reply;

pub async fn run(_context: &Context, call: &Call, _interrupt: &Interrupt) -> Reply {
    super::refusal(call.command, "it is not implemented")
}
