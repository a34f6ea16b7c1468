//! A topic of keyspace notifications, tapped on every node because each reports only its own keys.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::Registry;
use super::audience::Audience;
use super::event_names::Event;
use super::feed::Feed;
use super::tap::Tap;
use super::topic::Topic;
use crate::resp::Reply;

pub struct Source {
    /// Under the name that the nodes use.
    pub topic: Topic,
    /// Those who may be interested, by their own topic.
    pub audiences: RefCell<HashMap<Topic, Rc<Audience>>>,
    /// By the node's index.
    taps: RefCell<HashMap<usize, Rc<Tap>>>,
}

impl Source {
    pub fn new(topic: Topic) -> Rc<Self> {
        Rc::new(Self { topic, audiences: RefCell::default(), taps: RefCell::default() })
    }

    /// Taps those of the feeds that it is not on.
    pub fn spread(&self, feeds: &[Rc<Feed>], registry: &Arc<Registry>) {
        let mut taps = self.taps.borrow_mut();
        taps.retain(|_, tap| !tap.has_ended());
        for feed in feeds {
            taps.entry(feed.node.index).or_insert_with(|| Tap::open(feed, &self.topic, registry));
        }
    }

    pub fn stop(&self) {
        self.taps.take().values().for_each(|tap| tap.end());
    }

    pub fn taps(&self) -> Vec<Rc<Tap>> {
        self.taps.borrow().values().cloned().collect()
    }

    pub fn hears(&self, feed: &Rc<Feed>) -> bool {
        self.taps.borrow().get(&feed.node.index).is_some_and(|tap| tap.hears(feed))
    }

    /// Waits for each node that answers. Returns whether any does.
    pub async fn placed(&self) -> Result<bool, Reply> {
        let taps = self.taps();
        for tap in &taps {
            tap.answered().await;
            if let Some(refusal) = tap.refusal().filter(|it| !it.is_error_of("BUSY")) {
                return Err(refusal);
            }
        }
        Ok(taps.iter().any(|tap| tap.is_live()))
    }

    pub fn deliver(&self, event: &Event) {
        let concerned: Vec<_> = self
            .audiences
            .borrow()
            .values()
            .filter(|it| event.concerns(&it.topic))
            .cloned()
            .collect();
        for audience in concerned {
            audience.deliver(&audience.topic.frame(&event.channel, &event.payload));
        }
    }
}
