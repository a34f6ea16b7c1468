//! Keeps one topic tapped on exactly one node, whatever becomes of the nodes.
//!
//! The cluster passes each message to every node (of its shard, for a shard channel), so any would
//! do. The owner of the name's slot is preferred, as messages are published there: none is still
//! on its way when a subscription is confirmed, and none is accepted while that node is lost.
//!
//! Messages carry no id, so two streams cannot be spliced at will. A standby tap on a second node
//! only collects them, and takes over when the first is known to have passed none on since.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::sleep;

use super::Hub;
use super::audience::Audience;
use super::feed::Feed;
use super::tap::Tap;
use super::topic::Family;
use crate::cluster::{Node, Profile, Pursuit, Reason, Refusal};
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

/// Far longer than a message takes from one healthy node to another.
const QUIET_SPELL: Duration = Duration::from_millis(500);
/// Attempts in a row that are made without a pause: the owner, its successor, and two to spare.
const FREE_ATTEMPTS: u32 = 4;
/// A silent node is given up when its standby has collected this many bytes.
const MAX_BACKLOG: usize = 8 << 20;

pub struct Relay {
    hub: Rc<Hub>,
    audience: Rc<Audience>,
    slot: Slot,
    current: RefCell<Option<Rc<Tap>>>,
    standby: RefCell<Option<Rc<Tap>>>,
    backlog: RefCell<Vec<Reply>>,
    backlog_bytes: Cell<usize>,
    messages_passed: Cell<u64>,
    /// What a node answered to the latest attempt, if trying again will not help.
    refusal: RefCell<Option<Reply>>,
    placed: Notify,
    task: Cell<Option<AbortHandle>>,
}

impl Relay {
    pub fn start(hub: &Rc<Hub>, audience: &Rc<Audience>) -> Rc<Self> {
        let relay = Rc::new(Self {
            hub: hub.clone(),
            audience: audience.clone(),
            slot: slot_of(&audience.topic.name),
            current: RefCell::default(),
            standby: RefCell::default(),
            backlog: RefCell::default(),
            backlog_bytes: Cell::new(0),
            messages_passed: Cell::new(0),
            refusal: RefCell::default(),
            placed: Notify::new(),
            task: Cell::new(None),
        });
        relay.task.set(Some(spawn_local(relay.clone().keep_tapped()).abort_handle()));
        relay
    }

    pub fn stop(&self) {
        self.task.take().inspect(|task| task.abort());
        self.current.take().inspect(|tap| tap.end());
        self.drop_standby();
    }

    /// The tap that passes messages on, if there is one just now.
    pub fn tap(&self) -> Option<Rc<Tap>> {
        self.current.borrow().clone().filter(|tap| tap.is_live())
    }

    /// Waits until there is a tap. If its node is silent, a standby must be in place as well.
    pub async fn placed(&self) -> Result<(), Reply> {
        let has_standby = || self.standby.borrow().as_ref().is_some_and(|tap| tap.is_live());
        while !self.tap().is_some_and(|tap| !tap.is_troubled() || has_standby()) {
            if let Some(refusal) = &*self.refusal.borrow() {
                return Err(refusal.clone());
            }
            self.placed.notified().await;
        }
        Ok(())
    }

    pub fn on_message(&self, feed: &Rc<Feed>, frame: Reply) {
        let hears = |tap: &RefCell<Option<Rc<Tap>>>| tap.borrow().iter().any(|it| it.hears(feed));
        if hears(&self.current) {
            self.messages_passed.set(self.messages_passed.get() + 1);
            self.audience.deliver(&frame);
        } else if hears(&self.standby) {
            self.backlog_bytes.set(self.backlog_bytes.get() + frame.raw().len());
            self.backlog.borrow_mut().push(frame);
            let is_full =
                |tap: &Rc<Tap>| self.backlog_bytes.get() > MAX_BACKLOG && tap.is_troubled();
            self.tap().filter(is_full).inspect(|tap| tap.feed.close());
        }
    }

    pub fn on_dismissal(&self, feed: &Rc<Feed>) {
        for tap in [&self.current, &self.standby] {
            tap.borrow().iter().filter(|tap| tap.hears(feed)).for_each(|tap| tap.dismiss());
        }
    }

    /// The rare steps are boxed, because there is one such task for each topic.
    async fn keep_tapped(self: Rc<Self>) {
        loop {
            let Some(tap) = self.tap() else {
                Box::pin(self.place_standby()).await;
                self.promote_standby();
                continue;
            };
            self.placed.notify_waiters();
            if tap.is_troubled() {
                Box::pin(self.stand_by(&tap)).await;
                continue;
            }
            let is_misplaced = tokio::select! {
                () = tap.until(|| tap.is_troubled()) => false,
                () = self.misplaced(&tap) => true,
            };
            if is_misplaced {
                tokio::select! {
                    () = tap.until(|| tap.is_troubled()) => {}
                    () = Box::pin(self.return_to_owner(&tap)) => {}
                }
                self.drop_standby();
            }
        }
    }

