use proptest::prelude::*;

use super::*;
use crate::keyspace::{Names, Pin};

/// Ties are parted by commas. A star at a key's end makes it a pattern.
fn ties_of(text: &str) -> Ties {
    let mut ties = Ties::new(1 << 20, |(), ()| {});
    for keys in text.split(", ") {
        ties.add((), tie_of(keys.split(' '))).unwrap();
    }
    ties
}

fn tie_of<'a>(keys: impl Iterator<Item = &'a str>) -> Tie {
    let member = |key: &str| match key.strip_suffix('*') {
        Some(start) => Member::start(start.as_bytes()),
        None => Member::key(key.as_bytes()),
    };
    Tie { members: keys.map(member).collect(), ..Tie::default() }
}

fn solved(ties: &Ties, given: &Names, bystanders: &Bystanders) -> Names {
    let mut taken = given.pins().iter().map(|pin| pin.name.clone()).collect();
    Names::new(solve(0, ties, given, bystanders, &mut taken)).unwrap()
}

fn shown(names: &Names) -> String {
    let entries = |pin: &Pin| {
        let prefixes = pin.own_prefixes().map(|it| String::from_utf8_lossy(it).into_owned());
        Vec::from_iter(prefixes.chain(pin.groups.iter().map(ToString::to_string))).join(" ")
    };
    let mut pins = Vec::from_iter(names.pins().iter().map(entries));
    pins.sort();
    pins.join(", ")
}

#[test]
fn the_narrowest_pins_are_found() {
    for (ties, expected) in [
        ("bull:mail:wait bull:mail:17 bull:mail:id, bull:sms:1 bull:sms:2", "bull:*:"),
        ("bull:a:wait bull:a:id, bull:a:1 bull:b:wait", "bull:"),
        ("bull:queue-170:wait bull:queue-170:id", "bull:*:"),
        ("lock:order:17 lock-signal:order:17", "lock-signal:* lock:*"),
        ("lock:report lock-signal:report", "lock-signal:* lock:*"),
        ("app:user:17:cart-a app:user:17:cart-b", "app:user:*:"),
        ("cart:17:items user:17", "cart:*: user:*:"),
        ("set-meta-9f3ac01d-77.j set-meta-9f3ac01d-77.t", "set-meta-*."),
        ("app_queues:mail app_queues:mail:delayed", "app_queues:*:"),
        ("b_x_done b_x_running", "b_*_"),
        ("17:cart 17:name", "*:"),
        ("order:17 17", "order:*"),
        ("api@1700000001 api@1700000002", "api@"),
        ("app:account:1 app:account:2", "app:account:"),
        ("rq:job:1 rq:queue:mail", "rq:"),
        ("stock_apple stock_pear", "stock_"),
        ("key1 key2", "key"),
        (":1:lock:17 :1:signal:17", ":1:lock:* :1:signal:*"),
        (
            "shop:eu-west-1:lock:17 shop:eu-west-1:signal:17",
            "shop:eu-west-1:lock:* shop:eu-west-1:signal:*",
        ),
        ("b2bshop:orders b2bshop:stock:17", "b2bshop:"),
        ("day:2026-12-10 day:2026-12-11", "day:"),
        ("acct:ann:total acct:bob:total", "acct:"),
        ("app:lock:a app:signal:a, app:lock:b app:signal:b", "app:lock:* app:signal:*"),
        (
            "in:ann@x.org:a in:ann@x.org:b, in:bob@x.org:a in:bob@x.org:b, in:cy@x.org:a in:cy@x.org:b",
            "in:*:",
        ),
        ("t:ann:u:1:a t:ann:u:1:b, t:bob:u:2:a t:bob:u:2:b, t:cy:u:1:a t:cy:u:1:b", "t:*:"),
        ("{ann}:a total, {bob}:a total, {cy}:a total", "total {"),
        ("q:mail 1700000001", "0 1 2 3 4 5 6 7 8 9 q:"),
        ("q:{a} q:{b}", "q:"),
        ("ids weight_*", "ids weight_"),
        ("dramatiq dramatiq:default dramatiq:default.msgs", "dramatiq"),
        ("商品:1 商品:2", "商品:"),
        ("celery celery\x06\x163 unacked", "celery unacked"),
        ("user:ann:1 user:ann:2, user:bob:1 user:bob:2, user:cy:1 user:cy:2", "user:*:"),
        ("lock:a lock:b, lock:a wake:{lock:a}", "lock: wake:{lock:"),
        ("a:1 a:2, b:1 b:2", "a:, b:"),
        ("{u1}:a {u1}:b, solo", ""),
    ] {
        let names = solved(&ties_of(ties), &Names::default(), &Bystanders::default());
        assert_eq!(shown(&names), expected, "{ties}");
    }
}

