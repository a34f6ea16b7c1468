//! The topics that a worker's clients subscribe to.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::events::names::{self, Event};
use super::events::{Filter, LateUpstreams, Source};
use super::feed::Feed;
use super::feeds::Feeds;
use super::relay::Relay;
use super::subscribers::Subscribers;
use super::topic::{Family, Notice, Topic};
use crate::keyspace::Names;
use crate::net::{Turn, visit};
use crate::resp::Reply;

/// Its maps are trees, which never stop the worker to grow and can be walked over several turns.
pub struct Topics {
    pub feeds: Rc<Feeds>,
    pub added: Notify,
    names: RefCell<Names>,
    active: RefCell<BTreeMap<Topic, Weak<ActiveTopic>>>,
    sources: RefCell<BTreeMap<Topic, Rc<Source>>>,
    shard_channels: Cell<usize>,
    filter: Rc<Filter>,
}

/// Keeps a topic's messages coming for as long as a client holds it.
pub struct ActiveTopic {
    topics: Rc<Topics>,
    pub subscribers: Rc<Subscribers>,
    relay: RefCell<Option<Rc<Relay>>>,
    sources: RefCell<Vec<Rc<Source>>>,
}

impl Topics {
    pub fn new(feeds: Rc<Feeds>, names: Names) -> Rc<Self> {
        let (added, active, sources, shard_channels) = Default::default();
        let filter = Filter::start(&feeds);
        Rc::new(Self { feeds, added, names: names.into(), active, sources, shard_channels, filter })
    }

    pub fn is_empty(&self) -> bool {
        self.active.borrow().is_empty()
    }

    pub fn needs_checkpoints(&self) -> bool {
        self.shard_channels.get() > 0 || !self.sources.borrow().is_empty()
    }

    pub fn activate(self: &Rc<Self>, topic: Topic) -> Rc<ActiveTopic> {
        if let Some(active) = self.find(&topic) {
            return active;
        }
        let had_checkpoints = self.needs_checkpoints();
        let subscribers = Subscribers::new(topic.clone(), self.feeds.registry.clone());
        let is_sharded = topic.family == Family::Shard;
        let (relay, sources) = Default::default();
        let active = Rc::new(ActiveTopic { topics: self.clone(), subscribers, relay, sources });
        active.attach();
        self.active.borrow_mut().insert(topic, Rc::downgrade(&active));
        self.shard_channels.update(|count| count + usize::from(is_sharded));
        if !had_checkpoints && self.needs_checkpoints() {
            for feed in self.feeds.to_every_node() {
                // Whatever the node has taken so far concerns no subscriber.
                feed.checkpoints.unheard.restart();
                feed.request_checkpoint();
            }
        }
        self.added.notify_one();
        active
    }

    fn all(&self) -> Vec<Rc<ActiveTopic>> {
        self.active.borrow().values().filter_map(Weak::upgrade).collect()
    }

    /// Before a switch: passes on what is on its way, and gives up whatever will not be right after it.
    pub async fn detach(&self, keeps_nodes: bool) {
        self.catch_up(&self.feeds.open()).await;
        self.all().iter().for_each(|topic| topic.detach(keeps_nodes));
        if !keeps_nodes {
            self.feeds.close_all();
        }
    }

    /// After a switch: waits until every topic is heard again.
    pub async fn attach(&self, names: &Names) -> Result<(), Reply> {
        self.names.replace(names.clone());
        let all = self.all();
        all.iter().for_each(|topic| topic.attach());
        if all.is_empty() { Ok(()) } else { self.place(&all).await }
    }

    pub fn report_gaps(&self, why: &str) {
        self.all().iter().for_each(|topic| topic.subscribers.report_gap(why));
    }

    /// Waits until whatever is published from now on will arrive.
    pub async fn place(&self, topics: &[Rc<ActiveTopic>]) -> Result<(), Reply> {
        let sources = || topics.iter().flat_map(|topic| topic.sources.borrow().clone());
        let relays = || topics.iter().filter_map(|topic| topic.relay());
        let (mut late, mut turn) = (LateUpstreams::default(), Turn::begin());
        let feeds = self.feeds.to_every_node();
        for source in sources() {
            source.spread(&feeds, &mut late);
            turn.pass_if_over().await;
        }
        drop(std::mem::take(&mut late));
        for source in sources() {
            turn.pass_if_over().await;
            while !source.placed(&mut late).await? {
                self.feeds.round_ended.wait().await;
            }
        }
        // One may lose its upstream while another is waited for.
        loop {
            for relay in relays() {
                relay.placed().await?;
                turn.pass_if_over().await;
            }
            if relays().all(|relay| relay.upstream().is_some()) {
                return Ok(());
            }
        }
    }

