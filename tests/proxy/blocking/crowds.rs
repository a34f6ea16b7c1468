//! More waiters than leases.

use std::io::{BufReader, Write};
use std::net::TcpStream;

use super::*;

const FEW_LEASES: &str = "cluster: {max_leases: 4, hold: 2s}\nkeyspace: {cross_slot: refuse}";

/// Each has begun to wait before the next one arrives.
fn line_up<T>(proxy: &Proxy, count: usize, start: impl Fn(usize) -> T) -> Vec<T> {
    let mut observer = proxy.client();
    // Needed only with cluster users.
    observer.call("AUTH default any");
    let mut blocked = || observer.ok("INFO clients").field("blocked_clients").unwrap();
    let join = |number| {
        let client = start(number);
        let expected = (number + 1).to_string();
        eventually("it waits", || (0..50).any(|_| blocked() == expected));
        client
    };
    (0..count).map(join).collect()
}

fn waiting(mut client: Client, wait: &str) -> Client {
    client.send(wait);
    client
}

/// Takes one file descriptor, where a `Client` takes two.
fn waiting_cheaply(proxy: &Proxy, wait: &str) -> BufReader<TcpStream> {
    let mut socket = TcpStream::connect(proxy.address()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket
        .write_all(&[Command::new("PING").encode(), Command::new(wait).encode()].concat())
        .unwrap();
    let mut replies = BufReader::new(socket);
    // Its worker has come to it, so a client of another worker cannot get ahead.
    assert_eq!(Value::read(&mut replies).unwrap(), "PONG");
    replies
}

fn others_are_served(proxy: &Proxy) {
    let mut client = proxy.client();
    assert_eq!(client.call("WATCH {q}w"), "OK");
    assert_eq!(client.pipeline(["MULTI", "RPUSH {q}w x", "EXEC"])[2].items().len(), 1);
    assert_eq!(client.call("WAIT 0 0"), 0);
    assert_eq!(client.call("BLPOP {q}w 0").texts(), ["{q}w", "x"]);
}

fn one_key_is_served_in_order(config: &str, count: usize) {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).config(config).workers(2).start();
    let mut waiters = line_up(&proxy, count, |_| waiting_cheaply(&proxy, "BLPOP {q}jobs 0"));
    others_are_served(&proxy);
    proxy.client().ok(Command::new("RPUSH {q}jobs").args((0..count).map(|it| it.to_string())));
    for (number, waiter) in waiters.iter_mut().enumerate() {
        assert_eq!(Value::read(waiter).unwrap().texts()[1], number.to_string());
    }
    assert!(cluster.calls("llen") < 10 * count as u64);
}

fn own_keys_are_served_with_few_polls(config: &str, count: usize) {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).config(config).workers(2).start();
    let mut waiters =
        line_up(&proxy, count, |it| waiting_cheaply(&proxy, &format!("BRPOP {{q}}{it} 0")));
    others_are_served(&proxy);
    proxy.client().pipeline((0..count).map(|it| format!("RPUSH {{q}}{it} {it}")));
    for (number, waiter) in waiters.iter_mut().enumerate() {
        assert_eq!(Value::read(waiter).unwrap().texts()[1], number.to_string());
    }
    assert!(cluster.calls("llen") < 10 * count as u64);
}

#[test]
fn waiters_past_the_leases_are_served_in_order() {
    one_key_is_served_in_order(FEW_LEASES, 40);
}

#[test]
fn waiters_past_the_leases_are_served_from_their_own_keys() {
    own_keys_are_served_with_few_polls(FEW_LEASES, 40);
}

#[test]
#[ignore = "opens 10,000 connections"]
fn ten_thousand_waiters_are_served() {
    one_key_is_served_in_order("clients: {max: 11000}", 10_000);
    own_keys_are_served_with_few_polls("clients: {max: 11000}", 10_000);
}

