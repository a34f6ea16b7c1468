//! The steps of the protocol, as requests to the cluster.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::guard::Guard;
use super::lua::{Arguments, KEEP, LOCK, SETTLE, unwrapped};
use super::protocol::{Fate, Locking, Locks, Slots, complete};
use super::record::{Claim, Intent, Op, Parts, Token, record_key};
use super::turns::Turn;
use crate::cluster::{Effect, Failure, Gateway, Query, Waited};
use crate::execute::atomic::state::State;
use crate::execute::context::Context;
use crate::keyspace::Slot;
use crate::resp::Reply;

/// A lock that is older may be taken away. Safety does not depend on this time.
pub const TERM: Duration = Duration::from_secs(2);
/// A lock is usually held for a few round trips, which is less than a timer can wait.
const PROMPT_ATTEMPTS: u32 = 6;
const LONGEST_PAUSE_MILLIS: u32 = 25;
/// A command that has found the lock taken this often stands in line for it.
const BOUNCES: u32 = 10;

/// The cluster, for one request.
pub struct Nodes<'a> {
    pub context: &'a Context,
    /// Acts as the proxy's own user.
    pub gateway: Rc<Gateway>,
    began: Instant,
    has_waited: Cell<bool>,
}

impl<'a> Nodes<'a> {
    pub fn new(context: &'a Context) -> Self {
        let (began, has_waited) = (Instant::now() - Waited::so_far(), Cell::new(false));
        Self { context, gateway: context.own_gateway(), began, has_waited }
    }

    pub fn state(&self) -> &State {
        &self.context.services().atomic
    }

    pub fn guard<'b>(&'b self, slot: Slot, token: &'b [u8]) -> Guard<'b> {
        Guard { gateway: &self.gateway, slot, token, ending: None }
    }

    /// Runs commands of one slot together, at a moment when no transaction has it locked.
    pub async fn visit(&self, slot: Slot, ops: &[Op]) -> Result<Vec<Reply>, Reply> {
        match self.guard(slot, b"").run(ops).await? {
            Some(replies) => Ok(replies),
            None => Box::pin(self.visit_in_turn(slot, ops)).await,
        }
    }

    /// Taking the lock at once would bounce the next command, and that one the next.
    async fn visit_in_turn(&self, slot: Slot, ops: &[Op]) -> Result<Vec<Reply>, Reply> {
        self.note_wait();
        let turn = self.turn(slot).await?;
        for attempts in 0..BOUNCES {
            self.pause(attempts).await?;
            if let Some(replies) = self.guard(slot, b"").run(ops).await? {
                return Ok(replies);
            }
        }
        drop(turn);
        loop {
            let mut locks = Locks::new(self);
            locks.acquire(&[(slot, Vec::new())].into()).await?;
            let result = match locks.token(slot) {
                Some(token) => self.guard(slot, token).run(ops).await,
                None => Ok(None),
            };
            locks.release().await;
            if let Some(replies) = result? {
                return Ok(replies);
            }
            self.check_time()?;
        }
    }

    /// Writes values that must not be lost, even on a full node.
    pub async fn insert(&self, slot: Slot, ops: Vec<Op>) -> Result<(), Reply> {
        let parts = [(slot, ops)].into();
        loop {
            let mut locks = Locks::new(self);
            locks.acquire(&[(slot, Vec::new())].into()).await?;
            if let Some(answers) = locks.commit(&parts).await? {
                return answers
                    .into_values()
                    .flatten()
                    .try_for_each(|it| it.into_result().map(drop));
            }
            self.check_time()?;
        }
    }

    pub fn note_completed(&self, has_helped: bool) {
        self.state().rescues.with_label_values(&["completed"]).inc_by(has_helped.into());
    }

    /// A node answers a request over its limits by closing the connection, which other clients
    /// share. A part that has been committed could then never run.
    pub fn check_size(&self, parts: &Parts, has_messages: bool) -> Result<(), Reply> {
        let (limits, ops) = (&self.context.facts().limits, parts.values().flatten());
        let bytes: usize = ops.clone().map(|op| op.request.raw().len() + 256).sum();
        let written = ops.filter(|op| op.writes()).map(|op| op.request.raw().len() + 96);
        let intent = if parts.len() > 1 || has_messages { written.sum() } else { 0 };
        if intent <= limits.argument_bytes && bytes + 4096 <= limits.request_bytes {
            return Ok(());
        }
        Err(Reply::refusal(
            "the command did not run: with what keyspace.atomic adds, it is longer than the nodes' \
             proto-max-bulk-len or client-query-buffer-limit",
        ))
    }

    fn note_wait(&self) {
        if !self.has_waited.replace(true) {
            self.state().waits.inc();
        }
    }

    /// However short `cluster.hold` is, a request outlasts the lock of a dead proxy.
    pub fn check_time(&self) -> Result<(), Reply> {
        let hold = self.context.settings().cluster.hold;
        if self.began.elapsed() <= hold.max(2 * TERM) {
            return Ok(());
        }
        let reason = "other transactions of keyspace.atomic kept its keys locked".into();
        Err(self.context.cluster().count(Failure::HoldExpired { hold, reason }).into())
    }

    /// The bytes of values that one request may copy.
    pub fn copy_limit(&self) -> usize {
        let (context, limits) = (self.context, &self.context.facts().limits);
        // An intent is one argument, and holds the values with their commands.
        let of_nodes = limits.argument_bytes.min(limits.request_bytes) / 4 * 3;
        context.settings().keyspace.gather_limit.min(of_nodes)
    }
}

