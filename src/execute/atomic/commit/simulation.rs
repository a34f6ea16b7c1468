//! Runs the protocol against a model of the nodes, with a fault at every step of one proxy.
//!
//! Each slot has a list. A writer reads the lengths of some lists and appends its number to each,
//! a reader only reads, and a plain command appends to one list if its slot is not locked.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::protocol::{Answers, Fate, Locking, Locks, Slots, complete};
use super::record::{Claim, Intent, Op, Parts, Token};
use crate::cluster::Failure;
use crate::keyspace::Slot;
use crate::resp::Reply;

const SLOTS: Slot = 4;
const PROXIES: usize = 4;
/// In ticks, of which a request takes a few.
const TERM: u64 = 150;
const MOST_TICKS: u64 = 200_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    Crash,
    /// The whole proxy stops for several terms.
    Freeze,
    /// One request or reply is that long on its way.
    Delay,
    /// The connection ends. A request for a lock arrives much later all the same.
    Loss,
    /// Likewise, and from then on a third of its requests and replies are lost.
    Losses,
    /// The slot that the request is for answers nobody for several terms, as in a migration.
    Outage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    FinishIgnoresToken,
    TokenIsOnlyTheClaim,
    SettleLeavesTheLock,
    IntentIsNotRecorded,
    PlainCommandsIgnoreLocks,
    LocksAreNotConfirmed,
    ConfirmingKeepsTheToken,
    OwnerStopsAnyLockOfItsClaim,
}

#[derive(Default)]
struct Record {
    holder: Option<(Token, u64)>,
    intents: BTreeMap<u128, Vec<u8>>,
    list: Vec<i64>,
}

/// One attempt that went as far as its commit.
struct Attempt {
    number: i64,
    writes: bool,
    seen: BTreeMap<Slot, usize>,
    /// What its client was told, if anything.
    took_effect: Option<bool>,
}

#[derive(Default)]
struct World {
    records: RefCell<BTreeMap<Slot, Record>>,
    attempts: RefCell<Vec<Attempt>>,
    late_locks: RefCell<Vec<(u64, Slot, Claim)>>,
    random: RefCell<fastrand::Rng>,
    now: Cell<u64>,
    last_id: Cell<u64>,
    /// What befalls proxy 0, and at which of its steps.
    mishap: Option<(Mishap, u32)>,
    steps: Cell<u32>,
    stopped_until: Cell<u64>,
    /// A slot, and until when it is out of reach.
    outage: Cell<(Slot, u64)>,
    bug: Option<Bug>,
}

