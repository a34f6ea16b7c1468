//! `clients.memory_limit` under loads that would take many times as much.

use std::thread;
use std::time::Duration;

use super::*;

const LIMIT: usize = 32 * MIB;

struct Limited {
    proxy: Proxy,
    idle: usize,
}

impl Limited {
    fn start(cluster: &Cluster) -> Self {
        let config = format!("clients: {{memory_limit: {}mb}}", LIMIT / MIB);
        let proxy = Proxy::launcher(cluster).config(&config).workers(2).start();
        Self { idle: proxy.memory("RssAnon") as usize, proxy }
    }

    #[track_caller]
    fn assert_within_bound(&self, largest_value: usize) {
        let peak = (self.proxy.memory("VmHWM") - self.proxy.memory("RssFile")) as usize - self.idle;
        assert!(peak <= 2 * LIMIT + largest_value, "the proxy took {} MiB", peak / MIB);
    }
}

/// Sends the requests, lets the replies pile up, and then has every client check its own.
fn pile_up(clients: &mut [Client], requests: &[String], check: impl Fn(&mut Client) + Sync) {
    clients.iter_mut().for_each(|client| _ = client.send_all(requests.iter().cloned()));
    thread::sleep(Duration::from_secs(1));
    thread::scope(|scope| clients.iter_mut().for_each(|it| _ = scope.spawn(|| check(it))));
}

#[test]
fn replies_that_were_asked_for_before_their_size_was_known() {
    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    for (count, depth, size) in [(10, 40, MIB), (40, 2, 4 * MIB), (40, 200, 60_000)] {
        let keys = store(&cluster, 3, size);
        let mut clients = clients(&limited.proxy, count);
        clients.iter_mut().for_each(|client| drop(client.pipeline(["STRLEN a"; 200])));
        let request = |it: usize| [format!("GET {}", keys[it % 3]), format!("ECHO {it}")];
        pile_up(&mut clients, &Vec::from_iter((0..depth).flat_map(request)), |client| {
            for number in 0..depth {
                assert_eq!(client.reply().bytes().len(), size);
                assert_eq!(client.reply().text(), number.to_string());
            }
        });
        cluster.client_for("a").ok("FLUSHALL");
    }
    limited.assert_within_bound(4 * MIB);
}

#[test]
fn fan_outs_that_each_fit_and_together_do_not() {
    let cluster = Cluster::start();
    let (limited, keys) =
        (Limited::start(&cluster), Vec::from_iter((0..12).map(|it| format!("key:{it}"))));
    keys.iter()
        .for_each(|key| drop(cluster.client_for(key).ok(format!("SETRANGE {key} 499999 x"))));
    pile_up(&mut clients(&limited.proxy, 30), &[format!("MGET {}", keys.join(" "))], |client| {
        assert!(client.reply().items().iter().map(|it| it.bytes().len()).eq([500_000; 12]));
    });
    limited.assert_within_bound(6 * MIB);
}

#[test]
fn writes_with_large_replies() {
    let cluster = Cluster::start();
    let (limited, _) = (Limited::start(&cluster), store(&cluster, 1, 4 * MIB));
    let requests = ["MULTI", "INCR {a}count", "GET {a}0", "EXEC", "GETEX {a}0"].map(String::from);
    let mut deaf = clients(&limited.proxy, 40);
    deaf.iter_mut().for_each(|client| _ = client.send_all(requests.clone()));
    let dropped =
        || limited.proxy.metric("slotmux_clients_dropped_total", &[("reason", "stalled")]);
    eventually("those that do not read are dropped", || dropped() > 0.0);
    assert_eq!(limited.proxy.client().call("INCR {a}other"), 1);
    drop(deaf);
    limited.proxy.wait_for_metric("slotmux_client_connections", &[], 0);

    thread::scope(|scope| {
        for mut client in clients(&limited.proxy, 20) {
            let requests = requests.clone();
            scope.spawn(move || {
                let replies = client.pipeline(requests);
                assert_eq!(replies[3].items()[1].bytes().len(), 4 * MIB);
                assert_eq!(replies[4].bytes().len(), 4 * MIB);
            });
        }
    });
    limited.assert_within_bound(4 * MIB);
}

