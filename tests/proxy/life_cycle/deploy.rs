//! What the files in `deploy/` rely on.

use std::os::unix::net::UnixDatagram;

use serde::Deserialize;
use yaml_serde::{Deserializer, Value as Yaml};

use super::*;

#[test]
fn the_sidecars_settings_serve_and_its_probes_answer() {
    let manifest = include_str!("../../../deploy/kubernetes.yaml");
    let objects = Deserializer::from_str(manifest).map(|object| Yaml::deserialize(object).unwrap());
    let [config_map, deployment] = &objects.collect::<Vec<_>>()[..] else { panic!("two objects") };

    let (cluster, password) = (Cluster::start(), tempfile::NamedTempFile::new().unwrap());
    cluster.on_every_node("ACL SETUSER proxy on >secret ~* &* +@all");
    fs::write(&password, "secret").unwrap();
    let yaml = config_map["data"]["slotmux.yaml"].as_str().unwrap();
    let proxy = Proxy::launcher(&cluster)
        .config(yaml.replace("/etc/slotmux/cluster-password", password.path().to_str().unwrap()))
        .env("SLOTMUX_CLUSTER_USERNAME", "proxy")
        .start();
    assert_eq!(proxy.client().call("MSET a 1 b 2"), "OK");

    let sidecar = &deployment["spec"]["template"]["spec"]["initContainers"][0];
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
        assert_eq!(proxy.http_get(sidecar[probe]["httpGet"]["path"].as_str().unwrap()).status, 200);
    }
}

#[test]
fn systemd_is_told_once_the_proxy_listens() {
    let (directory, dead) = (tempfile::tempdir().unwrap(), Port::reserve().unwrap());
    let path = directory.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let listen = Port::reserve().unwrap();
    let launcher = Launcher::new().seed(dead.address()).env("NOTIFY_SOCKET", &path);
    let _run = launcher.args(["--admin", "off", "--listen", &listen.address().to_string()]).run();
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1");
    assert_eq!(Client::connect(listen.address()).call("QUIT"), "OK");
}
