//! What one thread knows about one node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::capacity::Capacity;
use super::{Connection, DialError, Dialer, Discovery, NodeInfo, Profile, info_field};
use crate::config::Address;
use crate::metrics::Timing;

/// How long a node gets to drop an abandoned link that the proxy may not kill.
const ABANDONED_LINK_WAIT: Duration = Duration::from_secs(1);
const ABANDONED_LINK_POLL: Duration = Duration::from_millis(20);

/// Why a node is not used.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Trouble {
    #[error("it was silent for longer than cluster.timeout")]
    Silent,
    #[error("it is silent, and other nodes can serve")]
    Replaced,
    #[error("the cluster has declared it failed")]
    Failed,
    #[error("the cluster has written it off")]
    WrittenOff,
    #[error(transparent)]
    Dial(Rc<DialError>),
}

/// A node that changes its address becomes a new `Node`.
pub struct Node {
    pub id: String,
    pub address: Address,
    /// Small and unique among the current nodes; reused after a node has left.
    pub index: usize,
    pub(super) info: RefCell<NodeInfo>,
    /// Zero unless it is a master. Each spell as a master gets a new number, as does a restart.
    term: Cell<u32>,
    /// The latest term of any of the thread's nodes.
    last_term: Rc<Cell<u32>>,
    pub(super) has_left: Cell<bool>,
    /// Since when and why it cannot be connected to.
    pub(super) down: RefCell<Option<(Instant, Trouble)>>,
    /// When it answered in spite of being declared failed, if it still owns slots.
    pub(super) reprieved: Cell<Option<Instant>>,
    /// The client ids of links that were closed with requests in flight.
    pub(super) abandoned: RefCell<Vec<i64>>,
    /// Who shares its reads: replicas that are in sync, and `None` for the node itself.
    pub(super) readers: RefCell<Vec<Option<Rc<Node>>>>,
    /// Whether a read has looked for them since they were last checked.
    pub(super) was_read: Cell<bool>,
    /// When the wait for the abandoned links ends, once it has begun.
    abandoned_until: Cell<Option<Instant>>,
    run_id: RefCell<String>,
    /// The id of the latest connection to it.
    last_client_id: Cell<Option<i64>>,
    discovery: Arc<Discovery>,
    pub(super) leases: Arc<Semaphore>,
    /// The part of the leases that may be held while waiting for data.
    pub(super) long_leases: Arc<Semaphore>,
    /// When and why the latest connection for a lease could not be opened.
    pub(super) failed_lease: RefCell<Option<(Instant, String)>>,
    pub(super) capacity: Arc<Capacity>,
    /// The connection for reads that may end it, and whose it is.
    pub(super) suspects: tokio::sync::Mutex<Option<(Profile, Connection)>>,
    pub(super) timing: Arc<Timing>,
}

impl Node {
    pub(super) fn new(
        info: &NodeInfo,
        index: usize,
        discovery: &Arc<Discovery>,
        last_term: Rc<Cell<u32>>,
    ) -> Self {
        let timing = discovery.metrics.nodes.create(info.address.to_string());
        let max_leases = discovery.dialer().settings.max_leases.min(Semaphore::MAX_PERMITS);
        Self {
            id: info.id.clone(),
            address: info.address.clone(),
            index,
            info: RefCell::new(info.clone()),
            term: Cell::new(0),
            last_term,
            has_left: Cell::new(false),
            down: RefCell::new(None),
            reprieved: Cell::new(None),
            abandoned: RefCell::default(),
            readers: RefCell::default(),
            was_read: Cell::new(false),
            suspects: Default::default(),
            abandoned_until: Cell::new(None),
            run_id: RefCell::default(),
            last_client_id: Cell::new(None),
            discovery: discovery.clone(),
            leases: Arc::new(Semaphore::new(max_leases)),
            long_leases: Arc::new(Semaphore::new(max_leases - max_leases / 8)),
            failed_lease: RefCell::default(),
            capacity: discovery.capacities.get(&info.address.to_string()),
            timing,
        }
    }

    pub fn is_master(&self) -> bool {
        self.term.get() != 0
    }

    /// Names the node's current spell as a master; zero if it is not one.
    #[inline]
    pub fn term(&self) -> u32 {
        self.term.get()
    }

    pub(super) fn set_master(&self, is_master: bool) {
        if is_master == self.is_master() {
            return;
        }
        self.term.set(if is_master { self.next_term() } else { 0 });
        // The time that it was away as a replica must not count against `cluster.hold`.
        if let Some((since, _)) = self.down.borrow_mut().as_mut() {
            *since = Instant::now();
        }
    }

    fn next_term(&self) -> u32 {
        self.last_term.update(|term| term + 1);
        self.last_term.get()
    }

