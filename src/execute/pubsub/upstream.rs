//! The proxy's own subscription to a topic on one node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::feed::{Feed, Health};
use super::registry::{HEAVY_BYTES, Registry, UpstreamEntry};
use super::topic::{Family, Topic};
use crate::resp::Reply;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A feed has at most one upstream for a topic that has not ended. Its owner must [`Upstream::end`] it.
pub struct Upstream {
    pub feed: Rc<Feed>,
    topic: Topic,
    /// Held for as long as the node may count the subscription.
    entry: RefCell<Option<UpstreamEntry>>,
    is_confirmed: Cell<bool>,
    refusal: RefCell<Option<Reply>>,
    /// The bytes that have come lately. They are halved whenever the node answers a question.
    traffic: Cell<(usize, Instant)>,
    changed: Notify,
}

impl Upstream {
    pub fn open(feed: &Rc<Feed>, topic: &Topic, registry: &Arc<Registry>) -> Rc<Self> {
        let upstream = Rc::new(Self {
            feed: feed.clone(),
            topic: topic.clone(),
            entry: RefCell::new(Some(registry.enter_upstream(topic, &feed.node_id))),
            is_confirmed: Cell::new(false),
            refusal: RefCell::default(),
            traffic: Cell::new((0, feed.heard_until())),
            changed: Notify::new(),
        });
        feed.topics.borrow_mut().insert(topic.clone());
        let asking = Rc::downgrade(&upstream);
        feed.send(&[topic.family.subscribe().as_bytes(), &topic.name], move |reply| {
            let Some(upstream) = asking.upgrade() else { return };
            if reply.is_error() {
                upstream.refusal.replace(Some(reply));
                upstream.leave();
            } else {
                upstream.is_confirmed.set(true);
            }
            upstream.changed.notify_waiters();
        });
        upstream
    }

    /// Whether a message of the topic that comes on `feed` now is for this upstream. One that comes
    /// before the confirmation was meant for an earlier upstream.
    pub fn hears(&self, feed: &Rc<Feed>) -> bool {
        Rc::ptr_eq(&self.feed, feed) && self.is_live()
    }

    /// Like [`Self::hears`], and counts the message if so.
    pub fn takes(&self, feed: &Rc<Feed>, push: &Reply) -> bool {
        let ((bytes, then), now) = (self.traffic.get(), feed.heard_until());
        if self.hears(feed) {
            let is_sharded = self.topic.family == Family::Shard;
            feed.checkpoints.shard_messages.update(|count| count + u64::from(is_sharded));
            self.traffic.set(((bytes >> u8::from(then != now)) + push.raw().len(), now));
        }
        self.hears(feed)
    }

    pub fn is_heavy(&self) -> bool {
        let (bytes, then) = self.traffic.get();
        bytes >= HEAVY_BYTES && self.feed.heard_until() - then < Duration::from_secs(1)
    }

    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed.get()
    }

    pub fn is_live(&self) -> bool {
        self.is_confirmed.get() && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.entry.borrow().is_none() || self.feed.is_closed()
    }

    /// It was in place when its feed ended.
    pub fn is_cut(&self) -> bool {
        self.is_confirmed.get() && self.entry.borrow().is_some() && self.feed.is_closed()
    }

    pub fn refusal(&self) -> Option<Reply> {
        self.refusal.borrow().clone()
    }

    /// Completes once the node has confirmed it, or is not going to soon.
    pub async fn answered(&self) {
        self.until(|| self.is_live() || self.has_ended() || !self.feed.is_worth_waiting_for())
            .await;
    }

    pub fn is_troubled(&self) -> bool {
        self.has_ended() || self.feed.health() != Health::Well
    }

    /// Waits for a condition on the upstream and its feed's health.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            let health = self.feed.health();
            tokio::select! {
                () = self.changed.notified() => {}
                () = self.feed.until(|now| now != health) => {}
            }
        }
    }

    pub fn end(&self) {
        if let Some(entry) = self.leave() {
            unsubscribe(&self.feed, self.topic.clone(), entry);
        }
    }

    /// For when the node has refused or ended the subscription.
    pub fn leave(&self) -> Option<UpstreamEntry> {
        let entry = self.entry.take()?;
        self.feed.topics.borrow_mut().remove(&self.topic);
        self.changed.notify_waiters();
        Some(entry)
    }
}

/// A node that is busy with a script refuses even this, so it is tried until it works.
fn unsubscribe(feed: &Rc<Feed>, topic: Topic, entry: UpstreamEntry) {
    let (family, name, asking) = (topic.family, topic.name.clone(), Rc::downgrade(feed));
    let then = move |reply: Reply| {
        if !reply.is_error() {
            drop(entry);
        } else {
            tokio::task::spawn_local(async move {
                tokio::time::sleep(RETRY_PAUSE).await;
                if let Some(feed) =
                    asking.upgrade().filter(|it| !it.topics.borrow().contains(&topic))
                {
                    unsubscribe(&feed, topic, entry);
                }
            });
        }
    };
    let request = [family.unsubscribe().as_bytes(), &name];
    match family {
        Family::Shard => feed.send_unanswered(&request, then),
        _ => feed.send(&request, then),
    }
}