impl World {
    fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().u64(..limit)
    }

    fn next_id(&self) -> u64 {
        self.last_id.replace(self.last_id.get() + 1)
    }

    fn on<T>(&self, slot: Slot, step: impl FnOnce(&mut Record) -> T) -> T {
        step(self.records.borrow_mut().entry(slot).or_default())
    }

    async fn sleep(&self, ticks: u64) {
        let end = self.now.get() + ticks;
        poll_fn(|context| {
            context.waker().wake_by_ref();
            if self.now.get() >= end { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn lock(&self, slot: Slot, claim: Claim, probes: &[Op]) -> Locking {
        let grant = if self.bug == Some(Bug::TokenIsOnlyTheClaim) { 0 } else { self.next_id() };
        let new = (format!("{claim} {grant}").into(), self.now.get());
        self.on(slot, |record| match record.holder.get_or_insert(new).clone() {
            (token, _) if Claim::parse(&token) == Some(claim) => {
                Locking::Granted { token, is_full: false, answers: record.run(probes) }
            }
            (token, since) if self.now.get() - since >= TERM => Locking::Old(token),
            _ => Locking::Busy,
        })
    }
}

impl Record {
    fn run(&mut self, ops: &[Op]) -> Vec<Reply> {
        let run = |op: &Op| {
            self.list.extend(op.request.view().integer(1).filter(|_| op.writes()));
            Reply::integer(self.list.len() as i64)
        };
        ops.iter().map(run).collect()
    }
}

struct Proxy<'a> {
    world: &'a World,
    is_victim: bool,
}

impl Proxy<'_> {
    /// A request or a reply is on its way. Returns whether it arrives.
    async fn travel(&self, slot: Slot) -> bool {
        let world = self.world;
        // Now and then anyone's request is slow enough to be overtaken by a few others.
        let longest = if world.below(8) == 0 { TERM / 3 } else { 6 };
        world.sleep(1 + world.below(longest)).await;
        let step = self.is_victim.then(|| world.steps.replace(world.steps.get() + 1));
        let long = TERM + world.below(4 * TERM);
        match world.mishap.filter(|(_, at)| Some(*at) == step).map(|(mishap, _)| mishap) {
            Some(Mishap::Crash) => world.stopped_until.set(u64::MAX),
            Some(Mishap::Freeze) => world.stopped_until.set(world.now.get() + long),
            Some(Mishap::Delay) => world.sleep(long).await,
            Some(Mishap::Loss | Mishap::Losses) => return false,
            Some(Mishap::Outage) => world.outage.set((slot, world.now.get() + 2 * TERM + long)),
            None => {}
        }
        let is_lossy = matches!(world.mishap, Some((Mishap::Losses, at)) if step > Some(at));
        if is_lossy && world.below(3) == 0 {
            return false;
        }
        world.sleep(1).await;
        let (absent, until) = world.outage.get();
        if absent == slot && until > world.now.get() {
            world.sleep(until - world.now.get() + world.below(8)).await;
        }
        true
    }

    async fn once<T>(&self, slot: Slot, step: impl FnOnce() -> T) -> Option<T> {
        let result = self.travel(slot).await.then(step)?;
        self.travel(slot).await.then_some(result)
    }

    async fn until_answered<T>(&self, slot: Slot, step: impl Fn() -> T) -> T {
        loop {
            if let Some(result) = self.once(slot, &step).await {
                return result;
            }
        }
    }

    async fn transact(&self) {
        let world = self.world;
        let slots =
            Vec::from_iter((0..2 + world.below(2)).map(|_| world.below(SLOTS.into()) as Slot));
        let (writes, manner) = (world.below(4) > 0, world.below(3));
        let probes = |slots: &[Slot]| {
            Parts::from_iter(slots.iter().map(|it| (*it, vec![Op::read(&[b"LLEN"])])))
        };
        for round in 0.. {
            let mut locks = Locks::new(self);
            let reading = async {
                match manner {
                    // As with WATCH.
                    0 => {
                        let answers = locks.acquire_at_once(&probes(&slots)).await.ok()??;
                        let skips = world.bug == Some(Bug::LocksAreNotConfirmed);
                        (skips || locks.confirm().await.ok()?).then_some(answers)
                    }
                    // As a script that finds further keys.
                    1 if round == 0 => {
                        let mut answers = locks.acquire(&probes(&slots[..1])).await.ok()??;
                        answers.extend(locks.acquire(&probes(&slots[1..])).await.ok()??);
                        Some(answers)
                    }
                    _ => locks.acquire(&probes(&slots)).await.ok()?,
                }
            };
            let Some(answers): Option<Answers> = reading.await else {
                locks.release().await;
                continue;
            };
            let number = world.next_id() as i64;
            let seen =
                answers.iter().map(|(slot, it)| (*slot, it[0].as_integer().unwrap() as usize));
            let place = world.attempts.borrow().len();
            world.attempts.borrow_mut().push(Attempt {
                number,
                writes,
                seen: seen.collect(),
                took_effect: None,
            });
            let append =
                |slot: &Slot| (*slot, vec![Op::write(&[b"RPUSH", number.to_string().as_bytes()])]);
            let parts = slots.iter().filter(|_| writes).map(append).collect();
            let announce = (world.below(4) == 0).then(|| self.travel(0).map(drop));
            let result = locks.commit_and(&parts, announce).await;
            let took_effect = result.ok().map(|answers| answers.is_some());
            world.attempts.borrow_mut()[place].took_effect = took_effect;
            if took_effect != Some(false) {
                return;
            }
        }
    }

    async fn plain_command(&self) {
        let (world, slot) = (self.world, self.world.below(SLOTS.into()) as Slot);
        let append = |record: &mut Record| {
            if record.holder.is_none() || world.bug == Some(Bug::PlainCommandsIgnoreLocks) {
                let (number, seen) = (world.next_id() as i64, [(slot, record.list.len())].into());
                world.attempts.borrow_mut().push(Attempt {
                    number,
                    writes: true,
                    seen,
                    took_effect: Some(true),
                });
                record.list.push(number);
            }
        };
        self.once(slot, || world.on(slot, append)).await;
    }

    async fn sweep(&self) {
        for slot in 0..SLOTS {
            for id in self.world.on(slot, |record| Vec::from_iter(record.intents.keys().copied())) {
                let _ = complete(self, Claim { id, primary: slot }).await;
            }
            if self.world.on(slot, |record| record.holder.is_some()) {
                let mut locks = Locks::new(self);
                let _ = locks.acquire(&[(slot, Vec::new())].into()).await;
                locks.release().await;
            }
        }
    }
}

impl Slots for Proxy<'_> {
    type Turn = ();

    async fn turn(&self, _: Slot) -> Result<(), Reply> {
        Ok(())
    }

    fn turn_if_free(&self, _: Slot) -> Option<()> {
        Some(())
    }

    fn new_id(&self) -> u128 {
        self.world.next_id().into()
    }

    async fn pause(&self, _: u32) -> Result<(), Reply> {
        self.world.sleep(self.world.below(8)).await;
        Ok(())
    }

    async fn lock(
        &self,
        slot: Slot,
        claim: Claim,
        probes: &[Op],
        _: bool,
    ) -> Result<Locking, Reply> {
        let world = self.world;
        loop {
            match self.once(slot, || world.lock(slot, claim, probes)).await {
                Some(locking) => return Ok(locking),
                None => world.late_locks.borrow_mut().push((
                    world.now.get() + world.below(TERM),
                    slot,
                    claim,
                )),
            }
        }
    }

    async fn renew(&self, slot: Slot, old: &Token, new: &Token) -> Result<bool, Reply> {
        let renew = |record: &mut Record| {
            let holder = record.holder.as_mut().filter(|(token, _)| token == old || token == new);
            holder.map(|(token, _)| token.clone_from(new)).is_some()
        };
        Ok(self.until_answered(slot, || self.world.on(slot, renew)).await)
    }

    async fn record(&self, claim: Claim, token: &Token, intent: &Intent) -> Result<bool, Reply> {
        let record = |record: &mut Record| {
            let is_held = record.holder.as_ref().is_some_and(|(holder, _)| holder == token);
            record.intents.extend(is_held.then(|| (claim.id, intent.encode())));
            is_held
        };
        let result = self.once(claim.primary, || self.world.on(claim.primary, record)).await;
        result.ok_or(Failure::OutcomeUnknown.into())
    }

    async fn finish(
        &self,
        slot: Slot,
        token: &Token,
        ops: &[Op],
        intent: Option<(Claim, &Intent)>,
    ) -> Result<Option<Vec<Reply>>, Reply> {
        let bug = self.world.bug;
        let finish = |record: &mut Record| {
            let is_lax = bug == Some(Bug::ConfirmingKeepsTheToken);
            let held =
                record.holder.take_if(|(it, _)| it == token || is_lax && it.starts_with(token));
            (held.is_some() || bug == Some(Bug::FinishIgnoresToken)).then(|| {
                let intent = intent.filter(|_| bug != Some(Bug::IntentIsNotRecorded));
                record.intents.extend(intent.map(|(claim, intent)| (claim.id, intent.encode())));
                record.run(ops)
            })
        };
        match intent.is_some() || ops.iter().any(Op::writes) {
            true => self
                .once(slot, || self.world.on(slot, finish))
                .await
                .ok_or(Failure::OutcomeUnknown.into()),
            false => Ok(self.until_answered(slot, || self.world.on(slot, finish)).await),
        }
    }

    async fn settle(&self, claim: Claim, own: Option<&Token>) -> Result<Fate, Reply> {
        let world = self.world;
        let settle = |record: &mut Record| match (record.intents.get(&claim.id), &record.holder) {
            (Some(intent), _) => Fate::Committed(Intent::decode(intent.clone().into()).unwrap()),
            (None, Some((token, since))) if Claim::parse(token) == Some(claim) => {
                let is_lax = world.bug == Some(Bug::OwnerStopsAnyLockOfItsClaim);
                if own.is_some_and(|own| own != token) && !is_lax {
                    return Fate::Over;
                } else if own.is_none() && world.now.get() - since < TERM {
                    return Fate::Running;
                }
                record.holder.take_if(|_| world.bug != Some(Bug::SettleLeavesTheLock));
                Fate::Stopped
            }
            _ => Fate::Over,
        };
        Ok(self.until_answered(claim.primary, || world.on(claim.primary, settle)).await)
    }

    async fn forget(&self, claim: Claim) {
        self.until_answered(claim.primary, || {
            self.world.on(claim.primary, |it| it.intents.remove(&claim.id))
        })
        .await;
    }

    /// The sweeps find it.
    fn leave_unfinished(&self, _: Claim) {}
}

