//! Carries out what a client's recovery asks for.

use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::MutexGuard;

use super::receive::{answer, finished};
use crate::client::ordering::{Action, Answer, Fate, Resend, Step};
use crate::client::socket::{GRAIN, STEP, Socket};
use crate::client::state::Client;
use crate::cluster::{Failure, Outcome, Query, Reason, Retry, Suspicion, Waited};
use crate::command::Call;
use crate::execute::scripts::claims_not_to_have_run;
use crate::execute::{self, Context, Ran};
use crate::keyspace::Slot;
use crate::resp::{Reply, RequestBuf};

pub async fn recover(client: Rc<Client>) {
    let (socket, context) = (&*client.socket, &client.sent_with().clone());
    let commands = context.commands();
    socket.pipeline(|it| {
        it.begin_recovery(|label, request| {
            if let Some(exec) = label.command.filter(|it| is_exec(it)) {
                return execute::transaction::as_call(commands, exec, &request);
            }
            let request = RequestBuf::decode(request).expect("it was parsed or encoded before");
            let command = commands.find(request.view()).or(label.command);
            Call::new(command.expect("a forwarded request has a command"), request)
        });
    });
    // The number of slots is bounded, and one that is held must not hold up the others.
    let (mut resends, mut retries) = (FuturesUnordered::new(), HashMap::new());
    let mut room = Room::default();
    loop {
        match socket.pipeline(|it| it.poll_recovery()) {
            Some(Action::Answer(it)) => drop(retries.remove(&finish(&client, it))),
            Some(Action::Resend(mut resend)) => {
                let first = &mut resend.steps()[0];
                room.make(socket, first).await;
                let (slot, waited) = (first.slot, socket.worker.since(first.began));
                let mut retry =
                    retries.remove(&slot).unwrap_or_else(|| Retry::new(&context.gateway, slot));
                resends.push(Waited::scope(waited, async move {
                    attempt(socket, context, &mut retry, &mut resend).await;
                    (slot, retry, resend)
                }));
            }
            None => {
                let Some((slot, retry, resend)) = resends.next().await else { break };
                retries.insert(slot, retry);
                socket.pipeline(|it| it.resent(resend));
            }
        }
    }
    if room.side_lane.is_some() || room.overdraft.is_some() {
        until_read(socket).await;
    }
}

/// Its request is a whole transaction.
fn is_exec(command: &crate::command::Command) -> bool {
    command.kind == crate::command::Kind::Local(crate::command::Local::Exec)
}

/// Returns the request's slot.
fn finish(client: &Client, Answer { ticket, call, result, began }: Answer) -> Slot {
    let (label, worker) = (client.socket.pipeline(|it| it.label(ticket)), client.worker());
    let ran = if result.is_ok() { Ran::InSlot } else { Ran::Unknown };
    let reply = result.unwrap_or_else(|failure| match failure {
        // The others were counted when the cluster gave up.
        Failure::OutcomeUnknown | Failure::WouldReorder => {
            worker.executor.cluster.count(failure).into()
        }
        _ => failure.into(),
    });
    client.after_running(finished(label, call.request.raw(), ran));
    answer(client, ticket, call.request.raw(), &reply, worker.now() - began);
    label.slot
}

async fn attempt(socket: &Socket, context: &Context, retry: &mut Retry, resend: &mut Resend) {
    let result = match resend.goes_alone() {
        true => send_alone(socket, context, retry, &mut resend.steps()[0]).await,
        false => send_together(context, retry, resend.steps()).await,
    };
    result.unwrap_or_else(|failure| resend.give_up(&failure));
}

/// One attempt at requests on one key.
async fn send_together(
    context: &Context,
    retry: &mut Retry,
    steps: &mut [Step],
) -> Result<(), Failure> {
    let target = retry.target().await?;
    let ask =
        |step: &Step| context.gateway.ask(&target.node, &Query::from(&step.call), target.asking);
    let outcomes = join_all(Vec::from_iter(steps.iter().map(ask))).await;
    let mut obstacle = None;
    for (step, outcome) in steps.iter_mut().zip(outcomes) {
        let is_lost = matches!(outcome, Outcome::Lost);
        step.fate = match outcome.or_refusal(&target.node) {
            Ok(reply) => Fate::Ran(reply),
            Err(refusal) => {
                obstacle.get_or_insert(refusal);
                if is_lost { Fate::Lost(target.node.index) } else { Fate::NotRun }
            }
        };
    }
    match obstacle {
        Some(refusal) => retry.absorb(refusal).await,
        None => Ok(()),
    }
}

