//! Every way in which a key can change under its copies or cached replies.

use std::time::{Duration, Instant};

use super::deaf_relay::DeafRelays;
use super::*;

fn invalidations(proxy: &Proxy) -> f64 {
    proxy.metric("slotmux_hot_key_invalidations_total", &[])
}

/// Spreads `GET a`, makes a change around the proxy, and waits for every read to give `expected`.
/// The renewal of copies would find the change too, so the proxy must also count an invalidation.
#[track_caller]
fn expect_invalidation(cluster: &Cluster, proxy: &Proxy, change: impl Fn(), expected: Value) {
    let mut client = proxy.client();
    client.ok("SET a old");
    assert_eq!(spread(cluster, &mut client, "a", "GET a"), "old");
    let before = invalidations(proxy);
    change();
    eventually("the change is seen", || {
        client.pipeline(["GET a"; BATCH]).iter().all(|reply| *reply == expected)
    });
    assert!(invalidations(proxy) > before);
}

fn text(text: &str) -> Value {
    Value::Bulk(text.into())
}

#[test]
fn changes_made_around_the_proxy_are_seen() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let proxy = Proxy::with_config(&cluster, &eager(mode));
        for (commands, expected) in [
            ("APPEND a er", text("older")),
            ("DEL a", Value::NullBulk),
            ("PEXPIRE a 1", Value::NullBulk),
            ("SET {a}b new; RENAME {a}b a", text("new")),
            ("SET {a}b new; BITOP OR a {a}b", text("new")),
            ("FLUSHALL", Value::NullBulk),
            ("CLIENT KILL TYPE normal; SET a new", text("new")),
            (
                "CONFIG SET maxmemory-policy allkeys-random maxmemory 1; PING; \
                 CONFIG SET maxmemory 0 maxmemory-policy noeviction",
                Value::NullBulk,
            ),
        ] {
            let change = || {
                let mut owner = cluster.client_for("a");
                commands.split("; ").for_each(|command| drop(owner.ok(command)));
            };
            expect_invalidation(&cluster, &proxy, change, expected);
        }
    }
}

#[test]
fn a_change_after_a_migration_or_a_failover_is_seen() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    for (mode, heir) in [("copies", 0), ("cache", 1)] {
        let proxy = Proxy::with_config(&cluster, &eager(mode));
        let migrate = || {
            cluster.move_slot(slot_of("a"), heir);
            cluster.client_for("a").ok("SET a moved");
        };
        expect_invalidation(&cluster, &proxy, migrate, text("moved"));
        let fail_over = || {
            cluster.failover(cluster.replicas_of(heir)[0]);
            cluster.client_for("a").ok("SET a promoted");
        };
        expect_invalidation(&cluster, &proxy, fail_over, text("promoted"));
    }
}

#[test]
fn a_missing_key_is_not_cached_past_the_move_of_its_slot() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &eager("cache"));
    let mut client = proxy.client();
    assert!(spread(&cluster, &mut client, "a", "GET a").is_nil());
    cluster.move_slot(slot_of("a"), 0);
    cluster.client(0).ok("SET a 1");
    // The old owner says nothing, so it takes a redirect or a refresh to find out.
    client.ok("TTL a");
    assert_eq!(client.call("GET a"), "1");
}

