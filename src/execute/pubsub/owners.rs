//! Which node owns each slot, as of what the feeds have delivered so far.
//!
//! The routing table is ahead of a feed that lags, and behind when nothing is sent to the slot.
//! Here a slot changes hands only once all that the nodes had said before has been heard.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::feed::Feed;
use crate::cluster::Cluster;
use crate::keyspace::{SLOT_COUNT, Slot};

/// For how long after another node's report a slot counts as contested.
const CONTEST: Duration = Duration::from_secs(2);
/// How often importers' tallies are looked at meanwhile.
const CLOSE_PAUSE: Duration = Duration::from_millis(2);

/// A node's index.
pub type Owner = Option<usize>;

#[derive(Default)]
pub struct Owners {
    settled: RefCell<Vec<Owner>>,
    /// The routing table at the last look.
    routed: RefCell<Vec<Owner>>,
    changes: RefCell<HashMap<Slot, Owner>>,
    contested: RefCell<HashMap<Slot, Instant>>,
    last_contest: Cell<Option<Instant>>,
    contest_began: Notify,
    /// Who may be importing a slot atomically, and its count of migration steps at the time.
    importers: RefCell<HashMap<Slot, (Rc<Feed>, u64)>>,
}

impl Owners {
    pub fn reset(&self, cluster: &Cluster) {
        self.settled.replace(routing_table(cluster));
        self.routed.replace(routing_table(cluster));
        drop((self.changes.take(), self.importers.take()));
    }

    pub fn of(&self, slot: Slot) -> Owner {
        *self.settled.borrow().get(usize::from(slot))?
    }

    /// A master other than the owner has reported one of the slot's keys.
    pub fn note_contest(&self, slot: Slot) {
        self.contested.borrow_mut().insert(slot, Instant::now());
        self.last_contest.set(Some(Instant::now()));
        self.contest_began.notify_waiters();
    }

    pub fn is_contested(&self, slot: Slot) -> bool {
        self.contested.borrow().get(&slot).is_some_and(|at| at.elapsed() < CONTEST)
    }

    pub fn note_importer(&self, slot: Slot, feed: &Rc<Feed>, migration_steps: u64) {
        self.importers.borrow_mut().insert(slot, (feed.clone(), migration_steps));
    }

    /// Completes when it is time for [`Self::settle`], which is `round` unless slots are moving.
    pub async fn next_look(&self, round: impl Future) {
        if self.last_contest.get().is_some_and(|at| at.elapsed() < CONTEST) {
            drop(timeout(CLOSE_PAUSE, round).await);
        } else {
            tokio::select! {
                _ = round => {}
                () = self.contest_began.notified() => {}
            }
        }
    }

    /// An idle slot changes hands without an event, so each importer that has got further is asked.
    async fn ask_importers(&self) {
        let mut advanced = Vec::new();
        self.importers.borrow_mut().retain(|slot, (feed, steps)| {
            let now = feed.counts.latest().map_or(*steps, |tally| tally.migration_steps);
            if std::mem::replace(steps, now) != now {
                advanced.push((*slot, feed.clone()));
            }
            !feed.is_closed() && self.of(*slot) != Some(feed.node.index)
        });
        let questions = advanced.into_iter().map(async |(slot, feed)| {
            if feed.probe(slot, false).await.is_some_and(|reply| !reply.is_error()) {
                self.note_claim(slot, feed.node.index);
            }
        });
        join_all(questions).await;
    }

    /// A node has said that it owns the slot.
    pub fn note_claim(&self, slot: Slot, node: usize) {
        self.changes.borrow_mut().insert(slot, Some(node));
    }

    pub fn note_routes(&self, cluster: &Cluster) {
        let before = self.routed.replace(routing_table(cluster));
        let routed = self.routed.borrow();
        let slots = (0..).zip(before.iter().zip(&*routed));
        let moved = slots.filter(|(_, (before, now))| before != now);
        self.changes.borrow_mut().extend(moved.map(|(slot, (_, now))| (slot, *now)));
    }

    /// Applies the changes noted so far, once `heard` has completed.
    pub async fn settle(&self, heard: impl Future) {
        self.ask_importers().await;
        let changes = self.changes.take();
        if changes.is_empty() {
            return;
        }
        heard.await;
        let mut settled = self.settled.borrow_mut();
        changes.into_iter().for_each(|(slot, owner)| settled[usize::from(slot)] = owner);
    }
}

fn routing_table(cluster: &Cluster) -> Vec<Owner> {
    (0..SLOT_COUNT as Slot).map(|slot| Some(cluster.owner(slot)?.index)).collect()
}
