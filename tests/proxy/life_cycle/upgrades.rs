//! Nodes whose version, commands or limits change under a running proxy.

use std::ffi::OsStr;
use std::net::TcpStream;
use std::process::{self, Stdio};

use slotmux::demo::{Process, server_binary};
use tempfile::TempDir;

use super::*;

/// Leaves the proxy no routine by which to notice.
const NO_ROUTINE: &str = "cluster: {refresh: 1h, health_poll: 0s}";

/// Two masters, each of which can be restarted as another program. Key `b` lives on the first and
/// key `a` on the second.
struct Pair {
    processes: [Option<(Process, TempDir)>; 2],
    ports: [[Port; 2]; 2],
}

impl Pair {
    fn start(binary: impl AsRef<OsStr>, args: &[&str]) -> Self {
        let ports = [(); 2].map(|()| [(); 2].map(|()| Port::reserve().unwrap()));
        let mut pair = Self { processes: [None, None], ports };
        (0..2).for_each(|node| pair.restart(node, &binary, args));
        pair
    }

    fn restart(&mut self, node: usize, binary: impl AsRef<OsStr>, args: &[&str]) {
        self.processes[node] = None;
        let line = |(other, slots): (usize, &str)| {
            let ([port, bus], id) = (&self.ports[other], other.to_string().repeat(40));
            let (address, own) = (port.address(), if other == node { "myself," } else { "" });
            format!(
                "{id} {address}@{} {own}master - 0 0 {} connected {slots}\n",
                bus.number(),
                other + 1
            )
        };
        let table: String = ["0-8191", "8192-16383"].into_iter().enumerate().map(line).collect();
        let directory = tempfile::tempdir().unwrap();
        let table = table + "vars currentEpoch 2 lastVoteEpoch 0\n";
        fs::write(directory.path().join("nodes.conf"), table).unwrap();
        let [port, bus] = self.ports[node].each_ref().map(|port| port.number().to_string());
        let mut server = process::Command::new(binary);
        server.current_dir(&directory).stdout(Stdio::null());
        server.args(["--bind", "127.0.0.1", "--port", &port, "--cluster-port", &bus]);
        server.args(["--cluster-enabled", "yes", "--save", ""]).args(args);
        self.processes[node] = Some((Process::spawn(server).unwrap(), directory));
        eventually("the node listens", || TcpStream::connect(self.address(node)).is_ok());
    }

    fn address(&self, node: usize) -> SocketAddr {
        self.ports[node][0].address()
    }

    fn proxy(&self, settings: &str) -> Proxy {
        Launcher::new().seed(self.address(0)).config(settings).workers(2).start()
    }
}

fn version(address: SocketAddr) -> String {
    Client::connect(address).ok("HELLO 2").get("version").text()
}

/// Whether the proxy passes on a value of 2 MB. It hangs up on one that is over its limit.
fn takes_large_value(proxy: &Proxy, key: &str) -> bool {
    let reply = proxy.client().try_call(["SET", key, &"x".repeat(2 << 20)]);
    reply.is_ok_and(|reply| reply == "OK")
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9, and an older redis-server on PATH"]
fn an_upgrade_and_a_downgrade_are_followed_on_newer_servers() {
    let (old, new) = ("redis-server", server_binary().unwrap());
    let mut pair = Pair::start(old, &[]);
    let (proxy, old_version) = (pair.proxy(NO_ROUTINE), version(pair.address(0)));
    let mut client = proxy.client();
    let mut ranks = |key| {
        eventually("the key is written", || !client.call(format!("ZADD {key} 1 m")).is_error());
        !client.call(format!("ZRANK {key} m WITHSCORE")).is_error()
    };
    assert!(!ranks("a") && !ranks("b"), "the server on PATH is not Redis 7.0");

    pair.restart(1, &new, &[]);
    eventually("the upgraded node takes the new syntax", || ranks("a"));
    assert!(!ranks("b"));
    assert_eq!(version(proxy.address()), old_version);

    pair.restart(0, &new, &[]);
    let new_version = version(pair.address(0));
    eventually("the idle proxy has the new version", || version(proxy.address()) == new_version);
    assert!(ranks("a") && ranks("b"));

    (0..2).for_each(|node| pair.restart(node, old, &[]));
    eventually("the old version is back", || version(proxy.address()) == old_version);
    eventually("the old syntax is checked again", || {
        proxy.client().pipeline(["MULTI", "ZRANK a m WITHSCORE"])[1].is_error()
    });
    assert!(!ranks("a"));
}

#[test]
fn limits_that_change_with_a_restart_are_followed() {
    let binary = server_binary().unwrap();
    let mut pair = Pair::start(&binary, &["--proto-max-bulk-len", "1mb"]);
    let proxy = pair.proxy(NO_ROUTINE);
    proxy.client().ok("MSET a 1 b 2");
    assert!(!takes_large_value(&proxy, "a"));
    (0..2).for_each(|node| pair.restart(node, &binary, &[]));
    eventually("the limit is gone", || takes_large_value(&proxy, "a"));
}

#[test]
fn the_tightest_limit_of_any_master_holds_after_config_set() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 100ms}");
    assert!(takes_large_value(&proxy, "a"));
    cluster.client(1).ok("CONFIG SET proto-max-bulk-len 1mb");
    eventually("the limit holds for all masters", || !takes_large_value(&proxy, "a"));
    cluster.client(1).ok("CONFIG SET proto-max-bulk-len 512mb");
    eventually("the limit is gone", || takes_large_value(&proxy, "a"));
}
