//! Commands and transactions, compared with a standalone server.

use std::thread;

use fastrand::Rng;

use super::*;

#[test]
fn replies_survive_the_guard() {
    compare_atomic(|pair| {
        pair.check_script(
            "SET a 9007199254740992 \n INCR a \n INCRBY a 9214364837600034814 \n INCR a \n DECR a
             HINCRBY h f -9223372036854775807 \n HSET h z 1 y 2 x 3 \n HGETALL h \n HKEYS h
             BITFIELD f SET i64 0 9223372036854775807 GET i64 0 \n PEXPIREAT f 9007199254740993123
             PEXPIRETIME f \n LPOP none \n LPOP none 2 \n LMPOP 1 none LEFT \n ZMPOP 1 none MIN
             ZADD z 0.1 m inf n 1e300 o \n ZINCRBY z 0.2 m \n ZADD z NX INCR 1 m \n ZSCORE z n
             ZPOPMAX z \n ZPOPMIN z 5 \n ZPOPMIN z \n SADD s 1 \n SPOP s 2 \n SPOP s \n SET a x GET
             INCR a \n LPUSH a 1 \n SET a 1 EX 0 \n GEOADD g 13.361389 38.115556 p \n GEOPOS g p
             GEORADIUS g 13 38 99 km WITHCOORD WITHDIST \n XADD x 1-1 f v \n XGROUP CREATE x g 0
             XREADGROUP GROUP g c STREAMS x > \n XREADGROUP GROUP g c STREAMS x > \n XDEL x 1-1
             XREADGROUP GROUP g c STREAMS x 0 \n MOVE h 2 \n MOVE h 2 \n COPY g g DB 3",
        );
        // On copies, as a script follows.
        pair.check_script(
            "ZADD z 0.5 m \n RPUSH n 1 \n SORT n BY nosort GET # \n MULTI \n MGET none a none
             ZMSCORE z none m none \n ZRANGE z 0 -1 WITHSCORES \n GEOHASH g none p \n ZINCRBY z 1 m
             INCRBY i 9007199254740993 \n LPOP none 2 \n SORT n GET none:* \n SADD s 3 1 2
             SMEMBERS s \n HSET m z 1 y 2 x 3 \n HGETALL m \n HGETALL none \n XREAD STREAMS x 0",
        );
        pair.check(eval(TRANSFER, "2 d e 1"));
        pair.check("EXEC");
        let many = || (0..20_000).map(|it| it.to_string());
        pair.check(Command::new("RPUSH l").args(many()));
        pair.check_pipeline([
            Command::new("MULTI"),
            Command::new("SADD b").args(many()),
            Command::new("RPUSH l").args(many()),
            Command::new("SET c 9223372036854775806"),
            Command::new("INCR c"),
            Command::new("SMISMEMBER b").args(many()),
            Command::new("EXEC"),
        ]);
    });
}

#[test]
fn commands_across_slots_match() {
    compare_atomic(|pair| {
        pair.check_script(
            "MSETNX a 1 b 2 \n MSETNX c 3 b 4 \n MSETNX a 1 b \n MGET a b c \n RENAME a c
             PEXPIRE c 100000 \n RENAME c a \n RENAME none a \n RENAMENX a b \n COPY a c DB 2
             BITOP OR c a b \n LCS a c IDX \n DEL a b c \n RPUSH a 3 1 2 \n LMOVE a b LEFT RIGHT
             LMOVE c b LEFT RIGHT \n LMOVE a b UP DOWN \n BLMOVE a c RIGHT LEFT 0.01 \n SADD d x y
             RPOPLPUSH a d \n SMOVE d e x \n SMOVE d e z \n SMOVE d a y \n SUNIONSTORE f d e
             SINTERCARD 2 f d \n ZUNIONSTORE z 2 d f WEIGHTS 0.1 3 \n ZDIFF 2 z d WITHSCORES
             LMPOP 3 none b a RIGHT COUNT 5 \n LMPOP 2 none b LEFT COUNT 0 \n BRPOP none d a 0.01
             BRPOP none c a 1 \n BZPOPMIN none z 1 \n BZMPOP 1 2 none z MAX \n BLPOP none b 0.01
             BLPOP none b -1 \n BRPOPLPUSH none b 0.01 \n PFADD p 1 2 \n PFADD q 3 \n PFMERGE r p q
             PFCOUNT p q r \n XADD x 1-1 f v \n XADD y 2-1 g w \n XREAD STREAMS y none x 0 0 0
             XGROUP CREATE x g 0 \n XREADGROUP GROUP g c STREAMS x y > > \n XGROUP CREATE y g 0
             XREADGROUP GROUP g c STREAMS x y > ! \n XREADGROUP GROUP g c BLOCK 5 STREAMS y x > >
             XREAD BLOCK 5 STREAMS x y $ $ \n DEL p q r",
        );
    });
}

