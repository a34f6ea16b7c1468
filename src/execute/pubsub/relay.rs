//! Keeps one topic subscribed to on exactly one node, whatever becomes of the nodes.
//!
//! The cluster passes each message to every node (of its shard, for a shard channel), so any would
//! do. The owner of the name's slot is preferred, as messages are published there: none is still
//! on its way when a subscription is confirmed, and none is accepted while that node is lost.
//!
//! Messages carry no id, so two streams cannot be spliced at will. A standby upstream on a second node
//! only collects them, and takes over when the first is known to have passed none on since. An upstream
//! moves between healthy nodes by way of an [`Overlap`]. Any other change of node leaves a gap, and
//! unless the nodes' counts show that nothing was published in it, the subscribers are told.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::account::Account;
use super::feed::{Feed, Health, has_failed};
use super::feeds::Feeds;
use super::overlap::Overlap;
use super::subscribers::Subscribers;
use super::topic::Family;
use super::upstream::Upstream;
use crate::cluster::{Node, Profile, Reason, Refusal, Retry};
use crate::keyspace::{Slot, slot_of};
use crate::net::Pressure;
use crate::resp::Reply;

/// Far longer than a message takes from one healthy node to another.
const SPELL: Duration = Duration::from_millis(250);
/// How long after a move the new node may still repeat what the former has passed on.
const MAX_LAG: Duration = Duration::from_secs(5);

/// How long the end of a subscription waits for a lost upstream to be replaced.
const SETTLING_PATIENCE: Duration = Duration::from_secs(2);
/// Attempts in a row that are made without a pause: the owner, its successor, and two to spare.
const FREE_ATTEMPTS: u32 = 4;
/// A silent node is given up when its standby has collected this many bytes.
const MAX_BACKLOG: usize = 8 << 20;

pub struct Relay {
    feeds: Rc<Feeds>,
    pub subscribers: Rc<Subscribers>,
    slot: Slot,
    current: RefCell<Option<Rc<Upstream>>>,
    standby: RefCell<Option<Rc<Upstream>>>,
    backlog: RefCell<Vec<Reply>>,
    backlog_memory: Account,
    /// An earlier standby was lost while the backlog was being collected.
    has_hole: Cell<bool>,
    /// While the upstream is being moved.
    overlap: RefCell<Option<Box<Overlap>>>,
    /// After a move: what the new node has yet to repeat, and until when it may.
    repeats: RefCell<Option<(Box<Overlap>, Instant)>>,
    /// From when another node may have owned the slot, if the upstream's node has given it away.
    moved_since: Cell<Option<Instant>>,
    /// What a node answered to the latest attempt, if trying again will not help.
    refusal: RefCell<Option<Reply>>,
    placed: Notify,
    /// There is one only while the upstream is missing, troubled or not on the owner.
    task: RefCell<Option<AbortHandle>>,
}

impl Relay {
    pub fn start(feeds: &Rc<Feeds>, subscribers: &Rc<Subscribers>) -> Rc<Self> {
        let relay = Rc::new(Self {
            feeds: feeds.clone(),
            subscribers: subscribers.clone(),
            slot: slot_of(&subscribers.topic.name),
            current: RefCell::default(),
            standby: RefCell::default(),
            backlog: RefCell::default(),
            backlog_memory: Account::new(&feeds.registry.budget),
            has_hole: Cell::new(false),
            overlap: RefCell::default(),
            repeats: RefCell::default(),
            moved_since: Cell::new(None),
            refusal: RefCell::default(),
            placed: Notify::new(),
            task: RefCell::default(),
        });
        // A first attempt that needs no check needs no task either.
        match relay.best_feed().filter(|_| subscribers.topic.family != Family::Shard) {
            Some(feed) if feed.health() == Health::Well => {
                relay.current.replace(Some(Upstream::open(
                    &feed,
                    &subscribers.topic,
                    &feeds.registry,
                )));
            }
            _ => relay.review(),
        }
        relay
    }

