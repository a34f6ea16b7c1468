//! What the proxy says about itself: that it is one standalone server.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::*;

/// Compares HELLO's replies, apart from the connection's id.
#[track_caller]
fn check_hello(pair: &mut Pair, command: &str) {
    let [actual, expected] = [&mut pair.proxied, &mut pair.oracle].map(|client| {
        let reply = client.ok(command);
        assert_eq!(reply.get("id"), client.call("CLIENT ID"));
        let mut fields = reply.pairs();
        fields.retain(|(name, _)| *name != "id");
        (matches!(reply, Value::Map(_)), fields)
    });
    assert_eq!(actual, expected, "{command}");
}

#[test]
fn hello_switches_the_protocol_back_and_forth() {
    compare(|pair| {
        pair.check("HSET a field value");
        for hello in ["HELLO", "HELLO 3", "HELLO", "hello 2", "HELLO 3 SETNAME worker"] {
            check_hello(pair, hello);
            pair.check_script("HGETALL a \n GET b \n MGET b c \n CLIENT GETNAME");
        }
    });
}

#[test]
fn hello_with_credentials_can_be_the_first_command() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp2);
    check_hello(&mut pair, "HELLO 3 AUTH default anything SETNAME first");
    pair.check_script("GET a \n CLIENT GETNAME");
}

#[test]
fn a_refused_hello_changes_nothing() {
    compare(|pair| {
        pair.check_script(
            "HELLO 4
             HELLO 1
             HELLO three
             HELLO 3 NONSENSE
             HELLO 3 AUTH default
             HELLO 3 AUTH nobody secret
             HELLO 2 SETNAME
             AUTH secret
             AUTH nobody secret
             AUTH default anything",
        );
        pair.check(["HELLO", "3", "SETNAME", "two words"]);
        pair.check("GET a");
    });
}

#[test]
fn a_protocol_switch_applies_from_its_place_in_a_pipeline() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let replies = proxy.client().pipeline(["GET a", "HELLO 3", "GET a", "RESET", "GET a"]);
    let reads = [&replies[0], &replies[2], &replies[4]];
    assert_eq!(reads, [&Value::NullBulk, &Value::Null, &Value::NullBulk]);
}

#[test]
fn connection_commands() {
    compare_script(
        "PING
         PING text
         PING too many
         ECHO text
         ECHO
         SELECT 0
         SELECT 16
         SELECT -1
         SELECT first
         SELECT
         ROLE
         TIME now
         CLIENT SETNAME worker
         RESET now
         RESET
         CLIENT GETNAME
         GET a",
    );
}

#[test]
fn quit_answers_what_came_before_and_ignores_what_follows() {
    compare(|pair| {
        pair.check_raw(b"SET a 1\r\nMGET a b\r\nQUIT\r\nSET b 2\r\n", 3);
        assert!(pair.proxied.replies_until_closed().is_empty());
    });
}

#[test]
fn time_is_the_present() {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let before = now();
    let time = proxy.client().call("TIME").texts();
    assert!((before..=now()).contains(&time[0].parse().unwrap()), "{time:?}");
    assert!(time[1].parse::<u32>().unwrap() < 1_000_000);
}

#[test]
fn cluster_support_is_disabled() {
    compare(|pair| {
        pair.check_script(
            "CLUSTER SLOTS
             CLUSTER SHARDS
             CLUSTER NODES
             CLUSTER NONSENSE
             CLUSTER
             ASKING",
        );
        let disabled = pair.check("CLUSTER INFO");
        // Unlike Redis, a standalone Valkey 9.1 computes the slot.
        assert_eq!(pair.proxied.call("CLUSTER KEYSLOT a"), disabled);
    });
}

#[test]
fn command_describes_the_servers_commands() {
    compare(|pair| {
        pair.check_script(
            "COMMAND INFO get mset nonsense
             COMMAND DOCS get
             COMMAND GETKEYS MSET a 1 b 2
             COMMAND LIST FILTERBY PATTERN hgeta*
             COMMAND NONSENSE",
        );
        let table = pair.proxied.call("COMMAND");
        assert_eq!(pair.proxied.call("COMMAND COUNT"), table.items().len() as i64);
        assert!(table.items().iter().any(|entry| entry.items()[0] == "zadd"));
    });
}

#[test]
fn config_get_answers_as_a_standalone_server() {
    compare_script(
        "CONFIG GET save
         CONFIG GET maxmemory-policy appendonly
         CONFIG GET hash-max-*
         CONFIG GET databases
         CONFIG GET cluster-enabled
         CONFIG GET nonsense
         CONFIG GET",
    );
}

#[test]
fn info_says_standalone() {
    compare(|pair| {
        let (actual, expected) = (pair.proxied.call("INFO"), pair.oracle.call("INFO"));
        assert_eq!(matches!(actual, Value::Verbatim(_)), pair.protocol == Protocol::Resp3);
        for name in ["redis_version", "valkey_version", "cluster_enabled", "role", "loading"] {
            assert_eq!(actual.field(name), expected.field(name), "{name}");
        }
        // Valkey renamed the field.
        let mode = actual.field("redis_mode").or(actual.field("server_mode"));
        assert_eq!(mode.as_deref(), Some("standalone"));
        pair.check_script("INFO cluster \n INFO keyspace \n INFO nonsense");
    });
}

#[test]
fn info_gives_the_sections_that_were_asked_for() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let text = proxy.client().call("INFO Memory SERVER").text();
    let headings: Vec<&str> = text.lines().filter(|line| line.starts_with('#')).collect();
    assert_eq!(headings, ["# Server", "# Memory"]);
}

#[test]
fn info_sums_keys_and_memory_over_the_masters() {
    const VALUE_SIZE: usize = 10_000_000;
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for key in ["a", "b", "c"] {
        client.ok(format!("SETRANGE {key} {VALUE_SIZE} x"));
    }
    client.pipeline(["EXPIRE a 1000", "EXPIRE b 1000"]);
    let info = client.call("INFO");
    assert!(info.field("db0").unwrap().starts_with("keys=3,expires=2,"), "{}", info.text());
    assert!(info.field("used_memory").unwrap().parse::<usize>().unwrap() > 3 * VALUE_SIZE);
}

#[test]
fn info_counts_the_proxys_own_clients() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut clients: Vec<Client> = (0..7).map(|_| proxy.client()).collect();
    eventually("INFO counts seven clients", || {
        clients[0].call("INFO clients").field("connected_clients").as_deref() == Some("7")
    });
}
