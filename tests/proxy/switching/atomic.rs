//! Switches beside transactions on atomic keys.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::round_trip::Stopper;
use super::*;

const ATOMIC: &str = "keyspace: {atomic: all}";
const WITH_PIN: &str = "keyspace: {atomic: all, pins: [{name: jobs, prefixes: ['job:']}]}";

/// Moves units from `b` to `a` in one of three ways, and returns how many.
fn pay_until(stop: &AtomicBool, mut client: Client, way: usize) -> i64 {
    let script = "return redis.call('decr', KEYS[1]) + redis.call('incr', ARGV[1])";
    let digest = client.ok(["SCRIPT", "LOAD", script]).text();
    let mut count = 0;
    while !stop.load(Relaxed) {
        if way == 0 {
            assert_eq!(client.call(format!("EVALSHA {digest} 1 b a")), 0);
        } else {
            let start = if way == 1 { "PING" } else { "WATCH c d" };
            let exec = client.pipeline([start, "MULTI", "DECR b", "INCR a", "EXEC"]).remove(4);
            if exec.is_nil() {
                continue;
            }
            assert_eq!(exec.items().iter().map(Value::integer).sum::<i64>(), 0);
        }
        count += 1;
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    count
}

#[test]
fn transfers_stay_whole_through_three_switches() {
    let (stage, stop) = (Stage::new(), &AtomicBool::new(false));
    let proxies = [(); 2].map(|()| stage.proxy(ATOMIC));
    proxies.iter().for_each(|it| it.wait_for_metric("slotmux_atomic_in_force", &[], 1));
    let paid: i64 = std::thread::scope(|scope| {
        let stopper = Stopper(stop);
        let payers = [0, 1, 2].map(|way| {
            let client = proxies[way % 2].client();
            scope.spawn(move || pay_until(stop, client, way))
        });
        stage.switch_with(stage.import(ATOMIC));
        stage.switch_with(stage.follow(WITH_PIN, &["remap"]));
        stage.switch_with(stage.export());
        drop(stopper);
        payers.into_iter().map(|payer| payer.join().unwrap()).sum()
    });
    let mut source = Client::of_server(&stage.source);
    assert_eq!(source.ok("MGET a b").texts(), [paid.to_string(), (-paid).to_string()]);
    assert!(proxies[1].metric("slotmux_atomic_transactions_total", &[]) > 0.0);
}

#[test]
fn a_switch_does_not_take_half_of_a_transaction() {
    let stage = Stage::new();
    let (proxy, mut node) = (stage.cluster_proxy(ATOMIC), stage.cluster.client_for("b"));
    proxy.client().ok("MSET a 0 b -10");
    let follower = stage.export();
    // What a proxy leaves that dies right after its commit, in the stored format.
    let (claim, slot) = (format!("1 {:032x} {}", 7, slot_of("b")), slot_of("a"));
    let record =
        |key| Command::new("HSET").arg(slotmux::keyspace::own_key(slot_of(key), "atomic", b""));
    let token = format!("{claim} 1");
    let part = format!("*1\r\n*4\r\n:{slot}\r\n${}\r\n{token}\r\n:1\r\n", token.len());
    stage.cluster.client_for("a").ok(record("a").args(["holder", &token, "since", "0"]));
    node.ok(record("b")
        .arg(&claim)
        .arg([part.as_bytes(), &Command::new("INCRBY a 10").encode()].concat()));

    assert_says(&stage.switch(&[], 1), "a transaction unfinished");
    assert_eq!(proxy.client().call("GET a"), "10");
    eventually("the record is gone", || node.ok("KEYS __slotmux:atomic:*").items().is_empty());
    stage.switch_with(follower);
    assert_eq!(Client::of_server(&stage.source).ok("MGET a b").texts(), ["10", "-10"]);
}

#[test]
fn the_setting_can_be_turned_on_in_the_middle_of_a_switch() {
    let stage = Stage::new();
    let proxies = [(); 2].map(|()| stage.proxy(""));
    let (writers, follower) = (writers::Writers::start(&proxies), stage.import(""));
    let switch = stage.start_switch(&[]);
    for proxy in &proxies {
        std::fs::write(proxy.config_path(), format!("{QUICK}{ATOMIC}")).unwrap();
        proxy.signal(libc::SIGHUP);
    }
    assert!(switch.wait_for_exit().success(), "{}", switch.output());
    assert!(follower.wait_for_exit().success());
    for proxy in &proxies {
        proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
        assert_eq!(proxy.client().call(["EVAL", "return #KEYS", "2", "a", "b"]), 2);
    }
    writers.finish_without_errors(&proxies);
}
