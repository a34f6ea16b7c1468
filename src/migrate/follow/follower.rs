//! Keeps a copy in step, in small steps: one pass over all keys, and whatever has changed meanwhile.
//!
//! A key is read only after changes have begun to be heard, and again after each change. So when a
//! pass has ended and no change waits, the copy is right. Whatever breaks that starts a new pass.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::super::error::Error;
use super::super::pace::Pace;
use super::super::report::{Key, KeyResult, Report};
use super::super::scan::Scan;
use super::changes::{Changes, Interest};
use super::copier::{Copier, Done, Lane, Mode};
use super::counters::{Counters, evictions};
use super::end::Name;
use super::functions;
use crate::fleet::Progress;

/// While one lane waits for a server, the others work.
const LANES: usize = 4;
/// A step has several parts for each lane, so that the lanes do not all wait for the same server.
const PART_KEYS: usize = 750;
const STEP_KEYS: usize = 24 * PART_KEYS;
/// A key with a larger dump is left alone for [`REST_PER_MEGABYTE`] after it has been copied.
const LARGE_DUMP: usize = 64 << 10;
const REST_PER_MEGABYTE: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(60);
const INSPECTION_PERIOD: Duration = Duration::from_secs(1);
const MOST_LEFT_OUT: usize = 1000;

/// Reads all keys of the origin, and then looks for those that only the destination has.
struct Pass {
    mode: Mode,
    origin: Scan<Name>,
    destination: Option<Scan<Name>>,
    /// Keys that have been listed and not dealt with, and whether they are the destination's.
    listed: (Vec<Name>, bool),
    began: Instant,
}

pub struct Follower {
    pub copier: Rc<Copier>,
    lanes: Vec<Lane>,
    pace: Pace,
    /// Of the origin and of the destination.
    changes: Option<(Changes, Changes)>,
    pass: Option<Pass>,
    /// The pass that must begin next.
    due: Option<Mode>,
    /// The destination may have copies from earlier.
    needs_sweep: bool,
    /// The destination's count of evictions at the start of the latest pass, if that was a comparison.
    compared: Option<u64>,
    /// The origin's databases that have had keys. Tracking does not say which one a change was in.
    databases: BTreeSet<u32>,
    /// Changed keys stay here until they have been copied.
    changed: Vec<Name>,
    changed_since: Option<Instant>,
    /// Large keys, each with the end of its rest and whether it has changed.
    resting: HashMap<Name, (Instant, bool)>,
    counters: Counters,
    next_inspection: Instant,
    left_out: BTreeMap<Name, KeyResult>,
    pub function_problems: Vec<String>,
    /// For a single pass.
    pub report: Option<Report>,
}

impl Follower {
    pub fn new(copier: Copier, pace: Pace, needs_sweep: bool) -> Self {
        Self {
            lanes: (0..LANES).map(|_| copier.lane()).collect(),
            copier: copier.into(),
            pace,
            changes: None,
            pass: None,
            due: Some(Mode::Copy),
            needs_sweep,
            compared: None,
            databases: BTreeSet::new(),
            changed: Vec::new(),
            changed_since: None,
            resting: HashMap::new(),
            counters: Counters::default(),
            next_inspection: Instant::now(),
            left_out: BTreeMap::new(),
            function_problems: Vec::new(),
            report: None,
        }
    }

    /// Has all keys compared, as soon as the pass that is under way has ended.
    pub fn compare(&mut self) {
        (self.due, self.compared) = (Some(Mode::Compare), None);
        // One slow inspection puts the next off for long, and a switch must not wait for that.
        self.next_inspection = Instant::now();
    }

    pub fn is_in_step(&self) -> bool {
        self.changes.is_some() && self.pass.is_none() && self.due.is_none()
    }

    pub fn is_compared(&self) -> bool {
        self.is_in_step() && self.compared.is_some()
    }

    /// After a failure, a write may yet land late.
    pub fn distrust(&mut self) {
        self.compared = None;
    }

    /// Does a bounded amount of work. Returns whether there was any. It can be repeated after a failure.
    pub async fn step(&mut self) -> Result<bool, Error> {
        let inspects = Instant::now() >= self.next_inspection;
        if let Some(why) = self.upset(inspects).await? {
            eprintln!("Reading all keys again, as {why}.");
            (self.changes, self.pass, self.compared, self.needs_sweep) = (None, None, None, true);
        }
        if self.changes.is_none() {
            self.listen().await?;
        }
        if inspects && self.pass.is_none() && self.due.is_none() {
            let began = Instant::now();
            self.sync_unreported(false).await?;
            self.next_inspection = Instant::now() + INSPECTION_PERIOD.max(20 * began.elapsed());
        } else if inspects {
            self.next_inspection = Instant::now() + INSPECTION_PERIOD;
        }
        if self.changed.is_empty() {
            self.collect_changes(false).await?;
        }
        let count = self.changed.len().min(self.pace.portion(STEP_KEYS));
        self.pace.admit(count).await;
        self.sync_changed(count, Mode::Copy).await?;
        Ok(self.advance_pass().await? || count > 0)
    }

