//! Function libraries: the same ones on every master, also on those that join later.
//!
//! The masters themselves are the record, so it does not matter which proxy loaded a library.

use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::libraries::is_denied;
use crate::cluster::{Node, Query, info_field};
use crate::command::{Call, Kind, Scripting, Wide};
use crate::execute::Caller;
use crate::keyspace::Slot;
use crate::resp::Reply;

/// How long a node is waited for when a command can do without its answer.
pub const STRAGGLER_WAIT: Duration = Duration::from_secs(2);

/// The libraries with their code, if a master tells in time.
pub async fn list(caller: &Caller) -> Option<Result<Reply, Reply>> {
    let (own, query) =
        (caller.executor.own_caller(), Query::read(&["FUNCTION", "LIST", "WITHCODE"]));
    let list = async {
        let slot = own.cluster().any_slot();
        let libraries = own.gateway.try_run(slot, &query).await?;
        // The master may have just joined.
        if libraries.elements().next().is_none() && supply_slot(caller, slot).await {
            return own.gateway.try_run(slot, &query).await;
        }
        Ok(libraries)
    };
    tokio::time::timeout(STRAGGLER_WAIT, list).await.ok()
}

/// FUNCTION LIST and DUMP.
pub async fn read(caller: &Caller, call: &Call) -> Result<Reply, Reply> {
    let slot = caller.cluster().any_slot();
    supply_slot(caller, slot).await;
    caller.gateway.try_run(slot, &Query::repeating(call)).await
}

/// FUNCTION LOAD, RESTORE, DELETE and FLUSH. One master decides, which settles a race between
/// clients, and then all are told in a form that can be repeated.
pub async fn change(caller: &Caller, call: &Call) -> Result<Reply, Reply> {
    let result = change_masters(caller, call).await;
    caller.services().scripts.libraries.expire().await;
    result
}

async fn change_masters(caller: &Caller, call: &Call) -> Result<Reply, Reply> {
    // Nothing changes unless every master is there. One that has just joined must get the earlier
    // libraries now, since it would not count as new afterwards.
    let masters = caller.cluster().survey().await?.masters;
    join_all(masters.iter().map(|master| supply(caller, master))).await;
    let reply = caller.gateway.try_run_anywhere(&Query::from(call)).await?;

    let request = call.view();
    let mut args: Vec<_> = request.args().collect();
    match call.command.kind {
        Kind::Wide(Wide::Scripting(Scripting::LoadLibrary)) if args.len() == 3 => {
            args.insert(2, b"REPLACE")
        }
        Kind::Wide(Wide::Scripting(Scripting::RestoreLibraries)) if !request.is(3, "flush") => {
            drop(args.splice(3.., [&b"REPLACE"[..]]))
        }
        _ => {}
    }
    let partial = |why: &str| {
        Reply::unfinished(format!(
            "the change did not reach every master; FUNCTION LOAD REPLACE or \
             FUNCTION FLUSH makes them agree again: {why}"
        ))
    };
    let replies = caller.gateway.on_masters(&Query::repeatable(&args)).await;
    for (master, reply) in replies.map_err(|failure| partial(&failure.to_string()))? {
        if reply.is_error() && !reply.is_error_of("ERR Library not found") {
            return Err(partial(&format!("node {}: {}", master.address, reply.text())));
        }
    }
    Ok(reply)
}

/// Brings loaded functions to masters that join. Runs for the life of the process.
pub async fn spread(caller: &Caller) {
    let (cluster, mut served) = (caller.cluster(), Vec::new());
    let spell = |master: &Rc<Node>| (master.term(), master.run_id());
    loop {
        let mut masters = cluster.masters();
        served.retain(|known| masters.iter().any(|master| spell(master) == *known));
        masters.retain(|master| !served.contains(&spell(master)) && !master.is_down());
        let results = join_all(masters.iter().map(|master| supply(caller, master))).await;
        for (master, result) in masters.iter().zip(&results) {
            match result {
                Err(error) if !is_denied(error) => {
                    tracing::debug!("no functions copied to {}: {}", master.address, error.text());
                }
                _ => served.push(spell(master)),
            }
        }
        if results.iter().any(Result::is_err) {
            sleep(STRAGGLER_WAIT).await;
        } else if masters.is_empty() {
            cluster.changed().await;
        }
    }
}

/// Returns whether a master that serves the slot has any library afterwards.
pub async fn supply_slot(caller: &Caller, slot: Slot) -> bool {
    let cluster = caller.cluster();
    let masters: Vec<_> = cluster.owner(slot).into_iter().chain(cluster.importer(slot)).collect();
    join_all(masters.iter().map(|master| supply(caller, master))).await.contains(&Ok(true))
}

/// Copies another master's libraries to one that has none. Returns whether it has any afterwards.
async fn supply(caller: &Caller, master: &Rc<Node>) -> Result<bool, Reply> {
    let gateway = caller.own_gateway();
    let ask =
        async |node: &Rc<Node>, args: &[&str]| gateway.try_ask(node, &Query::read(args)).await;
    let has_libraries = async |node: &Rc<Node>| {
        Ok::<_, Reply>(ask(node, &["FUNCTION", "LIST"]).await?.elements().next().is_some())
    };
    if has_libraries(master).await? {
        return Ok(true);
    }
    let others = caller.cluster().masters();
    let others = others.iter().filter(|other| !Rc::ptr_eq(other, master));
    let mut answers: FuturesUnordered<_> =
        others.map(async |other| (other, has_libraries(other).await)).collect();
    let source = loop {
        match tokio::time::timeout(STRAGGLER_WAIT, answers.next()).await {
            Ok(Some((other, Ok(true)))) => break other,
            Ok(Some(_)) => {}
            Ok(None) | Err(_) => return Ok(false),
        }
    };
    let dump = ask(source, &["FUNCTION", "DUMP"]).await?;

    // A master that was emptied on purpose is only ahead of the others, and must stay empty.
    let statistics = ask(master, &["INFO", "commandstats"]).await?.text();
    let removals = ["cmdstat_function|delete", "cmdstat_function|flush"];
    let mut removals = removals.iter().filter_map(|name| info_field(&statistics, name));
    if removals.any(|counters| !counters.starts_with("calls=0,")) {
        return Ok(false);
    }
    let restore = [&b"FUNCTION"[..], b"RESTORE", dump.as_bytes().unwrap_or_default()];
    match gateway.try_ask(master, &Query::write(&restore)).await {
        Ok(_) => {
            caller.services().scripts.function_copies.inc();
            tracing::info!("copied the function libraries to node {}", master.address);
            Ok(true)
        }
        // Another proxy or worker may have been quicker.
        Err(error) => has_libraries(master).await?.then_some(true).ok_or(error),
    }
}
