//! Commands on a whole database see that database alone.

use std::collections::BTreeSet;

use super::places::*;
use crate::support::*;

fn fill_every_database(pair: &mut Pair) {
    for database in 0..=4 {
        pair.check(format!("SELECT {database}"));
        let keys =
            (0..10 + database).flat_map(|n| ["key:", "job:", "{a}"].map(|it| format!("{it}{n}")));
        pair.check(Command::new("MSET").args(keys.flat_map(|key| [key, database.to_string()])));
        pair.check(["SADD", "", "the empty name"]);
    }
}

fn scan(client: &mut Client, options: &str) -> BTreeSet<String> {
    let (mut cursor, mut keys) = ("0".to_owned(), BTreeSet::new());
    loop {
        let reply = client.ok(format!("SCAN {cursor} {options}"));
        keys.extend(reply.items()[1].texts());
        cursor = reply.items()[0].text();
        if cursor == "0" {
            return keys;
        }
    }
}

#[test]
fn scan_keys_and_dbsize() {
    Differential::with_config(PINS).compare(|pair| {
        fill_every_database(pair);
        for database in 0..=5 {
            pair.check_script(&format!("SELECT {database} \n DBSIZE"));
            for pattern in ["*", "job:*", "j*", "*:1?", "[jk]*1", "{a}*", "key:3", "_*"] {
                pair.check(["KEYS", pattern]);
                let options = format!("MATCH {pattern} COUNT 50");
                let expected = scan(&mut pair.oracle, &options);
                assert_eq!(scan(&mut pair.proxied, &options), expected, "{database} {pattern}");
            }
            assert_eq!(scan(&mut pair.proxied, "TYPE set"), scan(&mut pair.oracle, "TYPE set"));
        }
    });
}

#[test]
fn flushdb_empties_its_own_database() {
    let both = Differential::with_config(PINS);
    let mut pair = both.connect(Protocol::Resp2);
    for flushed in EVERYWHERE {
        fill_every_database(&mut pair);
        pair.check_script(&format!("SELECT {flushed} \n FLUSHDB \n RANDOMKEY"));
        for database in 0..=4 {
            pair.check_script(&format!("SELECT {database} \n KEYS * \n DBSIZE"));
        }
    }
}

#[test]
fn randomkey_finds_the_only_key_of_a_database() {
    Differential::with_config(PINS).compare(|pair| {
        for database in EVERYWHERE {
            pair.check_script(&format!("SELECT {database} \n SET job:{database} x"));
        }
        for database in 0..=4 {
            pair.check(format!("SELECT {database}"));
            pair.check_pipeline(["RANDOMKEY"; 5]);
        }
    });
}

#[test]
fn monitor_shows_what_the_client_sent() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    let mut clients = EVERYWHERE.map(|database| client_in(&proxy, database));
    let mut monitor = proxy.client();
    monitor.ok("MONITOR");
    for (database, client) in clients.iter_mut().enumerate() {
        client.ok("SET job:1 x");
        client.ok(["EVAL", "return 1", "1", "job:1"]);
        for arguments in [r#""SET" "job:1" "x""#, r#""EVAL" "return 1" "1" "job:1""#] {
            let line = monitor.push().text();
            assert!(line.contains(&format!("[{database} ")) && line.ends_with(arguments), "{line}");
        }
    }
}
