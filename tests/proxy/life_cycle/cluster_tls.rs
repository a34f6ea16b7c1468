//! TLS between the proxy and a cluster whose nodes have no plain port.

use std::net::{SocketAddr, TcpStream};
use std::process::{self, Stdio};

use slotmux::demo::{Process, server_binary};
use tempfile::TempDir;

use super::certificates::{Authority, Identity, NAME, overwrite};
use super::*;

/// Two masters that announce IP addresses and demand client certificates. Key `b` lives on the
/// first and key `a` on the second.
struct TlsCluster {
    nodes: [Node; 2],
    authority: Authority,
    identity: Identity,
}

struct Node {
    _process: Process,
    _directory: TempDir,
    port: Port,
    bus_port: Port,
}

impl Node {
    fn start(authority: &Authority, identity: &Identity) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (port, bus_port) = (Port::reserve().unwrap(), Port::reserve().unwrap());
        let mut server = process::Command::new(server_binary().unwrap());
        server.current_dir(&directory).stdout(Stdio::null());
        server.args(["--bind", "127.0.0.1", "--port", "0", "--save", ""]);
        server.args(["--cluster-enabled", "yes", "--tls-cluster", "yes"]);
        server.args(["--tls-port", &port.number().to_string()]);
        server.args(["--cluster-port", &bus_port.number().to_string()]);
        server.arg("--tls-ca-cert-file").arg(authority.ca_file());
        server.arg("--tls-cert-file").arg(&identity.cert_file);
        server.arg("--tls-key-file").arg(&identity.key_file);
        let process = Process::spawn(server).unwrap();
        eventually("the node listens", || TcpStream::connect(port.address()).is_ok());
        Self { _process: process, _directory: directory, port, bus_port }
    }
}

impl TlsCluster {
    fn start(names_in_certificate: &str) -> Self {
        let authority = Authority::new();
        let identity = authority.issue_for(names_in_certificate);
        let nodes = [(); 2].map(|()| Node::start(&authority, &identity));
        let cluster = Self { nodes, authority, identity };
        for (node, slots) in ["0 8191", "8192 16383"].into_iter().enumerate() {
            cluster.client(node).ok(format!("CLUSTER ADDSLOTSRANGE {slots}"));
            cluster.client(node).ok(format!("CLUSTER SET-CONFIG-EPOCH {}", node + 1));
        }
        let Node { port, bus_port, .. } = &cluster.nodes[1];
        let meet = format!("CLUSTER MEET 127.0.0.1 {} {}", port.number(), bus_port.number());
        cluster.client(0).ok(meet);
        for mut client in [0, 1].map(|node| cluster.client(node)) {
            eventually("the cluster is up", || {
                client.ok("CLUSTER INFO").field("cluster_state").as_deref() == Some("ok")
            });
        }
        cluster
    }

    fn address(&self, node: usize) -> SocketAddr {
        self.nodes[node].port.address()
    }

    fn client(&self, node: usize) -> Client {
        self.authority.connect(self.address(node), Some(&self.identity))
    }

    fn launcher(&self, tls_keys: &str) -> Launcher {
        let launcher = Launcher::new().seed(format!("rediss://{}", self.address(0)));
        launcher.config(format!("cluster: {{tls: {{{tls_keys}}}}}"))
    }

    fn keys_for(&self, identity: &Identity) -> String {
        format!("ca_file: {:?}, {}", self.authority.ca_file(), identity.yaml())
    }
}

#[track_caller]
fn complaint_of_check(launcher: Launcher) -> String {
    let run = launcher.run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    run.log()
}

