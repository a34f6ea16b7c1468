//! Keeps the process's view of the cluster current, one refresh at a time.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::events::Change;
use super::learner::Learner;
use super::report::{Report, hold_vote};
use super::{Dialer, Discovery, NodeInfo, Topology, View};
use crate::config::Address;
use crate::keyspace::SLOT_COUNT;

/// How long one node may take to answer.
const DEADLINE: Duration = Duration::from_secs(3);
/// How long a node has before the next one is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);
const CALM_HEAD_START: Duration = Duration::from_millis(300);
/// With a shorter `cluster.refresh`, the connections to all nodes stay open, so each gets its turn.
const CALM_PERIOD: Duration = Duration::from_secs(1);
/// The time between refreshes while requests wait for one.
const URGENT_PAUSE: Duration = Duration::from_millis(60);
/// The time before a refresh that nothing waits for, and between those of a cluster in trouble.
const RELAXED_PAUSE: Duration = Duration::from_millis(500);
/// The least time that every known node must be gone before another cluster is believed.
const MIN_MOURNING: Duration = Duration::from_secs(10);
/// How much longer than a doubted report the votes on it may take.
const VOTING_TIME: Duration = Duration::from_millis(300);
const FORGOTTEN_OWNERS_KEPT: usize = 256;
/// The masters whose settings a routine refresh reads, if clients have sent enough requests since
/// the last. Otherwise only one in several refreshes asks one master.
const BUSY_SAMPLE: usize = 4;
const BUSY_REQUESTS: u64 = 16;
const IDLE_ROUTINES: u32 = 6;

pub struct Refresher {
    discovery: Arc<Discovery>,
    learner: Learner,
    /// Addresses that were asked and gave no usable answer. They are asked last.
    unhelpful: HashSet<Address>,
    /// The ids of the owners that the cluster has dropped. Some node may not have been told.
    forgotten: VecDeque<String>,
    /// Why the last refresh failed.
    failure: Option<String>,
    /// Since when no request could be served.
    unable_since: Option<Instant>,
    last_routine: Instant,
    /// The clients' requests up to the last routine refresh, and the idle ones in a row.
    requests: u64,
    idle_routines: u32,
    last_heard_from_known_node: Instant,
}

struct Source {
    address: Address,
    /// `None` for a seed.
    id: Option<String>,
}

enum Objection {
    Final(&'static str),
    /// The masters may overrule it.
    Outdated,
}

impl Refresher {
    pub fn new(discovery: Arc<Discovery>) -> Self {
        let now = Instant::now();
        Self {
            discovery,
            learner: Learner::default(),
            unhelpful: HashSet::new(),
            forgotten: VecDeque::new(),
            failure: None,
            unable_since: None,
            last_routine: now,
            requests: 0,
            idle_routines: 0,
            last_heard_from_known_node: now,
        }
    }

    pub async fn run(mut self) {
        loop {
            self.refresh().await;
            self.wait_until_due().await;
        }
    }

    /// Asks the cluster once and publishes the result, which may be a problem.
    pub async fn refresh(&mut self) {
        let demand = &self.discovery.demand;
        let is_wanted = demand.soon.swap(false, Relaxed) | demand.urgent.swap(false, Relaxed);
        let (dialer, mut view) = (self.discovery.dialer(), View::clone(&self.discovery.view()));
        dialer.kept.tidy(|id| self.learner.doubt(Some(id)));
        let is_calm =
            !is_wanted && view.problem.is_none() && dialer.settings.refresh >= CALM_PERIOD;
        let report = self.find_report(&dialer, &view.topology, is_calm).await;
        let label = if report.is_ok() { "ok" } else { "failed" };
        self.discovery.counters.refreshes.with_label_values(&[label]).inc();
        self.failure = report.map(|report| self.adopt(report.topology, &mut view)).err();
        // The view may come from another refresher, and then serves until the masters have answered.
        if self.failure.is_none() && view.facts.greeting.field("version").is_none() {
            self.learner.start(&dialer).await;
        }
        // The shortest pause before a routine refresh is half the period.
        if self.last_routine.elapsed() >= dialer.settings.refresh / 2 {
            self.last_routine = Instant::now();
            self.sample_masters(&dialer);
        }
        self.publish(view);
    }