/// Task 0 is the victim's. Returns whether all the others have ended.
fn drive(world: &World, mut tasks: Vec<Option<LocalBoxFuture<'_, ()>>>) -> bool {
    let mut context = Context::from_waker(Waker::noop());
    while world.now.get() < MOST_TICKS {
        let now = world.now.replace(world.now.get() + 1);
        let due =
            Vec::from_iter(world.late_locks.borrow_mut().extract_if(.., |(at, ..)| *at <= now));
        due.into_iter().for_each(|(_, slot, claim)| drop(world.lock(slot, claim, &[])));
        tasks[0].take_if(|_| world.stopped_until.get() == u64::MAX);
        let skipped = usize::from(now < world.stopped_until.get());
        for task in &mut tasks[skipped..] {
            task.take_if(|task| task.poll_unpin(&mut context).is_ready());
        }
        if tasks.iter().all(Option::is_none) && world.late_locks.borrow().is_empty() {
            return true;
        }
    }
    false
}

/// Returns how many steps the victim took, or the promise that was broken.
fn simulate(
    seed: u64,
    mishap: Option<(Mishap, u32)>,
    bug: Option<Bug>,
) -> Result<u32, &'static str> {
    let random = fastrand::Rng::with_seed(seed).into();
    let world = &World { random, mishap, bug, ..World::default() };
    let work = |number| async move {
        let proxy = Proxy { world, is_victim: number == 0 };
        for _ in 0..if number == 0 { 1 } else { 3 } {
            match number {
                1 => proxy.sweep().await,
                _ => proxy.transact().await,
            }
            proxy.plain_command().await;
            world.sleep(world.below(TERM / 2)).await;
        }
    };
    let last_sweep = async { Proxy { world, is_victim: false }.sweep().await };
    let has_ended = drive(world, (0..PROXIES).map(|it| Some(work(it).boxed_local())).collect())
        && drive(world, vec![None, Some(last_sweep.boxed_local())]);
    has_ended.then_some(()).ok_or("every transaction ends")?;
    check(&world.records.borrow(), &world.attempts.borrow()).map(|()| world.steps.get())
}

