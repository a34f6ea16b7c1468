//! Random commands across slots, on so few keys that types collide and keys repeat.

use std::env;

use fastrand::Rng;

use super::assert_nothing_is_left;
use crate::support::*;

/// `L`, `S`, `Z`, `G`, `B`, `H` and `X` are keys that are meant for a list, set, sorted set, map
/// of places, string, HyperLogLog and stream; now and then they are `K`, any key at all. `V` is a
/// value, `N` a small integer and `I` a stream id. `a|b` is one of the two.
#[rustfmt::skip]
const TEMPLATES: &[&str] = &[
    "RPUSH L V V V", "RPUSH L N N", "SADD S V V V", "SADD S N N V", "ZADD Z N V 0.1 V N V",
    "ZADD Z inf|-inf|1e30 V", "SET B V", "SET B N", "PFADD H V N", "HSET K V V", "DEL K K",
    "GEOADD G 13.4 38.1 V 15.1 37.5 V", "XADD X I V V", "XGROUP CREATE X g 0 MKSTREAM",
    "EXPIREAT K 4000000000", "EXPIRETIME K", "XPENDING X g",

    "SINTER|SUNION|SDIFF S S", "SINTER|SUNION|SDIFF S S S", "SINTERCARD 2 S S LIMIT N",
    "SINTERSTORE|SUNIONSTORE|SDIFFSTORE S S S", "SUNIONSTORE S S S S S",
    "ZINTER|ZUNION|ZDIFF 2 Z Z|S WITHSCORES", "ZINTERCARD 2 Z Z|S", "ZUNION 3 Z Z Z",
    "ZINTERSTORE|ZUNIONSTORE|ZDIFFSTORE Z 2 Z Z|S",
    "ZUNIONSTORE Z 2 Z Z WEIGHTS N 0.3|x AGGREGATE MIN|MAX|SUM|NONE", "ZRANGESTORE Z Z N N",
    "GEOSEARCHSTORE G G FROMLONLAT 15 37 BYRADIUS 100|400 km ASC",
    "GEORADIUS G 15 37 400 km STORE|STOREDIST G", "GEORADIUSBYMEMBER G x 400 km STORE G",
    "SORT L|S|Z ALPHA|DESC STORE L", "BITOP AND|OR|XOR|NOT B B B", "BITOP NOT B B",
    "PFCOUNT H H", "PFMERGE H H H", "LCS B B", "LCS B B IDX|LEN", "COPY K K",
    "COPY K K REPLACE|NONSENSE",

    "RENAME K K", "RENAMENX K K", "SMOVE S S V", "RPOPLPUSH L L",
    "LMOVE L L LEFT|RIGHT left|right|UP", "LMOVE L L LEFT|RIGHT LEFT|RIGHT",

    "LMPOP 3 L L L LEFT|RIGHT|MIN", "LMPOP 2 L L RIGHT COUNT N", "ZMPOP 2 Z Z MIN|MAX COUNT|x N",
    "ZMPOP 3 Z Z Z MIN|MAX", "XREAD STREAMS X X X I I|0|$ 0", "XREAD COUNT N STREAMS X X 0 I|x",
    "XREADGROUP GROUP g V COUNT 2 STREAMS X X >|0 >|0|$",
];

const FAMILIES: [&str; 7] = ["L", "S", "Z", "G", "B", "H", "X"];
const VALUES: [&str; 6] = ["", "x", "y", "7", "two words", "line\r\nbreak\0"];

fn random_command(rng: &mut Rng) -> Command {
    let words = rng.choice(TEMPLATES).unwrap().split(' ').map(|choices| {
        let word = rng.choice(choices.split('|').collect::<Vec<_>>()).unwrap();
        match word {
            "V" => rng.choice(VALUES).unwrap().to_owned(),
            "N" => rng.i8(-1..5).to_string(),
            "I" => format!("{}-1", rng.u8(1..40)),
            _ if word == "K" || FAMILIES.contains(&word) => {
                let is_stray = word == "K" || rng.u8(..25) == 0;
                let family = if is_stray { rng.choice(FAMILIES).unwrap() } else { word };
                // `b` and `f` are different slots of one node.
                format!("{{{}}}{family}", rng.choice(["a", "b", "c", "f"]).unwrap())
            }
            literal => literal.to_owned(),
        }
    });
    words.collect::<Vec<_>>().into()
}

fn check_random_commands(both: &Differential, database: u32, rounds: usize) {
    let seed = env::var("SLOTMUX_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let mut pairs = Protocol::BOTH.map(|protocol| both.connect(protocol));
    pairs.iter_mut().for_each(|pair| drop(pair.check(format!("SELECT {database}"))));
    for round in 0..rounds {
        let pair = &mut pairs[round % 2];
        pair.check_pipeline((0..100).map(|_| random_command(&mut rng)));
        pair.check_data();
        // Renames mix the types up, until most commands would fail.
        if round % 5 == 4 {
            pair.check("FLUSHALL");
        }
    }
    assert_nothing_is_left(&both.cluster);
    let counters = ["slotmux_cross_slot_emulations_total", "slotmux_atomic_transactions_total"];
    let across: f64 = counters.iter().map(|name| both.proxy.metric(name, &[])).sum();
    assert!(across > 30.0 * rounds as f64);
}

#[test]
fn random_commands_match_a_standalone_server() {
    check_random_commands(&Differential::start(), 0, 40);
}

#[test]
fn random_commands_match_on_atomic_keys() {
    check_random_commands(&Differential::with_config("keyspace: {atomic: all}"), 1, 10);
}

#[test]
fn random_commands_match_in_a_numbered_database_with_a_pin() {
    let yaml = "keyspace: {pins: [{name: p, database: 3, prefixes: ['{a}']}]}";
    check_random_commands(&Differential::with_config(yaml), 3, 10);
}
