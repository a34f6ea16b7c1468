//! Tells a master's events from the echoes of a slot's move.
//!
//! MIGRATE shows as `restore` on one master and `del` on another, and an atomic migration as writes
//! on the importer. Nodes mark neither. Where the evidence allows both, the subscribers are told.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::handover::{Evidence, TrailId, Trails};
use super::names::Event;
use super::recent::Recent;
use super::source::Source;
use crate::cluster::{Profile, Query, is_denial};
use crate::execute::pubsub::checkpoint::{Calls, Interval};
use crate::execute::pubsub::feed::Feed;
use crate::execute::pubsub::feeds::Feeds;
use crate::execute::pubsub::questions::existence_questions;
use crate::keyspace::Slot;
use crate::net::Turn;

/// How long a batch waits to learn whether its deleted keys live on.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(5);
const CONCURRENT_LOOKUPS: usize = 256;

/// An event as one node has reported it.
pub struct Report {
    pub event: Event,
    pub source: Rc<Source>,
    pub feed: Rc<Feed>,
    pub slot: Slot,
    pub heard_at: Instant,
    pub interval: Rc<Interval>,
    pub verdict: Cell<Verdict>,
}

impl Report {
    fn trail(&self) -> TrailId {
        (self.slot, self.feed.node.index, self.verdict.get() == Verdict::Echo)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Unchecked,
    /// It is no replica's repeat, and may yet be a migration's.
    FromMaster,
    Real,
    Echo,
    Doubtful,
}

/// What a node had to do with a slot during an interval.
#[derive(Debug, PartialEq, Eq)]
enum Part {
    /// It served clients, perhaps while the slot came or left key by key.
    Serving,
    /// It was importing the slot atomically, or a client has published the event on every node.
    NotServing,
    /// An atomic import ended.
    TakingOver,
    /// The slot may have moved more than once.
    Unknown,
}

pub struct Migrations {
    feeds: Rc<Feeds>,
    trails: RefCell<Trails>,
    /// The last master that reported a slot's key without owning the slot, and when.
    importers: RefCell<HashMap<Slot, (usize, Instant)>>,
    /// The same for each key's `del` and `restore`, from any master.
    halves: RefCell<Recent<Option<(usize, Instant)>>>,
}

impl Migrations {
    pub fn new(feeds: Rc<Feeds>) -> Self {
        let (trails, importers, halves) = Default::default();
        Self { feeds, trails, importers, halves }
    }

    /// The closer the checkpoints around a hand-over, the fewer reports are in doubt.
    pub fn watch_for_handover(&self, report: &Report) {
        let (start, slot) = (&report.interval.start, report.slot);
        if !start.is_master || start.slots.owns(slot) || start.slots.is_migrating(slot) {
            return;
        }
        report.feed.hurry_checkpoints();
        let last =
            self.importers.borrow_mut().insert(slot, (report.feed.node.index, report.heard_at));
        if last.is_none_or(|(_, at)| at < start.asked_at) {
            let is_owner = |feed: &&Rc<Feed>| {
                let latest = feed.checkpoints.latest();
                latest.is_master && latest.slots.owns(slot)
            };
            self.feeds.open().iter().filter(is_owner).for_each(Feed::hurry_checkpoints);
        }
    }

    pub fn age(&self, now: Instant) {
        self.halves.borrow_mut().age(now);
    }

    /// Keeps what a report may prove about those of other nodes.
    pub fn note(&self, report: &Report) {
        let (Report { event, slot, .. }, node) = (report, report.feed.node.index);
        if !report.interval.start.is_master {
            return;
        }
        if report.interval.start.slots.owns(*slot) {
            self.trails.borrow_mut().note(report.trail(), event, report.heard_at);
        }
        if event.is_del() || event.is_restore() {
            let key = (&event.stored_key, event.is_del());
            *self.halves.borrow_mut().entry(key) = Some((node, report.heard_at));
        }
    }

