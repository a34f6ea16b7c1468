//! A client with much to do lets the others go in between.

use super::*;

/// MONITOR shows the order in which a worker takes requests.
#[test]
fn a_stream_of_local_commands_is_served_in_turns() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for flood in ["PING", "SELECT 0"] {
        let [mut monitor, mut flooder, mut bystander] = clients(&proxy, 3).try_into().ok().unwrap();
        monitor.ok("MONITOR");
        at_once(&proxy, || {
            flooder.send_raw(format!("{flood}\r\n").repeat(6000).as_bytes());
            bystander.send("GET a");
        });
        let ahead = (0..).take_while(|_| !monitor.reply().text().contains("GET")).count();
        assert!(ahead <= 2100, "{ahead} times {flood} went first");
        assert_eq!(flooder.replies(6000).len(), 6000);
    }
}

#[test]
fn a_command_with_many_keys_keeps_its_place_in_the_order() {
    compare(|pair| {
        let keys: Vec<_> = (0..3000).map(|number| format!("key:{number}")).collect();
        let mset = Command::new("MSET").args(keys.iter().flat_map(|key| [key, key]));
        let [mget, del] = ["MGET", "DEL"].map(|name| Command::new(name).args(&keys));
        pair.check_pipeline([mset, "APPEND key:7 x".into(), mget, del, "GET key:7".into()]);
    });
}

#[test]
fn a_long_script_is_read_while_others_are_served() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let [mut author, mut bystander] = clients(&proxy, 2).try_into().ok().unwrap();
    let body = format!("local x {} return redis.call('get', KEYS[1])", "x = 1 ".repeat(50_000));
    author.send(["EVAL", &body, "1", "a"]);
    (0..30).for_each(|_| drop(bystander.ok("INCR a")));
    assert!(author.reply().text().parse::<u32>().unwrap() >= 10);

    let register = "redis.register_function('f', function(KEYS)";
    author.ok(["FUNCTION", "LOAD", &format!("#!lua name=long\n{register} {body} end)")]);
    bystander.ok("SET a 0");
    author.send("FCALL f 1 a");
    (0..30).for_each(|_| drop(bystander.ok("INCR a")));
    assert!(author.reply().text().parse::<u32>().unwrap() >= 10);
}

#[test]
fn a_small_request_passes_a_burst_of_large_replies() {
    let cluster = Cluster::start();
    store(&cluster, 1, MIB);
    for (count, depth) in [(1, 30), (30, 1)] {
        let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 64mb}");
        let (mut flooders, mut bystander) = (clients(&proxy, count), clients(&proxy, 1).remove(0));
        let mut monitor = cluster.client_for("a");
        monitor.ok("MONITOR");
        at_once(&proxy, || {
            flooders.iter_mut().for_each(|it| _ = it.send_all(vec!["GET {a}0"; depth]));
            bystander.send("INCR {a}count");
        });
        let commands = std::iter::repeat_with(|| monitor.reply().text());
        let ahead = commands.take_while(|it| !it.contains("INCR")).filter(|it| it.contains("{a}0"));
        // The proxy's own first requests may have opened the window a little.
        assert!(ahead.count() < 25);
        assert!(!bystander.reply().is_error());
        for flooder in &mut flooders {
            assert!(flooder.replies(depth).iter().all(|reply| reply.bytes().len() == MIB));
        }
    }
}

#[test]
fn clients_that_are_passed_keep_their_own_order() {
    let cluster = Cluster::start();
    store(&cluster, 1, MIB);
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 64mb}");
    let mut clients = clients(&proxy, 20);
    at_once(&proxy, || {
        for (number, client) in clients.iter_mut().enumerate() {
            let count = format!("INCR {{a}}count{number}");
            let read = if number % 3 == 0 { "STRLEN {a}0" } else { "GET {a}0" };
            client.send_all([&*count, read, &count, &count].repeat(4));
        }
    });
    for client in &mut clients {
        let replies = client.replies(16);
        let counts = replies.chunks(4).flat_map(|it| [&it[0], &it[2], &it[3]]);
        assert!(counts.map(Value::integer).eq(1..=12));
    }
}