#[test]
fn large_requests_that_wait_for_a_node() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let limited = Limited::start(&cluster);
    let set = Command::new("SET a").arg(vec![b'x'; 4 * MIB]);
    let loads: [&[Command]; 3] = [
        std::slice::from_ref(&set),
        &["EXISTS a {a}2".into(), set.clone()],
        &["MULTI".into(), "INCR {a}count".into(), set.clone(), "EXEC".into()],
    ];
    relay.stall();
    thread::scope(|scope| {
        for (mut client, load) in clients(&limited.proxy, 45).into_iter().zip(loads.iter().cycle())
        {
            scope.spawn(move || {
                let replies = client.pipeline(*load);
                assert!(!replies.iter().any(Value::is_error), "{replies:?}");
            });
        }
        thread::sleep(Duration::from_secs(2));
        assert_eq!(limited.proxy.client().call("SET b 1"), "OK", "a small request goes on");
        relay.resume();
    });
    limited.assert_within_bound(4 * MIB);
}

#[test]
fn reads_are_not_put_off_ahead_of_replies_that_must_be_kept() {
    let cluster = Cluster::start();
    let (limited, _) = (Limited::start(&cluster), store(&cluster, 1, 4 * MIB));
    cluster.client_for("b").ok(format!("SETRANGE b {} x", 4 * MIB - 1));
    thread::scope(|scope| {
        for mut client in clients(&limited.proxy, 20) {
            scope.spawn(move || {
                let replies = client.pipeline(["GET {a}0", "GETEX b"].repeat(4));
                assert!(replies.iter().all(|reply| reply.bytes().len() == 4 * MIB));
            });
        }
    });
    assert_eq!(limited.proxy.client().call("GET b").bytes().len(), 4 * MIB);
}

#[test]
fn a_modest_reply_passes_a_client_that_leaves_a_huge_one_unread() {
    let cluster = Cluster::start();
    let (limited, _) = (Limited::start(&cluster), store(&cluster, 1, 40 * MIB));
    cluster.client_for("b").ok("SETRANGE b 99999 x");
    let mut deaf = limited.proxy.client();
    deaf.send_all(["GET {a}0"]);
    let used = || limited.proxy.metric("slotmux_client_buffer_bytes", &[]);
    eventually("the reply has come", || used() >= (40 * MIB) as f64);
    assert_eq!(limited.proxy.client().call("GET b").bytes().len(), 100_000);
    assert_eq!(deaf.reply().bytes().len(), 40 * MIB);
}

#[test]
fn a_client_that_does_not_read_gives_way_to_one_that_waits() {
    let cluster = Cluster::start();
    store(&cluster, 1, 40 * MIB);
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 16mb, stall_timeout: 1m}");
    let [mut first, mut second] = clients(&proxy, 2).try_into().ok().unwrap();
    first.send("GET {a}0");
    let used = || proxy.metric("slotmux_client_buffer_bytes", &[]);
    eventually("the reply has come", || used() >= (32 * MIB) as f64);
    second.send("GET {a}0");
    assert_eq!(second.reply().bytes().len(), 40 * MIB);
    assert_eq!(proxy.metric("slotmux_clients_dropped_total", &[("reason", "stalled")]), 1.0);
}

#[test]
fn a_blocked_client_cannot_keep_the_memory_for_ever() {
    use std::io::Write;

    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    let mut hog = std::net::TcpStream::connect(limited.proxy.address()).unwrap();
    hog.set_write_timeout(Some(Duration::from_secs(5))).unwrap();
    hog.write_all(b"BLPOP q 0\r\n").unwrap();
    assert!(hog.write_all(&b"PING\r\n".repeat(12 * MIB)).is_err());
    limited.proxy.wait_for_metric("slotmux_clients_dropped_total", &[("reason", "query_limit")], 1);
    limited.proxy.wait_for_metric("slotmux_client_connections", &[], 0);
    let mut other = limited.proxy.client();
    assert_eq!(other.call(Command::new("SET b").arg(vec![b'x'; MIB])), "OK");
    assert_eq!(other.call("RPUSH q job"), 1);
    assert_eq!(other.call("LLEN q"), 1);
}

#[test]
fn one_large_entry_for_many_blocked_readers() {
    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    let mut readers = clients(&limited.proxy, 50);
    readers.iter_mut().for_each(|it| _ = it.send_all(["XREAD BLOCK 0 STREAMS a 0"]));
    let blocked = || limited.proxy.client().ok("INFO clients").field("blocked_clients").unwrap();
    eventually("they all wait", || blocked() == "50");
    thread::scope(|scope| {
        for reader in &mut readers {
            scope.spawn(|| {
                let reply = reader.reply();
                let entry = &reply.items()[0].items()[1].items()[0];
                assert_eq!(entry.items()[1].items()[1].bytes().len(), 4 * MIB);
            });
        }
        let add = Command::new("XADD a * field").arg(vec![b'x'; 4 * MIB]);
        at_once(&limited.proxy, || drop(cluster.client_for("a").ok(add)));
    });
    limited.assert_within_bound(4 * MIB);
}