    /// Each group has the reports of one slot in one interval.
    pub async fn judge(&self, groups: &[Vec<&Report>]) {
        let (mut deletions, mut turn) = (Vec::new(), Turn::begin());
        for reports in groups {
            let Report { slot, feed, interval, .. } = reports[0];
            let importer = self.importers.borrow().get(slot).copied();
            let was_imported_elsewhere = importer
                .is_some_and(|(node, at)| node != feed.node.index && at > interval.start.asked_at);
            let part = part_in(interval, *slot, was_imported_elsewhere);
            if part != Part::Unknown {
                self.mark_moved_keys(reports, &mut deletions).await;
            }
            let rest = reports.iter().filter(|it| it.verdict.get() == Verdict::FromMaster);
            let rest = Vec::from_iter(rest.copied());
            let echoes = match part {
                Part::Serving => Some(0),
                Part::NotServing => Some(rest.len()),
                Part::TakingOver => self.count_echoes(&rest).await,
                Part::Unknown => None,
            };
            if matches!(part, Part::TakingOver | Part::Unknown) {
                tracing::debug!(
                    "slot {slot}, {part:?}: {echoes:?} of {} events are echoes",
                    rest.len()
                );
            }
            for (index, report) in rest.iter().enumerate() {
                report.verdict.set(match echoes {
                    Some(echoes) if index < echoes => Verdict::Echo,
                    Some(_) => Verdict::Real,
                    None => Verdict::Doubtful,
                });
                if !interval.start.slots.owns(*slot) {
                    self.trails.borrow_mut().note(report.trail(), &report.event, report.heard_at);
                }
                turn.pass_if_over().await;
            }
        }
        let deadline = Instant::now() + LOOKUP_PATIENCE;
        let lookups = futures_util::stream::iter(deletions);
        lookups
            .for_each_concurrent(CONCURRENT_LOOKUPS, |it| self.confirm_deletion(it, deadline))
            .await;
    }

    /// Finds MIGRATE's events by the counts, or else by the other half of each. A `del` without
    /// one is left in doubt and added to `deletions`.
    async fn mark_moved_keys<'a>(&self, reports: &[&'a Report], deletions: &mut Vec<&'a Report>) {
        let Report { slot, feed, interval, .. } = reports[0];
        let (start, end) = (&interval.start.slots, &interval.end().slots);
        let has_stayed = start.epoch == end.epoch
            && [start, end].iter().all(|it| it.owns(*slot) && !it.is_migrating(*slot));
        if has_stayed {
            return;
        }
        let may_have_run = |count: fn(&Calls) -> u64| interval.calls(count) != Some(0);
        let by_other_half = |event: &Event| {
            let half = *self.halves.borrow_mut().entry((&event.stored_key, !event.is_del()));
            half.is_some_and(|(node, at)| node != feed.node.index && at > interval.start.asked_at)
        };
        // Each source hears one `new` right before a key's `restore`. An earlier one is of its own.
        let (mut restored, mut turn) = (None, Turn::begin());
        for report in reports.iter().rev() {
            let event = &report.event;
            if event.is_restore() && may_have_run(|it| it.imports) {
                let is_echo = !may_have_run(|it| it.restores) || by_other_half(event);
                // An atomic migration restores keys too, so only this kind of import is doubted.
                let is_by_key = [start, end].iter().any(|it| it.is_migrating(*slot))
                    || may_have_run(|it| it.slot_changes) && end.owns(*slot);
                if is_echo || is_by_key {
                    report.verdict.set(if is_echo { Verdict::Echo } else { Verdict::Doubtful });
                }
                restored = Some((report, HashSet::new()));
            } else if let Some((restore, sources)) = &mut restored
                && event.is_new()
                && restore.event.stored_key == event.stored_key
                && sources.insert(Rc::as_ptr(&report.source))
            {
                report.verdict.set(restore.verdict.get());
            } else if event.is_del() && may_have_run(|it| it.exports) {
                let is_echo = !may_have_run(|it| it.writes) || by_other_half(event);
                report.verdict.set(if is_echo { Verdict::Echo } else { Verdict::Doubtful });
                deletions.extend((!is_echo).then_some(report));
            }
            turn.pass_if_over().await;
        }
    }

    /// The key may have gone to a node whose events are not heard.
    async fn confirm_deletion(&self, report: &Report, deadline: Instant) {
        let gateway = self.feeds.cluster.gateway(&Profile::default());
        for question in existence_questions(&report.event.stored_key) {
            match timeout_at(deadline, gateway.run(report.slot, &Query::read(&question))).await {
                Ok(Ok(reply)) if is_denial(&reply) => {}
                Ok(Ok(reply)) if !reply.is_error() && reply.as_integer() <= Some(0) => {
                    return report.verdict.set(Verdict::Real);
                }
                _ => return,
            }
        }
    }

    async fn count_echoes(&self, reports: &[&Report]) -> Option<usize> {
        let Some(Report { slot, feed, interval, .. }) = reports.first() else { return Some(0) };
        let (start, end) = (&interval.start, interval.end());
        let last_owned = |it: &Feed| it.checkpoints.last_owned(*slot, end.slots.epoch);
        let others = self.feeds.open().into_iter().filter(|it| it.node.index != feed.node.index);
        let owners = others.filter_map(|other| Some((last_owned(&other)?.asked_at, other)));
        let (_, exporter) = owners.max_by_key(|(at, _)| *at)?;
        let has_counts = exporter.next_checkpoint().await?.calls.is_some();
        let owned_until = last_owned(&exporter).map(|table| table.asked_at);
        let evidence = Evidence {
            since: start.asked_at,
            exporter: exporter.node.index,
            known_echoes: reports.partition_point(|it| Some(it.heard_at) < owned_until),
            may_be_loading: interval.calls(|it| it.migration_steps).is_none_or(|steps| steps > 1),
            may_have_redirected: !has_counts
                || exporter.checkpoints.refused_writes.may_have_risen(start.asked_at, end.asked_at),
        };
        let events = Vec::from_iter(reports.iter().map(|report| &report.event));
        self.trails.borrow().count_echoes(*slot, feed.node.index, &events, &evidence)
    }
}

