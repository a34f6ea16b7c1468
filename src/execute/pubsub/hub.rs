//! One worker's topics, and the node connections that they share: at most one for each node.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::audience::Audience;
use super::broadcast::Broadcast;
use super::event_names::{self, Event};
use super::feed::{Feed, Listener};
use super::publish::Destinations;
use super::relay::Relay;
use super::share::Turn;
use super::sieve::Sieve;
use super::source::{LateTaps, Source};
use super::topic::{Family, Notice, Topic};
use super::{Registry, loss, tracker};
use crate::cluster::{Cluster, Node};
use crate::config::LiveSettings;
use crate::keyspace::{Names, Slot, slot_of};
use crate::resp::Reply;

const ROUND: Duration = Duration::from_millis(100);
/// Each topic has a look at a new routing table, so that is not announced more often than this.
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// How old a node's command counts may be, while events or shard channels rely on them.
const TALLY_PERIOD: Duration = Duration::from_millis(300);
/// How long the connections outlive the last subscription, so that the next takes effect at once.
const LINGER: Duration = Duration::from_secs(300);

pub struct Hub {
    pub(super) cluster: Rc<Cluster>,
    pub(super) registry: Arc<Registry>,
    pub(super) names: Names,
    pub(super) tracking: tracker::Table,
    pub(super) broadcasts: RefCell<Vec<Weak<Broadcast>>>,
    pub(super) destinations: Destinations,
    interests: RefCell<HashMap<Topic, Weak<Interest>>>,
    sources: RefCell<HashMap<Topic, Rc<Source>>>,
    shard_channels: Cell<usize>,
    /// By the node's index.
    feeds: RefCell<HashMap<usize, Rc<Feed>>>,
    /// A feed was opened that the sources are not on yet.
    has_new_feed: Cell<bool>,
    sieve: Rc<Sieve>,
    woken: Notify,
    round_ended: Notify,
    rerouted: Notify,
}

/// Keeps a topic's messages coming for as long as a client holds it.
pub(super) struct Interest {
    hub: Rc<Hub>,
    pub audience: Rc<Audience>,
    /// Missing if the topic is nothing but notifications.
    relay: Option<Rc<Relay>>,
    sources: Vec<Rc<Source>>,
}

impl Hub {
    pub fn start(
        registry: Arc<Registry>,
        cluster: Rc<Cluster>,
        settings: LiveSettings,
    ) -> Rc<Self> {
        let hub = Rc::new(Self {
            names: settings.borrow().keyspace.names.clone(),
            sieve: Sieve::start(cluster.clone(), &registry),
            tracking: tracker::Table::new(&registry),
            cluster,
            registry,
            broadcasts: RefCell::default(),
            destinations: Destinations::default(),
            interests: RefCell::default(),
            sources: RefCell::default(),
            shard_channels: Cell::new(0),
            feeds: RefCell::default(),
            has_new_feed: Cell::new(false),
            woken: Notify::new(),
            round_ended: Notify::new(),
            rerouted: Notify::new(),
        });
        tokio::task::spawn_local(hub.clone().supervise());
        tokio::task::spawn_local(hub.clone().follow_owners());
        hub
    }

    pub(super) fn interest(self: &Rc<Self>, topic: Topic) -> Rc<Interest> {
        if let Some(interest) = self.find(&topic) {
            return interest;
        }
        let (was_tallying, had_sources) = (self.is_tallying(), !self.sources.borrow().is_empty());
        let audience = Audience::new(topic.clone(), self.registry.clone());
        let sources = event_names::sources_of(&topic, &self.names).into_iter().map(|name| {
            let mut sources = self.sources.borrow_mut();
            let source = sources.entry(name.clone()).or_insert_with(|| Source::new(name));
            source.audiences.borrow_mut().insert(topic.clone(), audience.clone());
            source.clone()
        });
        let sources = sources.collect();
        let is_sharded = topic.family == Family::Shard;
        let is_published = is_sharded || !event_names::is_node_local(&topic.name);
        let relay = is_published.then(|| Relay::start(self, &audience));
        let interest = Rc::new(Interest { hub: self.clone(), audience, relay, sources });
        self.interests.borrow_mut().insert(topic, Rc::downgrade(&interest));
        self.shard_channels.set(self.shard_channels.get() + usize::from(is_sharded));
        if !had_sources && !interest.sources.is_empty() {
            self.sieve.reset();
        }
        if !was_tallying && self.is_tallying() {
            for feed in self.open_every_feed() {
                feed.counts.restart();
                feed.request_tally();
            }
        }
        self.woken.notify_one();
        interest
    }

