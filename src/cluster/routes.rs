//! One thread's routing table: which node owns each slot.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::throttle::Throttle;
use super::{Discovery, Failure, Node, Sending, View, Watches};
use crate::config::Address;
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::net::{Budget, Reactor};

pub(super) const NO_OWNER: u16 = 0x7fff;
/// Set beside the owner's index while a slot is known to be migrating.
const MIGRATING: u16 = 0x8000;

/// An outage that nothing has run into for this long is taken to be over.
const OUTAGE_MEMORY: Duration = Duration::from_secs(2);
/// The bytes of replies that a node without limits is made to buffer, for all workers.
const MOST_REPLY_BYTES: usize = 1 << 30;
/// The limit that a node is taken to have when it has shown one that it does not report.
const PRESUMED_LIMIT: usize = 4 << 20;
const PRESUMPTION_LASTS: Duration = Duration::from_secs(600);
/// A migration that causes no redirect for this long is taken to have been called off.
const MIGRATION_MEMORY: Duration = Duration::from_secs(30);

/// The importing node, if it is known, and the time of the last sign of the migration.
type Migration = (Option<Rc<Node>>, Instant);

pub struct Routes {
    pub discovery: Arc<Discovery>,
    pub reactor: Rc<Reactor>,
    pub watches: Watches,
    pub(super) view: RefCell<Arc<View>>,
    owners: Box<[Cell<u16>; SLOT_COUNT]>,
    pub(super) nodes: RefCell<Vec<Option<Rc<Node>>>>,
    migrations: RefCell<HashMap<Slot, Migration>>,
    pub(super) outages: Outages,
    /// Takes the nodes that have been marked down, to be probed.
    pub(super) gone_down: mpsc::UnboundedSender<Rc<Node>>,
    pub(super) throttle: Throttle,
    /// Until when the nodes are taken to have [`PRESUMED_LIMIT`].
    limited_until: Cell<Option<Instant>>,
    generation: Cell<u64>,
    pub(super) last_term: Rc<Cell<u32>>,
    changed: Notify,
}

impl Routes {
    pub(super) fn new(
        discovery: Arc<Discovery>,
        reactor: Rc<Reactor>,
        gone_down: mpsc::UnboundedSender<Rc<Node>>,
    ) -> Self {
        Self {
            view: RefCell::new(discovery.view()),
            discovery,
            reactor,
            watches: Watches::default(),
            owners: Box::new([const { Cell::new(NO_OWNER) }; SLOT_COUNT]),
            nodes: RefCell::default(),
            migrations: RefCell::default(),
            outages: Outages::default(),
            gone_down,
            throttle: Throttle::new(),
            limited_until: Cell::new(None),
            generation: Cell::new(0),
            last_term: Rc::default(),
            changed: Notify::new(),
        }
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

    pub(super) fn owns_slots(&self, node: &Node) -> bool {
        self.owners.iter().any(|owner| usize::from(owner.get() & !MIGRATING) == node.index)
    }

    /// Whether a node owns a slot or is known to be importing one.
    pub(super) fn serves_slots(&self, node: &Node) -> bool {
        let is_importing = |(importer, _): &Migration| {
            importer.as_ref().is_some_and(|importer| importer.index == node.index)
        };
        self.owns_slots(node) || self.migrations.borrow().values().any(is_importing)
    }

    /// The bytes of replies at which a node ends a connection, if it does.
    pub fn client_memory(&self) -> Option<usize> {
        let is_presumed = self.limited_until.get().is_some_and(|end| Instant::now() < end);
        self.view().facts.client_memory.or(is_presumed.then_some(PRESUMED_LIMIT))
    }

    pub(super) fn presume_limit(&self) {
        let is_news = self.client_memory().is_none();
        self.limited_until.set(Some(Instant::now() + PRESUMPTION_LASTS));
        if is_news {
            self.announce_change();
        }
    }

    /// The bytes of replies that one link may have its node buffer.
    pub(super) fn reply_budget(&self) -> usize {
        if self.sending() != Sending::Open {
            return 0;
        }
        // `maxmemory-clients` is for all connections together, and a worker has two for reads.
        let limits =
            [self.client_memory().map(|it| it / 4), self.view().facts.max_memory.map(|it| it / 8)];
        let of_node = limits.into_iter().flatten().fold(MOST_REPLY_BYTES, usize::min);
        let share = of_node / self.discovery.view.receiver_count().max(1);
        share.min(self.throttle.reply_room()).max(1)
    }

    /// Has replies keep to the proxy's memory limit.
    pub fn keep_to(&self, budget: &Arc<Budget>) {
        self.throttle.budget.get_or_init(|| budget.clone());
    }

    pub fn sending(&self) -> Sending {
        self.throttle.sending.get()
    }

    pub fn set_sending(&self, sending: Sending) {
        self.throttle.sending.set(sending);
        self.throttle.changed.notify_one();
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
        // The view may date from before the node came back and took the slot over.
        owner.reprieve();
        if self.owner(slot).is_some_and(|supposed| supposed.index == by.index) {
            self.set_owner(slot, owner.index as u16);
            self.announce_change();
        }
        if owner.is_master() {
            self.discovery.refresh_soon();
        } else {
            owner.set_master(true);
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

    pub(super) fn set_owner(&self, slot: Slot, owner: u16) {
        let entry = &self.owners[usize::from(slot)];
        if entry.get() & !MIGRATING != owner {
            if entry.replace(owner) & MIGRATING != 0 {
                self.migrations.borrow_mut().remove(&slot);
            }
            self.watches.invalidate_slot(slot);
        }
    }

    pub(super) fn announce_change(&self) {
        self.generation.set(self.generation.get() + 1);
        self.changed.notify_waiters();
    }

    /// Forgets the migrations that have shown no sign of life for long.
    pub(super) fn expire_migrations(&self) {
        self.migrations.borrow_mut().retain(|slot, (_, last)| {
            let entry = &self.owners[usize::from(*slot)];
            let is_live = last.elapsed() < MIGRATION_MEMORY;
            if !is_live {
                entry.set(entry.get() & !MIGRATING);
            }
            is_live
        });
    }
}

/// The first and last time that a node, by its index, or the lack of one held a request up.
#[derive(Default)]
pub(super) struct Outages(RefCell<HashMap<Option<usize>, (Instant, Instant)>>);

impl Outages {
    /// Notes that a request is held up, and returns since when requests have been.
    pub fn start(&self, node: Option<&Node>) -> Instant {
        let (mut outages, now) = (self.0.borrow_mut(), Instant::now());
        let (first, last) = outages.entry(node.map(|node| node.index)).or_insert((now, now));
        *last = now;
        node.and_then(|node| Some(node.down.borrow().as_ref()?.0)).unwrap_or(*first)
    }

    pub fn end(&self, node: &Node) {
        self.0.borrow_mut().remove(&Some(node.index));
    }

    pub fn expire(&self) {
        self.0.borrow_mut().retain(|_, (_, last)| last.elapsed() < OUTAGE_MEMORY);
    }
}
