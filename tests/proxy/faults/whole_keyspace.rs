//! SCAN, KEYS and the flushes while masters are replaced and slots move.

use std::collections::BTreeSet;

use super::*;

fn fill(client: &mut Client, prefix: &str, count: usize) -> BTreeSet<String> {
    let keys: BTreeSet<String> = (0..count).map(|n| format!("{prefix}{n}")).collect();
    client.ok(Command::new("MSET").args(keys.iter().flat_map(|key| [key, key])));
    keys
}

/// An iteration in progress. Its cursor is its whole state, so a copy can be resumed too.
#[derive(Clone, Default)]
struct Scan {
    cursor: u64,
    found: BTreeSet<String>,
}

impl Scan {
    /// One iteration as it is after each page but the last, so several times within every shard.
    fn stopped_at_every_page(client: &mut Client) -> Vec<Self> {
        let mut scan = Self::default();
        let stops = std::iter::from_fn(|| scan.advance(client).then(|| scan.clone()));
        let stops: Vec<_> = stops.take(1000).collect();
        assert!((9..1000).contains(&stops.len()), "{} pages", stops.len());
        stops
    }

    /// Returns whether there is more.
    fn advance(&mut self, client: &mut Client) -> bool {
        let reply = client.ok(format!("SCAN {} COUNT 50", self.cursor));
        self.cursor = reply.items()[0].text().parse().unwrap();
        self.found.extend(reply.items()[1].texts());
        self.cursor != 0
    }

    /// All that the iteration has found when it ends.
    #[track_caller]
    fn resume(&self, client: &mut Client) -> BTreeSet<String> {
        let mut scan = self.clone();
        assert!((0..1000).any(|_| !scan.advance(client)), "the iteration does not end");
        scan.found
    }
}

#[track_caller]
fn assert_none_is_missed(scans: &[Scan], proxy: &Proxy, keys: &BTreeSet<String>) {
    let mut client = proxy.client();
    for (page, scan) in scans.iter().enumerate() {
        let found = scan.resume(&mut client);
        let missed: Vec<_> = keys.difference(&found).collect();
        assert!(missed.is_empty(), "resumed after page {page}, it missed {missed:?}");
    }
}

/// `replace` has node 4 take over from node 1.
fn scan_across_a_failover(plan: ClusterPlan, replace: impl FnOnce(&Cluster)) {
    let cluster = Cluster::with_plan(plan);
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    let keys = fill(&mut proxy.client(), "key:", 1000);
    wait_until_healthy(&cluster);
    let scans = Scan::stopped_at_every_page(&mut proxy.client());
    let held = BTreeSet::from_iter(cluster.client(1).ok("KEYS key:*").texts());
    let is_in_the_shard = |it: &&Scan| !held.is_disjoint(&it.found) && !held.is_subset(&it.found);
    let (inside, outside): (Vec<_>, Vec<_>) = scans.iter().partition(is_in_the_shard);
    assert!(!inside.is_empty());
    // The first to be resumed meets a proxy that has yet to learn of the change.
    let scans: Vec<_> = inside.into_iter().rev().chain(outside).cloned().collect();

    replace(&cluster);
    assert_none_is_missed(&scans, &proxy, &keys);
    assert_eq!(cluster.owner_of_key("c"), 4);
}

#[test]
fn a_scan_misses_no_key_across_a_planned_failover() {
    let plan = ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() };
    scan_across_a_failover(plan, |cluster| cluster.failover(4));
}

#[test]
fn a_scan_misses_no_key_when_its_master_dies() {
    scan_across_a_failover(replicated(&[]), |cluster| cluster.server(1).kill());
}

#[test]
fn a_scan_misses_no_key_that_stayed_when_a_shard_is_added() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    let keys = fill(&mut proxy.client(), "key:", 1000);
    let scans = Scan::stopped_at_every_page(&mut proxy.client());

    let newcomer = cluster.add_shard();
    let moved: BTreeSet<_> = keys.iter().step_by(20).map(slot_of).collect();
    cluster.move_slots(moved.iter().copied(), newcomer);
    let stayed = keys.iter().filter(|key| !moved.contains(&slot_of(key))).cloned().collect();
    assert_none_is_missed(&scans, &proxy, &stayed);
    assert_eq!(Scan::default().resume(&mut proxy.client()), keys);
}

/// The names on the masters that end like those of [`fill`] with the prefix `TAG key:`.
fn stored(cluster: &Cluster) -> Vec<String> {
    let on = |node| cluster.client(node).ok("KEYS *}key:*").texts();
    cluster.masters().into_iter().flat_map(on).collect()
}

fn sorted(reply: Value) -> Vec<String> {
    let mut keys = reply.texts();
    keys.sort();
    keys
}

#[test]
fn keys_and_flushdb_cover_both_halves_of_a_migrating_slot() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients = [0, 1].map(|database| {
        let mut client = proxy.client();
        client.ok(format!("SELECT {database}"));
        let keys = [fill(&mut client, "{a}key:", 20), fill(&mut client, "{b}key:", 5)];
        (client, Vec::from_iter(keys.into_iter().flatten()))
    });
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(cluster.client(2).ok("KEYS *{a}key:1*").texts());
    assert_eq!(cluster.client(0).ok("KEYS *{a}key:*").items().len(), 2 * 11);

    for (database, (client, keys)) in clients.iter_mut().enumerate() {
        assert_eq!(sorted(client.ok("KEYS *")), *keys, "database {database}");
        assert_eq!(client.call("FLUSHDB"), "OK");
        assert_eq!(client.ok("KEYS *").texts(), [""; 0]);
        assert_eq!(stored(&cluster).len(), [25, 0][database]);
    }
}

/// Keys leave node 2 for node 0 after the one has run its part of `command`, and before the other
/// has. That part is `sent`. `check` gets the cluster, the reply, and the keys that there were.
fn move_keys_during(command: &str, sent: &str, check: impl Fn(&Cluster, Value, Vec<String>)) {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 1h, timeout: 1h}");
    let mut client = proxy.client();
    // The slot of `{d}` changes hands meanwhile. That of `{a}` is migrating before and after.
    for (tag, is_handed_over) in [("{d}", true), ("{a}", false)] {
        assert_eq!(cluster.owner_of_key(tag), 2);
        let mut keys = fill(&mut client, &format!("{tag}key:"), 20);
        let moving = keys.clone();
        keys.extend(fill(&mut client, "{b}key:", 5));
        let migration = (!is_handed_over).then(|| cluster.begin_migration(slot_of(tag), 0));

        let request = format!("\n{}\r", sent.to_uppercase());
        relay.stall_if(move |traffic| traffic.contains(&request));
        let earlier = cluster.calls_on(0, sent);
        client.send(command);
        eventually("the target has done its part", || cluster.calls_on(0, sent) > earlier);
        match migration {
            Some(mut migration) => migration.migrate_keys(&moving),
            None => cluster.move_slot(slot_of(tag), 0),
        }
        relay.resume();
        check(&cluster, client.reply(), Vec::from_iter(keys));
        client.ok(Command::new("UNLINK").args(moving));
    }
}

#[test]
fn keys_lists_once_what_moves_during_it() {
    move_keys_during("KEYS *", "keys", |_, reply, keys| assert_eq!(sorted(reply), keys));
}

#[test]
fn a_flush_removes_what_moves_during_it() {
    for (flush, sent) in [("FLUSHDB", "scan"), ("FLUSHALL", "flushall")] {
        move_keys_during(flush, sent, |cluster, reply, _| {
            assert_eq!(reply, "OK");
            assert_eq!(stored(cluster), [""; 0], "{flush}");
        });
    }
}
