//! DBSIZE and INFO keyspace, when the nodes' own count is not the answer.

use super::places::*;
use crate::support::*;

pub fn fill(client: &mut Client, prefix: &str, count: usize) {
    for start in (0..count).step_by(10_000) {
        let numbers = start..count.min(start + 10_000);
        client
            .ok(Command::new("MSET")
                .args(numbers.flat_map(|n| [format!("{prefix}{n}"), "x".into()])));
    }
}

/// Each database's line, up to its `avg_ttl`.
pub fn databases(info: &Value) -> Vec<String> {
    let text = info.text();
    let lines = text.lines().filter(|line| line.starts_with("db"));
    lines.filter_map(|line| Some(line.split_once(",avg_ttl")?.0.into())).collect()
}

#[test]
fn a_small_database_is_counted_beside_large_ones() {
    let cluster = Cluster::start();
    let proxies = [(); 2].map(|()| Proxy::launcher(&cluster).config(PINS).workers(2).start());
    let sizes = [(0, 30_000), (1, 9_000), (2, 2_500), (5, 10)];
    let mut expected = Vec::new();
    for (database, size) in sizes {
        fill(&mut client_in(&proxies[0], database), "job:", 7);
        fill(&mut client_in(&proxies[0], database), "key:", size - 7);
        expected.push(format!("db{database}:keys={size},expires=0"));
        assert_eq!(databases(&proxies[1].client().ok("INFO")), expected);
    }
    cluster.client_for("a").ok("SET __slotmux:across:{a}left x");
    for (database, size) in sizes.into_iter().chain([(6, 0)]) {
        assert_eq!(client_in(&proxies[1], database).call("DBSIZE"), size as i64);
    }
    client_in(&proxies[0], 5).ok("FLUSHDB");
    assert_eq!(databases(&proxies[1].client().ok("INFO keyspace")), expected[..3]);
    assert_eq!(cluster.calls("keys"), 0);
}

#[test]
fn each_database_has_its_own_count_of_keys_that_expire() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp2);
    for (database, size, expiring) in [(0, 300, 20), (1, 90, 90), (2, 50, 0), (3, 40, 7)] {
        for client in [&mut pair.proxied, &mut pair.oracle] {
            client.ok(format!("SELECT {database}"));
            fill(client, "key:", size);
            client.pipeline((0..expiring).map(|n| format!("EXPIRE key:{n} 1000")));
        }
        // The first count is one that does not look at expiry.
        pair.check("DBSIZE");
        for command in ["INFO", "INFO keyspace"] {
            assert_eq!(databases(&pair.proxied.ok(command)), databases(&pair.oracle.ok(command)));
        }
    }
}

#[test]
fn a_count_is_reused_until_the_data_changes() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    fill(&mut client, "key:", 3000);
    client.ok("SET a 1");
    client.ok("INFO");
    // The proxy itself writes to node 0 now and then.
    let scans = cluster.calls_on(2, "scan");
    client.pipeline(["INFO", "DBSIZE", "INFO keyspace"].repeat(5));
    assert_eq!(cluster.calls_on(2, "scan"), scans);

    // The node has as many keys as before.
    let other = Proxy::start(&cluster);
    other.client().ok("MOVE a 7");
    let expected = ["db0:keys=3000,expires=0", "db7:keys=1,expires=0"];
    assert_eq!(databases(&client.ok("INFO")), expected);
    assert_eq!(client.call("DBSIZE"), 3000);
}

#[test]
fn clients_that_ask_together_share_a_count() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    fill(&mut proxy.client(), "{a}", 20_000);
    let mut clients = Vec::from_iter((0..40).map(|_| client_in(&proxy, 1)));
    for client in &mut clients {
        client.send_all(["SET {a}x 1", "DBSIZE"]);
    }
    for client in &mut clients {
        assert_eq!(client.replies(2)[1], 1);
    }
    let pages = cluster.calls_on(2, "scan");
    assert!((20..20 * 20).contains(&pages), "{pages} pages");
}

#[test]
#[ignore = "slow: has over a million keys scanned"]
fn plain_info_counts_only_so_much_and_then_states_its_age() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    fill(&mut client, "{a}", 200_000);
    let mut added = 0;
    let old = (0..100).find_map(|_| {
        added += 1;
        client.ok(format!("SET {{a}}new{added} x"));
        let info = client.ok("INFO");
        info.field("slotmux_keyspace_age_seconds").map(|_| info)
    });
    assert_eq!(databases(&old.unwrap()), [format!("db0:keys={},expires=0", 200_000 + added)]);
    client_in(&proxy, 9).ok("SET a 1");
    assert_eq!(databases(&client.ok("INFO"))[1], "db9:keys=1,expires=0");
    client.ok("MOVE {a}1 10");
    assert_eq!(databases(&client.ok("INFO keyspace"))[2], "db10:keys=1,expires=0");

    let mut other = client_in(&proxy, 11);
    let is_old = (0..100).any(|number| {
        client.ok(format!("SET {{a}}newer{number} x"));
        client.ok("INFO").field("slotmux_keyspace_age_seconds").is_some()
    });
    assert!(is_old);
    let scans = cluster.calls("scan");
    other.pipeline(["SET gone 1", "DEL gone"]);
    assert_eq!(databases(&client.ok("INFO")).len(), 3);
    other.pipeline(["SET a 1 EX 1000", "MSET b 1 c 1", "SELECT 12", "MULTI", "INCR a", "EXEC"]);
    client.ok("MOVE {a}2 13");
    assert_eq!(
        databases(&client.ok("INFO"))[3..],
        ["db11:keys=3,expires=1", "db12:keys=1,expires=0", "db13:keys=1,expires=0"]
    );
    assert_eq!(cluster.calls("scan"), scans);
    client_in(&proxy, 14).ok(["EVAL", "redis.call('set', KEYS[1] .. 'x', 1)", "1", "{a}"]);
    assert_eq!(databases(&client.ok("INFO"))[6], "db14:keys=1,expires=0");
}

#[test]
fn a_single_database_is_counted_without_a_scan() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {databases: 1}");
    let mut client = proxy.client();
    fill(&mut client, "key:", 15_000);
    client.pipeline(["EXPIRE key:1 1000", "SCRIPT LOAD return", "WAIT 0 0"]);
    let scans = cluster.calls("scan");
    assert_eq!(client.call("DBSIZE"), 15_000);
    assert_eq!(databases(&client.ok("INFO")), ["db0:keys=15000,expires=1"]);
    assert_eq!(cluster.calls("scan"), scans);
}

#[test]
fn info_says_when_a_master_is_silent_and_gives_no_partial_sum() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 300ms}");
    let mut client = proxy.client();
    client.pipeline(["MSET a 1 b 2 c 3", "INFO"]);
    cluster.server(2).kill();
    let info = client.ok("INFO");
    assert_eq!(info.field("slotmux_silent_masters").as_deref(), Some("1"));
    assert_eq!(info.field("used_memory"), None);
    assert!(info.field("maxmemory_policy").is_some() && info.field("loading").is_some());
    assert_eq!(databases(&info), ["db0:keys=3,expires=0"]);
    for command in ["INFO keyspace", "INFO memory", "DBSIZE"] {
        assert!(client.call(command).is_error(), "{command}");
    }
}