    /// Sets about whatever has to be done for the upstream.
    pub fn review(self: &Rc<Self>) {
        let is_at_rest = |it: &Rc<Upstream>| !it.is_troubled() && !self.is_misplaced(it);
        if !self.current.borrow().as_ref().is_some_and(is_at_rest) {
            let mut task = self.task.borrow_mut();
            task.get_or_insert_with(|| spawn_local(self.clone().repair()).abort_handle());
        }
    }

    pub fn stop(&self) {
        self.task.take().inspect(|task| task.abort());
        self.current.take().inspect(|upstream| upstream.end());
        self.drop_standby();
    }

    /// The upstream that passes messages on, if there is one just now.
    pub fn upstream(&self) -> Option<Rc<Upstream>> {
        self.current.borrow().clone().filter(|upstream| upstream.is_live())
    }

    /// Waits until there is an upstream. If its node is silent, a standby must be in place as well.
    pub async fn placed(self: &Rc<Self>) -> Result<(), Reply> {
        let first = self.current.borrow().clone().filter(|it| !it.is_confirmed());
        if let Some(first) = first {
            first.until(|| first.is_live() || first.is_troubled()).await;
            self.review();
        }
        let has_standby =
            || self.standby.borrow().as_ref().is_some_and(|upstream| upstream.is_live());
        while !self.upstream().is_some_and(|upstream| !upstream.is_troubled() || has_standby()) {
            if let Some(refusal) = &*self.refusal.borrow() {
                return Err(refusal.clone());
            }
            self.placed.notified().await;
        }
        Ok(())
    }

    /// Waits briefly for the replacement of an upstream that has ended, and for what it has collected.
    pub async fn settled(&self) {
        let replaced = async {
            while self.upstream().is_none() && self.standby.borrow().is_some() {
                self.placed.notified().await;
            }
        };
        let _ = timeout(SETTLING_PATIENCE, replaced).await;
    }

    pub fn report_loss(&self) {
        if let Some(upstream) = self.current.borrow().as_ref().filter(|upstream| upstream.is_cut())
        {
            if upstream.is_heavy() {
                self.feeds.registry.note_heavy(self.subscribers.topic.clone());
            }
            upstream.feed.loss.report(&self.subscribers);
        }
    }

    /// Returns the task that finishes the delivery, if it is to many subscribers.
    pub fn on_message(&self, feed: &Rc<Feed>, frame: Reply) -> Option<JoinHandle<()>> {
        let hears = |place: &RefCell<Option<Rc<Upstream>>>| {
            place.borrow().iter().any(|it| it.takes(feed, &frame))
        };
        if hears(&self.current) {
            if let Some(overlap) = &mut *self.overlap.borrow_mut() {
                overlap.note(&frame);
            }
            if !self.is_repeat(&frame) {
                return self.subscribers.deliver(&frame);
            }
        } else if hears(&self.standby) {
            self.backlog_memory.add(frame.raw().len());
            self.backlog.borrow_mut().push(frame);
            let is_full = self.backlog_memory.is_full(MAX_BACKLOG, Pressure::High);
            match self.upstream().filter(|_| is_full) {
                Some(upstream) if upstream.is_troubled() => upstream.feed.close(),
                Some(_) => self.drop_standby(),
                None => {}
            }
        }
        None
    }

    pub fn on_dismissal(self: &Rc<Self>, feed: &Rc<Feed>) {
        if self.upstream().is_some_and(|upstream| upstream.hears(feed)) {
            self.moved_since.set(feed.heard_until().checked_sub(SPELL));
        }
        let upstreams = [&self.current, &self.standby].map(|it| it.borrow().clone());
        upstreams.iter().flatten().filter(|it| it.hears(feed)).for_each(|it| drop(it.leave()));
        self.review();
    }

