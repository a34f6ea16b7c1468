//! `slotmux check`: what would keep these settings from serving.
//!
//! What is in order goes to standard output. Errors and warnings go to standard error, one line
//! each, and only errors make the exit code 1.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use super::denials::{self, ON_NODES};
use super::migrate::{discover, own_gateway};
use super::source;
use crate::cluster::{Connection, Dialer, Discovery, NodeInfo, View, info_field};
use crate::command::DenyList;
use crate::config::{Flags, ListenAddress, ReadFrom, Settings};
use crate::migrate;
use crate::net::block_on;
use crate::resp::Reply;
use crate::server::{Descriptors, Fallible, OneLine, are_anonymous, is_this_host};

const NODE_DEADLINE: Duration = Duration::from_secs(5);

pub fn run(flags: &Flags) -> Fallible<ExitCode> {
    let mut report = Report::default();
    block_on(check_all(&flags.load()?, &mut report))?;
    Ok(if report.has_errors { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn check_all(settings: &Settings, report: &mut Report) {
    if let Some(Err(error)) = settings.clients.tls.as_ref().map(|tls| tls.load()) {
        report.error(error);
    }
    let Some(discovery) = reach_cluster(settings, report).await else {
        return standalone_source(settings, report).await;
    };
    let view = discovery.view();
    every_node(&discovery.dialer(), &view, report).await;
    if !report.has_errors {
        denied_commands(&discovery.dialer(), &view, report).await;
        evictable_locks(settings, &discovery.dialer(), &view, report).await;
        stored_keys(settings, discovery, report).await;
    }
    standalone_source(settings, report).await;
    hold_outlasts_failover(settings, &view, report);
    replicas_to_read_from(settings, &view, report);
    let doubts = DenyList(&settings.clients.deny).doubts(view.commands.all());
    doubts.iter().for_each(|doubt| report.warning(doubt));
    exposure(settings, report);
    if let Some(shortage) = Descriptors::raise_limit().shortage(settings.clients.max) {
        report.warning(shortage);
    }
}

#[derive(Default)]
struct Report {
    has_errors: bool,
}

impl Report {
    fn ok(&self, finding: impl Display) {
        println!("ok: {}", OneLine(finding));
    }

    fn warning(&self, finding: impl Display) {
        eprintln!("warning: {}", OneLine(finding));
    }

    fn error(&mut self, finding: impl Display) {
        self.has_errors = true;
        eprintln!("error: {}", OneLine(finding));
    }
}

/// `None` if there is no topology to go on with.
async fn reach_cluster(settings: &Settings, report: &mut Report) -> Option<Arc<Discovery>> {
    let discovery = discover(settings.cluster.clone()).await.map_err(|it| report.error(it)).ok()?;
    let view = discovery.view();
    let (masters, nodes) = (view.topology.owners().count(), view.topology.nodes.len());
    match &view.problem {
        Some(problem) => report.error(problem),
        None => report.ok(format_args!("the cluster is up: {masters} masters, {nodes} nodes")),
    }
    (nodes > 0).then_some(discovery)
}

async fn standalone_source(settings: &Settings, report: &mut Report) {
    let Some(url) = &settings.source else { return };
    match source::examine(settings, url).await {
        Ok((finding, warnings)) => {
            report.ok(finding);
            warnings.iter().for_each(|warning| report.warning(warning));
        }
        Err(problem) => report.error(problem),
    }
}

/// A node that serves no slot can be missing without harm to clients, so it earns only a warning.
async fn every_node(dialer: &Dialer, view: &View, report: &mut Report) {
    let version = async |_, greeting: Reply| {
        let field = |name| greeting.field(name).map(|value| value.text()).unwrap_or_default();
        Ok(format!("{} {}", field("server"), field("version")))
    };
    let nodes = &view.topology.nodes;
    let answers = dialer.visit(nodes, NODE_DEADLINE, version).await;
    let owners: Vec<_> = view.topology.owners().map(|owner| &owner.id).collect();
    let mut versions = BTreeMap::<String, usize>::new();
    for (NodeInfo { id, address, master_id, .. }, answer) in nodes.iter().zip(answers) {
        let role = if master_id.is_some() { "replica" } else { "master" };
        let problem = |error| format!("cannot use the {role} at {address}: {error}");
        match answer {
            Ok(version) => *versions.entry(version).or_default() += 1,
            Err(error) if owners.contains(&id) => report.error(problem(error)),
            Err(error) => report.warning(problem(error)),
        }
    }
    let counts = versions.iter().map(|(version, nodes)| format!("{version} on {nodes}"));
    let counts = counts.collect::<Vec<_>>().join(", ");
    match versions.len() {
        0 => {}
        1 => report.ok(format_args!("nodes answer: {counts}")),
        _ => report.warning(format_args!(
            "the nodes run different versions ({counts}); cross-slot commands and hot-key \
             copies fail where an older node cannot RESTORE a newer one's DUMP"
        )),
    }
}

async fn denied_commands(dialer: &Dialer, view: &View, report: &Report) {
    let ask = async |mut it, _| denials::denied_commands(&mut it, &view.commands, ON_NODES).await;
    let answers = dialer.visit(view.topology.owners(), NODE_DEADLINE, ask).await;
    match answers.into_iter().collect::<Result<Option<Vec<_>>, _>>().map(|it| Some(it?.concat())) {
        _ if view.facts.transaction_denial.is_some() => report.warning(
            "the nodes refuse MULTI or EXEC: transactions and commands across slots fail, and other \
             refused commands cannot be looked for",
        ),
        Ok(Some(denied)) if denied.is_empty() => report.ok("the nodes allow what the proxy uses"),
        Ok(Some(denied)) => denials::explain(&denied, ON_NODES)
            .for_each(|cost| report.warning(format_args!("the nodes refuse {cost}"))),
        Ok(None) => report.warning("the nodes do not queue commands, so refused ones cannot be looked for"),
        Err(error) => report.warning(format_args!("cannot look for refused commands: {error}")),
    }
}

/// Locks have no expiry, so the `volatile` policies leave them alone.
async fn evictable_locks(settings: &Settings, dialer: &Dialer, view: &View, report: &Report) {
    if settings.keyspace.atomic.is_empty() {
        return;
    }
    let policy = async |mut connection: Connection, _| {
        let info = connection.call(&["INFO", "memory"]).await?.text();
        let has_limit = info_field(&info, "maxmemory") != Some("0");
        Ok(info_field(&info, "maxmemory_policy").filter(|_| has_limit).map(String::from))
    };
    let policies = dialer.visit(view.topology.owners(), NODE_DEADLINE, policy).await;
    if let Some(policy) =
        policies.into_iter().flatten().flatten().find(|it| it.starts_with("allkeys"))
    {
        report.warning(format_args!(
            "maxmemory-policy {policy} can evict the locks of keyspace.atomic, and a transaction \
             can then take effect in part; use noeviction or a volatile policy"
        ));
    }
}

async fn stored_keys(settings: &Settings, discovery: Arc<Discovery>, report: &mut Report) {
    migrate::native_databases(&discovery).await.into_iter().for_each(|keys| report.error(keys));
    match migrate::problems(&own_gateway(discovery), settings).await {
        Ok(problems) if problems.is_empty() && !report.has_errors => {
            report.ok("no hidden keys were found")
        }
        Ok(problems) => problems.into_iter().for_each(|problem| report.error(problem)),
        Err(error) => report.warning(format_args!("cannot look for hidden keys: {error}")),
    }
}

fn hold_outlasts_failover(settings: &Settings, view: &View, report: &Report) {
    let Some(node_timeout) = view.facts.node_timeout else {
        return report.warning(
            "cluster.hold was not compared with cluster-node-timeout, and the nodes' limits are \
             taken to be the default ones: the nodes refuse CONFIG GET",
        );
    };
    // Peers may ping a dead master half a timeout late, wait a whole one for its answer, and then
    // its replica waits up to a second before it asks for votes.
    let failover = node_timeout.saturating_add(node_timeout / 2 + Duration::from_secs(1));
    let outlasts = settings.cluster.hold >= failover;
    let [hold, failover, node_timeout] =
        [settings.cluster.hold, failover, node_timeout].map(humantime::format_duration);
    let failover = format!("a failover (up to {failover} at cluster-node-timeout {node_timeout})");
    if outlasts {
        report.ok(format_args!("cluster.hold ({hold}) outlasts {failover}"));
    } else {
        report.warning(format_args!(
            "cluster.hold ({hold}) is shorter than {failover}, so clients will see errors in one"
        ));
    }
}

fn replicas_to_read_from(settings: &Settings, view: &View, report: &Report) {
    let has_replica = view.topology.nodes.iter().any(|node| node.master_id.is_some());
    if settings.cluster.read_from != ReadFrom::Master && !has_replica {
        report.warning("cluster.read_from has no effect: the cluster has no replicas");
    }
}

fn exposure(settings: &Settings, report: &Report) {
    let is_public = |address: &&ListenAddress| match address {
        ListenAddress::Tcp(address) => !is_this_host(address.ip()),
        ListenAddress::Unix(_) => false,
    };
    let Some(address) = settings.listen.iter().find(is_public) else { return };
    if !are_anonymous(&settings.clients) {
        return;
    }
    report.warning(if settings.clients.protected_mode {
        format!(
            "protected mode will refuse other hosts on {address}; set clients.password, \
             clients.auth or clients.tls.ca_file"
        )
    } else {
        format!("anyone who reaches {address} can use the cluster without a password")
    });
}
