//! `keyspace.atomic`. Keys `b`, `c` and `a` are on nodes 0, 1 and 2, and their slots are in that order.

mod commands;
mod costs;
mod every_command;
mod faults;
mod isolation;
mod prefixes;
mod rights;
mod scripts;
mod setting;

use crate::support::*;

const ALL: &str = "keyspace: {atomic: all}";

const TRANSFER: &str = "redis.call('decrby', KEYS[1], ARGV[1]) \
    return redis.call('incrby', KEYS[2], ARGV[1])";

fn eval(script: &str, rest: &str) -> Command {
    Command::new("EVAL").arg(script).args(rest.split_whitespace())
}

/// Compares a scenario in databases 0 and 1, in both protocols.
#[track_caller]
fn compare_atomic(scenario: impl Fn(&mut Pair)) {
    let both = Differential::atomic();
    both.compare(&scenario);
    both.compare(|pair| {
        pair.check("SELECT 1");
        scenario(pair);
        pair.check_data();
    });
    assert_nothing_is_left(&both.cluster);
}

/// Proxies that have all seen that each has the setting.
fn fleet<const N: usize>(cluster: &Cluster) -> [Proxy; N] {
    let proxies = [(); N].map(|()| Proxy::launcher(cluster).config(ALL).workers(2).start());
    proxies.iter().for_each(|proxy| proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1));
    proxies
}

#[track_caller]
fn assert_nothing_is_left(cluster: &Cluster) {
    eventually("no lock, intent or copy is left", || {
        let own = |node| cluster.client(node).ok("KEYS __slotmux:a[tc]*").items().len();
        cluster.masters().into_iter().map(own).sum::<usize>() == 0
    });
}
