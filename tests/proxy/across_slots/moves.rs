//! Moves between slots whose proxy stays alive.

use std::thread;

use super::gate::{DELIVER, Gated, STEPS, TAKE};
use super::{assert_nothing_is_left, scratch_keys, stored_keys};
use crate::support::*;

#[test]
fn every_type_keeps_its_value_and_expiry() {
    compare_script(
        "SET a text EXAT 4000000000 \n RPUSH b old \n RENAME a b \n EXPIRETIME b \n RENAME a b
         HSET a field value \n RENAMENX a b \n RENAME a b \n EXPIRETIME b \n RENAMENX b c
         XADD a 1-1 f v \n XGROUP CREATE a g 0 \n XREADGROUP GROUP g me STREAMS a >
         RENAME a b \n XPENDING b g \n MOVE b 1
         RPUSH a 1 2 3 \n RPUSH d 0 \n EXPIREAT d 4000000000 \n LMOVE a c LEFT LEFT
         LMOVE a d LEFT RIGHT \n BLMOVE a d RIGHT LEFT 0 \n BRPOPLPUSH a d 0 \n EXPIRETIME d
         RPOPLPUSH a c \n BLMOVE c d LEFT LEFT 0 \n BLMOVE a d UP LEFT x \n BLMOVE a d LEFT LEFT x
         SADD a x y \n SADD e x \n SMOVE a e x \n SMOVE a e z \n SMOVE a c z \n SMOVE b c x",
    );
}

#[test]
fn an_empty_source_costs_no_write() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    assert!(proxy.client().call("RPOPLPUSH a b").is_nil());
    assert_eq!(cluster.calls("set") + cluster.calls("hset") + cluster.calls("eval"), 0);
}

#[test]
fn a_destination_that_changes_in_mid_move_sends_the_value_back() {
    let cluster = Cluster::start();
    let (gated, direct) = (Gated::start(&cluster), Proxy::start(&cluster));
    let mut other = direct.client();
    for (fill, command, read) in [
        ("RPUSH a 1 2 3", "LMOVE a b LEFT RIGHT", "LRANGE a 0 -1"),
        ("RPUSH a 1 2 3", "BRPOPLPUSH a b 0", "LRANGE a 0 -1"),
        ("SADD a 1", "SMOVE a b 1", "SMEMBERS a"),
        ("SADD a 1", "SMOVE a b 1", "EXPIRETIME a"),
        ("RPUSH a 1", "LMOVE a b LEFT RIGHT", "EXPIRETIME a"),
        ("SET a 1 EXAT 4000000000", "RENAMENX a b", "EXPIRETIME a"),
    ] {
        other.pipeline(["DEL a b", fill, "EXPIREAT a 4000000000"]);
        let before = other.call(read);
        let mut mover = gated.run_up_to(DELIVER, command);
        assert_ne!(other.call(read), before);
        other.ok("SET b taken");
        gated.open();
        let reply = mover.reply();
        assert!(reply == 0 || reply.error().starts_with("WRONGTYPE"), "{command}: {reply:?}");
        assert_eq!(other.call(read), before, "{command}");
        assert_eq!(other.call("GET b"), "taken");
        assert_nothing_is_left(&cluster);
    }
}

#[test]
fn a_value_that_neither_key_will_take_is_kept_aside() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    cluster.client_for("a").ok("RPUSH a precious");
    let mut mover = gated.run_up_to(DELIVER, "RPOPLPUSH a b");
    for key in ["a", "b"] {
        cluster.client_for(key).ok(["SET", key, "text"]);
    }
    gated.open();
    assert!(mover.reply().error().contains("stranded"));
    let [key] = &stored_keys(&cluster, "*stranded*")[..] else { panic!("one stranded key") };
    assert_eq!(cluster.client_for(key).call(["LPOP", key]), "precious");
    eventually("the log names the key", || gated.proxy.log().contains(key));
    gated.proxy.wait_for_metric("slotmux_cross_slot_stranded_moves_total", &[], 1);
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_value_that_is_evicted_in_mid_move_is_reported() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    cluster.client_for("a").ok("SET a value");
    let mut mover = gated.run_up_to(DELIVER, "RENAMENX a b");
    cluster.client_for("a").ok(["DEL", &stored_keys(&cluster, "*staged*")[0]]);
    cluster.client_for("b").ok("SET b taken");
    gated.open();
    assert!(mover.reply().error().contains("lost"));
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_value_that_cannot_be_carried_stays_in_its_source() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    let mut client = gated.proxy.client();
    client.pipeline(["SET a fragile", "SET b kept"]);
    let reply = client.call("RENAME a b");
    assert!(reply.error().contains("nothing was moved"), "{reply:?}");
    assert_eq!(client.call("MGET a b").texts(), ["fragile", "kept"]);

    let limited = Proxy::with_config(&cluster, "keyspace: {gather_limit: 1kb}");
    let large: Vec<_> = (0..5000).map(|_| fastrand::u8(..)).collect();
    client.ok(Command::new("RPUSH c").arg(&large));
    client.ok("EXPIREAT c 4000000000");
    for length in 1..=2 {
        assert!(limited.client().call("RPOPLPUSH c d").error().contains("keyspace.gather_limit"));
        assert_eq!(client.pipeline(["LLEN c", "EXPIRETIME c"]), [length, 4_000_000_000]);
        client.ok("LPUSH c small");
    }
    assert_eq!(client.call("RPOPLPUSH c d").bytes(), large);
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_lost_reply_at_any_step_moves_one_element_and_returns_it() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    let mut client = gated.proxy.client();
    client.pipeline(["RPUSH c first", "RPOPLPUSH c d"]);
    assert_nothing_is_left(&cluster);
    assert_eq!(gated.steps_seen(), STEPS);
    for step in 0..STEPS {
        client.pipeline(["DEL a b", "RPUSH a 1 2"]);
        gated.lose_reply_to(step);
        assert_eq!(client.call("LMOVE a b LEFT LEFT"), "1", "step {step}");
        assert_eq!(client.call("LRANGE a 0 -1").texts(), ["2"]);
        assert_eq!(client.call("LRANGE b 0 -1").texts(), ["1"]);
        assert_nothing_is_left(&cluster);
    }
}

