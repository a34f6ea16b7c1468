//! Tells what happened to a key from the echoes of replication and slot migration.
//!
//! Replicas are listened to as well, or the first events after a failover would be missed. They
//! repeat their master's events, and MIGRATE shows as `restore` on one master and `del` on another.
//! An atomic migration shows as writes on the importer. The topology is too old to tell these
//! apart, so each batch of events is checked with its node.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use prometheus::IntCounter;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::Registry;
use super::event_names::Event;
use super::feed::{Feed, existence_questions, is_denial};
use super::handover::Handovers;
use super::owners::Owners;
use super::roles::{Repeats, Role};
use super::share::{Account, Turn};
use super::source::Source;
use super::tally::Tally;
use crate::cluster::{Cluster, Profile, Query, Reason};
use crate::execute::Pressure;
use crate::keyspace::{Slot, slot_of};

/// How long a batch waits to learn whether its deleted keys live on. In doubt, they do not.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(5);
const CONCURRENT_LOOKUPS: usize = 256;
/// Follows a batch that needed tallies, so that a stream of deletions does not burden the nodes.
const TALLY_PAUSE: Duration = Duration::from_millis(5);
/// Events past this many waiting bytes are dropped, and their subscribers with them. The feeds
/// cannot be paused instead, as the answers that a batch waits for come on them, behind the events.
const QUEUE_BUDGET: usize = 128 << 20;
/// What a waiting event takes beside two copies of its key.
const REPORT_OVERHEAD: usize = 256;

pub struct Sieve {
    cluster: Rc<Cluster>,
    pub owners: Rc<Owners>,
    handovers: Handovers,
    /// For a slot, when the last report came that the routing table belied.
    surprises: RefCell<HashMap<Slot, Instant>>,
    queue: RefCell<Vec<Report>>,
    /// The queue, and the batch that is being judged.
    memory: Account,
    has_dropped: Cell<bool>,
    dropped: IntCounter,
    arrived: Notify,
    received: Cell<u64>,
    finished: Cell<u64>,
    progressed: Notify,
}

struct Report {
    event: Event,
    source: Rc<Source>,
    feed: Rc<Feed>,
    slot: Slot,
    heard_at: Instant,
    /// These two are by what the node had said up to the report.
    is_from_master: bool,
    is_from_owner: bool,
    /// The routing table had the node as the slot's owner.
    is_routed: bool,
    /// That was so before the report was made, as far as can be told.
    is_expected: bool,
    /// The node's last tally before the report.
    before: Option<Tally>,
}

/// A node's part in serving a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Owner,
    Exporter,
    Importer,
    None,
}

/// What the nodes have said after a batch. Feeds are given by address.
struct Evidence {
    tallies: HashMap<usize, Tally>,
    parts: HashMap<(usize, Slot), Part>,
    /// Taken after the parts were told.
    last_tallies: HashMap<usize, Tally>,
    /// The `new` reports that belong to a `restore`, by address.
    restored: HashSet<usize>,
    contested: HashSet<Slot>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Real,
    Echo,
    /// Its node did not own the slot before, and does not say whether it does now.
    Unknown,
    /// Unless the key has only gone to another node.
    RealIfKeyIsGone,
    /// It is from about the time at which an atomic migration made its node the owner.
    AtHandover,
}

impl Sieve {
    pub fn start(cluster: Rc<Cluster>, registry: &Registry) -> Rc<Self> {
        let sieve = Rc::new(Self {
            cluster,
            owners: Rc::default(),
            handovers: Handovers::default(),
            surprises: RefCell::default(),
            queue: RefCell::default(),
            memory: Account::new(&registry.budget),
            has_dropped: Cell::new(false),
            dropped: registry.dropped_events.clone(),
            arrived: Notify::new(),
            received: Cell::new(0),
            finished: Cell::new(0),
            progressed: Notify::new(),
        });
        tokio::task::spawn_local(sieve.clone().run());
        sieve
    }

    /// For when events are listened to again.
    pub fn reset(&self) {
        self.owners.reset(&self.cluster);
        self.handovers.clear();
    }