#[test]
fn every_wait_is_answered_without_a_lease_as_a_server_would() {
    let both = Differential::with_config(FEW_LEASES);
    let mut watchers = [(); 4].map(|()| both.proxy.client());
    watchers.iter_mut().for_each(|watcher| drop(watcher.ok("WATCH {q}w")));
    let (list, sorted, stream) = ("RPUSH {q}a x y z", "ZADD {q}a 1.5 x 2 y", "XADD {q}a 1-1 f v");
    for (protocol, db) in Protocol::BOTH.into_iter().zip(["SELECT 0", "SELECT 1"]) {
        let [mut waiter, mut other] = [(); 2].map(|()| both.connect(protocol));
        waiter.check(db);
        other.check(db);
        for (wait, fill) in [
            ("BLPOP {q}a #", list),
            ("BLPOP {q}b {q}a #", list),
            ("BRPOP {q}b {q}a #", list),
            ("BLMPOP # 2 {q}b {q}a RIGHT COUNT 2", list),
            ("BLMOVE {q}a {q}b RIGHT LEFT #", list),
            ("BRPOPLPUSH {q}a {q}b #", list),
            ("BZPOPMIN {q}a #", sorted),
            ("BZPOPMIN {q}b {q}a #", sorted),
            ("BZPOPMAX {q}b {q}a #", sorted),
            ("BZMPOP # 2 {q}b {q}a MAX COUNT 2", sorted),
            ("XREAD BLOCK # STREAMS {q}b {q}a 0 0", stream),
            ("XREADGROUP GROUP g me BLOCK # STREAMS {q}a >", stream),
        ] {
            if fill == stream {
                other.check("XGROUP CREATE {q}a g $ MKSTREAM");
            }
            waiter.check(wait.replace('#', if fill == stream { "1" } else { "0.001" }));
            let wait = wait.replace('#', "0");
            waiter.send(wait.as_str());
            eventually("it waits", || blocked_on(both.proxy.client()) == 1);
            other.check(fill);
            assert!(!waiter.check_reply_to(wait.as_str()).is_error(), "{wait}");
            other.check_script("EXISTS {q}a\nEXISTS {q}b\nDEL {q}a {q}b\nSET {q}a text");
            assert!(waiter.check(wait.as_str()).is_error(), "{wait}");
            other.check("DEL {q}a");
        }
    }
    assert_eq!(both.proxy.metric("slotmux_cross_slot_waiters", &[]), 0.0);
}

#[test]
fn newcomers_do_not_pass_those_in_line() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {max_leases: 1, hold: 1s}");
    let mut newcomer = proxy.client();
    newcomer.ok("XGROUP CREATE s g $ MKSTREAM");
    for (wait, look, fill, brief) in [
        ("BLPOP a 0", "llen", "RPUSH a x", "BLPOP a 0.001"),
        (
            "XREADGROUP GROUP g old COUNT 1 BLOCK 0 STREAMS s >",
            "xlen",
            "XADD s * f v",
            "XREADGROUP GROUP g new BLOCK 1 STREAMS s >",
        ),
    ] {
        let mut waiters = line_up(&proxy, 3, |_| waiting(proxy.client(), wait));
        eventually("the first has looked", || cluster.calls(look) > 0);
        for waiter in &mut waiters {
            assert!(waiter.is_silent_for(Duration::from_millis(200)));
            assert!(newcomer.pipeline([fill, brief])[1].is_nil(), "{wait}");
            assert!(!waiter.reply().items().is_empty(), "{wait}");
        }
    }
}

#[test]
fn a_user_who_may_run_only_the_blocking_form_shares_a_wait() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER worker on >secret ~* +blpop");
    let config = "cluster: {max_leases: 2, hold: 1s}\nclients: {auth: cluster}";
    let proxy = Proxy::with_config(&cluster, config);
    let mut waiters = line_up(&proxy, 4, |_| {
        let mut client = proxy.client();
        client.ok("AUTH worker secret");
        waiting(client, "BLPOP a 0")
    });
    assert!(waiters[3].is_silent_for(Duration::from_millis(1200)));
    cluster.client_for("a").ok("RPUSH a 0 1 2 3");
    for (number, waiter) in waiters.iter_mut().enumerate() {
        assert_eq!(waiter.reply().texts(), ["a", &number.to_string()]);
    }
}

#[test]
fn clients_that_wait_for_replicas_leave_a_lease_to_watch() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {max_leases: 8}");
    let _waiters = line_up(&proxy, 12, |_| {
        let mut client = proxy.client();
        client.ok("INCR a");
        waiting(client, "WAIT 1 0")
    });
    wait_until_blocked(&cluster, 2, 7);
    assert_eq!(proxy.client().call("WATCH a"), "OK");
}
