//! Settles forwarded requests that were refused, lost or never sent, without changing their order.
//!
//! It starts when nothing of the client is in flight, so what each request did is known. Slots are
//! recovered side by side; within a slot, one request or run of requests on one key at a time.

use std::collections::HashSet;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::task::JoinHandle;

use super::Client;
use super::order::Ticket;
use crate::cluster::{Failure, Outcome, Pursuit, Reason, Refusal, Unit};
use crate::command::{Call, Kind};
use crate::execute::scripts::Finding;
use crate::execute::{self, Context};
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
    /// It may have run.
    Lost,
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
        matches!(self.fate, Fate::NotRun | Fate::TurnedAway | Fate::LacksScript(_))
    }

    /// Requests with the same only key are accepted or refused alike, so they can travel together.
    fn sole_key(&self) -> Option<&[u8]> {
        let is_plain = self.is_due() && self.call.command.kind == Kind::Keyed;
        self.call.keys().next().filter(|_| is_plain && self.call.key_positions.len() == 1)
    }
}

impl Client {
    pub(super) async fn recover(self: Rc<Self>) {
        let slots = self.take_unsettled();
        let context = self.context();
        let recoveries =
            stream::iter(slots).map(|(slot, steps)| self.recover_slot(&context, slot, steps));
        // The number of slots is bounded, and one that is held must not hold up the others.
        recoveries.buffer_unordered(usize::MAX).collect::<()>().await;
    }

    fn take_unsettled(&self) -> Vec<(Slot, Vec<Step>)> {
        let (pipeline, snapshot) = (&mut *self.pipeline.borrow_mut(), self.worker.snapshot());
        let mut unsettled = std::mem::take(&mut pipeline.unsettled);
        (pipeline.first_unsettled, pipeline.request_bytes) = (Ticket::MAX, 0);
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

    async fn recover_slot(&self, context: &Context, slot: Slot, mut steps: Vec<Step>) {
        for step in &mut steps {
            if let Fate::InDoubt(finding) = &mut step.fate {
                step.fate = match finding.await {
                    Ok(Finding::Ran(reply)) => Fate::Ran(reply),
                    Ok(Finding::Missing(reply)) => Fate::LacksScript(reply),
                    Ok(Finding::Refused(refusal)) => Fate::after(&refusal),
                    Err(_) => Fate::Lost,
                };
            }
        }
        let (mut steps, mut pursuit) = (&mut steps[..], Pursuit::new(&context.gateway, slot));
        triage(context, steps);
        while let Some(first) = steps.first() {
            if let Fate::Ran(reply) | Fate::Failed(reply) = &first.fate {
                self.settle(first, reply);
                (steps, pursuit) = (&mut steps[1..], Pursuit::new(&context.gateway, slot));
            } else if let Some(key) = first.sole_key() {
                let length = steps.iter().take_while(|step| step.sole_key() == Some(key)).count();
                if !self.send_run(context, &mut pursuit, &mut steps[..length]).await {
                    triage(context, steps);
                }
            } else {
                self.send_alone(context, steps).await;
            }
        }
    }

    /// One attempt at requests on one key. Returns whether all of them ran.
    async fn send_run(&self, context: &Context, pursuit: &mut Pursuit, run: &mut [Step]) -> bool {
        let target = match pursuit.target().await {
            Ok(target) => target,
            Err(failure) => return give_up(run, failure),
        };
        let ask =
            |step: &Step| context.gateway.ask(&target.node, &Unit::from(&step.call), target.asking);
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
                    Fate::Lost
                }
            };
        }
        let Some(refusal) = obstacle else { return true };
        match pursuit.absorb(refusal).await {
            Ok(()) => false,
            Err(failure) => give_up(run, failure),
        }
    }

    /// Runs the first step, which has several keys or none, or is a script.
    async fn send_alone(&self, context: &Context, steps: &mut [Step]) {
        let reply = execute::run(context, &steps[0].call, None).await;
        // Those behind it that could be held have waited as long; each would start a new hold.
        if Failure::did_not_run_in_time(&reply) {
            let alike = steps.iter_mut().filter(|step| step.is_due() && step.sole_key().is_none());
            alike.for_each(|step| step.fate = Fate::Failed(reply.clone()));
        } else {
            steps[0].fate = Fate::Ran(reply);
        }
    }

    fn settle(&self, step: &Step, reply: &Reply) {
        if step.is_write() && matches!(step.fate, Fate::Ran(_)) {
            self.note_written_shards(&step.call);
        }
        let (request, micros) = (step.call.request.raw(), self.worker.now() - step.began);
        self.complete(
            &mut self.pipeline.borrow_mut(),
            step.ticket,
            request,
            Piece::of(reply.raw()),
            micros,
        );
    }
}

fn give_up(run: &mut [Step], failure: Failure) -> bool {
    let reply = Reply::from(failure);
    for step in run {
        if step.is_due() || matches!(step.fate, Fate::Lost) && !step.is_write() {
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
            _ => Fate::NotRun,
        };
        if step.is_write() && step.is_due() {
            written_again.extend(step.keys().map(Vec::from));
        }
    }
}
