//! With `--source`, the proxy answers as that server does.

use super::*;

const SCRIPT: &str = r#"
    MSETNX a 1 b 2 c 3
    MGET a b c missing
    EVAL return{redis.call('get',KEYS[1]),redis.call('get','b'),#redis.call('keys','*')} 1 a
    RPUSH list 2 1
    MSET weight_1 9 weight_2 5
    SORT list BY weight_* GET weight_* STORE sorted
    WATCH a b
    MULTI
    INCR a
    RENAME b d
    DBSIZE
    SELECT 3
    SET a three
    KEYS *
    EXEC
    GET a
    MOVE a 4
    SWAPDB 3 4
    GET a
    WATCH a
    SELECT 15
    MULTI
    SET a last
    EXEC
    RANDOMKEY
    DBSIZE
    SELECT 16
    SELECT 0
    GET a
    BLPOP missing list 1
    BRPOPLPUSH list other 1
    XADD s 1-1 a b
    XREAD BLOCK 10 STREAMS s t $ $
    SCRIPT LOAD return(redis.call('get','c'))
    EVALSHA 0000000000000000000000000000000000000000 0
    SCAN 0 MATCH other COUNT 100
    SCAN x
    CONFIG GET databases
    DEL a c d
    SELECT 3
    FLUSHDB
    DBSIZE
"#;

fn compare_with(start: impl Fn() -> Server) {
    let (source, cluster) = (start(), Cluster::start());
    let sides = Differential { proxy: proxy_of(&source, &cluster, PINS), cluster, oracle: start() };
    sides.compare(|pair| pair.check_script(SCRIPT));

    // Nothing of the proxy's own is left there, and the names are the clients'.
    let (mut client, mut direct) =
        (in_database(sides.proxy.client(), 2), in_database(Client::of_server(&source), 2));
    client.ok("SET job:1 x");
    assert_eq!(direct.ok("KEYS *").texts(), ["job:1"]);
    assert_eq!(direct.ok("INFO keyspace").text().matches("keys=").count(), 1);
    assert_eq!(client.ok("INFO keyspace"), direct.ok("INFO keyspace"));

    let mut subscriber = sides.proxy.client();
    direct.ok("CONFIG SET notify-keyspace-events KA");
    subscriber.pipeline(["SUBSCRIBE __keyspace@2__:job:1", "PSUBSCRIBE news*"]);
    client.pipeline(["DEL job:1", "PUBLISH news hello"]);
    assert_eq!(subscriber.reply().texts(), ["message", "__keyspace@2__:job:1", "del"]);
    assert_eq!(subscriber.reply().texts(), ["pmessage", "news*", "news", "hello"]);
    assert_eq!(client.ok("PUBSUB NUMPAT"), 1);
    assert_eq!(sides.proxy.metric("slotmux_cluster_node_up", &[]), 1.0);
}

#[test]
fn commands_that_a_cluster_refuses_are_served() {
    compare_with(|| Server::start(&[]).unwrap());
}

#[test]
#[ignore = "needs Redis 6"]
fn an_old_source_is_served_too() {
    compare_with(versions::redis_6);
}

#[test]
fn what_the_cluster_would_refuse_is_counted_and_logged() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let proxy = proxy_of(&source, &cluster, PINS);
    let mut client = proxy.client();
    let count = |command| proxy.metric("slotmux_would_refuse_total", &[("command", command)]);
    client.pipeline([
        "MSETNX job:1 1 job:2 2",
        "MGET a b",
        "MULTI",
        "INCR a",
        "INCR b",
        "EXEC",
        "RENAME a c",
    ]);
    assert_eq!(proxy.metric("slotmux_would_refuse_total", &[]), 0.0);

    client.pipeline(["MSETNX d 1 e 2", "SWAPDB 1 2", "WATCH a c", "MULTI", "INCR b", "EXEC"]);
    assert_eq!(client.ok("EVAL return(1) 2 a b"), 1);
    assert_eq!(["msetnx", "swapdb", "exec", "eval"].map(count), [1.0; 4]);
    assert_eq!(proxy.metric("slotmux_would_refuse_total", &[]), 4.0);
    assert_says(&proxy.log(), "msetnx was served, but would be refused after a switch: CROSSSLOT");
    assert_eq!(proxy.metric("slotmux_cross_slot_refusals_total", &[]), 0.0);
}

#[test]
fn a_source_is_reached_by_tls_and_a_password_file_while_the_cluster_is_away() {
    let (source, unused) = (TlsServer::start(), Port::reserve().unwrap());
    let mut direct = Client::of_server(&source.server);
    direct.pipeline(["SET a 1", "CONFIG SET requirepass hunter2"]);
    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "hunter2\n").unwrap();
    let settings = format!(
        "source: '{}'\nsource_ca_file: {}\nsource_password_file: {}",
        source.url,
        source.certificate,
        password.path().display()
    );
    let proxy = Launcher::new().seed(unused.address()).config(settings).start();
    assert_eq!(proxy.client().ok("GET a"), "1");
    assert!(!proxy.output().contains("hunter2"));
}

#[test]
fn a_scan_finds_every_key_and_a_restart_of_the_source_is_waited_out() {
    let (source, cluster) = (Server::start(&["--databases", "40"]).unwrap(), Cluster::start());
    let proxy = proxy_of(&source, &cluster, "");
    let mut client = in_database(proxy.client(), 39);
    assert_says(client.call("SELECT 40").error(), "out of range");
    client.pipeline((0..500).map(|n| format!("SET key:{n} x")));
    let (mut cursor, mut found) = ("0".to_owned(), std::collections::HashSet::new());
    while cursor != "0" || found.is_empty() {
        let page = client.ok(format!("SCAN {cursor}"));
        found.extend(page.items()[1].texts());
        cursor = page.items()[0].text();
    }
    assert_eq!(found.len(), 500);

    source.query(&["SAVE"]).unwrap();
    source.kill();
    client.send("GET key:7");
    source.restart().unwrap();
    assert_eq!(client.reply(), "x");
}
