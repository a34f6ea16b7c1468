//! Settles forwarded requests that were refused, lost or never sent, without changing their order.
//!
//! It starts when nothing of the client is in flight, so what each request did is known. Slots are
//! recovered side by side; within a slot, one request or run of requests on one key at a time.

use std::collections::HashSet;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::task::JoinHandle;

use super::budget::{GRAIN, STEP};
use super::order::Ticket;
use super::{Client, Life};
use crate::cluster::{Failure, Node, Outcome, Query, Reason, Refusal, Retry, Suspicion, Waited};
use crate::command::{Call, Kind};
use crate::execute::scripts::{Finding, claims_not_to_have_run};
use crate::execute::{self, Context, Ran};
use crate::keyspace::Slot;
use crate::net::Piece;
use crate::resp::{Reply, RequestBuf};

pub struct Unsettled {
    pub ticket: Ticket,
    pub request: Bytes,
    pub fate: Fate,
    /// When it was first dispatched, on the worker's clock.
    pub began: u64,
}

pub enum Fate {
    /// It was not sent, or was redirected.
    NotRun,
    /// It did not run, as the node could not serve anything at that moment.
    TurnedAway,
    /// It did not run, and the node said so with this error.
    LacksScript(Reply),
    /// A script's reply says that it did not run, and this task finds out.
    InDoubt(JoinHandle<Finding>),
    /// A write that may have run.
    Lost,
    /// A read whose connection to this node ended, perhaps because of it.
    Unanswered(Rc<Node>),
    /// A read whose reply, of this size, there was no room for.
    Shed(usize),
    Ran(Reply),
    /// It will not be sent again.
    Failed(Reply),
}

impl Fate {
    pub fn after(refusal: &Refusal) -> Self {
        match refusal.reason {
            Reason::Unavailable(_) => Self::TurnedAway,
            Reason::Moved(_) | Reason::Ask(_) | Reason::TryAgain => Self::NotRun,
        }
    }
}

struct Step {
    ticket: Ticket,
    call: Call,
    fate: Fate,
    began: u64,
}

impl Step {
    /// The keys that order matters for. A channel counts as one.
    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let channel = (self.call.command.kind == Kind::Publish).then(|| self.call.view().arg(1));
        self.call.keys().chain(channel)
    }

    fn is_write(&self) -> bool {
        !self.call.command.flags.read_only
    }

    fn is_due(&self) -> bool {
        !matches!(self.fate, Fate::InDoubt(_) | Fate::Lost | Fate::Ran(_) | Fate::Failed(_))
    }

    /// Requests with the same only key are accepted or refused alike, so they can travel together.
    fn sole_key(&self) -> Option<&[u8]> {
        let goes_alone = matches!(self.fate, Fate::Unanswered(_) | Fate::Shed(_));
        let is_plain = self.is_due() && !goes_alone && self.call.command.kind == Kind::Keyed;
        self.call.keys().next().filter(|_| is_plain && self.call.key_positions.len() == 1)
    }
}

impl Client {
    pub(super) async fn recover(self: Rc<Self>) {
        let (context, mut slots) = (self.context(), self.take_unsettled());
        for steps in &mut slots {
            resolve_doubts(&mut steps.1).await;
            triage(&context, &mut steps.1);
        }
        if std::mem::take(&mut self.pipeline.borrow_mut().is_shedding) {
            self.recover_within_budget(&context, slots).await;
        } else {
            let recoveries = stream::iter(&mut slots)
                .map(|(slot, steps)| self.recover_slot(&context, *slot, steps));
            // The number of slots is bounded, and one that is held must not hold up the others.
            recoveries.buffer_unordered(usize::MAX).collect::<()>().await;
        }
        self.pipeline.borrow_mut().request_bytes = 0;
    }

