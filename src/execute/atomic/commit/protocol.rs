//! The commit protocol. It reaches the cluster only through [`Slots`], and reads no clock.
//!
//! ```text
//!    the primary slot                          every other slot
//! 1  lock, and read
//! 2                                            lock, and read
//! 3  run its part, record the intent, unlock
//! 4                                            run its part, unlock
//! 5  drop the intent
//! ```
//!
//! Step 3 is the commit. Each step that writes does so only while the lock has its token. Whoever
//! meets an old lock asks the primary slot. If that has the intent, the part runs. Otherwise the
//! primary's lock is taken away first, so that step 3 can no longer happen. This is why the
//! primary is locked before the others: no trace there means that the transaction is over.

use std::collections::BTreeMap;

use futures_util::stream::{self, StreamExt};

use super::record::{Claim, Intent, Op, Parts, Token};
use crate::keyspace::Slot;
use crate::resp::{Fault, Reply};

/// The requests of one transaction that are in flight at a time.
const CONCURRENT_REQUESTS: usize = 512;

/// The replies to the commands of each slot.
pub type Answers = BTreeMap<Slot, Vec<Reply>>;

pub enum Locking {
    Granted {
        token: Token,
        /// The node is at its `maxmemory`.
        is_full: bool,
        answers: Vec<Reply>,
    },
    /// Another holds it, or is before this one in the line.
    Busy,
    /// Its holder has had it for too long.
    Old(Token),
}

/// What the primary slot says of a transaction.
pub enum Fate {
    Running,
    Committed(Intent),
    /// It has been stopped just now, before its commit.
    Stopped,
    /// It was stopped earlier, or has finished.
    Over,
}

/// The steps that a node does atomically, and the ways of waiting.
pub trait Slots {
    /// The right to ask for a lock, among the clients of one proxy.
    type Turn;

    async fn turn(&self, slot: Slot) -> Result<Self::Turn, Reply>;
    fn turn_if_free(&self, slot: Slot) -> Option<Self::Turn>;
    fn new_id(&self) -> u128;
    /// Waits before the next attempt, or fails if the request has waited for too long.
    async fn pause(&self, attempts: u32) -> Result<(), Reply>;
    /// Takes the lock unless the claim has it, and then runs the probes.
    async fn lock(
        &self,
        slot: Slot,
        claim: Claim,
        probes: &[Op],
        joins_line: bool,
    ) -> Result<Locking, Reply>;
    /// Gives the lock a new token if it has the old one. Returns whether it has the new one.
    async fn renew(&self, slot: Slot, old: &Token, new: &Token) -> Result<bool, Reply>;
    /// Records the intent if the primary's lock has this token, and keeps that lock.
    async fn record(&self, claim: Claim, token: &Token, intent: &Intent) -> Result<bool, Reply>;
    /// If the lock has this token: runs the commands, records the intent and unlocks.
    async fn finish(
        &self,
        slot: Slot,
        token: &Token,
        ops: &[Op],
        intent: Option<(Claim, &Intent)>,
    ) -> Result<Option<Vec<Reply>>, Reply>;
    /// Stops a transaction that has not committed, if it is old. Its owner gives the primary's token
    /// instead: a lock with another one came from a late request, perhaps after the commit.
    async fn settle(&self, claim: Claim, own: Option<&Token>) -> Result<Fate, Reply>;
    /// Drops the intent. The caller need not be kept waiting for that.
    async fn forget(&self, claim: Claim);
    /// Has [`complete`] called later.
    fn leave_unfinished(&self, claim: Claim);
}

struct Held<T> {
    token: Token,
    is_full: bool,
    _turn: T,
}

/// The locks of one attempt. It must end in [`Self::commit`] or [`Self::release`].
pub struct Locks<'a, S: Slots> {
    slots: &'a S,
    claim: Option<Claim>,
    held: BTreeMap<Slot, Held<S::Turn>>,
    /// Some may have been granted before the primary's.
    needs_confirming: bool,
}

impl<'a, S: Slots> Locks<'a, S> {
    pub fn new(slots: &'a S) -> Self {
        Self { slots, claim: None, held: BTreeMap::new(), needs_confirming: false }
    }

    pub fn primary(&self) -> Option<Slot> {
        self.claim.map(|claim| claim.primary)
    }

    pub fn token(&self, slot: Slot) -> Option<&Token> {
        self.held.get(&slot).map(|held| &held.token)
    }

