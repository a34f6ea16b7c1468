//! Default clusters that finished tests left as they found them. A new one takes two seconds.

use std::io;
use std::sync::{Mutex, Once};

use slotmux::demo::{ClusterPlan, LocalCluster};

static IDLE: Mutex<Vec<(LocalCluster, Fingerprint)>> = Mutex::new(Vec::new());

/// The state that a flush does not undo: slots, settings and users.
#[derive(Default, PartialEq)]
pub struct Fingerprint(Vec<String>);

impl Fingerprint {
    fn of(cluster: &LocalCluster) -> io::Result<Self> {
        let mut parts = Vec::new();
        for node in cluster.nodes() {
            parts.push(node.query(&["CLUSTER", "SLOTS"])?);
            parts.push(node.query(&["CONFIG", "GET", "*"])?);
            parts.push(node.query(&["ACL", "LIST"])?);
        }
        Ok(Self(parts))
    }
}

pub fn take() -> (LocalCluster, Fingerprint) {
    loop {
        let idle = IDLE.lock().unwrap().pop();
        match idle {
            Some((cluster, original)) if wipe(&cluster, &original).unwrap_or(false) => {
                return (cluster, original);
            }
            Some(_) => {}
            None => {
                let cluster = LocalCluster::start(ClusterPlan::default()).expect("a cluster");
                let original = Fingerprint::of(&cluster).unwrap();
                return (cluster, original);
            }
        }
    }
}

pub fn give_back(cluster: LocalCluster, original: Fingerprint) {
    // Statics are never dropped, which would leave the nodes' directories behind.
    extern "C" fn drop_idle_clusters() {
        if let Ok(mut idle) = IDLE.lock() {
            idle.clear();
        }
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is a plain function that lives as long as the process.
    REGISTER.call_once(|| assert_eq!(unsafe { libc::atexit(drop_idle_clusters) }, 0));
    IDLE.lock().unwrap().push((cluster, original));
}

/// Returns whether the cluster is as good as new afterwards.
fn wipe(cluster: &LocalCluster, original: &Fingerprint) -> io::Result<bool> {
    for node in cluster.nodes() {
        for command in [
            &["CLIENT", "KILL", "TYPE", "normal"][..],
            &["CLIENT", "KILL", "TYPE", "pubsub"],
            &["CLIENT", "UNPAUSE"],
            &["FLUSHALL", "SYNC"],
            &["SCRIPT", "FLUSH"],
            &["FUNCTION", "FLUSH"],
            &["SLOWLOG", "RESET"],
            &["CONFIG", "RESETSTAT"],
        ] {
            node.query(command)?;
        }
    }
    Ok(Fingerprint::of(cluster)? == *original)
}
