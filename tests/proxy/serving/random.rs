//! Random commands on a few keys, so that types collide and keys come and go.

use std::env;

use fastrand::Rng;

use crate::support::*;

/// `K` is any key, `T` a key with this command's hash tag, `V` a value, `N` a small integer and
/// `I` a stream id. `...` repeats what follows it. Every reply depends on the data alone.
#[rustfmt::skip]
const TEMPLATES: &[&str] = &[
    "SET K V", "SET K N", "SET K V NX GET", "SET K V XX KEEPTTL", "GET K", "GETDEL K",
    "APPEND K V", "STRLEN K", "INCRBY K N", "INCRBYFLOAT K 0.5", "GETRANGE K N N",
    "SETRANGE K N V", "SETBIT K N 1", "BITCOUNT K", "BITOP OR T ... T", "PFADD K ... V",
    "EXPIREAT K 4000000000", "EXPIRETIME K", "PERSIST K", "TYPE K", "RENAME T T", "COPY T T",
    "MGET ... K", "MSET ... K V", "MSETNX ... T V", "DEL ... K", "UNLINK K K", "EXISTS ... K",
    "TOUCH ... K", "DBSIZE", "KEYS *1", "PING", "ECHO V", "GET", "NONSENSE V",
    "RPUSH K ... V", "LPUSH K V", "LPOP K", "RPOP K N", "LRANGE K N N", "LSET K N V",
    "LREM K N V", "LMOVE T T LEFT RIGHT", "LMPOP 2 T T LEFT", "SORT K ALPHA",
    "HSET K ... V V", "HGET K V", "HMGET K ... V", "HDEL K V", "HGETALL K", "HINCRBY K V N",
    "SADD K ... V", "SREM K V", "SMEMBERS K", "SMISMEMBER K ... V", "SUNION ... T",
    "SDIFFSTORE T ... T", "SMOVE T T V",
    "ZADD K ... N V", "ZINCRBY K 0.25 V", "ZSCORE K V", "ZRANK K V", "ZPOPMAX K",
    "ZRANGE K N N WITHSCORES", "ZUNIONSTORE T 2 T T", "ZINTER 2 T T WITHSCORES",
    "XADD K I V V", "XLEN K", "XRANGE K - +", "XDEL K I", "XREAD STREAMS T T 0 0",
];

const TAGS: [&str; 5] = ["a", "b", "c", "d", "e"];
const VALUES: [&str; 6] = ["", "x", "y", "7", "two words", "line\r\nbreak\0"];

fn random_command(rng: &mut Rng) -> Command {
    let template = rng.choice(TEMPLATES).unwrap();
    let (fixed, repeated) = template.split_once("...").unwrap_or((template, ""));
    let words = fixed.to_owned() + &repeated.repeat(rng.usize(1..6));
    let own_tag = rng.choice(TAGS).unwrap();
    let arguments = words.split_whitespace().map(|word| match word {
        "K" => format!("{{{}}}{}", rng.choice(TAGS).unwrap(), rng.u8(..6)),
        "T" => format!("{{{own_tag}}}{}", rng.u8(..6)),
        "V" => rng.choice(VALUES).unwrap().to_owned(),
        "N" => rng.i8(-3..8).to_string(),
        "I" => format!("{}-1", rng.u8(1..20)),
        literal => literal.to_owned(),
    });
    arguments.collect::<Vec<_>>().into()
}

/// Set `SLOTMUX_TEST_SEED` to try other sequences.
pub fn seeded_rng() -> Rng {
    Rng::with_seed(env::var("SLOTMUX_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

pub fn check_random_pipelines(pair: &mut Pair, rng: &mut Rng, pipelines: usize) {
    for _ in 0..pipelines {
        pair.check_pipeline((0..rng.usize(1..40)).map(|_| random_command(rng)));
    }
}

#[test]
fn random_pipelines_match_a_standalone_server() {
    compare(|pair| check_random_pipelines(pair, &mut seeded_rng(), 500));
}

#[test]
fn random_pipelines_match_on_atomic_keys() {
    Differential::atomic().compare(|pair| check_random_pipelines(pair, &mut seeded_rng(), 60));
}

#[test]
fn random_pipelines_match_with_slots_moved_between_them() {
    let both = Differential::start();
    let mut pairs = Protocol::BOTH.map(|protocol| both.connect(protocol));
    let mut rng = seeded_rng();
    for round in 0..30 {
        check_random_pipelines(&mut pairs[round % 2], &mut rng, 5);
        both.cluster.move_slot(slot_of(rng.choice(TAGS).unwrap()), rng.usize(..3));
    }
    pairs[0].check_data();
}
