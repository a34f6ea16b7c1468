//! Which slots each node owns, as of what its feed has delivered so far.
//!
//! The routing table is ahead of a feed that lags, and behind when nothing is sent to the slot. So
//! it only prompts questions, and each answer counts from its place among the node's events.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::feed::{Feed, Health};
use crate::cluster::{Cluster, Reason};
use crate::keyspace::{SLOT_COUNT, Slot};

/// For how long after another master's report a slot counts as contested.
const CONTEST: Duration = Duration::from_secs(2);
/// How often the nodes concerned are asked meanwhile. Answers are not waited for, as they may be
/// behind many events.
const CLOSE_PAUSE: Duration = Duration::from_millis(2);

const MAX_CONTESTS_FOLLOWED: usize = 8;

/// Nodes are given by their index.
#[derive(Default)]
pub struct Owners {
    /// By slot. Two feeds that lag differently can both have it, or neither.
    owners: RefCell<Vec<Vec<usize>>>,
    /// The routing table at the last look.
    routed: RefCell<Vec<Option<usize>>>,
    /// Slots that have left a node since the routing table last changed for them.
    lost: RefCell<HashSet<(Slot, usize)>>,
    gained: RefCell<HashMap<(Slot, usize), Instant>>,
    contested: RefCell<HashMap<Slot, Instant>>,
    /// The nodes and slots of the latest contests.
    contenders: RefCell<HashMap<(usize, Slot), Instant>>,
    contest_began: Notify,
}

impl Owners {
    pub fn reset(&self, cluster: &Cluster) {
        self.lost.take();
        self.routed.replace(routing_table(cluster));
        self.owners.replace(self.routed.borrow().iter().map(|it| Vec::from_iter(*it)).collect());
    }

    pub fn owns(&self, node: usize, slot: Slot) -> bool {
        self.owners.borrow().get(usize::from(slot)).is_some_and(|owners| owners.contains(&node))
    }

    /// Whether a route to the node is from before the slot left it, and so says nothing of a return.
    pub fn is_route_outdated(&self, node: usize, slot: Slot) -> bool {
        !self.owns(node, slot) && self.lost.borrow().contains(&(slot, node))
    }

    pub fn has_gained_since(&self, node: usize, slot: Slot, time: Instant) -> bool {
        self.gained.borrow().get(&(slot, node)).is_some_and(|at| *at >= time)
    }

    /// A master that does not own the slot has reported one of its keys.
    pub fn note_contest(&self, node: usize, slot: Slot) {
        self.contested.borrow_mut().insert(slot, Instant::now());
        let mut contenders = self.contenders.borrow_mut();
        if contenders.insert((node, slot), Instant::now()).is_none() {
            self.contest_began.notify_one();
        }
        if contenders.len() > MAX_CONTESTS_FOLLOWED {
            let oldest = contenders.iter().min_by_key(|(_, at)| **at).map(|(it, _)| *it);
            contenders.retain(|it, _| Some(*it) != oldest);
        }
    }

    pub fn was_contested(&self, slot: Slot, since: Instant) -> bool {
        self.contested.borrow().get(&slot).is_some_and(|at| *at + CONTEST > since)
    }

    /// Completes when it is time to look again, which is after `round` unless slots are moving.
    pub async fn next_look(&self, round: impl Future) {
        if !self.contenders.borrow().is_empty() {
            return drop(timeout(CLOSE_PAUSE, round).await);
        }
        tokio::select! {
            _ = round => {}
            () = self.contest_began.notified() => {}
        }
    }

    pub fn follow_contests(self: &Rc<Self>, feeds: &[Rc<Feed>]) {
        let mut contenders = self.contenders.borrow_mut();
        contenders.retain(|_, at| at.elapsed() < CONTEST);
        for feed in feeds.iter().filter(|feed| feed.health() == Health::Well && !feed.is_behind()) {
            for (node, slot) in contenders.keys() {
                if *node == feed.node.index || self.owns(feed.node.index, *slot) {
                    self.ask(feed, *slot);
                }
            }
        }
    }

    pub fn follow_routes(self: &Rc<Self>, cluster: &Cluster, feeds: &[Rc<Feed>]) {
        let before = self.routed.replace(routing_table(cluster));
        for (slot, (before, now)) in (0..).zip(before.iter().zip(&*self.routed.borrow())) {
            if before == now {
                continue;
            }
            if let Some(before) = before {
                self.lost.borrow_mut().remove(&(slot, *before));
            }
            let owners = self.owners.borrow()[usize::from(slot)].clone();
            for node in owners.into_iter().chain(*now) {
                match feeds.iter().find(|feed| feed.node.index == node) {
                    Some(feed) => self.ask(feed, slot),
                    None => _ = self.set(node, slot, false),
                }
            }
        }
    }

    fn ask(self: &Rc<Self>, feed: &Feed, slot: Slot) {
        let (owners, node, cluster) = (self.clone(), feed.node.index, feed.cluster.clone());
        feed.probe_then(slot, move |reply| {
            let owns = match Reason::in_reply(reply.raw()) {
                Some(Reason::Moved(_)) => false,
                Some(Reason::Ask(_)) => true,
                _ if reply.is_error() => return,
                _ => true,
            };
            if owners.set(node, slot, owns) {
                cluster.discovery.refresh_soon();
            }
        });
    }

    /// Returns whether that is a change.
    fn set(&self, node: usize, slot: Slot, owns: bool) -> bool {
        if self.owns(node, slot) == owns {
            return false;
        }
        let owners = &mut self.owners.borrow_mut()[usize::from(slot)];
        owners.retain(|owner| *owner != node);
        if owns {
            owners.push(node);
            self.gained.borrow_mut().insert((slot, node), Instant::now());
        } else if self.routed.borrow()[usize::from(slot)] == Some(node) {
            self.lost.borrow_mut().insert((slot, node));
        }
        true
    }
}

fn routing_table(cluster: &Cluster) -> Vec<Option<usize>> {
    (0..SLOT_COUNT as Slot).map(|slot| Some(cluster.owner(slot)?.index)).collect()
}
