//! A topic of keyspace notifications, subscribed to on every node: each reports only its own keys.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::names::Event;
use crate::execute::pubsub::feed::{Feed, Health};
use crate::execute::pubsub::feeds::Feeds;
use crate::execute::pubsub::subscribers::Subscribers;
use crate::execute::pubsub::topic::Topic;
use crate::execute::pubsub::upstream::Upstream;
use crate::resp::Reply;

pub struct Source {
    /// Under the name that the nodes use.
    pub topic: Topic,
    /// Those who may be interested, by their own topic.
    pub subscribers: RefCell<HashMap<Topic, Rc<Subscribers>>>,
    feeds: Rc<Feeds>,
    /// By the node's index.
    upstreams: RefCell<HashMap<usize, Rc<Upstream>>>,
    /// A subscription to it has been confirmed.
    is_placed: Cell<bool>,
}

impl Source {
    pub fn new(topic: Topic, feeds: Rc<Feeds>) -> Rc<Self> {
        let (subscribers, upstreams, is_placed) = Default::default();
        Rc::new(Self { topic, subscribers, feeds, upstreams, is_placed })
    }

    /// Subscribes on those of the feeds that it is not on.
    pub fn spread(self: &Rc<Self>, feeds: &[Rc<Feed>], late: &mut LateUpstreams) {
        self.report_losses();
        for feed in feeds {
            self.upstreams.borrow_mut().entry(feed.node.index).or_insert_with(|| {
                if self.is_placed.get() {
                    late.add(feed, self);
                }
                feed.request_checkpoint();
                Upstream::open(feed, &self.topic, &self.feeds.registry)
            });
        }
    }

    /// Forgets the upstreams that have ended. A replica's carried nothing but echoes.
    pub fn report_losses(&self) {
        for (_, upstream) in self.upstreams.borrow_mut().extract_if(|_, it| it.has_ended()) {
            let feed = &upstream.feed;
            if upstream.is_cut() && (feed.checkpoints.latest().is_master || feed.node.is_master()) {
                self.feeds.has_heavy_events.update(|it| it || upstream.is_heavy());
                self.subscribers.borrow().values().for_each(|it| feed.loss.report(it));
            }
        }
    }

    pub fn stop(&self) {
        self.upstreams.take().values().for_each(|upstream| upstream.end());
    }

    pub fn upstreams(&self) -> Vec<Rc<Upstream>> {
        self.upstreams.borrow().values().cloned().collect()
    }

    pub fn takes(&self, feed: &Rc<Feed>, push: &Reply) -> bool {
        self.upstreams.borrow().get(&feed.node.index).is_some_and(|it| it.takes(feed, push))
    }

    /// Waits for each node that answers. Returns whether any does.
    pub async fn placed(self: &Rc<Self>, late: &mut LateUpstreams) -> Result<bool, Reply> {
        let upstreams = self.upstreams();
        for upstream in &upstreams {
            upstream.answered().await;
            if let Some(refusal) = upstream.refusal().filter(|it| !it.is_error_of("BUSY")) {
                return Err(refusal);
            }
        }
        let is_placed = upstreams.iter().any(|upstream| upstream.is_live());
        if is_placed && !self.is_placed.replace(true) {
            // One that ended meanwhile may have been replaced by one that is not confirmed yet.
            let upstreams = self.upstreams();
            let unanswered = upstreams.iter().filter(|it| !it.is_live() && !it.has_ended());
            unanswered.for_each(|upstream| late.add(&upstream.feed, self));
        }
        Ok(is_placed)
    }

    pub async fn deliver(&self, event: &Event) {
        for subscribers in self.concerned_by(event) {
            let frame = subscribers.topic.frame(&event.channel, &event.payload);
            if let Some(rest) = subscribers.deliver(&frame) {
                let _ = rest.await;
            }
        }
    }

    /// The event cannot be passed on, and may be real.
    pub fn report_gap(&self, event: &Event, why: &str) {
        self.concerned_by(event).iter().for_each(|subscribers| subscribers.report_gap(why));
    }

    fn concerned_by(&self, event: &Event) -> Vec<Rc<Subscribers>> {
        self.subscribers.borrow().values().filter(|it| event.concerns(&it.topic)).cloned().collect()
    }
}

/// Upstreams that take effect after their subscribers were promised every event: on a node that has
/// joined, come back, or been slow to answer. Dropping it has them checked.
#[derive(Default)]
pub struct LateUpstreams(HashMap<usize, (Rc<Feed>, Vec<Rc<Source>>)>);

impl LateUpstreams {
    fn add(&mut self, feed: &Rc<Feed>, source: &Rc<Source>) {
        let (_, sources) =
            self.0.entry(feed.node.index).or_insert_with(|| (feed.clone(), Vec::new()));
        sources.push(source.clone());
    }
}

/// No event was missed if the node is a replica, or has not run a write since it started.
impl Drop for LateUpstreams {
    fn drop(&mut self) {
        for (_, (feed, sources)) in self.0.drain() {
            tokio::task::spawn_local(async move {
                while !feed.is_closed() {
                    let Some(checkpoint) = feed.next_checkpoint().await else {
                        feed.until(|health| health != Health::Silent).await;
                        continue;
                    };
                    if checkpoint.is_master && checkpoint.calls.is_none_or(|it| it.writes > 0) {
                        for source in sources {
                            let why = "a master had writes before it was listened to";
                            source.subscribers.borrow().values().for_each(|it| it.report_gap(why));
                        }
                    }
                    break;
                }
            });
        }
    }
}
