//! The settings and their defaults. Fields are named as the keys in `docs/configuration.md`.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::ValueEnum;

use super::server::ServerUrl;
use super::{Address, ClientTls, ClusterTls, ListenAddress, Secret};
use crate::keyspace::{Coverage, Layout, Names};

const MB: usize = 1 << 20;
const GB: usize = 1 << 30;

/// Declares a struct whose fields are public, each with its default.
macro_rules! section {
    ($name:ident { $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}

section!(Settings {
    listen: Vec<ListenAddress> = vec![ListenAddress::Tcp((Ipv4Addr::LOCALHOST, 6379).into())],
    admin: Option<SocketAddr> = Some((Ipv4Addr::LOCALHOST, 9379).into()),
    admin_remote: AdminRemote = AdminRemote::Probes,
    workers: usize = automatic_workers(),
    /// The longest time over which a busy worker gathers requests and replies.
    batch_interval: Duration = Duration::from_micros(200),
    /// Time to finish requests after SIGTERM.
    drain: Duration = Duration::from_secs(10),
    /// The standalone server that clients are served from until the switch.
    source: Option<ServerUrl> = None,
    source_password_file: Option<Secret> = None,
    source_ca_file: Option<std::path::PathBuf> = None,
    log: LogSettings = LogSettings::default(),
    cluster: ClusterSettings = ClusterSettings::default(),
    clients: ClientSettings = ClientSettings::default(),
    keyspace: KeyspaceSettings = KeyspaceSettings::default(),
    hot_keys: HotKeySettings = HotKeySettings::default(),
    in_force: InForce = InForce::default(),
});

// What the fleet has decided. No key sets it, and a reload keeps it.
section!(InForce {
    /// The standalone server that clients are served from, if it is not the cluster.
    server: Option<ServerUrl> = None,
    /// Counts this proxy's switches. Nothing that was prepared before one may run after it.
    switches: u64 = 0,
    /// Counts the fleet's switches that have left a layout, and so have voided SCAN cursors.
    renamings: u64 = 0,
    /// The layout that a follower is copying to.
    upcoming: Option<Layout> = None,
    atomic: Atomic = Atomic::default(),
});

// How far `keyspace.atomic` has come in the fleet.
section!(Atomic {
    /// Some proxy has the setting for these keys, so commands on them heed locks.
    guarded: Coverage = Coverage::default(),
    /// Every proxy has it for these, so transactions can rely on their locks.
    agreed: Coverage = Coverage::default(),
    /// What this proxy tells the others that it has.
    announced: Coverage = Coverage::default(),
    /// Why some guarded keys are not agreed on.
    obstacle: Option<String> = None,
});

impl Atomic {
    /// For a proxy whose setting is `own`, and which has served nothing yet.
    pub fn at_start(own: &Coverage) -> Self {
        Self { guarded: own.clone(), announced: own.clone(), ..Self::default() }
    }
}

impl KeyspaceSettings {
    pub fn layout(&self) -> Layout {
        Layout { databases: self.databases, names: self.names.clone() }
    }

    pub fn set_layout(&mut self, layout: Layout) {
        Layout { databases: self.databases, names: self.names } = layout;
    }
}

/// The CPUs that the process may use, capped because each worker has its own node connections.
pub(super) fn automatic_workers() -> usize {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(8))
}

/// What the admin port shows to other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum AdminRemote {
    /// Probes and metrics, which hold no key names.
    Probes,
    All,
}

section!(LogSettings {
    level: tracing::Level = tracing::Level::INFO,
    format: LogFormat = LogFormat::Text,
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

section!(ClusterSettings {
    /// The only seed is a standalone server, which counts as a cluster of one node. No key sets it.
    is_standalone: bool = false,
    seeds: Vec<Address> = Vec::new(),
    username: Option<String> = None,
    password: Option<Secret> = None,
    tls: Option<ClusterTls> = None,
    read_from: ReadFrom = ReadFrom::Master,
    /// The proxy's own availability zone, for `read_from: nearest`.
    zone: Option<String> = None,
    /// A node that owes replies and is silent this long is dropped.
    timeout: Duration = Duration::from_secs(15),
    /// How long a request that has not run waits for its slot.
    hold: Duration = Duration::from_secs(30),
    /// The interval between routine reads of the topology.
    refresh: Duration = Duration::from_secs(10),
    /// The interval between polls of the nodes' health. Zero turns them off.
    health_poll: Duration = Duration::from_secs(5),
    /// Connections per node and worker that are lent to blocking commands and WATCH.
    max_leases: usize = 1024,
    /// From the address that a node announces to the one that reaches it.
    address_map: HashMap<Address, Address> = HashMap::new(),
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ReadFrom {
    Master,
    Replica,
    Any,
    Nearest,
}

section!(ClientSettings {
    password: Option<Secret> = None,
    auth: AuthMode = AuthMode::Local,
    tls: Option<ClientTls> = None,
    protected_mode: bool = true,
    allow_admin: bool = false,
    /// Commands, subcommands and ACL categories that are refused, in lower case.
    deny: Vec<String> = Vec::new(),
    /// The master name under which the proxy answers as a Sentinel.
    sentinel: Option<String> = None,
    max: usize = 10_000,
    /// Zero means never.
    idle_timeout: Duration = Duration::ZERO,
    /// Unread reply bytes of one client.
    buffer_limit: usize = 64 * MB,
    /// A client over `buffer_limit` that moves no byte for this long is dropped.
    stall_timeout: Duration = Duration::from_secs(60),
    /// Unprocessed request bytes of one client.
    query_limit: usize = GB,
    /// Buffered bytes of all clients together.
    memory_limit: usize = 2 * GB,
    /// Permission bits of Unix sockets.
    socket_mode: u32 = 0o660,
    slowlog_threshold: Duration = Duration::from_millis(10),
    slowlog_length: usize = 128,
});

/// Who checks a client's AUTH.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum AuthMode {
    Local,
    Cluster,
}

section!(KeyspaceSettings {
    cross_slot: CrossSlot = CrossSlot::Emulate,
    databases: u32 = 16,
    /// Built from the `pins` key.
    names: Names = Names::default(),
    /// Requests go by `in_force.atomic` instead.
    atomic: Coverage = Coverage::default(),
    /// Bytes that one emulated command may copy between slots.
    gather_limit: usize = 64 * MB,
    /// Globs, in lower case, for the module commands that cover the whole cluster by themselves.
    module_commands: Vec<Vec<u8>> = Vec::new(),
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum CrossSlot {
    Emulate,
    Refuse,
}

section!(HotKeySettings {
    mode: HotKeyMode = HotKeyMode::Detect,
    /// Reads per second of one key through this proxy.
    threshold: u32 = 1000,
    /// Requests per second of one key through all proxies, if there are several.
    fleet_threshold: u32 = 5000,
    /// Whether the increments of a hot key, and its identical reads, go as one command.
    combine: bool = false,
    /// Globs that count as hot from their first read.
    always: Vec<Vec<u8>> = Vec::new(),
    /// Globs that are always read from their owner.
    never: Vec<Vec<u8>> = Vec::new(),
    /// `None` is one copy on each other master, up to 16.
    copies: Option<usize> = None,
    max_staleness: Duration = Duration::from_secs(1),
    max_value: usize = MB,
    /// The budget of the whole process, not of each worker.
    cache_size: usize = 64 * MB,
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HotKeyMode {
    Off,
    Detect,
    Copies,
    Cache,
}