    /// Waits for what the nodes have sent on these feeds so far. A silent one is not waited for.
    pub async fn catch_up(&self, feeds: &[Rc<Feed>]) {
        join_all(feeds.iter().map(|feed| feed.call(&["PING"]))).await;
        self.filter.drained().await;
    }

    pub async fn each_relay(&self, mut each: impl FnMut(&Rc<Relay>)) {
        visit(&self.active, |topic| {
            _ = topic.upgrade().and_then(|it| it.relay().as_ref().map(&mut each))
        })
        .await;
    }

    /// For when the routing table or a feed's health has changed.
    pub async fn review(&self) {
        self.each_relay(Relay::review).await;
        self.spread_sources().await;
    }

    pub async fn spread_sources(&self) {
        let (feeds, mut late) = (self.feeds.to_every_node(), LateUpstreams::default());
        visit(&self.sources, |source| source.spread(&feeds, &mut late)).await;
    }

    /// Returns the task that finishes the delivery, if it is to many subscribers.
    pub fn hear(&self, feed: &Rc<Feed>, push: Reply) -> Option<JoinHandle<()>> {
        let relay = |topic| self.find(topic)?.relay();
        match &Notice::parse(&push)? {
            Notice::Message(message)
                if message.topic.family != Family::Shard
                    && names::is_node_local(&message.channel)
                    && !self.names.borrow().is_native() =>
            {
                // A relay's pattern can match it too, but hears only one node.
                let source = self.sources.borrow().get(&message.topic).cloned();
                let source = source.filter(|source| source.takes(feed, &push))?;
                self.filter.add(feed, source, Event::parse(message, &self.names.borrow())?);
            }
            Notice::Message(message) => return relay(&message.topic)?.on_message(feed, push),
            Notice::Dismissal(topic) => relay(topic)?.on_dismissal(feed),
        }
        None
    }

    fn find(&self, topic: &Topic) -> Option<Rc<ActiveTopic>> {
        self.active.borrow().get(topic)?.upgrade()
    }
}

impl ActiveTopic {
    /// Missing if the topic is nothing but notifications.
    pub fn relay(&self) -> Option<Rc<Relay>> {
        self.relay.borrow().clone()
    }

    /// Those on which its messages come.
    pub fn feeds(&self) -> impl Iterator<Item = Rc<Feed>> {
        let mut upstreams =
            Vec::from_iter(self.sources.borrow().iter().flat_map(|it| it.upstreams()));
        upstreams.extend(self.relay().and_then(|relay| relay.upstream()));
        upstreams.into_iter().map(|it| it.feed.clone())
    }

    /// Does at once what the next review would do about upstreams that were lost.
    pub fn report_losses(&self) {
        self.sources.borrow().iter().for_each(|source| source.report_losses());
        self.relay().inspect(|relay| relay.report_loss());
    }

    /// A standalone server's notifications need no mapping, and are relayed like any message.
    fn attach(&self) {
        let Self { topics, subscribers, .. } = self;
        let (topic, names) = (&subscribers.topic, topics.names.borrow());
        let sources = if names.is_native() { Vec::new() } else { names::sources_of(topic, &names) };
        let sources = sources.into_iter().map(|name| {
            let mut sources = topics.sources.borrow_mut();
            let source = sources.entry(name.clone());
            let source = source.or_insert_with(|| Source::new(name, topics.feeds.clone()));
            source.subscribers.borrow_mut().insert(topic.clone(), subscribers.clone());
            source.clone()
        });
        self.sources.replace(sources.collect());
        let is_published = topic.family == Family::Shard
            || names.is_native()
            || !names::is_node_local(&topic.name);
        if is_published && self.relay().is_none() {
            self.relay.replace(Some(Relay::start(&topics.feeds, subscribers)));
        }
    }

    fn detach(&self, keeps_relay: bool) {
        self.relay.borrow_mut().take_if(|_| !keeps_relay).inspect(|relay| relay.stop());
        for source in self.sources.take() {
            source.subscribers.borrow_mut().remove(&self.subscribers.topic);
            if source.subscribers.borrow().is_empty() {
                source.stop();
                self.topics.sources.borrow_mut().remove(&source.topic);
            }
        }
    }
}

impl Drop for ActiveTopic {
    fn drop(&mut self) {
        let (topics, topic) = (&self.topics, &self.subscribers.topic);
        topics.active.borrow_mut().remove(topic);
        topics.shard_channels.update(|count| count - usize::from(topic.family == Family::Shard));
        self.detach(false);
    }
}
