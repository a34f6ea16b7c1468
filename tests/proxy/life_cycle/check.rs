//! What `slotmux check` finds beyond the settings and the seed.

use super::*;

/// The exit code and the lines of errors and warnings.
pub fn check(cluster: &Cluster, yaml: &str) -> (i32, Vec<String>) {
    // Few clients, so that the machine's limit on open files earns no warning.
    let launcher = Launcher::new().args(["check"]).env("SLOTMUX_CLIENTS_MAX", "10");
    let run = launcher.seed(cluster.address(0)).config(yaml).run();
    (run.wait_for_exit().code().unwrap(), run.log().lines().map(str::to_owned).collect())
}

#[track_caller]
fn assert_finds(found: (i32, Vec<String>), code: i32, starts: &[&str]) {
    assert_eq!((found.0, found.1.len()), (code, starts.len()), "{found:?}");
    assert!(found.1.iter().zip(starts).all(|(line, start)| line.starts_with(start)), "{found:?}");
}

#[test]
fn a_healthy_cluster_has_no_findings() {
    assert_finds(check(&Cluster::start(), ""), 0, &[]);
}

#[test]
fn doubtful_settings_are_warnings() {
    let cluster = Cluster::start();
    for (yaml, warning) in [
        ("cluster: {hold: 20s}", "warning: cluster.hold (20s) is shorter than a failover"),
        ("cluster: {read_from: replica}", "warning: cluster.read_from has no effect"),
        ("listen: 0.0.0.0:6379", "warning: protected mode will refuse other hosts"),
        ("{listen: '[::]:1', clients: {protected_mode: no}}", "warning: anyone who reaches [::]:1"),
    ] {
        assert_finds(check(&cluster, yaml), 0, &[warning]);
    }
    assert_finds(check(&cluster, "{listen: '0.0.0.0:1', clients: {password: set}}"), 0, &[]);
}

#[test]
fn each_unusable_file_gets_its_line() {
    let yaml = "clients: {tls: {cert_file: none, key_file: none}}\n\
                cluster: {tls: {ca_file: none}}";
    let errors = ["error: clients.tls.cert_file: ", "error: cluster.tls.ca_file: "];
    assert_finds(check(&Cluster::start(), yaml), 1, &errors);
}

#[test]
fn a_master_out_of_reach_is_an_error_and_a_replica_a_warning() {
    let plan = ClusterPlan { masters: 2, replicas_per_master: 1, ..ClusterPlan::default() };
    let (cluster, dead) = (Cluster::with_plan(plan), Port::reserve().unwrap());
    let sent_to = |node, address| {
        check(
            &cluster,
            &format!("cluster: {{address_map: {{'{}': '{address}'}}}}", cluster.address(node)),
        )
    };
    let unusable = |level, role| format!("{level}: cannot use the {role} at {}: ", dead.address());
    assert_finds(sent_to(1, dead.address()), 1, &[&unusable("error", "master")]);
    assert_finds(sent_to(2, dead.address()), 0, &[&unusable("warning", "replica")]);

    let (code, lines) = sent_to(1, cluster.address(0));
    assert!(code == 1 && lines[0].contains("another node"), "{lines:?}");
}

#[test]
fn a_source_must_be_a_standalone_master_in_reach() {
    let (cluster, dead) = (Cluster::start(), Port::reserve().unwrap());
    let server = Server::start(&["--requirepass", "hunter2"]).unwrap();
    let (address, mut direct) = (server.address(), Client::of_server(&server));
    let usable = format!("source: redis://:hunter2@{address}");
    assert_finds(check(&cluster, &usable), 0, &[]);

    for (address, cause) in [
        (dead.address(), ""),
        (cluster.address(1), "it is a cluster node"),
        (address, "it wants other credentials; give them in its URL"),
    ] {
        let error = format!("error: cannot reach the standalone server {address}: {cause}");
        assert_finds(check(&cluster, &format!("source: {address}")), 1, &[&error]);
    }

    let untrusting = format!("{usable}\nsource_ca_file: none");
    assert_finds(check(&cluster, &untrusting), 1, &["error: source_ca_file: none: "]);

    direct.ok("ACL SETUSER default -dump -client|list");
    let warnings =
        ["warning: the source refuses DUMP: ", "warning: the source refuses CLIENT LIST: "];
    assert_finds(check(&cluster, &usable), 0, &warnings);

    direct.ok(format!("REPLICAOF 127.0.0.1 {}", dead.address().port()));
    let error = format!("error: the source {address} is a replica");
    assert_finds(check(&cluster, &usable), 1, &[&error]);
}

#[test]
fn unassigned_slots_are_an_error() {
    let cluster = Cluster::with_plan(ClusterPlan { masters: 1, ..ClusterPlan::default() });
    cluster.client(0).ok("CLUSTER DELSLOTSRANGE 0 383");
    assert_finds(check(&cluster, ""), 1, &["error: only 16000 of the cluster's 16384 slots"]);
}

#[test]
fn a_cluster_that_hides_its_settings_passes() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER proxy on >secret ~* &* +@all -config");
    let found = check(&cluster, "cluster: {username: proxy, password: secret}");
    assert_finds(found, 0, &["warning: cluster.hold was not compared"]);
}
