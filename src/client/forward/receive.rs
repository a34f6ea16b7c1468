//! What becomes of a forwarded request: its reply takes its place, or it is set aside.
//!
//! The size of a reply is unknown until it arrives. One that finds no room in the memory budget is
//! *shed*: it is thrown away, and its read is repeated when there is room.

use std::rc::Rc;

use crate::client::ordering::{Fate, Label, Progress, Ticket, Unsettled};
use crate::client::socket::{GRAIN, STEP, Socket};
use crate::client::state::Client;
use crate::client::worker::Worker;
use crate::cluster::{Delivery, Node, Outcome, Receiver, Target};
use crate::command::{Call, Command, KeyLayout, Kind, sort_options};
use crate::execute::scripts::{self, Finding};
use crate::execute::{self, Finished, Pressure, Ran};
use crate::hotkeys::LARGE_REPLY;
use crate::net::{Piece, ShortReplies};
use crate::resp::{Reply, RequestBuf};

impl Receiver for Client {
    fn is_script(&self, ticket: Ticket) -> bool {
        let command = self.socket.pipeline(|it| it.label(ticket)).command;
        command.is_some_and(|command| matches!(command.kind, Kind::Script(_)))
    }

    fn may_be_passed(&self) -> bool {
        true
    }

    fn note_round_trip(&self, micros: u64) {
        self.socket.pipeline(|it| it.note_round_trip(micros));
    }

    fn receive_short(&self, replies: &mut ShortReplies<'_>, micros: u64, node: &Node) {
        let (socket, worker) = (&*self.socket, self.worker());
        // Hot keys are told of each request.
        if worker.executor.spreads_hot_keys {
            return;
        }
        let (mut tally, mut has_written) = (Tally::default(), false);
        replies.take_while(
            #[inline(always)]
            |ticket, request, reply| {
                let label = socket.pipeline(|it| it.label(ticket));
                if reply.len() >= STEP
                    || label.needs_amending && may_change(self, label, request, reply)
                {
                    return false;
                }
                let Some(progress) = socket.try_fill(ticket, request.len(), reply) else {
                    return false;
                };
                has_written |= label.is_write;
                match (progress, label.command) {
                    (Progress::Answered { has_failed: false }, Some(command)) => {
                        tally.add(command, worker, micros);
                        if worker.slowlog.admits(micros) {
                            log_slow(self, request, micros);
                        }
                    }
                    (Progress::Answered { has_failed }, Some(command)) => {
                        count(self, command, request, reply, has_failed, micros);
                    }
                    _ => {}
                }
                true
            },
        );
        tally.record(worker, micros);
        // Nothing this short is written before the turn ends, so WAIT still knows of it in time.
        if has_written {
            self.writes.note(node);
        }
        socket.write_ready();
    }

    fn receive(self: Rc<Self>, ticket: Ticket, delivery: Delivery<'_>) {
        let (socket, request) = (&self.socket, &*delivery.request);
        let label = socket.pipeline(|it| it.label(ticket));
        match delivery.outcome {
            Outcome::Replied(reply)
                if !is_in_doubt(label, &reply)
                    && (reply.len() < STEP || !must_shed(socket, ticket, reply.len()))
                    && socket.pipeline(|it| it.accept_reply(ticket, request.len())) =>
            {
                self.after_running(finished(label, request, Ran::On(delivery.node)));
                pass_on(&self, label, ticket, request, reply, delivery.micros);
            }
            _ => receive_irregular(&self, label, ticket, delivery),
        }
    }
}

/// Most replies about keys with stored names hold no name.
#[inline(never)]
fn may_change(client: &Client, label: Label, request: &[u8], reply: &[u8]) -> bool {
    let command = label.command.filter(|it| matches!(it.kind, Kind::Keyed));
    command.is_none_or(|it| execute::amend(&client.sent_with(), it, request, reply).is_some())
}

/// Successes of one command in a row, which took equally long.
#[derive(Default)]
struct Tally {
    command: Option<&'static Command>,
    count: u64,
}

impl Tally {
    #[inline(always)]
    fn add(&mut self, command: &'static Command, worker: &Worker, micros: u64) {
        if !self.command.is_some_and(|it| std::ptr::eq(it, command)) {
            std::mem::replace(self, Self { command: Some(command), count: 0 })
                .record(worker, micros);
        }
        self.count += 1;
    }

    #[inline(always)]
    fn record(self, worker: &Worker, micros: u64) {
        if let Some(command) = self.command {
            worker.timing(command).record_many(micros, self.count);
        }
    }
}

#[inline]
pub fn finished<'a>(label: Label, request: &'a [u8], ran: Ran<'a>) -> Finished<'a> {
    Finished::Forwarded { slot: label.slot, is_write: label.is_write, request, ran }
}

/// Gives a request its final reply. `request` is empty if it is no longer at hand.
pub fn answer(client: &Client, ticket: Ticket, request: &[u8], reply: &Reply, micros: u64) {
    let label = client.socket.pipeline(|it| it.label(ticket));
    pass_on(client, label, ticket, request, Piece::of(reply.raw()), micros);
}

#[inline(always)]
fn pass_on(
    client: &Client,
    label: Label,
    ticket: Ticket,
    request: &[u8],
    reply: Piece<'_>,
    micros: u64,
) {
    let Some(command) = label.command else { return };
    let amend = || execute::amend(&client.sent_with(), command, request, &reply);
    let amended = label.needs_amending.then(amend).flatten();
    let reply = amended.as_ref().map_or(reply, |amended| Piece::of(amended.raw()));
    if let Progress::Answered { has_failed } = client.socket.fill(ticket, reply) {
        count(client, command, request, &reply, has_failed, micros);
    }
    if reply.len() >= STEP {
        note_large_reply(client, request, reply.len());
    }
}

