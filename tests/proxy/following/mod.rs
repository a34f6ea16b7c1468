//! Serving from a standalone server, and the copy that a follower keeps. `switching` has the switch.

mod copies;
mod ownership;
mod progress;
mod source;
mod versions;

use crate::support::*;

const QUICK: &str = "cluster: {refresh: 500ms}\n";
const PINS: &str = "keyspace: {pins: [{name: jobs, prefixes: ['job:']}]}";
const LIBRARY: &str = "#!lua name=lib\nredis.register_function('seven', function() return 7 end)";

fn tool(cluster: &Cluster, settings: &str, args: &[&str]) -> Slotmux {
    Launcher::new().args(args).seed(cluster.address(0)).config(settings).run()
}

/// Runs a subcommand that must end with this exit code, and returns its output.
#[track_caller]
fn run(cluster: &Cluster, settings: &str, args: &[&str], code: i32) -> String {
    let run = tool(cluster, settings, args);
    assert_eq!(run.wait_for_exit().code(), Some(code), "{}", run.output());
    run.output()
}

/// Starts a follower, and waits until its copy is in step.
fn follow(cluster: &Cluster, settings: &str, args: &[&str]) -> Slotmux {
    let follower = tool(cluster, settings, &[args, &["--apply", "--follow"]].concat());
    eventually("the copy is in step", || {
        assert!(follower.is_running(), "{}", follower.output());
        follower.output().contains("In step")
    });
    follower
}

#[track_caller]
fn switch(cluster: &Cluster, follower: Slotmux) {
    run(cluster, "", &["switch", "--max-pause", "20s"], 0);
    assert_eq!(follower.wait_for_exit().code(), Some(0), "{}", follower.output());
}

fn proxy_of(source: &Server, cluster: &Cluster, settings: &str) -> Proxy {
    let launcher = Proxy::launcher(cluster).args(["--source", &source.address().to_string()]);
    launcher.config(format!("{QUICK}{settings}")).workers(2).start()
}

/// One key of each type in the selected database, with all that a stream can hold.
fn fill(client: &mut Client) {
    for reply in client.pipeline(crate::migrating::samples()) {
        assert!(!reply.is_error(), "{reply:?}");
    }
    for command in [
        "SET number 12 PX 9000000",
        "SADD small a b",
        "SADD integers 1 2",
        "ZADD scores 0.1 a inf b -1e300 c",
        "PFADD estimate a b",
        "XADD s 1-1 a 1",
        "XADD s 2-1 b 2",
        "XADD s 3-1 c 3",
        "XADD s 4-1 d 4",
        "XGROUP CREATE s g 0",
        "XGROUP CREATE s idle $",
        "XREADGROUP GROUP g ann COUNT 2 STREAMS s >",
        "XREADGROUP GROUP g bob COUNT 1 STREAMS s >",
        "XDEL s 2-1 4-1",
        "XGROUP CREATE empty g $ MKSTREAM",
    ] {
        client.ok(command);
    }
}

/// What a client can tell of the selected database, in a form that is the same on every version.
fn contents(client: &mut Client) -> Vec<String> {
    let mut keys = Vec::from_iter(client.ok("KEYS *").items().iter().map(|it| it.bytes().to_vec()));
    keys.retain(|key| !key.starts_with(b"__slotmux:"));
    keys.sort();
    let line = |key: &Vec<u8>| format!("{} {:?}", key.escape_ascii(), describe(client, key));
    keys.iter().map(line).collect()
}

/// `None` if the key changes meanwhile.
fn describe(client: &mut Client, key: &[u8]) -> Option<String> {
    let mut ask = |before: &str, after: &str| {
        let command = Command::new(before).arg(key).args(after.split_whitespace());
        Some(client.call(command)).filter(|reply| !reply.is_error())
    };
    let sorted = |mut texts: Vec<String>| {
        texts.sort();
        format!("{texts:?}")
    };
    let value = match ask("TYPE", "")?.text().as_str() {
        "string" => format!("{:?}", ask("GET", "")?),
        "list" => format!("{:?}", ask("LRANGE", "0 -1")?),
        "set" => sorted(ask("SMEMBERS", "")?.texts()),
        "hash" => sorted(ask("HGETALL", "")?.pairs().iter().map(|it| format!("{it:?}")).collect()),
        "zset" => {
            let pairs = ask("ZRANGE", "0 -1 WITHSCORES")?.pairs();
            let scores = pairs.iter().map(|it| (it.0.text(), it.1.text().parse::<f64>()));
            format!("{:?}", Vec::from_iter(scores))
        }
        _ => {
            let mut parts =
                vec![ask("XRANGE", "- +")?, ask("XINFO STREAM", "")?.get("last-generated-id")];
            for group in ask("XINFO GROUPS", "")?.items() {
                parts.extend([group.get("name"), group.get("last-delivered-id")]);
                let pending = ask("XPENDING", &format!("{} - + 100", group.get("name").text()))?;
                parts.extend(
                    pending
                        .items()
                        .iter()
                        .flat_map(|it| [0, 1, 3].map(|part| it.items()[part].clone())),
                );
            }
            format!("{parts:?}")
        }
    };
    Some(format!("{value} {}", ask("TTL", "")?.integer() > 0))
}

fn in_database(mut client: Client, db: u32) -> Client {
    client.ok(format!("SELECT {db}"));
    client
}
