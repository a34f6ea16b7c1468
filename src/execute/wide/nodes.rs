//! Commands that every node is given as they are.

use std::rc::Rc;

use futures_util::future::join_all;

use super::latency;
use crate::cluster::{Failure, Node, Outcome, Query};
use crate::command::{Admin, Call};
use crate::execute::Context;
use crate::resp::{Protocol, Reply, RespWrite};

pub async fn on_every_node(context: &Context, call: &Call, changes: Admin) -> Result<Reply, Reply> {
    let (request, query) = (call.view(), &Query::from(call));
    let events =
        if changes == Admin::LatencyEvents { latency::events(context).await.ok() } else { None };
    let progress = Progress::of(context, query).await?;
    if changes == Admin::Statistics && progress.passed_masters {
        context.services().discovery.metrics.reset_statistics();
    }
    if changes == Admin::Modules {
        context.cluster().discovery.relearn_commands();
    }
    let reply = progress.conclude(call, changes)?;
    let Some(mut events) = events else { return Ok(reply) };
    if request.arg_count() > 2 {
        events.retain(|event| request.args().skip(2).any(|arg| arg == event.as_bytes()));
    }
    Ok(Reply::integer(events.len() as i64))
}

/// How far a command for every node has got.
#[derive(Default)]
pub struct Progress {
    pub done: Vec<(Rc<Node>, Reply)>,
    pub refusal: Option<(Rc<Node>, Reply)>,
    pub unreached: Vec<Rc<Node>>,
    passed_masters: bool,
}

impl Progress {
    /// Runs a query on the masters and, unless one refuses it, on the replicas.
    pub async fn of(context: &Context, query: &Query) -> Result<Self, Failure> {
        let (gateway, mut progress) = (&context.gateway, Self::default());
        gateway
            .on_masters(query)
            .await?
            .into_iter()
            .for_each(|(it, reply)| progress.note(it, reply));
        progress.passed_masters = progress.refusal.is_none();
        let mut replicas = context.cluster().nodes();
        replicas.retain(|node| !node.is_master() && progress.passed_masters);
        let outcomes = join_all(replicas.iter().map(|it| gateway.ask(it, query, false))).await;
        for (replica, outcome) in replicas.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Replied(reply) => progress.note(replica, reply),
                _ => progress.unreached.push(replica),
            }
        }
        Ok(progress)
    }

    fn note(&mut self, node: Rc<Node>, reply: Reply) {
        match reply.is_error() {
            true => self.refusal = Some((node, reply)),
            false => self.done.push((node, reply)),
        }
    }

    /// A node's own reply stands only for a command that ran everywhere or nowhere.
    pub fn conclude(self, call: &Call, changes: Admin) -> Result<Reply, Reply> {
        let name = &call.command.name;
        // A replica that missed a setting, a right or a module would undo it by being promoted.
        let lasts = matches!(changes, Admin::Settings | Admin::Modules);
        match (self.refusal, self.done.into_iter().next()) {
            (Some((_, error)), None) => Err(error),
            (Some((node, error)), Some(_)) => Err(Reply::unfinished(format!(
                "'{name}' ran on only some nodes; {} refused it: {}",
                node.address,
                error.text()
            ))),
            (None, _) if lasts && !self.unreached.is_empty() => Err(Reply::unfinished(format!(
                "'{name}' ran on every node but the replica {}, which cannot be \
                 reached; send it again when that is back, or has been removed from the cluster",
                Vec::from_iter(self.unreached.iter().map(|it| it.address.to_string()))
                    .join(" and ")
            ))),
            (None, done) => Ok(done.map_or(Reply::OK, |(_, reply)| reply)),
        }
    }
}

pub async fn memory_stats(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let maps = context.gateway.try_on_masters(&Query::repeating(call)).await?;
    Ok(Reply::build(|out| merge(&maps, context.protocol(), out)))
}

/// Amounts are summed, and ratios averaged.
fn merge(maps: &[Reply], protocol: Protocol, out: &mut Vec<u8>) {
    let mut fields = Vec::<(String, Vec<Reply>)>::new();
    for (name, value) in maps.iter().flat_map(Reply::pairs) {
        let name = name.text();
        match fields.iter_mut().find(|(known, _)| *known == name) {
            Some((_, values)) => values.push(value),
            None => fields.push((name, vec![value])),
        }
    }
    out.put_map(protocol, fields.len());
    for (name, values) in fields {
        out.put_bulk(&name);
        let sum: f64 = values.iter().filter_map(|value| value.text().parse::<f64>().ok()).sum();
        let mean = sum / values.len() as f64;
        match values[0].raw().first() {
            Some(b'*' | b'%') => merge(&values, protocol, out),
            Some(b':') if name.ends_with("-per-key") => out.put_integer(mean as i64),
            Some(b':') => out.put_integer(sum as i64),
            Some(b',') => out.put_line(b',', mean.to_string().as_bytes()),
            _ => out.put_bulk(mean.to_string()),
        }
    }
}
