//! One thread's routing table: which node owns each slot, and which nodes can be reached.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::{Discovery, Failure, Gateway, Node, NodeInfo, Profile, View, Watches};
use crate::config::Address;
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::net::Reactor;

const NO_OWNER: u16 = 0x7fff;
/// Set beside the owner's index while a slot is known to be migrating.
const MIGRATING: u16 = 0x8000;

const INSPECTION_PERIOD: Duration = Duration::from_millis(100);
/// A migration that causes no redirect for this long is taken to have been called off.
const MIGRATION_MEMORY: Duration = Duration::from_secs(30);
/// An outage that nothing has run into for this long is taken to be over.
const OUTAGE_MEMORY: Duration = Duration::from_secs(2);
/// How long the connections of a profile outlive its last client.
const GATEWAY_LINGER: Duration = Duration::from_secs(30);
const PROBE_DEADLINE: Duration = Duration::from_secs(3);

/// The importing node, if it is known, and the time of the last sign of the migration.
type Migration = (Option<Rc<Node>>, Instant);

pub struct Cluster {
    pub discovery: Arc<Discovery>,
    pub reactor: Rc<Reactor>,
    pub watches: Watches,
    view: RefCell<Arc<View>>,
    owners: Box<[Cell<u16>; SLOT_COUNT]>,
    nodes: RefCell<Vec<Option<Rc<Node>>>>,
    migrations: RefCell<HashMap<Slot, Migration>>,
    /// The first and last time that a node, or the lack of one, held a request up.
    outages: RefCell<HashMap<Option<usize>, (Instant, Instant)>>,
    gateways: RefCell<HashMap<Profile, Rc<Gateway>>>,
    generation: Cell<u64>,
    last_term: Cell<u32>,
    changed: Notify,
}

impl Cluster {
    /// Follows `discovery` on the current thread for as long as its runtime lives.
    pub fn start(discovery: Arc<Discovery>, reactor: Rc<Reactor>) -> Rc<Self> {
        let mut views = discovery.view.subscribe();
        let cluster = Rc::new(Self {
            view: RefCell::new(discovery.view()),
            discovery,
            reactor,
            watches: Watches::default(),
            owners: Box::new([const { Cell::new(NO_OWNER) }; SLOT_COUNT]),
            nodes: RefCell::default(),
            migrations: RefCell::default(),
            outages: RefCell::default(),
            gateways: RefCell::default(),
            generation: Cell::new(0),
            last_term: Cell::new(0),
            changed: Notify::new(),
        });
        cluster.adopt(cluster.view());
        let follower = cluster.clone();
        spawn_local(async move {
            loop {
                if let Ok(Ok(())) = timeout(INSPECTION_PERIOD, views.changed()).await {
                    let view = views.borrow_and_update().clone();
                    follower.adopt(view);
                }
                follower.inspect();
            }
        });
        spawn_local(super::replicas::keep_choosing(cluster.clone()));
        cluster
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// Changes whenever the view or the way to some slot does.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.get()
    }

    /// Completes after the next refresh, change of owner, or return of a node.
    pub fn changed(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }

    /// Completes once the cluster has declared a node failed or has dropped it.
    pub async fn written_off(&self, node: &Node) {
        while !node.is_written_off() {
            self.changed().await;
        }
    }

    pub fn gateway(self: &Rc<Self>, profile: &Profile) -> Rc<Gateway> {
        let mut gateways = self.gateways.borrow_mut();
        let gateway = match gateways.get(profile).filter(|gateway| !gateway.is_revoked()) {
            Some(gateway) => gateway.clone(),
            None => {
                let gateway = Rc::new(Gateway::new(self.clone(), profile.clone()));
                gateways.insert(profile.clone(), gateway.clone());
                gateway
            }
        };
        gateway.last_wanted.set(Instant::now());
        gateway
    }

    /// The index of the slot's owner, unless the slot is migrating or has none.
    #[inline]
    pub(super) fn settled_owner(&self, slot: Slot) -> Option<usize> {
        let owner = self.owners[usize::from(slot) % SLOT_COUNT].get();
        (owner < NO_OWNER).then_some(usize::from(owner))
    }

    pub fn owner(&self, slot: Slot) -> Option<Rc<Node>> {
        self.node(usize::from(self.owners[usize::from(slot)].get() & !MIGRATING))
    }

    pub fn is_migrating(&self, slot: Slot) -> bool {
        self.owners[usize::from(slot)].get() & MIGRATING != 0
    }

    /// The node that a migrating slot is known to be going to.
    pub fn importer(&self, slot: Slot) -> Option<Rc<Node>> {
        self.migrations.borrow().get(&slot)?.0.clone()
    }

