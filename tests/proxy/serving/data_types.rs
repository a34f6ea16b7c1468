//! Commands within one slot, routed by the table that the proxy learns from the cluster.

use crate::databases::places::compare_script_everywhere;
use crate::support::*;

#[test]
fn keys_are_stored_under_their_own_names_in_their_own_slots() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let odd_tags = ["", "{a}b", "b{a}", "{}a", "{b}{a}", "{{a}}", "}{c}", "{a", "a}", "{}{a}"];
    let keys = odd_tags.map(String::from).into_iter().chain((0..100).map(|n| format!("key:{n}")));
    for key in keys {
        client.ok(["SET", &key, &key]);
        assert_eq!(cluster.client_for(&key).call(["GET", &key]), key);
    }
    for node in cluster.masters() {
        let errors = cluster.client(node).ok("INFO errorstats");
        assert_eq!(errors.field("errorstat_MOVED"), None, "a key was sent to the wrong node");
    }
}

#[test]
fn strings_and_expiry() {
    compare_script_everywhere(
        "SET a 10 NX
         sEt a 11 nx
         SET a 12 GET
         INCRBYFLOAT a 0.5
         INCR a
         APPEND b text
         SETRANGE b 8 far
         GETRANGE b 2 -2
         GETEX b EXAT 4000000000
         EXPIRETIME b
         SETEX c 1000 v
         PERSIST c
         TTL c
         GETDEL c
         GET c
         SETBIT bits 100 1
         BITFIELD bits INCRBY u8 0 200 OVERFLOW FAIL INCRBY u8 0 200
         PFADD visitors x y z
         PFCOUNT visitors",
    );
}

#[test]
fn collections() {
    compare_script_everywhere(
        "RPUSH a 3 1 2
         LPOS a 1 COUNT 0
         LPOP a 2
         LPOP missing 2
         HSET b x 1 y 2
         HGETALL b
         HMGET b x missing
         HGETALL missing
         SADD c x y z
         SMEMBERS c
         SMISMEMBER c x w
         ZADD z 1.5 x inf y -2 w
         ZSCORE z y
         ZRANGE z 0 -1 WITHSCORES
         ZPOPMIN z
         GEOADD places 13.36 38.11 one 15.08 37.50 two
         GEOSEARCH places FROMMEMBER one BYRADIUS 200 km ASC WITHDIST
         LPUSH b wrong-type",
    );
}

#[test]
fn streams() {
    compare_script_everywhere(
        "XADD a 1-1 field one
         XADD a 2-1 field two
         XADD {a}2 1-1 field three
         XADD a 1-1 field late
         XRANGE a - +
         XREAD COUNT 1 STREAMS a {a}2 0 0
         XREAD STREAMS a 9
         XGROUP CREATE a readers 0
         XREADGROUP GROUP readers STREAMS COUNT 1 STREAMS a >
         XPENDING a readers
         XACK a readers 1-1
         XINFO GROUPS a",
    );
}

#[test]
fn keys_are_found_wherever_a_command_puts_them() {
    compare_script_everywhere(
        "ZADD {a}1 1 x 2 y
         ZADD {a}2 3 y 4 z
         ZUNION 2 {a}1 {a}2 WITHSCORES
         ZINTERSTORE {a}3 2 {a}1 {a}2 WEIGHTS 2 3
         ZMPOP 2 {a}none {a}1 MAX
         SADD {b}1 x y
         SADD {b}2 y z
         SINTERCARD 2 {b}1 {b}2 LIMIT 5
         SMOVE {b}1 {b}2 x
         RPUSH {c}1 3 1 2
         SORT {c}1 DESC LIMIT 0 2 STORE {c}2
         LMOVE {c}1 {c}2 LEFT RIGHT
         RENAME {c}2 {c}3
         COPY {c}3 {c}4
         MSETNX {a}s abc {a}t abd
         MSETNX {a}t no {a}u no
         BITOP XOR {a}x {a}s {a}t
         LCS {a}s {a}t IDX
         OBJECT ENCODING {a}s
         OBJECT ENCODING {b}1
         OBJECT HELP
         GEOADD {b}g 13.36 38.11 one
         GEORADIUS {b}g 13 38 100 km STORE {b}near",
    );
}

#[test]
fn mistakes_get_the_servers_own_error() {
    compare_script_everywhere(
        "NONSENSE
         nonsense with three arguments
         GET
         GET a b
         SET a
         SET a 1 NOPE
         SET a 1 EX 0
         OBJECT
         OBJECT NONSENSE a
         OBJECT ENCODING
         ZUNION 0 a
         ZUNION many a
         ZUNION 1.0 a
         ZMPOP 01 a MIN
         EVAL return(1) +1 a
         ZUNION 5 a
         LMPOP -1 a LEFT
         XREAD COUNT 1 a
         XREAD STREAMS a b 0
         PING",
    );
}

#[test]
fn an_unknown_command_cannot_break_the_reply_frame() {
    compare(|pair| {
        pair.check(["BAD\r\n+OK", "arg\r\n+OK"]);
        pair.check(["x".repeat(500), "y".repeat(500)]);
        pair.check([""]);
        pair.check("PING");
    });
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn recent_commands_work_on_newer_servers() {
    Cluster::start().client_for("a").ok("HTTL a FIELDS 1 x");
    compare_script_everywhere(
        "HSET a x 1 y 2
         HEXPIREAT a 4000000000 FIELDS 1 x
         HEXPIRETIME a FIELDS 2 x y
         HGETEX a PERSIST FIELDS 1 x
         SET b 1
         DELIFEQ b 2
         DELEX b IFEQ 1",
    );
}
