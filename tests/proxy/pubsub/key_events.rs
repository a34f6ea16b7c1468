//! Keyspace notifications.

use super::*;

const PINS: &str = "keyspace: {pins: [{name: jobs, prefixes: ['job:']}, {name: two, database: 2}]}";

fn with_events(flags: &str) -> Differential {
    let both = Differential::with_config(PINS);
    both.connect(Protocol::Resp2).check(["CONFIG", "SET", "notify-keyspace-events", flags]);
    both
}

/// Every frame up to the confirmation of `command`, sorted.
fn frames_before(client: &mut Client, command: &str) -> Vec<Value> {
    client.send(command);
    let frames = std::iter::repeat_with(|| client.push());
    let mut frames: Vec<_> =
        frames.take_while(|it| it.items()[0] != command.to_lowercase()).collect();
    frames.sort();
    frames
}

#[test]
fn each_database_and_pin_has_the_servers_events() {
    let both = with_events("KEA");
    let topics = [
        "PSUBSCRIBE *",
        "PSUBSCRIBE __key*__:*",
        "PSUBSCRIBE __keyspace@0__:*",
        "PSUBSCRIBE __keyspace@0__:j*",
        "PSUBSCRIBE __keyspace@1__:[ab]",
        "PSUBSCRIBE __keyspace@2__:job:*",
        "PSUBSCRIBE __keyspace@*__:a",
        "PSUBSCRIBE __keyevent@*__:del",
        "PSUBSCRIBE __keyevent@1__:*",
        "SUBSCRIBE __keyspace@0__:a",
        "SUBSCRIBE __keyspace@0__:job:1",
        "SUBSCRIBE __keyspace@1__:b",
        "SUBSCRIBE __keyevent@0__:set",
        "SUBSCRIBE __keyevent@2__:del",
    ];
    let listeners = topics.iter().zip(Protocol::BOTH.iter().cycle()).map(|(topic, protocol)| {
        let mut listener = both.connect(*protocol);
        check_frames(&mut listener, *topic, 1);
        listener
    });
    let listeners: Vec<_> = listeners.collect();
    let mut writer = both.connect(Protocol::Resp2);
    writer.check_script("PUBSUB CHANNELS \n PUBSUB NUMPAT \n PUBSUB NUMSUB __keyevent@0__:set");
    for db in 0..3 {
        writer.check(format!("SELECT {db}"));
        writer.check_script(
            "SET a 1 \n MSET b 1 c 2 job:1 3 \n EXPIRE b 1000 \n RPUSH list x \n LPOP list
             RENAME job:1 job:2 \n DEL a b job:2 missing",
        );
    }
    for (mut listener, topic) in listeners.into_iter().zip(topics) {
        let end = if topic.starts_with('P') { "PUNSUBSCRIBE" } else { "UNSUBSCRIBE" };
        let expected = frames_before(&mut listener.oracle, end);
        assert!(!expected.is_empty(), "{topic}");
        assert_eq!(frames_before(&mut listener.proxied, end), expected, "{topic}");
    }
}

#[test]
fn expiry_and_a_published_imitation_arrive_once() {
    let both = with_events("Ex");
    let (mut listener, mut writer) = (both.connect(Protocol::Resp2), both.connect(Protocol::Resp2));
    check_frames(&mut listener, "PSUBSCRIBE __keyevent@*__:[de]*", 1);
    writer.check_script("SET a 1 PX 1 \n SET job:1 1 PX 1 \n SELECT 5 \n SET c 1 PX 1");
    check_unordered(&mut listener, 3);
    for channel in ["__keyevent@0__:expired", "__keyevent@0__:del", "__keyevent@1__:expired"] {
        writer.check(["PUBLISH", channel, "b"]);
        listener.check_push();
    }
    check_frames(&mut listener, "PUNSUBSCRIBE", 1);
}

#[test]
fn the_proxys_own_keys_have_no_events() {
    let both = with_events("KEA");
    let mut listener = subscriber(&both.proxy, "PSUBSCRIBE *");
    both.cluster.client_for("a").ok("SET __slotmux:scratch:{a} 1");
    both.cluster.client_for("a").ok("SET x:__slotmux:copy{a} 1");
    both.cluster.client_for("{a}").ok("SET job:{a} hidden-by-the-pin");
    assert_drained(&mut listener, "PUNSUBSCRIBE");
}

#[test]
fn notifications_about_hash_fields_are_refused() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    assert!(proxy.client().call("PSUBSCRIBE __subkeyspace@0__:*").error().contains("hash fields"));
}

#[test]
fn a_migration_shows_only_what_clients_do_meanwhile() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("MSET {a}moved 1 {a}deleted 1 {a}moved-then-deleted 1");
    let dump = client.ok("DUMP {a}moved");
    client.ok("CONFIG SET notify-keyspace-events KA");
    let mut listener = subscriber(&proxy, "PSUBSCRIBE __keyspace@0__:*");
    let mut assert_next = |event: &str| {
        assert_eq!(
            next_line(&mut listener),
            format!("pmessage __keyspace@0__:* __keyspace@0__:{event}")
        );
    };

    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}moved", "{a}moved-then-deleted"]);
    client.ok("DEL {a}deleted");
    assert_next("{a}deleted del");
    client.ok("SET {a}new 1");
    assert_next("{a}new set");
    client.ok("DEL {a}moved-then-deleted");
    assert_next("{a}moved-then-deleted del");
    migration.finish();

    client.ok("GET {a}moved");
    client.ok([b"RESTORE", &b"{a}restored"[..], b"0", dump.bytes()]);
    assert_next("{a}restored restore");
    cluster.move_slot(slot_of("a"), 1);
    assert_drained(&mut listener, "PUNSUBSCRIBE");
}
