//! What gathers and moves of large values take of the nodes' memory, and of the proxy's.

use std::thread;

use super::assert_nothing_is_left;
use crate::support::*;

const MIB: usize = 1 << 20;

/// Bytes that a dump cannot compress.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}

/// Makes a set of about `size` bytes, which has the member `common`.
fn fill(cluster: &Cluster, key: &str, size: usize) {
    let members = (0..size / 4096).map(|_| noise(4000));
    cluster.client_for(key).ok(Command::from(["SADD", key, "common"]).args(members));
}

fn number(cluster: &Cluster, node: usize, name: &str) -> usize {
    cluster.client(node).ok("INFO").field(name).unwrap().parse().unwrap()
}

fn evictions(cluster: &Cluster) -> usize {
    (0..3).map(|node| number(cluster, node, "evicted_keys")).sum()
}

/// Makes the node a cache that has so many bytes free.
fn leave_free(cluster: &Cluster, node: usize, bytes: usize) {
    let limit = number(cluster, node, "used_memory") + bytes;
    cluster.client(node).ok(format!("CONFIG SET maxmemory-policy allkeys-lru maxmemory {limit}"));
}

/// Sends each command on a connection of its own, all before any reply is read.
fn together(proxies: &[Proxy], commands: impl Iterator<Item = String>) -> Vec<Value> {
    let send = |(command, proxy): (String, &Proxy)| {
        let mut client = proxy.client();
        client.send(command);
        client
    };
    let clients: Vec<_> = commands.zip(proxies.iter().cycle()).map(send).collect();
    thread::scope(|scope| {
        let readers =
            Vec::from_iter(clients.into_iter().map(|mut it| scope.spawn(move || it.reply())));
        readers.into_iter().map(|reader| reader.join().unwrap()).collect()
    })
}

#[test]
fn many_large_gathers_through_two_proxies_evict_nothing() {
    for rights in ["+memory", "-memory"] {
        let cluster = Cluster::start();
        cluster.on_every_node(&format!("ACL SETUSER default {rights}")[..]);
        ["a", "b"].iter().for_each(|key| fill(&cluster, key, 4 * MIB));
        (0..3).for_each(|node| leave_free(&cluster, node, 60 * MIB));
        let proxies = [(); 2].map(|()| Proxy::launcher(&cluster).workers(2).start());
        let commands = (0..40).map(|it| match it % 4 {
            0 | 1 => "SINTERCARD 2 a b".into(),
            _ => format!("SINTERSTORE {{c}}{it} a b"),
        });
        assert_eq!(together(&proxies, commands), [1; 40], "{rights}");
        assert_eq!(evictions(&cluster), 0, "{rights}");
    }
}

