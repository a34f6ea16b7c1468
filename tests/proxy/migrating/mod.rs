//! `slotmux remap`, `slotmux import`, and proxies whose `keyspace` settings differ.

mod import;
mod native_databases;
mod other_proxies;
mod remap;

use crate::support::*;

const NO_PINS: &str = "keyspace: {pins: []}";
const PINS: &str = "keyspace: {pins: [{name: jobs, prefixes: ['job:']}, {name: q, database: 2}]}";

fn launcher(cluster: &Cluster, settings: &str, args: &[&str]) -> Launcher {
    Launcher::new().args(args).seed(cluster.address(0)).config(settings)
}

/// Runs a subcommand that must end with this exit code, and returns its output.
#[track_caller]
fn run(cluster: &Cluster, settings: &str, args: &[&str], code: i32) -> String {
    let run = launcher(cluster, settings, args).run();
    assert_eq!(run.wait_for_exit().code(), Some(code));
    run.output()
}

/// Every name on the masters, sorted, bar the list of proxies' settings.
pub fn stored_names(cluster: &Cluster) -> Vec<String> {
    let names = cluster.masters().into_iter().flat_map(|node| {
        let names = cluster.client(node).ok("KEYS *");
        names.items().iter().map(|name| name.bytes().escape_ascii().to_string()).collect::<Vec<_>>()
    });
    let mut names: Vec<_> = names.filter(|name| !name.starts_with("__slotmux:keyspace:")).collect();
    names.sort();
    names
}

/// Commands that make one key of each type and encoding, with names that start with `job:`.
pub fn samples() -> Vec<Command> {
    let many = || (0..1200).map(|n| format!("member-{n}"));
    vec![
        Command::new("SET").arg(b"job:\xff\r\n{").arg(b"\x00\xfe"),
        Command::new("SET job:expiring soon EX 5000"),
        Command::new("RPUSH job:list").args(many()),
        Command::new("SADD job:set").args(many()),
        Command::new("HSET job:hash").args(many()),
        Command::new("HSET job:small a 1"),
        Command::new("ZADD job:zset 1.5 a 2 b"),
        Command::new("XADD job:stream 1-1 a b"),
        Command::new("XGROUP CREATE job:stream workers 0"),
    ]
}
const SAMPLE_KEYS: usize = 8;

/// Checks that the client sees what [`samples`] makes on a standalone server.
#[track_caller]
pub fn assert_has_samples(client: &mut Client) {
    let server = Server::start(&[]).unwrap();
    let mut oracle = Client::of_server(&server);
    oracle.pipeline(samples());
    let ordered = [
        Command::new("GET").arg(b"job:\xff\r\n{"),
        Command::new("LRANGE job:list 0 -1"),
        Command::new("TTL job:list"),
        Command::new("HGETALL job:small"),
        Command::new("ZRANGE job:zset 0 -1 WITHSCORES"),
        Command::new("XRANGE job:stream - +"),
        Command::new("XPENDING job:stream workers"),
    ];
    assert_eq!(client.pipeline(&ordered), oracle.pipeline(&ordered));
    let unordered = |client: &mut Client| {
        let (mut set, mut hash) =
            (client.ok("SMEMBERS job:set").texts(), client.ok("HGETALL job:hash").pairs());
        set.sort();
        hash.sort();
        (set, hash)
    };
    assert_eq!(unordered(client), unordered(&mut oracle));
    let left = client.ok("TTL job:expiring").integer();
    assert!((4000..=5000).contains(&left), "{left}");
}