fn check(records: &BTreeMap<Slot, Record>, attempts: &[Attempt]) -> Result<(), &'static str> {
    if records.values().any(|record| record.holder.is_some() || !record.intents.is_empty()) {
        return Err("nothing is left behind");
    }
    let mut effective = Vec::new();
    for attempt in attempts {
        let count = |slot| records[slot].list.iter().filter(|it| **it == attempt.number).count();
        let counts = BTreeSet::from_iter(attempt.seen.keys().map(count));
        let has_run = counts.contains(&1);
        if counts.len() > 1 || counts.last() > Some(&1) {
            return Err("a transaction takes effect once and whole, or not at all");
        } else if attempt.writes && attempt.took_effect.is_some_and(|told| told != has_run) {
            return Err("a client is told the truth");
        }
        effective.extend((has_run || attempt.took_effect == Some(true)).then_some(attempt));
    }
    // Replays them one at a time. Readers go first, as a writer ends their moment.
    effective.sort_by_key(|attempt| attempt.writes);
    let mut lengths = [0; SLOTS as usize];
    while !effective.is_empty() {
        let is_next =
            |it: &&Attempt| it.seen.iter().all(|(slot, seen)| lengths[usize::from(*slot)] == *seen);
        let next =
            effective.remove(effective.iter().position(is_next).ok_or("there is a serial order")?);
        next.seen.keys().filter(|_| next.writes).for_each(|slot| lengths[usize::from(*slot)] += 1);
    }
    Ok(())
}

/// Every mishap at every step of a seed's history.
fn explore(seed: u64, bug: Option<Bug>) -> Result<u32, String> {
    let steps = simulate(seed, None, bug).map_err(|promise| format!("seed {seed}: {promise}"))?;
    use Mishap::{Crash, Delay, Freeze, Loss, Losses, Outage};
    for mishap in [Crash, Freeze, Delay, Loss, Losses, Outage] {
        for step in 0..steps {
            simulate(seed, Some((mishap, step)), bug)
                .map_err(|promise| format!("seed {seed}, {mishap:?} at step {step}: {promise}"))?;
        }
    }
    Ok(6 * steps)
}

#[test]
fn transactions_are_serializable_whatever_befalls_a_proxy_at_any_step() {
    let histories: u32 = (0..50).map(|seed| explore(seed, None).unwrap()).sum();
    assert!(histories > 3000, "{histories}");
}

#[test]
fn each_planted_bug_is_caught() {
    for bug in [
        Bug::FinishIgnoresToken,
        Bug::TokenIsOnlyTheClaim,
        Bug::SettleLeavesTheLock,
        Bug::IntentIsNotRecorded,
        Bug::PlainCommandsIgnoreLocks,
        Bug::LocksAreNotConfirmed,
        Bug::ConfirmingKeepsTheToken,
        Bug::OwnerStopsAnyLockOfItsClaim,
    ] {
        assert!((0..150).any(|seed| explore(seed, Some(bug)).is_err()), "{bug:?}");
    }
}