#[test]
fn a_flush_cancels_moves_in_progress() {
    let cluster = Cluster::start();
    let (gated, direct) = (Gated::start(&cluster), Proxy::start(&cluster));
    let mut other = direct.client();
    for flush in ["FLUSHDB", "FLUSHALL"] {
        for step in [TAKE, DELIVER] {
            other.ok("SET a old");
            let mut mover = gated.run_up_to(step, "RENAME a b");
            other.ok(flush);
            gated.open();
            mover.reply();
            assert_eq!(other.call("EXISTS a b"), 0, "{flush} at step {step}");
            assert_nothing_is_left(&cluster);
        }
    }
}

#[test]
fn a_missing_right_at_any_step_loses_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {auth: cluster}");
    let lacks = "eval del dump pexpiretime persist hset restore".split(' ');
    let rules = lacks.map(|command| format!("~* +@all -{command}"));
    let others = ["~a ~b +@all".into(), "~a ~b ~__slotmux:across:* +@all".into()];
    for (number, rules) in rules.chain(others).enumerate() {
        cluster.on_every_node(format!("ACL SETUSER user{number} on >secret {rules}"));
        cluster.client_for("a").pipeline(["DEL a", "RPUSH a x"]);
        cluster.client_for("b").ok("DEL b");
        let mut client = proxy.client();
        client.ok(format!("AUTH user{number} secret"));
        let reply = client.call("LMOVE a b LEFT LEFT");
        let lengths = client.pipeline(["LLEN a", "LLEN b"]);
        assert_eq!(lengths, if reply == "x" { [0, 1] } else { [1, 0] }, "{rules}: {reply:?}");
        assert!(reply == "x" || !rules.contains("across"), "{reply:?}");
        assert_nothing_is_left(&cluster);
    }
}

#[test]
fn concurrent_consumers_get_each_element_once() {
    const ELEMENTS: usize = 600;
    let cluster = Cluster::start();
    let proxies = [(); 2].map(|()| Proxy::launcher(&cluster).workers(2).start());
    let commands =
        ["RPOPLPUSH a b", "BLMOVE a b LEFT LEFT 0", "BLPOP c a 0", "LMPOP 2 c a LEFT", "BLPOP a 0"];
    let consume = |proxy: &Proxy, command: &str| {
        let (mut client, mut taken) = (proxy.client(), Vec::new());
        loop {
            let mut reply = client.ok(command);
            if reply.is_nil() {
                thread::sleep(std::time::Duration::from_millis(1));
                continue;
            }
            while let Value::Array(items) = reply {
                reply = items.last().unwrap().clone();
            }
            match reply.text().parse::<usize>() {
                Ok(number) => taken.push((number, command.contains("a b"))),
                Err(_) => return taken,
            }
        }
    };
    let mut taken: Vec<_> = thread::scope(|scope| {
        let consumers = proxies.iter().flat_map(|proxy| commands.map(|command| (proxy, command)));
        let consumers: Vec<_> = consumers
            .map(|(proxy, command)| scope.spawn(move || consume(proxy, command)))
            .collect();
        let mut producer = proxies[0].client();
        (0..ELEMENTS).for_each(|number| drop(producer.ok(format!("RPUSH a {number}"))));
        eventually("the queue is empty", || producer.call("LLEN a") == 0);
        producer.ok(Command::new("RPUSH a").args(consumers.iter().map(|_| "stop")));
        consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
    });
    taken.sort();
    assert!(taken.iter().map(|(number, _)| *number).eq(0..ELEMENTS));
    let delivered = proxies[0].client().call("LRANGE b 0 -1").texts();
    let mut delivered: Vec<usize> = delivered.iter().filter_map(|it| it.parse().ok()).collect();
    delivered.sort();
    taken.retain(|(_, was_moved)| *was_moved);
    assert_eq!(delivered, taken.iter().map(|(number, _)| *number).collect::<Vec<_>>());
    eventually("only receipts are left", || {
        scratch_keys(&cluster).iter().all(|key| key.contains("ticket"))
    });
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn a_refused_move_keeps_the_expiry_of_hash_fields_on_newer_servers() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    let mut source = cluster.client_for("a");
    source.pipeline(["HSET a f 1 g 2", "HEXPIREAT a 4000000000 FIELDS 1 f"]);
    let mut mover = gated.run_up_to(DELIVER, "RENAMENX a b");
    cluster.client_for("b").ok("SET b taken");
    gated.open();
    assert_eq!(mover.reply(), 0);
    assert_eq!(source.call("HEXPIRETIME a FIELDS 2 f g").items(), [4_000_000_000, -1]);
}