    /// Waits until whatever is published from now on will arrive.
    pub(super) async fn place(self: &Rc<Self>, interests: &[Rc<Interest>]) -> Result<(), Reply> {
        let sources = || interests.iter().flat_map(|interest| &interest.sources);
        let relays = || interests.iter().filter_map(|interest| interest.relay.as_ref());
        let (mut late, mut turn) = (LateTaps::default(), Turn::begin());
        let feeds = self.open_every_feed();
        for source in sources() {
            source.spread(&feeds, &self.registry, &mut late);
            turn.pass_if_over().await;
        }
        drop(std::mem::take(&mut late));
        for source in sources() {
            turn.pass_if_over().await;
            while !source.placed(&mut late).await? {
                self.next_chance().await;
            }
        }
        // One may lose its tap while another is waited for.
        loop {
            for relay in relays() {
                relay.placed().await?;
                turn.pass_if_over().await;
            }
            if relays().all(|relay| relay.tap().is_some()) {
                return Ok(());
            }
        }
    }

    /// Waits for what the nodes have sent on these feeds so far. A silent one is not waited for.
    pub(super) async fn catch_up(&self, feeds: &[Rc<Feed>]) {
        join_all(feeds.iter().map(|feed| feed.call(&["PING"]))).await;
        self.sieve.drained().await;
    }

    /// The node's feed, unless it is known not to answer.
    pub(super) fn feed_to(self: &Rc<Self>, node: &Rc<Node>) -> Option<Rc<Feed>> {
        if node.is_written_off() {
            return None;
        }
        let mut feeds = self.feeds.borrow_mut();
        let is_current = |it: &&Rc<Feed>| Rc::ptr_eq(&it.node, node) && !it.is_due_for_retry();
        if let Some(feed) = feeds.get(&node.index).filter(is_current) {
            return feed.is_worth_waiting_for().then(|| feed.clone());
        }
        let listener = Rc::downgrade(self);
        let feed = Feed::open(&self.cluster, node, listener, self.registry.feeds.clone());
        feeds.insert(node.index, feed.clone()).inspect(|former| former.close());
        self.has_new_feed.set(true);
        tokio::task::spawn_local(loss::watch(self.clone(), feed.clone()));
        Some(feed)
    }

    pub(super) fn open_feeds(&self) -> Vec<Rc<Feed>> {
        self.feeds.borrow().values().filter(|feed| !feed.is_closed()).cloned().collect()
    }

    /// Messages that were published on the channels of these slots may not have arrived.
    pub(super) async fn report_gap_in(&self, has_slot: impl Fn(Slot) -> bool) {
        let interests: Vec<_> = self.interests.borrow().values().cloned().collect();
        let mut turn = Turn::begin();
        for interest in interests.iter().filter_map(Weak::upgrade).filter(|it| it.relay.is_some()) {
            let Topic { family, name } = &interest.audience.topic;
            if *family == Family::Pattern || *family == Family::Channel && has_slot(slot_of(name)) {
                interest.audience.report_gap();
            }
            turn.pass_if_over().await;
        }
    }

    /// A short pause between attempts, which needs no timer for each topic.
    pub(super) async fn next_chance(&self) {
        self.round_ended.notified().await;
    }

    /// Completes a little after the routing table may have changed.
    pub(super) async fn rerouted(&self) {
        self.rerouted.notified().await;
    }

    fn find(&self, topic: &Topic) -> Option<Rc<Interest>> {
        self.interests.borrow().get(topic)?.upgrade()
    }

    fn open_every_feed(self: &Rc<Self>) -> Vec<Rc<Feed>> {
        self.cluster.nodes().iter().filter_map(|node| self.feed_to(node)).collect()
    }

    fn is_tallying(&self) -> bool {
        self.shard_channels.get() > 0 || !self.sources.borrow().is_empty()
    }

