//! Names are mapped on the way in and on the way out.

use std::thread;

use super::places::*;
use crate::serving::random::{check_random_pipelines, seeded_rng};
use crate::support::*;

#[test]
fn the_stored_names_are_fixed() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    for (database, key, stored) in [
        (0, "a", "a"),
        (1, "a", "__slotmux:1:{0ays}a"),
        (15, "{a}:q", "__slotmux:15:{0ays}{a}:q"),
        (0, "job:1", "__slotmux:{jobs}:0:job:1"),
        (2, "", "__slotmux:{whole}:2:"),
        (2, "{a}", "__slotmux:{whole}:2:{a}"),
        (3, "{a}1", "__slotmux:{part}:3:{a}1"),
        (3, "a", "__slotmux:3:{0ays}a"),
    ] {
        let mut client = client_in(&proxy, database);
        client.ok(["SET", key, "by a command"]);
        client.ok(["EVAL", "return redis.call('append', KEYS[1], ' and a script')", "1", key]);
        assert_eq!(cluster.client_for(stored).call(["GET", stored]), "by a command and a script");
    }
}

#[test]
fn random_pipelines_match_a_standalone_server() {
    compare_in(&EVERYWHERE, |pair| check_random_pipelines(pair, &mut seeded_rng(), 60));
}

#[test]
fn clients_of_different_databases_share_a_connection_and_no_value() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    thread::scope(|scope| {
        for database in EVERYWHERE {
            let mut client = client_in(&proxy, database);
            scope.spawn(move || {
                for round in 0..200 {
                    let value = format!("{database}-{round}");
                    assert_eq!(client.pipeline([&format!("SET a {value}"), "GET a"])[1], value);
                }
            });
        }
    });
}

#[test]
fn select_takes_effect_at_its_place_in_a_pipeline() {
    compare_in(&[NUMBERED], |pair| {
        let rounds = (0..40).flat_map(|round| {
            let rest = ["INCR a", "RPUSH job:1 x y", "LMPOP 1 job:1 LEFT", "MGET a b job:2"];
            [format!("SELECT {}", round % 5)].into_iter().chain(rest.map(String::from))
        });
        pair.check_pipeline(rounds);
        pair.check_script("SELECT 16 \n SELECT -1 \n SELECT one \n GET a");
        pair.check_script("MULTI \n INCR a \n SELECT 2 \n INCR a \n EXEC \n GET a");
    });
}

#[test]
fn replies_carry_the_clients_names() {
    compare_in(&EVERYWHERE, |pair| {
        pair.check_script(
            "RPUSH job:list 1 2 3 4 5 6
             BLPOP job:list 0
             BRPOP missing job:list 0
             LMPOP 2 job:none job:list LEFT COUNT 2
             BLMPOP 0 1 job:list RIGHT
             LMPOP 1 missing LEFT
             BLPOP missing 0.01
             ZADD {a}z 1 x 2 y 3 z 4 w
             BZPOPMIN {a}none {a}z 0
             BZPOPMAX c {a}z 0
             ZMPOP 1 {a}z MIN
             BZMPOP 0 1 {a}z MAX
             XADD {b}1 1-1 f v
             XADD {b}2 1-1 f v
             XADD job:s 1-1 f v
             XREAD STREAMS {b}1 {b}2 0 0
             XREAD STREAMS job:s missing {b}2 0 0 0
             XREAD BLOCK 0 STREAMS job:s 0
             XGROUP CREATE job:s streams 0
             XREADGROUP GROUP streams me STREAMS job:s >
             XINFO GROUPS job:s
             OBJECT REFCOUNT job:s",
        );
        pair.check(["RPUSH", "job:\r\n\0{", "__slotmux:1:{0ays}a"]);
        pair.check(["BLPOP", "job:\r\n\0{", "0"]);
    });
}

#[test]
fn errors_carry_the_clients_names() {
    compare_in(&EVERYWHERE, |pair| {
        pair.check_script(
            "XADD job:s 1-1 f v
             XREADGROUP GROUP nobody me STREAMS job:s >
             XREADGROUP GROUP nobody me BLOCK 0 STREAMS job:s >
             XPENDING a nobody
             XGROUP CREATECONSUMER job:s nobody me
             RENAME job:none job:other
             ZUNION 5 a
             XREAD STREAMS a b 0",
        );
    });
}

#[test]
fn a_stored_name_cannot_be_used_to_reach_another_database() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    client_in(&proxy, PINNED).ok("SET a secret");
    for database in EVERYWHERE {
        let mut client = client_in(&proxy, database);
        for command in [
            Command::new("GET __slotmux:{whole}:2:a"),
            Command::new("SORT {whole} GET __slotmux:{whole}:2:*"),
            Command::from(["EVAL", "return redis.call('get', '__slotmux:{whole}:2:a')", "0"]),
        ] {
            assert!(client.call(&command).error().contains("are reserved"), "{command:?}");
        }
    }
}

#[test]
fn an_option_is_read_up_to_a_zero_byte_as_the_server_reads_it() {
    compare(|pair| {
        pair.check_script("SELECT 1 \n RPUSH {g}list 1");
        pair.check(["SORT", "{g}list", "store\0", "{g}sorted"]);
        let script = r"return redis.call('SORT', KEYS[1], 'store\0', '{g}scripted')";
        assert_eq!(pair.check(["EVAL", script, "1", "{g}list"]), 1);
        pair.check_script(
            "EXISTS {g}sorted {g}scripted \n SELECT 0 \n EXISTS {g}sorted {g}scripted",
        );
    });
}

#[test]
fn the_last_destination_of_georadius_is_the_one_that_is_mapped() {
    compare(|pair| {
        pair.check_script("SELECT 1 \n GEOADD {g}k 0 0 store");
        pair.check_script(
            "GEORADIUS {g}k 0 0 9 km STORE {g}1 STORE {g}2
             GEORADIUS {g}k 0 0 9 km STORE a STOREDIST b STORE c
             GEORADIUSBYMEMBER {g}k store 9 km STORE {g}6 ASC",
        );
        let script = "return redis.call('georadiusbymember', KEYS[1], 'store', 9, 'km', \
                      'store', '{g}3', 'storedist', '{g}4', 'store', '{g}5')";
        assert_eq!(pair.check(["EVAL", script, "1", "{g}k"]), 1);
        pair.check_data();
        pair.check("SELECT 0");
        pair.check_data();
    });
}
