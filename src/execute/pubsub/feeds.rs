//! The feeds that a worker's topics share: one for each node, until that drops it.
//!
//! A node ends a connection that is over its output limit, whichever channel filled it. From then
//! on, heavy channels have a feed of their own there, so that quiet ones do not suffer again.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::feed::{Feed, Listener};
use super::registry::Registry;
use super::topic::Topic;
use crate::cluster::{Cluster, Node};
use crate::net::Signal;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    /// Keyspace events are always here, as their order among all of a node's events matters.
    Main,
    Heavy,
    /// For quiet channels, if it is the events that are heavy.
    Quiet,
}

pub struct Feeds {
    pub cluster: Rc<Cluster>,
    pub registry: Arc<Registry>,
    /// Fires every so often, so that a pause between attempts needs no timer for each topic.
    pub round_ended: Signal,
    pub has_heavy_events: Cell<bool>,
    listener: Weak<dyn Listener>,
    /// Nodes are given by their index.
    feeds: RefCell<HashMap<(usize, Lane), Rc<Feed>>>,
    have_dropped_one: RefCell<HashSet<usize>>,
}

impl Feeds {
    pub fn new(
        cluster: Rc<Cluster>,
        registry: Arc<Registry>,
        listener: Weak<dyn Listener>,
    ) -> Self {
        let (round_ended, has_heavy_events, feeds, have_dropped_one) = Default::default();
        Self { cluster, registry, round_ended, has_heavy_events, listener, feeds, have_dropped_one }
    }

    /// `None` if the node is known to be silent.
    pub fn main(&self, node: &Rc<Node>) -> Option<Rc<Feed>> {
        self.get(node, Lane::Main)
    }

    pub fn to_every_node(&self) -> Vec<Rc<Feed>> {
        self.cluster.nodes().iter().filter_map(|node| self.main(node)).collect()
    }

    /// The feed for a channel or pattern, unless the node is known to be silent.
    pub fn for_topic(&self, node: &Rc<Node>, topic: &Topic) -> Option<Rc<Feed>> {
        let main = self.main(node)?;
        match self.have_dropped_one.borrow().contains(&node.index) {
            true if self.registry.is_heavy(topic) => Some(Lane::Heavy),
            true if self.has_heavy_events.get() => Some(Lane::Quiet),
            _ => None,
        }
        .map_or(Some(main), |lane| self.get(node, lane))
    }

    pub fn open(&self) -> Vec<Rc<Feed>> {
        self.feeds.borrow().values().filter(|feed| !feed.is_closed()).cloned().collect()
    }

    pub fn close_all(&self) {
        self.feeds.take().values().for_each(|feed| feed.close());
        self.have_dropped_one.take();
        self.has_heavy_events.take();
    }

    fn get(&self, node: &Rc<Node>, lane: Lane) -> Option<Rc<Feed>> {
        if node.is_written_off() {
            return None;
        }
        let mut feeds = self.feeds.borrow_mut();
        let is_current = |it: &&Rc<Feed>| Rc::ptr_eq(&it.node, node) && !it.is_due_for_retry();
        if let Some(feed) = feeds.get(&(node.index, lane)).filter(is_current) {
            return feed.is_worth_waiting_for().then(|| feed.clone());
        }
        let feed =
            Feed::open(&self.cluster, node, self.listener.clone(), self.registry.feeds.clone());
        if let Some(former) = feeds.insert((node.index, lane), feed.clone()) {
            former.close();
            if lane == Lane::Main && former.frames_heard() > 0 {
                self.have_dropped_one.borrow_mut().insert(node.index);
            }
        }
        self.listener.upgrade()?.opened(&feed);
        Some(feed)
    }
}