    /// The lowest slot that a node owns and is not known to be giving away.
    pub fn first_slot_of(&self, node: &Node) -> Option<Slot> {
        (0..SLOT_COUNT as Slot).find(|slot| self.settled_owner(*slot) == Some(node.index))
    }

    /// A slot whose owner seems well, for a command that any master can answer.
    pub fn any_slot(&self) -> Slot {
        let is_well =
            |slot: &Slot| self.owner(*slot).is_some_and(|it| !it.is_down() && !it.is_written_off());
        (0..SLOT_COUNT as Slot).find(is_well).unwrap_or(0)
    }

    pub fn node(&self, index: usize) -> Option<Rc<Node>> {
        self.nodes.borrow().get(index)?.clone()
    }

    /// Every node, sorted by id.
    pub fn nodes(&self) -> Vec<Rc<Node>> {
        let mut nodes: Vec<_> = self.nodes.borrow().iter().flatten().cloned().collect();
        nodes.sort_by(|left, right| left.id.cmp(&right.id));
        nodes
    }

    /// The masters that can hold keys, sorted by id. One without slots may be importing its first.
    pub fn masters(&self) -> Vec<Rc<Node>> {
        let mut masters = self.nodes();
        let is_gone =
            |node: &Node| (node.is_down() || node.is_written_off()) && !self.owns_slots(node);
        masters.retain(|node| node.is_master() && !is_gone(node));
        masters
    }

    fn owns_slots(&self, node: &Node) -> bool {
        self.owners.iter().any(|owner| usize::from(owner.get() & !MIGRATING) == node.index)
    }

    /// Whether a node has no part in serving slots any more, so that waiting for it is pointless.
    pub(super) fn was_replaced(&self, node: &Node) -> bool {
        let is_importing = |(importer, _): &(Option<Rc<Node>>, _)| {
            importer.as_ref().is_some_and(|importer| importer.index == node.index)
        };
        !self.owns_slots(node) && !self.migrations.borrow().values().any(is_importing)
    }

    /// Counts a failure on its way to a client.
    pub fn count(&self, failure: Failure) -> Failure {
        self.discovery.counters.failures.with_label_values(&[failure.label()]).inc();
        failure
    }

    /// The node that a redirect means. Without a host it is one at the redirecting node's host.
    pub(super) fn node_announced_as(&self, address: &Address, by: &Node) -> Option<Rc<Node>> {
        let is_unnamed = matches!(address.host.as_str(), "" | "?");
        let is_meant = |node: &&Rc<Node>| {
            let matches =
                |alias: &Address| alias == address || is_unnamed && alias.port == address.port;
            node.index != by.index && node.info.borrow().aliases.iter().any(matches)
        };
        let nodes = self.nodes.borrow();
        let candidates = nodes.iter().flatten().filter(is_meant);
        candidates
            .min_by_key(|it| (it.is_written_off(), it.address.host != by.address.host))
            .cloned()
    }

    /// Only the supposed owner is believed: any other node's word may be older than the table.
    pub(super) fn follow_move(&self, slot: Slot, by: &Node, owner: &Node) {
        if self.owner(slot).is_some_and(|supposed| supposed.index == by.index) {
            self.set_owner(slot, owner.index as u16);
            self.announce_change();
        }
        if owner.is_master() {
            self.discovery.refresh_soon();
        } else {
            self.set_master(owner, true);
            self.discovery.refresh_urgently();
        }
    }

    pub(super) fn note_migration(&self, slot: Slot, importer: Option<&Rc<Node>>) {
        let importer = importer.cloned().or_else(|| self.importer(slot));
        self.migrations.borrow_mut().insert(slot, (importer, Instant::now()));
        let owner = &self.owners[usize::from(slot)];
        if owner.replace(owner.get() | MIGRATING) & MIGRATING == 0 {
            // A key that is missing here may now be created on the importer, unreported.
            self.watches.invalidate_slot(slot);
        }
    }

    pub(super) fn outage_start(&self, node: Option<&Node>) -> Instant {
        let (mut outages, now) = (self.outages.borrow_mut(), Instant::now());
        let (first, last) = outages.entry(node.map(|node| node.index)).or_insert((now, now));
        *last = now;
        node.and_then(|node| Some(node.down.borrow().as_ref()?.0)).unwrap_or(*first)
    }

    /// Keeps requests away from a node until a new connection to it succeeds.
    pub(super) fn mark_down(self: &Rc<Self>, node: &Rc<Node>, why: &str) {
        if node.is_down() || node.has_left.get() {
            return;
        }
        tracing::warn!("node {} is unreachable: {why}", node.address);
        node.down.replace(Some((Instant::now(), why.into())));
        self.discovery.refresh_urgently();
        spawn_local(self.clone().probe(node.clone()));
    }