#[test]
fn gathers_and_moves_keep_within_the_proxys_memory_limit() {
    let cluster = Cluster::start();
    ["a", "b"].iter().for_each(|key| fill(&cluster, key, 2 * MIB));
    let value = noise(2 * MIB);
    for it in 0..15 {
        let mut node = cluster.client_for("a");
        node.ok(Command::new(&format!("SET {{a}}key{it}")).arg(&value));
        node.ok(Command::new(&format!("RPUSH {{a}}list{}", it.min(5))).arg(&value));
    }
    let proxies =
        [Proxy::launcher(&cluster).config("clients: {memory_limit: 16mb}").workers(2).start()];
    let idle = proxies[0].memory("RssAnon");
    let commands = (0..15).flat_map(|it| {
        let lmove = format!("LMOVE {{a}}list{} {{c}}list LEFT LEFT", it.min(5));
        ["SINTERCARD 2 a b".into(), format!("RENAME {{a}}key{it} {{b}}key{it}"), lmove]
    });
    for replies in together(&proxies, commands).chunks(3) {
        assert_eq!(replies[0], 1);
        assert_eq!(replies[1], "OK");
        assert!(replies[2].bytes() == value);
    }
    let peak = (proxies[0].memory("VmHWM") - proxies[0].memory("RssFile") - idle) as usize;
    assert!(peak <= 34 * MIB, "the proxy took {} MiB", peak / MIB);
    assert_eq!(cluster.client_for("c").call("LLEN {c}list"), 15);
    assert!(cluster.client_for("b").call("GET {b}key14").bytes() == value);
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_full_cache_serves_small_commands_and_is_spared_large_ones() {
    let cluster = Cluster::start();
    for (key, size) in [("b", 3 * MIB), ("a", 2 * MIB), ("c", 2 * MIB), ("{b}small", 0)] {
        fill(&cluster, key, size);
    }
    cluster.client_for("a").ok(Command::new("RPUSH {a}list").arg(noise(3 * MIB)));
    cluster.client_for("a").ok("SADD {a}small common");
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    leave_free(&cluster, 0, 5 * MIB);
    assert_eq!(client.call("SINTERCARD 3 a b c"), 1, "another master is the home");

    leave_free(&cluster, 0, MIB);
    for command in [
        "SUNIONSTORE {b}new a c",
        "COPY a {b}new",
        "RENAME a {b}new",
        "LMOVE {a}list {b}new LEFT LEFT",
    ] {
        let reply = client.call(command);
        assert!(reply.error().contains("raise its maxmemory"), "{command}: {reply:?}");
    }
    assert_eq!(client.pipeline(["EXISTS a {a}list", "EXISTS {b}new"]), [2, 0]);
    let small =
        ["SINTERCARD 2 b {a}small", "SINTERSTORE {b}new {a}small b", "COPY {a}small {b}copy"];
    let restores = cluster.calls("restore");
    assert_eq!(client.pipeline(small), [1; 3]);
    assert_eq!(cluster.calls("restore"), restores + 3);
    assert_eq!(evictions(&cluster), 0);
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_dump_over_the_output_limit_ends_no_shared_link() {
    let cluster = Cluster::start();
    ["a", "b"].iter().for_each(|key| fill(&cluster, key, 3 * MIB));
    cluster.client_for("a").ok(Command::new("RPUSH {a}list").arg(noise(3 * MIB)));
    cluster.on_every_node(["CONFIG", "SET", "client-output-buffer-limit", "normal 2mb 0 0"]);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let connections = |marks: &[&str]| -> Vec<String> {
        let listing = [0, 2].map(|node| cluster.client(node).ok("CLIENT LIST").text()).concat();
        let lines = listing.lines().filter(|line| marks.iter().any(|mark| line.contains(mark)));
        lines.map(|line| line.split(' ').take(2).collect()).collect()
    };
    let mut shared = Vec::new();
    // The proxy's own commands share the links, and may come last.
    eventually("both links are found", || {
        client.pipeline(["GET {a}count", "GET {b}count", "INCR {a}count", "INCR {b}count"]);
        shared = connections(&["cmd=incr", "cmd=get "]);
        connections(&["cmd=incr"]).len() == 2
    });
    for command in ["SINTERCARD 2 a b", "COPY a c", "RENAME a c", "LMOVE {a}list c LEFT LEFT"] {
        let reply = client.call(command);
        assert!(reply.error().contains("client-output-buffer-limit"), "{command}: {reply:?}");
    }
    let now = connections(&["id="]);
    assert!(shared.iter().all(|link| now.contains(link)));
    assert_eq!(client.pipeline(["EXISTS a {a}list", "EXISTS c"]), [2, 0]);
    assert_nothing_is_left(&cluster);
}

#[test]
fn small_commands_pass_large_ones_that_wait_and_those_end_by_the_hold() {
    let cluster = Cluster::start();
    fill(&cluster, "a", 2 * MIB);
    fill(&cluster, "{c}small", 0);
    leave_free(&cluster, 0, 30 * MIB);
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 1s, timeout: 20s}");
    let (mut first, mut second) = (proxy.client(), proxy.client());
    cluster.client(0).ok("CLIENT PAUSE 10000 WRITE");
    first.send("COPY a {b}1");
    eventually("the first has its dump", || cluster.calls("dump") == 1);
    let reply = second.call("COPY a {b}2");
    assert!(reply.error().contains("the memory of node"), "{reply:?}");
    assert_eq!(second.call("SINTERSTORE {a}new {c}small"), 1);
    cluster.client(0).ok("CLIENT UNPAUSE");
    assert_eq!(first.reply(), 1);
}

#[test]
fn proxies_take_turns_where_a_node_has_room_for_one() {
    let cluster = Cluster::start();
    ["a", "c"].iter().for_each(|key| fill(&cluster, key, 4 * MIB));
    leave_free(&cluster, 0, 12 * MIB);
    let proxies = [(); 3].map(|()| Proxy::start(&cluster));
    let commands =
        (0..12).map(|it| format!("SINTERSTORE {{b}}{it} {{b}}none {}", ["a", "c"][it % 2]));
    assert_eq!(together(&proxies, commands), [0; 12]);
    assert_eq!(evictions(&cluster), 0);
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_command_that_waits_for_a_migration_holds_no_room() {
    let cluster = Cluster::start();
    fill(&cluster, "a", 2 * MIB);
    leave_free(&cluster, 2, 10 * MIB);
    let proxy = Proxy::start(&cluster);
    let migration = cluster.begin_migration(slot_of("b"), 1);
    let mut held = proxy.client();
    held.send("COPY a b");
    eventually("the copy is held", || proxy.metric("slotmux_held_requests", &[]) > 0.0);
    assert_eq!(proxy.client().call("COPY a c"), 1);
    assert_eq!(cluster.calls("dump"), 1);
    migration.finish();
    assert_eq!(held.reply(), 1);
}