    fn is_repeat(&self, frame: &Reply) -> bool {
        let mut repeats = self.repeats.borrow_mut();
        repeats.take_if(|(overlap, until)| overlap.is_matched() || *until < Instant::now());
        repeats.as_mut().is_some_and(|(overlap, _)| overlap.take_match(frame))
    }

    /// The steps are boxed, so that the many tasks that only place an upstream stay small.
    async fn repair(self: Rc<Self>) {
        loop {
            let Some(upstream) = self.upstream() else {
                Box::pin(self.replace_upstream()).await;
                continue;
            };
            self.placed.notify_waiters();
            if upstream.is_troubled() {
                Box::pin(self.stand_by(&upstream)).await;
            } else if self.is_misplaced(&upstream) {
                tokio::select! {
                    () = Box::pin(upstream.until(|| upstream.is_troubled())) => {}
                    _ = Box::pin(self.return_to_owner(&upstream)) => {}
                }
                self.drop_standby();
            } else {
                return drop(self.task.take());
            }
        }
    }

    /// Places the first upstream, or the successor of one that has ended.
    async fn replace_upstream(&self) {
        self.current.borrow_mut().take_if(|it| !it.is_confirmed()).inspect(|it| it.end());
        self.report_loss();
        let (former, moved_since) = (self.current.borrow().clone(), self.moved_since.take());
        if !self.standby.borrow().as_ref().is_some_and(|standby| standby.is_live()) {
            let mut placing = std::pin::pin!(self.place_standby());
            let settings = &self.feeds.cluster.discovery.dialer().settings;
            if timeout(settings.hold.max(settings.timeout), &mut placing).await.is_err() {
                // The new owner may be within others' reach.
                if moved_since.is_some() {
                    self.subscribers.report_gap("its slot's new owner cannot be reached");
                }
                placing.await;
            }
        }
        if let Some(former) = former
            && (Box::pin(self.has_gap(&former, moved_since)).await || self.has_hole.get())
        {
            self.subscribers.report_gap("nodes took messages while it changed its node");
        }
        self.repeats.take();
        self.promote_standby();
    }

    async fn has_gap(&self, former: &Upstream, moved_since: Option<Instant>) -> bool {
        let Some(standby) = self.standby.borrow().clone() else { return true };
        if let Some(since) = moved_since {
            return self.may_have_missed_move(former, &standby, since).await;
        } else if !former.is_cut() {
            return false;
        }
        match former.feed.loss.settled().await {
            Some(outage) if outage.was_cut_off => true,
            Some(outage) if self.subscribers.topic.family == Family::Shard => {
                has_unheard(&standby.feed, outage.since).await != Some(false)
            }
            outage => outage.is_some_and(|outage| outage.has_publishes),
        }
    }

    /// Whether a shard channel may have had a message while its slot changed hands. That can have
    /// been on the new owner, on an owner in between, or on a master that has stepped down, which
    /// drops its shard channels and then runs the SPUBLISHes that the failover has held up.
    async fn may_have_missed_move(
        &self,
        former: &Upstream,
        standby: &Upstream,
        since: Instant,
    ) -> bool {
        // The node is asked, as a replica drops its shard channels at the moment it is promoted.
        if standby.feed.probe(self.slot).await.is_none_or(|it| it.is_error_of("MOVED")) {
            return true;
        }
        let answers = self.feeds.open().into_iter().map(async |feed| {
            let has_unheard = has_unheard(&feed, since).await;
            if Rc::ptr_eq(&feed.node, &standby.feed.node) {
                return Rc::ptr_eq(&feed, &standby.feed) && has_unheard != Some(false);
            }
            // All that the former owner took while it was that has been heard.
            let was_heard =
                Rc::ptr_eq(&feed.node, &former.feed.node) && feed.checkpoints.latest().is_master;
            has_unheard == Some(true)
                && !was_heard
                && feed.checkpoints.changed_at.get() > Some(since)
        });
        join_all(answers).await.contains(&true)
    }

