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
        self.send_until(PAYMENT.map(Command::new), relay, text)
    }

    fn send_until(
        &self,
        commands: impl IntoIterator<Item = Command>,
        relay: usize,
        text: &'static str,
    ) -> Client {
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
        client.send_all(commands);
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

/// It locks both slots at once, and publishes.
fn announced_payment() -> Command {
    let script = "redis.call('decrby', KEYS[1], 10) redis.call('publish', 'c', redis.call('incrby', KEYS[2], 10))";
    eval(script, "2 b a")
}

#[test]
fn a_script_that_publishes_takes_effect_once_wherever_its_proxy_stops() {
    // Before the primary's lock, before the other is confirmed, at the commit, and after it.
    for (relay, text) in
        [(0, "DUMP"), (1, " confirmed"), (0, "$6\r\ndecrby\r\n"), (1, "$6\r\nincrby\r\n")]
    {
        let scene = Scene::start();
        let mut subscriber = scene.other.client();
        subscriber.ok("SUBSCRIBE c");
        let mut client = scene.send_until([announced_payment()], relay, text);
        if text == "DUMP" {
            eventually("the other slot is locked without waiting for the primary", || {
                !scene.cluster.client(2).ok("KEYS __slotmux:atomic:*").items().is_empty()
            });
        }
        scene.victim.signal(libc::SIGSTOP);
        let mut other = scene.other.client();
        other.ok("INCRBY a 100");
        other.ok("DECRBY b 100");
        scene.relays[relay].resume();
        scene.victim.signal(libc::SIGCONT);
        assert!(client.reply().is_nil(), "{text}");
        assert_eq!(scene.balances(), ["110", "-110"], "{text}");
        other.ok("PUBLISH c end");
        let expected = [if text.contains("incrby") { "10" } else { "110" }, "end"];
        assert_eq!([(); 2].map(|()| subscriber.push().texts()[2].clone()), expected, "{text}");
        assert_nothing_is_left(&scene.cluster);
    }
}

/// Holds the commit of a script back until what it has written with `ARGV[1]` as a deadline has expired.
fn commit_late(scene: &Scene, script: &str) {
    let deadline = std::time::SystemTime::now() + std::time::Duration::from_secs(1);
    let millis = deadline.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis();
    let script = format!("redis.call('incr', KEYS[1]) {script}");
    let mut client =
        scene.send_until([eval(&script, &format!("2 b c {millis}"))], 0, "$4\r\nincr\r\n");
    eventually("the deadline has passed", || std::time::SystemTime::now() > deadline);
    scene.relays[0].resume();
    assert!(!client.reply().is_error());
}

#[test]
fn a_key_that_expires_before_the_commit_does_not_come_back() {
    let scene = Scene::start();
    commit_late(
        &scene,
        "redis.call('set', KEYS[2], 1, 'pxat', ARGV[1]) redis.call('incr', KEYS[2])",
    );
    assert_eq!(scene.other.client().call("EXISTS c"), 0);
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn a_field_that_expires_before_the_commit_does_not_come_back_on_newer_servers() {
    let scene = Scene::start();
    let script = "redis.call('hset', KEYS[2], 'x', 5, 'y', 5) redis.call('hpexpireat', KEYS[2], ARGV[1], 'fields', 1, 'x') \
        redis.call('hincrby', KEYS[2], 'x', 1)";
    commit_late(&scene, script);
    eventually("the field is gone", || scene.other.client().call("HKEYS c").texts() == ["y"]);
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
