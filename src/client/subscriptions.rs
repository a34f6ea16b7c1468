//! A client's subscriptions.

use std::rc::Rc;

use super::Client;
use crate::command::{Call, PubSub};
use crate::resp::Reply;

#[derive(Default)]
pub(super) struct State {}

impl Client {
    /// Channels, patterns and sharded channels.
    pub(super) fn subscription_counts(&self) -> [usize; 3] {
        [0; 3]
    }

    /// The reply may hold several frames.
    pub(super) async fn subscription_command(self: &Rc<Self>, _kind: PubSub, call: &Call) -> Reply {
        let _ = &self.subscriptions;
        crate::execute::refusal(call.command, "it is not implemented")
    }

    /// On RESET and disconnecting.
    pub(super) fn end_subscriptions(&self) {}
}
