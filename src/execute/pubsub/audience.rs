//! The clients of one worker that subscribe to one topic.

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::Registry;
use super::topic::Topic;
use crate::resp::{Protocol, Reply, RespWrite};

/// A client, as one who is sent messages or invalidations.
pub trait Recipient {
    fn protocol(&self) -> Protocol;

    /// Queues a frame behind the replies that are in flight.
    fn push(self: Rc<Self>, frame: &Reply);
}

pub struct Member {
    pub client: Weak<dyn Recipient>,
    /// While this is set, messages are collected here to go out ahead of the reply in flight.
    pub diverted: RefCell<Option<Vec<u8>>>,
}

/// By the member's address.
type Members = HashMap<usize, Rc<Member>, ahash::RandomState>;

pub struct Audience {
    pub topic: Topic,
    /// Copied on a write during a delivery, which happens when that drops a slow client.
    members: RefCell<Rc<Members>>,
    registry: Arc<Registry>,
}

impl Audience {
    pub fn new(topic: Topic, registry: Arc<Registry>) -> Rc<Self> {
        Rc::new(Self { topic, members: RefCell::default(), registry })
    }

    pub fn admit(&self, member: &Rc<Member>) {
        let mut members = self.members.borrow_mut();
        if Rc::make_mut(&mut members).insert(Rc::as_ptr(member).addr(), member.clone()).is_none() {
            self.registry.add_subscriber(&self.topic);
        }
    }

    pub fn dismiss(&self, member: &Rc<Member>) {
        let mut members = self.members.borrow_mut();
        if Rc::make_mut(&mut members).remove(&Rc::as_ptr(member).addr()).is_some() {
            self.registry.remove_subscriber(&self.topic);
        }
    }

    /// Passes on a message that is given in RESP3. RESP2 differs in the first byte alone.
    pub fn deliver(&self, push: &Reply) {
        let array = LazyCell::new(|| Reply::from_raw([b"*", &push.raw()[1..]].concat()));
        let members = self.members.borrow().clone();
        self.registry.messages.inc_by(members.len() as u64);
        for member in members.values() {
            let Some(client) = member.client.upgrade() else { continue };
            let frame = if client.protocol() == Protocol::Resp3 { push } else { &*array };
            if let Some(diverted) = &mut *member.diverted.borrow_mut() {
                diverted.put_raw(frame.raw());
                continue;
            }
            client.push(frame);
        }
    }
}
