//! A client's task: reads requests, dispatches them, and stops reading when it must.

use std::rc::Rc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::commands::is_http_request_line;
use super::dispatch::{Dispatcher, Flow, Work};
use super::registry::Registry;
use super::socket::{GRAIN, Socket};
use super::state::Client;
use super::worker::DropReason;
use super::{forward, intake};
use crate::cluster::Waited;
use crate::net::{Inbox, LARGE, Piece, TURN_BYTES};
use crate::resp::{
    Limits, Parsed, ProtocolError, Reply, Request, RequestBuf, RequestParser, ShortRequests,
};

/// The work of one turn, in plain requests. A client with more to do lets the others go first.
const TURN: u16 = 1024;
const OPERATION_WORK: u16 = 16;
/// So a long pipeline of transactions goes out in parts, and the nodes need not wait for the last.
const TRANSACTION_WORK: u16 = 48;
/// So many bytes of input count as one request.
const BYTES_PER_REQUEST: usize = TURN_BYTES / TURN as usize;

/// Why no further request can be dispatched.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stall {
    /// None has arrived in full.
    Input,
    /// The cluster has yet to answer. That ends by itself, so the socket can wait.
    Cluster,
    /// A command waits for data, or the client has not read its replies. It may not read before it
    /// has written everything, and its leaving must be noticed, so reading goes on.
    Client,
    /// It has had its turn.
    Turn,
}

/// What a request has led to, if not to the next one.
enum SlowWork {
    Parked(Box<RequestBuf>),
    Operation(Work),
}

/// Every idle client has one in its task, whose size is rounded up to 128 bytes.
pub struct Connection {
    client: Rc<Client>,
    registry: Rc<Registry>,
    inbox: Inbox,
    /// Present while it has seen part of a request, and until the turn ends.
    parser: Option<Box<RequestParser>>,
    /// The least length of the request that the inbox starts with.
    needed: u32,
    has_ended: bool,
    /// What is left of this turn.
    work_left: u16,
    parked: Option<Box<RequestBuf>>,
    operation: Option<Work>,
    is_operation_started: bool,
    recovery: Option<LocalBoxFuture<'static, ()>>,
}

impl Connection {
    pub fn new(client: Rc<Client>, registry: Rc<Registry>) -> Self {
        Self {
            client,
            registry,
            inbox: Inbox::default(),
            parser: None,
            needed: 0,
            has_ended: false,
            work_left: TURN,
            parked: None,
            operation: None,
            is_operation_started: false,
            recovery: None,
        }
    }

