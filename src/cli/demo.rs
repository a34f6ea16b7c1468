//! `slotmux demo`: a proxy before a cluster that lives as long as it does.

use std::process::ExitCode;

use crate::config::{Address, Flags, Settings};
use crate::demo::{LocalCluster, instructions, start_demo_cluster};
use crate::server::{Fallible, Server};

/// Beside the port of a Redis that may already be running.
const PORT: u16 = 6380;

pub fn run(flags: &Flags) -> Fallible<ExitCode> {
    // Only the flag can ask for a source, as one in a file or a variable is likely to be a real server.
    let own_source = |it: Settings| Settings { source: flags.source.as_ref().and(it.source), ..it };
    let load = || flags.load_for_demo(PORT).map(own_source);
    let settings = load()?;
    // Binding comes first: from then on Ctrl-C is caught, and so leaves no files behind.
    let server = Server::bind(&settings)?;
    let address = server.tcp_address().ok_or("listen: the demo needs a TCP address")?;
    println!("Starting three masters and three replicas...");
    let cluster = start_demo_cluster()?;
    let source = settings.source.as_ref().map(|url| &url.address);
    println!("{}", instructions(address, server.admin_address(), &cluster, source));
    server.run(aim_at(&cluster, settings), || Ok(aim_at(&cluster, load()?)))?;
    Ok(ExitCode::SUCCESS)
}

/// Replaces whatever leads to another cluster, so that the demo never writes to a real one.
fn aim_at(cluster: &LocalCluster, mut settings: Settings) -> Settings {
    let nodes = cluster.addresses().into_iter();
    let seeds = nodes.map(|node| Address { host: node.ip().to_string(), port: node.port() });
    settings.cluster.seeds = seeds.collect();
    settings.cluster.username = None;
    settings.cluster.password = None;
    settings.cluster.tls = None;
    settings.cluster.address_map.clear();
    settings
}
