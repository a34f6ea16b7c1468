//! What all hot keys of one worker are spread with.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use prometheus::local::LocalIntCounter;

use super::Registry;
use super::writes::Writes;
use crate::cluster::{Cluster, Gateway, Node, Profile};
use crate::config::Settings;
use crate::keyspace::Slot;
use crate::resp::Protocol;

/// A master that can hold copies, and the slot that they go in.
pub type Home = (Rc<Node>, Slot);

pub struct Spreader {
    pub registry: Arc<Registry>,
    pub writes: Arc<Writes>,
    /// Its links report changes to the keys that are read on them.
    pub tracking: Rc<Gateway>,
    pub plain: Rc<Gateway>,
    pub owner_reads: LocalIntCounter,
    pub copy_reads: LocalIntCounter,
    pub cache_reads: LocalIntCounter,
    settings: RefCell<Arc<Settings>>,
    /// With the generation of the routing table that they were found in.
    homes: RefCell<Option<(u64, Rc<[Home]>)>>,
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
            settings: RefCell::new(registry.settings()),
            homes: RefCell::default(),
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

    pub fn flush_counters(&self) {
        [&self.owner_reads, &self.copy_reads, &self.cache_reads].iter().for_each(|it| it.flush());
    }

    pub fn count_fill(&self, outcome: &str) {
        self.registry.counters.fills.with_label_values(&[outcome]).inc();
    }

    /// In the same order in every proxy.
    pub fn homes(&self) -> Rc<[Home]> {
        let (cluster, mut known) = (self.cluster(), self.homes.borrow_mut());
        known.take_if(|(generation, _)| *generation != cluster.generation());
        let (_, homes) = known.get_or_insert_with(|| {
            let home = |master: Rc<Node>| cluster.first_slot_of(&master).map(|slot| (master, slot));
            (cluster.generation(), cluster.masters().into_iter().filter_map(home).collect())
        });
        homes.clone()
    }
}
