//! Runs a command that has the connection to itself.

use std::rc::Rc;

use super::local;
use crate::client::ordering::{Label, Way};
use crate::client::registry::Registry;
use crate::client::state::{Client, approve};
use crate::cluster::Waited;
use crate::command::{Call, Kind, Local};
use crate::execute::blocking::Timeout;
use crate::execute::transaction::Host;
use crate::execute::{self, Cause, Context, Finished, Interrupt, atomic, scripts};
use crate::net::Piece;
use crate::resp::Reply;
use crate::resp::RequestBuf;

pub struct Operation {
    pub client: Rc<Client>,
    pub registry: Rc<Registry>,
}

impl Operation {
    pub async fn run(self, mut call: Call, is_silent: bool) {
        let (client, worker, command) = (&self.client, self.client.worker(), call.command);
        loop {
            let hold = worker.executor.snapshot().settings.cluster.hold;
            match worker.gate.pass(command, hold).await {
                Ok(_pass) => match self.attempt(call, is_silent).await {
                    Some(again) => call = again,
                    None => return,
                },
                Err(failure) => {
                    let error = client.transaction.abort(Some(command), failure.into());
                    return client.reply_at_once(Label { is_silent, ..Label::of(command) }, error);
                }
            }
            Waited::reset();
        }
    }

    /// Returns what is left of the call, if a switch has ended its wait.
    async fn attempt(&self, mut call: Call, mut is_silent: bool) -> Option<Call> {
        let (client, socket, worker) = (&self.client, &self.client.socket, self.client.worker());
        let (command, began, context) = (call.command, worker.now(), client.context());
        let is_queued = client.transaction.queues(command);
        let blocks = !is_queued && command.blocks(call.view());
        // Pushes queue up behind a place. They must not wait for data that may never come, nor
        // trail a reply after which they would be out of place.
        let lets_pushes_pass = blocks || command.kind == Kind::Local(Local::Hello);
        let reserve = || socket.pipeline(|it| it.reserve(Label::default(), Way::Plain));
        let place = (!lets_pushes_pass).then(reserve);
        let interrupt = blocks.then(|| socket.block());
        let request = call.request.clone();
        let was_off = client.session.are_replies_off();

        let selected = context.in_database(client.transaction.selected().unwrap_or(context.db));
        let timeout = blocks.then(|| Timeout::start(&call).ok().flatten()).flatten();
        let approval = match timeout {
            Some(timeout) => {
                let preparation = async {
                    approve(&selected, &call).await?;
                    if command.kind == Kind::StreamRead {
                        call = execute::with_last_ids(&context, call.clone()).await;
                    }
                    Ok(())
                };
                Box::pin(timeout.unless_held(&context, preparation)).await
            }
            None => approve(&selected, &call).await,
        };
        let waiting = blocks.then(|| call.clone());
        let is_unfamiliar =
            approval.is_ok() && scripts::is_unfamiliar(&context, command, call.view());
        let _script =
            if is_unfamiliar { Box::pin(scripts::look_up(&context, &call)).await } else { None };
        let reply = match approval {
            Err(error) => client.transaction.abort(Some(command), error),
            Ok(()) if is_queued => client.transaction.queue(&context, call),
            Ok(()) => self.perform(&context, call, interrupt.as_deref()).await,
        };

        socket.unblock();
        if let Some(call) = waiting
            && interrupt.as_ref().is_some_and(|it| it.cause() == Some(Cause::Switch))
            && (reply.is_null() || matches!(command.kind, Kind::Local(_)) && !reply.is_error())
        {
            let rest = timeout.and_then(|it| RequestBuf::decode(it.remaining_query(&call).bytes));
            return Some(rest.map_or(call, |rest| Call::new(command, rest)));
        }
        // RESET undoes CLIENT REPLY OFF for its own reply, but not a SKIP.
        match command.kind {
            _ if reply.is_error() => {}
            Kind::Local(Local::ClientReply) => is_silent = client.session.is_silent(),
            Kind::Local(Local::Reset) if was_off => is_silent = false,
            _ => {}
        }
        let micros = worker.now() - began;
        // Time spent waiting for data says nothing about the proxy or the cluster.
        worker.timing(command).record(if blocks { 0 } else { micros }, reply.is_error());
        let inner = (command.kind == Kind::Local(Local::Exec)).then(|| reply.elements());
        for error in inner.into_iter().flatten().chain([reply.clone()]).filter(Reply::is_error) {
            worker.note_error(error.raw());
        }
        if !blocks && worker.slowlog.admits(micros) {
            client.log_slow(command, request.view().args(), micros);
        }
        let is_unwanted = is_silent
            || interrupt.is_some_and(|interrupt| interrupt.cause() == Some(Cause::ClientLeft));
        let frame = if is_unwanted { Piece::Small(&[]) } else { Piece::of(reply.raw()) };
        match place {
            Some(ticket) => drop(socket.fill(ticket, frame)),
            None => socket.append(frame),
        }
        socket.usage.current.set(0);
        socket.account_for_reply(reply.raw().len());
        client.conclude(command);
        None
    }

    async fn perform(&self, context: &Context, call: Call, interrupt: Option<&Interrupt>) -> Reply {
        use Local::{Discard, Exec, Multi, Unwatch, Watch};
        let (client, command) = (&self.client, call.command);
        let result = match command.kind {
            Kind::Local(local @ (Multi | Exec | Discard | Watch | Unwatch)) => {
                Ok(Box::pin(client.transaction.run(self, local, call)).await)
            }
            Kind::Local(local) => {
                local::run(client, &self.registry, context, local, &call, interrupt).await
            }
            _ => Box::pin(self.execute(context, call, interrupt)).await,
        };
        result.unwrap_or_else(|error| error)
    }

    async fn execute(
        &self,
        context: &Context,
        call: Call,
        interrupt: Option<&Interrupt>,
    ) -> Result<Reply, Reply> {
        if atomic::concerns(context, &call) {
            let stored = execute::names::with_stored_keys(context, &call);
            self.client.before_sending(context, &stored);
            let reply = atomic::run(context, &call, interrupt).await;
            self.after_running(&stored);
            return Ok(reply);
        }
        let (command, call) = (call.command, execute::prepare(context, call)?);
        self.client.before_sending(context, &call);
        let reply = execute::run(context, &call, interrupt).await;
        self.after_running(&call);
        Ok(execute::amended(context, command, &call, reply))
    }
}

impl Host for Operation {
    fn context(&self) -> Context {
        self.client.context()
    }

    async fn answer(&self, call: Call) -> Reply {
        if call.command.kind == Kind::Local(Local::Monitor) {
            return Reply::error("ERR MONITOR isn't allowed for DENY BLOCKING client");
        }
        Box::pin(self.perform(&self.context(), call, None)).await
    }

    fn before_sending(&self, prepared: &Call) {
        self.client.before_sending(&self.context(), prepared);
    }

    fn after_running(&self, prepared: &Call) {
        self.client.after_running(Finished::Call(prepared));
    }
}
