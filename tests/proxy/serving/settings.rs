//! Flags, variables, the YAML file and `slotmux check`.

use std::net::{SocketAddr, TcpListener, TcpStream};

use crate::support::*;

fn check() -> Launcher {
    Launcher::new().args(["check"])
}

#[track_caller]
fn assert_passes(launcher: Launcher) {
    assert_eq!(launcher.run().wait_for_exit().code(), Some(0));
}

/// Asserts exit code 1, and returns the one line that explains it.
#[track_caller]
fn complaint(launcher: Launcher) -> String {
    let run = launcher.run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    let log = run.log();
    assert_eq!(log.lines().count(), 1, "{log}");
    log
}

#[track_caller]
fn assert_serves_on(address: SocketAddr) {
    eventually("the proxy listens", || TcpStream::connect(address).is_ok());
    assert_eq!(Client::connect(address).call("MSET a 1 b 2"), "OK");
}

#[test]
fn check_passes_on_a_healthy_cluster_with_every_form_of_seed() {
    let cluster = Cluster::start();
    let (node, dead) = (cluster.address(1), Port::reserve().unwrap());
    assert_passes(check().seed(node));
    assert_passes(check().seed(format!("localhost:{}", node.port())));
    assert_passes(check().seed(format!("redis://{node}")));
    assert_passes(check().seed(format!("{},{node}", dead.address())));
    assert_passes(check().seed(dead.address()).seed(node));
    assert_passes(check().env("SLOTMUX_SEED", node.to_string()));
    assert_passes(check().config(format!("cluster:\n  seeds: [\"{node}\"]\n")));
}

#[test]
fn the_shipped_config_file_is_valid() {
    let cluster = Cluster::start();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/config/slotmux.yaml");
    assert_passes(check().args(["--config", path]).seed(cluster.address(0)));
}

#[test]
fn a_seed_url_carries_the_password() {
    let server_args = ["--requirepass", "p@ss"].map(String::from).to_vec();
    let cluster = Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() });
    let node = cluster.address(0);
    let proxy = Launcher::new().seed(format!("redis://:p%40ss@{node}")).start();
    assert_eq!(proxy.client().call("MSET a 1 b 2 c 3"), "OK");

    let line = complaint(check().seed(format!("redis://:mistaken@{node}")));
    assert!(line.contains("password") && !line.contains("mistaken"), "{line}");
}

#[test]
fn check_explains_an_unreachable_cluster() {
    let dead = Port::reserve().unwrap();
    let line = complaint(check().seed(dead.address()));
    assert!(line.contains(&dead.address().to_string()) && line.contains("refused"), "{line}");
}

#[test]
fn a_seed_that_is_not_a_cluster_is_explained() {
    let standalone = Server::start(&[]).unwrap();
    let seed = standalone.address().to_string();
    let explains = |line: &str| line.contains(&seed) && line.contains("cluster");
    let line = complaint(check().seed(&seed));
    assert!(explains(&line), "{line}");

    let proxy = Launcher::new().seed(&seed).spawn();
    eventually("the log explains the seed", || proxy.log().lines().any(explains));
    assert_eq!(proxy.http_get("/readyz").status, 503);
}

#[test]
fn a_missing_seed_or_file_is_explained() {
    assert!(complaint(check()).contains("--seed"));
    let line = complaint(check().args(["--config", "no-such-file.yaml"]));
    assert!(line.contains("no-such-file.yaml"), "{line}");
}

#[test]
fn a_mistake_in_the_file_is_reported_with_its_key_and_line() {
    let dead = Port::reserve().unwrap();
    for (yaml, key, line_number) in [
        ("# a comment\nworkers: many\n", "workers", 2),
        ("workers: 1\n\nclustr: {}\n", "clustr", 3),
        ("workers: 1\ncluster:\n  hold: 1s\n  timeout: soon\n", "cluster.timeout", 4),
        ("workers: 1\nlog:\n  format: xml\n", "log.format", 3),
        ("workers: 1\nlisten: nowhere\n", "listen", 2),
    ] {
        let line = complaint(check().config(yaml).seed(dead.address()));
        let places = [format!("line {line_number}"), format!(".yaml:{line_number}")];
        assert!(places.iter().any(|place| line.contains(place)), "{line}");
        assert!(line.contains(key) && line.contains("expected"), "{line}");
    }
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let cluster = Cluster::start();
    let ports = [(); 3].map(|()| Port::reserve().unwrap());
    let [in_file, in_variable, in_flag] = ports.each_ref().map(Port::address);
    let with_file =
        || Proxy::launcher(&cluster).config(format!("listen: {in_file}\nadmin: \"off\"\n"));
    let with_variable = || with_file().env("SLOTMUX_LISTEN", in_variable.to_string());
    let with_flag = with_variable().args(["--listen", &in_flag.to_string()]);

    // The strongest source goes first, while nothing else can be listening on the losers' ports.
    let mut running = Vec::new();
    for (launcher, winner, losers) in [
        (with_flag, in_flag, &[in_variable, in_file][..]),
        (with_variable(), in_variable, &[in_file]),
        (with_file(), in_file, &[]),
    ] {
        running.push(launcher.run());
        assert_serves_on(winner);
        assert!(losers.iter().all(|loser| TcpStream::connect(loser).is_err()));
    }
}

#[test]
fn several_listeners_serve_the_same_data() {
    let cluster = Cluster::start();
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("slotmux.sock");
    let proxy =
        Proxy::launcher(&cluster).args(["--listen", &format!("unix:{}", socket.display())]).start();
    proxy.client().ok("SET a 1");
    assert_eq!(Client::connect_unix(&socket).call("GET a"), "1");
}

#[test]
fn a_port_that_is_taken_is_explained() {
    let cluster = Cluster::start();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let run = Proxy::launcher(&cluster).args(["--listen", &address, "--admin", "off"]).run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    assert!(run.log().contains(&address));
}
