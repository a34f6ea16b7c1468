//! The keys that one client may have cached, and the invalidations that it is owed.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use bytes::Bytes;

use super::broadcast::{Broadcast, Receiver};
use super::redirect::Invalidation;
use crate::cluster::{Cluster, Watcher};
use crate::execute::pubsub::account::Account;
use crate::execute::pubsub::registry::Registry;
use crate::keyspace::Names;
use crate::net::{AT_ONCE, Pressure, in_turns};
use crate::resp::{Reply, RespWrite};

/// The memory that one worker spends on remembering keys.
const TABLE_BUDGET: usize = 64 << 20;
/// What remembering a key takes beside two copies of its name.
const ENTRY_OVERHEAD: usize = 200;
/// When the budget is used up, each client is told to drop one in this many of its keys, up to
/// [`AT_ONCE`].
const SHED_SHARE: usize = 8;

/// A client, as one who keeps what it has read.
pub trait Cache {
    /// Passes an invalidation on, behind the replies that are in flight.
    fn invalidate(&self, invalidation: Invalidation);

    /// Whether the client could see an invalidation that is made now before a reply in flight.
    fn may_reorder(&self) -> bool;
}

/// The trackers of one worker.
pub struct Trackers {
    cluster: Rc<Cluster>,
    registry: Arc<Registry>,
    names: RefCell<Names>,
    broadcasts: RefCell<Vec<Weak<Broadcast>>>,
    /// By address.
    trackers: RefCell<HashMap<usize, Weak<Tracker>>>,
    memory: Account,
}

impl Trackers {
    pub fn new(cluster: Rc<Cluster>, registry: Arc<Registry>, names: Names) -> Rc<Self> {
        let (memory, (broadcasts, trackers)) = (Account::new(&registry.budget), Default::default());
        Rc::new(Self { cluster, registry, names: names.into(), broadcasts, trackers, memory })
    }

    /// No node has tracked the keys under their new names.
    pub fn rename(&self, names: &Names) {
        self.names.replace(names.clone());
        let trackers = Vec::from_iter(self.trackers.borrow().values().filter_map(Weak::upgrade));
        trackers.iter().for_each(|tracker| tracker.flush());
    }
}

/// Dropping it ends the tracking.
pub struct Tracker {
    all: Rc<Trackers>,
    this: Weak<Self>,
    client: Weak<dyn Cache>,
    /// Stored names. A tree never stops the worker to grow.
    keys: RefCell<BTreeSet<Box<[u8]>>>,
    prefixes: RefCell<BTreeSet<Vec<u8>>>,
    broadcast: RefCell<Option<Rc<Broadcast>>>,
}

impl Tracker {
    pub fn new(all: Rc<Trackers>, client: Weak<dyn Cache>) -> Rc<Self> {
        let (keys, prefixes, broadcast) = Default::default();
        let tracker = Rc::new_cyclic(|this| Self {
            all,
            this: this.clone(),
            client,
            keys,
            prefixes,
            broadcast,
        });
        let trackers = &tracker.all.trackers;
        trackers.borrow_mut().insert(tracker.address(), Rc::downgrade(&tracker));
        tracker
    }

    /// Call it before the key is read on a tracking link, with the reply's place already taken.
    pub fn remember(self: &Rc<Self>, stored_key: &[u8]) {
        if self.keys.borrow().contains(stored_key) {
            return;
        }
        let table = &self.all;
        if table.memory.is_full(TABLE_BUDGET, Pressure::Over) {
            let trackers: Vec<_> = table.trackers.borrow().values().cloned().collect();
            trackers.iter().filter_map(Weak::upgrade).for_each(|tracker| tracker.shed());
        }
        self.keys.borrow_mut().insert(stored_key.into());
        table.memory.add(cost_of(stored_key));
        self.all.registry.tracked_keys.inc();
        self.all.cluster.watches.add(stored_key, &(self.clone() as Rc<dyn Watcher>));
    }

    /// Call it before a script runs on a tracking link. The node knows which keys it reads and the
    /// proxy does not, so from now on the client hears of every key that such a link reports.
    pub fn remember_any(self: &Rc<Self>) {
        self.all.cluster.watches.add_for_any(&(self.clone() as Rc<dyn Watcher>));
    }

