//! Commands on a whole database while its slots move.

use std::collections::BTreeSet;
use std::thread;

use super::counting::{databases, fill};
use super::places::*;
use crate::support::*;

/// A whole iteration. `between` runs after each page.
pub fn scan(
    client: &mut Client,
    options: &str,
    mut between: impl FnMut(usize),
) -> BTreeSet<String> {
    let (mut cursor, mut keys) = (0, BTreeSet::new());
    for page in 0..1000 {
        let reply = client.ok(format!("SCAN {cursor} {options}"));
        keys.extend(reply.items()[1].texts());
        cursor = reply.items()[0].text().parse::<u64>().unwrap();
        assert!(cursor < 1 << 53);
        if cursor == 0 {
            return keys;
        }
        between(page);
    }
    panic!("the iteration does not end");
}

/// Checks each command that reads the whole of the client's database, which is the only one in use.
#[track_caller]
pub fn assert_size(client: &mut Client, database: u32, size: usize) {
    assert_eq!(client.call("DBSIZE"), size as i64);
    assert_eq!(client.ok("KEYS *").items().len(), size);
    assert_eq!(scan(client, "COUNT 200", drop).len(), size);
    assert_eq!(client.ok("RANDOMKEY").is_nil(), size == 0);
    let line = Vec::from_iter((size > 0).then(|| format!("db{database}:keys={size},expires=0")));
    assert_eq!(databases(&client.ok("INFO keyspace")), line);
    assert_eq!(databases(&client.ok("INFO")), line);
}

/// The master that a scan begins with, and the one that it ends with.
fn first_and_last(cluster: &Cluster) -> (usize, usize) {
    let mut masters = cluster.masters();
    masters.sort_by_key(|node| cluster.node_id(*node));
    (masters[0], masters[2])
}

fn scan_while_a_slot_moves_behind_it(is_finished: bool, is_listing_denied: bool) {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let proxy = Proxy::start(&cluster);
    let mut client = client_in(&proxy, 1);
    let (first, last) = first_and_last(&cluster);
    let tag = ["{b}", "{c}", "{a}"][last];
    fill(&mut client, "key:", 900);
    fill(&mut client, tag, 30);
    client.ok(format!("SADD {tag}set x"));
    let mut has_moved = false;
    let held = BTreeSet::from_iter(cluster.client(first).ok("KEYS *key:*").texts()).len();
    let found = scan(&mut client, "COUNT 50 TYPE string", |page| {
        // By now it is in the second master.
        if page == held / 50 + 2 {
            has_moved = true;
            let mut migration = cluster.begin_migration(slot_of(tag), first);
            migration.migrate_keys(cluster.client(last).ok(format!("KEYS *{tag}*")).texts());
            if is_finished {
                migration.finish();
            }
            if is_listing_denied {
                fill(&mut proxy.client(), "too many for one page:", 10_000);
                cluster.on_every_node("ACL SETUSER default -cluster|getkeysinslot");
            }
        }
    });
    assert!(has_moved);
    assert_eq!(found.len(), 930);
}

#[test]
fn a_scan_finds_the_keys_of_a_slot_that_moves_to_a_master_it_has_passed() {
    scan_while_a_slot_moves_behind_it(true, false);
    scan_while_a_slot_moves_behind_it(false, false);
}

#[test]
fn a_scan_does_so_too_where_slots_cannot_be_listed() {
    scan_while_a_slot_moves_behind_it(true, true);
}

#[test]
fn a_scan_ends_although_a_slot_moves_after_every_page() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    fill(&mut client, "key:", 11_000);
    let found = scan(&mut client, "COUNT 1500", |page| {
        assert!(page < 30, "the iteration does not end");
        let slot = slot_of(format!("key:{page}"));
        cluster.move_slot(slot, (cluster.owner(slot) + 1) % 3);
    });
    assert_eq!(found.len(), 11_000);
}

