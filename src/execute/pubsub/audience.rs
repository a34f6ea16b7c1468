//! The clients of one worker that subscribe to one topic.

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::Registry;
use super::topic::Topic;
use crate::resp::{Protocol, Reply};

/// A client, as one who is sent messages or invalidations.
pub trait Recipient {
    fn protocol(&self) -> Protocol;

    /// Queues a frame behind the replies that are in flight. It must not end a subscription.
    fn send(&self, frame: &Reply);
}

pub struct Audience {
    pub topic: Topic,
    /// By address.
    members: RefCell<HashMap<usize, Weak<dyn Recipient>>>,
    registry: Arc<Registry>,
}

impl Audience {
    pub fn new(topic: Topic, registry: Arc<Registry>) -> Rc<Self> {
        Rc::new(Self { topic, members: RefCell::default(), registry })
    }

    pub fn admit(&self, client: &Weak<dyn Recipient>) {
        let mut members = self.members.borrow_mut();
        if members.insert(client.as_ptr().addr(), client.clone()).is_none() {
            self.registry.add_subscriber(&self.topic);
        }
    }

    pub fn dismiss(&self, client: &Weak<dyn Recipient>) {
        let mut members = self.members.borrow_mut();
        if members.remove(&client.as_ptr().addr()).is_some() {
            self.registry.remove_subscriber(&self.topic);
        }
    }

    /// Passes on a message that is given in RESP3. RESP2 differs in the first byte alone.
    pub fn deliver(&self, push: &Reply) {
        let array = LazyCell::new(|| Reply::from_raw([b"*", &push.raw()[1..]].concat()));
        let members = self.members.borrow();
        self.registry.messages.inc_by(members.len() as u64);
        for client in members.values().filter_map(Weak::upgrade) {
            client.send(if client.protocol() == Protocol::Resp3 { push } else { &array });
        }
    }
}
