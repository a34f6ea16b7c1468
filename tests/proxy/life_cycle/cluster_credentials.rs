//! The proxy's own user and password, and their rotation.

use super::*;

fn set_password(cluster: &Cluster, password: &str) {
    cluster.on_every_node(format!("ACL SETUSER proxy reset on >{password} ~* &* +@all"));
}

fn drop_connections(cluster: &Cluster) {
    cluster.on_every_node("CLIENT KILL USER proxy");
}

#[test]
fn a_rotated_password_file_needs_no_signal() {
    let (cluster, file) = (Cluster::start(), tempfile::NamedTempFile::new().unwrap());
    set_password(&cluster, "first-secret");
    fs::write(&file, "first-secret\n").unwrap();
    let yaml = format!("cluster: {{username: proxy, password_file: {:?}}}", file.path());
    let proxy = Proxy::with_config(&cluster, &yaml);
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2 c 3");
    assert!(cluster.client(0).ok("CLIENT LIST").text().contains("user=proxy"));

    // The nodes change first, so for a while the proxy is locked out and has to hold the request.
    set_password(&cluster, "second-secret");
    drop_connections(&cluster);
    client.send("MGET a b c");
    logged(&proxy, "cluster.password");
    fs::write(&file, "second-secret\n").unwrap();
    assert_eq!(client.reply().texts(), ["1", "2", "3"]);
    assert_eq!(client.call("INCR a"), 2);
    assert!(!proxy.output().contains("-secret"));
}

#[test]
fn a_reload_brings_a_new_password() {
    let cluster = Cluster::start();
    let yaml = |password| format!("cluster: {{username: proxy, password: {password}}}");
    set_password(&cluster, "first-secret");
    let proxy = Proxy::with_config(&cluster, &yaml("first-secret"));
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2 c 3");

    set_password(&cluster, "second-secret");
    reload(&proxy, &yaml("second-secret"));
    drop_connections(&cluster);
    assert_eq!(client.call("MGET a b c").texts(), ["1", "2", "3"]);
    assert!(!proxy.output().contains("-secret"));
}

#[test]
fn a_missing_password_file_stops_the_start() {
    let dead = Port::reserve().unwrap();
    for section in ["cluster", "clients"] {
        let yaml = format!("{section}: {{password_file: no-such-file}}");
        let line = fails_to_start(Launcher::new().seed(dead.address()).config(yaml));
        assert!(line.contains(&format!("{section}.password_file: cannot read no-such-file")));
    }
}
