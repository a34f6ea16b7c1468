//! MONITOR and SLOWLOG show this proxy's traffic, by the client's names and without credentials.

use crate::support::*;

/// A monitor's next line, from the database on and without the client's address.
fn next_line(monitor: &mut Client) -> String {
    let line = monitor.push().text();
    let (origin, command) = line.split_once("] ").unwrap();
    let [time, db, _address] = origin.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
    assert!(time.parse::<f64>().unwrap() > 1e9, "{line}");
    format!("{db}] {command}")
}

#[test]
fn monitor_shows_what_a_standalone_server_shows() {
    let cluster = Cluster::start();
    let both = Differential::new(Proxy::launcher(&cluster).workers(2).start(), cluster);
    let (mut monitor, mut pair) = (both.connect(Protocol::Resp2), both.connect(Protocol::Resp2));
    monitor.check("MONITOR");
    pair.check([&b"SET"[..], b"it's \"a\"", b"\\\r\n\t\x07\x08\x00\xff+OK"]);
    pair.check_script("mget a b c \n NONSENSE \n GET \n CONFIG GET save \n AUTH default secret");
    pair.check_script("PING \n SUNION a b \n EXISTS a");
    for _ in 0..6 {
        assert_eq!(next_line(&mut monitor.proxied), next_line(&mut monitor.oracle));
    }
    monitor.check_script("GET a \n DBSIZE \n CONFIG GET databases");
    assert_eq!(monitor.check("RESET"), "RESET");
    pair.check("SET a 1");
    assert_eq!(monitor.check("GET a"), "1");
}

#[test]
fn a_transaction_cannot_start_a_monitor() {
    compare_script("MULTI \n MONITOR \n SET a 1 \n EXEC \n GET a");
}

#[test]
fn monitor_shows_the_database_and_the_clients_own_names() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut monitor, mut client) = (proxy.client(), proxy.client());
    client.ok("SELECT 3");
    monitor.ok("MONITOR");
    client.pipeline(["SET a 1", "HELLO 2 AUTH default secret"]);
    assert_eq!(next_line(&mut monitor), r#"[3] "SET" "a" "1""#);
    assert!(!next_line(&mut monitor).contains("secret"));
}

#[test]
fn slowlog_keeps_the_latest_slow_requests() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {slowlog_threshold: 0s, slowlog_length: 3}");
    let mut client = proxy.client();
    client.pipeline(["CLIENT SETNAME worker", "SELECT 1", "AUTH default secret"]);
    client.ok(Command::new("SET a").arg("x".repeat(130)));
    client.ok(Command::new("RPUSH b").args(["y"; 40]));
    let log = client.call("SLOWLOG GET -1");
    let [push, set, auth] = log.items() else { panic!("{log:?}") };
    assert_eq!(push.items()[3].texts()[30..], ["y", "... (11 more arguments)"]);
    assert_eq!(set.items()[3].texts(), ["SET", "a", &("x".repeat(128) + "... (2 more bytes)")]);
    assert_eq!(auth.items()[3].texts(), ["AUTH", "(redacted)", "(redacted)"]);
    assert_eq!(set.items()[0].integer() + 1, push.items()[0].integer());
    assert_eq!(set.items()[4..], [client.local_address().to_string(), "worker".into()]);
    assert_eq!(client.call("SLOWLOG GET 1").items().len(), 1);
    assert_eq!(client.call("SLOWLOG LEN"), 3);
    client.ok("SLOWLOG RESET");
    assert_eq!(client.call("SLOWLOG LEN"), 1, "the reset itself");
}

#[test]
fn slowlog_shows_scripts_and_patterns_as_they_were_sent() {
    let cluster = Cluster::start();
    let yaml = "{clients: {slowlog_threshold: 0s}, keyspace: {pins: [{name: p, prefixes: [p]}]}}";
    let proxy = Proxy::with_config(&cluster, yaml);
    let mut client = proxy.client();
    for request in [
        &["EVAL", "return 1", "2", "p1", "p2", "argument"][..],
        &["EVAL", "return 1", "1", "a"],
        &["EVAL", "return 1", "0"],
        &["EVALSHA", "e0e1f9fabfc9d4800c877a703b823ac0578ff8db", "1", "p1", "argument"],
        &["SORT", "p1", "BY", "p:*", "GET", "#"],
    ] {
        // Twice, as a script's first use on a link is an EVAL.
        client.pipeline([request.to_vec(), request.to_vec()]);
        assert_eq!(client.call("SLOWLOG GET 1").items()[0].items()[3].texts(), request);
    }
}

#[test]
fn waiting_for_data_is_not_slow() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {slowlog_threshold: 1ms}");
    let mut client = proxy.client();
    assert!(client.call("BLPOP a 0.05").is_nil());
    assert_eq!(client.call("SLOWLOG LEN"), 0);
}
