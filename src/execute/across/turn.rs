//! Makes proxies take turns at a node, for commands of which two could fill it.
//!
//! No result depends on this: a turn that lapses or cannot be noted only risks an eviction.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::scratch_key;
use crate::cluster::{Gateway, Node, Outcome, Query};

/// The milliseconds after which the turn of a proxy that has died is over.
const LIFETIME: &[u8] = b"10000";
/// The milliseconds before each try, the first too, so that no proxy keeps the turn to itself.
const PAUSE: std::ops::Range<u64> = 1..20;

pub struct Turn {
    gateway: Rc<Gateway>,
    node: Rc<Node>,
    key: Vec<u8>,
}

impl Turn {
    /// `None` if the node will not note it.
    pub async fn wait(gateway: &Rc<Gateway>, node: &Rc<Node>) -> Option<Self> {
        let key = scratch_key(gateway.cluster.first_slot_of(node)?, "turn");
        let claim = Query::write(&[&b"SET"[..], &key, b"", b"NX", b"PX", LIFETIME]);
        loop {
            sleep(Duration::from_millis(fastrand::u64(PAUSE))).await;
            match gateway.ask(node, &claim, false).await {
                Outcome::Replied(reply) if reply.is_null() => {}
                Outcome::Replied(reply) if !reply.is_error() => {
                    return Some(Self { gateway: gateway.clone(), node: node.clone(), key });
                }
                _ => return None,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        drop(self.gateway.ask(&self.node, &Query::write(&[&b"DEL"[..], &self.key]), false));
    }
}
