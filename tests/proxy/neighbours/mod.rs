//! One client's load, and what it does to the other clients, the nodes and the proxy's memory.

mod deadline;
mod memory;
mod replies;
mod turns;
mod users;

use crate::support::*;

const MIB: usize = 1 << 20;

/// Gives `count` keys in the slot of `a` a value of `size` bytes, and returns their names.
fn store(cluster: &Cluster, count: usize, size: usize) -> Vec<String> {
    let (mut node, keys) = (cluster.client_for("a"), (0..count).map(|it| format!("{{a}}{it}")));
    keys.inspect(|key| drop(node.ok(format!("SETRANGE {key} {} x", size - 1)))).collect()
}

/// A field of INFO, summed over the nodes.
fn statistic(cluster: &Cluster, name: &str) -> u64 {
    let of = |node| cluster.client(node).ok("INFO").field(name).unwrap().parse::<u64>().unwrap();
    cluster.running_nodes().into_iter().map(of).sum()
}

fn clients(proxy: &Proxy, count: usize) -> Vec<Client> {
    let mut clients: Vec<_> = (0..count).map(|_| proxy.client()).collect();
    clients.iter_mut().for_each(|client| drop(client.ok("PING")));
    clients
}

/// Has the proxy find all that `send` sends in one turn.
fn at_once(proxy: &Proxy, send: impl FnOnce()) {
    proxy.signal(libc::SIGSTOP);
    let is_stopped = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("stat")).map_or(true, |it| it.contains(") T "))
    };
    let tasks = || std::fs::read_dir(format!("/proc/{}/task", proxy.pid())).unwrap().flatten();
    eventually("the proxy has stopped", || tasks().all(is_stopped));
    send();
    proxy.signal(libc::SIGCONT);
}
