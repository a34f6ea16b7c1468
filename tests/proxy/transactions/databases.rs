//! Transactions in numbered databases and in pins.

use super::*;

const PINS: &str = "keyspace: {pins: [{name: jobs, prefixes: ['job:']}, {name: all, database: 2}]}";

#[test]
fn select_applies_to_the_commands_after_it() {
    Differential::with_config(PINS).compare(|pair| {
        check_transaction(pair, &["SET a 0", "SELECT 1", "SET a 1", "RPUSH b x", "BLPOP b 0"]);
        pair.check("GET a");
        check_transaction(pair, &["SELECT 2", "MSET a 2 b 2", "DBSIZE", "SELECT no", "MOVE b 0"]);
        check_transaction(pair, &["SELECT 1", "RENAME a c", "MOVE none 0", "SELECT 0", "GET a"]);
        check_transaction(pair, &["SELECT 1", "NONSENSE"]);
        pair.check_script("MULTI \n SELECT 1 \n DISCARD \n MGET a b c");
        for db in [1, 2] {
            pair.check(format!("SELECT {db}"));
            pair.check_data();
        }
    });
}

#[test]
fn a_watch_stays_with_its_database() {
    let both = Differential::start();
    both.compare(|pair| {
        let mut other = both.connect(pair.protocol);
        for (changed_db, aborts) in [(0, false), (1, true)] {
            pair.check_script("SELECT 1 \n WATCH a \n SELECT 0");
            other.check_script(&format!("SELECT {changed_db} \n INCR a"));
            assert_eq!(check_transaction(pair, &["INCR a"]).is_nil(), aborts);
        }
    });
}

#[test]
fn a_pin_makes_any_of_its_keys_one_transaction() {
    let both = Differential::with_config(PINS);
    let commands =
        ["MSET job:1 x job:2 y", "RENAME job:1 job:3", "RPUSH job:q 1", "BLPOP job:0 job:q 0"];
    both.compare(|pair| {
        let mut other = both.connect(pair.protocol);
        for db in [0, 2] {
            let select = format!("SELECT {db}");
            pair.check_script(&format!("{select} \n WATCH job:1 job:9"));
            other.check_script(&format!("{select} \n INCR job:9"));
            assert!(check_transaction(pair, &commands).is_nil());
            pair.check("WATCH job:1 job:9");
            let before = both.cluster.calls("exec");
            assert!(!check_transaction(pair, &commands).is_nil());
            assert_eq!(both.cluster.calls("exec") - before, 1);
            pair.check_data();
        }
    });
}