    /// Taps a node other than the current one, for as long as that takes.
    async fn place_standby(&self) {
        for attempt in 1.. {
            let feed = self.candidates().iter().find_map(|node| self.hub.feed_to(node));
            if let Some(feed) = &feed {
                let (redirect, tap) = tokio::join!(self.redirect_by(feed), self.open_standby(feed));
                if tap.is_live() && redirect.is_none() {
                    self.refusal.take();
                    return self.placed.notify_waiters();
                }
                self.drop_standby();
                if let Some(refusal) = redirect.or(tap.refusal()) {
                    self.absorb(&feed.node, refusal).await;
                }
            }
            if feed.is_none() || attempt >= FREE_ATTEMPTS {
                self.hub.next_chance().await;
            }
        }
    }

    /// The owner, then its replicas, one of which would succeed it, and then any node.
    fn candidates(&self) -> Vec<Rc<Node>> {
        let (cluster, current) = (&self.hub.cluster, self.tap());
        let owner_id = cluster.owner(self.slot).map(|owner| owner.id.clone());
        let rank = |node: &Rc<Node>| match &owner_id {
            Some(id) if node.id == *id => 0,
            Some(_) if node.master_id() == owner_id => 1,
            _ => 2,
        };
        let mut nodes = cluster.nodes();
        nodes.retain(|node| rank(node) < 2 || self.audience.topic.family != Family::Shard);
        nodes.retain(|node| current.as_ref().is_none_or(|it| !Rc::ptr_eq(&it.feed.node, node)));
        nodes.sort_by_key(rank);
        nodes
    }

    /// A master that has just been failed over accepts a shard channel as a replica, but on Redis
    /// 7.0 gets no messages until its successor has heard of that. Only a key makes it say MOVED.
    async fn redirect_by(&self, feed: &Rc<Feed>) -> Option<Reply> {
        let is_owner =
            self.hub.cluster.owner(self.slot).is_some_and(|it| Rc::ptr_eq(&it, &feed.node));
        if !is_owner || self.audience.topic.family != Family::Shard {
            return None;
        }
        feed.probe(self.slot).await.filter(|reply| reply.is_error_of("MOVED"))
    }

    async fn absorb(&self, node: &Rc<Node>, refusal: Reply) {
        match Reason::in_reply(refusal.raw()) {
            Some(reason @ Reason::Moved(_)) => {
                let gateway = self.hub.cluster.gateway(&Profile::default());
                let refusal = Refusal { node: node.clone(), reason };
                // Only what it teaches the routing table matters: a relay never gives up.
                let _ = Pursuit::new(&gateway, self.slot).absorb(refusal).await;
            }
            Some(_) => self.hub.cluster.discovery.refresh_soon(),
            None if refusal.is_error_of("BUSY") => {}
            None => {
                tracing::warn!("node {} refuses a subscription: {}", node.address, refusal.text());
                self.refusal.replace(Some(refusal));
                self.placed.notify_waiters();
            }
        }
    }

    /// Covers for a silent node until it speaks again or is given up.
    async fn stand_by(&self, tap: &Tap) {
        let heard = tap.feed.frames_heard();
        let keep_standby = async {
            loop {
                self.place_standby().await;
                let Some(standby) = self.standby.borrow().clone() else { continue };
                standby.until(|| standby.has_ended()).await;
            }
        };
        tokio::select! {
            biased;
            () = tap.until(|| tap.has_ended() || !tap.is_troubled()) => {}
            () = keep_standby => {}
        }
        if tap.has_ended() && tap.feed.frames_heard() == heard {
            self.promote_standby();
        }
        self.drop_standby();
    }

    async fn misplaced(&self, tap: &Tap) {
        while self.hub.cluster.owner(self.slot).is_none_or(|it| Rc::ptr_eq(&it, &tap.feed.node)) {
            self.hub.rerouted().await;
        }
    }

    /// Moves the tap if the topic is quiet on both nodes for a spell. A busy one stays where it is.
    async fn return_to_owner(&self, tap: &Tap) {
        let passed = self.messages_passed.get();
        let is_quiet = || self.messages_passed.get() == passed && self.backlog.borrow().is_empty();
        sleep(QUIET_SPELL).await;
        let owner = self.hub.cluster.owner(self.slot).filter(|it| !Rc::ptr_eq(it, &tap.feed.node));
        let Some(feed) = owner.filter(|_| is_quiet()).and_then(|it| self.hub.feed_to(&it)) else {
            return;
        };
        let standby = self.open_standby(&feed).await;
        sleep(QUIET_SPELL).await;
        if let (Some(_), Some(_)) = tokio::join!(feed.call(&["PING"]), tap.feed.call(&["PING"]))
            && standby.is_live()
            && is_quiet()
        {
            self.promote_standby();
        }
    }

    async fn open_standby(&self, feed: &Rc<Feed>) -> Rc<Tap> {
        let tap = Tap::open(feed, &self.audience.topic, &self.hub.registry);
        self.standby.replace(Some(tap.clone())).inspect(|former| former.end());
        tap.answered().await;
        tap
    }

    fn promote_standby(&self) {
        if let Some(former) = self.current.replace(self.standby.take()) {
            self.hub.registry.restorations.inc_by(u64::from(former.has_ended()));
            former.end();
        }
        self.backlog_bytes.set(0);
        self.backlog.take().iter().for_each(|frame| self.audience.deliver(frame));
    }

    fn drop_standby(&self) {
        self.standby.take().inspect(|tap| tap.end());
        self.backlog_bytes.set(0);
        self.backlog.take();
    }
}
