//! The clients of one worker that subscribe to one topic.

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use tokio::task::{JoinHandle, spawn_local, yield_now};

use super::gate::{Gate, Recipient};
use super::registry::Registry;
use super::topic::Topic;
use crate::net::AT_ONCE;
use crate::resp::{Protocol, Reply};

pub struct Subscribers {
    pub topic: Topic,
    /// By address.
    members: RefCell<HashMap<usize, Rc<Gate>>>,
    /// A message that is being passed on over several turns, and who has yet to get it.
    unfinished: RefCell<Option<(Reply, Vec<Rc<Gate>>)>>,
    registry: Arc<Registry>,
}

impl Subscribers {
    pub fn new(topic: Topic, registry: Arc<Registry>) -> Rc<Self> {
        let (members, unfinished) = Default::default();
        Rc::new(Self { topic, members, unfinished, registry })
    }

    pub fn is_empty(&self) -> bool {
        self.members.borrow().is_empty()
    }

    pub fn add(&self, gate: &Rc<Gate>) {
        if self.members.borrow_mut().insert(Rc::as_ptr(gate).addr(), gate.clone()).is_none() {
            self.registry.add_subscriber(&self.topic);
        }
    }

    pub fn remove(&self, gate: &Rc<Gate>) {
        if self.members.borrow_mut().remove(&Rc::as_ptr(gate).addr()).is_some() {
            self.registry.remove_subscriber(&self.topic);
        }
    }

    /// The members that have been promised every message.
    pub fn clients(&self) -> Vec<Weak<dyn Recipient>> {
        self.members.borrow().values().filter_map(|gate| gate.client_if_owed()).collect()
    }

    /// A message may have been lost.
    pub fn report_gap(&self, why: &str) {
        tracing::debug!("{:?} may have missed a message: {why}", self.topic.name);
        self.clients().iter().filter_map(Weak::upgrade).for_each(|client| client.disconnect());
    }

    /// Passes on a message that is given in RESP3. For many members that takes several turns, in a
    /// task that the caller should await before it passes on any other message.
    pub fn deliver(self: &Rc<Self>, push: &Reply) -> Option<JoinHandle<()>> {
        if self.members.borrow().len() <= AT_ONCE {
            self.deliver_at_once(push);
            return None;
        }
        self.go_on(usize::MAX);
        let members = Vec::from_iter(self.members.borrow().values().cloned());
        self.unfinished.replace(Some((push.clone(), members)));
        let subscribers = self.clone();
        Some(spawn_local(async move {
            while subscribers.go_on(AT_ONCE) {
                yield_now().await;
            }
        }))
    }

    pub fn deliver_at_once(&self, push: &Reply) {
        self.go_on(usize::MAX);
        self.pass(push, self.members.borrow().values());
    }

    /// Passes the unfinished message to so many more. Returns whether any are left.
    fn go_on(&self, count: usize) -> bool {
        let Some((push, mut members)) = self.unfinished.take() else { return false };
        let left = members.len().saturating_sub(count);
        self.pass(&push, members[left..].iter());
        members.truncate(left);
        self.unfinished.replace((left > 0).then_some((push, members)));
        left > 0
    }

    /// RESP2 differs in the first byte alone.
    fn pass<'a>(&self, push: &Reply, members: impl ExactSizeIterator<Item = &'a Rc<Gate>>) {
        let array = LazyCell::new(|| Reply::from_raw([b"*", &push.raw()[1..]].concat()));
        self.registry.messages.inc_by(members.len() as u64);
        for gate in members {
            gate.pass(|protocol| if protocol == Protocol::Resp3 { push } else { &array });
        }
    }
}
