//! Pub/sub and keyspace notifications.

use std::rc::Rc;
use std::sync::Arc;

use super::Context;
use crate::cluster::Cluster;
use crate::command::Call;
use crate::config::LiveSettings;
use crate::metrics::Metrics;
use crate::resp::Reply;

/// The subscriptions of all workers.
pub struct Registry {}

impl Registry {
    pub fn new(_metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {})
    }
}

/// One worker's subscribers and the node connections that they share.
pub struct Hub {}

impl Hub {
    pub fn start(
        _registry: Arc<Registry>,
        _cluster: Rc<Cluster>,
        _settings: LiveSettings,
    ) -> Rc<Self> {
        Rc::new(Self {})
    }
}

/// Corrects the count in the reply to an encoded PUBLISH or SPUBLISH.
pub fn amend_publish(_context: &Context, _request: &[u8], _reply: &[u8]) -> Option<Reply> {
    None
}

/// The subcommands of PUBSUB.
pub async fn query(_context: &Context, call: &Call) -> Reply {
    super::refusal(call.command, "it is not implemented")
}
