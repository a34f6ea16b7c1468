//! A topic of keyspace notifications, tapped on every node because each reports only its own keys.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::audience::Audience;
use super::event_names::Event;
use super::feed::Feed;
use super::tally::Tally;
use super::tap::Tap;
use super::topic::Topic;
use super::{Registry, loss};
use crate::resp::Reply;

pub struct Source {
    /// Under the name that the nodes use.
    pub topic: Topic,
    /// Those who may be interested, by their own topic.
    pub audiences: RefCell<HashMap<Topic, Rc<Audience>>>,
    /// By the node's index.
    taps: RefCell<HashMap<usize, Rc<Tap>>>,
    /// A subscription to it has been confirmed.
    is_placed: Cell<bool>,
}

impl Source {
    pub fn new(topic: Topic) -> Rc<Self> {
        let (audiences, taps, is_placed) = Default::default();
        Rc::new(Self { topic, audiences, taps, is_placed })
    }

    /// Taps those of the feeds that it is not on.
    pub fn spread(
        self: &Rc<Self>,
        feeds: &[Rc<Feed>],
        registry: &Arc<Registry>,
        late: &mut LateTaps,
    ) {
        self.report_losses();
        for feed in feeds {
            self.taps.borrow_mut().entry(feed.node.index).or_insert_with(|| {
                if self.is_placed.get() {
                    late.add(feed, self);
                }
                Tap::open(feed, &self.topic, registry)
            });
        }
    }

    /// Forgets the taps that have ended. A replica's carried nothing but echoes.
    pub fn report_losses(&self) {
        for (_, tap) in self.taps.borrow_mut().extract_if(|_, tap| tap.has_ended()) {
            if tap.is_cut() && (tap.feed.is_master() || tap.feed.node.is_master()) {
                self.audiences.borrow().values().for_each(|it| loss::report(&tap.feed, it));
            }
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
    pub async fn placed(self: &Rc<Self>, late: &mut LateTaps) -> Result<bool, Reply> {
        let taps = self.taps();
        for tap in &taps {
            tap.answered().await;
            if let Some(refusal) = tap.refusal().filter(|it| !it.is_error_of("BUSY")) {
                return Err(refusal);
            }
        }
        let is_placed = taps.iter().any(|tap| tap.is_live());
        if is_placed && !self.is_placed.replace(true) {
            // A tap that ended meanwhile may have been replaced by one that is not confirmed yet.
            let taps = self.taps();
            let unanswered = taps.iter().filter(|tap| !tap.is_live() && !tap.has_ended());
            unanswered.for_each(|tap| late.add(&tap.feed, self));
        }
        Ok(is_placed)
    }

    pub fn deliver(&self, event: &Event) {
        for audience in self.concerned_by(event) {
            audience.deliver(&audience.topic.frame(&event.channel, &event.payload));
        }
    }

    pub fn concerned_by(&self, event: &Event) -> Vec<Rc<Audience>> {
        self.audiences.borrow().values().filter(|it| event.concerns(&it.topic)).cloned().collect()
    }
}

/// Taps that take effect after their subscribers were promised every event: on a node that has
/// joined, come back, or been slow to answer. Dropping it has them checked.
#[derive(Default)]
pub struct LateTaps(HashMap<usize, (Rc<Feed>, Vec<Rc<Source>>)>);

impl LateTaps {
    fn add(&mut self, feed: &Rc<Feed>, source: &Rc<Source>) {
        let (_, sources) =
            self.0.entry(feed.node.index).or_insert_with(|| (feed.clone(), Vec::new()));
        sources.push(source.clone());
    }
}

/// No event was missed if the node is a replica, or has not run a write since it started.
impl Drop for LateTaps {
    fn drop(&mut self) {
        for (_, (feed, sources)) in self.0.drain() {
            let is_master = Rc::new(Cell::new(true));
            let (role, cluster) = (is_master.clone(), feed.cluster.clone());
            feed.send(&["HELLO"], move |greeting| {
                role.set(greeting.field("role").is_none_or(|role| role.text() == "master"));
            });
            feed.send(&Tally::QUESTION, move |reply| {
                let tally = Tally::parse(&reply, &cluster.view().commands);
                if is_master.get() && tally.is_none_or(|tally| tally.writes > 0) {
                    for source in sources {
                        source.audiences.borrow().values().for_each(|it| it.report_gap());
                    }
                }
            });
        }
    }
}
