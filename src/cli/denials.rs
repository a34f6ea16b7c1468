//! The commands that the proxy uses on its own account, and what it costs if the nodes deny one.

use crate::cluster::{Connection, DialError, is_denial};
use crate::command::CommandTable;
use crate::resp::Reply;

/// Stands for every argument, so that a command would do no harm even if it ran.
const DUMMY: &str = "__slotmux:check";

/// Commands that are missed together, and the cost.
pub type Costs = &'static [(&'static [&'static str], &'static str)];

/// `CONFIG GET` has a finding of its own.
pub const ON_NODES: Costs = &[
    (&["cluster|myid"], "each new connection reads CLUSTER NODES to learn who answered"),
    (&["cluster|info"], "the cluster counts as down while any master with slots has failed"),
    (&["cluster|slots"], "nodes are reached at their IP addresses, never by their host names"),
    (
        &["command"],
        "unless COMMAND INFO is allowed, the proxy uses its built-in list of commands, and those \
         of other modules are unknown",
    ),
    (
        &["info"],
        "INFO fails for clients, the status page lacks the nodes' figures, some subscribers are \
         disconnected in a reshard, and a SCAN can miss keys if a master restarts during it",
    ),
    (
        &["client|kill"],
        "after a broken connection a node is left alone for up to a second, and a write of unknown \
         outcome that is delayed for longer can overtake later ones",
    ),
    (&["asking"], "keys that have moved cannot be used until their slot's migration ends"),
    (&["readonly"], "replicas cannot serve reads; leave cluster.read_from at master"),
    (
        &["client|tracking"],
        "hot keys are not cached or copied, clients cannot use tracking, commands that block \
         across slots poll every 100 ms, and --follow fails",
    ),
    (
        &["client|unblock"],
        "a blocked command follows its slot only when a migration has ended, and an element that \
         is popped just as its client leaves is not put back",
    ),
    (&["acl|dryrun"], "clients.auth: cluster cannot be used"),
    (
        &["time", "zadd", "zrange", "zremrangebyscore", "pexpireat"],
        "proxies with other keyspace settings go unnoticed",
    ),
    (
        &["scan"],
        "SCAN and `slotmux remap` fail, and DBSIZE and FLUSHDB list keys with CLUSTER GETKEYSINSLOT",
    ),
    (&["keys"], "KEYS fails"),
    (&["dbsize"], "DBSIZE and `slotmux remap` fail"),
    (&["randomkey"], "RANDOMKEY fails, and DBSIZE is slow above two million keys"),
    (&["unlink"], "FLUSHDB fails, unless keyspace.databases is 1"),
    (&["cluster|getkeysinslot"], "DBSIZE can be slower, and so is SCAN while slots move"),
    (&["memory|usage"], "a script estimates the sizes of values that are copied between slots"),
    (
        &["eval", "dump", "restore", "type"],
        "commands across slots such as SINTER and RENAME fail, as do `slotmux import` and `remap`",
    ),
    (
        &["watch"],
        "a command across slots that is held up cannot always see that its destination was written",
    ),
    (&["xinfo|stream"], "a blocking XREAD finds the end of a stream with XREVRANGE"),
    (&["subscribe", "psubscribe", "ssubscribe"], "clients cannot subscribe in that way"),
    (&["wait"], "WAIT fails"),
    (&["script|exists"], "a script that itself returns the exact NOSCRIPT error runs twice"),
    (
        &["function|list", "function|dump", "function|restore"],
        "function libraries are not copied to new masters",
    ),
];

/// The commands that a node denies or lacks, or `None` if it cannot be asked without running them.
/// Each is queued in a transaction that is never executed.
pub async fn denied_commands(
    connection: &mut Connection,
    commands: &CommandTable,
    costs: Costs,
) -> Result<Option<Vec<&'static str>>, DialError> {
    if connection.call(&["MULTI"]).await? != Reply::OK {
        return Ok(None);
    }
    let mut denied = Vec::new();
    for name in costs.iter().flat_map(|(names, _)| *names) {
        let mut args: Vec<_> = name.split('|').collect();
        // A node counts the arguments before it looks at the user's rights.
        let count = commands.named(name).and_then(|command| {
            (args.len()..args.len() + 8).find(|count| command.accepts_arg_count(*count))
        });
        args.resize(count.unwrap_or(args.len()), DUMMY);
        let reply = connection.call(&args).await?;
        if !reply.is_error() && reply.text() != "QUEUED" {
            return Ok(None);
        }
        // These are about the dummy or the transaction, not the command.
        let others = ["to access", "wrong number", "inside a transaction", "inside MULTI"];
        if is_denial(&reply) && !others.iter().any(|other| reply.text().contains(other)) {
            denied.push(*name);
        }
    }
    Ok(Some(denied))
}

/// One line for each cost that these denials have, which begins with the commands.
pub fn explain(denied: &[&str], costs: Costs) -> impl Iterator<Item = String> {
    costs.iter().filter_map(|(names, cost)| {
        let names = names.iter().filter(|name| denied.contains(name));
        let names: Vec<_> = names.map(|name| name.replace('|', " ").to_uppercase()).collect();
        (!names.is_empty()).then(|| format!("{}: {cost}", names.join(", ")))
    })
}
