//! What commands run with: one part for the process, one for the worker, one for the client.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tokio::task::spawn_local;

use super::{across, pubsub, scripts, wide};
use crate::cluster::{Cluster, Discovery, Gateway, Profile};
use crate::config::{LiveSettings, Settings};
use crate::hotkeys::{self, HotKeys};
use crate::keyspace::Names;
use crate::net::Reactor;
use crate::resp::Protocol;

/// Shared by all threads.
pub struct Services {
    pub settings: LiveSettings,
    pub discovery: Arc<Discovery>,
    pub budget: Arc<super::Budget>,
    pub hot_keys: Arc<hotkeys::Registry>,
    pub scripts: scripts::Store,
    pub pubsub: Arc<pubsub::Registry>,
    pub across: across::Shared,
    pub wide: wide::Shared,
    chores_are_taken: AtomicBool,
    warnings: Mutex<HashSet<String>>,
}

impl Services {
    pub fn new(settings: LiveSettings, discovery: Arc<Discovery>) -> Arc<Self> {
        let metrics = &discovery.metrics;
        let budget = super::Budget::new(settings.clone(), metrics);
        Arc::new(Self {
            hot_keys: hotkeys::Registry::new(settings.clone(), metrics),
            scripts: scripts::Store::new(metrics),
            pubsub: pubsub::Registry::new(metrics, budget.clone()),
            budget,
            across: across::Shared::new(metrics),
            wide: wide::Shared::default(),
            chores_are_taken: AtomicBool::new(false),
            warnings: Mutex::default(),
            settings,
            discovery,
        })
    }

    /// For what is wrong with the set-up. The text must hold nothing that a client chooses.
    pub fn warn_once(&self, text: String) {
        if self.warnings.lock().unwrap_or_else(PoisonError::into_inner).insert(text.clone()) {
            tracing::warn!("{text}");
        }
    }
}

/// One for each worker.
pub struct Executor {
    pub services: Arc<Services>,
    pub cluster: Rc<Cluster>,
    pub hot_keys: Rc<HotKeys>,
    pub hub: Rc<pubsub::Hub>,
    /// Pins are not reloaded, so requests need not contend for the shared settings to read them.
    names: Names,
    settings: RefCell<Arc<Settings>>,
    /// The nodes have refused ACL DRYRUN to the proxy's own user.
    pub(super) lacks_dry_run: Cell<bool>,
}

impl Executor {
    /// The first executor of a process also does its background chores.
    pub fn start(services: Arc<Services>) -> Rc<Self> {
        let cluster = Cluster::start(services.discovery.clone(), Reactor::start());
        let mut live = services.settings.clone();
        let settings = RefCell::new(live.borrow_and_update().clone());
        let names = settings.borrow().keyspace.names.clone();
        let executor = Rc::new(Self {
            hot_keys: HotKeys::start(services.hot_keys.clone(), cluster.clone()),
            hub: pubsub::Hub::start(services.pubsub.clone(), cluster.clone(), live.clone()),
            names,
            settings,
            lacks_dry_run: Cell::new(false),
            services,
            cluster,
        });
        if !executor.services.chores_are_taken.swap(true, Relaxed) {
            spawn_local(across::finish_abandoned_moves(executor.own_context()));
            spawn_local(scripts::spread_functions(executor.own_context()));
        }
        let follower = executor.clone();
        spawn_local(async move {
            while live.changed().await.is_ok() {
                follower.settings.replace(live.borrow_and_update().clone());
            }
        });
        executor
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// For the proxy's own work: its own user, RESP2, database 0.
    pub fn own_context(self: &Rc<Self>) -> Context {
        Context {
            executor: self.clone(),
            gateway: self.cluster.gateway(&Profile::default()),
            db: 0,
        }
    }
}

/// On whose behalf a command runs.
#[derive(Clone)]
pub struct Context {
    pub executor: Rc<Executor>,
    /// Speaks the client's protocol, as the client's user.
    pub gateway: Rc<Gateway>,
    pub db: u32,
}

impl Context {
    pub fn services(&self) -> &Services {
        &self.executor.services
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.executor.settings()
    }

    pub fn names(&self) -> &Names {
        &self.executor.names
    }

    pub fn cluster(&self) -> &Rc<Cluster> {
        &self.executor.cluster
    }

    pub fn protocol(&self) -> Protocol {
        self.gateway.profile.protocol
    }

    /// Speaks the client's protocol, as the proxy's own user. What is read on it may end up in a
    /// reply, so it is tracked if the client's own reads are.
    pub fn own_gateway(&self) -> Rc<Gateway> {
        self.cluster().gateway(&Profile { user: None, ..self.gateway.profile })
    }
}
