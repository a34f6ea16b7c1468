//! `slotmux demo` serves a cluster of its own and leaves nothing behind.

use std::net::SocketAddr;
use std::process;

use slotmux::demo::server_binary;
use tempfile::TempDir;

use crate::support::*;

struct Demo {
    proxy: Proxy,
    nodes: Vec<SocketAddr>,
    pids: Vec<String>,
    temporary_files: TempDir,
}

impl Demo {
    fn start() -> Self {
        let temporary_files = tempfile::tempdir().unwrap();
        let proxy = Launcher::new()
            .args(["demo"])
            .env("SLOTMUX_TEST_SERVER", server_binary().unwrap())
            .env("TMPDIR", temporary_files.path())
            .start();
        eventually("the instructions are printed", || proxy.output().contains("Ctrl-C"));
        let output = proxy.output();
        let node_lines = output.lines().filter_map(|line| {
            let [_role, address, "pid", pid] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some((address.parse::<SocketAddr>().unwrap(), pid.to_owned()))
        });
        let (nodes, pids) = node_lines.unzip();
        Self { proxy, nodes, pids, temporary_files }
    }

    fn nodes_are_gone(&self) -> bool {
        let mut ps = process::Command::new("ps");
        let states = ps.args(["-o", "stat=", "-p", &self.pids.join(",")]).output().unwrap().stdout;
        // An orphan stays a zombie in a container whose first process reaps nothing.
        String::from_utf8_lossy(&states).split_whitespace().all(|state| state.starts_with('Z'))
    }
}

#[test]
fn the_demo_serves_and_cleans_up_on_ctrl_c() {
    let demo = Demo::start();
    let role = |&node: &SocketAddr| Client::connect(node).call("ROLE").items()[0].text();
    let roles: Vec<String> = demo.nodes.iter().map(role).collect();
    assert_eq!(roles, ["master", "master", "master", "slave", "slave", "slave"]);
    assert!(demo.proxy.output().contains(&format!("-cli -p {}", demo.proxy.address().port())));

    let mut client = demo.proxy.client();
    client.ok("MSET a 1 b 2 c 3");
    assert_eq!(client.call("MGET a b c").texts(), ["1", "2", "3"]);
    assert!(!demo.nodes_are_gone());
    drop(client);

    demo.proxy.signal(libc::SIGINT);
    assert_eq!(demo.proxy.wait_for_exit().code(), Some(0));
    assert!(demo.nodes_are_gone());
    assert_eq!(demo.temporary_files.path().read_dir().unwrap().count(), 0);
}

#[cfg(target_os = "linux")]
#[test]
fn the_nodes_die_with_a_killed_demo() {
    let demo = Demo::start();
    assert!(!demo.nodes_are_gone());
    demo.proxy.kill();
    eventually("the nodes are gone", || demo.nodes_are_gone());
}

#[test]
fn the_demo_says_when_there_is_no_server_to_run() {
    let (empty, listen) = (tempfile::tempdir().unwrap(), Port::reserve().unwrap());
    let args = ["demo", "--listen", &listen.address().to_string(), "--admin", "off"];
    let run = Launcher::new().args(args).env("PATH", empty.path()).run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    assert!(run.log().contains("neither redis-server nor valkey-server"));
}