    /// Why any key may have changed unheard.
    async fn upset(&self, asks_masters: bool) -> Result<Option<String>, Error> {
        let (Some((origin, destination)), copier) = (&self.changes, &self.copier) else {
            return Ok(None);
        };
        if !asks_masters {
            return Ok(origin.upset().or_else(|| destination.upset()));
        }
        let (here, there, counters) = tokio::try_join!(
            origin.check(&copier.origin),
            destination.check(&copier.destination),
            Counters::read(&copier.origin)
        )?;
        let swap = (counters.swaps != self.counters.swaps).then(|| "databases were swapped".into());
        Ok(here.or(there).or(swap))
    }

    async fn listen(&mut self) -> Result<(), Error> {
        let Copier { origin, destination, .. } = &*self.copier;
        let (from, to) = (origin.home.layout().cloned(), destination.home.layout().cloned());
        let interest: Interest = Arc::new(move |stored| match &from {
            None => stored != crate::fleet::record_key(),
            Some(from) => from.names.original(stored).is_some_and(|(db, key)| {
                to.as_ref()
                    .is_none_or(|to| db >= to.databases || to.names.stored(db, key) != stored)
            }),
        });
        self.counters = Counters::read(origin).await?;
        self.changes = Some(tokio::try_join!(
            Changes::start(origin, Some(interest)),
            Changes::start(destination, None)
        )?);
        self.due = self.due.or(Some(Mode::Copy));
        Ok(())
    }

    /// Adds what has been heard to the changed keys. With `wakes_all`, the large keys do not rest.
    async fn collect_changes(&mut self, wakes_all: bool) -> Result<(), Error> {
        let (Some((changes, _)), origin) = (&self.changes, &self.copier.origin) else {
            return Ok(());
        };
        let ((keys, since), now) = (changes.take(), Instant::now());
        if origin.home.server().is_some() && !keys.is_empty() {
            // These changes are lost if this fails, so only a new pass can make up for them.
            let due = self.due.replace(Mode::Copy);
            self.databases.extend(origin.sizes().await?.into_iter().map(|it| it.0));
            self.due = due;
        }
        let mut names: HashSet<_> = self.changed.drain(..).collect();
        let databases = if origin.home.server().is_some() {
            Vec::from_iter(self.databases.clone())
        } else {
            vec![0]
        };
        names
            .extend(keys.iter().flat_map(|key| {
                databases.iter().filter_map(|db| origin.name_of(*db, key.clone()))
            }));
        self.resting.retain(|name, (until, has_changed)| {
            *has_changed |= names.remove(name);
            let rests = !wakes_all && *until > now;
            names.extend((*has_changed && !rests).then(|| name.clone()));
            rests
        });
        self.changed = names.into_iter().collect();
        self.changed_since = self.changed_since.or(since).filter(|_| !self.changed.is_empty());
        Ok(())
    }

    async fn sync_changed(&mut self, count: usize, mode: Mode) -> Result<Vec<Name>, Error> {
        let rest = self.changed.len() - count;
        let done = sync(&self.copier, &mut self.lanes, &self.changed[rest..], mode).await?;
        self.changed.truncate(rest);
        self.changed_since.take_if(|_| rest == 0);
        let differing =
            done.iter().filter(|it| it.1 == KeyResult::Changed).map(|it| it.0.clone()).collect();
        self.note(done);
        Ok(differing)
    }

    fn note(&mut self, done: Vec<Done>) {
        let own = |name: &Name| (name.0, name.1.to_vec().into());
        for (name, result, size) in done {
            if let Some(report) = &mut self.report {
                report.record(&shown(&name), result);
            } else if result == KeyResult::Changed {
                self.changed.push(name.clone());
            } else if result.is_problem() && self.left_out.len() < MOST_LEFT_OUT {
                self.left_out.insert(own(&name), result);
            } else if !result.is_problem() && !self.left_out.is_empty() {
                self.left_out.remove(&name);
            }
            if size > LARGE_DUMP && self.report.is_none() {
                let rest =
                    REST_PER_MEGABYTE.mul_f64(size as f64 / f64::from(1 << 20)).min(LONGEST_REST);
                self.resting.entry(own(&name)).or_insert((Instant::now() + rest, false));
            }
        }
    }

