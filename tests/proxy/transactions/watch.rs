//! WATCH on a quiet cluster.

use std::thread;

use super::*;

#[test]
fn exec_runs_unless_a_watched_key_has_changed() {
    let both = Differential::start();
    both.compare(|pair| {
        let mut other = both.connect(pair.protocol);
        for (change, aborts) in [
            ("GET a", false),
            ("SET {a}unwatched 1", false),
            ("SET a 1", true),
            ("SET {a}2 1", true),
            ("PEXPIRE a 100000", true),
            ("DEL {a}2", true),
            ("DEL {a}2", false),
            ("FLUSHALL", true),
        ] {
            pair.check_script("WATCH a \n WATCH {a}2 a \n GET a");
            other.check(change);
            let reply = check_transaction(pair, &["INCR {a}3", "CLIENT SETNAME ran", "PING"]);
            assert_eq!(reply.is_nil(), aborts, "{change}");
            pair.check("CLIENT GETNAME");
            pair.check(["CLIENT", "SETNAME", ""]);
        }
    });
}

#[test]
fn a_transaction_without_keys_is_guarded_too() {
    compare(|pair| {
        for commands in [&[][..], &["PING"], &["SELECT 1"], &["PUBLISH b x"], &["UNWATCH"]] {
            pair.check_script("WATCH a \n INCR a");
            assert!(check_transaction(pair, commands).is_nil());
            pair.check_script("GET a \n WATCH a");
            assert!(!check_transaction(pair, commands).is_nil());
            pair.check("SELECT 0");
        }
    });
}

#[test]
fn a_connection_comes_back_clean() {
    let cluster = Cluster::start();
    // With one lease, each WATCH gets the connection of the one before.
    let proxy = Proxy::with_config(&cluster, "cluster: {max_leases: 1}");
    let mut next = proxy.client();
    for ending in [
        &["UNWATCH"][..],
        &["MULTI", "DISCARD"],
        &["MULTI", "EXEC"],
        &["MULTI", "NONSENSE", "EXEC"],
        &["MULTI", "SET b 1", "EXEC"],
        &["RESET"],
        &["QUIT"],
    ] {
        let mut first = proxy.client();
        first.ok("WATCH a");
        first.pipeline(ending.iter().copied());
        next.ok("WATCH {a}2");
        next.ok("INCR a");
        assert!(!transact(&mut next, &["INCR {a}2"]).is_nil(), "{ending:?}");
    }
    proxy.client().ok("WATCH a");
    proxy.wait_for_metric("slotmux_leased_connections", &[], 0);
}

#[test]
fn optimistic_counters_lose_no_update() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    thread::scope(|scope| {
        for number in 0..6 {
            let mut client = proxy.client().speaking(Protocol::BOTH[number % 2]);
            scope.spawn(move || (0..40).for_each(|_| increment_optimistically(&mut client)));
        }
    });
    assert_eq!(proxy.client().call("GET a"), "240");
}

pub fn increment_optimistically(client: &mut Client) {
    loop {
        client.ok("WATCH a");
        let value = client.ok("GET a");
        let next = if value.is_nil() { 1 } else { value.text().parse::<u32>().unwrap() + 1 };
        let reply = transact(client, &[&format!("SET a {next}")]);
        if !reply.is_nil() {
            return assert_eq!(reply.items(), ["OK"]);
        }
    }
}

#[test]
fn a_watched_transaction_across_slots_is_refused() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for (watches, commands) in [
        (&["WATCH job:1"][..], &["SET job:2 x"][..]),
        (&["WATCH job:1"], &["SET job:1 x", "SET job:2 x"]),
        (&["WATCH job:1"], &["MSET job:1 x job:2 x"]),
        (&["WATCH job:1"], &["SET job:1 x", "RENAME job:1 job:2"]),
        (&["WATCH job:1 job:2"], &["SET job:1 x"]),
        (&["WATCH job:1", "WATCH job:2"], &["SET job:1 x"]),
    ] {
        watches.iter().for_each(|watch| drop(client.ok(*watch)));
        let reply = transact(&mut client, commands);
        let error = reply.error();
        assert!(error.starts_with("CROSSSLOT") && error.contains("keyspace.pins"), "{error}");
        assert!(error.contains("job:"), "{error}");
        assert_eq!(client.call("EXISTS job:1 job:2"), 0);
    }
    client.ok("WATCH a");
    assert!(transact(&mut client, &["SET a 1", "DBSIZE"]).error().contains("'dbsize'"));
    assert_eq!(transact(&mut client, &["GET a", "GET b"]).items(), vec![Value::NullBulk; 2]);
}

#[test]
fn a_cluster_user_needs_no_rights_beyond_its_own_commands() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER app on >secret ~* +get +set +blpop +wait +@transaction");
    let proxy = Proxy::with_config(&cluster, "clients: {auth: cluster}");
    let mut client = proxy.client();
    client.ok("AUTH app secret");
    client.ok("WATCH a");
    assert_eq!(transact(&mut client, &["SET a 1", "GET a"]).items(), ["OK", "1"]);
    assert_eq!(transact(&mut client, &["SET b 2", "GET a"]).items(), ["OK", "1"]);
    let replies = client.pipeline(wrapped(&["SET b 3", "INCR a"]));
    assert!(replies[2].error().starts_with("NOPERM"), "{replies:?}");
    assert!(replies[3].error().starts_with("EXECABORT"), "{replies:?}");
    assert_eq!(client.call("GET b"), "2");
    assert!(client.call("BLPOP c 0.01").is_nil());
    assert_eq!(client.call("WAIT 0 0"), 0);
}

#[test]
fn exec_never_runs_under_an_earlier_protocol_or_user() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER first on >secret ~* +@all");
    cluster.on_every_node("ACL SETUSER second on >secret ~* +@all");
    let proxy = Proxy::with_config(&cluster, "clients: {auth: cluster}");
    for change in ["HELLO 3", "AUTH second secret"] {
        let mut client = proxy.client();
        for command in ["AUTH first secret", "WATCH a", change] {
            client.ok(command);
        }
        assert!(transact(&mut client, &["SET a 1"]).is_nil(), "{change}");
        client.ok("WATCH a");
        assert_eq!(transact(&mut client, &["EXISTS a"]).items(), [0], "{change}");
    }
}