#[inline]
fn count(
    client: &Client,
    command: &Command,
    request: &[u8],
    reply: &[u8],
    has_failed: bool,
    micros: u64,
) {
    let worker = client.worker();
    worker.timing(command).record(micros, has_failed);
    if has_failed {
        worker.note_error(reply);
    }
    match command.kind {
        _ if !worker.slowlog.admits(micros) => {}
        Kind::Local(_) => client.log_slow(command, [&b"EXEC"[..]].into_iter(), micros),
        _ => log_slow(client, request, micros),
    }
}

#[inline(never)]
fn note_large_reply(client: &Client, request: &[u8], bytes: usize) {
    if bytes >= GRAIN {
        client.socket.note_heavy();
    }
    if bytes >= LARGE_REPLY {
        let context = client.sent_with();
        context.executor.parse_again(request, |request| {
            let (command, mut keys) = (context.commands().find(request), Vec::new());
            command.inspect(|command| command.find_keys(request, &mut keys));
            if let [key] = keys[..] {
                context.executor.hot_keys.observe_large_reply(request.arg(key.index), bytes);
            }
        });
    }
    client.socket.account_for_reply(bytes);
}

/// Only the prepared request is at hand by now, so its keys get their own names back.
#[cold]
fn log_slow(client: &Client, encoded: &[u8], micros: u64) {
    let Some(call) = decode(client, Piece::Small(encoded)) else { return };
    let (context, command): (_, &Command) = (client.sent_with(), call.command);
    let call = scripts::without_prelude(&context, &call).unwrap_or(call);
    let mut args: Vec<_> = call.view().args().collect();
    let is_sort = matches!(command.keys, KeyLayout::Sort);
    let patterns = if is_sort { sort_options(call.view()).patterns } else { Vec::new() };
    for index in call.key_positions.iter().map(|key| key.index).chain(patterns) {
        args[index] = context.names().original(args[index]).map_or(b"", |(_, name)| name);
    }
    client.log_slow(command, args.into_iter(), micros);
}

fn decode(client: &Client, request: Piece<'_>) -> Option<Call> {
    let request = RequestBuf::decode(request.to_bytes())?;
    Some(Call::new(client.sent_with().commands().find(request.view())?, request))
}

#[inline(never)]
fn must_shed(socket: &Socket, ticket: Ticket, bytes: usize) -> bool {
    let unread = socket.unread_output();
    if unread + bytes < GRAIN || socket.pipeline(|it| it.label(ticket).is_write) {
        return false;
    }
    socket.account();
    let lacks_room = match socket.worker.budget().pressure() {
        Pressure::None => false,
        Pressure::Over => unread >= GRAIN,
        Pressure::High | Pressure::Critical => true,
    };
    lacks_room && socket.pipeline(|it| it.may_shed(ticket))
}

/// The outcomes that need recovery's attention, which include a reply behind a refusal.
#[cold]
fn receive_irregular(client: &Rc<Client>, label: Label, ticket: Ticket, delivery: Delivery<'_>) {
    let (socket, Delivery { outcome, request, micros, node }) = (&client.socket, delivery);
    let fate = match outcome {
        Outcome::Replied(reply)
            if reply.len() >= STEP && must_shed(socket, ticket, reply.len()) =>
        {
            Fate::Shed(reply.len())
        }
        Outcome::Replied(reply) => {
            let reply = Reply::from_raw(reply.to_bytes());
            if label.is_write {
                client.writes.note(node);
            }
            if is_in_doubt(label, reply.raw())
                && let Some(call) = decode(client, request)
            {
                return verify(
                    client,
                    ticket,
                    Target { node: node.clone(), asking: false },
                    call,
                    reply,
                    micros,
                );
            }
            Fate::Ran(reply)
        }
        Outcome::Refused(refusal) => Fate::after(&refusal.reason),
        Outcome::Lost => Fate::Lost(node.index),
    };
    set_aside(socket, ticket, request, fate, micros);
    socket.account();
}

/// A script's reply can say that it did not run, though it did.
#[inline]
fn is_in_doubt(label: Label, reply: &[u8]) -> bool {
    label.needs_amending
        && label.command.is_some_and(|it| scripts::claims_not_to_have_run(it, reply))
}

fn verify(client: &Client, ticket: Ticket, target: Target, call: Call, reply: Reply, micros: u64) {
    let (socket, context) = (client.socket.clone(), client.sent_with().clone());
    let sent_at = socket.worker.now().saturating_sub(micros);
    socket.pipeline(|it| it.doubt(ticket));
    tokio::task::spawn_local(async move {
        let fate = match scripts::verify(&context, &target, &call, reply).await {
            Finding::Ran(reply) => Fate::Ran(reply),
            Finding::Missing(reply) => Fate::LacksScript(reply),
            Finding::Refused(refusal) => Fate::after(&refusal.reason),
        };
        set_aside(
            &socket,
            ticket,
            Piece::Large(call.request.raw()),
            fate,
            socket.worker.now() - sent_at,
        );
    });
}

/// Leaves a request that was sent `micros` ago to recovery.
#[cold]
pub fn set_aside(socket: &Socket, ticket: Ticket, request: Piece<'_>, fate: Fate, micros: u64) {
    let began = socket.worker.now().saturating_sub(micros).min(socket.activity.last_read.get());
    socket.pipeline(|it| {
        it.set_aside(Unsettled { ticket, request: request.to_bytes(), fate, began })
    });
    if socket.pipeline(|it| it.take_wake()) {
        socket.task.wake_by_ref();
    }
}
