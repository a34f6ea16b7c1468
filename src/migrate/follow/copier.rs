//! Makes keys at the destination what they are at the origin.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use tokio::time::Instant;

use super::super::batch::{Batch, Pipeline, flags};
use super::super::dumps::{self, Dump, Expiry};
use super::super::error::Error;
use super::super::report::KeyResult;
use super::end::{End, Name};
use super::{marks, values};
use crate::resp::Reply;

/// By how much two expiries may differ, where one is worked out from a time to live.
const SLACK_MS: i64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Writes whatever the destination has.
    Copy,
    /// Writes only what is not plainly the same.
    Compare,
    /// Like `Copy`, for the streams that have changed since they were copied.
    Streams,
    /// Writes nothing, and gives [`KeyResult::Changed`] for a key that differs.
    Verify,
    DryRun,
}

/// What has become of a key, and the size of its dump.
pub type Done = (Name, KeyResult, usize);

/// The connections of one stream of work. Two that run at once must not have a key in common.
pub struct Lane {
    origin: Batch,
    destination: Batch,
}

pub struct Copier {
    pub origin: End,
    pub destination: End,
    pub replaces: bool,
    /// Nothing is written after this moment, when another follower may have taken over.
    pub allowed_until: Cell<Option<Instant>>,
    /// What the destination's clock is ahead by, if that is more than [`SLACK_MS`].
    skew: i64,
    /// The destination has refused the format of the dumps.
    rebuilds: Cell<bool>,
    /// Each stream, with a hash of the dump that was last copied.
    streams: RefCell<HashMap<Name, u64>>,
    hasher: ahash::RandomState,
}

impl Copier {
    pub async fn new(origin: End, destination: End, replaces: bool) -> Result<Self, Error> {
        let (there, here) = tokio::try_join!(destination.time(), origin.time())?;
        let skew = Some(there - here).filter(|skew| skew.abs() > SLACK_MS).unwrap_or(0);
        let (allowed_until, rebuilds, streams, hasher) = Default::default();
        Ok(Self { origin, destination, replaces, allowed_until, skew, rebuilds, streams, hasher })
    }

    pub fn lane(&self) -> Lane {
        Lane {
            origin: Batch::new(&self.origin.gateway),
            destination: Batch::new(&self.destination.gateway),
        }
    }

    /// In a remap, most keys keep their names.
    pub fn moves(&self, name: &Name) -> bool {
        let is_remap =
            self.origin.home.layout().is_some() && self.destination.home.layout().is_some();
        !is_remap
            || self.origin.place(name) != self.destination.place(name)
            || name.0 >= self.destination.databases()
    }

    pub fn streams(&self) -> Vec<Name> {
        self.streams.borrow().keys().cloned().collect()
    }

