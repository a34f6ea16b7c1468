//! Throwaway local servers and clusters, for `slotmux demo`, the tests and the benchmark.
//!
//! Everything here blocks, listens on loopback only, and is cleaned up when dropped.

mod cluster;
mod control;
mod port;
mod process;
mod server;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use crate::config::Address;

pub use cluster::{ClusterPlan, LocalCluster};
pub use port::Port;
pub use process::Process;
pub use server::{Server, companion_binary, server_binary};

/// Starts three masters with one replica each.
pub(crate) fn start_demo_cluster() -> io::Result<LocalCluster> {
    LocalCluster::start(ClusterPlan {
        masters: 3,
        replicas_per_master: 1,
        // Whoever kills a master to watch the failover should not wait the default 15 s.
        node_timeout: Duration::from_secs(3),
        ..ClusterPlan::default()
    })
}

/// What is running and what to type next.
pub(crate) fn instructions(
    proxy: SocketAddr,
    admin: Option<SocketAddr>,
    cluster: &LocalCluster,
    source: Option<&Address>,
) -> String {
    let tools = server::brand(&cluster.nodes()[0].launch.binary);
    let target = if proxy.ip().is_unspecified() || proxy.ip() == port::LOOPBACK {
        format!("-p {}", proxy.port())
    } else {
        format!("-h {} -p {}", proxy.ip(), proxy.port())
    };
    let seed = cluster.nodes()[0].address();

    let mut text = format!("slotmux is serving on {proxy}, in front of a throwaway cluster:\n\n");
    for (index, node) in cluster.nodes().iter().enumerate() {
        let role = if index < cluster.plan().masters { "master" } else { "replica" };
        text += &format!("  {role:<7}  {}  pid {}\n", node.address(), node.pid());
    }
    if let Some(source) = source {
        return text
            + &format!(
                "\nClients are served from {source} for now. In another terminal, move them into \
                 the cluster:\n\n  \
                 export SLOTMUX_SEED={seed}\n  \
                 slotmux import {source} --apply --follow &\n  \
                 slotmux switch && wait\n\n\
                 Ctrl-C stops the proxy and the cluster, and deletes the cluster's data.\n"
            );
    }
    text += &format!(
        "\nIn another terminal, use it as one server. Keys a, b and c live on three masters:\n\n  \
         {tools}-cli {target} MSET a 1 b 2 c 3\n  \
         {tools}-cli {target} MGET a b c\n  \
         {tools}-benchmark {target} -t set,get -r 100000 -P 32 -q\n"
    );
    if let Some(admin) = admin {
        text += &format!("  curl http://{admin}/metrics\n");
    }
    text += &format!(
        "\nMove slots while clients are running:\n\n  \
         {tools}-cli --cluster reshard {seed} --cluster-from all --cluster-to {} \
         --cluster-slots 1000 --cluster-yes\n\n\
         Ctrl-C stops everything and deletes the data.\n",
        cluster.first_master_id
    );
    text
}
