//! MULTI, EXEC and WATCH.

mod across_slots;
mod cluster_events;
mod databases;
mod denied;
mod one_slot;
mod pipelined;
mod random;
mod scripts;
mod watch;

use crate::support::*;

fn wrapped<'a>(commands: &[&'a str]) -> Vec<&'a str> {
    [&["MULTI"], commands, &["EXEC"]].concat()
}

/// Pipelines the commands as a transaction, and returns the reply to EXEC.
#[track_caller]
fn transact(client: &mut Client, commands: &[&str]) -> Value {
    client.pipeline(wrapped(commands)).pop().unwrap()
}

/// [`transact`] on both sides.
#[track_caller]
fn check_transaction(pair: &mut Pair, commands: &[&str]) -> Value {
    pair.check_pipeline(wrapped(commands)).pop().unwrap()
}

/// The commands that the nodes run during `action`, node by node, as MONITOR shows them.
fn commands_on_nodes(cluster: &Cluster, action: impl FnOnce()) -> Vec<Vec<String>> {
    let mut monitors: Vec<_> = (0..3).map(|node| cluster.client(node)).collect();
    monitors.iter_mut().for_each(|monitor| drop(monitor.ok("MONITOR")));
    action();
    cluster.on_every_node("ECHO the-end");
    let lines_of = |monitor: &mut Client| {
        let lines = std::iter::repeat_with(|| monitor.reply().text());
        let lines = lines.take_while(|line| !line.contains("the-end"));
        lines.map(|line| line.split_once("] ").unwrap().1.replace('"', "")).collect()
    };
    monitors.iter_mut().map(lines_of).collect()
}
