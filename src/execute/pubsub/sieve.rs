//! Tells what happened to a key from the echoes of replication and slot migration.
//!
//! Replicas are listened to as well, or the first events after a failover would be missed. They
//! repeat their master's events, and MIGRATE shows as `restore` on one master and `del` on another.
//! The topology is too old to tell these apart, so each batch of events is checked with its node.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use prometheus::IntCounter;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::event_names::Event;
use super::feed::{Feed, existence_question};
use super::source::Source;
use crate::cluster::{Cluster, Profile, Reason, Unit};
use crate::keyspace::{Slot, slot_of};

/// How long a batch waits to learn whether its deleted keys live on. In doubt, they do not.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);
const CONCURRENT_LOOKUPS: usize = 256;
/// Events past this many waiting bytes are dropped. The feeds cannot be paused instead, as the
/// answers that a batch waits for come on them, behind the events.
const QUEUE_BUDGET: usize = 128 << 20;
/// What a waiting event takes beside two copies of its key.
const REPORT_OVERHEAD: usize = 256;

pub struct Sieve {
    cluster: Rc<Cluster>,
    queue: RefCell<Vec<Report>>,
    queued_bytes: Cell<usize>,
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
    /// Whether the routing table had the node as the slot's owner when the report came.
    is_from_owner: bool,
}

/// A node's part in serving a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Owner,
    Exporter,
    Importer,
    None,
}

enum Verdict {
    Real,
    Echo,
    /// Unless the key has only gone to another node.
    RealIfKeyIsGone,
}

impl Sieve {
    pub fn start(cluster: Rc<Cluster>, dropped: IntCounter) -> Rc<Self> {
        let sieve = Rc::new(Self {
            cluster,
            queue: RefCell::default(),
            queued_bytes: Cell::new(0),
            dropped,
            arrived: Notify::new(),
            received: Cell::new(0),
            finished: Cell::new(0),
            progressed: Notify::new(),
        });
        tokio::task::spawn_local(sieve.clone().run());
        sieve
    }

    pub fn add(&self, feed: &Rc<Feed>, source: Rc<Source>, event: Event) {
        if self.queued_bytes.get() > QUEUE_BUDGET {
            return self.dropped.inc();
        }
        self.queued_bytes.update(|bytes| bytes + 2 * event.stored_key.len() + REPORT_OVERHEAD);
        let slot = slot_of(&event.stored_key);
        let is_from_owner = self.cluster.owner(slot).is_some_and(|it| Rc::ptr_eq(&it, &feed.node));
        let feed = feed.clone();
        self.queue.borrow_mut().push(Report { event, source, feed, slot, is_from_owner });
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
        loop {
            self.arrived.notified().await;
            let (mut reports, received) = (self.queue.take(), self.received.get());
            if self.queued_bytes.take() > QUEUE_BUDGET {
                tracing::warn!(
                    "keyspace events came faster than they could be passed on; some were dropped"
                );
            }
            drop_those_of_replicas(&mut reports).await;
            let parts = ask_for_parts(&reports).await;
            let deadline = Instant::now() + LOOKUP_PATIENCE;
            let checks = futures_util::stream::iter(&reports).map(async |report| {
                let is_real = match report.judge(parts.get(&report.question()).copied()) {
                    Verdict::Real => true,
                    Verdict::Echo => false,
                    Verdict::RealIfKeyIsGone => !self.key_exists(report, deadline).await,
                };
                is_real.then_some(report)
            });
            let mut checks = checks.buffered(CONCURRENT_LOOKUPS);
            while let Some(report) = checks.next().await {
                report.inspect(|report| report.source.deliver(&report.event));
                tokio::task::coop::consume_budget().await;
            }
            self.finished.set(received);
            self.progressed.notify_waiters();
        }
    }

    async fn key_exists(&self, report: &Report, deadline: Instant) -> bool {
        let gateway = self.cluster.gateway(&Profile::default());
        let question = Unit::read(&existence_question(&report.event.stored_key));
        let answer = timeout_at(deadline, gateway.try_run(report.slot, &question)).await;
        matches!(answer, Ok(Ok(size)) if !size.is_null())
    }
}

impl Report {
    fn feed_id(&self) -> usize {
        Rc::as_ptr(&self.feed).addr()
    }

    fn question(&self) -> (usize, Slot) {
        (self.feed_id(), self.slot)
    }

    fn is_plainly_real(&self) -> bool {
        self.is_from_owner && !matches!(&self.event.action[..], b"del" | b"restore")
    }

    /// `part` is what the node said just after the report, if it said anything.
    fn judge(&self, part: Option<Part>) -> Verdict {
        let Some(part) = part.filter(|_| !self.is_plainly_real()) else { return Verdict::Real };
        match (&self.event.action[..], part) {
            // A client has published it, and so every node reports it.
            (_, Part::None) if !self.is_from_owner => Verdict::Echo,
            (b"del", Part::Exporter | Part::None) => Verdict::RealIfKeyIsGone,
            (b"restore", Part::Importer) => Verdict::Echo,
            // A small slot has changed hands by the time that the question is answered.
            (b"restore", Part::Owner) if !self.is_from_owner && self.feed.node.is_master() => {
                Verdict::Echo
            }
            _ => Verdict::Real,
        }
    }
}

/// HELLO tells the role, needs no permission, and is answered in any state.
async fn drop_those_of_replicas(reports: &mut Vec<Report>) {
    let feeds: HashMap<_, _> = reports.iter().map(|it| (it.feed_id(), it.feed.clone())).collect();
    let roles = join_all(feeds.into_iter().map(async |(id, feed)| {
        let role = feed.call(&["HELLO"]).await.and_then(|greeting| greeting.field("role"));
        (id, role.map_or(feed.node.is_master(), |role| role.text() == "master"))
    }));
    let is_master: HashMap<_, _> = roles.await.into_iter().collect();
    reports.retain(|report| is_master[&report.feed_id()]);
}

/// A probe with and without ASKING tells the part.
async fn ask_for_parts(reports: &[Report]) -> HashMap<(usize, Slot), Part> {
    let doubtful = reports.iter().filter(|report| !report.is_plainly_real());
    let questions: HashMap<_, _> = doubtful.map(|it| (it.question(), &it.feed)).collect();
    let answers = questions.into_iter().map(async |((id, slot), feed)| {
        let part = match Reason::in_reply(feed.probe(slot).await?.raw()) {
            Some(Reason::Ask(_)) => Part::Exporter,
            Some(Reason::Moved(_)) => {
                feed.send(&["ASKING"], drop);
                if feed.probe(slot).await?.is_error() { Part::None } else { Part::Importer }
            }
            _ => Part::Owner,
        };
        Some(((id, slot), part))
    });
    join_all(answers).await.into_iter().flatten().collect()
}
