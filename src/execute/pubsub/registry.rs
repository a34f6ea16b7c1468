//! The counts of all workers together, and the metrics.
//!
//! A node counts a worker's upstream as one subscriber, however many clients are behind it. So a true
//! count is the node's, less this proxy's upstreams, plus this proxy's clients.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use bytes::Bytes;
use prometheus::{IntCounter, IntGauge};

use super::announced::Announced;
use super::markers::Held;
use super::topic::{Family, Topic};
use crate::keyspace::glob_matches;
use crate::metrics::Metrics;
use crate::net::Budget;

/// A topic is heavy with so much in one message, or within about half a second.
pub const HEAVY_BYTES: usize = 64 << 10;
const HEAVY_TOPICS_KEPT: usize = 64;

pub struct Registry {
    pub(super) budget: Arc<Budget>,
    /// By family.
    usage: RwLock<[BTreeMap<Bytes, Usage>; 3]>,
    pub(super) markers: Announced,
    heavy: Mutex<VecDeque<Topic>>,
    subscriptions: [IntGauge; 3],
    pub(super) messages: IntCounter,
    pub(super) restorations: IntCounter,
    pub(super) dropped_events: IntCounter,
    pub(super) feeds: IntGauge,
    pub(super) tracked_keys: IntGauge,
    pub(super) invalidations: IntCounter,
    pub(super) flushes: IntCounter,
}

#[derive(Default)]
struct Usage {
    subscribers: usize,
    /// The id of each upstream's node.
    upstreams: Vec<Arc<str>>,
}

impl Usage {
    fn markers(&self, topic: &Topic) -> Held {
        Held::new(topic, self.subscribers, &self.upstreams)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub subscribers: usize,
    pub upstreams: usize,
}

impl Count {
    /// All subscribers, given how many the nodes have counted.
    pub fn total(self, counted_by_nodes: usize) -> usize {
        self.subscribers + counted_by_nodes.saturating_sub(self.upstreams)
    }

    fn with(self, usage: &Usage) -> Self {
        Self {
            subscribers: self.subscribers + usage.subscribers,
            upstreams: self.upstreams + usage.upstreams.len(),
        }
    }
}

/// Counts an upstream until it is dropped.
pub(super) struct UpstreamEntry {
    registry: Arc<Registry>,
    topic: Topic,
    node_id: Arc<str>,
}

impl Registry {
    pub fn new(metrics: &Metrics, budget: Arc<Budget>) -> Arc<Self> {
        let subscriptions =
            metrics.gauges("subscriptions", "Pub/sub subscriptions that clients hold.", &["kind"]);
        Arc::new(Self {
            budget,
            usage: RwLock::default(),
            markers: Announced::default(),
            heavy: Mutex::default(),
            subscriptions: Family::ALL.map(|it| subscriptions.with_label_values(&[it.label()])),
            messages: metrics.counter(
                "pubsub_messages_total",
                "Pub/sub messages and keyspace events passed to subscribers.",
            ),
            restorations: metrics.counter(
                "pubsub_resubscriptions_total",
                "Subscriptions that were lost on one node and made again.",
            ),
            dropped_events: metrics.counter(
                "pubsub_dropped_events_total",
                "Keyspace events that were dropped because they came faster than they could be passed on.",
            ),
            feeds: metrics.gauge(
                "pubsub_node_connections",
                "Node connections for subscriptions and broadcast tracking.",
            ),
            tracked_keys: metrics
                .gauge("tracked_keys", "Keys remembered for clients with CLIENT TRACKING on."),
            invalidations: metrics.counter(
                "tracking_invalidations_total",
                "Keys that tracking clients were told to drop from their caches.",
            ),
            flushes: metrics.counter(
                "tracking_flushes_total",
                "Times that a tracking client was told to drop its whole cache.",
            ),
        })
    }

