//! Tells what happened to a key from the echoes of replication and slot migration.
//!
//! Replicas are listened to as well, or the first events after a failover would be missed. They
//! repeat their master's events, and a slot's move shows as writes. The topology is too old to tell
//! these apart, so each event waits for its node's next checkpoint.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::migration::{Migrations, Report, Verdict};
use super::names::Event;
use super::recent::Recent;
use super::replicas::{Counts, Role};
use super::source::Source;
use crate::execute::pubsub::account::Account;
use crate::execute::pubsub::checkpoint::Interval;
use crate::execute::pubsub::feed::Feed;
use crate::execute::pubsub::feeds::Feeds;
use crate::keyspace::slot_of;
use crate::net::{Pressure, Turn};

/// Follows each batch, so that a stream of events does not burden the nodes with checkpoints.
const BATCH_PAUSE: Duration = Duration::from_millis(2);
/// Events past this many waiting bytes are dropped, and their subscribers with them. The feeds
/// cannot be paused instead, as the answers that a batch waits for come on them, behind the events.
const QUEUE_BUDGET: usize = 128 << 20;
/// What a waiting event takes beside two copies of its key.
const REPORT_OVERHEAD: usize = 256;

/// By address.
type Intervals = HashMap<*const Interval, (Rc<Interval>, Rc<Feed>)>;

pub struct Filter {
    feeds: Rc<Feeds>,
    migrations: Migrations,
    inbox: RefCell<Vec<Report>>,
    memory: Account,
    has_dropped: Cell<bool>,
    arrived: Notify,
    received: Cell<usize>,
    finished: Cell<usize>,
    progressed: Notify,
}

impl Filter {
    pub fn start(feeds: &Rc<Feeds>) -> Rc<Self> {
        let filter = Rc::new(Self {
            feeds: feeds.clone(),
            migrations: Migrations::new(feeds.clone()),
            inbox: RefCell::default(),
            memory: Account::new(&feeds.registry.budget),
            has_dropped: Cell::new(false),
            arrived: Notify::new(),
            received: Cell::new(0),
            finished: Cell::new(0),
            progressed: Notify::new(),
        });
        tokio::task::spawn_local(filter.clone().run());
        filter
    }

    pub fn add(&self, feed: &Rc<Feed>, source: Rc<Source>, event: Event) {
        if self.memory.is_full(QUEUE_BUDGET, Pressure::High) {
            self.has_dropped.set(true);
            source.report_gap(&event, "too many events wait");
            return self.feeds.registry.dropped_events.inc();
        }
        self.memory.add(cost_of(&event));
        let report = Report {
            slot: slot_of(&event.stored_key),
            event,
            source,
            feed: feed.clone(),
            heard_at: Instant::now(),
            interval: feed.checkpoints.interval(),
            verdict: Cell::new(Verdict::Unchecked),
        };
        self.migrations.watch_for_handover(&report);
        self.inbox.borrow_mut().push(report);
        self.received.update(|count| count + 1);
        self.arrived.notify_one();
    }

    /// Completes once the events that have come so far are passed on or dropped.
    pub async fn drained(&self) {
        let received = self.received.get();
        while self.finished.get() < received {
            self.progressed.notified().await;
        }
    }

    /// Intervals are judged whole, and events are passed on in the order in which they came.
    async fn run(self: Rc<Self>) {
        let (mut queue, mut counts) = (VecDeque::<Report>::new(), Recent::default());
        loop {
            let first = queue.front().or(self.inbox.borrow().first()).map(|it| it.heard_at);
            let Some(first) = first else {
                queue.shrink_to_fit();
                self.arrived.notified().await;
                continue;
            };
            counts.age(first);
            self.migrations.age(first);
            self.empty_inbox(&mut queue).await;
            let (batch, intervals) = (queue.len(), end_intervals(&queue).await);
            if intervals.values().any(|(interval, _)| is_eventful(interval)) {
                // What other nodes have reported of the same writes is needed too.
                join_all(self.feeds.open().iter().map(|feed| feed.call(&["PING"]))).await;
                self.empty_inbox(&mut queue).await;
                end_intervals(&queue).await;
            }
            self.empty_inbox(&mut queue).await;
            self.judge(&queue, &intervals, &mut counts).await;
            self.pass_on(queue.drain(..batch)).await;
            sleep(BATCH_PAUSE).await;
        }
    }