    /// Tells the client to drop these keys, given by their stored names.
    pub fn invalidate<'a>(&self, stored_keys: impl IntoIterator<Item = &'a [u8]>) {
        let keys =
            stored_keys.into_iter().filter_map(|stored| self.all.names.borrow().original(stored));
        self.announce(&keys.map(|(_, key)| key).collect::<Vec<_>>());
    }

    /// Tells the client to drop everything.
    pub fn flush(&self) {
        self.forget_all();
        self.all.registry.flushes.inc();
        self.push(Invalidation::Everything);
    }

    pub fn prefixes(&self) -> BTreeSet<Vec<u8>> {
        self.prefixes.borrow().clone()
    }

    /// From its return, each change to a key with one of the prefixes is announced.
    pub async fn add_prefixes(self: &Rc<Self>, added: &[&[u8]]) -> Result<(), Reply> {
        let mut prefixes = self.prefixes();
        prefixes.extend(added.iter().map(|prefix| prefix.to_vec()));
        let Trackers { broadcasts, cluster, registry, .. } = &*self.all;
        let broadcast =
            Broadcast::covering(&prefixes, &mut broadcasts.borrow_mut(), cluster, &registry.feeds);
        broadcast.established().await?;
        self.prefixes.replace(prefixes);
        broadcast.trackers.borrow_mut().insert(self.address(), self.this.clone());
        let former = self.broadcast.replace(Some(broadcast.clone()));
        if let Some(former) = former.filter(|former| !Rc::ptr_eq(former, &broadcast)) {
            former.catch_up().await;
            former.trackers.borrow_mut().remove(&self.address());
        }
        Ok(())
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn announce(&self, keys: &[&[u8]]) {
        if !keys.is_empty() {
            self.all.registry.invalidations.inc_by(keys.len() as u64);
            self.push(Invalidation::Keys(Reply::build(|out| out.put_strings(keys))));
        }
    }

    fn push(&self, invalidation: Invalidation) {
        if let Some(client) = self.client.upgrade() {
            client.invalidate(invalidation);
        }
    }

    fn shed(&self) {
        let count = self.keys.borrow().len().div_ceil(SHED_SHARE).min(AT_ONCE);
        let shed = Vec::from_iter((0..count).filter_map(|_| self.keys.borrow_mut().pop_first()));
        shed.iter().for_each(|key| self.release(key));
        self.invalidate(shed.iter().map(|key| &key[..]));
    }

    fn forget_all(&self) {
        let (all, this) = (self.all.clone(), self.this.clone());
        in_turns(self.keys.take(), move |key| {
            uncount(&all, &key);
            // It may have been read again meanwhile.
            if this.upgrade().is_none_or(|this| !this.keys.borrow().contains(&key)) {
                all.cluster.watches.remove_weak(&key, &(this.clone() as Weak<dyn Watcher>));
            }
        });
        self.all.cluster.watches.remove_for_any(self);
    }

    fn release(&self, stored_key: &[u8]) {
        uncount(&self.all, stored_key);
        self.all.cluster.watches.remove(stored_key, self);
    }
}

fn uncount(all: &Trackers, stored_key: &[u8]) {
    all.memory.subtract(cost_of(stored_key));
    all.registry.tracked_keys.dec();
}

fn cost_of(stored_key: &[u8]) -> usize {
    2 * stored_key.len() + ENTRY_OVERHEAD
}

impl Receiver for Tracker {
    fn on_broadcast(&self, stored_keys: Option<&[Bytes]>) {
        let Some(stored_keys) = stored_keys else { return self.flush() };
        let keys = stored_keys
            .iter()
            .filter_map(|stored| Some(self.all.names.borrow().original(stored)?.1));
        let is_wanted = |key: &&[u8]| self.prefixes.borrow().iter().any(|it| key.starts_with(it));
        self.announce(&keys.filter(is_wanted).collect::<Vec<_>>());
    }
}

impl Watcher for Tracker {
    fn key_changed(&self, stored_key: &[u8]) {
        let may_reorder = self.client.upgrade().is_some_and(|client| client.may_reorder());
        match self.this.upgrade().filter(|_| may_reorder && self.keys.borrow().contains(stored_key))
        {
            // A read in flight may bring a newer value, which the client may then keep.
            Some(this) => self.all.cluster.watches.add(stored_key, &(this as Rc<dyn Watcher>)),
            None if self.keys.borrow_mut().remove(stored_key) => self.release(stored_key),
            None => {}
        }
        self.invalidate([stored_key]);
    }

    fn everything_changed(&self) {
        self.flush();
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.forget_all();
        self.all.trackers.borrow_mut().remove(&self.address());
        self.broadcast.take().inspect(|it| drop(it.trackers.borrow_mut().remove(&self.address())));
    }
}