#[test]
#[ignore = "needs the previous release"]
fn a_scan_of_the_previous_release_is_started_over() {
    let cluster = Cluster::start();
    let (old, new) =
        (Launcher::released().seed(cluster.address(0)).start(), Proxy::start(&cluster));
    fill(&mut old.client(), "key:", 900);
    let mut cursor = old.client().ok("SCAN 0 COUNT 100").items()[0].text();
    let (mut client, mut found) = (new.client(), BTreeSet::new());
    while cursor != "0" {
        let reply = client.ok(["SCAN", &cursor]);
        found.extend(reply.items()[1].texts());
        cursor = reply.items()[0].text();
    }
    assert_eq!(found.len(), 900);
}

/// Runs the commands again and again while `shift` moves a slot round the masters.
fn check_while_a_slot_circles(shift: impl Fn(&Cluster, u16, usize) + Sync) {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut client = client_in(&proxy, 1);
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            for to in 0..6 {
                shift(&cluster, slot_of("a"), to % 3);
            }
        });
        for flush in ["FLUSHDB", "FLUSHALL"].iter().cycle() {
            fill(&mut client, "{a}", 300);
            fill(&mut client, "key:", 100);
            (0..5).for_each(|_| assert_size(&mut client, 1, 400));
            client.ok(*flush);
            assert_size(&mut client, 1, 0);
            if mover.is_finished() {
                break;
            }
        }
    });
}

#[test]
fn every_answer_is_right_while_a_slot_moves_key_by_key() {
    check_while_a_slot_circles(Cluster::move_slot);
}

#[test]
#[ignore = "needs Redis 8.4 or Valkey 9"]
fn every_answer_is_right_while_a_slot_moves_atomically_on_newer_servers() {
    check_while_a_slot_circles(Cluster::move_slot_atomically);
}

#[test]
#[ignore = "needs Redis 8.4 or Valkey 9"]
fn keys_that_an_atomic_migration_has_copied_count_once_on_newer_servers() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    fill(&mut client, "{a}", 9000);
    fill(&mut client, "{b}", 2500);
    client.pipeline((0..9000).step_by(3).map(|n| format!("EXPIRE {{a}}{n} 1000")));
    cluster.on_every_node("CONFIG SET rdb-key-save-delay 2000 repl-diskless-sync-delay 0");
    let (slot, target) = (slot_of("a"), cluster.node_id(0));
    if cluster.is_valkey() {
        cluster
            .client(2)
            .ok(format!("CLUSTER MIGRATESLOTS SLOTSRANGE {slot} {slot} NODE {target}"));
    } else {
        cluster.client(0).ok(format!("CLUSTER MIGRATION IMPORT {slot} {slot}"));
    }
    eventually("the target has copies", || {
        // Redis shows them in the one, and Valkey in the other.
        let line = cluster.client(0).ok("INFO keyspace").field("db0").unwrap();
        line["keys=".len()..].split(',').next().unwrap().parse::<u32>().unwrap() > 2550
            || cluster.client(0).ok(format!("CLUSTER COUNTKEYSINSLOT {slot}")).integer() > 0
    });
    assert_eq!(client.call("DBSIZE"), 11_500);
    assert_eq!(databases(&client.ok("INFO keyspace")), ["db0:keys=11500,expires=3000"]);
    assert_eq!(client.ok("KEYS *").items().len(), 11_500);
    client.ok("FLUSHDB");
    assert_size(&mut client, 0, 0);
}

#[test]
fn keys_that_a_cancelled_migration_left_behind_are_not_counted() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    fill(&mut client, "{a}", 5);
    cluster.begin_migration(slot_of("a"), 0).migrate_keys(["{a}0"]);
    assert_size(&mut client, 0, 5);
    for node in [0, 2] {
        cluster.client(node).ok(format!("CLUSTER SETSLOT {} STABLE", slot_of("a")));
    }
    assert_eq!(client.call("DBSIZE"), 4);
    assert_eq!(client.ok("KEYS *").items().len(), 4);
}