#[test]
fn bystanders_stay_spread() {
    for (ties, others, expected) in [
        ("app:stock:1 app:orders", "app:cache:", "app:orders app:stock:"),
        ("app:lock:a app:lock:b", "app:cache:", "app:lock:"),
        ("app:prod:orders app:prod:stock:1", "app:prod:cache:", "app:prod:orders app:prod:stock:"),
        ("app:prod:queue app:prod:running", "app:prod:cache:", "app:prod:queue app:prod:running"),
        ("bull:mail:wait bull:mail:id", "bull:idle:", "bull:*:"),
    ] {
        let mut sample = Vec::from_iter((0..50).map(|it| format!("{others}{it}").into_bytes()));
        sample.push(format!("{others}id").into());
        let ties = ties_of(ties);
        let bystanders = Bystanders::among(sample, 0, &ties, &ties_of("a"));
        assert_eq!(shown(&solved(&ties, &Names::default(), &bystanders)), expected);
    }
}

#[test]
fn given_pins_only_grow() {
    for (given, ties, expected) in [
        ("lock:1 lock:2", "lock:a wake:{lock:a}", "lock: wake:{lock:"),
        ("lock:1 signal:1", "lock:a wake:{lock:a}", "lock:* signal:* wake:{lock:*}"),
        ("lock:1 signal:1", "lock:a lock:b", "lock: signal:"),
        ("bull:a:1 bull:a:2", "bull:b:wait bull:b:id", "bull:a:, bull:b:"),
    ] {
        let given = solved(&ties_of(given), &Names::default(), &Bystanders::default());
        assert_eq!(shown(&solved(&ties_of(ties), &given, &Bystanders::default())), expected);
    }
}

#[test]
fn names_without_digits_take_bounded_memory() {
    let (mut ties, mut rng) =
        (Ties::<(), ()>::new(64 << 10, |(), ()| {}), fastrand::Rng::with_seed(1));
    let mut name = |length| String::from_iter((0..length).map(|_| rng.char('g'..='k')));
    for _ in 0..5000 {
        let (user, from, to) = (name(7), name(2), name(2));
        for keys in [
            [format!("cart:{user}:items"), format!("cart:{user}:total")],
            [format!("app:account:{from}"), format!("app:account:{to}")],
        ] {
            ties.add((), tie_of(keys.iter().map(String::as_str))).unwrap();
        }
    }
    assert!(ties.iter().count() < 100);
    let names = solved(&ties, &Names::default(), &Bystanders::default());
    assert_eq!(shown(&names), "app:account:, cart:*:");
}

proptest! {
    #![proptest_config(crate::keyspace::seeded(1500))]

    /// Also those that were dropped as being of a known kind.
    #[test]
    fn the_pins_are_valid_and_serve_every_tie(
        sets in prop::collection::vec(
            prop::collection::vec(r"(a|b|\{)?[:.]?(a|b|1|2|11)?([:.}](a|1|2)){0,2}\*?", 1..4),
            1..12,
        ),
        most_bytes in prop::sample::select(vec![4000, 1 << 20]),
    ) {
        let mut ties = Ties::<(), ()>::new(most_bytes, |(), ()| {});
        let sets = sets.iter().map(|keys| tie_of(keys.iter().map(String::as_str)));
        let added = Vec::from_iter(sets.filter(|tie| ties.add((), tie.clone()).is_some()));
        let names = solved(&ties, &Names::default(), &Bystanders::default());
        for tie in added {
            prop_assert!(tie.holds_under(&names), "{tie:?} under {}", shown(&names));
        }
    }
}
