//! Keeps one topic tapped on exactly one node, whatever becomes of the nodes.
//!
//! The cluster passes each message to every node (of its shard, for a shard channel), so any would
//! do. The owner of the name's slot is preferred, as messages are published there: none is still
//! on its way when a subscription is confirmed, and none is accepted while that node is lost.
//!
//! Messages carry no id, so two streams cannot be spliced at will. A standby tap on a second node
//! only collects them, and takes over when the first is known to have passed none on since. A tap
//! moves between healthy nodes by way of an [`Overlap`]. Any other change of node leaves a gap, and
//! unless the nodes' counts show that nothing was published in it, the subscribers are told.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::audience::Audience;
use super::feed::Feed;
use super::overlap::Overlap;
use super::share::Account;
use super::tap::Tap;
use super::topic::Family;
use super::{Hub, loss};
use crate::cluster::{Node, Profile, Reason, Refusal, Retry};
use crate::execute::Pressure;
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

/// Far longer than a message takes from one healthy node to another.
const SPELL: Duration = Duration::from_millis(250);
/// How long after a move the new node may still repeat what the former has passed on.
const MAX_LAG: Duration = Duration::from_secs(5);
/// Long enough for the cluster to have replaced the node.
const LONG_SILENCE: Duration = Duration::from_secs(1);
/// How long the end of a subscription waits for a lost tap to be replaced.
const SETTLING_PATIENCE: Duration = Duration::from_secs(2);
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
    backlog_memory: Account,
    /// An earlier standby was lost while the backlog was being collected.
    has_hole: Cell<bool>,
    /// While the tap is being moved.
    overlap: RefCell<Option<Box<Overlap>>>,
    /// After a move: what the new node has yet to repeat, and until when it may.
    repeats: RefCell<Option<(Box<Overlap>, Instant)>>,
    /// From when another node may have owned the slot, if the tap's node has given it away.
    moved_since: Cell<Option<Instant>>,
    /// When the tap's node last came back from a long silence.
    recovered_at: Cell<Option<Instant>>,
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
            backlog_memory: Account::new(&hub.registry.budget),
            has_hole: Cell::new(false),
            overlap: RefCell::default(),
            repeats: RefCell::default(),
            moved_since: Cell::new(None),
            recovered_at: Cell::new(None),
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

    /// Waits briefly for the replacement of a tap that has ended, and for what it has collected.
    pub async fn settled(&self) {
        let replaced = async {
            while self.tap().is_none() && self.standby.borrow().is_some() {
                self.placed.notified().await;
            }
        };
        let _ = timeout(SETTLING_PATIENCE, replaced).await;
    }

    pub fn report_loss(&self) {
        if let Some(tap) = self.current.borrow().as_ref().filter(|tap| tap.is_cut()) {
            loss::report(&tap.feed, &self.audience);
        }
    }

    pub fn on_message(&self, feed: &Rc<Feed>, frame: Reply) {
        let hears = |tap: &RefCell<Option<Rc<Tap>>>| tap.borrow().iter().any(|it| it.hears(feed));
        if hears(&self.current) {
            if let Some(overlap) = &mut *self.overlap.borrow_mut() {
                overlap.note(&frame);
            }
            if !self.is_repeat(&frame) {
                self.audience.deliver(&frame);
            }
        } else if hears(&self.standby) {
            self.backlog_memory.add(frame.raw().len());
            self.backlog.borrow_mut().push(frame);
            match self.tap().filter(|_| self.backlog_memory.is_full(MAX_BACKLOG, Pressure::High)) {
                Some(tap) if tap.is_troubled() => tap.feed.close(),
                Some(_) => self.drop_standby(),
                None => {}
            }
        }
    }

    pub fn on_dismissal(&self, feed: &Rc<Feed>) {
        if self.tap().is_some_and(|tap| tap.hears(feed)) {
            self.moved_since.set(feed.heard_until().checked_sub(SPELL));
        }
        for tap in [&self.current, &self.standby] {
            tap.borrow().iter().filter(|tap| tap.hears(feed)).for_each(|tap| tap.dismiss());
        }
    }

    fn is_repeat(&self, frame: &Reply) -> bool {
        let mut repeats = self.repeats.borrow_mut();
        repeats.take_if(|(overlap, until)| overlap.is_matched() || *until < Instant::now());
        repeats.as_mut().is_some_and(|(overlap, _)| overlap.take_match(frame))
    }

    /// The rare steps are boxed, because there is one such task for each topic.
    async fn keep_tapped(self: Rc<Self>) {
        loop {
            let Some(tap) = self.tap() else {
                Box::pin(self.replace_tap()).await;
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
                    _ = Box::pin(self.return_to_owner(&tap)) => {}
                }
                self.drop_standby();
            }
        }
    }

    /// Places the first tap, or the successor of one that has ended.
    async fn replace_tap(&self) {
        self.report_loss();
        let (former, moved_since) = (self.current.borrow().clone(), self.moved_since.take());
        if !self.standby.borrow().as_ref().is_some_and(|standby| standby.is_live()) {
            let mut placing = std::pin::pin!(self.place_standby());
            let settings = &self.hub.cluster.discovery.dialer().settings;
            if timeout(settings.hold.max(settings.timeout), &mut placing).await.is_err() {
                // The new owner may be within others' reach.
                if moved_since.is_some() {
                    self.audience.report_gap();
                }
                placing.await;
            }
        }
        let has_gap = match (moved_since, former.as_ref().filter(|former| former.is_cut())) {
            (Some(since), _) => {
                // A master that wakes up replaced passes its last messages on twice: itself, and
                // through its successor.
                self.recovered_at.get().is_some_and(|at| at.elapsed() < MAX_LAG)
                    || !self.is_standby_on_owner().await
                    || self.has_unheard_since(since).await
                    || self.has_missed_demoted(former.as_deref(), since).await
                    || self.has_missed_between(former.as_deref(), since).await
            }
            (None, Some(former)) => match loss::settled(&former.feed).await {
                Some(blindness) if blindness.was_cut_off => true,
                Some(blindness) if self.audience.topic.family == Family::Shard => {
                    self.has_unheard_since(blindness.since).await
                }
                blindness => blindness.is_some_and(|blindness| blindness.has_publishes),
            },
            (None, None) => false,
        };
        if has_gap || self.has_hole.get() {
            self.audience.report_gap();
        }
        self.repeats.take();
        self.promote_standby();
    }

    /// The node is asked, as a replica drops its shard channels at the moment it is promoted.
    async fn is_standby_on_owner(&self) -> bool {
        let Some(standby) = self.standby.borrow().clone() else { return false };
        standby.feed.probe(self.slot, false).await.is_some_and(|it| !it.is_error_of("MOVED"))
    }

    /// A master that steps down drops its shard channels, and then runs the SPUBLISHes that the
    /// failover has held up. They may reach its successor before the standby does.
    async fn has_missed_demoted(&self, former: Option<&Tap>, since: Instant) -> bool {
        let (Some(former), Some(standby)) = (former, self.standby.borrow().clone()) else {
            return false;
        };
        former.feed.ask_role();
        former.feed.call(&["PING"]).await;
        let taken = former.feed.unheard_since(since).await.filter(|_| !former.feed.is_master());
        let Some(taken @ 1..) = taken else { return false };
        sleep(SPELL).await;
        standby.feed.unheard_since(since).await.is_none_or(|unheard| taken + unheard > 0)
    }

    /// A slot that has moved on at once had an owner that was never tapped. Only a node that has
    /// taken part in a migration can have been that.
    async fn has_missed_between(&self, former: Option<&Tap>, since: Instant) -> bool {
        let owner = self.standby.borrow().clone();
        let ends = [former, owner.as_deref()];
        let mut feeds = self.hub.open_feeds();
        feeds.retain(|feed| !ends.iter().flatten().any(|tap| Rc::ptr_eq(&tap.feed, feed)));
        let answers = feeds.iter().filter(|feed| feed.is_master()).map(async |feed| {
            feed.unheard_since(since).await > Some(0) && feed.counts.has_migrated_since(since)
        });
        join_all(answers).await.contains(&true)
    }

    async fn has_unheard_since(&self, time: Instant) -> bool {
        let Some(standby) = self.standby.borrow().clone() else { return true };
        standby.feed.has_unheard_since(time).await
    }

    /// Taps a node other than the current one, for as long as that takes.
    async fn place_standby(&self) {
        for attempt in 1.. {
            let feed = self.candidates().iter().find_map(|node| self.hub.feed_to(node));
            if let Some(feed) = &feed {
                // This lets the node take in a crashed one's last messages, which were passed on.
                if self.current.borrow().as_ref().is_some_and(|former| former.is_cut()) {
                    feed.call(&["PING"]).await;
                }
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
        nodes.sort_by_key(|node| (self.is_shunned(node), rank(node)));
        nodes
    }

    /// A node that the cluster has failed may serve on, but the others' messages do not reach it.
    fn is_shunned(&self, node: &Node) -> bool {
        self.audience.topic.family != Family::Shard && loss::has_failed(&self.hub.cluster, node)
    }

    /// A master that has just been failed over accepts a shard channel as a replica, but on Redis
    /// 7.0 gets no messages until its successor has heard of that. Only a key makes it say MOVED.
    async fn redirect_by(&self, feed: &Rc<Feed>) -> Option<Reply> {
        let is_owner =
            self.hub.cluster.owner(self.slot).is_some_and(|it| Rc::ptr_eq(&it, &feed.node));
        if !is_owner || self.audience.topic.family != Family::Shard {
            return None;
        }
        feed.probe(self.slot, false).await.filter(|reply| reply.is_error_of("MOVED"))
    }

    async fn absorb(&self, node: &Rc<Node>, refusal: Reply) {
        match Reason::in_reply(refusal.raw()) {
            Some(reason @ Reason::Moved(_)) => {
                let gateway = self.hub.cluster.gateway(&Profile::default());
                let refusal = Refusal { node: node.clone(), reason };
                // Only what it teaches the routing table matters: a relay never gives up.
                let _ = Retry::new(&gateway, self.slot).absorb(refusal).await;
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
        let (heard, began) = (tap.feed.frames_heard(), Instant::now());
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
            () = tap.until(|| tap.has_ended() || !tap.is_troubled()) => {}
            () = keep_standby => {}
        }
        if !tap.has_ended() || tap.feed.frames_heard() != heard {
            self.recovered_at.set((began.elapsed() > LONG_SILENCE).then(Instant::now));
            self.has_hole.set(false);
            self.drop_standby();
        }
    }

    async fn misplaced(&self, tap: &Tap) {
        while self.hub.cluster.owner(self.slot).is_none_or(|it| Rc::ptr_eq(&it, &tap.feed.node)) {
            self.hub.rerouted().await;
        }
    }

    /// Moves the tap, unless the topic repeats its messages or is too busy to be matched.
    async fn return_to_owner(&self, tap: &Tap) -> Option<()> {
        let is_clear = || self.overlap.borrow().as_ref().is_some_and(|it| !it.is_ambiguous());
        self.overlap.replace(Some(Box::default()));
        sleep(SPELL).await;
        let owner = self.hub.cluster.owner(self.slot).filter(|it| !Rc::ptr_eq(it, &tap.feed.node));
        let feed = self.hub.feed_to(&owner.filter(|it| is_clear() && !self.is_shunned(it))?)?;
        let standby = self.open_standby(&feed).await;
        let hear_out = async || {
            sleep(SPELL).await;
            let (new, old) = tokio::join!(feed.call(&["PING"]), tap.feed.call(&["PING"]));
            new.and(old).filter(|_| standby.is_live() && tap.is_live() && is_clear())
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
        self.backlog_memory.set(0);
        self.has_hole.set(false);
        for frame in self.backlog.take().iter().filter(|frame| !self.is_repeat(frame)) {
            self.audience.deliver(frame);
        }
    }

    fn drop_standby(&self) {
        self.standby.take().inspect(|tap| tap.end());
        self.backlog_memory.set(0);
        self.backlog.take();
        self.overlap.take();
    }
}
