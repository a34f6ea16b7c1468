//! `clients.password`, and what a client may do before it has authenticated.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use crate::support::*;

const DROPPED: &str = "slotmux_clients_dropped_total";

fn with_password() -> Differential {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {password: sesame}");
    Differential { proxy, cluster, oracle: Server::start(&["--requirepass", "sesame"]).unwrap() }
}

fn anonymous(both: &Differential) -> Pair {
    let oracle = Client::connect(both.oracle.address());
    Pair { proxied: both.proxy.client(), oracle, protocol: Protocol::Resp2 }
}

#[test]
fn auth_behaves_like_requirepass() {
    let both = with_password();
    anonymous(&both).check_script(
        "GET a
         PING
         MULTI
         EXEC
         SUBSCRIBE news
         INFO
         HELLO 3 AUTH default wrong
         AUTH
         AUTH wrong
         AUTH sesam
         AUTH other sesame
         AUTH default sesame too-many
         SET a 1
         AUTH sesame
         SET a 1
         ACL WHOAMI
         AUTH wrong
         GET a
         RESET
         GET a
         AUTH default sesame
         GET a",
    );
    // The text differs between versions.
    assert!(both.proxy.client().call("HELLO 3").error().starts_with("NOAUTH HELLO must be called"));
    // Redis counts the arguments first, and Valkey 9 asks for the password first.
    let miscounted = both.proxy.client().call("GET");
    assert_eq!(miscounted.error(), "ERR wrong number of arguments for 'get' command");
    assert!(!both.proxy.log().contains("sesam"));
}

#[test]
fn requests_behind_auth_in_a_pipeline_are_served() {
    let both = with_password();
    let large = Command::new("SET a").arg("x".repeat(100_000));
    let mut client = both.proxy.client();
    let replies = client.pipeline(["HELLO 3 AUTH default sesame".into(), large, "STRLEN a".into()]);
    assert_eq!(replies[2], 100_000);
}

#[test]
fn frames_are_small_before_authentication() {
    let both = with_password();
    for header in ["*11\r\n", "*2\r\n$4\r\nAUTH\r\n$16385\r\n"] {
        let mut pair = anonymous(&both);
        assert!(pair.check_raw(header.as_bytes(), 1)[0].error().contains("unauthenticated"));
        assert!(pair.proxied.replies_until_closed().is_empty());
    }
}

#[test]
fn a_client_that_does_not_authenticate_is_closed() {
    let both = with_password();
    let (mut silent, mut known) = (both.proxy.client(), both.proxy.client());
    known.ok("AUTH sesame");
    assert!(silent.replies_until_closed().is_empty());
    both.proxy.wait_for_metric(DROPPED, &[("reason", "unauthenticated")], 1);
    assert_eq!(known.call("PING"), "PONG");
}

#[test]
fn a_rotated_password_file_keeps_clients_connected() {
    let (cluster, file) = (Cluster::start(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "first\n").unwrap();
    let proxy = Proxy::launcher(&cluster).env("SLOTMUX_CLIENTS_PASSWORD_FILE", file.path()).start();
    let mut early = proxy.client();
    early.ok("AUTH first");
    fs::write(&file, "second\n").unwrap();
    assert!(proxy.client().call("AUTH first").error().starts_with("WRONGPASS"));
    proxy.client().ok("AUTH second");
    early.ok("SET a 1");
}

#[test]
fn a_password_file_that_is_slow_to_read_holds_up_nobody_else() {
    let (cluster, file) = (Cluster::start(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "secret").unwrap();
    let proxy = Proxy::launcher(&cluster).env("SLOTMUX_CLIENTS_PASSWORD_FILE", file.path()).start();
    let (mut early, mut late) = (proxy.client(), proxy.client());
    early.ok("AUTH secret");
    fs::remove_file(&file).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(file.path()).status().unwrap().success());

    late.send("AUTH secret");
    // This succeeds once the proxy has opened the pipe, which it then reads until we close it.
    let open = || fs::File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&file);
    let mut pipe = None;
    eventually("the proxy reads the file", || {
        pipe = open().ok();
        pipe.is_some()
    });
    assert_eq!(early.call("PING"), "PONG");
    pipe.unwrap().write_all(b"secret").unwrap();
    assert_eq!(late.reply(), "OK");
}

#[test]
fn no_line_of_an_http_request_runs() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let starts =
        ["POST / HTTP/1.1", "GET /a HTTP/1.0", "PUT /a HTTP/1.1", "SET /a HTTP/1.1", "Host: x"];
    for start in starts {
        let mut client = proxy.client();
        client.send_raw(format!("{start}\r\nSET a 1\r\n\r\nSET b 1\r\n").as_bytes());
        assert!(client.replies_until_closed().is_empty(), "{start}");
    }
    assert_eq!(proxy.client().call("DBSIZE"), 0);
    proxy.wait_for_metric(DROPPED, &[("reason", "http")], starts.len() as u64);
    assert_eq!(proxy.client().call("SET /a HTTP/1.1"), "OK", "only inline requests look like HTTP");
}

#[test]
fn the_idle_timeout_spares_clients_that_wait() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {idle_timeout: 2s}");
    let (mut blocked, mut subscriber) = (proxy.client(), proxy.client());
    blocked.send("BLPOP a 0");
    subscriber.ok("SUBSCRIBE news");
    assert!(proxy.client().replies_until_closed().is_empty());
    proxy.client().pipeline(["RPUSH a x", "PUBLISH news y"]);
    assert_eq!(blocked.reply().texts(), ["a", "x"]);
    assert_eq!(subscriber.push().texts(), ["message", "news", "y"]);
}