    /// Ready when the connection is over and all that it began has ended.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.client.socket.wire.resume();
        self.work_left = TURN;
        let result = self.serve(cx);
        self.inbox.release(self.client.socket.wire.reactor());
        self.parser.take_if(|parser| !parser.is_suspended());
        intake::set_unread(&self.client.socket, self.inbox.unread().len());
        result
    }

    /// Gives up all that the client holds, once [`Self::poll`] is ready.
    pub fn release(&self) {
        let (socket, worker) = (&self.client.socket, self.client.worker());
        self.client.release();
        socket.kill();
        socket.usage.charge(worker, 0);
        socket.usage.give_up_privilege(worker);
        self.registry.remove(socket.id);
        worker.has_spike.set(true);
    }

    #[inline(always)]
    fn serve(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let stall = self.advance(cx);
            let socket = &*self.client.socket;
            if stall == Stall::Turn {
                socket.wire.reactor().wake_next_turn(cx.waker());
                return Poll::Pending;
            }
            if self.has_ended && (stall == Stall::Input || socket.is_blocked()) {
                socket.close_after_replies();
            }
            if !socket.is_open() {
                return self.poll_close();
            }
            let allowance = if self.has_ended { 0 } else { self.may_read(stall) };
            if allowance == 0 {
                return Poll::Pending;
            }
            match self.inbox.poll_fill(&socket.wire, cx, self.needed as usize, allowance) {
                Poll::Ready(Ok(0) | Err(_)) => self.has_ended = true,
                Poll::Ready(Ok(length)) => {
                    self.work_left =
                        self.work_left.saturating_sub((length / BYTES_PER_REQUEST) as u16);
                    socket.activity.note_input(length, socket.worker.now());
                    socket.wire.reactor().pacer.note_client_read();
                }
                Poll::Pending => {
                    if socket.worker.is_draining.get() {
                        self.close_if_idle();
                    }
                    return Poll::Pending;
                }
            }
        }
    }

    /// Does all that can be done without more input.
    #[inline(always)]
    fn advance(&mut self, cx: &mut Context<'_>) -> Stall {
        loop {
            forward::release_messages(&self.client);
            if (self.recovery.is_some() || self.operation.is_some() || self.parked.is_some())
                && let Some(stall) = self.advance_slow_work(cx)
            {
                return stall;
            }
            let begins_batch = self.client.socket.pipeline(|it| it.is_empty());
            let stall = self.dispatch_buffered();
            forward::release_messages(&self.client);
            if begins_batch {
                self.client.socket.pipeline(|it| it.end_batch());
            }
            if !self.begin_recovery_if_ripe()
                && let Some(stall) = stall
            {
                return stall;
            }
        }
    }

    #[inline]
    fn begin_recovery_if_ripe(&mut self) -> bool {
        let is_ripe = self.client.socket.pipeline(|it| it.is_ripe_for_recovery());
        if is_ripe {
            self.recovery = Some(forward::recover(self.client.clone()).boxed_local());
        }
        is_ripe
    }

    /// Returns `None` when recovery and the operation have ended, and a parked request may go.
    fn advance_slow_work(&mut self, cx: &mut Context<'_>) -> Option<Stall> {
        if self.recovery.is_none() {
            self.begin_recovery_if_ripe();
        }
        let socket = &self.client.socket;
        if self.recovery.as_mut().is_some_and(|recovery| recovery.poll_unpin(cx).is_pending()) {
            // It may wait for the client to make room.
            return Some(if socket.wire.unsent() >= GRAIN {
                Stall::Client
            } else {
                Stall::Cluster
            });
        }
        self.recovery = None;
        if !self.is_operation_started && !socket.pipeline(|it| it.await_drain()) {
            return Some(Stall::Cluster);
        }
        let operation = self.operation.as_mut()?;
        if !std::mem::replace(&mut self.is_operation_started, true) {
            let work = std::mem::replace(operation, std::future::ready(None).boxed_local());
            *operation = Waited::scope(socket.worker.since(socket.activity.last_read.get()), work)
                .boxed_local();
            self.work_left = self.work_left.saturating_sub(OPERATION_WORK);
        }
        match operation.poll_unpin(cx) {
            Poll::Ready(again) => {
                (self.operation, self.is_operation_started) = (None, false);
                self.parked = again.map(Box::new);
            }
            Poll::Pending if socket.is_blocked() => return Some(Stall::Client),
            Poll::Pending => return Some(Stall::Cluster),
        }
        None
    }

    /// Dispatches whole requests from the inbox. Returns `None` if one has led to slow work.
    #[inline(always)]
    fn dispatch_buffered(&mut self) -> Option<Stall> {
        let (client, socket) = (&self.client, &*self.client.socket);
        if !socket.is_open() {
            self.parked = None;
            return Some(Stall::Input);
        }
        if self.work_left == 0 {
            return Some(Stall::Turn);
        }
        if self.inbox.unread().len() < self.needed.max(1) as usize && self.parked.is_none() {
            return Some(Stall::Input);
        }
        let generation = socket.worker.executor.cluster.generation();
        if !socket.pipeline(|it| it.takes_requests(generation) || it.await_drain()) {
            return Some(Stall::Cluster);
        }
        client.renew_context();
        let context = client.sent_with();
        let (limits, output_limit) = match client.session.is_authenticated() {
            true => (&context.snapshot.limits, context.settings().clients.buffer_limit.max(1)),
            false => (&Limits::UNAUTHENTICATED, GRAIN),
        };
        let output_limit = intake::output_limit(socket, output_limit);
        if socket.activity.awaits_reader.take() {
            socket.activity.last_read.set(socket.worker.now());
        }
        let mut dispatcher = Dispatcher::new(client, &self.registry, &context);
        let mut owned = self.parked.take();
        loop {
            if let Some(request) = owned.take() {
                socket.usage.current.set(0);
                match dispatch_any(&mut dispatcher, request.view()) {
                    Flow::Next | Flow::NextAfterTransaction => continue,
                    Flow::Park => {
                        socket.usage.current.set(request.raw().len());
                        self.parked = Some(request);
                    }
                    Flow::Run(operation) => self.operation = Some(operation),
                }
                return None;
            }
            if !self.parser.as_ref().is_some_and(|parser| parser.is_suspended()) {
                let (unread, work_left) = (self.inbox.unread(), &mut self.work_left);
                let (length, slow_work) = dispatch_short(
                    &mut dispatcher,
                    socket,
                    unread,
                    limits,
                    output_limit,
                    work_left,
                );
                if length > 0 {
                    self.inbox.consume(length);
                    self.needed = 0;
                }
                if let Some(slow_work) = slow_work {
                    match slow_work {
                        SlowWork::Parked(request) => self.parked = Some(request),
                        SlowWork::Operation(work) => self.operation = Some(work),
                    }
                    return None;
                }
            }
            if self.inbox.unread().is_empty() || !socket.is_open() {
                return Some(Stall::Input);
            }
            if let Some(stall) = lacks_room(client, socket, output_limit) {
                return Some(stall);
            }
            let Some(work_left) = self.work_left.checked_sub(1) else { return Some(Stall::Turn) };
            (self.needed, self.work_left) = (0, work_left);
            let parser = self.parser.get_or_insert_default();
            match parser.parse(self.inbox.unread(), limits) {
                Ok(Parsed::Request(length)) if length < LARGE => {
                    let request = parser.request(&self.inbox.unread()[..length]);
                    match dispatch_any(&mut dispatcher, request) {
                        Flow::Next | Flow::NextAfterTransaction => {
                            self.inbox.consume(length);
                            continue;
                        }
                        Flow::Park => self.parked = Some(Box::new(request.to_buf())),
                        Flow::Run(operation) => self.operation = Some(operation),
                    }
                    self.inbox.consume(length);
                    return None;
                }
                Ok(Parsed::Request(length)) => {
                    socket.note_heavy();
                    owned = Some(Box::new(parser.request_buf(self.inbox.take(length))));
                }
                Ok(Parsed::Inline(_, request)) if is_http_request_line(request.view()) => {
                    socket.drop_for(DropReason::Http);
                }
                Ok(Parsed::Inline(length, request)) => {
                    self.inbox.consume(length);
                    owned = Some(request);
                }
                Ok(Parsed::Blank(length)) => self.inbox.consume(length),
                Ok(Parsed::Partial(needed)) => {
                    self.needed = needed.try_into().unwrap_or(u32::MAX);
                    return Some(Stall::Input);
                }
                Err(error) => {
                    refuse_frame(socket, error);
                    return Some(Stall::Input);
                }
            }
        }
    }

    /// How many bytes may be read now.
    #[inline]
    fn may_read(&self, stall: Stall) -> usize {
        let (socket, unread) = (&self.client.socket, self.inbox.unread().len());
        if stall == Stall::Cluster {
            return 0;
        }
        let limit = || match self.client.session.is_authenticated() {
            true => socket.worker.executor.snapshot().settings.clients.query_limit.max(GRAIN),
            false => GRAIN,
        };
        if stall == Stall::Client && unread >= limit() {
            // Its leaving would go unnoticed, and data would be popped for it.
            if socket.is_blocked() {
                socket.drop_for(DropReason::QueryLimit);
            }
            return 0;
        }
        intake::allowance(socket, unread, stall == Stall::Input)
    }

    fn close_if_idle(&self) {
        let Client { socket, transaction, .. } = &*self.client;
        let is_between_requests = self.inbox.unread().is_empty() && self.operation.is_none();
        if is_between_requests
            && !(transaction.is_open() || transaction.is_watching())
            && socket.pipeline(|it| it.await_drain())
        {
            socket.close_after_replies();
        }
    }

    fn poll_close(&mut self) -> Poll<()> {
        let socket = &self.client.socket;
        let is_drained = socket.pipeline(|it| it.await_drain());
        let is_busy = self.operation.is_some() || self.recovery.is_some() || !is_drained;
        if is_busy || !socket.wire.flush() { Poll::Pending } else { Poll::Ready(()) }
    }
}