#[test]
fn sort_follows_patterns() {
    compare_atomic(|pair| {
        pair.check_script(
            "RPUSH l 3 1 2 4 \n MSET w1 30 w2 10 w3 20 n1 one n3 three \n HSET h1 f b \n HSET h2 f a
             SORT l BY w* \n SORT l BY w* DESC LIMIT 1 2 GET n* GET # \n SORT l BY nosort GET h*->f
             SORT l GET fixed \n SORT l BY n* \n SORT l BY w* ALPHA GET # STORE out \n LRANGE out 0 -1
             SORT_RO l DESC GET n* \n SORT l GET n* STORE out \n SORT none BY w* STORE out
             SORT w1 BY w* \n SORT l BY w* SIDEWAYS \n SORT l BY w* LIMIT x 1 \n SORT l STORE b",
        );
    });
}

/// `K` is a key, `N` a small integer and `S` a script.
#[rustfmt::skip]
const COMMANDS: &[&str] = &[
    "SET K N", "GET K", "INCR K", "DEL K K", "MSET K N K N", "MSETNX K N K N", "MGET K K K",
    "RPUSH K N N", "LPOP K", "LMOVE K K LEFT RIGHT", "LMPOP 2 K K LEFT", "RENAME K K", "COPY K K",
    "SADD K N", "SMOVE K K N", "SUNIONSTORE K K K", "ZADD K N N", "ZPOPMIN K", "MOVE K 1", "PING",
    "PUBLISH K N", "SELECT 0", "SELECT 1", "EXPIRE K 1000", "DBSIZE", "EVAL S 2 K K K N",
    "EVAL S 2 K K K N", "EVAL S 2 K K K N",
];
const SCRIPTS: &[&str] = &[
    "return {redis.call('incr', KEYS[1]), redis.call('rpush', KEYS[2], ARGV[2])}",
    "redis.pcall('rename', KEYS[1], ARGV[1]) return redis.pcall('type', ARGV[1])",
    "redis.pcall('rpoplpush', ARGV[1], KEYS[2]) return redis.pcall('lrange', KEYS[2], 0, -1)",
    "redis.call('del', KEYS[1], ARGV[1]) redis.call('mset', KEYS[2], 1, ARGV[1], 2) return ARGV",
];

#[test]
fn random_transactions_with_watches_and_scripts_match() {
    let (both, mut rng) = (Differential::with_config(ALL), Rng::with_seed(11));
    let mut pairs = Vec::from_iter((0..4).map(|number| both.connect(Protocol::BOTH[number % 2])));
    let mut is_open = [false; 4];
    for _ in 0..1500 {
        let number = rng.usize(..pairs.len());
        let template = match rng.u8(..100) {
            0..20 if is_open[number] => "EXEC",
            0..12 => "MULTI",
            12..20 => "WATCH K K",
            _ => rng.choice(COMMANDS).unwrap(),
        };
        is_open[number] = template == "MULTI" || is_open[number] && template != "EXEC";
        let words = template.split(' ').map(|word| match word {
            "K" => rng.choice(["a", "{a}2", "b", "c", "d", "e"]).unwrap().to_string(),
            "N" => rng.u8(..5).to_string(),
            "S" => rng.choice(SCRIPTS).unwrap().to_string(),
            literal => literal.to_owned(),
        });
        pairs[number].check(Vec::from_iter(words));
    }
    let mut inspector = both.connect(Protocol::Resp2);
    inspector.check_data();
    inspector.check("SELECT 1");
    inspector.check_data();
    assert_nothing_is_left(&both.cluster);
}

#[test]
fn waiters_get_each_element_once_and_only_after_its_transaction() {
    let cluster = Cluster::start();
    let [first, second] = fleet(&cluster);
    thread::scope(|scope| {
        let consume = |proxy: &Proxy, pop: &'static str| {
            let mut client = proxy.client();
            scope.spawn(move || {
                let taken = std::iter::repeat_with(|| {
                    let reply = client.ok(pop);
                    let job = if pop.starts_with("BLMOVE") {
                        reply.text()
                    } else {
                        reply.items()[1].text()
                    };
                    assert!(job == "end" || client.call(format!("GET job:{job}")) == "ready");
                    job
                });
                Vec::from_iter(taken.take_while(|job| job != "end"))
            })
        };
        let consumers = [
            consume(&first, "BLPOP a b 0"),
            consume(&second, "BLPOP b 0"),
            consume(&second, "BLMOVE b c LEFT LEFT 0"),
        ];
        let mut producer = first.client();
        for job in 0..150 {
            let (push, set) = (format!("RPUSH b {job}"), format!("SET job:{job} ready"));
            producer.pipeline(["MULTI", &push, &set, "EXEC"]);
        }
        producer.ok("RPUSH b end end end");
        let jobs = consumers.into_iter().flat_map(|it| it.join().unwrap());
        let mut jobs = Vec::from_iter(jobs.map(|job| job.parse::<u32>().unwrap()));
        jobs.sort();
        assert_eq!(jobs, Vec::from_iter(0..150));
    });
}

