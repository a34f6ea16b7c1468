//! Servers before Redis 7.0 are refused by name. A script stands in for them.

use std::io::{BufReader, Write};
use std::net::TcpListener;
use std::thread;

use super::*;

const PASSWORD: &str = "not-for-the-log";
const NEEDED: &str = "slotmux needs Redis 7.0, Valkey 7.2 or later";

/// A node that gives this reply to every request, until the tests end.
fn node_that_answers(reply: String) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            while Value::read(&mut stream).is_ok() {
                let _ = stream.get_mut().write_all(reply.as_bytes());
            }
        }
    });
    address
}

fn node_of(version: &str, mode: &str) -> SocketAddr {
    let greeting = Command::new(&format!("server redis version {version} mode {mode} role master"));
    node_that_answers(String::from_utf8(greeting.encode()).unwrap())
}

/// Each with what the proxy should say of it.
fn old_nodes() -> [(SocketAddr, String); 2] {
    let unknown = format!(
        "-ERR unknown command `HELLO`, with args beginning with: `2`, `AUTH`, `default`, \
         `{PASSWORD}`, \r\n"
    );
    let nodes = [
        (node_of("6.2.14", "cluster"), "version 6.2.14"),
        (node_that_answers(unknown), "a server without HELLO"),
    ];
    nodes.map(|(node, runs)| {
        (node, format!("cannot reach the cluster through {node}: it runs {runs}; {NEEDED}"))
    })
}

fn check(node: SocketAddr) -> Slotmux {
    let run = Launcher::new().args(["check"]).env("SLOTMUX_CLUSTER_PASSWORD", PASSWORD);
    let run = run.seed(node).run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    run
}

#[test]
fn a_proxy_before_an_old_server_says_so_and_is_not_ready() {
    for (node, problem) in old_nodes() {
        let proxy = Launcher::new().env("SLOTMUX_CLUSTER_PASSWORD", PASSWORD).seed(node).spawn();
        let line = logged(&proxy, NEEDED);
        assert!(line.contains(&problem), "{line}");
        assert_eq!(proxy.http_get("/readyz").status, 503);
        assert!(!proxy.output().contains(PASSWORD));
    }
}

#[test]
fn check_fails_on_an_old_server() {
    for (node, problem) in old_nodes() {
        assert_eq!(check(node).output(), format!("error: {problem}\n"));
    }
}

#[test]
fn versions_are_compared_as_numbers() {
    for version in ["7.0.0", "10.0.0"] {
        // The mode is looked at once the version has passed.
        let log = check(node_of(version, "standalone")).log();
        assert!(log.contains("it is a standalone server"), "{version}: {log}");
    }
}