impl Slots for Nodes<'_> {
    type Turn = Turn;

    async fn turn(&self, slot: Slot) -> Result<Turn, Reply> {
        if let Some(turn) = self.turn_if_free(slot) {
            return Ok(turn);
        }
        self.note_wait();
        loop {
            if let Some(turn) = self.state().turns.take(slot, TERM / 2).await {
                return Ok(turn);
            }
            self.check_time()?;
        }
    }

    fn turn_if_free(&self, slot: Slot) -> Option<Turn> {
        self.state().turns.take_if_free(slot)
    }

    fn new_id(&self) -> u128 {
        let random = RandomState::new();
        u128::from(random.hash_one(0)) << 64 | u128::from(random.hash_one(1))
    }

    async fn pause(&self, attempts: u32) -> Result<(), Reply> {
        self.note_wait();
        self.check_time()?;
        if attempts > PROMPT_ATTEMPTS {
            sleep(Duration::from_millis((attempts / 16).clamp(1, LONGEST_PAUSE_MILLIS).into()))
                .await;
        }
        Ok(())
    }

    async fn lock(
        &self,
        slot: Slot,
        claim: Claim,
        probes: &[Op],
        joins_line: bool,
    ) -> Result<Locking, Reply> {
        let mut args = Arguments::on_record(slot).with(claim.to_string());
        args.push_number(TERM.as_millis());
        args.push_number(u8::from(joins_line));
        args.push_number(self.copy_limit());
        let args = args.with_commands(probes);
        let reply = LOCK.run(&self.gateway, slot, &args, Effect::Read).await?.into_result()?;
        let [token, is_full, answers] = &Vec::from_iter(reply.elements())[..] else {
            let token = reply.to_bytes().filter(|_| reply.as_integer().is_none());
            return Ok(token.map_or(Locking::Busy, Locking::Old));
        };
        Ok(Locking::Granted {
            token: Token::copy_from_slice(token.as_bytes().unwrap_or_default()),
            is_full: is_full.as_integer() == Some(1),
            answers: answers.elements().map(|it| unwrapped(&it, self.context.protocol())).collect(),
        })
    }

    async fn renew(&self, slot: Slot, old: &Token, new: &Token) -> Result<bool, Reply> {
        let args = Arguments::on_record(slot).with(old).with("holder").with(new);
        let reply = KEEP.run(&self.gateway, slot, &args, Effect::Read).await?;
        Ok(reply.into_result()?.as_integer() == Some(1))
    }

    async fn record(&self, claim: Claim, token: &Token, intent: &Intent) -> Result<bool, Reply> {
        let args = Arguments::on_record(claim.primary).with(token).with(claim.to_string());
        let args = args.with(intent.encode());
        let reply = KEEP.run(&self.gateway, claim.primary, &args, Effect::Write).await?;
        Ok(reply.into_result()?.as_integer() == Some(1))
    }

    async fn finish(
        &self,
        slot: Slot,
        token: &Token,
        ops: &[Op],
        intent: Option<(Claim, &Intent)>,
    ) -> Result<Option<Vec<Reply>>, Reply> {
        let (claim, intent) =
            intent.map(|(claim, intent)| (claim.to_string(), intent.encode())).unwrap_or_default();

        Guard { ending: Some([claim.as_bytes(), &intent]), ..self.guard(slot, token) }
            .run(ops)
            .await
    }

    async fn settle(&self, claim: Claim, own: Option<&Token>) -> Result<Fate, Reply> {
        let mut args = Arguments::on_record(claim.primary).with(claim.to_string());
        args.push_number(TERM.as_millis());
        own.into_iter().for_each(|token| args.push(token));
        let reply = SETTLE.run(&self.gateway, claim.primary, &args, Effect::Read).await?;
        Ok(match reply.clone().into_result()?.as_integer() {
            Some(0) => Fate::Over,
            Some(1) => Fate::Running,
            Some(_) => {
                self.state().rescues.with_label_values(&["stopped"]).inc();
                Fate::Stopped
            }
            None => {
                let intent = reply.elements().next().and_then(|it| Intent::decode(it.to_bytes()?));
                let damaged = || {
                    let slot = claim.primary;
                    Reply::refusal(format!("the record of a transaction in slot {slot} is damaged"))
                };
                Fate::Committed(intent.ok_or_else(damaged)?)
            }
        })
    }

    async fn forget(&self, claim: Claim) {
        let (gateway, services) = (self.gateway.clone(), self.context.executor.services.clone());
        let (key, field) = (record_key(claim.primary), claim.to_string());
        let query = Query::repeatable(&[b"HDEL", &key[..], field.as_bytes()]);
        let mut removal = Box::pin(async move {
            if gateway.try_run(claim.primary, &query).await.is_err() {
                services.atomic.ask_for_sweep();
            }
        });
        // The first poll puts it on the link, ahead of the client's next request.
        if (&mut removal).now_or_never().is_none() {
            spawn_local(removal);
        }
    }

    fn leave_unfinished(&self, claim: Claim) {
        let context = self.context.clone();
        spawn_local(async move {
            let nodes = Nodes::new(&context);
            match complete(&nodes, claim).await {
                Ok(has_helped) => nodes.note_completed(has_helped),
                Err(error) => {
                    tracing::warn!("a transaction cannot be completed yet: {}", error.text());
                    nodes.state().ask_for_sweep();
                }
            }
        });
    }
}
