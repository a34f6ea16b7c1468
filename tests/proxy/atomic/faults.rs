//! A proxy that dies, freezes or loses a connection in the middle of a transaction.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::*;

const PAYMENT: [&str; 4] = ["MULTI", "DECRBY b 10", "INCRBY a 10", "EXEC"];

struct Scene {
    victim: Proxy,
    other: Proxy,
    /// In front of the node of `b`, where the commit happens, and of that of `a`.
    relays: [Relay; 2],
    cluster: Cluster,
}

impl Scene {
    fn start() -> Self {
        let cluster = Cluster::start();
        let relays = [0, 2].map(|node| cluster.put_behind_relay(node));
        let [victim, other] = fleet(&cluster);
        victim.client().ok("MSET a 0 b 0");
        Self { victim, other, relays, cluster }
    }

    /// Sends the payment, and returns once its first request with this text is held back.
    fn pay_until(&self, relay: usize, text: &'static str) -> Client {
        let held = Arc::new(AtomicUsize::new(0));
        let connection = held.clone();
        self.relays[relay].stall_if(move |traffic| {
            let own = traffic.opening.as_ptr().addr();
            traffic.contains(text)
                && connection
                    .compare_exchange(0, own, SeqCst, SeqCst)
                    .err()
                    .is_none_or(|it| it == own)
        });
        let mut client = self.victim.client();
        client.send_all(PAYMENT);
        eventually("the request is held", || held.load(SeqCst) != 0);
        client
    }

    fn balances(&self) -> Vec<String> {
        // One at a time, and the later slot first.
        let mut client = self.other.client();
        vec![client.ok("GET a").text(), client.ok("GET b").text()]
    }
}

#[test]
fn a_dead_proxy_s_transaction_takes_effect_whole_or_not_at_all() {
    for (relay, text, expected) in
        [(1, "atomic", ["0", "0"]), (0, "DECRBY", ["0", "0"]), (1, "INCRBY", ["10", "-10"])]
    {
        let scene = Scene::start();
        let _client = scene.pay_until(relay, text);
        scene.victim.kill();
        assert_eq!(scene.balances(), expected, "{text}");
        // The dead proxy's request arrives after all.
        scene.relays[relay].resume();
        scene.other.client().ok("MSET c 1 d 1");
        assert_eq!(scene.balances(), expected, "{text}");
        assert!(scene.other.metric("slotmux_atomic_rescues_total", &[]) >= 1.0);
        assert_nothing_is_left(&scene.cluster);
    }
}

#[test]
fn a_frozen_proxy_cannot_write_once_it_has_been_overtaken() {
    let scene = Scene::start();
    let mut client = scene.pay_until(0, "DECRBY");
    scene.victim.signal(libc::SIGSTOP);
    scene.other.client().ok("MSET a 100 b 100");
    scene.relays[0].resume();
    assert_eq!(scene.balances(), ["100", "100"]);
    scene.victim.signal(libc::SIGCONT);
    let replies = client.replies(4).pop().unwrap();
    assert!(replies.items()[0] == 90 && replies.items()[1] == 110, "{replies:?}");
    assert_eq!(scene.balances(), ["110", "90"]);
    assert_nothing_is_left(&scene.cluster);
}

#[test]
fn a_lost_reply_does_not_make_a_script_run_twice() {
    let scene = Scene::start();
    let mut client = scene.victim.client();
    client.ok(eval(TRANSFER, "2 b a 0"));
    for (relay, text, total) in [(0, "$6\r\ndecrby\r\n", 10), (1, "$6\r\nincrby\r\n", 20)] {
        scene.relays[relay].drop_reply_to(text);
        assert_eq!(client.call(eval(TRANSFER, "2 b a 10")), total);
        assert_eq!(scene.balances(), [total.to_string(), (-total).to_string()]);
    }
    assert_nothing_is_left(&scene.cluster);
}

#[test]
fn a_part_runs_on_a_node_that_has_filled_up_since_the_commit() {
    let scene = Scene::start();
    let mut client = scene.pay_until(1, "INCRBY");
    scene.cluster.client(2).ok("CONFIG SET maxmemory 1");
    scene.relays[1].resume();
    assert_eq!(client.replies(4)[3].items()[1], 10);
    assert_eq!(scene.balances(), ["10", "-10"]);
}

#[test]
fn a_lock_moves_with_its_slot() {
    let scene = Scene::start();
    let _client = scene.pay_until(1, "INCRBY");
    scene.victim.kill();
    scene.cluster.move_slots([slot_of("a"), slot_of("b")], 1);
    assert_eq!(scene.balances(), ["10", "-10"]);
    assert_nothing_is_left(&scene.cluster);
}

#[test]
fn other_slots_do_not_wait_for_a_transaction() {
    let scene = Scene::start();
    let _client = scene.pay_until(1, "INCRBY");
    let mut client = scene.other.client();
    client.ok(eval(TRANSFER, "2 c d 1"));
    assert_eq!(client.call("GET b"), "-10");
    assert_eq!(scene.other.metric("slotmux_atomic_waits_total", &[]), 0.0);
}

#[test]
fn keys_wait_while_their_slot_migrates() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok("MSET a 1 {a}2 2 b 3");
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["a"]);
    client.send_all(["INCR a".into(), eval("return redis.call('mget', 'a', '{a}2', 'b')", "0")]);
    eventually("the command meets the migration", || {
        proxy.metric("slotmux_redirects_total", &[]) > 0.0
    });
    migration.finish();
    assert_eq!(client.reply(), 2);
    assert_eq!(client.reply().texts(), ["2", "2", "3"]);
}
