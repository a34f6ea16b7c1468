//! Carries invalidations to the client that REDIRECT names, which may be on another worker.

use std::rc::Weak;

use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_local};

use crate::execute::pubsub::gate::Recipient;
use crate::resp::{Protocol, Reply, RespWrite};

/// Keys to drop from a cache.
pub enum Invalidation {
    /// An array, which is the same in both protocols.
    Keys(Reply),
    Everything,
}

impl Invalidation {
    /// A push in RESP3, and a message for a subscriber in RESP2.
    pub fn frame(&self, protocol: Protocol) -> Reply {
        let start: &[&str] = match protocol {
            Protocol::Resp3 => &["invalidate"],
            Protocol::Resp2 => &["message", "__redis__:invalidate"],
        };
        Reply::build(|out| {
            out.put_push(protocol, start.len() + 1);
            start.iter().for_each(|word| out.put_bulk(word));
            match self {
                Self::Keys(keys) => out.put_raw(keys.raw()),
                Self::Everything => out.put_null(protocol),
            }
        })
    }
}

/// Sending fails once the client has gone.
pub type Address = mpsc::UnboundedSender<Invalidation>;

/// Belongs to a client that others redirect to. It is emptied on every turn of that client's
/// worker, into output that has the limit of any subscriber's.
pub struct Inbox {
    pub address: Address,
    task: AbortHandle,
}

impl Inbox {
    pub fn open(client: Weak<dyn Recipient>) -> Self {
        let (address, mut invalidations) = mpsc::unbounded_channel::<Invalidation>();
        let task = spawn_local(async move {
            while let Some(invalidation) = tokio::task::unconstrained(invalidations.recv()).await {
                if let Some(client) = client.upgrade().filter(|client| client.takes_pushes()) {
                    client.send(&invalidation.frame(client.protocol()));
                }
            }
        });
        Self { address, task: task.abort_handle() }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.task.abort();
    }
}
