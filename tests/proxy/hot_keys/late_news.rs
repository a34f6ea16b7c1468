//! A client learns of a change before its invalidation arrives, or where none ever does.

use super::deaf_relay::DeafRelays;
use super::*;

/// Runs a test in both modes, with late invalidations and with tracking refused.
fn with_late_news(test: impl Fn(&Cluster, &Proxy, &str)) {
    let cluster = Cluster::start();
    let relays = DeafRelays::passing_pushes_late(&cluster);
    for tracking in ["+client|tracking", "-client|tracking"] {
        cluster.on_every_node(format!("ACL SETUSER default {tracking}"));
        for mode in SPREADING_MODES {
            let settings = relays.settings() + &eager(mode);
            let proxy = Proxy::launcher(&cluster).config(settings).workers(2).start();
            test(&cluster, &proxy, &format!("{mode}, {tracking}"));
        }
    }
}

/// Spreads `GET a`, often enough that the key does not count as changing too often.
fn spread_old_value(cluster: &Cluster, client: &mut Client) {
    client.ok("SET a old");
    assert_eq!(spread(cluster, client, "a", "GET a"), "old");
    client.pipeline(["GET a"; 300]);
}

#[test]
fn a_client_never_goes_back_to_an_older_value() {
    with_late_news(|cluster, proxy, setting| {
        let mut client = proxy.client();
        for reads in [
            "GET a",
            "GETRANGE a 0 -1",
            "MGET a {a}other",
            "MULTI; GET a; EXEC",
            "WATCH a; GET a; UNWATCH",
            "EVAL_RO return(redis.call('GET',KEYS[1])) 1 a",
            "SET b new; LCS a b",
        ] {
            spread_old_value(cluster, &mut client);
            cluster.client_for("a").ok("SET a new");
            let shows_new = |reply: &Value| match reply {
                Value::Array(items) => items[0] == "new",
                single => *single == "new",
            };
            let mut has_seen_new = false;
            for _ in 0..6 {
                reads.split("; ").for_each(|read| has_seen_new |= shows_new(&client.ok(read)));
                let is_new = shows_new(&client.ok("GET a"));
                assert!(is_new || !has_seen_new, "{setting}: old again after {reads}");
                has_seen_new = is_new;
            }
        }
    });
}

#[test]
fn a_script_that_writes_outside_its_slot_is_seen_at_once() {
    with_late_news(|cluster, proxy, setting| {
        let (mut writer, mut reader) = (proxy.client(), proxy.client());
        assert_eq!(cluster.owner_of_key("d"), cluster.owner_of_key("a"));
        spread_old_value(cluster, &mut reader);
        writer.ok(["EVAL", "return redis.call('SET', 'a', 'new')", "1", "d"]);
        assert_eq!(read_batch(&mut reader, "GET a"), "new", "{setting}");
    });
}

#[test]
fn a_key_is_still_spread_while_other_requests_reach_its_slot() {
    with_late_news(|cluster, proxy, setting| {
        let mut client = proxy.client();
        spread_old_value(cluster, &mut client);
        eventually(&format!("reads are spread again with {setting}"), || {
            client.ok("TTL a");
            assert_eq!(client.call("GET a"), "old");
            let before = cluster.calls_on(2, "get");
            assert_eq!(read_batch(&mut client, "GET a"), "old");
            cluster.calls_on(2, "get") - before <= BATCH as u64 / 3
        });
    });
}

#[test]
fn a_missing_key_whose_slot_has_moved_shows_once_it_is_written_through_the_proxy() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).config(eager("cache")).workers(2).start();
    let (mut writer, mut reader) = (proxy.client(), proxy.client());
    assert!(spread(&cluster, &mut reader, "a", "GET a").is_nil());
    cluster.move_slot(slot_of("a"), 0);
    writer.ok(["EVAL", "return redis.call('SET', 'a', 1)", "1", "b"]);
    assert_eq!(read_batch(&mut reader, "GET a"), "1");
}