    pub fn add(&self, feed: &Rc<Feed>, source: Rc<Source>, event: Event) {
        if self.memory.is_full(QUEUE_BUDGET, Pressure::High) {
            self.has_dropped.set(true);
            source.concerned_by(&event).iter().for_each(|audience| audience.report_gap());
            return self.dropped.inc();
        }
        self.memory.add(cost_of(&event));
        let slot = slot_of(&event.stored_key);
        let (node, before, heard_at) = (feed.node.index, feed.counts.latest(), Instant::now());
        let is_from_owner = self.owners.owns(node, slot);
        let is_routed = self.cluster.owner(slot).is_some_and(|it| Rc::ptr_eq(&it, &feed.node))
            && !self.owners.is_route_outdated(node, slot);
        let mut is_expected = is_routed;
        if is_from_owner && feed.is_master() {
            self.handovers.note_original(slot, node, &event);
        } else if feed.is_master() {
            // The sooner a tally shows a hand-over, the fewer reports are in doubt.
            feed.tally_closely();
            self.owners.note_contest(node, slot);
            let mut surprises = self.surprises.borrow_mut();
            if !is_routed {
                surprises.insert(slot, heard_at);
            }
            // The table can overtake a feed that lags.
            is_expected &= surprises.get(&slot).is_none_or(|at| *at < feed.heard_until());
        }
        let (feed, is_from_master) = (feed.clone(), feed.is_master());
        let report = Report {
            event,
            source,
            feed,
            slot,
            heard_at,
            is_from_master,
            is_from_owner,
            is_routed,
            is_expected,
            before,
        };
        self.queue.borrow_mut().push(report);
        self.received.set(self.received.get() + 1);
        self.arrived.notify_one();
    }

    /// Completes once the events that have come so far are passed on or dropped.
    pub async fn drained(&self) {
        let received = self.received.get();
        while self.finished.get() < received {
            self.progressed.notified().await;
        }
    }

    async fn run(self: Rc<Self>) {
        let mut repeats = Repeats::new();
        loop {
            self.arrived.notified().await;
            let (batch, received) = self.take_batch().await;
            let bytes = batch.iter().map(|(report, _)| cost_of(&report.event)).sum();
            let reports = self.drop_repeats(batch, &mut repeats).await;
            let evidence = self.inquire(&reports).await;
            let verdicts = self.judge(&reports, &evidence).await;
            let deadline = Instant::now() + LOOKUP_PATIENCE;
            let judged = futures_util::stream::iter(reports.iter().zip(verdicts));
            let checks = judged.map(async |(report, verdict)| {
                let is_real = match verdict {
                    Verdict::RealIfKeyIsGone => !self.key_exists(report, deadline).await,
                    verdict => verdict == Verdict::Real,
                };
                is_real.then_some(report)
            });
            let mut checks = checks.buffered(CONCURRENT_LOOKUPS);
            let mut turn = Turn::begin();
            while let Some(report) = checks.next().await {
                report.inspect(|report| report.source.deliver(&report.event));
                turn.pass_if_over().await;
            }
            self.memory.subtract(bytes);
            if self.has_dropped.take() {
                tracing::warn!(
                    "keyspace events came faster than they could be passed on; some were dropped"
                );
            }
            self.finished.set(received);
            self.progressed.notify_waiters();
            if !evidence.tallies.is_empty() {
                sleep(TALLY_PAUSE).await;
            }
        }
    }

    /// The waiting reports with their nodes' roles, and how many have been received with them.
    async fn take_batch(&self) -> (Vec<(Report, Role)>, u64) {
        let mut batch = Vec::new();
        loop {
            let (reports, received) = (self.queue.take(), self.received.get());
            let feeds: HashMap<_, _> = reports.iter().map(|it| (it.feed_id(), &it.feed)).collect();
            feeds.values().for_each(|feed| feed.ask_role());
            let answers = feeds.iter().map(async |(id, feed)| (*id, feed.call(&["PING"]).await));
            let answers: HashMap<_, _> = join_all(answers).await.into_iter().collect();
            let mut sources = HashMap::new();
            for report in reports {
                let role = match (report.is_from_master, report.feed.is_master()) {
                    // One that does not answer may have stepped down.
                    (true, true) if answers[&report.feed_id()].is_some() => Role::Master,
                    (false, false) => Role::Replica,
                    _ => {
                        sources.insert(Rc::as_ptr(&report.source), report.source.clone());
                        Role::Changing
                    }
                };
                batch.push((report, role));
            }
            if sources.is_empty() {
                return (batch, received);
            }
            // What other nodes have reported of the same writes belongs in this batch.
            hear_out(sources.values()).await;
        }
    }

    async fn drop_repeats(&self, batch: Vec<(Report, Role)>, repeats: &mut Repeats) -> Vec<Report> {
        batch.first().inspect(|(report, _)| repeats.age(report.heard_at));
        let (mut is_new, mut turn) = (vec![false; batch.len()], Turn::begin());
        for is_changing in [false, true] {
            for ((report, role), is_new) in batch.iter().zip(&mut is_new) {
                if is_changing == (*role == Role::Changing) {
                    let key = (Rc::as_ptr(&report.source), &report.event.stored_key);
                    *is_new = repeats.admits(key, report.feed.node.index, *role);
                    turn.pass_if_over().await;
                }
            }
        }
        let new = batch.into_iter().zip(is_new).filter(|(_, is_new)| *is_new);
        new.map(|((mut report, role), _)| {
            // A master that has stepped down can no longer be asked what it owned.
            report.is_from_owner |= role == Role::Changing && !report.feed.is_master();
            report
        })
        .collect()
    }