async fn send_alone(
    socket: &Socket,
    context: &Context,
    retry: &mut Retry,
    step: &mut Step,
) -> Result<(), Failure> {
    let reply = match step.fate {
        Fate::Rejected(_) => return Ok(()),
        Fate::Lost(node) => {
            let reply = send_suspect(context, retry, node, &step.call).await;
            if reply.as_ref().map_or(true, |reply| reply.as_ref().is_some_and(Reply::is_error)) {
                socket.note_heavy();
            }
            reply?
        }
        _ => None,
    };
    step.fate = Fate::Ran(match reply {
        Some(reply) => reply,
        None if is_exec(step.call.command) => {
            execute::transaction::run_whole(context, &step.call).await
        }
        None => execute::run(context, &step.call, None).await,
    });
    Ok(())
}

/// Repeats a read that may have ended its link. A redirect, or a script that the node lacks, gives
/// `None`, and is for the usual way to deal with.
async fn send_suspect(
    context: &Context,
    retry: &mut Retry,
    node: usize,
    call: &Call,
) -> Result<Option<Reply>, Failure> {
    retry.suspicion = context.cluster().node(node).map(|it| Suspicion::at(&it)).unwrap_or_default();
    loop {
        let target = retry.target().await?;
        match retry.attempt(&target, &Query::from(call), false).await? {
            Err(refusal) if matches!(refusal.reason, Reason::Unavailable(_)) => {
                retry.absorb(refusal).await?
            }
            result => {
                return Ok(result
                    .ok()
                    .filter(|it| !claims_not_to_have_run(call.command, it.raw())));
            }
        }
    }
}

/// The memory for a reply that was shed, held until it has been passed on.
#[derive(Default)]
struct Room<'a> {
    reservation: Option<execute::Reservation>,
    side_lane: Option<MutexGuard<'a, ()>>,
    overdraft: Option<MutexGuard<'a, ()>>,
}

impl<'a> Room<'a> {
    /// Waits until the client has read what came before the step, and its reply will fit.
    async fn make(&mut self, socket: &'a Socket, step: &mut Step) {
        self.reservation = None;
        if self.side_lane.is_some() || matches!(step.fate, Fate::Shed(_)) {
            until_read(socket).await;
            self.side_lane = None;
        }
        let Fate::Shed(bytes) = step.fate else { return };
        let (requests, replies) = socket.pipeline(|it| (it.request_bytes(), it.reply_bytes()));
        self.overdraft.take_if(|_| replies == 0);
        // The requests and replies behind this one are freed only when it has come.
        let must_finish = requests + replies + socket.usage.input.get() >= GRAIN;
        // A part would stay in memory after the lane has been given to the next.
        let is_whole = socket.pipeline(|it| it.label(step.ticket)).part == 0;
        // Closing the socket wakes the connection's task.
        let killed = poll_fn(|_| if socket.is_killed() { Poll::Ready(()) } else { Poll::Pending });
        let budget = socket.worker.budget();
        if self.overdraft.is_none() && bytes >= STEP {
            tokio::select! {
                biased;
                () = killed => step.fate = Fate::Rejected(Reply::OK),
                room = budget.reserve(bytes) => self.reservation = Some(room),
                Some(turn) = budget.side_lane(bytes), if is_whole => self.side_lane = Some(turn),
                turn = budget.overdraft(), if must_finish => self.overdraft = Some(turn),
            }
        }
        step.began = socket.worker.now();
    }
}

async fn until_read(socket: &Socket) {
    // Only a write that the socket does not take in full has the connection's task woken.
    let has_room = || socket.wire.unsent() < GRAIN || socket.wire.flush();
    poll_fn(|_| if has_room() { Poll::Ready(()) } else { Poll::Pending }).await;
    socket.account();
}
