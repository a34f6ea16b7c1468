//! What can become of a request that is sent to a node.

use std::rc::Rc;

use super::{Node, Reason};
use crate::resp::Reply;

#[derive(Clone)]
pub enum Outcome<R = Reply> {
    /// It ran, or failed in a way that the client should see.
    Replied(R),
    /// It did not run, so it can be sent again.
    Refused(Refusal),
    /// It was written and the connection ended before the reply. It may have run.
    Lost,
}

impl Outcome {
    /// For a request that may be sent twice, to which a lost connection is one more refusal.
    pub fn or_refusal(self, node: &Rc<Node>) -> Result<Reply, Refusal> {
        match self {
            Self::Replied(reply) => Ok(reply),
            Self::Refused(refusal) => Err(refusal),
            Self::Lost => Err(node.connection_lost()),
        }
    }
}

#[derive(Clone)]
pub struct Refusal {
    pub node: Rc<Node>,
    pub reason: Reason,
}

impl Node {
    pub fn unavailable(self: &Rc<Self>, why: impl std::fmt::Display) -> Refusal {
        let reason = Reason::Unavailable(format!("node {}: {why}", self.address).into());
        Refusal { node: self.clone(), reason }
    }

    pub fn connection_lost(self: &Rc<Self>) -> Refusal {
        self.unavailable("connection lost")
    }
}