#[test]
fn every_kind_of_waiter_is_woken_by_a_script() {
    let both = Differential::with_config(ALL);
    let (mut waiter, mut writer) = (both.connect(Protocol::Resp3), both.connect(Protocol::Resp2));
    writer.check_script("SELECT 1 \n XGROUP CREATE s g 0 MKSTREAM \n XGROUP CREATE t g 0 MKSTREAM");
    waiter.check("SELECT 1");
    for (wait, write) in [
        ("BLPOP l 0", "'rpush', 'l', 1"),
        ("BLMPOP 0 2 m l RIGHT COUNT 2", "'rpush', 'l', 1, 2"),
        ("BRPOPLPUSH l m 0", "'rpush', 'l', 3"),
        ("BZPOPMAX y z 0", "'zadd', 'z', 0.5, 'm'"),
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS s t > >", "'xadd', 't', '1-1', 'f', 'v'"),
        ("XREAD BLOCK 0 STREAMS t 1-1", "'xadd', 't', '2-1', 'f', 'v'"),
    ] {
        waiter.send(wait);
        both.proxy.wait_for_metric("slotmux_blocked_clients", &[], 1);
        assert!(waiter.proxied.is_silent_for(std::time::Duration::from_millis(50)));
        writer.check(eval(&format!("redis.call({write})"), "0"));
        waiter.check_reply_to(wait);
    }
    writer.check_data();
}

#[test]
fn an_idle_queue_costs_no_locks() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    assert!(client.call("BRPOP a b c 0.05").is_nil());
    assert!(client.call("XREAD BLOCK 50 STREAMS a b $ $").is_nil());
    assert_eq!(cluster.calls("evalsha"), 0);
}

#[test]
fn a_read_leaves_an_operand_in_place_that_is_too_large_to_copy() {
    let both = Differential::with_config("keyspace: {atomic: all, gather_limit: 4kb}");
    both.compare(|pair| {
        pair.check(Command::new("SADD a").args((0..3000).map(|it| format!("{it}x"))));
        pair.check_script("SADD b 7x y \n SINTER a b");
    });
}

#[test]
fn a_transaction_over_the_nodes_limit_is_refused_whole() {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET proto-max-bulk-len 1mb");
    let [proxy] = fleet(&cluster);
    let (mut client, value) = (proxy.client(), "x".repeat(700_000));
    let reply = client.call(["MSET", "a", &value, "b", "1", "c", &value]);
    assert!(reply.error().contains("proto-max-bulk-len"), "{reply:?}");
    assert_eq!(client.call("EXISTS a b c"), 0);
    client.ok(["MSET", "a", &value, "b", "1"]);
}

#[test]
fn what_was_read_on_copies_is_invalidated() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let (mut reader, mut writer) = (proxy.client().speaking(Protocol::Resp3), proxy.client());
    reader.ok("CLIENT TRACKING ON");
    let undeclared = eval("return redis.call('scard', 'e')", "0");
    for (read, key) in [("SUNION a b".into(), "b"), ("MGET c d".into(), "d"), (undeclared, "e")] {
        reader.ok(read);
        writer.ok(["SADD", key, "x"]);
        while reader.push().items()[1].texts() != [key] {}
    }
}

#[test]
fn a_pop_whose_client_has_left_is_put_back() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let [proxy] = fleet(&cluster);
    let (mut client, mut node) = (proxy.client(), cluster.client(2));
    let id = client.ok("CLIENT ID").integer();
    client.ok("RPUSH a 1 2 3");
    relay.stall_if(|traffic| traffic.contains("*2\r\n$1\r\n1\r\n$1\r\n2\r\n"));
    client.send("BLMPOP 0 1 a LEFT COUNT 2");
    eventually("the elements are popped", || node.call("LLEN a") == 1);
    assert_eq!(proxy.client().call(format!("CLIENT KILL ID {id}")), 1);
    relay.resume();
    eventually("they are back", || node.call("LRANGE a 0 -1").texts() == ["1", "2", "3"]);
}

#[test]
fn a_full_node_refuses_what_grows_and_serves_the_rest() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2 c 3");
    cluster.client_for("a").ok("CONFIG SET maxmemory 1");
    for command in ["SET a 5".into(), "MSET a 5 b 5".into(), eval(TRANSFER, "2 b a 1")] {
        assert!(client.call(&command).error().starts_with("OOM"), "{command:?}");
    }
    let reads = client.pipeline(["GET a", "STRLEN a"]);
    assert!(reads[0] == "1" && reads[1] == 1, "{reads:?}");
    assert_eq!(client.call("MGET a b").texts(), ["1", "2"]);
    assert_eq!(client.call("DEL a b"), 2);
    cluster.client_for("a").ok("CONFIG SET maxmemory 0");
}
