//! What a feed asks its node, in order to judge what it has heard or may have missed.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::checkpoint::{Calls, Checkpoint, SlotTable};
use super::feed::Feed;
use super::topic::Family;
use crate::cluster::is_denial;
use crate::keyspace::{Slot, own_key};
use crate::resp::Reply;

/// How often and for how long checkpoints are taken when a slot may be about to change hands.
const HURRIED_PAUSE: Duration = Duration::from_millis(2);
const HURRY: Duration = Duration::from_secs(1);
/// CLUSTER NODES costs more in a larger cluster, so there is one such pause for so many nodes.
const NODES_FOR_A_PAUSE: usize = 12;
/// A few may be behind events. More would only add to the lag of a busy worker.
const MAX_AWAITED: u32 = 6;
/// For how long after a step of a migration a node's slots may change without another.
const SETTLING: Duration = Duration::from_secs(2);

impl Feed {
    /// Asks for a checkpoint, unless one is on its way.
    pub fn request_checkpoint(self: &Rc<Self>) {
        if self.checkpoints.awaited.get() == 0 {
            self.send_checkpoint(self.may_have_other_slots());
        }
    }

    /// Asks for one now, and keeps doing so for a while.
    pub fn hurry_checkpoints(self: &Rc<Self>) {
        if self.checkpoints.hurry_until.replace(Some(Instant::now() + HURRY)).is_some() {
            return;
        }
        self.send_checkpoint(true);
        let pauses = self.cluster.view().topology.nodes.len() / NODES_FOR_A_PAUSE + 1;
        let feed = self.clone();
        tokio::task::spawn_local(async move {
            while feed.checkpoints.hurry_until.get() > Some(Instant::now()) {
                sleep(HURRIED_PAUSE * pauses as u32).await;
                if feed.checkpoints.awaited.get() < MAX_AWAITED {
                    feed.send_checkpoint(true);
                }
            }
            feed.checkpoints.hurry_until.take();
        });
    }

    /// One that was asked for after this call. `None` if the feed ends or goes silent first.
    pub async fn next_checkpoint(self: &Rc<Self>) -> Option<Checkpoint> {
        let began = Instant::now();
        while self.checkpoints.latest().asked_at < began {
            self.request_checkpoint();
            self.call(&["PING"]).await?;
        }
        Some(self.checkpoints.latest())
    }

    /// Whether the node is known to have taken a PUBLISH at about that time or later.
    pub async fn has_published_since(self: &Rc<Self>, time: Instant) -> bool {
        self.survey();
        self.call(&["PING"]).await;
        self.publishes.may_have_risen(time, Instant::now())
    }

    /// Asks for a key of the slot that never exists, to see whether the node redirects.
    pub async fn probe(self: &Rc<Self>, slot: Slot) -> Option<Reply> {
        for question in existence_questions(&own_key(slot, "probe", b"")) {
            let reply = self.call(&question).await?;
            if !is_denial(&reply) {
                return Some(reply);
            }
        }
        None
    }

    fn may_have_other_slots(&self) -> bool {
        let checkpoints = &self.checkpoints;
        checkpoints.generation.get() != Some(self.cluster.generation())
            || checkpoints.hurry_until.get().is_some()
            || checkpoints.changed_at.get().is_some_and(|at| at.elapsed() < SETTLING)
            || checkpoints.latest().calls.is_none()
    }

    fn send_checkpoint(self: &Rc<Self>, reads_slots: bool) {
        let (asked_at, generation) = (Instant::now(), self.cluster.generation());
        let answers = Rc::new((Cell::new(true), Cell::new(None)));
        let (role, slots, feed) = (answers.clone(), answers.clone(), Rc::downgrade(self));
        self.checkpoints.awaited.update(|count| count + 1);
        // HELLO needs no permission, and is answered in any state.
        self.send(&["HELLO"], move |greeting| {
            role.0.set(greeting.field("role").is_none_or(|role| role.text() == "master"));
        });
        if reads_slots {
            self.send(&["CLUSTER", "NODES"], move |nodes| {
                let table = (!nodes.is_error()).then(|| SlotTable::parse(&nodes.text(), asked_at));
                slots.1.set(table.map(Rc::new));
            });
        }
        // With the count of messages from other nodes, if any can have been heard.
        let has_shard_channel =
            self.topics.borrow().last().is_some_and(|it| it.family == Family::Shard);
        if has_shard_channel || self.checkpoints.shard_messages.get() > 0 {
            self.survey();
        }
        self.send(&["INFO", "commandstats"], move |info| {
            let Some(feed) = feed.upgrade() else { return };
            let (checkpoints, latest) = (&feed.checkpoints, feed.checkpoints.latest());
            checkpoints.awaited.update(|count| count - 1);
            let table = answers.1.take().inspect(|_| checkpoints.generation.set(Some(generation)));
            let checkpoint = Checkpoint {
                asked_at,
                is_master: answers.0.get(),
                calls: Calls::parse(&info.text(), &feed.cluster.view().commands),
                slots: table.unwrap_or_else(|| latest.slots.clone()),
            };
            let has_changed = checkpoint.shows_change_since(&latest);
            if !reads_slots && (has_changed || feed.may_have_other_slots()) {
                return feed.send_checkpoint(true);
            }
            // A subscriber sends no keys, so no redirect would tell of the change.
            if has_changed && latest.calls.is_some() {
                feed.cluster.discovery.refresh_soon();
            }
            checkpoints.record(checkpoint);
        });
    }
}

/// The first is preferred where the nodes have it: it causes no `keymiss` event, and leaves their
/// hit ratio alone. Both answer with a positive number if the key exists.
pub fn existence_questions(key: &[u8]) -> [Vec<&[u8]>; 2] {
    [vec![b"MEMORY", b"USAGE", key], vec![b"EXISTS", key]]
}
