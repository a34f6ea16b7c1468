//! Who gets what from the admin port. The unit tests cover peers other than loopback.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::*;

const PUBLIC: [&str; 3] = ["/healthz", "/readyz", "/metrics"];
const PRIVATE: [&str; 6] =
    ["/", "/status.js", "/status.css", "/hotkeys", "/topology", "/crossslot"];

/// Sends the bytes, and returns what arrives until the connection ends.
fn exchange(proxy: &Proxy, request: &str) -> String {
    let mut stream = TcpStream::connect(proxy.admin_address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut response = String::new();
    // A refused request may be cut off by a reset, on either half.
    let _ = stream.write_all(request.as_bytes());
    let _ = stream.read_to_string(&mut response);
    response
}

fn status(proxy: &Proxy, path: &str, headers: &str) -> u16 {
    let response = exchange(proxy, &format!("GET {path} HTTP/1.1\r\n{headers}\r\n\r\n"));
    response.split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn requests_meant_for_another_host_or_relayed_get_only_probes_and_metrics() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for headers in [
        "Host: rebound.example:9379",
        "Host: localhost\r\nX-Forwarded-For: 192.0.2.7",
        "Host: localhost\r\nForwarded: for=192.0.2.7",
    ] {
        assert_eq!(PUBLIC.map(|path| status(&proxy, path, headers)), [200; 3], "{headers}");
        assert_eq!(PRIVATE.map(|path| status(&proxy, path, headers)), [403; 6], "{headers}");
    }
    assert_eq!(PRIVATE.map(|path| status(&proxy, path, "Host: localhost:1")), [200; 6]);
    let refusal = exchange(&proxy, "GET / HTTP/1.1\r\nHost: rebound.example\r\n\r\n");
    assert!(refusal.contains("admin_remote"), "{refusal}");
}

#[test]
fn admin_remote_opens_every_page_on_reload() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "admin_remote: probes");
    assert_eq!(status(&proxy, "/hotkeys", "Host: proxy.example"), 403);
    fs::write(proxy.config_path(), "admin_remote: all").unwrap();
    proxy.signal(libc::SIGHUP);
    eventually("the pages are open", || {
        PRIVATE.map(|path| status(&proxy, path, "Host: proxy.example")) == [200; 6]
    });
}

#[test]
fn only_get_and_head_are_served() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let request = |method| format!("{method} /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n");
    for method in ["POST", "PUT", "DELETE", "OPTIONS"] {
        let response = exchange(&proxy, &request(method));
        assert!(response.starts_with("HTTP/1.1 405"), "{response}");
        assert!(response.contains("allow: GET, HEAD"), "{response}");
    }
    let head = exchange(&proxy, &request("HEAD"));
    assert!(head.starts_with("HTTP/1.1 200") && head.ends_with("\r\n\r\n"), "{head}");
}

#[test]
fn no_page_shows_a_password_and_public_ones_show_no_key_name() {
    let server_args = ["--requirepass", "hunter2"].map(String::from).to_vec();
    let cluster = Cluster::with_plan(ClusterPlan { masters: 1, server_args, ..Default::default() });
    let seed = |password| format!("redis://:{password}@{}", cluster.address(0));
    let settings = "{clients: {password: hunter3}, hot_keys: {threshold: 10}}";
    let serving = Launcher::new().seed(seed("hunter2")).config(settings).start();
    let refused = Launcher::new().seed(seed("hunter4")).spawn();

    let mut client = serving.client();
    client.ok("AUTH hunter3");
    eventually("the key is hot", || {
        client.pipeline(["GET confidential"; 200]);
        serving.http_get("/hotkeys").body.contains("confidential")
    });
    eventually("the refusal is known", || refused.http_get("/readyz").body.contains("WRONGPASS"));
    for proxy in [&serving, &refused] {
        for path in PUBLIC.iter().chain(&PRIVATE) {
            assert!(!proxy.http_get(path).body.contains("hunter"), "{path}");
        }
    }
    assert!(!serving.http_get("/metrics").body.contains("confidential"));
    let remote = exchange(&refused, "GET /readyz HTTP/1.1\r\nHost: proxy.example\r\n\r\n");
    assert!(remote.starts_with("HTTP/1.1 503") && !remote.contains("WRONGPASS"), "{remote}");
}

#[test]
fn idle_connections_make_way_for_probes() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let connect = |_| TcpStream::connect(proxy.admin_address()).unwrap();
    let idle: Vec<_> = (0..100).map(connect).collect();
    assert_eq!(proxy.http_get("/readyz").status, 200);
    eventually("the oldest was closed", || {
        idle[0].set_nonblocking(true).unwrap();
        idle[0].peek(&mut [0]).is_ok_and(|length| length == 0)
    });
}

#[test]
fn malformed_and_oversized_requests_are_refused() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    assert!(exchange(&proxy, "*1\r\n$4\r\nPING\r\n").starts_with("HTTP/1.1 400"));
    let oversized = format!("GET /healthz HTTP/1.1\r\nCookie: {}\r\n\r\n", "x".repeat(100_000));
    assert!(!exchange(&proxy, &oversized).contains(" 200 "));
    assert_eq!(proxy.http_get("/healthz").status, 200);
}
