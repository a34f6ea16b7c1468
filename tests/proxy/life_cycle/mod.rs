//! The process as an operator meets it: listeners, TLS, signals, the log and `slotmux check`.

mod admission;
mod certificates;
mod check;
mod client_tls;
mod cluster_credentials;
mod cluster_tls;
mod command_line;
mod deploy;
mod hardened;
mod log;
mod old_servers;
mod reload;
mod stopping;
mod unix_socket;
mod upgrades;

use std::fs;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use crate::support::*;

const REFUSED: &str = "slotmux_connections_refused_total";
const RELOADS: &str = "slotmux_reloads_total";

/// The first line of the log that contains `text`, once there is one.
#[track_caller]
fn logged(run: &Slotmux, text: &str) -> String {
    wait_for(&format!("the log has {text:?}"), || {
        let log = run.log();
        let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.find(|line| line.contains(text)).map(str::to_owned)
    })
}

/// Replaces the settings file, and waits until the proxy has taken or refused it.
#[track_caller]
fn reload(proxy: &Proxy, yaml: &str) {
    let before = proxy.metric(RELOADS, &[]);
    fs::write(proxy.config_path(), yaml).unwrap();
    proxy.signal(libc::SIGHUP);
    eventually("the proxy has reloaded", || proxy.metric(RELOADS, &[]) > before);
}

/// Asserts exit code 1, and returns the one line that explains it.
#[track_caller]
fn fails_to_start(launcher: Launcher) -> String {
    let run = launcher.args(["--admin", "off", "--listen", "0"]).run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    let log = run.log();
    assert_eq!(log.lines().count(), 1, "{log}");
    log
}

/// Connects from an address that protected mode takes for another host's. Linux has it on loopback.
#[cfg(target_os = "linux")]
fn connect_as_stranger(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 6], 0)).into()).unwrap();
    socket.connect(&address.into()).unwrap();
    socket
}
