//! What commands run with: one part each for the process, the worker, the client and the request.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use dashmap::DashSet;
use tokio::task::spawn_local;

use super::{Snapshot, across, pubsub, scripts, wide};
use crate::cluster::{Cluster, Discovery, Gateway, Profile, ServerFacts};
use crate::command::{Call, CommandTable, Kind};
use crate::config::{LiveSettings, Settings};
use crate::fleet::Fleet;
use crate::hotkeys::{self, HotKeys};
use crate::keyspace::{Coverage, Names, Slot, key_matches, slot_of};
use crate::net::Reactor;
use crate::resp::Reply;
use crate::resp::{Limits, Parsed, Protocol, Request, RequestParser};

/// Shared by all threads.
pub struct Services {
    pub settings: LiveSettings,
    pub discovery: Arc<Discovery>,
    pub fleet: Arc<Fleet>,
    pub budget: Arc<super::Budget>,
    pub hot_keys: Arc<hotkeys::Registry>,
    pub scripts: scripts::Store,
    pub pubsub: Arc<pubsub::Registry>,
    pub across: across::State,
    pub atomic: super::atomic::State,
    pub key_counts: Arc<wide::KeyCounts>,
    pub objections: super::rehearsal::Objections,
    /// The ids of the replicas that are yet to be given `notify-keyspace-events`.
    pub(super) replicas_without_events: DashSet<String>,
    /// The version of the latest survey that a SCAN made.
    pub(super) scanned_version: AtomicU64,
    pub(super) chores_are_taken: AtomicBool,
    warnings: DashSet<String>,
}

impl Services {
    pub fn new(settings: LiveSettings, discovery: Arc<Discovery>) -> Arc<Self> {
        let metrics = &discovery.metrics;
        let budget = super::Budget::new(settings.clone(), metrics);
        let fleet = Fleet::new(discovery.clone(), &settings.borrow());
        Arc::new(Self {
            hot_keys: hotkeys::Registry::new(
                settings.clone(),
                budget.clone(),
                fleet.clone(),
                metrics,
            ),
            fleet,
            scripts: scripts::Store::new(metrics),
            pubsub: pubsub::Registry::new(metrics, budget.clone()),
            budget,
            across: across::State::new(metrics),
            atomic: super::atomic::State::new(metrics),
            key_counts: Arc::default(),
            objections: super::rehearsal::Objections::new(metrics),
            replicas_without_events: DashSet::new(),
            scanned_version: AtomicU64::new(0),
            chores_are_taken: AtomicBool::new(false),
            warnings: DashSet::new(),
            settings,
            discovery,
        })
    }