    /// The distinct channels, patterns or shard channels that this proxy's clients subscribe to.
    pub fn names(&self, family: Family) -> Vec<Bytes> {
        let usage = self.read();
        let subscribed = usage[family as usize].iter().filter(|(_, usage)| usage.subscribers > 0);
        subscribed.map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn has_subscribers(&self) -> bool {
        self.subscriptions.iter().any(|count| count.get() > 0)
    }

    pub(super) fn markers_for(&self, topic: &Topic) -> Held {
        self.read()[topic.family as usize]
            .get(&topic.name)
            .map(|it| it.markers(topic))
            .unwrap_or_default()
    }

    pub(super) fn add_subscriber(&self, topic: &Topic) {
        self.subscriptions[topic.family as usize].inc();
        self.edit(topic, |usage| usage.subscribers += 1);
    }

    pub(super) fn remove_subscriber(&self, topic: &Topic) {
        self.subscriptions[topic.family as usize].dec();
        self.edit(topic, |usage| usage.subscribers -= 1);
    }

    pub(super) fn enter_upstream(
        self: &Arc<Self>,
        topic: &Topic,
        node_id: &Arc<str>,
    ) -> UpstreamEntry {
        self.edit(topic, |usage| usage.upstreams.push(node_id.clone()));
        UpstreamEntry { registry: self.clone(), topic: topic.clone(), node_id: node_id.clone() }
    }

    pub(super) fn note_heavy(&self, topic: Topic) {
        let mut heavy = self.heavy.lock().unwrap_or_else(PoisonError::into_inner);
        heavy.retain(|it| *it != topic);
        heavy.truncate(HEAVY_TOPICS_KEPT - 1);
        heavy.push_front(topic);
    }

    /// Whether it is a topic that was lately found heavy, or a pattern that matches one.
    pub(super) fn is_heavy(&self, topic: &Topic) -> bool {
        let heavy = self.heavy.lock().unwrap_or_else(PoisonError::into_inner);
        heavy.iter().any(|it| it == topic || topic.covers(&it.name))
    }

    pub(super) fn count(&self, family: Family, name: &[u8]) -> Count {
        self.read()[family as usize].get(name).into_iter().fold(Count::default(), Count::with)
    }

    /// Those who get a message that is published on a channel or shard channel.
    pub(super) fn receivers(&self, family: Family, channel: &[u8]) -> Count {
        let usage = self.read();
        let patterns = (family == Family::Channel).then_some(&usage[Family::Pattern as usize]);
        let matching = patterns.into_iter().flatten().filter(|(it, _)| glob_matches(it, channel));
        let exact = usage[family as usize].get(channel);
        matching.map(|(_, usage)| usage).chain(exact).fold(Count::default(), Count::with)
    }

    /// The name and the node's id of each upstream.
    pub(super) fn upstreams(&self, family: Family) -> Vec<(Bytes, Arc<str>)> {
        let usage = self.read();
        let upstreams = usage[family as usize].iter().flat_map(|(name, usage)| {
            usage.upstreams.iter().map(|node_id| (name.clone(), node_id.clone()))
        });
        upstreams.collect()
    }

    fn read(&self) -> RwLockReadGuard<'_, [BTreeMap<Bytes, Usage>; 3]> {
        self.usage.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn edit(&self, topic: &Topic, change: impl FnOnce(&mut Usage)) {
        let mut families = self.usage.write().unwrap_or_else(PoisonError::into_inner);
        let family = &mut families[topic.family as usize];
        let usage = family.entry(topic.name.clone()).or_default();
        let before = usage.markers(topic);
        change(usage);
        if usage.markers(topic) != before {
            self.markers.outdate(topic);
        }
        if usage.subscribers == 0 && usage.upstreams.is_empty() {
            family.remove(&topic.name);
        }
    }
}

impl Drop for UpstreamEntry {
    fn drop(&mut self) {
        self.registry.edit(&self.topic, |usage| {
            if let Some(index) = usage.upstreams.iter().position(|id| *id == self.node_id) {
                usage.upstreams.swap_remove(index);
            }
        });
    }
}
