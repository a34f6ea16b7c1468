//! Random transactions of several connections, interleaved command by command.

use fastrand::Rng;

use super::*;

/// `K` is a key and `N` a small integer.
#[rustfmt::skip]
const COMMANDS: &[&str] = &[
    "SET K N", "GET K", "INCR K", "DEL K K", "MSET K N K N", "MGET K K K", "EXISTS K K",
    "RPUSH K N N", "LPOP K", "LMOVE K K LEFT RIGHT", "RENAME K K", "COPY K K", "SADD K N",
    "SINTERCARD 2 K K", "ZADD K N N", "ZPOPMIN K", "MOVE K 1", "PING", "ECHO N", "PUBLISH K N",
    "SELECT 0", "SELECT 1",
];
const CONTROLS: &[&str] = &["MULTI", "MULTI", "MULTI", "EXEC", "EXEC", "EXEC", "DISCARD"];
const RARE: &[&str] = &["GET", "NONSENSE"];

fn interleave(both: &Differential, extras: &[&str], keys: &[&str]) {
    let mut rng = Rng::with_seed(7);
    let mut pairs: Vec<_> = (0..4).map(|number| both.connect(Protocol::BOTH[number % 2])).collect();
    let mut is_open = [false; 4];
    for _ in 0..3000 {
        let number = rng.usize(..pairs.len());
        let template = *match rng.u8(..100) {
            0 => rng.choice(RARE),
            1..10 => rng.choice(extras),
            10..30 => rng.choice(CONTROLS),
            _ => rng.choice(COMMANDS),
        }
        .unwrap();
        // Servers differ in what these two do to an open transaction.
        if is_open[number] && (template == "MULTI" || template.starts_with("WATCH")) {
            continue;
        }
        is_open[number] =
            template == "MULTI" || is_open[number] && !matches!(template, "EXEC" | "DISCARD");
        let words = template.split(' ').map(|word| match word {
            "K" => rng.choice(keys).unwrap().to_string(),
            "N" => rng.u8(..5).to_string(),
            literal => literal.to_owned(),
        });
        pairs[number].check(words.collect::<Vec<_>>());
    }
    let mut inspector = both.connect(Protocol::Resp2);
    inspector.check_data();
    inspector.check("SELECT 1");
    inspector.check_data();
}

#[test]
fn watched_transactions_in_one_slot_match() {
    let keys = ["{a}1", "{a}2", "{a}3", "{a}4", "{a}5", "{a}6"];
    interleave(&Differential::start(), &["WATCH K", "WATCH K K", "UNWATCH"], &keys);
}

#[test]
fn transactions_across_slots_match() {
    let keys = ["a", "{a}2", "b", "{b}2", "c", "d"];
    interleave(&Differential::start(), &["DBSIZE", "KEYS a", "UNWATCH"], &keys);
}
