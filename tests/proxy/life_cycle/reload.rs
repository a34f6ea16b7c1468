//! SIGHUP.

use super::*;

#[test]
fn a_change_applies_and_clients_stay() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {max: 1}");
    let mut veteran = proxy.client();
    assert_eq!(veteran.call("INCR a"), 1);
    assert!(proxy.client().reply().is_error());

    reload(&proxy, "clients: {max: 2}");
    assert_eq!(proxy.client().call("INCR a"), 2);
    assert_eq!(veteran.call("INCR a"), 3);
    assert!(logged(&proxy, "reloaded the settings").contains("INFO"));
}

#[test]
fn what_needs_a_restart_is_named_and_the_rest_applies() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "");
    reload(&proxy, "{log: {format: json}, hot_keys: {mode: cache}, clients: {password: new}}");
    assert!(logged(&proxy, "need a restart").ends_with(": log.format, hot_keys.mode\n"));
    assert!(proxy.client().call("GET a").error().starts_with("NOAUTH"));
}

#[test]
fn a_wrong_file_changes_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {password: old}");
    for (yaml, cause) in [
        ("clients: {password: new}\ndrain: soon", "slotmux.yaml:2: drain"),
        ("clients: {password: new", "expected valid YAML"),
        ("clients: {password_file: no-such-file}", "clients.password_file"),
        ("{clients: {password: new}, cluster: {password_file: none}}", "cluster.password_file"),
    ] {
        reload(&proxy, yaml);
        assert!(logged(&proxy, cause).contains("keeping the old settings"));
        assert_eq!(proxy.client().call("AUTH old"), "OK");
    }
    assert_eq!(proxy.metric(RELOADS, &[("result", "failed")]), 4.0);
}

#[test]
fn a_rotated_client_password_applies_to_the_next_login() {
    let (cluster, file) = (Cluster::start(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "old\n").unwrap();
    let yaml = format!("clients: {{password_file: {:?}}}", file.path());
    let proxy = Proxy::with_config(&cluster, &yaml);
    let mut veteran = proxy.client();
    veteran.ok("AUTH old");

    fs::write(&file, "new\n").unwrap();
    eventually("the new password works", || proxy.client().call("AUTH new") == "OK");
    assert!(proxy.client().call("AUTH old").error().starts_with("WRONGPASS"));
    assert_eq!(veteran.call("INCR a"), 1);
}

#[test]
fn a_corrected_seed_is_followed() {
    let (cluster, dead) = (Cluster::start(), Port::reserve().unwrap());
    let seeds = |address| format!("cluster: {{seeds: '{address}'}}");
    let proxy = Launcher::new().config(seeds(dead.address())).spawn();
    reload(&proxy, &seeds(cluster.address(0)));
    proxy.wait_until_ready();
    assert_eq!(proxy.client().call("INCR a"), 1);
}

#[test]
fn the_log_level_follows() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "log: {level: error}");
    reload(&proxy, "log: {level: error}");
    assert_eq!(proxy.log(), "");
    reload(&proxy, "log: {level: info}");
    logged(&proxy, "reloaded the settings");
}