    async fn inquire(&self, reports: &[Report]) -> Evidence {
        let contested = reports.iter().filter(|it| self.owners.was_contested(it.slot, it.heard_at));
        let contested: HashSet<_> = contested.map(|report| report.slot).collect();
        let foreign = || reports.iter().filter(|report| !report.is_from_owner);
        // A slot can leave and return before its owner is seen to change.
        let arrivals = || {
            let is_arrival =
                |report: &Report| matches!(&report.event.action[..], b"new" | b"restore");
            reports
                .iter()
                .filter(move |it| is_arrival(it))
                .filter(|it| contested.contains(&it.slot))
        };
        let deletions = || reports.iter().filter(|report| report.event.action == "del");
        let tallies = tallies_after(foreign().chain(arrivals()).chain(deletions())).await;
        let imported = arrivals().filter(|it| it.may_be_of(&tallies, |it| it.imports));
        let exported = deletions().filter(|it| it.may_be_of(&tallies, |it| it.exports));
        let parts = ask_for_parts(foreign().chain(imported).chain(exported)).await;
        let last_tallies = tallies_after(foreign()).await;
        // The `restore` that follows a `new` may be in the next batch.
        let restored = creations_by_restore(reports.iter().chain(&*self.queue.borrow()));
        Evidence { tallies, parts, last_tallies, restored, contested }
    }

    async fn judge(&self, reports: &[Report], evidence: &Evidence) -> Vec<Verdict> {
        let mut verdicts: Vec<_> =
            reports.iter().map(|report| report.judge(evidence, &self.owners)).collect();
        let mut handovers = HashMap::<_, Vec<usize>>::new();
        for (index, report) in reports.iter().enumerate().filter(|(_, it)| !it.is_from_owner) {
            let (slot, node, event) = (report.slot, report.feed.node.index, &report.event);
            match verdicts[index] {
                Verdict::Echo => self.handovers.note_echo(slot, node, event),
                Verdict::AtHandover => handovers.entry(report.question()).or_default().push(index),
                Verdict::Real => self.handovers.note_original(slot, node, event),
                Verdict::Unknown => {
                    report.source.concerned_by(event).iter().for_each(|it| it.report_gap());
                }
                Verdict::RealIfKeyIsGone => {}
            }
        }
        // The exporters' last events may still be on their way.
        hear_out(handovers.values().map(|indexes| &reports[indexes[0]].source)).await;
        for ((_, slot), indexes) in handovers {
            let doubtful = indexes.iter().map(|index| &reports[*index]);
            let events: Vec<_> = doubtful.map(|it| (&it.event, it.is_expected)).collect();
            let node = reports[indexes[0]].feed.node.index;
            let echoes = self.handovers.count_echoes(slot, node, &events);
            events[..echoes]
                .iter()
                .for_each(|(event, _)| self.handovers.note_echo(slot, node, event));
            indexes[echoes..].iter().for_each(|index| verdicts[*index] = Verdict::Real);
        }
        verdicts
    }

    async fn key_exists(&self, report: &Report, deadline: Instant) -> bool {
        let gateway = self.cluster.gateway(&Profile::default());
        for question in existence_questions(&report.event.stored_key) {
            let question = Query::read(&question);
            match timeout_at(deadline, gateway.run(report.slot, &question)).await {
                Ok(Ok(reply)) if is_denial(&reply) => {}
                Ok(Ok(reply)) => return reply.as_integer() > Some(0),
                _ => break,
            }
        }
        false
    }
}

impl Report {
    fn feed_id(&self) -> usize {
        Rc::as_ptr(&self.feed).addr()
    }

    fn question(&self) -> (usize, Slot) {
        (self.feed_id(), self.slot)
    }

    /// Whether its node ran a kind of command around it, if the node tells.
    fn is_amid(&self, after: &HashMap<usize, Tally>, count: fn(&Tally) -> u64) -> Option<bool> {
        Some(count(&self.before?) != count(after.get(&self.feed_id())?))
    }

    fn may_be_of(&self, after: &HashMap<usize, Tally>, count: fn(&Tally) -> u64) -> bool {
        self.is_amid(after, count) != Some(false)
    }