    /// One request at a time, each when the client has read what came before and there is room.
    async fn recover_within_budget(&self, context: &Context, slots: Vec<(Slot, Vec<Step>)>) {
        let steps =
            slots.into_iter().flat_map(|(slot, steps)| steps.into_iter().map(move |it| (slot, it)));
        let (mut steps, mut overdraft) = (Vec::from_iter(steps), None);
        steps.sort_by_key(|(_, step)| step.ticket);
        for (slot, mut step) in steps {
            let (mut _room, mut lane) = (None, None);
            if let Fate::Shed(bytes) = step.fate {
                self.until_read().await;
                if self.pipeline.borrow().order.held_bytes() == 0 {
                    overdraft = None;
                }
                // The requests and replies behind this one are freed only when it has come.
                let must_finish = {
                    let pipeline = self.pipeline.borrow();
                    pipeline.order.held_bytes() + pipeline.request_bytes + self.usage.input()
                        >= GRAIN
                };
                // A part would stay in memory after the lane has been given to the next.
                let is_whole = self.pipeline.borrow().order.label(step.ticket).part == 0;
                if overdraft.is_none() && bytes >= STEP {
                    tokio::select! {
                        biased;
                        () = poll_fn(|_| self.poll_killed()) => step.fate = Fate::Failed(Reply::OK),
                        room = self.budget().reserve(bytes) => _room = Some(room),
                        Some(turn) = self.budget().side_lane(bytes), if is_whole => lane = Some(turn),
                        turn = self.budget().overdraft(), if must_finish => overdraft = Some(turn),
                    }
                }
                step.began = self.worker.now();
            }
            self.recover_slot(context, slot, std::slice::from_mut(&mut step)).await;
            if lane.is_some() {
                self.until_read().await;
            }
        }
        if overdraft.is_some() {
            self.until_read().await;
        }
    }

    async fn until_read(&self) {
        // Only a write that the socket does not take in full has the connection's task woken.
        let has_room = || self.wire.unsent() < GRAIN || self.wire.flush();
        poll_fn(|_| if has_room() { Poll::Ready(()) } else { Poll::Pending }).await;
        self.account();
    }

    /// Closing the socket wakes the connection's task.
    fn poll_killed(&self) -> Poll<()> {
        if self.life.get() == Life::Killed { Poll::Ready(()) } else { Poll::Pending }
    }

    fn take_unsettled(&self) -> Vec<(Slot, Vec<Step>)> {
        let (pipeline, snapshot) = (&mut *self.pipeline.borrow_mut(), self.worker.snapshot());
        let mut unsettled = std::mem::take(&mut pipeline.unsettled);
        pipeline.first_unsettled = Ticket::MAX;
        unsettled.sort_by_key(|it| (pipeline.order.label(it.ticket).slot, it.ticket));
        let mut slots = Vec::<(Slot, Vec<Step>)>::new();
        for Unsettled { ticket, request, fate, began } in unsettled {
            let request = RequestBuf::decode(request).expect("it was parsed or encoded before");
            let command = snapshot.view.commands.find(request.view());
            let label = pipeline.order.label(ticket);
            let command = command.or(label.command).expect("a forwarded request has a command");
            let step = Step { ticket, call: Call::new(command, request), fate, began };
            match slots.last_mut().filter(|(slot, _)| *slot == label.slot) {
                Some((_, steps)) => steps.push(step),
                None => slots.push((label.slot, vec![step])),
            }
        }
        slots
    }

    async fn recover_slot(&self, context: &Context, slot: Slot, mut steps: &mut [Step]) {
        let mut retry = Retry::new(&context.gateway, slot);
        while let Some(first) = steps.first() {
            let waited = self.since(first.began);
            if let Fate::Ran(reply) | Fate::Failed(reply) = &first.fate {
                self.settle(first, reply);
                steps[0].fate = Fate::NotRun;
                (steps, retry) = (&mut steps[1..], Retry::new(&context.gateway, slot));
            } else if let Some(key) = first.sole_key() {
                let length = steps.iter().take_while(|step| step.sole_key() == Some(key)).count();
                let run = self.send_run(context, &mut retry, &mut steps[..length]);
                if !Waited::scope(waited, run).await {
                    triage(context, steps);
                }
            } else {
                let reply = Waited::scope(waited, send_alone(context, slot, first)).await;
                if matches!(first.fate, Fate::Unanswered(_)) && reply.is_error() {
                    self.pipeline.borrow_mut().links.note_heavy(self.worker.now());
                }
                steps[0].fate = Fate::Ran(reply);
            }
        }
    }

    /// One attempt at requests on one key. Returns whether all of them ran.
    async fn send_run(&self, context: &Context, retry: &mut Retry, run: &mut [Step]) -> bool {
        let target = match retry.target().await {
            Ok(target) => target,
            Err(failure) => return give_up(run, failure),
        };
        let ask = |step: &Step| {
            context.gateway.ask(&target.node, &Query::from(&step.call), target.asking)
        };
        let outcomes = join_all(run.iter().map(ask).collect::<Vec<_>>()).await;
        let mut obstacle = None;
        for (step, outcome) in run.iter_mut().zip(outcomes) {
            step.fate = match outcome {
                Outcome::Replied(reply) => Fate::Ran(reply),
                Outcome::Refused(refusal) => {
                    obstacle.get_or_insert(refusal);
                    Fate::NotRun
                }
                Outcome::Lost => {
                    obstacle.get_or_insert_with(|| target.node.connection_lost());
                    if step.is_write() { Fate::Lost } else { Fate::Unanswered(target.node.clone()) }
                }
            };
        }
        let Some(refusal) = obstacle else { return true };
        match retry.absorb(refusal).await {
            Ok(()) => false,
            Err(failure) => give_up(run, failure),
        }
    }

