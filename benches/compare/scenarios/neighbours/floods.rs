//! The kinds of flood. Keys tagged `{a}` are in the bystander's slot, and `{b}` on another master.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use slotmux::resp::RespWrite;

use super::generator::{Habit, Traffic};
use crate::scenarios::paced::Client;

const KEY: &str = "{a}flood";
const SETS: [&str; 2] = ["{a}set", "{b}set"];
const MIB: usize = 1 << 20;
const MANY: usize = 100_000;
const WAITERS: usize = 2000;

/// Settings of the servers, by name.
type Limits = &'static [(&'static str, &'static str)];

/// Undoes the limits of every flood.
pub const NO_LIMITS: Limits = &[
    ("maxmemory", "0"),
    ("maxmemory-policy", "noeviction"),
    ("client-output-buffer-limit", "normal 0 0 0"),
];
const OUTPUT_LIMIT: Limits = &[("client-output-buffer-limit", "normal 8mb 0 0")];
const LOW_MEMORY_LIMIT: &str = "clients: {memory_limit: 32mb}";

pub struct Flood {
    pub name: &'static str,
    pub title: &'static str,
    pub limits: Limits,
    /// YAML.
    pub proxy_config: &'static str,
    pub fill: fn(SocketAddr) -> io::Result<()>,
    pub traffic: fn() -> Traffic,
    /// How long the flood runs before the bystander starts.
    pub head_start: Duration,
    pub bystander_watches: bool,
}

const NONE: Flood = Flood {
    name: "none",
    title: "None",
    limits: &[],
    proxy_config: "{}",
    fill: |_| Ok(()),
    traffic: Traffic::default,
    head_start: Duration::ZERO,
    bystander_watches: false,
};

pub const ALL: &[Flood] = &[
    NONE,
    Flood { name: "ping", title: "Stream of PINGs", traffic: || stream(&["PING"]), ..NONE },
    Flood {
        name: "get",
        title: "Pipelined GETs",
        fill: |address| set_value(address, 64),
        traffic: || stream(&["GET", KEY]),
        ..NONE
    },
    Flood {
        name: "cached-get",
        title: "Cached GETs",
        proxy_config: "hot_keys: {mode: cache, always: ['*flood']}",
        fill: |address| set_value(address, 64),
        traffic: || stream(&["GET", KEY]),
        ..NONE
    },
    Flood {
        name: "large-get",
        title: "GETs of 1 MiB",
        proxy_config: LOW_MEMORY_LIMIT,
        fill: |address| set_value(address, MIB),
        traffic: || Traffic { depth: 64, ..repeated(&["GET", KEY]) },
        ..NONE
    },
    Flood {
        name: "sudden-get",
        title: "GETs of 1 MiB, on a busy link",
        proxy_config: LOW_MEMORY_LIMIT,
        fill: |address| set_value(address, MIB).and_then(|()| set_keys(address, 10_000, 16)),
        traffic: || Traffic { depth: 64, ..repeated(&["GET", KEY]) },
        ..NONE
    },
    Flood {
        name: "unread-get",
        title: "GETs of 1 MiB, unread",
        proxy_config: LOW_MEMORY_LIMIT,
        fill: |address| set_value(address, MIB),
        traffic: || Traffic { depth: 256, habit: Habit::ReadsLate, ..repeated(&["GET", KEY]) },
        ..NONE
    },
    Flood {
        name: "large-set",
        title: "SETs of 8 MiB",
        proxy_config: LOW_MEMORY_LIMIT,
        traffic: || Traffic { depth: 16, ..repeated(&["SET", KEY, &"v".repeat(8 * MIB)]) },
        ..NONE
    },
    Flood {
        name: "mget",
        title: "MGET of 100,000 keys",
        fill: |address| set_keys(address, MANY, 16),
        traffic: || repeated(&command("MGET", &names(MANY))),
        ..NONE
    },
    Flood {
        name: "subscriptions",
        title: "100,000 subscriptions, closed",
        traffic: subscriptions,
        ..NONE
    },
    Flood {
        name: "sintercard",
        title: "40 clients, SINTERCARD",
        limits: &[("maxmemory", "100mb"), ("maxmemory-policy", "allkeys-lru")],
        fill: fill_sets,
        traffic: || Traffic { clients: 40, ..repeated(&["SINTERCARD", "2", SETS[0], SETS[1]]) },
        ..NONE
    },
    Flood {
        name: "over-limit",
        title: "GET over the output limit",
        limits: OUTPUT_LIMIT,
        fill: |address| set_value(address, 10_000_000),
        traffic: || repeated(&["GET", KEY]),
        ..NONE
    },
    Flood {
        name: "readers",
        title: "200 readers of 200 kB",
        limits: OUTPUT_LIMIT,
        fill: |address| set_value(address, 200_000),
        traffic: || Traffic { clients: 200, ..repeated(&["GET", KEY]) },
        ..NONE
    },
    Flood {
        name: "waiters",
        title: "2,000 idle waiters",
        traffic: waiters,
        head_start: Duration::from_millis(500),
        bystander_watches: true,
        ..NONE
    },
];

/// One client that sends one request after another.
fn repeated(request: &[&str]) -> Traffic {
    Traffic { clients: 1, batch: encode(request), replies: 1, depth: 1, habit: Habit::Reads }
}

/// One client with so much in flight that the server always has more to read.
fn stream(request: &[&str]) -> Traffic {
    let replies = 10_000;
    Traffic { batch: encode(request).repeat(replies), replies, depth: 20, ..repeated(request) }
}

fn subscriptions() -> Traffic {
    let channels = names(MANY);
    let batch = channels.chunks(1000).flat_map(|it| encode(&command("SUBSCRIBE", it))).collect();
    Traffic { clients: 1, batch, replies: MANY, depth: 1, habit: Habit::Reconnects }
}

fn waiters() -> Traffic {
    let push = encode(&[&["LPUSH", KEY], &["job"; WAITERS][..]].concat());
    Traffic { clients: WAITERS, habit: Habit::WaitsFor(push), ..repeated(&["BRPOP", KEY, "0"]) }
}

fn set_value(address: SocketAddr, size: usize) -> io::Result<()> {
    Client::connect(address)?.pipeline([["SET", KEY, &"v".repeat(size)]]).map(drop)
}

fn set_keys(address: SocketAddr, count: usize, size: usize) -> io::Result<()> {
    let (mut client, value) = (Client::connect(address)?, "v".repeat(size));
    names(count)
        .chunks(1000)
        .try_for_each(|keys| client.pipeline(keys.iter().map(|key| ["SET", key, &value])).map(drop))
}

/// Two equal sets of 4 MB, and 10 MB of other keys that could be evicted.
fn fill_sets(address: SocketAddr) -> io::Result<()> {
    let (mut client, mut random) = (Client::connect(address)?, fastrand::Rng::with_seed(1));
    for _ in 0..40 {
        // Random, because a server compresses what it dumps.
        let members: Vec<String> =
            (0..1000).map(|_| (0..100).map(|_| random.alphanumeric()).collect()).collect();
        for set in SETS {
            client.pipeline(members.iter().map(|member| ["SADD", set, member]))?;
        }
    }
    set_keys(address, 10_000, 1000)
}

fn names(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("name:{n}")).collect()
}

fn command<'a>(name: &'a str, args: &'a [String]) -> Vec<&'a str> {
    [name].into_iter().chain(args.iter().map(String::as_str)).collect()
}

fn encode(request: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.put_strings(request);
    bytes
}
