//! The file of a Unix socket, from start to exit.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;

fn listening_on(path: &Path, cluster: &Cluster) -> Launcher {
    Proxy::launcher(cluster).args(["--listen", &format!("unix:{}", path.display())])
}

#[test]
fn the_file_has_its_mode_and_goes_with_the_proxy() {
    let (cluster, directory) = (Cluster::start(), tempfile::tempdir().unwrap());
    let path = directory.path().join("slotmux.sock");
    for (yaml, mode) in [("", 0o660), ("clients: {socket_mode: 0606}", 0o606)] {
        let proxy = listening_on(&path, &cluster).config(yaml).workers(2).start();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, mode);
        for mut client in [(); 2].map(|()| Client::connect_unix(&path)) {
            assert_eq!(client.call("MSET a 1 b 2"), "OK");
        }
        proxy.signal(libc::SIGTERM);
        assert!(proxy.wait_for_exit().success());
        assert!(!path.exists());
    }
}

#[test]
fn only_the_socket_of_a_dead_process_is_replaced() {
    let (cluster, directory) = (Cluster::start(), tempfile::tempdir().unwrap());
    let path = directory.path().join("slotmux.sock");
    let first = listening_on(&path, &cluster).start();
    assert!(fails_to_start(listening_on(&path, &cluster)).contains("another process is listening"));
    assert_eq!(Client::connect_unix(&path).call("INCR a"), 1);

    first.kill();
    assert!(path.exists());
    let _second = listening_on(&path, &cluster).start();
    assert_eq!(Client::connect_unix(&path).call("INCR a"), 2);

    let precious = directory.path().join("notes.txt");
    fs::write(&precious, "keep").unwrap();
    assert!(fails_to_start(listening_on(&precious, &cluster)).contains("not a socket"));
    assert_eq!(fs::read_to_string(&precious).unwrap(), "keep");
}

#[test]
fn a_proxy_that_stops_leaves_its_successors_socket() {
    let (cluster, directory) = (Cluster::start(), tempfile::tempdir().unwrap());
    let path = directory.path().join("slotmux.sock");
    let first = listening_on(&path, &cluster).start();
    fs::remove_file(&path).unwrap();
    let _second = listening_on(&path, &cluster).start();
    first.signal(libc::SIGTERM);
    assert!(first.wait_for_exit().success());
    assert_eq!(Client::connect_unix(&path).call("INCR a"), 1);
}
