//! What becomes of a forwarded request: its reply takes its place, or recovery takes it over.

use std::rc::Rc;

use tokio::task::spawn_local;

use super::Client;
use super::budget::{GRAIN, STEP};
use super::order::{Label, Progress, Ticket};
use super::pipeline::Pipeline;
use super::recovery::{Fate, Unsettled};
use crate::cluster::{Delivery, Node, Outcome, Receiver, Target};
use crate::command::{Call, Command, Kind};
use crate::execute::{self, Ran, scripts};
use crate::hotkeys::LARGE_REPLY;
use crate::net::Piece;
use crate::resp::{Reply, RequestBuf};

impl Client {
    #[cold]
    pub(super) fn unsettle(
        &self,
        pipeline: &mut Pipeline,
        ticket: Ticket,
        request: Piece<'_>,
        fate: Fate,
        micros: u64,
    ) {
        let began = self.worker.now().saturating_sub(micros).min(self.activity.last_read.get());
        pipeline.unsettle(Unsettled { ticket, request: request.to_bytes(), fate, began });
        if pipeline.take_wake() {
            self.task.wake_by_ref();
        }
    }

    /// Gives a request its final reply. `request` is empty if it is no longer at hand.
    #[inline(always)]
    pub(super) fn deliver(
        &self,
        pipeline: &mut Pipeline,
        ticket: Ticket,
        request: &[u8],
        reply: Piece<'_>,
        micros: u64,
    ) {
        self.deliver_as(pipeline.order.label(ticket), pipeline, ticket, request, reply, micros);
    }

    #[inline(always)]
    fn deliver_as(
        &self,
        label: Label,
        pipeline: &mut Pipeline,
        ticket: Ticket,
        request: &[u8],
        reply: Piece<'_>,
        micros: u64,
    ) {
        let (Some(command), worker) = (label.command, &self.worker) else { return };

        let amended = label.needs_amending.then(|| self.amend(command, request, &reply)).flatten();
        let reply = amended.as_ref().map_or(reply, |amended| Piece::of(amended.raw()));
        pipeline.adapt_window(reply.len());
        if let Progress::Answered { has_failed } = pipeline.order.fill(ticket, reply, &self.wire) {
            worker.timing(command).record(micros, has_failed);
            if has_failed {
                worker.note_error(&reply);
            }
            if worker.slowlog.admits(micros) {
                self.log_slow_forward(request, micros);
            }
        }
        if reply.len() >= STEP {
            self.note_large_reply(pipeline, request, reply.len());
        }
        if pipeline.take_wake() {
            self.task.wake_by_ref();
        }
    }

    #[inline(never)]
    fn note_large_reply(&self, pipeline: &mut Pipeline, request: &[u8], bytes: usize) {
        if bytes >= GRAIN {
            pipeline.links.note_heavy(self.worker.now());
        }
        if bytes >= LARGE_REPLY {
            self.worker
                .executor
                .parse_again(request, |request| self.worker.report_large_reply(request, bytes));
        }
        self.account_for_reply(pipeline, bytes);
    }

    fn amend(&self, command: &Command, request: &[u8], reply: &[u8]) -> Option<Reply> {
        execute::amend(&self.context.borrow(), command, request, reply)
    }

    /// The outcomes that need recovery's attention, which include a reply behind a refusal.
    #[cold]
    fn receive_irregular(&self, pipeline: &mut Pipeline, ticket: Ticket, delivery: Delivery<'_>) {
        let label = pipeline.order.label(ticket);
        let fate = match delivery.outcome {
            // A later read is repeated too, or it would show an older value than the one before it.
            Outcome::Replied(reply)
                if pipeline.is_shedding && pipeline.may_repeat(ticket)
                    || self.must_shed(pipeline, ticket, reply.len()) =>
            {
                pipeline.adapt_window(reply.len());
                Fate::Shed(reply.len())
            }
            Outcome::Replied(reply) => {
                let reply = Reply::from_raw(reply.to_bytes());
                pipeline.request_bytes += reply.raw().len();
                self.after_running(label.finished(&delivery.request, Ran::On(delivery.node)));
                match is_in_doubt(label, reply.raw()) {
                    true => self.begin_verifying(delivery.node, delivery.request, reply),
                    false => Fate::Ran(reply),
                }
            }
            Outcome::Refused(refusal) => Fate::after(&refusal),
            Outcome::Lost if !label.is_write => Fate::Unanswered(delivery.node.clone()),
            Outcome::Lost => Fate::Lost,
        };
        self.unsettle(pipeline, ticket, delivery.request, fate, delivery.micros);
        self.account_with(pipeline);
    }

    fn begin_verifying(&self, node: &Rc<Node>, request: Piece<'_>, reply: Reply) -> Fate {
        let (context, target) = (self.context(), Target { node: node.clone(), asking: false });
        let call = RequestBuf::decode(request.to_bytes())
            .and_then(|request| Some(Call::new(context.commands().find(request.view())?, request)));
        let Some(call) = call else { return Fate::Ran(reply) };
        Fate::InDoubt(spawn_local(
            async move { scripts::verify(&context, &target, &call, reply).await },
        ))
    }
}

impl Receiver for Client {
    fn is_script(&self, ticket: Ticket) -> bool {
        let command = self.pipeline.borrow().order.label(ticket).command;
        command.is_some_and(|command| matches!(command.kind, Kind::Script(_)))
    }

    fn receive(self: Rc<Self>, ticket: Ticket, delivery: Delivery<'_>) {
        let pipeline = &mut *self.pipeline.borrow_mut();
        let label = pipeline.order.label(ticket);
        pipeline.in_flight -= 1;
        match delivery.outcome {
            Outcome::Replied(reply)
                if ticket < pipeline.first_unsettled
                    && !is_in_doubt(label, &reply)
                    && (reply.len() < STEP || !self.must_shed(pipeline, ticket, reply.len())) =>
            {
                self.after_running(label.finished(&delivery.request, Ran::On(delivery.node)));
                pipeline.request_bytes -= delivery.request.len();
                self.deliver_as(label, pipeline, ticket, &delivery.request, reply, delivery.micros);
            }
            _ => self.receive_irregular(pipeline, ticket, delivery),
        }
    }
}

#[inline]
fn is_in_doubt(label: Label, reply: &[u8]) -> bool {
    label.needs_amending
        && label.command.is_some_and(|it| scripts::claims_not_to_have_run(it, reply))
}
