//! CONFIG, and other commands that every node is given as they are.

use futures_util::future::join_all;

use super::Context;
use crate::cluster::{Outcome, Unit};
use crate::command::{Call, Kind, Wide};
use crate::execute::refusal;
use crate::resp::{Reply, RespWrite};

const SECRETS: [&str; 5] =
    ["requirepass", "masterauth", "primaryauth", "tls-key-file-pass", "tls-client-key-file-pass"];

/// Refuses a command that administers the servers, unless the settings allow that.
pub fn check_admin(context: &Context, call: &Call) -> Result<(), Reply> {
    let request = call.view();
    let only_asks_for_events = || {
        (2..request.arg_count()).step_by(2).all(|index| request.is(index, "notify-keyspace-events"))
    };
    let needs_admin = match call.command.kind {
        Kind::Wide(Wide::ConfigSet) => !only_asks_for_events(),
        kind => matches!(kind, Kind::Wide(Wide::AdminEveryNode | Wide::AdminAnyMaster)),
    };
    if needs_admin && !context.settings().clients.allow_admin {
        return Err(refusal(
            call.command,
            "it administers the servers; set clients.allow_admin to allow it",
        ));
    }
    Ok(())
}

pub async fn run(context: &Context, wide: Wide, call: &Call) -> Result<Reply, Reply> {
    check_admin(context, call)?;
    let unit = Unit::from(call);
    let integers = async || {
        let replies = on_masters(context, &unit).await?;
        Ok::<_, Reply>(replies.iter().filter_map(Reply::as_integer).collect::<Vec<_>>())
    };
    match wide {
        Wide::ConfigGet => Ok(as_standalone(context, &on_any_master(context, call).await?)),
        Wide::AdminAnyMaster => on_any_master(context, call).await,
        Wide::Minimum => {
            Ok(Reply::integer(integers().await?.into_iter().min().unwrap_or_default()))
        }
        Wide::Sum => Ok(Reply::integer(integers().await?.into_iter().fold(0, i64::saturating_add))),
        _ => {
            let reply = on_masters(context, &unit).await?.pop().unwrap_or(Reply::OK);
            if wide != Wide::EveryMaster {
                on_replicas(context, call, &unit).await?;
            }
            Ok(reply)
        }
    }
}

async fn on_any_master(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let unit = Unit::read(&call.view().args().collect::<Vec<_>>());
    context.gateway.try_run(context.cluster().any_slot(), &unit).await
}

async fn on_masters(context: &Context, unit: &Unit) -> Result<Vec<Reply>, Reply> {
    context
        .gateway
        .on_masters(unit)
        .await?
        .into_iter()
        .map(|(_, reply)| reply.into_result())
        .collect()
}

/// A replica that is down must not keep applications from starting, so it only gets a warning.
async fn on_replicas(context: &Context, call: &Call, unit: &Unit) -> Result<(), Reply> {
    let mut replicas = context.cluster().nodes();
    replicas.retain(|node| !node.is_master());
    let outcomes = join_all(replicas.iter().map(|it| context.gateway.ask(it, unit, false))).await;
    for (replica, outcome) in replicas.iter().zip(outcomes) {
        match outcome {
            Outcome::Replied(reply) => drop(reply.into_result()?),
            _ => tracing::warn!("{} did not reach replica {}", call.command.name, replica.address),
        }
    }
    Ok(())
}

/// A node's settings, with those that describe the proxy replaced and its secrets left out.
fn as_standalone(context: &Context, settings: &Reply) -> Reply {
    let own = context.settings();
    Reply::build(|out| {
        out.put_map(context.protocol(), settings.pairs().count());
        for (name, value) in settings.pairs() {
            out.put_raw(name.raw());
            match name.text().to_lowercase().as_str() {
                "cluster-enabled" => out.put_bulk("no"),
                "databases" => out.put_bulk(own.keyspace.databases.to_string()),
                "maxclients" => out.put_bulk(own.clients.max.to_string()),
                name if SECRETS.contains(&name) && !own.clients.allow_admin => out.put_bulk(""),
                _ => out.put_raw(value.raw()),
            }
        }
    })
}