    fn sample_masters(&mut self, dialer: &Dialer) {
        let requests = self.discovery.metrics.commands.requests();
        if requests >= std::mem::replace(&mut self.requests, requests) + BUSY_REQUESTS {
            return self.learner.doubt_some(BUSY_SAMPLE, |_| true);
        }
        self.idle_routines += 1;
        if self.idle_routines.is_multiple_of(IDLE_ROUTINES) {
            self.learner.doubt_some(1, |master| dialer.kept.has(&master.id, &master.address));
        }
    }

    fn adopt(&mut self, topology: Topology, view: &mut View) {
        if *view.topology != topology {
            let dropped = view.topology.owners().filter(|it| topology.node(&it.id).is_none());
            self.forgotten.extend(dropped.map(|owner| owner.id.clone()));
            self.forgotten.retain(|id| topology.owners().all(|owner| owner.id != *id));
            self.forgotten.drain(..self.forgotten.len().saturating_sub(FORGOTTEN_OWNERS_KEPT));
            view.topology = Arc::new(topology);
        }
        self.learner.follow(&view.topology);
    }

    fn publish(&mut self, mut view: View) {
        self.learner.teach(&mut view);
        let obstacle = self.failure.clone().or_else(|| self.learner.obstacle());
        let can_serve = obstacle.is_none() && view.topology.is_up;
        view.problem = obstacle.or_else(|| trouble_in(&view.topology));
        self.unable_since = (!can_serve).then(|| self.unable_since.unwrap_or_else(Instant::now));
        let hold = self.discovery.dialer().settings.hold;
        view.is_ready = view.problem.is_none()
            || view.is_ready && self.unable_since.is_none_or(|since| since.elapsed() < hold);
        let view = Arc::new(view);
        let before = self.discovery.view.send_replace(view.clone());
        self.log_changes(&before, &view);
    }

    /// Returns the first believable report, or what went wrong with the first source to fail.
    async fn find_report(
        &mut self,
        dialer: &Dialer,
        known: &Topology,
        is_calm: bool,
    ) -> Result<Report, String> {
        let mut sources = self.sources(dialer, known, is_calm).into_iter().peekable();
        let head_start = if is_calm { CALM_HEAD_START } else { HEAD_START };
        let (mut asked, mut problem, mut has_voted) = (FuturesUnordered::new(), None, false);
        loop {
            if let Some(source) = sources.next() {
                self.unhelpful.insert(source.address.clone());
                asked.push(async move {
                    let began = Instant::now();
                    let report = Report::ask(dialer, &source.address, source.id.as_deref());
                    let report = async { timeout(DEADLINE, report).await? }.await;
                    (source.address, report, began.elapsed())
                });
            }
            let answer = tokio::select! {
                answer = asked.next() => answer,
                () = sleep(head_start), if sources.peek().is_some() => continue,
            };
            let Some((address, report, took)) = answer else {
                return Err(problem.unwrap_or_else(|| "no seed is set; use --seed".into()));
            };
            let reason = match report.map(|it| (self.objection(&it, known, dialer), it)) {
                Err(error) if dialer.settings.is_standalone => error.for_server(),
                Err(error) => error.to_string(),
                Ok((None, report)) => {
                    self.unhelpful.remove(&address);
                    return Ok(report);
                }
                Ok((Some(Objection::Final(reason)), _)) => reason.into(),
                Ok((Some(Objection::Outdated), report)) => {
                    if !std::mem::replace(&mut has_voted, true)
                        && let Some(report) =
                            hold_vote(dialer, known, &report.topology, took + VOTING_TIME).await
                    {
                        self.unhelpful.remove(&address);
                        return Ok(report);
                    }
                    "its view of the cluster is outdated".into()
                }
            };
            problem.get_or_insert(match dialer.settings.is_standalone {
                true => format!("cannot reach the standalone server {address}: {reason}"),
                false => format!("cannot reach the cluster through {address}: {reason}"),
            });
        }
    }

