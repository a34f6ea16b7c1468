//! What all hot keys of one worker are spread with.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use prometheus::local::LocalIntCounter;

use super::registry::Registry;
use super::writes::Writes;
use crate::cluster::{Cluster, Effect, Gateway, Node, Profile, Query};
use crate::config::Settings;
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::{Protocol, Reply};

/// A master that can hold copies, and the slot that they go in.
pub type Holder = (Rc<Node>, Slot);

pub struct Spreader {
    pub registry: Arc<Registry>,
    pub writes: Arc<Writes>,
    /// Its links report changes to the keys that are read on them.
    pub tracking: Rc<Gateway>,
    pub plain: Rc<Gateway>,
    pub owner_reads: LocalIntCounter,
    pub copy_reads: LocalIntCounter,
    pub cache_reads: LocalIntCounter,
    /// For each slot, how many replies of its owner this worker's clients have been given.
    answers: Box<[Cell<u64>]>,
    settings: RefCell<Arc<Settings>>,
    /// With the generation of the routing table that they were found in.
    holders: RefCell<Option<(u64, Rc<[Holder]>)>>,
}

impl Spreader {
    /// `None` in the modes that spread nothing.
    pub fn new(registry: &Arc<Registry>, cluster: &Rc<Cluster>) -> Option<Rc<Self>> {
        let reads = |source| registry.counters.reads.with_label_values(&[source]).local();
        Some(Rc::new(Self {
            writes: registry.writes.clone()?,
            registry: registry.clone(),
            tracking: cluster.gateway(&Profile { tracking: true, ..Profile::own(Protocol::Resp3) }),
            plain: cluster.gateway(&Profile::default()),
            owner_reads: reads("owner"),
            copy_reads: reads("copy"),
            cache_reads: reads("cache"),
            answers: (0..SLOT_COUNT).map(|_| Cell::new(0)).collect(),
            settings: RefCell::new(registry.settings()),
            holders: RefCell::default(),
        }))
    }

    pub fn cluster(&self) -> &Rc<Cluster> {
        &self.plain.cluster
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Takes on reloaded settings, and returns whether those for hot keys have changed.
    pub fn reload(&self) -> bool {
        self.settings.replace(self.registry.settings()).hot_keys != self.settings().hot_keys
    }

    pub fn note_answer(&self, slot: Slot) {
        self.answers[usize::from(slot)].update(|count| count + 1);
    }

    /// Rises whenever a client may have learnt of a change in the slot that no invalidation has
    /// reported yet: it was given a reply of the owner, or a script or flush has run.
    pub fn doubts(&self, slot: Slot) -> u64 {
        self.answers[usize::from(slot)].get() + self.writes.unnamed()
    }

    /// Reads the original. The caller notes the answer, unless it shows nothing new.
    pub async fn read_original(&self, gateway: &Rc<Gateway>, slot: Slot, request: Bytes) -> Reply {
        self.owner_reads.inc();
        let query = Query { bytes: request, commands: 1, effect: Effect::Read };
        Box::pin(gateway.run(slot, &query)).await.unwrap_or_else(Reply::from)
    }

    pub fn flush_counters(&self) {
        [&self.owner_reads, &self.copy_reads, &self.cache_reads].iter().for_each(|it| it.flush());
    }

    pub fn count_fill(&self, outcome: &str) {
        self.registry.counters.fills.with_label_values(&[outcome]).inc();
    }

    /// In the same order in every proxy.
    pub fn holders(&self) -> Rc<[Holder]> {
        let (cluster, mut known) = (self.cluster(), self.holders.borrow_mut());
        known.take_if(|(generation, _)| *generation != cluster.generation());
        let (_, holders) = known.get_or_insert_with(|| {
            let holder =
                |master: Rc<Node>| cluster.first_slot_of(&master).map(|slot| (master, slot));
            (cluster.generation(), cluster.masters().into_iter().filter_map(holder).collect())
        });
        holders.clone()
    }
}
