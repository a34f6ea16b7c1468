//! A pop that finds something costs one command, which does not block.

use super::*;

const SETTINGS: &str =
    "keyspace: {pins: [{name: p, prefixes: ['pin:']}, {name: g, groups: ['group:*:']}]}";

#[test]
fn it_is_answered_as_a_server_would_without_a_lease() {
    let both = Differential::with_config(SETTINGS);
    let (list, sorted) = ("RPUSH ~1 x y z", "ZADD ~1 1.5 x 2 y");
    for protocol in Protocol::BOTH {
        for (database, start) in [(0, "{a}"), (1, "{a}"), (0, "pin:"), (0, "group:7:")] {
            let mut pair = both.connect(protocol);
            pair.check(format!("SELECT {database}"));
            for (fill, pop) in [
                (list, "BRPOP ~1 0"),
                (list, "BLPOP ~2 ~1 0"),
                (list, "BLMPOP 0 2 ~2 ~1 RIGHT COUNT 2"),
                (list, "BLMOVE ~1 ~2 RIGHT LEFT 0"),
                (list, "BRPOPLPUSH ~1 ~2 0"),
                (sorted, "BZPOPMIN ~1 0"),
                (sorted, "BZPOPMAX ~2 ~1 0"),
                (sorted, "BZMPOP 0 1 ~1 MIN"),
            ] {
                pair.check_script(
                    &format!("{fill}\n{pop}\nEXISTS ~2\nDEL ~1 ~2").replace('~', start),
                );
            }
        }
    }
    for command in "brpop blpop blmpop blmove brpoplpush bzpopmin bzpopmax bzmpop llen".split(' ') {
        assert_eq!(both.cluster.calls(command), 0, "{command}");
    }
}

#[test]
fn the_first_of_several_queues_in_different_slots_needs_no_look() {
    let both = Differential::with_config(SETTINGS);
    let mut pair = both.connect(Protocol::Resp2);
    pair.check_script("SELECT 1\nRPUSH a 1 2\nRPUSH c 3\nBRPOP a b c 2\nBRPOP a b c 2");
    assert_eq!(["rpop", "llen"].map(|it| both.cluster.calls_on(2, it)), [2, 0]);
    pair.check_script("BRPOP a b c 2\nBRPOP a b c 0.01\nSET a text\nBRPOP a b c 2");
}

#[test]
fn consumers_of_a_backlog_do_not_stand_in_line() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut consumers = [(); 4].map(|()| proxy.client());
    for consumer in &mut consumers {
        consumer.ok(Command::new("RPUSH a").args(["x"; 50]));
    }
    let counts = consumers.each_mut().map(|it| it.send_all(["BRPOP a 0"; 50]));
    consumers.iter_mut().zip(counts).for_each(|(it, count)| drop(it.replies(count)));
    assert_eq!(["rpop", "llen", "brpop"].map(|it| cluster.calls(it)), [200, 0, 0]);
}