    pub fn slots(&self) -> &'a S {
        self.slots
    }

    pub fn is_full(&self, slot: Slot) -> bool {
        self.held.get(&slot).is_some_and(|held| held.is_full)
    }

    /// Locks more slots and runs their probes. `None` if the attempt must be given up: a lock was
    /// lost, or would have to be waited for while a higher one is held.
    pub async fn acquire(&mut self, wanted: &Parts) -> Result<Option<Answers>, Reply> {
        self.acquire_from(wanted, self.held.is_empty()).await
    }

    /// Like [`Self::acquire`] in one round trip. [`Self::confirm`] must come before the commit.
    pub async fn acquire_at_once(&mut self, wanted: &Parts) -> Result<Option<Answers>, Reply> {
        // Whoever is first in line may be about to lock the other slots.
        let is_free = |first: &Slot| self.slots.turn_if_free(*first).is_some();
        self.needs_confirming = wanted.keys().next().is_some_and(is_free);
        self.acquire_from(wanted, !self.needs_confirming).await
    }

    async fn acquire_from(
        &mut self,
        wanted: &Parts,
        mut waits: bool,
    ) -> Result<Option<Answers>, Reply> {
        let (slots, highest) = (self.slots, self.held.keys().next_back().copied());
        let (mut answers, mut left) = (Answers::new(), Vec::from_iter(wanted.keys().copied()));
        while let Some(&first) = left.first() {
            let new_claim = || Claim { id: slots.new_id(), primary: first };
            let claim = *self.claim.get_or_insert_with(new_claim);
            if waits {
                let (held, replies) = wait_for(slots, first, claim, &wanted[&first]).await?;
                self.held.insert(left.remove(0), held);
                answers.insert(first, replies);
            }
            let tries = left.iter().map(async |&slot| {
                let turn = slots.turn_if_free(slot);
                let may_ask = turn.is_some() || self.held.contains_key(&slot);
                let locking = match may_ask {
                    true => slots.lock(slot, claim, &wanted[&slot], false).await,
                    false => Ok(Locking::Busy),
                };
                (slot, turn, locking)
            });
            let (mut obstacle, mut error) = (None, None);
            for (slot, turn, locking) in together(tries).await {
                match locking {
                    Ok(Locking::Granted { token, is_full, answers: replies }) => {
                        answers.insert(slot, replies);
                        if let Some(held) = self.held.get_mut(&slot) {
                            let was_lost = std::mem::replace(&mut held.token, token) != held.token;
                            obstacle = obstacle.or(was_lost.then_some(slot));
                        } else if let Some(_turn) = turn {
                            self.held.insert(slot, Held { token, is_full, _turn });
                        }
                    }
                    Ok(Locking::Busy | Locking::Old(_)) => obstacle = obstacle.or(Some(slot)),
                    Err(cause) => error = Some(cause),
                }
            }
            error.map_or(Ok(()), Err)?;
            let Some(obstacle) = obstacle else { break };
            if highest >= Some(obstacle) {
                return Ok(None);
            }
            unlock(slots, self.held.split_off(&obstacle)).await;
            left.retain(|slot| *slot >= obstacle);
            waits = true;
        }
        Ok(Some(answers))
    }

    /// Whether the other locks have lasted until after the primary's was granted. They get new
    /// tokens, as someone may have found no trace of the transaction before, and be about to unlock.
    pub async fn confirm(&mut self) -> Result<bool, Reply> {
        if !std::mem::take(&mut self.needs_confirming) {
            return Ok(true);
        }
        let (slots, primary) = (self.slots, self.primary());
        let others = self.held.iter_mut().filter(|(slot, _)| Some(**slot) != primary);
        let renewals = others.map(async |(slot, held)| {
            let new = Token::from([&held.token[..], b" confirmed"].concat());
            let is_held = slots.renew(*slot, &held.token, &new).await?;
            held.token = new;
            Ok::<_, Reply>(is_held)
        });
        together(renewals).await.into_iter().try_fold(true, |all, it| Ok(all & it?))
    }

    /// Returns whether every lock was still held, so that what was read under them is of one moment.
    pub async fn release(self) -> bool {
        unlock(self.slots, self.held).await
    }

    /// Runs the parts, whose slots are locked, and unlocks. `None` if the attempt was overtaken and
    /// has changed nothing. The answers lack the slots whose parts another proxy ran, or will run.
    pub async fn commit(self, parts: &Parts) -> Result<Option<Answers>, Reply> {
        self.commit_and(parts, None::<std::future::Ready<()>>).await
    }

    /// Like [`Self::commit`]. `announce` runs after the commit while every slot is still locked, so
    /// that the messages of transactions keep their order. It does not run if no slot is locked.
    pub async fn commit_and(
        mut self,
        parts: &Parts,
        announce: Option<impl Future<Output = ()>>,
    ) -> Result<Option<Answers>, Reply> {
        let slots = self.slots;
        let part = |slot| parts.get(&slot).map_or(&[][..], Vec::as_slice);
        let writes = |ops: &[Op]| ops.iter().any(Op::writes);
        let announces = announce.is_some();
        let claim = self.claim.filter(|_| announces || parts.values().any(|ops| writes(ops)));
        let Some((claim, primary)) = claim.and_then(|it| Some((it, self.held.get(&it.primary)?)))
        else {
            let reads = self.held.iter().map(async |(&slot, held)| {
                Ok(slots.finish(slot, &held.token, part(slot), None).await?.map(|it| (slot, it)))
            });
            return together(reads).await.into_iter().collect();
        };

        let is_later = |slot| if slot == claim.primary { announces } else { writes(part(slot)) };
        let later = self.held.iter().filter(|(slot, _)| is_later(**slot)).map(|(&slot, held)| {
            let ops = part(slot).iter().filter(|op| op.writes()).cloned().collect();
            (slot, (held.token.clone(), ops))
        });
        let intent = Intent(later.collect());
        let recorded = (!intent.0.is_empty()).then_some((claim, &intent));
        let result = match announces {
            true => slots.record(claim, &primary.token, &intent).await.map(|it| it.then(Vec::new)),
            false => {
                slots.finish(claim.primary, &primary.token, part(claim.primary), recorded).await
            }
        };
        let mut answers = Answers::new();
        match result {
            Ok(Some(replies)) => answers.extend((!announces).then_some((claim.primary, replies))),
            Ok(None) => return self.give_up(Ok(None)).await,
            Err(error) if matches!(error.fault(), Some(Fault::Refused | Fault::Unavailable)) => {
                return self.give_up(Err(error)).await;
            }
            // Even a node's own error may have come after the intent was recorded.
            Err(error) => match slots.settle(claim, Some(&primary.token)).await {
                Ok(Fate::Committed(_)) => {}
                Ok(Fate::Stopped) if error.fault().is_some() => {
                    return self.give_up(Ok(None)).await;
                }
                Ok(Fate::Stopped | Fate::Over) => return self.give_up(Err(error)).await,
                Ok(Fate::Running) | Err(_) => {
                    slots.leave_unfinished(claim);
                    return Err(error);
                }
            },
        }

        match announce {
            Some(announce) => announce.await,
            None => drop(self.held.remove(&claim.primary)),
        }
        let rest = self
            .held
            .into_iter()
            .map(async |(slot, held)| (slot, insist(slots, slot, &held.token, part(slot)).await));
        let mut is_complete = true;
        for (slot, result) in together(rest).await {
            is_complete &= result.is_ok();
            answers.extend(result.ok().flatten().map(|replies| (slot, replies)));
        }
        match is_complete {
            true if recorded.is_some() => slots.forget(claim).await,
            true => {}
            false => slots.leave_unfinished(claim),
        }
        Ok(Some(answers))
    }

    async fn give_up<T>(self, result: T) -> T {
        self.release().await;
        result
    }
}