    async fn empty_inbox(&self, queue: &mut VecDeque<Report>) {
        let mut turn = Turn::begin();
        for report in self.inbox.take() {
            self.migrations.note(&report);
            queue.push_back(report);
            turn.pass_if_over().await;
        }
    }

    async fn judge(&self, queue: &VecDeque<Report>, due: &Intervals, counts: &mut Recent<Counts>) {
        let (mut groups, mut turn) = (HashMap::<_, Vec<_>>::new(), Turn::begin());
        for is_last_pass in [false, true] {
            for report in queue {
                let (interval, role) = (Rc::as_ptr(&report.interval), role_in(&report.interval));
                let is_due = is_last_pass && due.contains_key(&interval);
                if report.verdict.get() == Verdict::Unchecked && (is_due || role != Role::Changing)
                {
                    let counts =
                        counts.entry((Rc::as_ptr(&report.source), &report.event.stored_key));
                    let is_new = counts.admits(report.feed.node.index, role);
                    report.verdict.set(if is_new { Verdict::FromMaster } else { Verdict::Echo });
                }
                if is_due && report.verdict.get() == Verdict::FromMaster {
                    groups.entry((interval, report.slot)).or_default().push(report);
                }
                turn.pass_if_over().await;
            }
        }
        // A node's earlier reports are evidence for its later ones.
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_unstable_by_key(|reports| reports[0].heard_at);
        self.migrations.judge(&groups).await;
    }

    async fn pass_on(&self, reports: impl Iterator<Item = Report>) {
        let mut turn = Turn::begin();
        for Report { event, source, verdict, .. } in reports {
            match verdict.get() {
                Verdict::Real => source.deliver(&event).await,
                Verdict::Echo => {}
                _ => source.report_gap(&event, "an event may be a migration's or a client's"),
            }
            self.memory.subtract(cost_of(&event));
            self.finished.update(|count| count + 1);
            turn.pass_if_over().await;
        }
        if self.has_dropped.take() {
            tracing::warn!(
                "keyspace events came faster than they could be passed on; some were dropped"
            );
        }
        self.progressed.notify_waiters();
    }
}

/// Returns the intervals of the reports that have no verdict yet.
async fn end_intervals(queue: &VecDeque<Report>) -> Intervals {
    let (mut intervals, mut turn) = (Intervals::new(), Turn::begin());
    for report in queue.iter().filter(|it| it.verdict.get() <= Verdict::FromMaster) {
        let entry = intervals.entry(Rc::as_ptr(&report.interval));
        entry.or_insert_with(|| (report.interval.clone(), report.feed.clone()));
        turn.pass_if_over().await;
    }
    let open = intervals.values().filter(|(interval, _)| !interval.has_ended());
    join_all(open.map(|(_, feed)| feed.next_checkpoint())).await;
    intervals
}

fn role_in(interval: &Interval) -> Role {
    match (interval.start.is_master, interval.end().is_master) {
        // One that has not answered may have changed its role.
        (true, true) if interval.has_ended() => Role::Master,
        (false, false) if interval.has_ended() => Role::Replica,
        _ => Role::Changing,
    }
}

fn is_eventful(interval: &Interval) -> bool {
    let (start, end) = (&interval.start, interval.end());
    role_in(interval) == Role::Changing
        || end.shows_change_since(start)
        || !Rc::ptr_eq(&end.slots, &start.slots) && !end.slots.owns_the_same_as(&start.slots)
        || interval.calls(|it| it.exports.wrapping_add(it.imports)) != Some(0)
}

fn cost_of(event: &Event) -> usize {
    2 * event.stored_key.len() + REPORT_OVERHEAD
}