    fn judge(&self, evidence: &Evidence, owners: &Owners) -> Verdict {
        let Some(part) = evidence.parts.get(&self.question()).copied() else {
            return if self.is_from_owner { Verdict::Real } else { Verdict::Unknown };
        };
        let (action, is_foreign) = (&self.event.action[..], !self.is_from_owner);
        let may_be_of = |count| self.may_be_of(&evidence.tallies, count);
        let is_amid = |count| self.is_amid(&evidence.tallies, count) == Some(true);
        let is_restored = || {
            action == b"restore"
                || action == b"new" && evidence.restored.contains(&std::ptr::from_ref(self).addr())
        };
        let was_amid = |count| self.is_amid(&evidence.last_tallies, count) == Some(true);
        let is_moving = part != Part::Owner
            || evidence.contested.contains(&self.slot)
            || owners.was_contested(self.slot, self.heard_at)
            || is_amid(|it| it.slot_changes);
        let has_had_slot = was_amid(|it| it.slot_changes)
            || owners.has_gained_since(self.feed.node.index, self.slot, self.heard_at);
        match part {
            // The node is importing the slot, or a client has published it on every node. It may
            // also have had the slot just now and passed it on.
            Part::None if is_foreign && !self.is_routed && !has_had_slot => Verdict::Echo,
            _ if action == b"del" && is_moving && may_be_of(|it| it.exports) => {
                if may_be_of(|it| it.writes) { Verdict::RealIfKeyIsGone } else { Verdict::Echo }
            }
            // The slot was still arriving key by key, whatever else the node was doing.
            _ if is_restored()
                && is_amid(|it| it.imports)
                && (is_foreign || is_amid(|it| it.slot_changes)) =>
            {
                Verdict::Echo
            }
            Part::Owner | Part::None if is_foreign && was_amid(|it| it.migration_steps) => {
                Verdict::AtHandover
            }
            _ if !is_restored() || !may_be_of(|it| it.imports) => Verdict::Real,
            _ if !may_be_of(|it| it.restores) => Verdict::Echo,
            // Without counts that tell, a node is taken to import what it did not own. A small slot
            // has changed hands by the time that the question is answered.
            _ if part == Part::Importer || is_foreign && !self.is_routed => Verdict::Echo,
            _ => Verdict::Real,
        }
    }
}

/// Each source hears one `new` right before a key's `restore`. An earlier one is of its own.
fn creations_by_restore<'a>(
    reports: impl DoubleEndedIterator<Item = &'a Report>,
) -> HashSet<usize> {
    let (mut sources_by_key, mut found) = (HashMap::new(), HashSet::new());
    for report in reports.rev() {
        let key = (report.feed_id(), &report.event.stored_key);
        match (&report.event.action[..], sources_by_key.get_mut(&key)) {
            (b"restore", _) => drop(sources_by_key.insert(key, HashSet::new())),
            (b"new", Some(sources)) => {
                let is_first = sources.insert(Rc::as_ptr(&report.source));
                found.extend(is_first.then(|| std::ptr::from_ref(report).addr()));
            }
            _ => drop(sources_by_key.remove(&key)),
        }
    }
    found
}

async fn tallies_after(reports: impl Iterator<Item = &Report>) -> HashMap<usize, Tally> {
    let feeds: HashMap<_, _> = reports.map(|report| (report.feed_id(), &report.feed)).collect();
    let tallies = feeds.into_iter().map(async |(id, feed)| Some((id, feed.next_tally().await?)));
    join_all(tallies).await.into_iter().flatten().collect()
}

/// Waits for what all nodes have reported to these sources so far.
async fn hear_out(sources: impl Iterator<Item = &Rc<Source>>) {
    let taps = sources.flat_map(|source| source.taps());
    let feeds: HashMap<_, _> = taps.map(|it| (it.feed.node.index, it.feed.clone())).collect();
    join_all(feeds.values().map(|feed| feed.call(&["PING"]))).await;
}

fn cost_of(event: &Event) -> usize {
    2 * event.stored_key.len() + REPORT_OVERHEAD
}

/// A probe with and without ASKING tells the part.
async fn ask_for_parts(reports: impl Iterator<Item = &Report>) -> HashMap<(usize, Slot), Part> {
    let questions: HashMap<_, _> = reports.map(|it| (it.question(), &it.feed)).collect();
    let answers = questions.into_iter().map(async |((id, slot), feed)| {
        let part = match Reason::in_reply(feed.probe(slot, false).await?.raw()) {
            Some(Reason::Ask(_)) => Part::Exporter,
            Some(Reason::Moved(_)) if feed.probe(slot, true).await?.is_error() => Part::None,
            // It may also have become the owner between the two.
            Some(Reason::Moved(_)) if feed.probe(slot, false).await?.is_error() => Part::Importer,
            _ => Part::Owner,
        };
        Some(((id, slot), part))
    });
    join_all(answers).await.into_iter().flatten().collect()
}
