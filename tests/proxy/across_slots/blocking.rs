//! Waiting for the first of several keys, and for the source of a move.

use std::time::{Duration, Instant};

use super::{blocked, wait_for_waiters};
use crate::support::*;

#[test]
fn replies_that_need_no_producer() {
    compare_script(
        "RPUSH b 1 2 3 4 5 \n RPUSH c 6 \n ZADD y 1.5 x 2 y inf z 4 w \n SET s text
         BLPOP a b c 0 \n BRPOP a a c b 0 \n BLMPOP 0 2 a b RIGHT COUNT 2 \n BLPOP b s 0
         BLPOP a s b 0 \n BZPOPMIN a y 0 \n BZPOPMAX a y 0 \n BZMPOP 0 2 a y MIN COUNT 5
         BZPOPMIN a b 0 \n BLPOP a c 0.01 \n BZPOPMAX a c 0.01 \n BLMPOP 0.01 2 a c LEFT
         BLMOVE a c LEFT LEFT 0.01 \n BRPOPLPUSH a s 0.01 \n BRPOPLPUSH s a 0
         BLPOP a b -1 \n BLPOP a b x \n BLMPOP x 2 a c UP \n BLMPOP 0 2 a c LEFT COUNT 0
         BZMPOP 0 2 a c MIN COUNT \n BLMPOP 0 2 a c LEFT COUNT 1 COUNT 2 \n LMPOP 3 a b c",
    );
}

#[test]
fn every_blocking_form_wakes_with_the_servers_reply() {
    let both = Differential::start();
    both.compare(|pair| {
        let mut producer = both.connect(Protocol::Resp2);
        for (command, feed) in [
            ("BLPOP a b 0", "RPUSH b 1 2"),
            ("BRPOP a b 0", "RPUSH a 1 2"),
            ("BLMPOP 0 2 a b LEFT COUNT 2", "RPUSH b 1 2 3"),
            ("BZPOPMIN a b 0", "ZADD b 0.5 x 2 y"),
            ("BZPOPMAX a b 0", "ZADD a 0.5 x 2 y"),
            ("BZMPOP 0 2 a b MAX", "ZADD b 0.5 x 2 y"),
            ("BLMOVE a b LEFT RIGHT 0", "RPUSH a 1 2"),
            ("BRPOPLPUSH a b 0", "RPUSH a 1 2"),
            ("XREAD BLOCK 0 STREAMS a b $ $", "XADD b 1-1 f v"),
        ] {
            producer.check("DEL a b");
            pair.send(command);
            wait_for_waiters(&both.proxy, 1);
            eventually("the standalone server blocks too", || {
                producer.oracle.ok("INFO clients").field("blocked_clients").unwrap() == "1"
            });
            // A key of another type wakes nobody.
            producer.check_script(&format!("SET a text \n DEL a \n {feed}"));
            pair.check_reply_to(command);
            producer.check_data();
        }
    });
}

#[test]
fn waiters_of_all_workers_are_served_in_order_of_arrival() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(3).start();
    let commands = ["BLPOP a b 0", "BLPOP c b 0", "BLMOVE b d LEFT LEFT 0"];
    let mut waiters: Vec<_> =
        (0..9).map(|number| blocked(&proxy, number + 1, commands[number % 3])).collect();
    proxy.client().ok("RPUSH b 0 1 2 3 4 5 6 7 8");
    for (number, waiter) in waiters.iter_mut().enumerate() {
        let reply = waiter.reply();
        let element = if number % 3 == 2 { &reply } else { &reply.items()[1] };
        assert_eq!(*element, number.to_string());
    }
}

#[test]
fn an_earlier_key_that_was_filled_first_is_popped_first() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut consumer, mut high, mut low) =
        (proxy.client(), cluster.client_for("a"), cluster.client_for("b"));
    for _ in 0..200 {
        consumer.send("BLPOP a b 0");
        high.ok("RPUSH a urgent");
        low.ok("RPUSH b later");
        assert_eq!(consumer.reply().texts(), ["a", "urgent"]);
        low.ok("DEL b");
    }
}

#[test]
fn a_waiter_that_leaves_or_is_unblocked_takes_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut other = proxy.client();
    for command in ["BLPOP a b 0", "BRPOPLPUSH b c 0"] {
        drop(blocked(&proxy, 1, command));
        for reason in ["TIMEOUT", "ERROR"] {
            wait_for_waiters(&proxy, 0);
            let mut waiter = proxy.client();
            let id = waiter.call("CLIENT ID").integer();
            waiter.send(command);
            wait_for_waiters(&proxy, 1);
            assert_eq!(other.call(format!("CLIENT UNBLOCK {id} {reason}")), 1);
            let reply = waiter.reply();
            assert!(if reason == "ERROR" { reply.is_error() } else { reply.is_nil() }, "{reply:?}");
        }
        assert_eq!(other.pipeline(["RPUSH b x", "LPOP b"])[1], "x");
    }
}