#[test]
fn a_write_through_the_proxy_needs_no_invalidation_on_any_worker() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let relays = DeafRelays::before(&cluster);
        let proxy =
            Proxy::launcher(&cluster).config(relays.settings() + &eager(mode)).workers(2).start();
        let (mut writer, mut readers) = (proxy.client(), [proxy.client(), proxy.client()]);
        for (setup, read, writes) in [
            ("SET a 1", "GET a", "INCR a"),
            ("SET a 1", "GET a", "MSET b 2 a 2"),
            ("SET a 1", "GET a", "DEL b a"),
            ("SET a 1", "GET a", "MULTI; SET a 2; SET b 2; EXEC"),
            ("SET a 1", "GET a", "WATCH a; MULTI; SET a 2; EXEC"),
            ("SET a 1", "GET a", "RENAME a b"),
            ("MSET a 1 b 2", "GET a", "RENAME b a"),
            ("MSET a 1 b 2", "GET a", "COPY b a REPLACE"),
            ("SET a 1", "GET a", "MOVE a 1"),
            ("SADD a x; SADD b y z", "SCARD a", "SUNIONSTORE a b c"),
            ("RPUSH a x; RPUSH {a}b 2 1", "LLEN a", "SORT {a}b STORE a"),
            ("RPUSH a x y", "LLEN a", "BLPOP a 0"),
            ("RPUSH a x y", "LLEN a", "BLPOP c a 0"),
        ] {
            writer.ok("DEL a b {a}b");
            setup.split("; ").for_each(|command| drop(writer.ok(command)));
            let old = readers.each_mut().map(|reader| spread(&cluster, reader, "a", read));
            // Enough reads that the key does not count as changing too often.
            readers.iter_mut().for_each(|reader| drop(reader.pipeline([read; 300])));
            writes.split("; ").for_each(|command| drop(writer.ok(command)));
            let new = cluster.client_for("a").ok(read);
            for (reader, old) in readers.iter_mut().zip(old) {
                assert_ne!(old, new, "{writes} changes nothing");
                assert_eq!(read_batch(reader, read), new, "{mode}: {writes}");
            }
        }
    }
}

#[test]
fn a_script_or_flush_is_seen_at_once_and_spares_other_keys() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let proxy = Proxy::launcher(&cluster).config(eager(mode)).workers(2).start();
        let (mut writer, mut reader) = (proxy.client(), proxy.client());
        writer.ok("SET a 0");
        for version in 1..=5 {
            spread(&cluster, &mut reader, "a", "GET a");
            reader.pipeline(["GET a"; 300]);
            writer.ok(["EVAL", "return redis.call('INCR', 'a')", "1", "{a}declared"]);
            assert_eq!(read_batch(&mut reader, "GET a"), version.to_string());
        }
        spread(&cluster, &mut reader, "a", "GET a");
        let before = invalidations(&proxy);
        writer.ok(["EVAL", "return redis.call('INCR', KEYS[1])", "1", "{a}declared"]);
        spread(&cluster, &mut reader, "a", "GET a");
        assert_eq!(invalidations(&proxy), before);
        writer.ok("FLUSHDB");
        assert!(read_batch(&mut reader, "GET a").is_nil());
    }
}

/// `expire` must give the value 700 ms.
fn assert_nothing_is_served_past(write: &str, expire: &str, read: &str) {
    const LIFE: Duration = Duration::from_millis(700);
    let cluster = Cluster::start();
    let relays = DeafRelays::before(&cluster);
    for mode in SPREADING_MODES {
        let proxy = Proxy::with_config(&cluster, &(relays.settings() + &eager(mode)));
        let mut client = proxy.client();
        assert!(!client.pipeline(["DEL a", write, expire]).iter().any(Value::is_error));
        let expiry = Instant::now() + LIFE + Duration::from_millis(2);
        eventually("the expiry has passed", || {
            let is_past = Instant::now() > expiry;
            let replies = client.pipeline([read; BATCH]);
            assert!(!is_past || replies.iter().all(Value::is_nil), "{mode}: {replies:?}");
            is_past
        });
    }
}

#[test]
fn nothing_is_served_past_an_expiry_that_is_never_reported() {
    assert_nothing_is_served_past("SET a 1", "PEXPIRE a 700", "GET a");
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn nothing_is_served_past_the_expiry_of_a_field_on_newer_servers() {
    assert_nothing_is_served_past("HSET a f 1 g 2", "HPEXPIRE a 700 FIELDS 1 f", "HGET a f");
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn changes_after_atomic_slot_migrations_are_seen_on_newer_servers() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let proxy = Proxy::launcher(&cluster).config(eager(mode)).workers(2).start();
        let (mut writer, mut reader) = (proxy.client(), proxy.client());
        // The first slot of a master is where its copies are.
        for (version, slot, heir) in [(1, slot_of("a"), 0), (2, cluster.slots_of(1)[0], 2)] {
            writer.ok(format!("SET a {version}"));
            assert_eq!(spread(&cluster, &mut reader, "a", "GET a"), version.to_string());
            std::thread::scope(|scope| {
                let migration = scope.spawn(|| cluster.move_slot_atomically(slot, heir));
                while !migration.is_finished() {
                    let latest = writer.ok("INCR a").integer().to_string();
                    (0..5).for_each(|_| assert_eq!(read_batch(&mut reader, "GET a"), latest));
                }
            });
            assert_eq!(reader.call("KEYS *").texts(), ["a"]);
        }
        let migrate = || {
            cluster.move_slot_atomically(slot_of("a"), 1);
            cluster.client_for("a").ok("SET a moved");
        };
        expect_invalidation(&cluster, &proxy, migrate, text("moved"));
    }
}