async fn wait_for<S: Slots>(
    slots: &S,
    slot: Slot,
    claim: Claim,
    probes: &[Op],
) -> Result<(Held<S::Turn>, Vec<Reply>), Reply> {
    let (_turn, mut attempts) = (slots.turn(slot).await?, 0);
    loop {
        match slots.lock(slot, claim, probes, true).await? {
            Locking::Granted { token, is_full, answers } => {
                return Ok((Held { token, is_full, _turn }, answers));
            }
            Locking::Old(token) => rescue(slots, slot, &token).await?,
            Locking::Busy => {}
        }
        attempts += 1;
        slots.pause(attempts).await?;
    }
}

/// A lock that cannot be reached now is left to whoever meets it.
async fn unlock<S: Slots>(slots: &S, held: BTreeMap<Slot, Held<S::Turn>>) -> bool {
    let unlocks = held.into_iter().map(async |(slot, held)| {
        matches!(slots.finish(slot, &held.token, &[], None).await, Ok(Some(_)))
    });
    !together(unlocks).await.contains(&false)
}

/// Runs a part of a committed transaction, unless it has run.
async fn insist(
    slots: &impl Slots,
    slot: Slot,
    token: &Token,
    ops: &[Op],
) -> Result<Option<Vec<Reply>>, Reply> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match slots.finish(slot, token, ops, None).await {
            Err(error) => slots.pause(attempts).await.map_err(|_| error)?,
            result => return result,
        }
    }
}

/// Frees an old lock, unless its transaction is still at work. The other slots of that
/// transaction may be out of reach, and are not waited for.
pub async fn rescue(slots: &impl Slots, slot: Slot, token: &Token) -> Result<(), Reply> {
    let Some(claim) = Claim::parse(token) else { return Ok(()) };
    let ops = match slots.settle(claim, None).await? {
        Fate::Running => return Ok(()),
        Fate::Committed(Intent(mut parts)) => {
            slots.leave_unfinished(claim);
            parts.remove(&slot).filter(|(own, _)| own == token).map(|(_, ops)| ops)
        }
        Fate::Stopped | Fate::Over => None,
    };
    slots.finish(slot, token, &ops.unwrap_or_default(), None).await.map(drop)
}

/// Runs what is left of a transaction that has committed, and drops its intent. Returns whether
/// there was one.
pub async fn complete(slots: &impl Slots, claim: Claim) -> Result<bool, Reply> {
    let Fate::Committed(Intent(parts)) = slots.settle(claim, None).await? else {
        return Ok(false);
    };
    let runs = parts.iter().map(|(slot, (token, ops))| insist(slots, *slot, token, ops));
    together(runs).await.into_iter().try_for_each(|result| result.map(drop))?;
    slots.forget(claim).await;
    Ok(true)
}

/// The results of `requests`, in order.
pub async fn together<F: Future>(requests: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    stream::iter(requests).buffered(CONCURRENT_REQUESTS).collect().await
}