    /// Subscribes on a node other than the current one, for as long as that takes.
    async fn place_standby(&self) {
        for attempt in 1.. {
            let feed = self.best_feed();
            if let Some(feed) = &feed {
                // This lets the node take in a crashed one's last messages, which were passed on.
                if self.current.borrow().as_ref().is_some_and(|former| former.is_cut()) {
                    feed.call(&["PING"]).await;
                }
                let (redirect, upstream) =
                    tokio::join!(self.redirect_by(feed), self.open_standby(feed));
                if upstream.is_live() && redirect.is_none() {
                    self.refusal.take();
                    return self.placed.notify_waiters();
                }
                self.has_hole.update(|it| it || !self.backlog.borrow().is_empty());
                self.drop_standby();
                if let Some(refusal) = redirect.or(upstream.refusal()) {
                    Box::pin(self.absorb(&feed.node, refusal)).await;
                }
            }
            if feed.is_none() || attempt >= FREE_ATTEMPTS {
                self.feeds.round_ended.wait().await;
            }
        }
    }

    /// The owner, then its replicas, one of which would succeed it, and then any node.
    fn best_feed(&self) -> Option<Rc<Feed>> {
        let (cluster, current) = (&self.feeds.cluster, self.upstream());
        let owner_id = cluster.owner(self.slot).map(|owner| owner.id.clone());
        let rank = |node: &Rc<Node>| match &owner_id {
            Some(id) if node.id == *id => 0,
            Some(_) if node.master_id() == owner_id => 1,
            _ => 2,
        };
        let mut nodes = cluster.nodes();
        nodes.retain(|node| rank(node) < 2 || self.subscribers.topic.family != Family::Shard);
        nodes.retain(|node| current.as_ref().is_none_or(|it| !Rc::ptr_eq(&it.feed.node, node)));
        nodes.sort_by_key(|node| (self.is_shunned(node), rank(node)));
        nodes.iter().find_map(|node| self.feeds.for_topic(node, &self.subscribers.topic))
    }

    /// A node that the cluster has failed may serve on, but the others' messages do not reach it.
    fn is_shunned(&self, node: &Node) -> bool {
        self.subscribers.topic.family != Family::Shard && has_failed(&self.feeds.cluster, node)
    }

    /// A master that has just been failed over accepts a shard channel as a replica, but on Redis
    /// 7.0 gets no messages until its successor has heard of that. Only a key makes it say MOVED.
    async fn redirect_by(&self, feed: &Rc<Feed>) -> Option<Reply> {
        let is_owner =
            self.feeds.cluster.owner(self.slot).is_some_and(|it| Rc::ptr_eq(&it, &feed.node));
        if !is_owner || self.subscribers.topic.family != Family::Shard {
            return None;
        }
        Box::pin(feed.probe(self.slot)).await.filter(|reply| reply.is_error_of("MOVED"))
    }

    async fn absorb(&self, node: &Rc<Node>, refusal: Reply) {
        match Reason::in_reply(refusal.raw()) {
            Some(reason @ Reason::Moved(_)) => {
                let gateway = self.feeds.cluster.gateway(&Profile::default());
                let refusal = Refusal { node: node.clone(), reason };
                // Only what it teaches the routing table matters: a relay never gives up.
                let _ = Retry::new(&gateway, self.slot).absorb(refusal).await;
            }
            Some(_) => self.feeds.cluster.discovery.refresh_soon(),
            None if refusal.is_error_of("BUSY") => {}
            None => {
                tracing::warn!("node {} refuses a subscription: {}", node.address, refusal.text());
                self.refusal.replace(Some(refusal));
                self.placed.notify_waiters();
            }
        }
    }