fn part_in(interval: &Interval, slot: Slot, was_imported_elsewhere: bool) -> Part {
    let (start, end) = (&interval.start.slots, &interval.end().slots);
    let has_run = |count: fn(&Calls) -> u64| interval.calls(count) > Some(0);
    let has_steps = has_run(|it| it.migration_steps);
    let began_import = has_steps && has_run(|it| it.selects);
    let has_gained_any = end.epoch != start.epoch;
    let may_have_left = was_imported_elsewhere || has_run(|it| it.exports);
    // A replica's table can be old, and its promotion ends no import.
    match (start.owns(slot) || !interval.start.is_master && end.owns(slot), end.owns(slot)) {
        (true, false) if began_import && interval.end().is_master => Part::Unknown,
        (true, true) if began_import && has_gained_any && may_have_left => Part::Unknown,
        (true, _) => Part::Serving,
        (false, false) if end.is_migrating(slot) => Part::Serving,
        (false, _) if start.is_migrating(slot) && began_import => Part::Unknown,
        (false, _) if start.is_migrating(slot) => Part::Serving,
        (false, true) => {
            let has_no_imports = interval.end().calls.is_some_and(|it| it.migration_steps == 0);
            let is_by_key = has_no_imports || !has_steps && has_run(|it| it.slot_changes);
            if is_by_key { Part::Serving } else { Part::TakingOver }
        }
        (false, false) if !interval.has_ended() => Part::Unknown,
        (false, false) => {
            let may_have_come_and_gone = (has_gained_any || start.has_highest_epoch())
                && (start.epoch_of_owner(slot) + 1..end.epoch_of_owner(slot)).contains(&end.epoch);
            match (may_have_come_and_gone, has_steps) {
                (true, true) => Part::Unknown,
                (true, false) if has_run(|it| it.slot_changes) => Part::Serving,
                _ => Part::NotServing,
            }
        }
    }
}
