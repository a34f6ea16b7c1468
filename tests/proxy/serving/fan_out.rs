//! MGET, MSET, DEL, UNLINK, EXISTS and TOUCH across slots.

use crate::databases::places::compare_script_everywhere;
use crate::support::*;

#[test]
fn replies_merge_in_the_order_of_the_keys() {
    compare_script_everywhere(
        "MSET a 1 b 2 c 3 {a}2 4 {b}2 5
         MGET c missing a {b}2 {a}2 b
         EXISTS a b missing c
         TOUCH a b missing
         DEL a missing {b}2
         UNLINK b c missing
         MGET a b c {a}2
         MGET a
         DEL a",
    );
}

#[test]
fn repeated_keys_count_as_on_one_server() {
    compare_script_everywhere(
        "MSET a 1 b 2 a 3 c 4 b 5 a 6
         MGET a b a c a
         EXISTS a b a a missing missing
         TOUCH a b a
         DEL a b a
         UNLINK c a c",
    );
}

#[test]
fn keys_of_other_types() {
    compare_script_everywhere(
        "SET a 1
         RPUSH b x
         HSET c f v
         MGET a b c
         EXISTS a b c
         MSET b 2 a 3
         DEL a c",
    );
}

#[test]
fn a_wrong_number_of_arguments_writes_nothing() {
    compare_script_everywhere(
        "MSET a 1 b 2 c \n MSET a \n MSET \n MGET \n DEL \n EXISTS \n UNLINK \n TOUCH",
    );
}

#[test]
fn a_fan_out_keeps_its_place_in_a_pipeline() {
    compare(|pair| {
        pair.check_pipeline((0..500).flat_map(|n| {
            [
                format!("MSET a {n} b {n} c {n}"),
                "INCR b".to_owned(),
                "MGET a b c".to_owned(),
                "DEL c a".to_owned(),
                "APPEND a x".to_owned(),
                "EXISTS a b c".to_owned(),
            ]
        }));
    });
}

#[test]
fn keys_of_one_slot_travel_as_one_command() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let keys: Vec<String> = (0..50).map(|n| format!("{{a}}{n}")).collect();
    client.ok(Command::new("MSET").args(keys.iter().flat_map(|key| [key, key])));
    assert_eq!(client.call(Command::new("MGET").args(&keys)).texts(), keys);
    assert_eq!(["mset", "mget", "set", "get"].map(|name| cluster.calls(name)), [1, 1, 0, 0]);

    client.ok(Command::new("MGET {b}1").args(&keys).arg("{b}2"));
    assert_eq!(cluster.calls("mget"), 3, "one more command for each of the two slots");
}

#[test]
fn a_hundred_thousand_keys_in_one_command() {
    let keys: Vec<String> = (0..100_000).map(|n| format!("key:{n}")).collect();
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp2);
    pair.check(Command::new("MSET").args(keys.iter().step_by(2).flat_map(|key| [key, key])));
    pair.check(Command::new("MGET").args(&keys));
    assert_eq!(pair.check(Command::new("DEL").args(&keys)), 50_000);
}

#[test]
fn a_part_that_fails_gives_one_error() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    cluster.client_for("b").ok("CONFIG SET maxmemory 1");
    let replies = proxy.client().pipeline(["MSET a 1 b 2 c 3", "ECHO next"]);
    assert!(replies[0].error().contains("OOM"), "{replies:?}");
    assert_eq!(replies[1], "next");
}

#[test]
fn a_half_migrated_slot_is_served_without_waiting_for_the_migration() {
    for protocol in Protocol::BOTH {
        let both = Differential::start();
        let mut pair = both.connect(protocol);
        pair.check("MSET {a}stays 1 {a}moves 2 {a}stays2 3 {a}moves2 4 b 5");
        let mut migration = both.cluster.begin_migration(slot_of("a"), 0);
        migration.migrate_keys(["{a}moves", "{a}moves2"]);
        pair.check_script(
            "MGET {a}stays {a}missing
             MGET {a}moves {a}missing
             MGET {a}missing {a}missing2
             MGET {a}moves b {a}stays {a}missing {a}moves
             EXISTS {a}stays {a}moves {a}missing {a}stays
             TOUCH {a}stays {a}moves {a}missing
             MSET {a}stays 6 {a}moves 7 {a}new 8 {a}stays 9 c 10
             MGET {a}stays {a}moves {a}new
             DEL {a}stays {a}moves {a}missing {a}moves
             UNLINK {a}stays2 {a}moves2 b",
        );
        migration.finish();
        pair.check_data();
    }
}

#[test]
#[ignore = "needs MSETEX"]
fn msetex_is_split_unless_it_has_a_condition_on_newer_servers() {
    compare(|pair| {
        for db in [0, 1] {
            pair.check(format!("SELECT {db}"));
            pair.check_script(
                "MSETEX 2 a 1 b 2 EX 100
                 MSETEX 4 a 3 c nx {a}2 4 a 5 EXAT 4000000000
                 MSETEX 2 b 6 c 7 KEEPTTL
                 MGET a b c {a}2
                 EXPIRETIME c
                 MSETEX 2 a 1 {a}2 2 NX
                 MSETEX 2 a 1 {a}2 2 XX
                 MSETEX 2 a 1 b 2 EX 0
                 MSETEX 2 a 1 b 2 NOTHING
                 MSETEX 3 a 1 b 2
                 MSETEX 0 a 1
                 MULTI
                 MSETEX 2 a 8 b 9
                 MGET a b
                 EXEC",
            );
            assert!(pair.proxied.call("MSETEX 2 a 1 b").is_error());
            assert!(pair.proxied.call("MSETEX 2 a 1 b 2 EX 9 NX").error().starts_with("CROSSSLOT"));
            pair.check("MGET a b");
        }
    });
}
