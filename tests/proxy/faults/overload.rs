//! Clients and nodes that are slower than their counterparts.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

const MIB: usize = 1 << 20;

fn mib(proxy: &Proxy, measure: &str) -> usize {
    proxy.memory(measure) as usize / MIB
}

#[track_caller]
fn assert_peak_below(proxy: &Proxy, limit: usize) {
    let peak = mib(proxy, "VmHWM");
    assert!(peak < limit, "the proxy took {peak} MiB");
}

#[track_caller]
fn wait_until_memory_returns(proxy: &Proxy, idle: usize) {
    eventually("the memory is given back", || mib(proxy, "VmRSS") < idle + 16);
}

fn store(cluster: &Cluster, size: usize) -> Vec<u8> {
    let value = vec![b'x'; size];
    cluster.client_for("a").ok(Command::new("SET a").arg(&value));
    value
}

/// Waits until a count has stood still for half a second.
fn settled(mut count: impl FnMut() -> u64) -> u64 {
    wait_for("the count stands still", || {
        let before = count();
        thread::sleep(Duration::from_millis(500));
        (before > 0 && count() == before).then_some(before)
    })
}

fn wait_until_dropped(proxy: &Proxy, clients_left: u64) {
    proxy.wait_for_metric("slotmux_client_connections", &[], clients_left);
}

#[test]
fn unread_replies_pause_a_client_and_lose_nothing() {
    let cluster = Cluster::start();
    let (value, proxy) = (store(&cluster, MIB), Proxy::start(&cluster));
    let (mut client, idle) = (proxy.client(), mib(&proxy, "VmRSS"));
    client.send_all(["GET a"; 1500]);
    assert!(settled(|| cluster.calls("get")) < 200);
    assert_eq!(proxy.client().call("STRLEN a"), MIB as i64, "the node's connection is free");
    (0..1500).for_each(|_| assert!(client.reply().bytes() == value));
    assert_peak_below(&proxy, 200);
    wait_until_memory_returns(&proxy, idle);
}

#[test]
fn small_replies_earn_no_credit_for_large_ones() {
    let cluster = Cluster::start();
    let (_, proxy) = (store(&cluster, MIB), Proxy::start(&cluster));
    let mut client = proxy.client();
    // One of these shows that the node is near, even on a busy machine.
    (0..500).for_each(|_| drop(client.ok("STRLEN a")));
    client.pipeline(["STRLEN a"; 5000]);
    client.send_all(["GET a"; 1500]);
    settled(|| cluster.calls("get"));
    assert_peak_below(&proxy, 200);
}

#[test]
fn a_client_that_reads_nothing_is_dropped_and_its_memory_returns() {
    let cluster = Cluster::start();
    store(&cluster, 10 * MIB);
    let proxy = Proxy::with_config(&cluster, "clients: {stall_timeout: 1s}");
    let (mut glutton, mut bystander, idle) = (proxy.client(), proxy.client(), mib(&proxy, "VmRSS"));
    assert_eq!(bystander.call("INCR {a}count"), 1);
    wait_until_dropped(&proxy, 2);
    glutton.send_all(["GET a"; 500]);
    wait_until_dropped(&proxy, 1);
    assert_eq!(bystander.call("INCR {a}count"), 2);
    assert_peak_below(&proxy, 500);
    wait_until_memory_returns(&proxy, idle);
}

#[test]
fn a_slow_reader_of_a_value_above_the_limit_is_not_dropped() {
    let cluster = Cluster::start();
    let value = store(&cluster, 48 * MIB);
    let proxy = Proxy::with_config(&cluster, "clients: {buffer_limit: 1mb, stall_timeout: 2s}");
    let mut socket = TcpStream::connect(proxy.address()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(b"GET a\r\nPING\r\n").unwrap();
    let expected = [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n+PONG\r\n"].concat();
    for part in expected.chunks(MIB) {
        let mut received = vec![0; part.len()];
        socket.read_exact(&mut received).unwrap();
        assert!(received == part);
        thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn a_pipeline_that_is_written_whole_before_any_reading_does_not_deadlock() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {buffer_limit: 1mb}");
    let (mut client, idle) = (proxy.client(), mib(&proxy, "VmRSS"));
    let value = |n: usize| format!("{n:010}").repeat(1000);
    client.send_all((0..10_000).map(|n| format!("GETSET a {}", value(n))));
    assert!(client.reply().is_nil());
    (0..9_999).for_each(|n| assert!(client.reply() == value(n)));
    wait_until_memory_returns(&proxy, idle);
}

#[test]
fn all_clients_together_stay_near_the_memory_limit() {
    let cluster = Cluster::start();
    let value = store(&cluster, MIB / 4);
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 64mb}");
    let mut clients: Vec<_> = (0..20).map(|_| proxy.client()).collect();
    clients.iter_mut().for_each(|client| _ = client.send_all(["GET a"; 200]));
    settled(|| cluster.calls("get"));
    assert!(proxy.client().call("GET a").bytes() == value, "a client that reads is still served");
    assert_peak_below(&proxy, 300);
}

/// Writes the requests from another thread, and checks that each is answered with OK.
fn pipe(proxy: &Proxy, count: usize, value: &str) {
    const BATCH: usize = 1000;
    let batch: Vec<_> =
        (0..BATCH).flat_map(|n| Command::from(["SET", &n.to_string(), value]).encode()).collect();
    let mut socket = &TcpStream::connect(proxy.address()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || (0..count / BATCH).for_each(|_| socket.write_all(&batch).unwrap()));
        let (expected, mut replies) = (b"+OK\r\n".repeat(BATCH), [0; 5 * BATCH]);
        for _ in 0..count / BATCH {
            socket.read_exact(&mut replies).unwrap();
            assert!(replies[..] == expected, "{:?}", Escaped(&replies));
        }
    });
}

fn assert_throttled(count: usize, value: &str) {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    relay.slow_down(Duration::from_millis(2));
    let proxy = Proxy::start(&cluster);
    pipe(&proxy, count, value);
    assert_eq!(cluster.calls("set"), count as u64);
    assert_peak_below(&proxy, 100);
}

#[test]
fn a_slow_shard_throttles_a_sender_of_large_values() {
    assert_throttled(30_000, &"x".repeat(10_000));
}

#[test]
#[ignore = "takes half a minute"]
fn a_slow_shard_throttles_a_million_sets() {
    assert_throttled(1_000_000, "x");
}

#[test]
fn requests_that_wait_for_a_dead_node_are_bounded_in_bytes() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 1h}");
    kill_unused(&cluster, &proxy, 2);
    let mut socket = TcpStream::connect(proxy.address()).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let request = Command::new("SET a").arg(vec![b'x'; MIB]).encode();
    let accepted = (0..500).take_while(|_| socket.write_all(&request).is_ok()).count();
    assert!(accepted < 100, "the proxy took in {accepted} MiB");
    assert_peak_below(&proxy, 150);
}