    /// For what is wrong with the set-up. The text must hold nothing that a client chooses.
    pub fn warn_once(&self, text: String) {
        if self.warnings.insert(text.clone()) {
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
    /// `hot_keys.mode` is `copies` or `cache`.
    pub spreads_hot_keys: bool,
    /// With the generation of the routing table that it was taken at.
    snapshot: RefCell<(u64, Rc<Snapshot>)>,
    on_new_snapshot: OnceCell<SnapshotListener>,
    parser: Cell<RequestParser>,
    /// The nodes have refused ACL DRYRUN to the proxy's own user.
    pub(super) lacks_dry_run: Cell<bool>,
}

type SnapshotListener = Box<dyn Fn(&Snapshot)>;

impl Executor {
    pub(super) fn new(services: Arc<Services>) -> Rc<Self> {
        let cluster = Cluster::start(services.discovery.clone(), Reactor::start());
        let mut live = services.settings.clone();
        let snapshot = Snapshot::new(live.borrow_and_update().clone(), cluster.view());
        let hot_keys = HotKeys::start(services.hot_keys.clone(), cluster.clone());
        let executor = Rc::new(Self {
            spreads_hot_keys: hot_keys.spreads(),
            hot_keys,
            hub: pubsub::Hub::start(services.pubsub.clone(), cluster.clone(), live.clone()),
            snapshot: RefCell::new((cluster.generation(), Rc::new(snapshot))),
            on_new_snapshot: OnceCell::new(),
            parser: Cell::default(),
            lacks_dry_run: Cell::new(false),
            services,
            cluster,
        });
        let follower = executor.clone();
        spawn_local(async move {
            while live.changed().await.is_ok() {
                follower.renew_snapshot();
            }
        });
        executor
    }

    #[inline]
    pub fn snapshot(&self) -> Rc<Snapshot> {
        if self.snapshot.borrow().0 != self.cluster.generation() {
            self.renew_snapshot();
        }
        self.snapshot.borrow().1.clone()
    }

    /// Shows the present snapshot and each later one to the worker's only listener.
    pub fn on_new_snapshot(&self, listener: impl Fn(&Snapshot) + 'static) {
        let snapshot = self.snapshot();
        self.on_new_snapshot.get_or_init(|| Box::new(listener))(&snapshot);
    }

    #[cold]
    pub fn renew_snapshot(&self) {
        let snapshot =
            Rc::new(Snapshot::new(self.services.settings.borrow().clone(), self.cluster.view()));
        self.snapshot.replace((self.cluster.generation(), snapshot.clone()));
        self.on_new_snapshot.get().inspect(|listener| listener(&snapshot));
    }

    /// Finds the arguments of an encoded request, if there is one, without allocating.
    pub fn parse_again(&self, encoded: &[u8], inspect: impl FnOnce(Request<'_>)) {
        let mut parser = self.parser.take();
        if let Ok(Parsed::Request(length)) = parser.parse(encoded, &Limits::NONE) {
            inspect(parser.request(&encoded[..length]));
            parser.shrink();
            self.parser.set(parser);
        }
    }

    /// For the proxy's own work: its own user, RESP2, database 0.
    pub fn own_caller(self: &Rc<Self>) -> Caller {
        Caller { executor: self.clone(), gateway: self.cluster.gateway(&Profile::default()), db: 0 }
    }
}

/// On whose behalf commands run. It has no snapshot, so it may be kept for long.
#[derive(Clone)]
pub struct Caller {
    pub executor: Rc<Executor>,
    /// Speaks the client's protocol, as the client's user.
    pub gateway: Rc<Gateway>,
    pub db: u32,
}

impl Caller {
    /// For one request.
    pub fn context(&self) -> Context {
        Context { caller: self.clone(), snapshot: self.executor.snapshot() }
    }

    pub fn services(&self) -> &Services {
        &self.executor.services
    }

    pub fn cluster(&self) -> &Rc<Cluster> {
        &self.executor.cluster
    }

    pub fn protocol(&self) -> Protocol {
        self.gateway.profile.protocol
    }

    /// As the proxy's own user and in RESP2, for replies that are taken apart.
    pub fn plain_gateway(&self) -> Rc<Gateway> {
        self.cluster().gateway(&Profile::default())
    }

    /// Speaks the client's protocol, as the proxy's own user. What is read on it may end up in a
    /// reply, so it is tracked if the client's own reads are.
    pub fn own_gateway(&self) -> Rc<Gateway> {
        self.cluster().gateway(&Profile { user: None, ..self.gateway.profile })
    }
}

/// What one request runs with: its caller, and the snapshot that it started under.
#[derive(Clone)]
pub struct Context {
    pub caller: Caller,
    pub snapshot: Rc<Snapshot>,
}

impl Deref for Context {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

impl Context {
    pub fn in_database(&self, db: u32) -> Self {
        let mut context = self.clone();
        context.caller.db = db;
        context
    }

    pub fn settings(&self) -> &Settings {
        &self.snapshot.settings
    }

    /// Whether clients are served from a standalone server, which takes every command as it is.
    #[inline]
    pub fn is_standalone(&self) -> bool {
        self.snapshot.view.is_standalone
    }

    /// Notes it if `check` fails under the layout that is to come, and not under the present one.
    pub fn rehearse(&self, command: &str, check: impl Fn(&Self) -> Result<(), Reply>) {
        let Some(snapshot) = self.snapshot.rehearsal.clone() else { return };
        let refusal = |snapshot| {
            let error = check(&Self { caller: self.caller.clone(), snapshot }).err();
            error.filter(|it| it.fault().is_some() || it.is_error_of("CROSSSLOT"))
        };
        if let Some(error) = refusal(snapshot)
            && (self.is_standalone() || refusal(self.snapshot.quiet().into()).is_none())
        {
            self.services().objections.note(command, &error);
        }
    }

    pub fn databases(&self) -> u32 {
        let of_server = self.facts().databases.filter(|_| self.is_standalone());
        of_server.unwrap_or(self.settings().keyspace.databases)
    }

    pub fn names(&self) -> &Names {
        self.snapshot.names()
    }

    /// The name that the caller knows a stored key by, if it is in its database and fits the pattern.
    pub fn visible_name<'a>(&self, stored: &'a [u8], pattern: Option<&[u8]>) -> Option<&'a [u8]> {
        let (db, key) = self.names().original(stored)?;
        (db == self.db && pattern.is_none_or(|pattern| key_matches(pattern, key))).then_some(key)
    }

    /// Whether the caller's keys are stored under their own names.
    pub fn has_plain_names(&self) -> bool {
        self.names().is_identity(self.db)
    }

    /// Whether a key is among those atomic keys. A pinned one never is.
    pub fn is_covered(&self, coverage: &Coverage, db: u32, key: &[u8]) -> bool {
        coverage.covers(db, key) && self.names().pin_of(db, key).is_none()
    }

    pub fn commands(&self) -> &Arc<CommandTable> {
        &self.snapshot.view.commands
    }

    pub fn facts(&self) -> &ServerFacts {
        &self.snapshot.view.facts
    }
}

/// The slot that a prepared call goes to, if it goes to one.
pub fn slot_for(context: &Context, call: &Call) -> Slot {
    match call.command.kind {
        // With one slot for all, a client's requests keep their order whatever their keys.
        _ if context.is_standalone() => 0,
        Kind::Publish => slot_of(call.view().arg(1)),
        _ => call.slot().unwrap_or_else(|| context.cluster().any_slot()),
    }
}