    /// Known nodes in random order, the doubtful ones last, and then the seeds. While all is calm,
    /// those come first to which a connection is open.
    fn sources(&mut self, dialer: &Dialer, known: &Topology, is_calm: bool) -> Vec<Source> {
        let mut nodes: Vec<_> = known.nodes.iter().collect();
        self.unhelpful.retain(|address| nodes.iter().any(|node| node.address == *address));
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_cached_key(|it| is_calm && !dialer.kept.has(&it.id, &it.address));
        nodes.sort_by_key(|it| it.failed || it.suspected || self.unhelpful.contains(&it.address));
        // A node that was slow once gets another chance, or the load would end up on a few.
        self.unhelpful.retain(|_| fastrand::u8(..32) > 0);
        let nodes =
            nodes.iter().map(|it| Source { address: it.address.clone(), id: Some(it.id.clone()) });
        let seeds =
            dialer.settings.seeds.iter().map(|seed| Source { address: seed.clone(), id: None });
        nodes.chain(seeds).collect()
    }

    fn objection(
        &mut self,
        report: &Report,
        known: &Topology,
        dialer: &Dialer,
    ) -> Option<Objection> {
        let topology = &report.topology;
        if known.node(&report.reporter_id).is_some() && !topology.ranges.is_empty() {
            self.last_heard_from_known_node = Instant::now();
        }
        if known.ranges.is_empty() {
            return None;
        }
        if !topology.shares_a_node_with(known) {
            // A cluster that was rebuilt behind the seeds is followed in the end.
            let patience = dialer.settings.hold.max(MIN_MOURNING);
            let is_heir = topology.has_taken_the_place_of(known)
                || self.last_heard_from_known_node.elapsed() > patience;
            let objection = Objection::Final("it belongs to another cluster");
            return (!is_heir || !topology.is_up).then_some(objection);
        }
        if topology.is_minority() {
            return Some(Objection::Final("it cannot reach a majority of the masters"));
        }
        let is_forgotten = |owner: &NodeInfo| self.forgotten.contains(&owner.id);
        // A node that was reset keeps its id, and may have been put to other use.
        let missing = known.owners().filter(|it| topology.node(&it.id).is_none()).count();
        let has_split_off = missing * 2 >= known.owners().count();
        (topology.is_older_than(known) || topology.owners().any(is_forgotten) || has_split_off)
            .then_some(Objection::Outdated)
    }

    fn log_changes(&self, before: &View, view: &View) {
        let topology = &view.topology;
        if !before.topology.nodes.is_empty()
            && !Arc::ptr_eq(topology, &before.topology)
            && let Some(change) = Change::between(&before.topology, topology)
        {
            tracing::info!("topology changed: {change}");
            self.discovery.counters.changes.inc();
            self.discovery.events.record_change(change);
        }
        // Which node a problem names is a matter of chance, so only its kind counts as news.
        let kind = |view: &View| Some(view.problem.as_ref()?.rsplit(": ").next()?.to_owned());
        if kind(view) == kind(before) {
            return;
        }
        let event = view.problem.clone().unwrap_or_else(|| {
            if let Some(server) = topology.nodes.first().filter(|_| view.is_standalone) {
                return format!("the standalone server {} is up", server.address);
            }
            let (masters, nodes) = (topology.owners().count(), topology.nodes.len());
            format!("the cluster is up: {masters} masters, {nodes} nodes")
        });
        match view.problem {
            Some(_) => tracing::warn!("{event}"),
            None => tracing::info!("{event}"),
        }
        self.discovery.events.record(event);
    }

    /// Learns from the masters meanwhile. Every pause is jittered, so that a fleet of proxies does
    /// not ask in step.
    async fn wait_until_due(&mut self) {
        let jittered = |pause: Duration| pause.mul_f64(0.5 + fastrand::f64());
        let (discovery, last) = (self.discovery.clone(), Instant::now());
        let demand = &discovery.demand;
        let mut due = last + jittered(discovery.dialer().settings.refresh);
        let (urgent, relaxed) = (jittered(URGENT_PAUSE), jittered(RELAXED_PAUSE));
        loop {
            if demand.urgent.load(Relaxed) {
                due = due.min(last + urgent);
            } else if demand.soon.load(Relaxed) || discovery.view().problem.is_some() {
                due = due.min(Instant::now() + relaxed);
            }
            demand.take_doubts(|id| self.learner.doubt(id));
            let dialer = discovery.dialer();
            tokio::select! {
                biased;
                is_news = self.learner.next_answer(&dialer) => {
                    if is_news {
                        self.publish(View::clone(&discovery.view()));
                    }
                }
                () = sleep_until(due) => return,
                () = demand.changed.notified() => {}
            }
        }
    }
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
