//! Commands about the whole cluster.

use super::Context;
use crate::command::{Call, Wide};
use crate::resp::Reply;

pub async fn run(_context: &Context, _wide: Wide, call: &Call) -> Reply {
    super::refusal(call.command, "it is not implemented")
}
