//! A transaction within one slot is the server's own.

use std::thread;

use super::*;

#[test]
fn states_and_queueing_errors_match() {
    compare_script(
        "EXEC
         DISCARD
         MULTI
         EXEC
         MULTI
         SET a 1
         DISCARD
         GET a
         MULTI
         SET a 1
         NONSENSE x
         SET a 2
         EXEC
         MULTI
         SET a 1
         GET
         EXEC
         MULTI
         SET a 1
         EXEC now
         EXEC
         MULTI
         SET a 1
         RESET
         EXEC
         GET a",
    );
}

#[test]
fn commands_that_multi_does_not_take_match() {
    compare(|pair| {
        for command in ["MULTI", "WATCH a", "SAVE"] {
            pair.check_script("MULTI \n INCR a");
            // Valkey 9 adds the command's name.
            let name = format!("'{}' ", Command::new(command).word(0).to_lowercase());
            let expected = pair.oracle.call(command).error().replace(&name, "");
            assert_eq!(pair.proxied.call(command).error(), expected);
            pair.check_script("INCR a \n EXEC");
        }
    });
}

#[test]
fn errors_at_run_time_leave_the_other_commands_alone() {
    compare(|pair| {
        let commands = ["SET a x", "INCR a", "MSET a 1 b", "MOVE a 0", "SELECT 99", "APPEND a y"];
        assert_eq!(check_transaction(pair, &commands).items()[5], 2);
    });
}

#[test]
fn blocking_commands_do_not_wait() {
    compare(|pair| {
        check_transaction(
            pair,
            &[
                "BLPOP a 0",
                "BLMOVE a {a}2 LEFT LEFT 0",
                "BZPOPMIN a 0",
                "XREAD BLOCK 0 STREAMS a $",
                "RPUSH a x",
                "BRPOP a 0",
            ],
        );
    });
}

#[test]
fn other_commands_do_not_split_it() {
    let both = Differential::start();
    let commands = [
        "PING",
        "INCR a",
        "CLIENT SETNAME me",
        "PUBLISH b news",
        "COMMAND GETKEYS GET x",
        "CONFIG GET maxmemory",
        "UNWATCH",
        "INCR {a}2",
        "CLIENT GETNAME",
    ];
    both.compare(|pair| {
        let nodes = commands_on_nodes(&both.cluster, || drop(check_transaction(pair, &commands)));
        let unit = ["MULTI", "INCR a", "COMMAND GETKEYS GET x", "INCR {a}2", "EXEC"];
        assert!(nodes[2].windows(unit.len()).any(|run| run == unit), "{nodes:?}");
    });
}

#[test]
fn messages_are_published_once_and_in_order() {
    let both = Differential::start();
    both.compare(|pair| {
        let mut subscriber = both.connect(pair.protocol);
        subscriber.send("SUBSCRIBE a");
        subscriber.check_push();
        check_transaction(pair, &["PUBLISH a 1", "SET a 1", "PUBLISH a 2"]);
        check_transaction(pair, &["PUBLISH a never", "NONSENSE"]);
        check_transaction(pair, &["PUBLISH a 3", "SET b 1", "PUBLISH a 4", "PUBLISH c 1"]);
        pair.check("PUBLISH a 5");
        for number in 1..=5 {
            assert_eq!(subscriber.check_push().items()[2], number.to_string());
        }
        subscriber.send("UNSUBSCRIBE a");
        subscriber.check_push();
    });
}

#[test]
fn scripts_run_although_a_node_has_forgotten_them() {
    let both = Differential::start();
    both.compare(|pair| {
        let digest = pair.check(["SCRIPT", "LOAD", "return redis.call('INCR', KEYS[1])"]).text();
        both.cluster.on_every_node("SCRIPT FLUSH");
        let (known, unknown) = (format!("EVALSHA {digest} 1 a"), format!("EVALSHA {:040} 1 a", 0));
        check_transaction(pair, &["SET a 1", &known, &unknown, "EVAL return(7) 0", "GET a"]);
    });
}

#[test]
fn what_the_proxy_refuses_aborts_all() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {query_limit: 1mb}");
    let mut client = proxy.client();
    let large = format!("SET a {}", "x".repeat(600_000));
    for (commands, cause) in [
        (["SET a 1", "SWAPDB 0 1"], "does not support"),
        (["SET a 1", "GET __slotmux:x"], "reserved"),
        (["SET a 1", "MSETNX b 1 c 1"], "CROSSSLOT"),
        (["SET a 1", "EVAL return(1) 2 b c"], "CROSSSLOT"),
        ([&large, &large], "clients.query_limit"),
    ] {
        let replies = client.pipeline(wrapped(&commands));
        assert!(replies[2].error().contains(cause), "{replies:?}");
        assert!(replies[3].error().starts_with("EXECABORT"), "{replies:?}");
        assert!(client.call("GET a").is_nil());
    }
}

#[test]
fn the_queues_of_all_clients_share_the_memory_limit() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 2mb}");
    let (mut first, mut second) = (proxy.client(), proxy.client());
    let set = format!("SET a {}", "x".repeat(10_000));
    let commands = [&set[..]; 150];
    first.ok("MULTI");
    assert!(first.pipeline(commands).iter().all(|reply| *reply == "QUEUED"));
    assert_eq!(transact(&mut second, &commands).items().len(), 150, "one at a time may pass it");
    let replies = second.pipeline(wrapped(&[&set[..]; 250]));
    let mut errors = replies.iter().filter(|reply| reply.is_error()).map(Value::error);
    assert!(errors.next().unwrap().contains("clients.memory_limit"));
    assert!(errors.next().unwrap().starts_with("EXECABORT"));
    assert_eq!(first.call("EXEC").items().len(), 150);
    proxy.wait_for_metric("slotmux_client_buffer_bytes", &[], 0);
    assert_eq!(transact(&mut second, &commands).items().len(), 150);
}

#[test]
fn concurrent_transactions_are_isolated_and_share_a_connection() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let greetings = cluster.calls_on(2, "hello");
    thread::scope(|scope| {
        for number in 0..50 {
            let mut client = proxy.client().speaking(Protocol::BOTH[number % 2]);
            scope.spawn(move || {
                for _ in 0..100 {
                    let reply = transact(&mut client, &["INCR {a}1", "PING", "INCR {a}2"]);
                    assert_eq!(reply.items()[0], reply.items()[2]);
                }
            });
        }
    });
    assert_eq!(proxy.client().call("GET {a}2"), "5000");
    assert!(cluster.calls_on(2, "hello") - greetings < 10);
}

#[test]
fn reads_of_a_tracking_client_are_tracked() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut writer) = (proxy.client().speaking(Protocol::Resp3), proxy.client());
    reader.ok("CLIENT TRACKING ON");
    for (before, commands) in
        [("PING", &["GET a"][..]), ("WATCH {a}other", &["GET a"]), ("PING", &["MGET b a", "GET c"])]
    {
        reader.ok(before);
        assert!(!transact(&mut reader, commands).is_nil());
        writer.ok("INCR a");
        assert_eq!(reader.push().items()[1].texts(), ["a"], "{before} {commands:?}");
    }
}
