//! One worker's share of pub/sub and tracking, and the task that keeps its feeds up.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout};

use super::feed::{Feed, Listener};
use super::feeds::Feeds;
use super::outage;
use super::registry::Registry;
use super::topics::Topics;
use super::tracking::Trackers;
use crate::cluster::Cluster;
use crate::config::LiveSettings;
use crate::keyspace::Names;
use crate::keyspace::Slot;
use crate::resp::Reply;

const ROUND: Duration = Duration::from_millis(100);
/// Each topic has a look at a new routing table, so that is not done more often than this.
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// How old a node's checkpoint may be, while events or shard channels rely on it.
const CHECKPOINT_PERIOD: Duration = Duration::from_millis(300);
/// How long the connections outlive the last subscription, so that the next takes effect at once.
const LINGER: Duration = Duration::from_secs(300);

pub struct Hub {
    pub trackers: Rc<Trackers>,
    pub(super) topics: Rc<Topics>,
    /// For each slot, the index of the node that was last published on, and the end of its pause.
    pub(super) destinations: RefCell<HashMap<Slot, (usize, Option<Instant>)>>,
    /// A feed was opened that the sources are not on yet.
    has_new_feed: Cell<bool>,
}

impl Hub {
    pub fn start(
        registry: Arc<Registry>,
        cluster: Rc<Cluster>,
        settings: LiveSettings,
    ) -> Rc<Self> {
        let names = match cluster.view().is_standalone {
            true => Names::native().clone(),
            false => settings.borrow().keyspace.names.clone(),
        };
        let hub = Rc::new_cyclic(|hub: &Weak<Self>| Self {
            trackers: Trackers::new(cluster.clone(), registry.clone(), names.clone()),
            topics: Topics::new(Rc::new(Feeds::new(cluster, registry, hub.clone())), names),
            destinations: RefCell::default(),
            has_new_feed: Cell::new(false),
        });
        spawn_local(hub.clone().supervise());
        hub
    }

    /// Call it when all proxies have paused for a switch, and before this one changes sides.
    pub async fn detach(&self, keeps_nodes: bool) {
        self.topics.detach(keeps_nodes).await;
    }

    /// Subscribes anew, and empties the clients' caches.
    pub async fn attach(&self, names: &Names) -> Result<(), Reply> {
        self.destinations.take();
        self.trackers.rename(names);
        self.topics.attach(names).await
    }

    /// Disconnects every subscriber.
    pub fn report_gaps(&self, why: &str) {
        self.topics.report_gaps(why);
    }

    async fn supervise(self: Rc<Self>) {
        let (topics, feeds) = (&self.topics, &self.topics.feeds);
        let (mut checked, mut reviewed) = ((Instant::now(), 0), (Instant::now(), 0));
        loop {
            if topics.is_empty() {
                let is_unused = timeout(LINGER, topics.added.notified()).await.is_err();
                if is_unused && !feeds.registry.has_subscribers() {
                    feeds.close_all();
                }
                continue;
            }
            let _ = timeout(ROUND, feeds.cluster.changed()).await;
            let now = (Instant::now(), feeds.cluster.generation());
            // Even a node without a subscription is needed: it may take messages that are missed.
            feeds.to_every_node();
            if topics.needs_checkpoints()
                && (now.1 != checked.1 || now.0 >= checked.0 + CHECKPOINT_PERIOD)
            {
                checked = now;
                feeds.open().iter().for_each(Feed::request_checkpoint);
            }
            let is_review = now.0 >= reviewed.0 + REVIEW_PERIOD;
            // A failed node that is back can be promoted at any time, and must be heard by then.
            if is_review && feeds.cluster.view().topology.nodes.iter().any(|node| node.failed) {
                feeds.cluster.discovery.refresh_soon();
            }
            if is_review && std::mem::replace(&mut reviewed, now).1 != now.1 {
                topics.review().await;
            } else if self.has_new_feed.take() || is_review {
                topics.spread_sources().await;
            }
            feeds.round_ended.fire();
        }
    }
}

impl Listener for Hub {
    fn opened(&self, feed: &Rc<Feed>) {
        self.has_new_feed.set(true);
        spawn_local(outage::watch(self.topics.clone(), feed.clone()));
    }

    fn hear(&self, feed: &Rc<Feed>, push: Reply) -> Option<JoinHandle<()>> {
        self.topics.hear(feed, push)
    }
}