    /// Runs one whole pass, and hears of no changes.
    pub async fn copy_once(
        &mut self,
        mode: Mode,
        mut show: impl FnMut(&Self),
    ) -> Result<(), Error> {
        self.due = Some(mode);
        let is_export = self.copier.destination.home.server().is_some();
        self.report.iter_mut().for_each(|report| report.is_export = is_export);
        while self.advance_pass().await? {
            show(self);
        }
        if mode != Mode::DryRun {
            self.function_problems = functions::sync(&self.copier).await?;
        }
        Ok(())
    }

    /// Returns false if no pass is under way or due.
    async fn advance_pass(&mut self) -> Result<bool, Error> {
        if self.pass.is_none() {
            let Some(mode) = self.due else { return Ok(false) };
            self.begin_pass(mode).await?;
        }
        let (Some(pass), copier) = (&mut self.pass, self.copier.clone()) else { return Ok(false) };
        let (count, (names, is_sweep)) = (self.pace.portion(STEP_KEYS), &pass.listed);
        self.pace.admit(names.len()).await;
        let work = async {
            let names = match is_sweep {
                true => copier.filter(&mut self.lanes[0], names.clone(), false).await?,
                false => names.clone(),
            };
            sync(&copier, &mut self.lanes, &names, pass.mode).await
        };
        let list = async {
            if let Some(page) = pass.origin.next(count).await? {
                return Ok::<_, Error>(Some((page, false)));
            }
            let Some(destination) = &mut pass.destination else { return Ok(None) };
            Ok(destination.next(count).await?.map(|page| (page, true)))
        };
        let (done, next) = tokio::join!(work, list);
        let was_sweep = *is_sweep;
        match (done.is_ok(), &next) {
            (true, Ok(Some((page, is_sweep)))) => pass.listed = (page.clone(), *is_sweep),
            (true, _) => pass.listed.0.clear(),
            // To sync a key of the destination's does no harm, where to sweep one of the origin's would.
            (false, Ok(Some((page, is_sweep)))) => {
                pass.listed.0.extend(page.iter().cloned());
                pass.listed.1 = was_sweep && *is_sweep;
            }
            (false, _) => {}
        }
        let mut seen =
            HashSet::with_capacity_and_hasher(pass.listed.0.len(), ahash::RandomState::new());
        pass.listed.0.retain(|name| copier.moves(name) && seen.insert(name.clone()));
        let mut done = done?;
        // A report counts the origin's keys.
        done.retain(|_| !was_sweep || self.report.is_none());
        self.note(done);
        if next?.is_none() {
            self.pass = None;
        }
        Ok(true)
    }

    async fn begin_pass(&mut self, mode: Mode) -> Result<(), Error> {
        let Copier { origin, destination, .. } = &*self.copier;
        self.databases.extend(origin.sizes().await?.into_iter().map(|it| it.0));
        let compared =
            if mode == Mode::Compare { Some(evictions(destination).await?) } else { None };
        let sweeps = std::mem::replace(&mut self.needs_sweep, true) && mode != Mode::DryRun;
        let destination = if sweeps { Some(destination.scan().await?) } else { None };
        let (origin, listed) = (origin.scan().await?, Default::default());
        self.pass = Some(Pass { mode, origin, destination, listed, began: Instant::now() });
        (self.due, self.compared) = (None, compared);
        self.left_out.clear();
        Ok(())
    }

    /// Copies the functions, and the streams whose groups may have changed.
    async fn sync_unreported(&mut self, wakes_all: bool) -> Result<(), Error> {
        let (counters, problems) =
            tokio::try_join!(Counters::read(&self.copier.origin), functions::sync(&self.copier))?;
        self.function_problems = problems;
        let calls = counters.stream_commands;
        if calls.is_none() || calls != self.counters.stream_commands {
            let mut streams = self.copier.streams();
            streams.retain(|name| match self.resting.get_mut(name).filter(|_| !wakes_all) {
                Some((_, has_changed)) => {
                    *has_changed = true;
                    false
                }
                None => true,
            });
            for some in streams.chunks(STEP_KEYS) {
                let done = sync(&self.copier, &mut self.lanes, some, Mode::Streams).await?;
                self.note(done);
            }
        }
        self.counters.stream_commands = calls;
        Ok(())
    }

