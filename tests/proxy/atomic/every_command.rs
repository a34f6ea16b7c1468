//! Each command on keys, in each of the ways in which one runs on atomic keys.

use std::collections::BTreeSet;

use super::*;

/// Random choices have one candidate.
const COMMANDS: &str = "SET a 10; SETNX b 7; SETEX c 1000 text; PSETEX d 1000000 x; GET a; GETSET a 11
    APPEND c s; STRLEN c; SETRANGE b 2 z; GETRANGE c 1 2; SUBSTR c 0 1; INCR a; DECR a; INCRBY a 5
    DECRBY a 2; INCRBYFLOAT a 0.5; GETEX d PERSIST; GETDEL d; MSET d 1 e 2; MSETNX f 1 g 2; MGET a none b
    LCS b c LEN; SETBIT e 20 1; GETBIT e 20; BITCOUNT e; BITPOS e 1; BITOP OR f e b
    BITFIELD f INCRBY u8 0 3; BITFIELD_RO f GET u8 0; PFADD p 1 2; PFADD q 3; PFMERGE r p q; PFCOUNT r q
    EXPIRE g 1000; PEXPIRE g 2000000; EXPIREAT g 4000000000; PEXPIREAT g 4000000000123; EXPIRETIME g
    PEXPIRETIME g; PERSIST g; TTL g; PTTL g; TYPE g; EXISTS g none a; TOUCH g a; RENAME g i; RENAMENX i a
    COPY i j; MOVE j 5; DUMP none; RESTORE j 0 nonsense; OBJECT ENCODING none; DEL p q; UNLINK r none
    RPUSH l 5 3 4 1 2 6 7 8 9; LPUSH l 0; LPUSHX l 10; RPUSHX none 1; LINSERT l AFTER 3 11; LSET l 0 12
    LINDEX l 1; LPOS l 4; LLEN l; LREM l 1 4; LTRIM l 0 -2; LRANGE l 0 -1; SORT l DESC STORE o; SORT_RO l
    LPOP l; RPOP l 1; RPOPLPUSH l m; LMOVE l m LEFT RIGHT; LMPOP 2 none l LEFT; BLPOP none o 1
    BRPOP none o 1; BRPOPLPUSH o m 1; BLMOVE o m LEFT LEFT 1; BLMPOP 1 2 none o RIGHT COUNT 2
    HSET h x 1 y 2; HMSET h z 3; HSETNX h x 5; HGET h x; HMGET h x none; HEXISTS h x; HLEN h; HSTRLEN h x
    HINCRBY h x 2; HINCRBYFLOAT h y 0.25; HKEYS h; HVALS h; HGETALL h; HSCAN h 0; HDEL h x y; HRANDFIELD h
    SADD s 1 2 3 4; SADD t 3 4 5; SREM s 1; SCARD s; SISMEMBER s 2; SMISMEMBER s 1 2; SMEMBERS s; SSCAN s 0
    SINTER s t; SUNION s t; SDIFF s t; SINTERCARD 2 s t; SINTERSTORE u s t; SUNIONSTORE v s t
    SDIFFSTORE w s t; SRANDMEMBER w; SPOP w; SMOVE s t 2
    ZADD z 1 a 2 b 3 c 4 d 5 e 6 f 7 g 8 h 9 i; ZADD y 0 a 0 b 0 k; ZINCRBY z 0.5 a; ZCARD z; ZSCORE z a
    ZMSCORE z none a; ZCOUNT z 2 4; ZLEXCOUNT y - +; ZRANK z c; ZREVRANK z c; ZRANGE z 0 1 WITHSCORES
    ZREVRANGE z 0 1; ZRANGEBYSCORE z 2 3; ZREVRANGEBYSCORE z 3 2; ZRANGEBYLEX y - +; ZREVRANGEBYLEX y + -
    ZSCAN y 0; ZUNION 2 z y; ZINTER 2 z y WITHSCORES; ZDIFF 2 y z; ZINTERCARD 2 z y; ZUNIONSTORE zu 2 z y
    ZINTERSTORE zi 2 z y; ZDIFFSTORE zd 2 y z; ZRANDMEMBER zd; ZRANGESTORE zr z 0 2; ZREM z b
    ZREMRANGEBYLEX y [a [a; ZREMRANGEBYRANK zu 0 1; ZREMRANGEBYSCORE zu 8 9; ZPOPMIN z; ZPOPMAX z 2
    ZMPOP 2 none z MIN; BZPOPMIN none z 1; BZPOPMAX none z 1; BZMPOP 1 2 none z MAX
    GEOADD geo 13.36 38.11 one 15.08 37.5 two; GEODIST geo one two; GEOHASH geo one; GEOPOS geo one
    GEORADIUS geo 13 38 99 km STORE g1; GEORADIUS_RO geo 13 38 99 km; GEORADIUSBYMEMBER geo one 9 km
    GEORADIUSBYMEMBER_RO geo one 9 km; GEOSEARCH geo FROMMEMBER one BYRADIUS 999 km ASC
    GEOSEARCHSTORE g2 geo FROMMEMBER one BYRADIUS 9 km
    XADD x 1-1 f v; XADD x 2-1 f w; XADD x MAXLEN 5 3-* f x; XLEN x; XRANGE x - +; XREVRANGE x + - COUNT 1
    XREAD STREAMS x none 1-1 0; XGROUP CREATE x g 0; XGROUP CREATECONSUMER x g c
    XREADGROUP GROUP g c COUNT 2 STREAMS x >; XPENDING x g; XCLAIM x g d 0 1-1 JUSTID
    XAUTOCLAIM x g e 0 0 JUSTID; XACK x g 1-1; XINFO GROUPS x; XGROUP DELCONSUMER x g e; XGROUP SETID x g 0
    XGROUP DESTROY x g; XDEL x 2-1; XTRIM x MAXLEN 1; XSETID x 9-9; XADD x 5-5 f v";

fn commands() -> impl Iterator<Item = &'static str> {
    COMMANDS.split([';', '\n']).map(str::trim)
}

/// Its text does not tell which keys it uses, so it runs on copies.
const ANY: &str = "return redis.pcall(unpack(ARGV))";

#[test]
fn the_list_has_every_command_on_keys() {
    let server = Server::start(&[]).unwrap();
    let mut client = Client::of_server(&server);
    let listed = BTreeSet::from_iter(commands().map(|it| Command::new(it).word(0).to_lowercase()));
    let mut missing = BTreeSet::new();
    for category in ["read", "write"] {
        for name in client.ok(["ACL", "CAT", category]).texts() {
            let since = client.ok(["COMMAND", "DOCS", &name]).items()[1].get("since").text();
            let has_keys =
                !client.ok(["COMMAND", "INFO", &name]).items()[0].items()[8].items().is_empty();
            let is_listed = listed.contains(name.split('|').next().unwrap());
            missing.extend((has_keys && !is_listed && since.as_str() < "7.1").then_some(name));
        }
    }
    // These are for the servers themselves, or tell how a key is stored.
    let others = ["memory|usage", "migrate", "pfdebug", "restore-asking"];
    assert_eq!(Vec::from_iter(missing), others);
}

#[test]
fn each_matches_by_itself() {
    compare_atomic(|pair| commands().for_each(|command| drop(pair.check(command))));
}

#[test]
fn each_matches_in_a_script() {
    Differential::atomic().compare(|pair| {
        for command in commands() {
            pair.send(eval(ANY, &format!("0 {command}")));
            pair.check_reply_to(command);
        }
    });
}

#[test]
fn each_matches_in_a_transaction_across_slots() {
    // The order of a set is not promised, and Lua spells a coordinate with fewer idle digits.
    let may_vary = |it: &&str| {
        ["SINTER ", "SUNION ", "SDIFF ", "GEOPOS "].iter().any(|name| it.starts_with(name))
    };
    let commands = Vec::from_iter(commands().filter(|it| !may_vary(it)));
    compare_atomic(|pair| {
        for some in commands.chunks(6) {
            pair.check_pipeline([&["MULTI"], some, &["INCR count", "EXEC"]].concat());
        }
    });
}
