//! Proxies on one cluster compare their `keyspace` settings.

use super::*;

const MISMATCHES: &str = "slotmux_keyspace_mismatches";
const WARNING: &str = "running proxies have other keyspace settings";

fn start(cluster: &Cluster, keyspace: &str) -> Proxy {
    Proxy::with_config(cluster, &format!("{{{keyspace}, cluster: {{refresh: 500ms}}}}"))
}

/// The name of the list, once a proxy has written it.
fn list(cluster: &Cluster) -> String {
    wait_for("the settings are listed", || {
        cluster.client(0).ok("KEYS __slotmux:keyspace:*").texts().pop()
    })
}

fn wait_for_rounds(cluster: &Cluster, rounds: u64) {
    let before = cluster.calls("zrange");
    eventually("the settings are compared again", || cluster.calls("zrange") >= before + rounds);
}

#[test]
fn both_sides_notice_other_pins_or_databases_until_the_other_has_gone() {
    let cluster = Cluster::start();
    let first = start(&cluster, NO_PINS);
    for other in [PINS, "keyspace: {databases: 4}"] {
        let second = start(&cluster, other);
        for proxy in [&first, &second] {
            proxy.wait_for_metric(MISMATCHES, &[], 1);
            eventually("it is logged", || proxy.log().contains(WARNING));
        }
        drop(second);
        first.wait_for_metric(MISMATCHES, &[], 0);
    }
    eventually("the end is logged", || first.log().contains("the same keyspace settings again"));
}

#[test]
fn equal_settings_are_no_news_and_the_list_is_invisible_and_expires() {
    let cluster = Cluster::start();
    let reordered = "keyspace: {pins: [{name: q, database: 2}, {name: jobs, prefixes: ['job:']}]}";
    let proxies = [start(&cluster, PINS), start(&cluster, reordered)];
    let list = list(&cluster);
    wait_for_rounds(&cluster, 4);
    for proxy in &proxies {
        assert!(!proxy.log().contains(WARNING));
    }
    let mut client = proxies[0].client();
    assert_eq!(client.call("DBSIZE"), 0);
    assert_eq!(client.ok("KEYS *").texts(), [""; 0]);
    assert!(client.call("RANDOMKEY").is_nil());

    drop(proxies);
    eventually("the list has expired", || cluster.client(0).call(["EXISTS", &list]) == 0);
}

#[test]
fn a_proxy_that_cannot_write_stays_quiet_and_serves() {
    let cluster = Cluster::start();
    cluster.client(0).ok("SET b 1");
    cluster.client(0).ok("CONFIG SET maxmemory 1");
    let proxy = start(&cluster, NO_PINS);
    wait_for_rounds(&cluster, 2);
    assert_eq!(proxy.client().call("GET b"), "1");
    assert!(!proxy.log().contains("OOM") && !proxy.log().contains("keyspace"));
    assert_eq!(proxy.metric("slotmux_node_errors_total", &[]), 0.0);
}

#[test]
fn check_and_remap_heed_running_proxies() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    proxy.client().ok("SET job:1 a");
    list(&cluster);
    run(&cluster, PINS, &["check"], 0);
    assert_says(&run(&cluster, NO_PINS, &["check"], 1), WARNING);
    assert_says(&run(&cluster, NO_PINS, &["remap", "--apply"], 1), "--force");
    assert_eq!(proxy.client().call("GET job:1"), "a");
}

#[test]
fn remap_stops_if_it_cannot_tell_which_proxies_run() {
    let cluster = Cluster::start();
    let _migration = cluster.begin_migration(0, 1);
    assert_says(&run(&cluster, PINS, &["remap", "--apply"], 1), "cannot read which settings");
}
