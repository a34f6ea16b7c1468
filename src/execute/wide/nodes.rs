//! Commands that every node is given as they are.

use std::rc::Rc;

use futures_util::future::join_all;

use super::{Context, config, latency};
use crate::cluster::{Node, Outcome, Query};
use crate::command::{Admin, Call, Kind, Wide};
use crate::execute::refusal;
use crate::resp::Reply;

/// Refuses a command that administers the servers, unless the settings allow that.
pub fn check_admin(context: &Context, call: &Call) -> Result<(), Reply> {
    let needs_admin = match call.command.kind {
        Kind::Wide(Wide::ConfigSet) => !config::only_asks_for_events(call),
        kind => matches!(kind, Kind::Wide(Wide::AdminEveryNode(_) | Wide::AdminAnyMaster)),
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
    let query = Query::from(call);
    let integers = async || {
        let replies = on_masters(context, &query).await?;
        Ok::<_, Reply>(replies.iter().filter_map(Reply::as_integer).collect::<Vec<_>>())
    };
    match wide {
        Wide::ConfigGet => Ok(config::as_standalone(context, &on_any_master(context, call).await?)),
        Wide::ConfigSet => config::set(context, call).await,
        Wide::AdminAnyMaster => on_any_master(context, call).await,
        Wide::Minimum => {
            Ok(Reply::integer(integers().await?.into_iter().min().unwrap_or_default()))
        }
        Wide::Sum => Ok(Reply::integer(integers().await?.into_iter().fold(0, i64::saturating_add))),
        Wide::AdminEveryNode(changes) => on_every_node(context, call, changes).await,
        _ => Ok(on_masters(context, &query).await?.pop().unwrap_or(Reply::OK)),
    }
}

async fn on_every_node(context: &Context, call: &Call, changes: Admin) -> Result<Reply, Reply> {
    let (request, query) = (call.view(), &Query::from(call));
    let events =
        if changes == Admin::LatencyEvents { latency::events(context).await.ok() } else { None };
    let mut spread = Spread::default();
    spread.extend(context.gateway.on_masters(query).await?);
    if spread.refusal.is_none() {
        on_replicas(context, query, &mut spread).await;
        if changes == Admin::Statistics {
            context.services().discovery.metrics.reset_statistics();
        }
    }
    if changes == Admin::Modules {
        context.cluster().discovery.relearn_commands();
    }
    let reply = spread.conclude(call, changes)?;
    let Some(mut events) = events else { return Ok(reply) };
    if request.arg_count() > 2 {
        events.retain(|event| request.args().skip(2).any(|arg| arg == event.as_bytes()));
    }
    Ok(Reply::integer(events.len() as i64))
}

async fn on_any_master(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let query = Query::read(&call.view().args().collect::<Vec<_>>());
    context.gateway.try_run(context.cluster().any_slot(), &query).await
}

async fn on_masters(context: &Context, query: &Query) -> Result<Vec<Reply>, Reply> {
    context
        .gateway
        .on_masters(query)
        .await?
        .into_iter()
        .map(|(_, reply)| reply.into_result())
        .collect()
}

pub async fn on_replicas(context: &Context, query: &Query, spread: &mut Spread) {
    let mut replicas = context.cluster().nodes();
    replicas.retain(|node| !node.is_master());
    let outcomes = join_all(replicas.iter().map(|it| context.gateway.ask(it, query, false))).await;
    for (replica, outcome) in replicas.into_iter().zip(outcomes) {
        match outcome {
            Outcome::Replied(reply) => spread.extend([(replica, reply)]),
            _ => spread.unreached.push(replica),
        }
    }
}

/// How far a command for every node has got.
#[derive(Default)]
pub struct Spread {
    pub done: Vec<(Rc<Node>, Reply)>,
    pub refusal: Option<(Rc<Node>, Reply)>,
    pub unreached: Vec<Rc<Node>>,
}

impl Spread {
    pub fn extend(&mut self, replies: impl IntoIterator<Item = (Rc<Node>, Reply)>) {
        for (node, reply) in replies {
            if reply.is_error() {
                self.refusal = Some((node, reply));
            } else {
                self.done.push((node, reply));
            }
        }
    }

    /// A node's own reply stands only for a command that ran everywhere or nowhere.
    pub fn conclude(self, call: &Call, changes: Admin) -> Result<Reply, Reply> {
        let name = &call.command.name;
        // A replica that missed a setting, a right or a module would undo it by being promoted.
        let lasts = matches!(changes, Admin::Settings | Admin::Modules);
        match (self.refusal, self.done.into_iter().next()) {
            (Some((_, error)), None) => Err(error),
            (Some((node, error)), Some(_)) => Err(Reply::error(format!(
                "ERR slotmux: '{name}' ran on only some nodes; {} refused it: {}",
                node.address,
                error.text()
            ))),
            (None, _) if lasts && !self.unreached.is_empty() => Err(Reply::error(format!(
                "ERR slotmux: '{name}' ran on every node but the replica {}, which cannot be \
                 reached; send it again when that is back, or has been removed from the cluster",
                Vec::from_iter(self.unreached.iter().map(|it| it.address.to_string()))
                    .join(" and ")
            ))),
            (None, done) => Ok(done.map_or(Reply::OK, |(_, reply)| reply)),
        }
    }
}