    async fn drain(&mut self) -> Result<(), Error> {
        if let Some((origin, destination)) = &self.changes {
            tokio::try_join!(origin.drain(), destination.drain())?;
        }
        self.collect_changes(true).await
    }

    /// Copies all that changed before the call, whatever `--rate` says.
    pub async fn catch_up(&mut self) -> Result<(), Error> {
        self.drain().await?;
        while !self.changed.is_empty() {
            self.sync_changed(self.changed.len().min(STEP_KEYS), Mode::Copy).await?;
        }
        self.sync_unreported(true).await
    }

    /// After [`Self::catch_up`] with the proxies paused: says why the copy may not be right after all.
    pub async fn doubt(&mut self) -> Result<Option<String>, Error> {
        self.drain().await?;
        let differing = self.sync_changed(self.changed.len(), Mode::Verify).await?;
        if let Some(name) = differing.first() {
            return Ok(Some(format!(
                "a client that bypasses the proxies has just changed {}",
                shown(name)
            )));
        }
        let (upset, evicted) =
            tokio::try_join!(self.upset(true), evictions(&self.copier.destination))?;
        let has_evicted = self.compared != Some(evicted);
        Ok(
            upset
                .or(has_evicted
                    .then(|| "the destination has evicted keys; give it more memory".into())),
        )
    }

    /// After the switch: a key that has been written at the origin since.
    pub async fn stray(&mut self) -> Result<Option<String>, Error> {
        self.drain().await?;
        let written =
            self.copier.filter(&mut self.lanes[0], std::mem::take(&mut self.changed), true).await?;
        Ok(written.first().map(|name| shown(name).to_string()))
    }

    pub fn stop_listening(&mut self) {
        self.changes = None;
    }

    /// The keys that cannot be copied, and whether any is a conflict.
    pub fn left_out(&self) -> Option<(Report, bool)> {
        let mut report = Report::new(false);
        report.is_export = self.copier.destination.home.server().is_some();
        self.left_out.iter().for_each(|(name, result)| report.record(&shown(name), *result));
        let has_conflict = self.left_out.values().any(|it| *it == KeyResult::Conflict);
        (!self.left_out.is_empty()).then_some((report, has_conflict))
    }

    pub fn show(&self, progress: &mut Progress) {
        progress.keys_behind =
            self.changed.len() as u64 + self.resting.values().filter(|it| it.1).count() as u64;
        progress.lag_ms = self.changed_since.map_or(0, |since| since.elapsed().as_millis() as u64);
        progress.keys_left_out = self.left_out.len() as u64;
        progress.stage = match self.pass.as_ref().map(|it| it.mode).or(self.due) {
            None => "following",
            Some(Mode::Compare) => "comparing",
            Some(_) => "copying",
        }
        .into();
        let Some(pass) = &self.pass else {
            (progress.keys_done, progress.keys_per_second) = (progress.keys_total, 0);
            return progress.seconds_left = self.due.is_none().then_some(0);
        };
        let scans = || [&pass.origin].into_iter().chain(&pass.destination);
        let (done, total) =
            (scans().map(|it| it.scanned).sum::<u64>(), scans().map(|it| it.total).sum::<u64>());
        let done = done.saturating_sub(pass.listed.0.len() as u64);
        let rate = (done as f64 / pass.began.elapsed().as_secs_f64()) as u64;
        let share = done.min(total) as f64 / total.max(1) as f64;
        (progress.keys_done, progress.keys_total) =
            ((share * pass.origin.total as f64) as u64, pass.origin.total);
        (progress.keys_per_second, progress.seconds_left) =
            (rate, total.saturating_sub(done).checked_div(rate));
    }
}

/// The keys must differ from each other.
async fn sync(
    copier: &Copier,
    lanes: &mut [Lane],
    names: &[Name],
    mode: Mode,
) -> Result<Vec<Done>, Error> {
    let size = names.len().div_ceil(lanes.len()).clamp(PART_KEYS / 2, PART_KEYS);
    let parts = RefCell::new(names.chunks(size));
    let next = || parts.borrow_mut().next();
    let done = try_join_all(lanes.iter_mut().map(async |lane| {
        let mut done = Vec::new();
        while let Some(part) = next() {
            done.extend(copier.sync(lane, part, mode).await?);
        }
        Ok::<_, Error>(done)
    }))
    .await?;
    Ok(done.into_iter().flatten().collect())
}

fn shown((db, name): &Name) -> Key {
    Key { db: *db, name: name.clone(), source: name.clone() }
}
