//! What becomes of a forwarded request: its reply takes its place, or recovery takes it over.

use std::rc::Rc;

use super::Client;
use super::order::{Label, Progress, Ticket};
use super::pipeline::Pipeline;
use super::recovery::{Fate, Unsettled};
use crate::cluster::{Delivery, Outcome, Receiver};
use crate::command::Command;
use crate::execute::{self, scripts};
use crate::hotkeys::LARGE_REPLY;
use crate::net::Piece;
use crate::resp::Reply;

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
        let began = self.worker.now().saturating_sub(micros);
        pipeline.unsettle(Unsettled { ticket, request: request.to_bytes(), fate, began });
        if pipeline.take_wake() {
            self.task.wake_by_ref();
        }
    }

    /// Gives a request its final reply. `request` is empty if it is no longer at hand.
    #[inline(always)]
    pub(super) fn complete(
        &self,
        pipeline: &mut Pipeline,
        ticket: Ticket,
        request: &[u8],
        reply: Piece<'_>,
        micros: u64,
    ) {
        let (label, worker) = (pipeline.order.label(ticket), &self.worker);
        let Some(command) = label.command else { return };
        if label.is_write && worker.spreads_hot_keys {
            worker.parse_again(request, |request| worker.report_write(request, label.slot));
        }
        if reply.len() >= LARGE_REPLY {
            worker.parse_again(request, |request| worker.report_large_reply(request, reply.len()));
        }
        let amended = label.needs_amending.then(|| self.amend(command, request, &reply)).flatten();
        let reply = amended.as_ref().map_or(reply, |amended| Piece::of(amended.raw()));
        pipeline.adapt_window(reply.len());
        if let Progress::Answered { has_failed } = pipeline.order.fill(ticket, reply, &self.wire) {
            worker.timing(command).record(micros, has_failed);
            if worker.slowlog.admits(micros) {
                self.log_slow_forward(request, micros);
            }
        }
        if pipeline.take_wake() {
            self.task.wake_by_ref();
        }
    }

    fn amend(&self, command: &Command, request: &[u8], reply: &[u8]) -> Option<Reply> {
        execute::amend(&self.context.borrow(), command, request, reply)
    }

    /// The outcomes that need recovery's attention, which include a reply behind a refusal.
    #[cold]
    fn receive_irregular(&self, pipeline: &mut Pipeline, ticket: Ticket, delivery: Delivery<'_>) {
        let fate = match delivery.outcome {
            Outcome::Replied(reply) => {
                let (label, reply) =
                    (pipeline.order.label(ticket), Reply::from_raw(reply.to_bytes()));
                if label.is_write {
                    self.writes.note(delivery.node);
                }
                if lacks_script(label, reply.raw()) {
                    Fate::LacksScript(reply)
                } else {
                    Fate::Ran(reply)
                }
            }
            Outcome::Refused(refusal) => Fate::after(&refusal),
            Outcome::Lost => Fate::Lost,
        };
        self.unsettle(pipeline, ticket, delivery.request, fate, delivery.micros);
    }
}

impl Receiver for Client {
    fn receive(self: Rc<Self>, ticket: Ticket, delivery: Delivery<'_>) {
        let pipeline = &mut *self.pipeline.borrow_mut();
        let label = pipeline.order.label(ticket);
        pipeline.in_flight -= 1;
        match delivery.outcome {
            Outcome::Replied(reply)
                if ticket < pipeline.first_unsettled && !lacks_script(label, &reply) =>
            {
                if label.is_write {
                    self.writes.note(delivery.node);
                }
                pipeline.request_bytes -= delivery.request.len();
                self.complete(pipeline, ticket, &delivery.request, reply, delivery.micros);
            }
            _ => self.receive_irregular(pipeline, ticket, delivery),
        }
    }
}

#[inline]
fn lacks_script(label: Label, reply: &[u8]) -> bool {
    label.needs_amending && label.command.is_some_and(|it| scripts::was_missing(it, reply))
}
