//! Keeps the process's view of the cluster current, one refresh at a time.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::topology::NodeLine;
use super::{Connection, DialError, Dialer, Discovery, ServerFacts, Topology, View};
use crate::config::Address;
use crate::keyspace::SLOT_COUNT;
use crate::resp::Protocol;

/// How long one node may take to answer.
const DEADLINE: Duration = Duration::from_secs(3);
/// How long a node has before the next one is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);
/// The time between refreshes while requests wait for one.
const URGENT_PAUSE: Duration = Duration::from_millis(60);
/// The time before a refresh that nothing waits for, and between those of a cluster in trouble.
const RELAXED_PAUSE: Duration = Duration::from_millis(500);
/// The least time that every known node must be gone before another cluster is believed.
const MIN_MOURNING: Duration = Duration::from_secs(10);

pub struct Refresher {
    discovery: Arc<Discovery>,
    /// Addresses that were asked and gave no usable answer. They are asked last.
    unhelpful: HashSet<Address>,
    last_adopted: Instant,
    last_heard_from_known_node: Instant,
}

struct Source {
    address: Address,
    /// `None` for a seed.
    id: Option<String>,
}

struct Report {
    reporter_id: String,
    topology: Topology,
    facts: ServerFacts,
    connection: Connection,
}

impl Refresher {
    pub fn new(discovery: Arc<Discovery>) -> Self {
        let now = Instant::now();
        Self {
            discovery,
            unhelpful: HashSet::new(),
            last_adopted: now,
            last_heard_from_known_node: now,
        }
    }

    pub async fn run(mut self) {
        loop {
            let before = self.discovery.view();
            self.refresh().await;
            let view = self.discovery.view();
            self.log_changes(&before, &view);
            self.wait_until_due(view.problem.is_some()).await;
        }
    }

    /// Asks the cluster once and publishes the result, which may be a problem.
    pub async fn refresh(&mut self) {
        self.discovery.demand.soon.store(false, Relaxed);
        self.discovery.demand.urgent.store(false, Relaxed);
        let (dialer, mut view) = (self.discovery.dialer(), View::clone(&self.discovery.view()));
        let result = self.update(&dialer, &mut view).await;
        let label = if result.is_ok() { "ok" } else { "failed" };
        self.discovery.counters.refreshes.with_label_values(&[label]).inc();
        match result {
            Ok(()) => {
                self.last_adopted = Instant::now();
                view.problem = trouble_in(&view.topology);
                view.is_ready |= view.problem.is_none();
            }
            Err(problem) => {
                view.problem = Some(problem);
                view.is_ready &= self.last_adopted.elapsed() < dialer.settings.hold;
            }
        }
        self.discovery.view.send_replace(Arc::new(view));
    }

    async fn update(&mut self, dialer: &Dialer, view: &mut View) -> Result<(), String> {
        let mut report = self.find_report(dialer, &view.topology).await?;
        let has_newcomer =
            report.topology.nodes.iter().any(|it| view.topology.node(&it.id).is_none());
        if self.discovery.demand.commands.swap(false, Relaxed) || has_newcomer {
            let learned = async { timeout(DEADLINE, learn(&mut report, view)).await? }.await;
            if let Err(error) = learned {
                self.discovery.demand.commands.store(true, Relaxed);
                return Err(format!("cannot learn the cluster's commands: {error}"));
            }
        }
        view.facts = Arc::new(report.facts);
        if *view.topology != report.topology {
            view.topology = Arc::new(report.topology);
        }
        Ok(())
    }

    /// Returns the first believable report, or what went wrong with the first source to fail.
    async fn find_report(&mut self, dialer: &Dialer, known: &Topology) -> Result<Report, String> {
        let mut sources = self.sources(dialer, known).into_iter().peekable();
        let (mut asked, mut problem) = (FuturesUnordered::new(), None);
        loop {
            if let Some(source) = sources.next() {
                self.unhelpful.insert(source.address.clone());
                asked.push(async move {
                    let report = async { timeout(DEADLINE, query(dialer, &source)).await? }.await;
                    (source, report)
                });
            }
            let answer = tokio::select! {
                answer = asked.next() => answer,
                () = sleep(HEAD_START), if sources.peek().is_some() => continue,
            };
            let Some((source, report)) = answer else {
                return Err(problem.unwrap_or_else(|| "no seed is set; use --seed".into()));
            };
            let report = report.map_err(|error| error.to_string());
            match report.and_then(|report| self.judge(report, known, dialer)) {
                Ok(report) => {
                    self.unhelpful.remove(&source.address);
                    return Ok(report);
                }
                Err(reason) => {
                    let address = source.address;
                    problem.get_or_insert(format!(
                        "cannot reach the cluster through {address}: {reason}"
                    ));
                }
            }
        }
    }

    /// Known nodes in random order, the doubtful ones last, and then the seeds.
    fn sources(&mut self, dialer: &Dialer, known: &Topology) -> Vec<Source> {
        let mut nodes: Vec<_> = known.nodes.iter().collect();
        self.unhelpful.retain(|address| nodes.iter().any(|node| node.address == *address));
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_key(|it| it.failed || it.suspected || self.unhelpful.contains(&it.address));
        // A node that was slow once gets another chance, or the load would end up on a few.
        self.unhelpful.retain(|_| fastrand::u8(..32) > 0);
        let nodes =
            nodes.iter().map(|it| Source { address: it.address.clone(), id: Some(it.id.clone()) });
        let seeds =
            dialer.settings.seeds.iter().map(|seed| Source { address: seed.clone(), id: None });
        nodes.chain(seeds).collect()
    }

