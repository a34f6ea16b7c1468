//! Clients of two proxies that work on the same keys.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::*;

const ACCOUNTS: [&str; 3] = ["a", "b", "c"];

/// Moves one unit between two accounts, in one of four ways.
fn transfer(client: &mut Client, round: usize, way: usize) {
    let (from, to) = (ACCOUNTS[round % 3], ACCOUNTS[(round + 1 + way % 2) % 3]);
    let hidden = "redis.call('set', KEYS[1], redis.call('get', KEYS[1]) - 1) \
        redis.call('set', ARGV[1], redis.call('get', ARGV[1]) + 1)";
    match way {
        0 => drop(client.ok(eval(TRANSFER, &format!("2 {from} {to} 1")))),
        1 => drop(client.ok(eval(hidden, &format!("1 {from} {to}")))),
        2 => {
            let replies =
                client.pipeline(["MULTI", &format!("DECR {from}"), &format!("INCR {to}"), "EXEC"]);
            assert_eq!(replies[3].items().len(), 2);
        }
        _ => {
            client.ok(format!("WATCH {from} {to}"));
            let [left, right] =
                [from, to].map(|it| client.ok(["GET", it]).text().parse::<i64>().unwrap());
            let both = format!("MSET {from} {} {to} {}", left - 1, right + 1);
            assert!(!client.pipeline(["MULTI", &both, "EXEC"])[2].is_error());
        }
    }
}

fn total(client: &mut Client) -> i64 {
    client.ok("MGET a b c").texts().iter().map(|it| it.parse::<i64>().unwrap()).sum()
}

/// Runs transfers and reads of the total until `disturb` has returned.
fn bank(proxies: &[Proxy; 2], disturb: impl FnOnce()) {
    proxies[0].client().ok("MSET a 0 b 0 c 0");
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        for way in 0..6 {
            let mut client = proxies[way % 2].client();
            scope.spawn(move || {
                for round in (0..).take_while(|round| *round < 100 || !is_over.load(Relaxed)) {
                    match way {
                        0..4 => transfer(&mut client, round, way),
                        _ => assert_eq!(total(&mut client), 0),
                    }
                }
            });
        }
        disturb();
        is_over.store(true, Relaxed);
    });
    assert_eq!(total(&mut proxies[1].client()), 0);
}

#[test]
fn no_transfer_is_seen_half_done() {
    let cluster = Cluster::start();
    let proxies = fleet(&cluster);
    bank(&proxies, || {});
    assert!(proxies[0].metric("slotmux_atomic_waits_total", &[]) > 0.0);
    assert_nothing_is_left(&cluster);
}

#[test]
fn transfers_go_on_while_their_slots_migrate() {
    let cluster = Cluster::start();
    bank(&fleet(&cluster), || {
        for (round, key) in ACCOUNTS.into_iter().cycle().take(6).enumerate() {
            cluster.move_slot(slot_of(key), (cluster.owner_of_key(key) + 1 + round % 2) % 3);
        }
    });
    assert_nothing_is_left(&cluster);
}

#[test]
fn plain_commands_keep_their_order_and_are_not_lost_under_scripts() {
    let cluster = Cluster::start();
    let [first, second] = fleet(&cluster);
    // With an expiry the list is written back whole, which would undo a push under the lock.
    let script = "redis.call('rpush', KEYS[1], 's') redis.call('expire', KEYS[1], 999) redis.call('incr', KEYS[2])";
    let is_over = AtomicBool::new(false);
    let runs = thread::scope(|scope| {
        let scripts = scope.spawn(|| {
            let mut client = second.client();
            (0..)
                .take_while(|_| !is_over.load(Relaxed))
                .map(|_| client.ok(eval(script, "2 b a")))
                .count()
        });
        let mut client = first.client();
        for round in 0..150 {
            let replies = client.pipeline((0..10).map(|it| format!("RPUSH b {}", round * 10 + it)));
            assert!(!replies.iter().any(Value::is_error), "{replies:?}");
        }
        is_over.store(true, Relaxed);
        scripts.join().unwrap()
    });
    let list = first.client().ok("LRANGE b 0 -1").texts();
    assert_eq!(
        Vec::from_iter(list.iter().filter_map(|it| it.parse::<u32>().ok())),
        Vec::from_iter(0..1500)
    );
    assert_eq!(list.len(), 1500 + runs);
}