    pub fn master_id(&self) -> Option<String> {
        self.info.borrow().master_id.clone()
    }

    /// The cluster has declared it failed or has dropped it. A master that returns before it is
    /// replaced serves again long before its peers take the verdict back.
    pub fn is_written_off(&self) -> bool {
        self.has_left.get() || self.info.borrow().failed && self.reprieved.get().is_none()
    }

    /// Sets aside the verdict that it has failed, for a sign that it serves.
    pub(super) fn reprieve(&self) {
        if self.info.borrow().failed && !self.is_down() {
            self.reprieved.set(Some(Instant::now()));
        }
    }

    /// The last attempt to connect to it failed.
    pub fn is_down(&self) -> bool {
        self.down.borrow().is_some()
    }

    /// Changes when the server restarts. Empty until it has been connected to, or if INFO is denied.
    pub fn run_id(&self) -> String {
        self.run_id.borrow().clone()
    }

    /// Opens a connection in the profile's protocol and as its user, within `cluster.timeout`.
    /// Nothing is sent on a client's behalf until the node has proved its id.
    pub async fn connect(
        &self,
        dialer: &Dialer,
        profile: &Profile,
    ) -> Result<Connection, DialError> {
        dialer.check_side(&self.id)?;
        self.capacity.admit_dial()?;
        let handshake = async {
            let earlier_id = self.last_client_id.get();
            let (mut connection, _) = dialer.dial_node(&self.address, profile.protocol).await?;
            let info = if dialer.settings.is_standalone {
                if profile.db != 0 {
                    let reply = connection.call(&["SELECT", &profile.db.to_string()]).await?;
                    DialError::check("SELECT", reply)?;
                }
                // Redis 6 takes one section at most.
                connection.call(&["INFO"]).await?
            } else {
                let questions: [&[_]; 2] = [&["CLUSTER", "MYID"], &["INFO", "server", "clients"]];
                let [id, info] = connection.call_all(questions).await?;
                connection.prove_id(id, &self.id).await?;
                info
            };
            self.capacity.note_success(&info.text());
            self.last_client_id.set(connection.id);
            let has_restarted = match info_field(&info.text(), "run_id") {
                Some(run_id) => {
                    let before = self.run_id.replace(run_id.into());
                    !before.is_empty() && before != run_id
                }
                // A server numbers its connections from its start.
                None => connection.id.is_some() && connection.id <= earlier_id,
            };
            if has_restarted {
                self.note_restart();
            }
            self.kill_abandoned(&mut connection).await?;
            if let Some(user) = &profile.user {
                connection.become_user(user).await?;
            }
            Ok(connection)
        };
        let connection = timeout(dialer.settings.timeout, handshake)
            .await?
            .inspect_err(|error| self.capacity.note_failure(error))?;
        // A switch that begins from now on sees the connection.
        self.discovery.assurance.confirm().await.then_some(connection).ok_or(DialError::Outdated)
    }

    fn note_restart(&self) {
        self.discovery.relearn_from(&self.id);
        // A restarted server gives the same client ids to others, and may have lost writes.
        self.abandoned.take();
        if self.is_master() {
            self.term.set(self.next_term());
        }
    }

    /// Writes that are still on their way over an abandoned link must not run after the ones that
    /// their clients send next.
    async fn kill_abandoned(&self, connection: &mut Connection) -> std::io::Result<()> {
        let abandoned = self.abandoned.borrow().clone();
        for id in abandoned.iter().map(i64::to_string) {
            if connection.call(&["CLIENT", "KILL", "ID", &id]).await?.is_error() {
                self.wait_until_dropped(&id, connection).await?;
            }
        }
        self.abandoned.borrow_mut().retain(|id| !abandoned.contains(id));
        self.abandoned_until.set(None);
        Ok(())
    }

    /// A link is closed with a reset, upon which the node drops it. The wait is short, as a reset
    /// that the network has lost would keep the node out of use for minutes.
    async fn wait_until_dropped(
        &self,
        id: &str,
        connection: &mut Connection,
    ) -> std::io::Result<()> {
        let end = self.abandoned_until.get().unwrap_or(Instant::now() + ABANDONED_LINK_WAIT);
        self.abandoned_until.set(Some(end));
        while Instant::now() < end {
            let listing = connection.call(&["CLIENT", "LIST", "ID", id]).await?;
            if listing.is_error() {
                tokio::time::sleep_until(end).await;
            } else if listing.text().is_empty() {
                return Ok(());
            }
            sleep(ABANDONED_LINK_POLL).await;
        }
        tracing::warn!(
            "node {} refuses CLIENT KILL, so a write of unknown outcome may still run there",
            self.address
        );
        Ok(())
    }
}

pub struct Target {
    pub node: Rc<Node>,
    /// Each request must be preceded by ASKING.
    pub asking: bool,
}
