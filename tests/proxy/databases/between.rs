//! MOVE, COPY and SWAPDB.

use super::places::*;
use crate::support::*;

#[test]
fn move_takes_a_key_to_a_database_that_lacks_it() {
    compare_in(&EVERYWHERE, |pair| {
        for target in 0..=4 {
            pair.check_script(&format!(
                "SET a {target} EX 1000
                 RPUSH job:1 {target}
                 MOVE a {target}
                 MOVE job:1 {target}
                 MOVE missing {target}
                 SET a again
                 MOVE a {target}"
            ));
        }
    });
}

#[test]
fn copy_reaches_any_database() {
    compare_in(&EVERYWHERE, |pair| {
        pair.check_script("SET a 1 EX 1000 \n HSET job:1 f v \n COPY a a \n COPY a job:2");
        for target in 0..=4 {
            pair.check_script(&format!(
                "COPY a a DB {target}
                 COPY job:1 job:1 db {target}
                 COPY job:1 b DB 9 DB {target}
                 COPY a b DB {target}
                 COPY a b REPLACE DB {target}
                 COPY missing b DB {target} REPLACE"
            ));
        }
    });
}

#[test]
fn both_work_without_any_pin_and_inside_multi() {
    compare_script(
        "SET a 1
         COPY a b DB 5
         MOVE a 5
         MOVE a 5
         SELECT 5
         MGET a b
         MULTI
         MOVE a 0
         MOVE missing 0
         MOVE b 99
         COPY b b DB 0
         EXEC",
    );
}

#[test]
fn mistakes_get_the_servers_own_error() {
    compare_in(&[PARTLY_PINNED, NUMBERED], |pair| {
        pair.check_script(
            "SET a 1
             MOVE a
             MOVE a one
             MOVE a 16
             MOVE a -1
             MOVE a 99999999999
             COPY a b DB
             COPY a b DB one
             COPY a b DB 16
             COPY a b NONSENSE",
        );
    });
}

#[test]
fn swapdb_is_refused_with_the_reason() {
    let cluster = Cluster::start();
    let reply = Proxy::start(&cluster).client().call("SWAPDB 0 1");
    assert!(reply.error().contains("a database is part of each key's stored name"), "{reply:?}");
}
