//! The settings and their defaults. Fields are named as the keys in `docs/configuration.md`.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::{Address, ClientTls, ClusterTls, ListenAddress, Secret};
use crate::keyspace::Names;

const MB: usize = 1 << 20;
const GB: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub listen: Vec<ListenAddress>,
    pub admin: Option<SocketAddr>,
    pub admin_remote: AdminRemote,
    pub workers: usize,
    /// The longest time over which a busy worker gathers requests and replies.
    pub batch_interval: Duration,
    /// Time to finish requests after SIGTERM.
    pub drain: Duration,
    pub log: LogSettings,
    pub cluster: ClusterSettings,
    pub clients: ClientSettings,
    pub keyspace: KeyspaceSettings,
    pub hot_keys: HotKeySettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: vec![ListenAddress::Tcp((Ipv4Addr::LOCALHOST, 6379).into())],
            admin: Some((Ipv4Addr::LOCALHOST, 9379).into()),
            admin_remote: AdminRemote::Probes,
            workers: automatic_workers(),
            batch_interval: Duration::from_micros(200),
            drain: Duration::from_secs(10),
            log: LogSettings::default(),
            cluster: ClusterSettings::default(),
            clients: ClientSettings::default(),
            keyspace: KeyspaceSettings::default(),
            hot_keys: HotKeySettings::default(),
        }
    }
}

/// The CPUs that the process may use, capped because each worker has its own node connections.
pub(super) fn automatic_workers() -> usize {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(8))
}

/// What the admin port shows to other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdminRemote {
    /// Probes and metrics, which hold no key names.
    Probes,
    All,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LogSettings {
    pub level: tracing::Level,
    pub format: LogFormat,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { level: tracing::Level::INFO, format: LogFormat::Text }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterSettings {
    pub seeds: Vec<Address>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub tls: Option<ClusterTls>,
    pub read_from: ReadFrom,
    /// A node that owes replies and is silent this long is dropped.
    pub timeout: Duration,
    /// How long a request that has not run waits for its slot.
    pub hold: Duration,
    /// The interval between routine reads of the topology.
    pub refresh: Duration,
    /// The interval between polls of the nodes' health. Zero turns them off.
    pub health_poll: Duration,
    /// Connections per node and worker that are lent to blocking commands and WATCH.
    pub max_leases: usize,
    /// From the address that a node announces to the one that reaches it.
    pub address_map: HashMap<Address, Address>,
}

impl Default for ClusterSettings {
    fn default() -> Self {
        Self {
            seeds: Vec::new(),
            username: None,
            password: None,
            tls: None,
            read_from: ReadFrom::Master,
            timeout: Duration::from_secs(15),
            hold: Duration::from_secs(30),
            refresh: Duration::from_secs(10),
            health_poll: Duration::from_secs(5),
            max_leases: 1024,
            address_map: HashMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadFrom {
    Master,
    Replica,
    Any,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClientSettings {
    pub password: Option<Secret>,
    pub auth: AuthMode,
    pub tls: Option<ClientTls>,
    pub protected_mode: bool,
    pub allow_admin: bool,
    /// Commands, subcommands and ACL categories that are refused, in lower case.
    pub deny: Vec<String>,
    pub max: usize,
    /// Zero means never.
    pub idle_timeout: Duration,
    /// Unread reply bytes of one client.
    pub buffer_limit: usize,
    /// A client over `buffer_limit` that moves no byte for this long is dropped.
    pub stall_timeout: Duration,
    /// Unprocessed request bytes of one client.
    pub query_limit: usize,
    /// Buffered bytes of all clients together.
    pub memory_limit: usize,
    /// Permission bits of Unix sockets.
    pub socket_mode: u32,
    pub slowlog_threshold: Duration,
    pub slowlog_length: usize,
}

impl Default for ClientSettings {
    fn default() -> Self {
        Self {
            password: None,
            auth: AuthMode::Local,
            tls: None,
            protected_mode: true,
            allow_admin: false,
            deny: Vec::new(),
            max: 10_000,
            idle_timeout: Duration::ZERO,
            buffer_limit: 64 * MB,
            stall_timeout: Duration::from_secs(60),
            query_limit: GB,
            memory_limit: 2 * GB,
            socket_mode: 0o660,
            slowlog_threshold: Duration::from_millis(10),
            slowlog_length: 128,
        }
    }
}

/// Who checks a client's AUTH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthMode {
    Local,
    Cluster,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeyspaceSettings {
    pub cross_slot: CrossSlot,
    pub databases: u32,
    /// Built from the `pins` key.
    pub names: Names,
    /// Bytes that one emulated command may copy between slots.
    pub gather_limit: usize,
    /// Globs, in lower case, for the module commands that cover the whole cluster by themselves.
    pub module_commands: Vec<Vec<u8>>,
}

impl Default for KeyspaceSettings {
    fn default() -> Self {
        Self {
            cross_slot: CrossSlot::Emulate,
            databases: 16,
            names: Names::default(),
            gather_limit: 64 * MB,
            module_commands: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrossSlot {
    Emulate,
    Refuse,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HotKeySettings {
    pub mode: HotKeyMode,
    /// Reads per second of one key through this proxy.
    pub threshold: u32,
    /// Globs that count as hot from their first read.
    pub always: Vec<Vec<u8>>,
    /// Globs that are always read from their owner.
    pub never: Vec<Vec<u8>>,
    /// `None` is one copy on each other master, up to 16.
    pub copies: Option<usize>,
    pub max_staleness: Duration,
    pub max_value: usize,
    /// The budget of the whole process, not of each worker.
    pub cache_size: usize,
}

impl Default for HotKeySettings {
    fn default() -> Self {
        Self {
            mode: HotKeyMode::Detect,
            threshold: 1000,
            always: Vec::new(),
            never: Vec::new(),
            copies: None,
            max_staleness: Duration::from_secs(1),
            max_value: MB,
            cache_size: 64 * MB,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HotKeyMode {
    Off,
    Detect,
    Copies,
    Cache,
}