#[test]
fn what_is_popped_for_a_client_that_has_just_left_goes_back() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut node = cluster.client_for("b");
    node.pipeline(["RPUSH b 1 2 3", "CLIENT PAUSE 60000 WRITE"]);
    let mut client = proxy.client();
    client.send("BLMPOP 0 2 a b LEFT COUNT 2");
    eventually("the pop waits at the node", || {
        node.ok("INFO clients").field("blocked_clients").unwrap() != "0"
            && node.ok("CLIENT LIST").text().contains("cmd=lmpop")
    });
    client.finish_sending();
    // The proxy's one worker has seen the first client leave by the time that it answers these.
    assert_eq!(proxy.client().pipeline(["EXISTS a", "EXISTS c"]), [0, 0]);
    node.ok("CLIENT UNPAUSE");
    eventually("the elements are back", || cluster.calls("lpush") == 2);
    assert_eq!(node.call("LRANGE b 0 -1").texts(), ["1", "2", "3"]);
}

#[test]
fn a_thousand_idle_waiters_cost_next_to_nothing() {
    const WAITERS: usize = 1000;
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let commands = ["BRPOP a b c 0", "XREAD BLOCK 0 STREAMS d e $ $"];
    let mut waiters: Vec<_> = (0..WAITERS).map(|_| proxy.client()).collect();
    waiters.iter_mut().zip(commands.iter().cycle()).for_each(|(it, command)| it.send(*command));
    wait_for_waiters(&proxy, WAITERS);
    let load = || ["llen", "xlen", "xread", "rpop"].map(|it| cluster.calls(it)).iter().sum::<u64>();
    let mut settled = load();
    eventually("the waiters have settled", || {
        waiters[0].is_silent_for(Duration::from_millis(300))
            && std::mem::replace(&mut settled, load()) == settled
    });

    // Every five seconds the first of each line looks at its three lists, or two streams twice.
    let start = Instant::now();
    eventually("the backstop polls", || load() > settled);
    let commands_sent = load() - settled;
    assert!(commands_sent <= 7 * (start.elapsed().as_secs() / 5 + 2), "{commands_sent}");
    let connections = cluster.client(0).ok("CLIENT LIST").text().lines().count();
    assert!(connections < 20, "{connections}");

    let mut producer = proxy.client();
    producer.ok(Command::new("RPUSH c").args(["x"; WAITERS / 2]));
    producer.ok("XADD e 1-1 f v");
    waiters.iter_mut().for_each(|waiter| assert!(!waiter.reply().items().is_empty()));
}

#[test]
fn a_waiter_follows_its_key_through_migration_and_failover() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    let proxy = Proxy::start(&cluster);
    let disturbances: [&dyn Fn(); 3] = [
        &|| cluster.move_slot(slot_of("b"), 1),
        &|| cluster.failover(cluster.replicas_of(1)[0]),
        &|| drop(cluster.begin_migration(slot_of("b"), 2)),
    ];
    for disturb in disturbances {
        let mut waiter = blocked(&proxy, 1, "BLPOP a b 0");
        disturb();
        proxy.client().ok("RPUSH b x");
        assert_eq!(waiter.reply().texts(), ["b", "x"]);
    }
}

#[test]
fn waiters_are_served_where_tracking_is_denied() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -client|tracking");
    let proxy = Proxy::start(&cluster);
    let mut waiter = blocked(&proxy, 1, "BLPOP a b 0");
    eventually("the waiter polls", || cluster.calls("llen") > 8);
    cluster.client_for("b").ok("RPUSH b x");
    assert_eq!(waiter.reply().texts(), ["b", "x"]);
}

#[test]
fn a_waiter_that_a_frozen_node_holds_up_lets_others_pass_and_still_times_out() {
    let cluster =
        Cluster::with_plan(ClusterPlan { node_timeout: 2 * PATIENCE, ..Default::default() });
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 2m}");
    let mut stuck = blocked(&proxy, 1, "BLPOP a b 6");
    let mut next = blocked(&proxy, 2, "BLPOP c b 0");
    cluster.server(2).freeze().unwrap();
    cluster.client(0).ok("RPUSH b x");
    assert_eq!(next.reply().texts(), ["b", "x"]);
    assert!(stuck.reply().is_nil());
}