    /// Those of the keys that the origin has, or lacks.
    pub async fn filter(
        &self,
        lane: &mut Lane,
        names: Vec<Name>,
        exists: bool,
    ) -> Result<Vec<Name>, Error> {
        let (names, beyond): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|it| it.0 < self.origin.databases());
        names.iter().for_each(|name| self.origin.add(&mut lane.origin, name, &[b"EXISTS"], &[]));
        let found =
            names.into_iter().zip(flags(&mut lane.origin).await?).filter(|it| it.1 == exists);
        Ok(found.map(|it| it.0).chain(beyond.into_iter().filter(|_| !exists)).collect())
    }

    pub async fn sync<'a>(
        &self,
        lane: &mut Lane,
        names: &'a [Name],
        mode: Mode,
    ) -> Result<Vec<Done>, Error> {
        let origin = &self.origin;
        let place = |name: &'a Name| (name.0 < origin.databases()).then(|| origin.place(name));
        let mut done = Vec::with_capacity(names.len());
        for part in dumps::portions(&mut lane.origin, names, place).await? {
            self.sync_part(lane, &part, mode, &mut done).await?;
        }
        Ok(done)
    }

    /// Each key comes with whether the origin may have it.
    async fn sync_part(
        &self,
        lane: &mut Lane,
        part: &[(&Name, bool)],
        mode: Mode,
        done: &mut Vec<Done>,
    ) -> Result<(), Error> {
        let present = Vec::from_iter(part.iter().filter(|it| it.1).map(|it| it.0));
        let mut dumps =
            self.dump(&self.origin, &mut lane.origin, &present, self.skew).await?.into_iter();
        let mut keys = Vec::with_capacity(part.len());
        for &(name, is_present) in part {
            let dump = is_present.then(|| dumps.next()).flatten().flatten();
            match self.verdict_on_sight(name, dump.as_ref(), mode) {
                Some(result) => done.push((name.clone(), result, 0)),
                None => keys.push((name, dump)),
            }
        }
        let names = Vec::from_iter(keys.iter().map(|it| it.0));
        let copies = match mode {
            Mode::Compare | Mode::Verify => {
                self.dump(&self.destination, &mut lane.destination, &names, 0).await?
            }
            _ => {
                names.iter().for_each(|it| {
                    self.destination.add(&mut lane.destination, it, &[b"EXISTS"], &[])
                });
                flags(&mut lane.destination)
                    .await?
                    .into_iter()
                    .map(|it| it.then(Dump::default))
                    .collect()
            }
        };
        let (mut writes, mut taken) = (Vec::new(), Vec::new());
        for ((name, dump), copy) in keys.into_iter().zip(copies) {
            let result = match (&dump, &copy) {
                (None, None) => KeyResult::Gone,
                (Some(_), None) if mode == Mode::DryRun => KeyResult::WouldCopy,
                _ if mode == Mode::DryRun => KeyResult::NameTaken,
                (Some(dump), Some(copy))
                    if dump.body() == copy.body() && self.expire_together(dump, copy) =>
                {
                    self.note_copied(name, Some(dump));
                    KeyResult::AlreadyThere
                }
                _ => {
                    let is_free = copy.is_none() && mode != Mode::Verify;
                    if is_free { &mut writes } else { &mut taken }.push((name, dump, !is_free));
                    continue;
                }
            };
            done.push((name.clone(), result, 0));
        }
        let mut others = Vec::new();
        let owned = if mode == Mode::Verify {
            vec![false; taken.len()]
        } else {
            self.owns(lane, &taken).await?
        };
        for (key, is_own) in taken.into_iter().zip(owned) {
            if is_own { &mut writes } else { &mut others }.push(key);
        }
        self.judge(lane, others, mode, done).await?;
        self.write(lane, writes, done).await
    }

    /// The result for a key that the destination need not be asked about.
    fn verdict_on_sight(&self, name: &Name, dump: Option<&Dump>, mode: Mode) -> Option<KeyResult> {
        let obstacle = dumps::obstacle(name.0, &name.1, self.destination.databases());
        let Some(dump) = dump else {
            self.note_copied(name, None);
            return obstacle.map(|_| KeyResult::Gone);
        };
        let is_known =
            || self.streams.borrow().get(name) == Some(&self.hasher.hash_one(&dump.payload[..]));
        obstacle
            .or(dump.is_too_large_for(&self.destination.gateway).then_some(KeyResult::TooLarge))
            .or((mode == Mode::Streams && is_known()).then_some(KeyResult::AlreadyThere))
    }

    fn note_copied(&self, name: &Name, dump: Option<&Dump>) {
        let mut streams = self.streams.borrow_mut();
        match dump.filter(|it| it.may_be_stream()) {
            // The name is copied, as it is a slice of a whole page of SCAN.
            Some(dump) => {
                let hash = self.hasher.hash_one(&dump.payload[..]);
                streams.insert((name.0, name.1.to_vec().into()), hash);
            }
            None if streams.is_empty() => {}
            None => _ = streams.remove(name),
        }
    }

    fn expire_together(&self, one: &Dump, other: &Dump) -> bool {
        let is_exact = self.origin.major_version().min(self.destination.major_version()) >= 7;
        one.expiry == other.expiry || !is_exact && (one.expiry - other.expiry).abs() <= SLACK_MS
    }

    /// With expiries by the destination's clock. A key that changes meanwhile is reported, and read again.
    async fn dump(
        &self,
        end: &End,
        batch: &mut Batch,
        names: &[&Name],
        skew: i64,
    ) -> Result<Vec<Option<Dump>>, Error> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let expiry = match end.major_version() {
            ..7 => Expiry::TimeLeft(end.time().await? + skew),
            _ => Expiry::Moment(skew),
        };
        dumps::read(batch, names.iter().map(|name| end.place(name)), expiry).await
    }

    async fn owns(&self, lane: &mut Lane, keys: &[Key<'_>]) -> Result<Vec<bool>, Error> {
        if self.replaces {
            return Ok(vec![true; keys.len()]);
        }
        keys.iter().for_each(|key| self.mark(lane, b"SISMEMBER", key.0));
        flags(&mut lane.destination).await
    }

    fn mark(&self, lane: &mut Lane, command: &[u8], name: &Name) {
        let (db, stored) = self.destination.place(name);
        marks::add(&mut lane.destination, &self.destination, command, db, &stored);
    }

    /// Finds out whether keys that will not be written differ.
    async fn judge(
        &self,
        lane: &mut Lane,
        keys: Vec<Key<'_>>,
        mode: Mode,
        done: &mut Vec<Done>,
    ) -> Result<(), Error> {
        if keys.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(keys.iter().map(|key| key.0));
        let copies = self.dump(&self.destination, &mut lane.destination, &names, 0).await?;
        let here = Vec::from_iter(keys.iter().filter(|key| key.1.is_some()).map(|key| key.0));
        let ours = values::read(&self.origin, &mut lane.origin, &here, self.has_counters()).await?;
        let theirs =
            values::read(&self.destination, &mut lane.destination, &here, self.has_counters())
                .await?;
        let (mut values, soon) =
            (ours.into_iter().zip(theirs), self.destination.time().await? + SLACK_MS);
        for ((name, dump, _), copy) in keys.into_iter().zip(copies) {
            let is_same = dump.is_some()
                && values.next().is_some_and(|(ours, theirs)| ours.is_some() && ours == theirs);
            let is_expiring = |it: &Dump| (1..soon).contains(&it.expiry);
            let result = match (dump, copy) {
                (Some(dump), Some(copy))
                    if (is_same || dump.body() == copy.body())
                        && self.expire_together(&dump, &copy) =>
                {
                    KeyResult::AlreadyThere
                }
                (None, Some(copy)) if mode == Mode::Verify && !is_expiring(&copy) => {
                    KeyResult::Changed
                }
                (None, _) => KeyResult::Gone,
                (Some(dump), None) if is_expiring(&dump) => KeyResult::Gone,
                _ if mode == Mode::Verify => KeyResult::Changed,
                _ => KeyResult::Conflict,
            };
            done.push((name.clone(), result, 0));
        }
        Ok(())
    }

    fn has_counters(&self) -> bool {
        self.origin.major_version().min(self.destination.major_version()) >= 7
    }

    fn check_allowance(&self) -> Result<(), Error> {
        match self.allowed_until.get().is_none_or(|until| Instant::now() < until) {
            true => Ok(()),
            false => Err(Error::Unavailable(
                "the follower cannot renew its notice in the cluster".into(),
            )),
        }
    }

    /// A mark is written before its copy and deleted after it, so no copy is ever without one.
    async fn write(
        &self,
        lane: &mut Lane,
        keys: Vec<Key<'_>>,
        done: &mut Vec<Done>,
    ) -> Result<(), Error> {
        if keys.is_empty() {
            return Ok(());
        }
        self.check_allowance()?;
        let (end, rebuilds) = (&self.destination, self.rebuilds.get());
        let copied = || keys.iter().filter(|key| key.1.is_some());
        copied().for_each(|key| self.mark(lane, b"SADD", key.0));
        for (name, dump, exists) in &keys {
            let (db, key) = end.place(name);
            let mut expiry = itoa::Buffer::new();
            let args: &[&[u8]] = match dump {
                None => &[b"UNLINK", &key],
                Some(_) if rebuilds => &[b"EXISTS", &key],
                Some(dump) => &[
                    &b"RESTORE"[..],
                    &key,
                    expiry.format(dump.expiry).as_bytes(),
                    &dump.payload,
                    b"ABSTTL",
                    b"REPLACE",
                ][..5 + usize::from(*exists)],
            };
            lane.destination.add(db, &key, args);
        }
        let mut replies = lane.destination.run().await?.into_iter();
        let added = replies
            .by_ref()
            .take(copied().count())
            .map(|it| Ok(it.into_result()?.as_integer() == Some(1)));
        let mut added = added.collect::<Result<Vec<_>, Error>>()?.into_iter();
        let mut unreadable = Vec::new();
        for ((name, dump, _), reply) in keys.iter().zip(replies) {
            let Some(dump) = dump else {
                reply.into_result()?;
                self.mark(lane, b"SREM", name);
                done.push(((*name).clone(), KeyResult::Gone, 0));
                continue;
            };
            let was_marked_now = added.next() == Some(true);
            let is_newer = reply.is_error_of("ERR DUMP payload version");
            self.rebuilds.update(|rebuilds| rebuilds || is_newer);
            if rebuilds || is_newer || reply.is_error_of("ERR Bad data format") {
                unreadable.push((*name, dump));
            } else if reply.is_error_of("BUSYKEY") && was_marked_now {
                // Someone else has just made it.
                self.mark(lane, b"SREM", name);
                done.push(((*name).clone(), KeyResult::Conflict, 0));
            } else {
                reply.into_result()?;
                self.note_copied(name, Some(dump));
                done.push(((*name).clone(), KeyResult::Copied, dump.payload.len()));
            }
        }
        flags(&mut lane.destination).await?;
        self.rebuild(lane, &unreadable, done).await
    }

    async fn rebuild(
        &self,
        lane: &mut Lane,
        keys: &[(&Name, &Dump)],
        done: &mut Vec<Done>,
    ) -> Result<(), Error> {
        let names = Vec::from_iter(keys.iter().map(|key| key.0));
        let values =
            values::read(&self.origin, &mut lane.origin, &names, self.has_counters()).await?;
        self.check_allowance()?;
        let writes = keys.iter().zip(&values).map(|((name, dump), steps)| {
            let steps = steps.as_deref().unwrap_or_default();
            values::write(&self.destination, &mut lane.destination, name, steps, dump.expiry)
        });
        let counts = Vec::from_iter(writes);
        let mut replies = lane.destination.run().await?.into_iter();
        for (((name, dump), value), count) in keys.iter().zip(values).zip(counts) {
            let errors = Vec::from_iter(replies.by_ref().take(count).filter(Reply::is_error));
            if let Some(error) = errors.iter().find(|it| !it.is_error_of("ERR ")) {
                return Err(error.clone().into());
            }
            let is_whole = value.is_some() && errors.is_empty();
            self.note_copied(name, is_whole.then_some(dump));
            let result = if is_whole { KeyResult::Copied } else { KeyResult::Unreadable };
            done.push(((*name).clone(), result, dump.payload.len()));
        }
        Ok(())
    }
}

/// With its dump unless the origin lacks it, and whether the destination has such a key.
type Key<'a> = (&'a Name, Option<Dump>, bool);