#[test]
fn without_tracking_the_staleness_is_bounded_and_the_log_says_so_once() {
    const STALENESS: Duration = Duration::from_millis(300);
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -client|tracking");
    for mode in SPREADING_MODES {
        let settings = format!("hot_keys: {{mode: {mode}, always: ['*'], max_staleness: 300ms}}");
        let proxy = Proxy::launcher(&cluster).config(settings).workers(2).start();
        for mut client in [proxy.client(), proxy.client()] {
            client.ok("SET a 1");
            spread(&cluster, &mut client, "a", "GET a");
            client.ok(["EVAL", "return redis.call('INCR', 'a')", "1", "{a}declared"]);
            assert_eq!(read_batch(&mut client, "GET a"), "2");

            spread(&cluster, &mut client, "a", "GET a");
            cluster.client_for("a").ok("SET a 3");
            std::thread::sleep(STALENESS);
            assert_eq!(read_batch(&mut client, "GET a"), "3");
        }
        assert_eq!(proxy.log().matches("refuses CLIENT TRACKING").count(), 1);
    }
}

#[test]
fn transactions_scripts_and_tracking_clients_read_the_original() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let relays = DeafRelays::before(&cluster);
        let proxy = Proxy::with_config(&cluster, &(relays.settings() + &eager(mode)));
        let mut client = proxy.client().speaking(Protocol::Resp3);
        client.ok("SET a old");
        spread(&cluster, &mut client, "a", "GET a");
        cluster.client_for("a").ok("SET a new");

        client.ok("WATCH a");
        assert_eq!(read_batch(&mut client, "GET a"), "new");
        let transaction = client.pipeline(["UNWATCH", "MULTI", "GET a", "GET a", "EXEC"]);
        assert_eq!(transaction[4].texts(), ["new", "new"]);
        assert_eq!(client.call(["EVAL_RO", "return redis.call('GET', KEYS[1])", "1", "a"]), "new");
        client.ok("CLIENT TRACKING ON");
        assert_eq!(read_batch(&mut client, "GET a"), "new");
    }
}

#[test]
fn a_user_gets_nothing_that_the_acl_denies() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER limited on >secret +@all ~b");
    for mode in SPREADING_MODES {
        let proxy = Proxy::with_config(
            &cluster,
            &format!("clients: {{auth: cluster}}\nhot_keys: {{mode: {mode}, threshold: 50}}"),
        );
        let (mut client, mut limited) = (proxy.client(), proxy.client());
        client.ok("AUTH default anything");
        client.ok("SET a 1");
        wait_for_reason(&proxy, "a", "clients.auth", || drop(read_batch(&mut client, "GET a")));
        limited.ok("AUTH limited secret");
        assert!(read_batch(&mut limited, "GET a").error().starts_with("NOPERM"));
    }
}

#[test]
fn a_key_that_changes_too_often_is_left_alone_until_it_calms_down() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let proxy = Proxy::with_config(&cluster, &eager(mode));
        let (mut client, mut writes) = (proxy.client(), 0);
        wait_for_reason(&proxy, "a", "too often", || {
            for _ in 0..100 {
                writes += 1;
                client.ok("INCR a");
                assert_eq!(client.call("GET a"), writes.to_string());
            }
        });
        assert!(cluster.calls("pttl") < writes / 2, "{mode}");
        spread(&cluster, &mut client, "a", "GET a");
        eventually("the action is reported", || {
            read_batch(&mut client, "GET a");
            row(&proxy, "a")["action"] == mode
        });
    }
}
