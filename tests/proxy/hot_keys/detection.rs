//! Finding hot keys, and showing them.

use super::*;

const LOW_THRESHOLD: &str = "hot_keys: {threshold: 50}";

#[test]
fn a_hot_key_is_reported_among_cold_ones_and_released() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).config(LOW_THRESHOLD).workers(2).start();
    let (mut clients, mut cold) = ([proxy.client(), proxy.client()], 0..);
    wait_for_reason(&proxy, "a", "mode is detect", || {
        for client in &mut clients {
            read_batch(client, "GET a");
            client.pipeline(cold.by_ref().take(200).map(|key| format!("GET cold:{key}")));
        }
    });
    let report = report(&proxy);
    let [hot] = &report["keys"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&report["mode"], &report["threshold"]), (&"detect".into(), &50.into()));
    assert_eq!((&hot["db"], &hot["slot"]), (&0.into(), &slot_of("a").into()));
    assert_eq!(hot["master"], cluster.address(2).to_string());
    assert_eq!((&hot["action"], &hot["writes_per_second"]), (&"none".into(), &0.into()));
    assert_eq!(proxy.metric("slotmux_hot_keys", &[("kind", "read")]), 1.0);

    proxy.wait_for_metric("slotmux_hot_keys", &[], 0);
    assert!(row(&proxy, "a").is_null());
    assert_eq!(cluster.calls("dump"), 0);
}

#[test]
fn keys_are_shown_as_their_clients_know_them() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, LOW_THRESHOLD);
    let mut client = proxy.client();
    client.ok("SELECT 3");
    wait_for_reason(&proxy, r#"\xff\"<b>\n"#, "mode is detect", || {
        read_batch(&mut client, Command::new("MGET a").arg(b"\xff\"<b>\n"));
    });
    assert!(report(&proxy)["keys"].as_array().unwrap().iter().all(|row| row["db"] == 3));
}

#[test]
fn write_hot_keys_and_large_replies_are_reported() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "hot_keys: {mode: cache, threshold: 50}");
    let mut client = proxy.client();
    wait_for_reason(&proxy, "a", "by its writes", || drop(client.pipeline(["INCR a"; BATCH])));
    assert_eq!(proxy.metric("slotmux_hot_keys", &[("kind", "write")]), 1.0);

    client.ok("SETRANGE b 199999 x");
    client.pipeline(["GET b", "GET b", "GET a"]);
    let report = report(&proxy);
    let [large] = &report["large_replies"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&large["key"], &large["count"]), (&"b".into(), &2.into()));
    assert_eq!(large["bytes"], "$200000\r\n\r\n".len() + 200_000);
}

#[test]
fn a_key_that_is_found_hot_is_spread_unless_it_is_excluded() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let settings = format!("hot_keys: {{mode: {mode}, threshold: 50, never: ['b*']}}");
        let proxy = Proxy::with_config(&cluster, &settings);
        let mut client = proxy.client();
        client.ok("MSET a 1 b 2 c 3");
        assert_eq!(spread(&cluster, &mut client, "a", "GET a"), "1");
        eventually("the action is reported", || {
            read_batch(&mut client, "GET a");
            row(&proxy, "a")["action"] == mode
        });

        let mut reads = 0;
        wait_for_reason(&proxy, "b", "hot_keys.never", || {
            read_batch(&mut client, "STRLEN b");
            reads += BATCH as u64;
        });
        read_batch(&mut client, "STRLEN b");
        assert_eq!(cluster.calls_on(0, "strlen"), reads + BATCH as u64);
        wait_for_reason(&proxy, "c", "none of its reads", || {
            drop(read_batch(&mut client, "TTL c"))
        });
    }
}

#[test]
fn a_reload_changes_what_is_spread() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &eager("cache"));
    let mut client = proxy.client();
    spread(&cluster, &mut client, "a", "GET a");
    let settings = "hot_keys: {mode: cache, always: ['*'], never: [a], max_staleness: 1h}";
    std::fs::write(proxy.config_path(), settings).unwrap();
    proxy.signal(libc::SIGHUP);
    eventually("every read reaches the owner", || {
        let before = cluster.calls("get");
        read_batch(&mut client, "GET a");
        cluster.calls("get") == before + BATCH as u64
    });
}

#[test]
fn nothing_is_reported_when_detection_is_off() {
    let cluster = Cluster::start();
    let off = Proxy::with_config(&cluster, "hot_keys: {mode: off, threshold: 50}");
    let on = Proxy::with_config(&cluster, LOW_THRESHOLD);
    let mut clients = [off.client(), on.client()];
    wait_for_reason(&on, "a", "detect", || {
        clients.iter_mut().for_each(|client| drop(read_batch(client, "GET a")));
    });
    assert_eq!((&report(&off)["mode"], &row(&off, "a")), (&"off".into(), &Json::Null));
}

#[test]
fn the_keys_that_guard_a_pinned_script_are_never_hot() {
    let cluster = Cluster::start();
    let pin = "keyspace: {pins: [{name: all, database: 0}]}";
    let proxy = Proxy::with_config(&cluster, &format!("{{{LOW_THRESHOLD}, {pin}}}"));
    let mut client = proxy.client();
    eventually("the key is far above the threshold", || {
        client.pipeline(["EVAL return(1) 1 a"; BATCH]);
        row(&proxy, "a")["writes_per_second"].as_u64() > Some(100)
    });
    assert_eq!(proxy.metric("slotmux_hot_keys", &[]), 1.0);
}