    /// Covers for a silent node until it speaks again or is given up.
    async fn stand_by(&self, upstream: &Upstream) {
        let heard = upstream.feed.frames_heard();
        let keep_standby = async {
            loop {
                self.place_standby().await;
                let Some(standby) = self.standby.borrow().clone() else { continue };
                standby.until(|| standby.has_ended()).await;
                // A replica drops its shard channels when it is promoted. Its counts tell the cost.
                if standby.feed.is_closed() || !self.backlog.borrow().is_empty() {
                    self.has_hole.set(true);
                }
            }
        };
        tokio::select! {
            biased;
            () = upstream.until(|| upstream.has_ended() || !upstream.is_troubled()) => {}
            () = keep_standby => {}
        }
        if !upstream.has_ended() || upstream.feed.frames_heard() != heard {
            self.has_hole.set(false);
            self.drop_standby();
        }
    }

    fn is_misplaced(&self, upstream: &Upstream) -> bool {
        self.feeds.cluster.owner(self.slot).is_some_and(|it| !Rc::ptr_eq(&it, &upstream.feed.node))
    }

    /// Moves the upstream, unless the topic repeats its messages or is too busy to be matched.
    async fn return_to_owner(&self, upstream: &Upstream) -> Option<()> {
        let is_clear = || self.overlap.borrow().as_ref().is_some_and(|it| !it.is_ambiguous());
        self.overlap.replace(Some(Box::default()));
        sleep(SPELL).await;
        let owner =
            self.feeds.cluster.owner(self.slot).filter(|it| !Rc::ptr_eq(it, &upstream.feed.node));
        let owner = owner.filter(|it| is_clear() && !self.is_shunned(it))?;
        let feed = self.feeds.for_topic(&owner, &self.subscribers.topic)?;
        let standby = self.open_standby(&feed).await;
        let hear_out = async || {
            sleep(SPELL).await;
            let (new, old) = tokio::join!(feed.call(&["PING"]), upstream.feed.call(&["PING"]));
            new.and(old).filter(|_| standby.is_live() && upstream.is_live() && is_clear())
        };
        hear_out().await?;
        self.overlap.borrow_mut().as_mut()?.end_early();
        hear_out().await?;
        if let Some(overlap) = &*self.overlap.borrow() {
            self.backlog.borrow_mut().retain(|frame| !overlap.is_early(frame));
        }
        // Should one of those have been a later message that is alike, the old node says so now.
        hear_out().await?;
        self.repeats.replace(Some((self.overlap.take()?, Instant::now() + MAX_LAG)));
        self.promote_standby();
        Some(())
    }

    async fn open_standby(&self, feed: &Rc<Feed>) -> Rc<Upstream> {
        let upstream = Upstream::open(feed, &self.subscribers.topic, &self.feeds.registry);
        self.standby.replace(Some(upstream.clone())).inspect(|former| former.end());
        upstream.answered().await;
        upstream
    }

    fn promote_standby(&self) {
        if let Some(former) = self.current.replace(self.standby.take()) {
            tracing::debug!(
                "{:?} has left node {}",
                self.subscribers.topic.name,
                former.feed.node.address
            );
            self.feeds.registry.restorations.inc_by(u64::from(former.has_ended()));
            former.end();
        }
        self.backlog_memory.set(0);
        self.has_hole.set(false);
        for frame in self.backlog.take().iter().filter(|frame| !self.is_repeat(frame)) {
            self.subscribers.deliver_at_once(frame);
        }
    }

    fn drop_standby(&self) {
        self.standby.take().inspect(|upstream| upstream.end());
        self.backlog_memory.set(0);
        self.backlog.take();
        self.overlap.take();
    }
}

/// Whether the node may have taken an SPUBLISH that did not come on the feed, if it tells.
async fn has_unheard(feed: &Rc<Feed>, since: Instant) -> Option<bool> {
    feed.next_checkpoint().await?.calls?;
    Some(feed.checkpoints.unheard.may_have_risen(since, Instant::now()))
}