#[test]
fn nodes_that_announce_addresses_are_verified_against_the_server_name() {
    let cluster = TlsCluster::start(&format!("DNS:{NAME}"));
    let keys = cluster.keys_for(&cluster.authority.issue());
    let proxy = cluster.launcher(&format!("{keys}, server_name: {NAME}")).start();
    let (mut client, large) = (proxy.client(), "x".repeat(3 << 20));
    client.ok(["MSET", "a", &large, "b", "0"]);
    let replies = client.pipeline((0..2000).map(|_| "INCR b"));
    assert!(replies.iter().map(Value::integer).eq(1..=2000));
    assert!(client.pipeline(["GET a"; 4]).iter().all(|reply| reply.text() == large));
    assert_eq!(cluster.client(1).call("STRLEN a"), large.len() as i64);

    let foreign = Authority::new();
    let trusting = |authority: &Authority| format!("ca_file: {:?}", authority.ca_file());
    for (keys, cause) in [
        (keys.clone(), "not valid for name \"127.0.0.1\""),
        (format!("{keys}, server_name: other.test"), "not valid for name \"other.test\""),
        (format!("{}, server_name: {NAME}", trusting(&foreign)), "UnknownIssuer"),
        (format!("{}, server_name: {NAME}", trusting(&cluster.authority)), "cannot reach"),
    ] {
        let check = Launcher::new().args(["check"]).seed(cluster.address(0));
        let line = complaint_of_check(check.config(format!("cluster: {{tls: {{{keys}}}}}")));
        assert!(line.contains(cause), "{line}");
    }
}

#[test]
fn rotated_files_are_used_for_the_next_connections() {
    let cluster = TlsCluster::start(&format!("DNS:{NAME},IP:127.0.0.1"));
    let own = cluster.authority.issue();
    let trusted = own.cert_file.with_file_name("trusted.crt");
    overwrite(&trusted, &cluster.authority.ca_file());
    let proxy = cluster.launcher(&format!("ca_file: {trusted:?}, {}", own.yaml())).start();
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2");

    let authority = Authority::new();
    let identity = authority.issue_for(&format!("DNS:{NAME},IP:127.0.0.1"));
    own.overwrite_with(&authority.issue());
    overwrite(&trusted, &authority.ca_file());
    for mut operator in [0, 1].map(|node| cluster.client(node)) {
        operator.ok(format!(
            "CONFIG SET tls-ca-cert-file {} tls-cert-file {} tls-key-file {}",
            authority.ca_file().display(),
            identity.cert_file.display(),
            identity.key_file.display(),
        ));
        assert!(operator.call("CLIENT KILL TYPE normal").integer() > 0);
    }
    assert_eq!(client.call("MGET a b").texts(), ["1", "2"]);
    logged(&proxy, "loaded the new certificates of cluster.tls");
}

#[test]
fn a_port_of_the_wrong_kind_is_named_as_the_cause() {
    let (secure, plain) = (TlsCluster::start(&format!("DNS:{NAME}")), Cluster::start());
    let check = || Launcher::new().args(["check"]);
    let line = complaint_of_check(check().seed(secure.address(0)));
    assert!(line.contains("speaks TLS, not plain text; use a rediss:// seed"), "{line}");
    let settings = format!("cluster: {{tls: {{{}}}}}", secure.keys_for(&secure.identity));
    let line = complaint_of_check(check().seed(plain.address(0)).config(settings));
    assert!(line.contains("speaks plain text, not TLS"), "{line}");
}

/// Redis 7.0 does so by itself. Later servers tell a TLS client their TLS port, unless told not to.
#[test]
fn a_node_that_announces_its_plain_port_is_named_as_the_cause() {
    let (authority, tls_port) = (Authority::new(), Port::reserve().unwrap());
    let identity = authority.issue_for("IP:127.0.0.1");
    let server_args = format!(
        "--tls-port {} --tls-auth-clients no --tls-cert-file {} --tls-key-file {}",
        tls_port.number(),
        identity.cert_file.display(),
        identity.key_file.display()
    );
    let server_args = server_args.split(' ').map(String::from).collect();
    let cluster = Cluster::with_plan(ClusterPlan { masters: 1, server_args, ..Default::default() });
    if cluster.redis_version() > (7, 0) {
        let plain = cluster.address(0).port();
        cluster.on_every_node(format!("CONFIG SET cluster-announce-tls-port {plain}"));
    }
    let settings = format!("cluster: {{tls: {{ca_file: {:?}}}}}", authority.ca_file());
    let seeded = |launcher: Launcher| launcher.seed(tls_port.address()).config(&settings);
    let line = complaint_of_check(seeded(Launcher::new().args(["check"])));
    assert!(line.contains("set tls-cluster to yes"), "{line}");
    let proxy = seeded(Launcher::new()).spawn();
    logged(&proxy, "set tls-cluster to yes");
    assert_eq!(proxy.http_get("/readyz").status, 503);
}
