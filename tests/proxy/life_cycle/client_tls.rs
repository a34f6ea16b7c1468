//! TLS between clients and the proxy.

use std::fs;
use std::net::TcpStream;

use super::certificates::{Authority, Identity, overwrite};
use super::*;

fn tls_settings(identity: &Identity, more: &str) -> String {
    format!("clients: {{tls: {{{}, {more}}}}}", identity.yaml())
}

#[test]
fn clients_are_served_over_tls_by_every_worker() {
    let (cluster, authority) = (Cluster::start(), Authority::new());
    let yaml = tls_settings(&authority.issue(), "");
    let proxy = Proxy::launcher(&cluster).config(yaml).workers(2).start();
    let large = "x".repeat(3 << 20);
    for mut client in [(); 2].map(|()| authority.connect(proxy.address(), None)) {
        client.ok(["MSET", "a", &large, "b", "0"]);
        let replies = client.pipeline((0..2000).map(|_| "INCR b"));
        assert!(replies.iter().map(Value::integer).eq(1..=2000));
        assert!(client.pipeline(["GET a"; 4]).iter().all(|reply| reply.text() == large));
        assert_eq!(client.call("QUIT"), "OK");
        assert!(client.replies_until_closed().is_empty());
    }
}

#[test]
fn the_stock_client_connects_with_its_certificate() {
    let (cluster, authority) = (Cluster::start(), Authority::new());
    let ca_file = format!("ca_file: {:?}", authority.ca_file());
    let proxy = Proxy::with_config(&cluster, &tls_settings(&authority.issue(), &ca_file));
    let (identity, mut cli) = (authority.issue(), redis_cli(proxy.address()));
    cli.arg("--tls").arg("--cacert").arg(authority.ca_file());
    cli.arg("--cert").arg(identity.cert_file).arg("--key").arg(identity.key_file);
    assert_eq!(run_program(cli.args(["MSET", "a", "1", "b", "2"]), b""), "OK\n");
}

#[test]
fn a_ca_file_admits_only_the_certificates_that_it_signed() {
    let (cluster, authority, other) = (Cluster::start(), Authority::new(), Authority::new());
    let ca_file = format!("ca_file: {:?}", authority.ca_file());
    let proxy = Proxy::with_config(&cluster, &tls_settings(&authority.issue(), &ca_file));
    let increment = |identity| authority.connect(proxy.address(), identity).try_call("INCR a");
    let (foreign, signed) = (other.issue(), authority.issue());
    assert!(increment(None).is_err());
    assert!(increment(Some(&foreign)).is_err());
    assert!(proxy.client().try_call("INCR a").is_err());
    assert_eq!(increment(Some(&signed)).unwrap(), 1);
    proxy.wait_for_metric(REFUSED, &[("reason", "tls")], 3);
    logged(&proxy, "the TLS handshake failed: peer sent no certificates");
}

#[test]
fn a_silent_client_loses_its_place_and_a_port_probe_is_no_error() {
    let (cluster, authority) = (Cluster::start(), Authority::new());
    let proxy = Proxy::with_config(&cluster, &tls_settings(&authority.issue(), ""));
    drop(TcpStream::connect(proxy.address()).unwrap());
    assert!(proxy.client().replies_until_closed().is_empty());
    logged(&proxy, "the TLS handshake failed: timed out");
    proxy.wait_for_metric("slotmux_client_connections", &[], 0);
    assert_eq!(proxy.metric(REFUSED, &[]), 1.0);
}

#[test]
fn rotated_files_are_picked_up_and_clients_stay() {
    let (cluster, old, new) = (Cluster::start(), Authority::new(), Authority::new());
    let identity = old.issue();
    let trusted = identity.cert_file.with_file_name("trusted.crt");
    overwrite(&trusted, &old.ca_file());
    let proxy =
        Proxy::with_config(&cluster, &tls_settings(&identity, &format!("ca_file: {trusted:?}")));
    let (old_user, new_user) = (old.issue(), new.issue());
    let mut veteran = old.connect(proxy.address(), Some(&old_user));
    assert_eq!(veteran.call("INCR a"), 1);

    fs::write(&identity.key_file, "half a key").unwrap();
    logged(&proxy, "keeping the old certificates: clients.tls.key_file");
    assert_eq!(old.connect(proxy.address(), Some(&old_user)).call("INCR a"), 2);

    identity.overwrite_with(&new.issue());
    overwrite(&trusted, &new.ca_file());
    eventually("the new certificates are in use", || {
        new.connect(proxy.address(), Some(&new_user)).try_call("PING").is_ok()
    });
    assert!(new.connect(proxy.address(), Some(&old_user)).try_call("PING").is_err());
    assert_eq!(veteran.call("INCR a"), 3);
}

#[test]
fn a_reload_switches_to_other_files_unless_they_are_wrong() {
    let (cluster, old, new) = (Cluster::start(), Authority::new(), Authority::new());
    let proxy = Proxy::with_config(&cluster, &tls_settings(&old.issue(), ""));
    let mismatched = Identity { key_file: new.issue().key_file, ..new.issue() };
    reload(&proxy, &tls_settings(&mismatched, ""));
    logged(&proxy, "keeping the old settings: clients.tls.key_file");
    assert_eq!(old.connect(proxy.address(), None).call("PING"), "PONG");

    reload(&proxy, &tls_settings(&new.issue(), ""));
    assert_eq!(new.connect(proxy.address(), None).call("PING"), "PONG");
}

#[test]
fn a_unix_socket_stays_plain() {
    let (cluster, authority) = (Cluster::start(), Authority::new());
    let path = authority.ca_file().with_file_name("slotmux.sock");
    let launcher = Proxy::launcher(&cluster).config(tls_settings(&authority.issue(), ""));
    let _proxy = launcher.args(["--listen", &format!("unix:{}", path.display())]).start();
    assert_eq!(Client::connect_unix(&path).call("INCR a"), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn protected_mode_takes_a_certificate_for_a_password() {
    let (cluster, authority) = (Cluster::start(), Authority::new());
    let identity = authority.issue();
    let proxy = Proxy::with_config(&cluster, &tls_settings(&identity, ""));
    let stranger = || authority.secure(connect_as_stranger(proxy.address()), Some(&identity));
    assert!(stranger().reply().error().starts_with("DENIED "));

    reload(&proxy, &tls_settings(&identity, &format!("ca_file: {:?}", authority.ca_file())));
    assert_eq!(stranger().call("INCR a"), 1);
}

#[test]
fn a_missing_certificate_stops_the_start() {
    let yaml = "clients: {tls: {cert_file: none.crt, key_file: none.key}}";
    let dead = Port::reserve().unwrap();
    let line = fails_to_start(Launcher::new().seed(dead.address()).config(yaml));
    assert!(line.contains("clients.tls.cert_file: none.crt: No such file"), "{line}");
}