#[test]
fn one_large_entry_for_many_blocked_readers_that_do_not_read() {
    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    let mut readers = clients(&limited.proxy, 30);
    for (reader, count) in readers.iter_mut().zip(1..) {
        reader.send("XREAD BLOCK 0 STREAMS a 0");
        eventually("it waits on the node", || statistic(&cluster, "blocked_clients") == count);
    }
    cluster.client_for("a").ok(Command::new("XADD a * field").arg(vec![b'x'; 6 * MIB]));
    let blocked = || limited.proxy.client().ok("INFO clients").field("blocked_clients").unwrap();
    eventually("they have all been answered", || blocked() == "0");
    // These replies cannot be fetched again, so each of the two workers may take one too many.
    limited.assert_within_bound(2 * 6 * MIB);
}

#[test]
fn mixed_pipelines_over_all_nodes_keep_their_order_and_their_connections() {
    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    thread::scope(|scope| {
        for (mut client, seed) in clients(&limited.proxy, 40).into_iter().zip(0..) {
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut keys = Vec::from_iter((0..6).map(|it| {
                    let size = [10, 70_000, 700_000][random.usize(..3)];
                    let key = format!("{{{}}}{seed}:{it}", ["a", "b", "c"][it % 3]);
                    client.ok(format!("SETRANGE {key} {} x", size - 1));
                    (key, size)
                }));
                let (requests, sizes): (Vec<_>, Vec<_>) = (0..120)
                    .map(|_| {
                        let (key, size) = &mut keys[random.usize(..6)];
                        if random.usize(..4) > 0 {
                            return (format!("GET {key}"), Some(*size));
                        }
                        *size += 1;
                        (format!("APPEND {key} y"), None)
                    })
                    .unzip();
                client.send_all(requests);
                for size in sizes {
                    let reply = client.reply();
                    assert!(!reply.is_error(), "{reply:?}");
                    assert_eq!(size.map(|_| reply.bytes().len()), size);
                }
            });
        }
    });
    limited.assert_within_bound(700_000);
}

#[test]
fn a_large_request_passes_a_client_that_only_writes() {
    use std::io::Write;

    let cluster = Cluster::start();
    let (limited, _) = (Limited::start(&cluster), store(&cluster, 1, 4 * MIB));
    let mut hog = std::net::TcpStream::connect(limited.proxy.address()).unwrap();
    hog.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    hog.write_all(&b"GET {a}0\r\n".repeat(20)).unwrap();
    assert!(hog.write_all(&b"PING\r\n".repeat(12 * MIB)).is_err());
    let set = Command::new("SET b").arg(vec![b'x'; 300_000]);
    assert_eq!(limited.proxy.client().call(set), "OK");
    assert_eq!(
        limited.proxy.metric("slotmux_clients_dropped_total", &[("reason", "stalled")]),
        0.0
    );
}

#[test]
fn long_scripts_are_read_within_the_limit() {
    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    for (shape, db) in [("x = f(t, t, t, t, t, t, t, t) ", 0), ("x = t .. 'some fixed text' ", 1)] {
        let code = shape.repeat(4 * MIB / shape.len());
        let body = format!(
            "local x, f, t = 0, type, ARGV[1] .. ':' .. ARGV[1] {code} return redis.call('incr', KEYS[1])"
        );
        let mut client = limited.proxy.client();
        client.ok(format!("SELECT {db}"));
        let count = client.call(["EVAL", &body, "1", "a", "b"]).integer();
        let digest = client.call(["SCRIPT", "LOAD", &body]).text();
        assert_eq!(client.call(["EVALSHA", &digest, "1", "a", "b"]).integer(), count + 1);
        client.ok("SCRIPT FLUSH");
    }
    limited.assert_within_bound(4 * MIB);
}

#[test]
fn scripts_that_are_just_small_enough_to_parse() {
    let cluster = Cluster::start();
    let limited = Limited::start(&cluster);
    let mut clients = clients(&limited.proxy, 8);
    let text = ["ARGV[1]"; 16].join(" .. ");
    for (number, client) in clients.iter_mut().enumerate() {
        let code =
            ["x = t .. t .. t .. t .. t .. t .. t ", "redis.call(c, t, t, t, t, t) "][number % 2];
        let start =
            format!("local x, t, c = {number}, {text}, x and 'sadd' or 'rpush' if #KEYS > 0 then");
        let body = format!(
            "{} {} end return {number}",
            start.replace("x and", "ARGV[2] and"),
            code.repeat(2000)
        );
        client.send(["EVAL", &body, "0", "b"]);
    }
    assert!(clients.iter_mut().map(|client| client.reply().integer()).eq(0..8));
    limited.assert_within_bound(0);
}
