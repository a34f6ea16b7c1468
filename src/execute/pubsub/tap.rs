//! One subscription on one node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::Registry;
use super::feed::{Feed, Health};
use super::registry::TapEntry;
use super::topic::{Family, Topic};
use crate::resp::Reply;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A feed has at most one tap for a topic that has not ended. Its owner must [`Tap::end`] it.
pub struct Tap {
    pub feed: Rc<Feed>,
    topic: Topic,
    /// Held for as long as the node may count the subscription.
    entry: RefCell<Option<TapEntry>>,
    is_confirmed: Cell<bool>,
    refusal: RefCell<Option<Reply>>,
    changed: Notify,
}

impl Tap {
    pub fn open(feed: &Rc<Feed>, topic: &Topic, registry: &Arc<Registry>) -> Rc<Self> {
        let tap = Rc::new(Self {
            feed: feed.clone(),
            topic: topic.clone(),
            entry: RefCell::new(Some(registry.enter_tap(topic, &feed.node.id))),
            is_confirmed: Cell::new(false),
            refusal: RefCell::default(),
            changed: Notify::new(),
        });
        feed.topics.borrow_mut().insert(topic.clone());
        let asking = Rc::downgrade(&tap);
        feed.send(&[topic.family.subscribe().as_bytes(), &topic.name], move |reply| {
            let Some(tap) = asking.upgrade() else { return };
            if reply.is_error() {
                tap.refusal.replace(Some(reply));
                tap.leave();
            } else {
                tap.is_confirmed.set(true);
            }
            tap.changed.notify_waiters();
        });
        tap
    }

    /// Whether a message of the topic that comes on `feed` now is for this tap. One that comes
    /// before the confirmation was meant for an earlier tap.
    pub fn hears(&self, feed: &Rc<Feed>) -> bool {
        Rc::ptr_eq(&self.feed, feed) && self.is_live()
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

    /// Waits for a condition on the tap and its feed's health.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            let health = self.feed.health();
            tokio::select! {
                () = self.changed.notified() => {}
                () = self.feed.until(|now| now != health) => {}
            }
        }
    }

    /// The node has ended the subscription.
    pub fn dismiss(&self) {
        self.leave();
    }

    pub fn end(&self) {
        if let Some(entry) = self.leave() {
            unsubscribe(&self.feed, self.topic.clone(), entry);
        }
    }

    fn leave(&self) -> Option<TapEntry> {
        let entry = self.entry.take()?;
        self.feed.topics.borrow_mut().remove(&self.topic);
        self.changed.notify_waiters();
        Some(entry)
    }
}

/// A node that is busy with a script refuses even this, so it is tried until it works.
fn unsubscribe(feed: &Rc<Feed>, topic: Topic, entry: TapEntry) {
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