    fn spread<'a>(self: &Rc<Self>, sources: impl Iterator<Item = &'a Rc<Source>>) {
        let (feeds, mut late) = (self.open_every_feed(), LateTaps::default());
        sources.for_each(|source| source.spread(&feeds, &self.registry, &mut late));
    }

    async fn follow_owners(self: Rc<Self>) {
        let mut generation = self.cluster.generation();
        loop {
            self.sieve.owners.next_look(self.round_ended.notified()).await;
            let feeds = self.open_feeds();
            self.sieve.owners.follow_contests(&feeds);
            if !self.sources.borrow().is_empty() && generation != self.cluster.generation() {
                generation = self.cluster.generation();
                self.sieve.owners.follow_routes(&self.cluster, &feeds);
            }
        }
    }

    async fn supervise(self: Rc<Self>) {
        let mut tallied_at = Instant::now();
        let (mut reviewed_at, mut reviewed_generation) = (Instant::now(), 0);
        loop {
            if self.interests.borrow().is_empty() {
                if timeout(LINGER, self.woken.notified()).await.is_err() {
                    self.feeds.take().values().for_each(|feed| feed.close());
                    self.woken.notified().await;
                }
                continue;
            }
            let _ = timeout(ROUND, self.cluster.changed()).await;
            let is_review = reviewed_at.elapsed() >= REVIEW_PERIOD;
            // Even a node without a tap is needed: its counts tell whether a message was missed.
            let feeds = self.open_every_feed();
            if self.has_new_feed.take() || is_review {
                self.spread(self.sources.borrow().values());
            }
            if self.is_tallying() && tallied_at.elapsed() >= TALLY_PERIOD {
                tallied_at = Instant::now();
                feeds.iter().for_each(Feed::request_tally);
            }
            if is_review {
                reviewed_at = Instant::now();
                if reviewed_generation != self.cluster.generation() {
                    reviewed_generation = self.cluster.generation();
                    self.rerouted.notify_waiters();
                }
            }
            self.round_ended.notify_waiters();
        }
    }
}

impl Listener for Hub {
    fn hear(self: Rc<Self>, feed: &Rc<Feed>, push: Reply) {
        let relay = |topic| self.find(topic)?.relay.clone();
        match &Notice::parse(&push) {
            Some(Notice::Message(message))
                if message.topic.family != Family::Shard
                    && event_names::is_node_local(&message.channel) =>
            {
                // A relay's pattern can match it too, but hears only one node.
                let source = self.sources.borrow().get(&message.topic).cloned();
                if let Some(source) = source.filter(|source| source.hears(feed))
                    && let Some(event) = Event::parse(message, &self.names)
                {
                    self.sieve.add(feed, source, event);
                }
            }
            Some(Notice::Message(message)) => {
                if message.topic.family == Family::Shard {
                    feed.counts.note_shard_message();
                }
                relay(&message.topic).inspect(|relay| relay.on_message(feed, push));
            }
            Some(Notice::Dismissal(topic)) => {
                relay(topic).inspect(|relay| relay.on_dismissal(feed));
            }
            None => {}
        }
    }
}

impl Interest {
    /// Those on which its messages come.
    pub fn feeds(&self) -> impl Iterator<Item = Rc<Feed>> {
        let relayed = self.relay.as_ref().and_then(|relay| relay.tap());
        self.sources.iter().flat_map(|it| it.taps()).chain(relayed).map(|tap| tap.feed.clone())
    }

    /// Waits until it is known what the loss of a tap, if there was one, has cost.
    pub async fn settled(&self) {
        if let Some(relay) = &self.relay {
            relay.settled().await;
        }
    }

    /// Does at once what the next round would do about taps that were lost.
    pub fn report_losses(&self) {
        self.sources.iter().for_each(|source| source.report_losses());
        self.relay.as_ref().inspect(|relay| relay.report_loss());
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let (hub, topic) = (&self.hub, &self.audience.topic);
        hub.interests.borrow_mut().remove(topic);
        hub.shard_channels
            .set(hub.shard_channels.get() - usize::from(topic.family == Family::Shard));
        self.relay.as_ref().inspect(|relay| relay.stop());
        for source in &self.sources {
            source.audiences.borrow_mut().remove(topic);
            if source.audiences.borrow().is_empty() {
                source.stop();
                hub.sources.borrow_mut().remove(&source.topic);
            }
        }
    }
}
