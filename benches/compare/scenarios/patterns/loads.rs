//! The commands of each pattern.

use std::time::Duration;

const PIPELINE: usize = 50;
const SCRIPT: &str = "local count = redis.call('INCR', KEYS[1]) \
                      if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end return count";

/// The settings of slotmux for a pattern that is pinned.
pub const PIN: &str = "keyspace: {pins: [{name: limits, prefixes: ['limits:']}]}";

/// Commands that are sent together.
pub type Exchange = Vec<Vec<String>>;

#[derive(Clone, Copy)]
pub struct Pattern {
    pub name: &'static str,
    pub title: &'static str,
    /// Sent once on the connection.
    pub prepare: fn() -> Exchange,
    /// What is timed. Each exchange waits for the replies to the one before.
    pub round: fn() -> Vec<Exchange>,
    pub is_pinned: bool,
    pub suits_predixy: bool,
    /// Added to the round trip to each server.
    pub distance: Duration,
    pub masters: usize,
}

const USUAL: Pattern = Pattern {
    name: "",
    title: "",
    prepare: Vec::new,
    round: Vec::new,
    is_pinned: false,
    suits_predixy: false,
    distance: Duration::ZERO,
    masters: 3,
};

const PUBLISH: Pattern = Pattern {
    name: "publish",
    title: "50 pipelined pairs of SET and PUBLISH",
    round: || pipelined(|it| [words(&format!("SET item:{it} 1")), words("PUBLISH news 1")]),
    suits_predixy: true,
    ..USUAL
};

pub const ALL: [Pattern; 9] = [
    Pattern {
        name: "multi",
        title: "50 pipelined MULTI, INCR, EXPIRE, EXEC",
        round: || pipelined(|_| ["MULTI", "INCR a", "EXPIRE a 60", "EXEC"].map(words)),
        ..USUAL
    },
    PUBLISH,
    Pattern { name: "publish-1", title: "The same, with one master", masters: 1, ..PUBLISH },
    Pattern {
        name: "rpop",
        title: "LPUSH, then RPOP",
        round: || vec![vec![words("LPUSH queue job")], vec![words("RPOP queue")]],
        suits_predixy: true,
        ..USUAL
    },
    Pattern {
        name: "brpop",
        title: "LPUSH, then a BRPOP that finds it",
        round: || vec![vec![words("LPUSH queue job")], vec![words("BRPOP queue 1")]],
        suits_predixy: true,
        ..USUAL
    },
    Pattern {
        name: "evalsha",
        title: "50 pipelined EVALSHA, in a pin",
        prepare: || vec![["SCRIPT", "LOAD", SCRIPT].map(String::from).into()],
        round: || {
            let digest = sha1_smol::Sha1::from(SCRIPT).digest();
            pipelined(|_| [words(&format!("EVALSHA {digest} 1 limits:a 60"))])
        },
        is_pinned: true,
        ..USUAL
    },
    Pattern {
        name: "eval-db1",
        title: "50 pipelined EVAL, in database 1",
        prepare: || vec![words("SELECT 1")],
        round: || pipelined(|_| [["EVAL", SCRIPT, "1", "limits:a", "60"].map(String::from).into()]),
        ..USUAL
    },
    Pattern {
        name: "lmove",
        title: "LMOVE across slots, there and back",
        prepare: || vec![words("LPUSH {a}list job")],
        round: || {
            let moves = ["LMOVE {a}list {b}list LEFT RIGHT", "LMOVE {b}list {a}list LEFT RIGHT"];
            moves.map(|it| vec![words(it)]).into()
        },
        ..USUAL
    },
    Pattern {
        name: "far",
        title: "10,000 pipelined GETs, 5 ms away",
        prepare: || (0..10_000).map(|it| words(&format!("SET key:{it} {it:064}"))).collect(),
        round: || vec![(0..10_000).map(|it| words(&format!("GET key:{it}"))).collect()],
        distance: Duration::from_millis(5),
        ..USUAL
    },
];

fn pipelined<const N: usize>(commands: impl Fn(usize) -> [Vec<String>; N]) -> Vec<Exchange> {
    vec![(0..PIPELINE).flat_map(commands).collect()]
}

fn words(command: &str) -> Vec<String> {
    command.split(' ').map(String::from).collect()
}