    fn settle(&self, step: &Step, reply: &Reply) {
        let ran = if matches!(step.fate, Fate::Ran(_)) { Ran::InSlot } else { Ran::Unknown };
        let (request, micros) = (step.call.request.raw(), self.worker.now() - step.began);
        let pipeline = &mut *self.pipeline.borrow_mut();
        self.after_running(pipeline.order.label(step.ticket).finished(request, ran));
        self.deliver(pipeline, step.ticket, request, Piece::of(reply.raw()), micros);
    }
}

async fn resolve_doubts(steps: &mut [Step]) {
    for step in steps {
        if let Fate::InDoubt(finding) = &mut step.fate {
            step.fate = match finding.await {
                Ok(Finding::Ran(reply)) => Fate::Ran(reply),
                Ok(Finding::Missing(reply)) => Fate::LacksScript(reply),
                Ok(Finding::Refused(refusal)) => Fate::after(&refusal),
                Err(_) => Fate::Lost,
            };
        }
    }
}

/// Runs a step that has several keys or none, is a script, or may be too much for a shared link.
async fn send_alone(context: &Context, slot: Slot, step: &Step) -> Reply {
    if let Fate::Unanswered(node) = &step.fate {
        let mut retry = Retry::new(&context.gateway, slot);
        retry.suspicion = Suspicion::at(node);
        let query = Query::from(&step.call);
        // A redirect, or a script that the node lacks, is for the usual way to deal with.
        loop {
            let attempt = async {
                let target = retry.target().await?;
                match retry.attempt(&target, &query, false).await? {
                    Err(refusal) if matches!(refusal.reason, Reason::Unavailable(_)) => {
                        retry.absorb(refusal).await.map(|()| None)
                    }
                    result => Ok(Some(result)),
                }
            };
            match attempt.await {
                Err(failure) => return failure.into(),
                Ok(None) => {}
                Ok(Some(Ok(reply))) if !claims_not_to_have_run(step.call.command, reply.raw()) => {
                    return reply;
                }
                Ok(Some(_)) => break,
            }
        }
    }
    execute::run(context, &step.call, None).await
}

fn give_up(run: &mut [Step], failure: Failure) -> bool {
    let reply = Reply::from(failure);
    for step in run {
        if step.is_due() {
            step.fate = Fate::Failed(reply.clone());
        }
    }
    false
}

/// Decides what is sent again. Afterwards no step is `Lost`.
fn triage(context: &Context, steps: &mut [Step]) {
    let fail = |failure| Fate::Failed(context.cluster().count(failure).into());

    // A request is overtaken if a later write to one of its keys has run, or may have. So is a write
    // by any later write in its slot, unless a migration, which splits the slot, refused it.
    let mut written_later = HashSet::new();
    let mut overtaken = vec![false; steps.len()];
    for (step, overtaken) in steps.iter().zip(&mut overtaken).rev() {
        let heeds_slot = step.is_write() && !matches!(step.fate, Fate::NotRun);
        *overtaken = heeds_slot && !written_later.is_empty()
            || step.keys().any(|key| written_later.contains(key));
        if step.is_write() && matches!(step.fate, Fate::Ran(_) | Fate::Lost) {
            written_later.extend(step.keys());
        }
    }

    let mut written_again = HashSet::<Vec<u8>>::new();
    for (step, is_overtaken) in steps.iter_mut().zip(overtaken) {
        let missed_a_write = || step.keys().any(|key| written_again.contains(key));
        step.fate = match &step.fate {
            Fate::Failed(_) => continue,
            Fate::Ran(_) if step.is_write() || !missed_a_write() => continue,
            Fate::Lost if step.is_write() => fail(Failure::OutcomeUnknown),
            Fate::LacksScript(reply) if is_overtaken => Fate::Failed(reply.clone()),
            _ if is_overtaken => fail(Failure::WouldReorder),
            Fate::Unanswered(_) | Fate::Shed(_) => continue,
            _ => Fate::NotRun,
        };
        if step.is_write() && step.is_due() {
            written_again.extend(step.keys().map(Vec::from));
        }
    }
}
