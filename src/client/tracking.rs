//! CLIENT TRACKING, for clients that keep a cache of their own.

use std::rc::Rc;

use super::Client;
use crate::command::{Call, Local};
use crate::resp::Reply;

#[derive(Default)]
pub(super) struct State {}

impl Client {
    /// While this is so, a RESP3 client's requests travel on links that have tracking on.
    pub(super) fn is_tracking(&self) -> bool {
        false
    }

    /// CLIENT TRACKING, CACHING, TRACKINGINFO and GETREDIR.
    pub(super) async fn tracking_command(self: &Rc<Self>, _local: Local, call: &Call) -> Reply {
        let _ = &self.tracking;
        crate::execute::refusal(call.command, "it is not implemented")
    }

    /// Given each prepared call of a tracking client, other than `Local` ones, before it is written.
    pub(super) fn track(&self, _call: &Call) {}

    /// On RESET and disconnecting.
    pub(super) fn end_tracking(&self) {}
}