/// The loop that most requests take. It stops at anything unusual, and returns how far it came.
#[inline(never)]
fn dispatch_short(
    dispatcher: &mut Dispatcher<'_>,
    socket: &Socket,
    unread: &[u8],
    limits: &Limits,
    output_limit: usize,
    work_left: &mut u16,
) -> (usize, Option<SlowWork>) {
    let (mut requests, mut rest) = (ShortRequests::new(limits, LARGE - 1), unread);
    let (mut slow_work, mut left) = (None, *work_left);
    while !rest.is_empty()
        && left > 0
        && socket.takes_request(output_limit)
        && let Some(request) = requests.find(rest)
    {
        left -= 1;
        rest = &rest[request.raw().len()..];
        slow_work = Some(match dispatcher.dispatch(request) {
            Flow::Next => continue,
            Flow::NextAfterTransaction => {
                left = left.saturating_sub(TRANSACTION_WORK);
                continue;
            }
            Flow::Park => SlowWork::Parked(Box::new(request.to_buf())),
            Flow::Run(operation) => SlowWork::Operation(operation),
        });
        break;
    }
    *work_left = left;
    (unread.len() - rest.len(), slow_work)
}

/// Keeps further copies of the inlined request path out of the program.
#[inline(never)]
fn dispatch_any(dispatcher: &mut Dispatcher<'_>, request: Request<'_>) -> Flow {
    dispatcher.dispatch(request)
}

#[inline(always)]
fn lacks_room(client: &Client, socket: &Socket, output_limit: usize) -> Option<Stall> {
    let is_backed_up = || socket.unread_output() >= output_limit;
    // Writing now tells a full socket, which will wake the task, from one not yet tried.
    if is_backed_up() && (!socket.wire.flush() || is_backed_up()) {
        socket.pipeline(|it| it.await_reply());
        // The wait for the client to read does not count against `cluster.hold`.
        socket.activity.awaits_reader.set(true);
        return Some(Stall::Client);
    }
    if !socket.pipeline(|it| it.has_room()) && !client.subscriber.may_change_more() {
        socket.await_room();
        return Some(Stall::Cluster);
    }
    None
}

#[cold]
fn refuse_frame(socket: &Socket, error: ProtocolError) {
    socket.worker.shared.count_drop(DropReason::Protocol);
    socket.append(Piece::of(Reply::error(format!("ERR Protocol error: {error}")).raw()));
    socket.close_after_replies();
}
