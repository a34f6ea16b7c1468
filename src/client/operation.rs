//! Runs a command that has the connection to itself.

use std::rc::Rc;

use super::order::Label;
use super::session::Replies;
use super::{Client, Life};
use crate::command::{Call, Kind, Local};
use crate::execute::blocking::Timeout;
use crate::execute::{self, Cause, Finished, Interrupt, scripts};
use crate::net::Piece;
use crate::resp::Reply;

impl Client {
    pub(super) async fn operate(self: Rc<Self>, call: Call, mut is_silent: bool) {
        let (command, began) = (call.command, self.worker.now());
        let is_queued = self.is_queued(command);
        let blocks = !is_queued && command.blocks(call.view());
        // Pushes queue up behind a place. They must not wait for data that may never come, nor
        // trail a reply after which they would be out of place.
        let lets_pushes_pass = blocks || command.kind == Kind::Local(Local::Hello);
        let place =
            (!lets_pushes_pass).then(|| self.pipeline.borrow_mut().order.reserve(Label::default()));
        let interrupt = blocks.then(|| self.block());
        let request = call.request.clone();

        let approval = match blocks.then(|| Timeout::start(&call)) {
            Some(Ok(Some(timeout))) => {
                Box::pin(timeout.unless_held(&self.context(), self.approve(&call))).await
            }
            _ => self.approve(&call).await,
        };
        if approval.is_ok() && scripts::is_unfamiliar(&self.context(), command, call.view()) {
            Box::pin(scripts::look_up(&self.context(), &call)).await;
        }
        let reply = match approval {
            Err(error) => self.abort_transaction(Some(command), error),
            Ok(()) if is_queued => self.queue(call),
            Ok(()) => self.perform(call, interrupt.as_deref()).await,
        };

        if self.blocked.take().is_some() {
            // A server would only now have begun the requests behind it.
            self.activity.last_read.set(self.worker.now());
            self.worker.clients.blocked.dec();
        }
        self.refresh_mode();
        if matches!(command.kind, Kind::Local(Local::ClientReply | Local::Reset))
            && !reply.is_error()
        {
            is_silent = self.session.borrow().replies != Replies::On;
        }
        let micros = self.worker.now() - began;
        // Time spent waiting for data says nothing about the proxy or the cluster.
        self.worker.timing(command).record(if blocks { 0 } else { micros }, reply.is_error());
        let inner = (command.kind == Kind::Local(Local::Exec)).then(|| reply.elements());
        for error in inner.into_iter().flatten().chain([reply.clone()]).filter(Reply::is_error) {
            self.worker.note_error(error.raw());
        }
        if !blocks && self.worker.slowlog.admits(micros) {
            self.log_slow(command, request.view().args(), micros);
        }
        let is_unwanted = is_silent
            || interrupt.is_some_and(|interrupt| interrupt.cause() == Some(Cause::ClientLeft));
        let frame = if is_unwanted { Piece::Small(&[]) } else { Piece::of(reply.raw()) };
        match (place, &mut self.pipeline.borrow_mut().order) {
            (Some(ticket), order) => drop(order.fill(ticket, frame, &self.wire)),
            (None, order) => order.append(frame, &self.wire),
        }
        self.usage.current.set(0);
        self.account_for_reply(&self.pipeline.borrow(), reply.raw().len());
        self.conclude_tracking(command);
    }

    fn block(&self) -> Rc<Interrupt> {
        let interrupt = self.blocked.borrow_mut().insert(Rc::default()).clone();
        self.worker.clients.blocked.inc();
        if self.life.get() != Life::Open {
            interrupt.raise(Cause::ClientLeft);
        }
        interrupt
    }

    /// Runs one command as the client sent it, without waiting for data, as EXEC does.
    pub(super) async fn answer(self: &Rc<Self>, call: Call) -> Reply {
        if call.command.kind == Kind::Local(Local::Monitor) {
            return Reply::error("ERR MONITOR isn't allowed for DENY BLOCKING client");
        }
        let reply = Box::pin(self.perform(call, None)).await;
        self.refresh_mode();
        reply
    }

    async fn perform(self: &Rc<Self>, call: Call, interrupt: Option<&Interrupt>) -> Reply {
        let command = call.command;
        if let Kind::Local(local) = command.kind {
            return self.run_local(local, call, interrupt).await;
        }
        let context = self.context();
        let call = match execute::prepare(&context, call) {
            Ok(call) => call,
            Err(error) => return error,
        };
        self.before_sending(&call);
        let reply = Box::pin(execute::run(&context, &call, interrupt)).await;
        self.after_running(Finished::Call(&call));
        execute::amend(&context, command, call.request.raw(), reply.raw()).unwrap_or(reply)
    }
}