    async fn probe(self: Rc<Self>, node: Rc<Node>) {
        let mut pause = Duration::from_millis(10);
        while !node.has_left.get() {
            sleep(pause).await;
            pause =
                (pause * 2).min(Duration::from_millis(if node.is_master() { 150 } else { 1000 }));
            let (dialer, profile) = (self.discovery.dialer(), Profile::default());
            if let Ok(Ok(_)) = timeout(PROBE_DEADLINE, node.connect(&dialer, &profile)).await {
                tracing::info!("node {} is reachable again", node.address);
                node.down.replace(None);
                self.outages.borrow_mut().remove(&Some(node.index));
                return self.announce_change();
            }
        }
    }

    fn adopt(&self, view: Arc<View>) {
        let topology = view.topology.clone();
        let is_news = view.problem.is_none() || !Arc::ptr_eq(&topology, &self.view().topology);
        self.view.replace(view);
        // A failed refresh must not undo what redirects have taught since the last good one.
        if is_news || self.nodes.borrow().is_empty() {
            let indexes: Vec<_> = topology.nodes.iter().map(|info| self.place(info)).collect();
            let mut owners = vec![NO_OWNER; SLOT_COUNT];
            for range in &topology.ranges {
                let slots = usize::from(*range.slots.start())..=usize::from(*range.slots.end());
                owners[slots].fill(indexes[range.owner]);
            }
            (0..).zip(owners).for_each(|(slot, owner)| self.set_owner(slot, owner));
            for place in self.nodes.borrow_mut().iter_mut() {
                if let Some(node) = place.take_if(|node| !indexes.contains(&(node.index as u16))) {
                    self.retire(&node);
                }
            }
        }
        self.announce_change();
    }

    /// Updates or adds a node, and returns its index.
    fn place(&self, info: &NodeInfo) -> u16 {
        let mut nodes = self.nodes.borrow_mut();
        let known =
            nodes.iter().flatten().find(|it| it.id == info.id && it.address == info.address);
        let node = known.cloned().unwrap_or_else(|| {
            let index = nodes.iter().position(Option::is_none).unwrap_or_else(|| {
                nodes.push(None);
                nodes.len() - 1
            });
            let timing = self.discovery.metrics.nodes.create(info.address.to_string());
            let node = Node::new(info, index, self.discovery.dialer().settings.max_leases, timing);
            nodes[index].insert(Rc::new(node)).clone()
        });
        node.info.replace(info.clone());
        self.set_master(&node, info.master_id.is_none());
        node.index as u16
    }

    fn retire(&self, node: &Node) {
        node.has_left.set(true);
        node.term.set(0);
        node.readers.take();
        let topology = &self.view().topology;
        if topology.nodes.iter().all(|other| other.address != node.address) {
            // Another worker may have removed the label first.
            let _ = self
                .discovery
                .counters
                .connections
                .remove_label_values(&[node.address.to_string()]);
        }
    }

    fn set_master(&self, node: &Node, is_master: bool) {
        if is_master != node.is_master() {
            self.last_term.set(self.last_term.get() + 1);
            node.term.set(if is_master { self.last_term.get() } else { 0 });
        }
    }

    fn set_owner(&self, slot: Slot, owner: u16) {
        let entry = &self.owners[usize::from(slot)];
        if entry.get() & !MIGRATING != owner {
            if entry.replace(owner) & MIGRATING != 0 {
                self.migrations.borrow_mut().remove(&slot);
            }
            self.watches.invalidate_slot(slot);
        }
    }

    fn announce_change(&self) {
        self.generation.set(self.generation.get() + 1);
        self.changed.notify_waiters();
    }

    fn inspect(&self) {
        self.outages.borrow_mut().retain(|_, (_, last)| last.elapsed() < OUTAGE_MEMORY);
        self.migrations.borrow_mut().retain(|slot, (_, last)| {
            let (entry, is_live) =
                (&self.owners[usize::from(*slot)], last.elapsed() < MIGRATION_MEMORY);
            if !is_live {
                entry.set(entry.get() & !MIGRATING);
            }
            is_live
        });
        let timeout = self.discovery.dialer().settings.timeout;
        let gateways: Vec<_> = self.gateways.borrow().values().cloned().collect();
        for gateway in gateways {
            gateway.close_stale_idle_connections();
            // The table and this loop each hold the gateway once.
            if gateway.inspect_links(timeout) || Rc::strong_count(&gateway) > 2 {
                gateway.last_wanted.set(Instant::now());
            } else if gateway.profile.user.is_some()
                && gateway.last_wanted.get().elapsed() > GATEWAY_LINGER
            {
                self.gateways.borrow_mut().remove(&gateway.profile);
            }
        }
    }
}
