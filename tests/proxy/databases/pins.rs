//! Within a pin, commands on several keys are the server's own.

use super::places::*;
use crate::support::*;

#[test]
fn nothing_in_a_pin_needs_emulation() {
    let both = Differential::with_config(&format!("{PINS}  cross_slot: refuse"));
    for database in WITH_PINNED_JOBS {
        both.compare(|pair| {
            pair.check(format!("SELECT {database}"));
            pair.check_script(
                "MSETNX job:a 1 job:b 2 job:{c} 3
                 WATCH job:a job:b
                 MULTI
                 RENAME job:a job:d
                 RPUSH job:in x y
                 INCR job:{c}
                 EXEC
                 BLMOVE job:in job:out LEFT RIGHT 0
                 SADD job:s x y
                 SUNIONSTORE job:t job:s job:none
                 SORT job:t ALPHA STORE job:sorted",
            );
            pair.check_data();
        });
    }
}

#[test]
fn a_watch_in_a_pin_sees_its_own_database_only() {
    let both = Differential::with_config(PINS);
    let (mut watcher, mut writer) = (both.connect(Protocol::Resp2), both.connect(Protocol::Resp2));
    watcher.check("SELECT 2");
    for database in EVERYWHERE {
        watcher.check("WATCH a b");
        writer.check_script(&format!("SELECT {database} \n INCR b"));
        watcher.check_script("MULTI \n INCR a \n INCR c \n EXEC");
    }
}

#[test]
fn other_keys_still_spread_over_the_cluster() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    for database in [PARTLY_PINNED, NUMBERED_AND_PARTLY_PINNED] {
        let keys = (0..100).flat_map(|n| [format!("job:{n}"), format!("key:{n}")]);
        client_in(&proxy, database).pipeline(keys.map(|key| format!("SET {key} x")));
    }
    for pin in ["jobs", "part"] {
        let count = format!("CLUSTER COUNTKEYSINSLOT {}", slot_of(pin));
        assert_eq!(cluster.client_for(pin).call(count), 100);
    }
    for node in cluster.masters() {
        for pattern in ["key:*", "__slotmux:3:*"] {
            assert!(cluster.client(node).ok(["KEYS", pattern]).items().len() > 20);
        }
    }
}

#[test]
fn sort_patterns_work_in_a_pin_where_the_server_allows_them() {
    let both = Differential::with_config(PINS);
    let is_allowed = both.cluster.redis_version() >= (8, 0) || both.cluster.is_valkey();
    for (database, start) in [(0, "job:"), (2, ""), (3, "job:"), (0, "{c}"), (1, "{c}")] {
        both.compare(|pair| {
            pair.check_script(&format!(
                "SELECT {database}
                 RPUSH {start}ids 1 2 3
                 MSET {start}weight1 30 {start}weight2 10 {start}weight3 20
                 HSET {start}h2 name two
                 SORT {start}ids BY nosort DESC"
            ));
            let sort = format!("SORT {start}ids BY {start}weight* GET # GET {start}h*->name");
            if is_allowed {
                pair.check_script(&format!("{sort} \n {sort} STORE {start}sorted"));
                let script = "return redis.call(unpack(ARGV))";
                let eval = Command::from(["EVAL", script, "1", &format!("{start}ids")]);
                pair.check(eval.args(sort.split(' ')));
                pair.check_data();
            } else {
                assert!(pair.proxied.call(sort).error().contains("even within keyspace.pins"));
            }
        });
    }
}

#[test]
fn sort_patterns_that_leave_the_slot_are_refused() {
    let cluster = Cluster::start();
    for (config, database, sort) in [
        ("", 0, "SORT ids BY weight*"),
        (PINS, 0, "SORT job:ids BY weight*"),
        (PINS, 0, "SORT job:ids GET jo*"),
        (PINS, 1, "SORT_RO ids GET ids*"),
        (PINS, 1, "SORT {a}ids BY {b}*"),
    ] {
        let reply = client_in(&Proxy::with_config(&cluster, config), database).call(sort);
        let error = reply.error();
        assert!(error.starts_with("CROSSSLOT") && error.contains("keyspace.pins"), "{error}");
    }
}
