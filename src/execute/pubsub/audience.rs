//! The clients of one worker that subscribe to one topic.

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::Registry;
use super::gate::Gate;
use super::topic::Topic;
use crate::resp::{Protocol, Reply};

/// A client, as one who is sent messages or invalidations.
pub trait Recipient {
    fn protocol(&self) -> Protocol;

    /// Queues a frame behind the replies that are in flight. It must not end a subscription.
    fn send(&self, frame: &Reply);

    /// RESP2 has pushes only for a subscriber.
    fn takes_pushes(&self) -> bool;

    /// It may have missed a message, and the protocol has no other way to say so. It is sent no
    /// later one. This must not end a subscription before it returns.
    fn disconnect(&self);
}

pub struct Audience {
    pub topic: Topic,
    /// By address.
    members: RefCell<HashMap<usize, Rc<Gate>>>,
    registry: Arc<Registry>,
}

impl Audience {
    pub fn new(topic: Topic, registry: Arc<Registry>) -> Rc<Self> {
        Rc::new(Self { topic, members: RefCell::default(), registry })
    }

    pub fn is_empty(&self) -> bool {
        self.members.borrow().is_empty()
    }

    pub fn admit(&self, gate: &Rc<Gate>) {
        if self.members.borrow_mut().insert(Rc::as_ptr(gate).addr(), gate.clone()).is_none() {
            self.registry.add_subscriber(&self.topic);
        }
    }

    pub fn dismiss(&self, gate: &Rc<Gate>) {
        if self.members.borrow_mut().remove(&Rc::as_ptr(gate).addr()).is_some() {
            self.registry.remove_subscriber(&self.topic);
        }
    }

    /// The members that have been promised every message.
    pub fn clients(&self) -> Vec<Weak<dyn Recipient>> {
        self.members.borrow().values().filter_map(|gate| gate.client_if_owed()).collect()
    }

    /// A message may have been lost.
    pub fn report_gap(&self) {
        self.clients().iter().filter_map(Weak::upgrade).for_each(|client| client.disconnect());
    }

    /// Passes on a message that is given in RESP3. RESP2 differs in the first byte alone.
    pub fn deliver(&self, push: &Reply) {
        let array = LazyCell::new(|| Reply::from_raw([b"*", &push.raw()[1..]].concat()));
        let members = self.members.borrow();
        self.registry.messages.inc_by(members.len() as u64);
        for gate in members.values() {
            gate.pass(|protocol| if protocol == Protocol::Resp3 { push } else { &array });
        }
    }
}