    fn judge(
        &mut self,
        report: Report,
        known: &Topology,
        dialer: &Dialer,
    ) -> Result<Report, String> {
        let topology = &report.topology;
        if known.node(&report.reporter_id).is_some() && !topology.ranges.is_empty() {
            self.last_heard_from_known_node = Instant::now();
        }
        // A cluster that was rebuilt or restored behind the seeds is followed in the end.
        let patience = dialer.settings.hold.max(MIN_MOURNING);
        let gave_up = |since: Instant| topology.is_up && since.elapsed() > patience;
        let objection = if known.ranges.is_empty() {
            None
        } else if !topology.shares_a_node_with(known) {
            Some("it belongs to another cluster")
                .filter(|_| !gave_up(self.last_heard_from_known_node))
        } else if topology.is_minority() {
            Some("it cannot reach a majority of the masters")
        } else if topology.is_older_than(known) && !gave_up(self.last_adopted) {
            Some("its view of the cluster is outdated")
        } else {
            None
        };
        objection.map_or(Ok(report), |objection| Err(objection.into()))
    }

    fn log_changes(&self, before: &View, view: &View) {
        let topology = &view.topology;
        if !before.topology.nodes.is_empty()
            && !Arc::ptr_eq(topology, &before.topology)
            && let Some(change) = topology.describe_change(&before.topology)
        {
            tracing::info!("topology changed: {change}");
            self.discovery.counters.changes.inc();
            self.discovery.record_event(change);
        }
        // Which node a problem names is a matter of chance, so only its kind counts as news.
        let kind = |view: &View| Some(view.problem.as_ref()?.rsplit(": ").next()?.to_owned());
        if kind(view) == kind(before) {
            return;
        }
        let event = view.problem.clone().unwrap_or_else(|| {
            let (masters, nodes) = (topology.owners().count(), topology.nodes.len());
            format!("the cluster is up: {masters} masters, {nodes} nodes")
        });
        match view.problem {
            Some(_) => tracing::warn!("{event}"),
            None => tracing::info!("{event}"),
        }
        self.discovery.record_event(event);
    }

    /// Every pause is jittered, so that a fleet of proxies does not ask in step.
    async fn wait_until_due(&self, in_trouble: bool) {
        let jittered = |pause: Duration| pause.mul_f64(0.5 + fastrand::f64());
        let (demand, last) = (&self.discovery.demand, Instant::now());
        let period = self.discovery.dialer().settings.refresh;
        let mut due = last + jittered(if in_trouble { RELAXED_PAUSE.min(period) } else { period });
        loop {
            if demand.urgent.load(Relaxed) {
                due = due.min(last + jittered(URGENT_PAUSE));
            } else if demand.soon.load(Relaxed) {
                due = due.min(Instant::now() + jittered(RELAXED_PAUSE));
            }
            tokio::select! {
                () = sleep_until(due) => return,
                () = demand.changed.notified() => {}
            }
        }
    }
}

async fn query(dialer: &Dialer, source: &Source) -> Result<Report, DialError> {
    let (mut connection, greeting) = dialer.dial_node(&source.address, Protocol::Resp2).await?;
    let questions: [&[_]; 4] =
        [&["CLUSTER", "INFO"], &["CLUSTER", "NODES"], &["CLUSTER", "SLOTS"], ServerFacts::QUESTION];
    let [info, nodes, slots, config] = connection.call_all(questions).await?;
    let facts = ServerFacts::read(greeting, &config);
    let info = DialError::check("CLUSTER INFO", info)?;
    let nodes = DialError::check("CLUSTER NODES", nodes)?;
    let slots = DialError::check("CLUSTER SLOTS", slots)?;
    let text = nodes.text();
    let myself = NodeLine::parse_all(&text).find(|line| line.has("myself"));
    let reporter_id = myself.map(|line| line.id.to_owned()).unwrap_or_default();
    if source.id.as_ref().is_some_and(|id| *id != reporter_id) {
        return Err(DialError::Impostor(reporter_id));
    }
    let topology = Topology::parse([&info, &nodes, &slots], &source.address, &dialer.settings);
    Ok(Report { reporter_id, topology, facts, connection })
}

async fn learn(report: &mut Report, view: &mut View) -> Result<(), DialError> {
    let commands = report.connection.call(&["COMMAND"]).await?;
    Arc::make_mut(&mut view.commands).learn(&DialError::check("COMMAND", commands)?);
    Ok(())
}

fn trouble_in(topology: &Topology) -> Option<String> {
    match topology.assigned_slots() {
        SLOT_COUNT if topology.is_up => None,
        SLOT_COUNT => Some("the cluster reports that it is down".into()),
        assigned => {
            Some(format!("only {assigned} of the cluster's {SLOT_COUNT} slots are assigned"))
        }
    }
}
