//! A client's task: reads requests, dispatches them, and stops reading when it must.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::budget::GRAIN;
use super::dispatch::{Flow, Lane, Operation};
use super::sweep::Reason;
use super::unknown::is_http_request_line;
use super::{Client, Life};
use crate::cluster::Waited;
use crate::execute::Snapshot;
use crate::net::{Inbox, LARGE, Piece, TURN_BYTES};
use crate::resp::{Limits, Parsed, ProtocolError, Reply, Request, RequestBuf, RequestParser};

/// The work of one turn, in plain requests. A client with more to do lets the others go first.
const TURN: u32 = 1024;
const OPERATION_WORK: u32 = 16;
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

pub struct Connection {
    client: Rc<Client>,
    inbox: Inbox,
    parser: RequestParser,
    /// The least length of the request that the inbox starts with.
    needed: usize,
    has_ended: bool,
    /// What is left of this turn.
    work_left: u32,
    parked: Option<Box<RequestBuf>>,
    /// With whether it has been started.
    operation: Option<(Operation, bool)>,
    recovery: Option<LocalBoxFuture<'static, ()>>,
}

impl Connection {
    pub fn new(client: Rc<Client>) -> Self {
        Self {
            client,
            inbox: Inbox::default(),
            parser: RequestParser::default(),
            needed: 0,
            has_ended: false,
            work_left: TURN,
            parked: None,
            operation: None,
            recovery: None,
        }
    }

    /// Ready when the connection is over and all that it began has ended.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.client.wire.resume();
        self.work_left = TURN;
        let result = self.serve(&self.client.worker.snapshot(), cx);
        self.inbox.release(self.client.wire.reactor());
        self.parser.shrink();
        self.client.set_unread_input(self.inbox.unread().len());
        result
    }

    #[inline(always)]
    fn serve(&mut self, snapshot: &Snapshot, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let stall = self.advance(snapshot, cx);
            let client = &*self.client;
            if stall == Stall::Turn {
                client.wire.reactor().wake_next_turn(cx.waker());
                return Poll::Pending;
            }
            if self.has_ended && (stall == Stall::Input || client.blocked.borrow().is_some()) {
                client.close_after_replies();
            }
            if client.life.get() != Life::Open {
                return self.poll_close();
            }
            let allowance = if self.has_ended { 0 } else { self.may_read(stall, snapshot) };
            if allowance == 0 {
                return Poll::Pending;
            }
            match self.inbox.poll_fill(&client.wire, cx, self.needed, allowance) {
                Poll::Ready(Ok(0) | Err(_)) => self.has_ended = true,
                Poll::Ready(Ok(length)) => {
                    self.work_left =
                        self.work_left.saturating_sub((length / BYTES_PER_REQUEST) as u32);
                    client.activity.note_input(length, client.worker.now());
                    client.wire.reactor().pacer.note_client_read();
                }
                Poll::Pending => {
                    if client.worker.is_draining() {
                        self.close_if_idle();
                    }
                    return Poll::Pending;
                }
            }
        }
    }

    /// Does all that can be done without more input.
    #[inline(always)]
    fn advance(&mut self, snapshot: &Snapshot, cx: &mut Context<'_>) -> Stall {
        loop {
            if (self.recovery.is_some() || self.operation.is_some() || self.parked.is_some())
                && let Some(stall) = self.advance_slow_work(cx)
            {
                return stall;
            }
            let begins_batch = self.client.pipeline.borrow().order.is_empty();
            let stall = self.dispatch_buffered(snapshot);
            let mut pipeline = self.client.pipeline.borrow_mut();
            if begins_batch {
                pipeline.order.end_batch();
            }
            if pipeline.is_ripe_for_recovery() {
                self.recovery = Some(self.client.clone().recover().boxed_local());
            } else if let Some(stall) = stall {
                return stall;
            }
        }
    }

    /// Returns `None` when recovery and the operation have ended, and a parked request may go.
    fn advance_slow_work(&mut self, cx: &mut Context<'_>) -> Option<Stall> {
        let client = &self.client;
        if self.recovery.is_none() && client.pipeline.borrow().is_ripe_for_recovery() {
            self.recovery = Some(client.clone().recover().boxed_local());
        }
        if self.recovery.as_mut().is_some_and(|recovery| recovery.poll_unpin(cx).is_pending()) {
            // It may wait for the client to make room.
            return Some(if client.wire.unsent() >= GRAIN {
                Stall::Client
            } else {
                Stall::Cluster
            });
        }
        self.recovery = None;
        let is_started = self.operation.as_ref().is_some_and(|(_, is_started)| *is_started);
        if !is_started && !client.pipeline.borrow().order.is_empty() {
            client.pipeline.borrow_mut().await_drain();
            return Some(Stall::Cluster);
        }
        let (operation, is_started) = self.operation.as_mut()?;
        if !std::mem::replace(is_started, true) {
            let work = std::mem::replace(operation, std::future::ready(None).boxed_local());
            *operation =
                Waited::scope(client.since(client.activity.last_read.get()), work).boxed_local();
            self.work_left = self.work_left.saturating_sub(OPERATION_WORK);
        }
        match operation.poll_unpin(cx) {
            Poll::Ready(again) => (self.operation, self.parked) = (None, again.map(Box::new)),
            Poll::Pending if client.blocked.borrow().is_some() => return Some(Stall::Client),
            Poll::Pending => return Some(Stall::Cluster),
        }
        None
    }

    /// Dispatches whole requests from the inbox. Returns `None` if one has led to slow work.
    #[inline(always)]
    fn dispatch_buffered(&mut self, snapshot: &Snapshot) -> Option<Stall> {
        let client = &self.client;
        if client.life.get() != Life::Open {
            self.parked = None;
            return Some(Stall::Input);
        }
        if self.work_left == 0 {
            return Some(Stall::Turn);
        }
        if self.inbox.unread().len() < self.needed.max(1) && self.parked.is_none() {
            return Some(Stall::Input);
        }
        let generation = client.worker.executor.cluster.generation();
        if !client.pipeline.borrow_mut().adopt_routes(generation) {
            client.pipeline.borrow_mut().await_drain();
            return Some(Stall::Cluster);
        }
        let is_authenticated = client.session.borrow().is_authenticated;
        let limits = if is_authenticated { &snapshot.limits } else { &Limits::UNAUTHENTICATED };
        let output_limit = client.output_limit(snapshot);
        if client.activity.awaits_reader.take() {
            client.activity.last_read.set(client.worker.now());
        }
        let is_monitored = client.worker.clients.monitors.are_listening();
        let dispatch = |request: Request<'_>| {
            let lane = if is_monitored { Lane::General } else { client.mode.get().lane };
            client.dispatch(snapshot, request, lane)
        };
        let mut owned = self.parked.take();
        loop {
            if let Some(request) = owned.take() {
                client.usage.current.set(0);
                match dispatch_owned(&dispatch, &request) {
                    Flow::Next => continue,
                    Flow::Park => {
                        client.usage.current.set(request.raw().len());
                        self.parked = Some(request);
                    }
                    Flow::Run(operation) => self.operation = Some((operation, false)),
                }
                return None;
            }
            if self.inbox.unread().is_empty() || client.life.get() != Life::Open {
                return Some(Stall::Input);
            }
            if let Some(stall) = client.lacks_room(output_limit) {
                return Some(stall);
            }
            let Some(work_left) = self.work_left.checked_sub(1) else { return Some(Stall::Turn) };
            (self.needed, self.work_left) = (0, work_left);
            match self.parser.parse(self.inbox.unread(), limits) {
                Ok(Parsed::Request(length)) if length < LARGE => {
                    let request = self.parser.request(&self.inbox.unread()[..length]);
                    match dispatch(request) {
                        Flow::Next => {
                            self.inbox.consume(length);
                            continue;
                        }
                        Flow::Park => self.parked = Some(Box::new(request.to_buf())),
                        Flow::Run(operation) => self.operation = Some((operation, false)),
                    }
                    self.inbox.consume(length);
                    return None;
                }
                Ok(Parsed::Request(length)) => {
                    client.pipeline.borrow_mut().links.note_heavy(client.worker.now());
                    owned = Some(Box::new(self.parser.request_buf(self.inbox.take(length))));
                }
                Ok(Parsed::Inline(_, request)) if is_http_request_line(request.view()) => {
                    client.drop_for(Reason::Http);
                }
                Ok(Parsed::Inline(length, request)) => {
                    self.inbox.consume(length);
                    owned = Some(request);
                }
                Ok(Parsed::Blank(length)) => self.inbox.consume(length),
                Ok(Parsed::Partial(needed)) => {
                    self.needed = needed;
                    return Some(Stall::Input);
                }
                Err(error) => {
                    client.refuse_frame(error);
                    return Some(Stall::Input);
                }
            }
        }
    }

    /// How many bytes may be read now.
    #[inline]
    fn may_read(&self, stall: Stall, snapshot: &Snapshot) -> usize {
        let (client, unread) = (&self.client, self.inbox.unread().len());
        if stall == Stall::Cluster {
            return 0;
        } else if unread < GRAIN {
            return client.input_allowance(unread, stall == Stall::Input);
        }
        let is_authenticated = client.session.borrow().is_authenticated;
        let limit = if is_authenticated { snapshot.settings.clients.query_limit } else { GRAIN };
        if stall == Stall::Client && unread >= limit {
            // Its leaving would go unnoticed, and data would be popped for it.
            if client.blocked.borrow().is_some() {
                client.drop_for(Reason::QueryLimit);
            }
            return 0;
        }
        client.input_allowance(unread, stall == Stall::Input)
    }

    fn close_if_idle(&self) {
        let client = &self.client;
        let is_between_requests = self.inbox.unread().is_empty() && self.operation.is_none();
        if is_between_requests && !client.in_multi() && !client.is_watching() {
            if client.pipeline.borrow().order.is_empty() {
                client.close_after_replies();
            } else {
                client.pipeline.borrow_mut().await_drain();
            }
        }
    }

    fn poll_close(&mut self) -> Poll<()> {
        let mut pipeline = self.client.pipeline.borrow_mut();
        pipeline.await_drain();
        let is_busy =
            self.operation.is_some() || self.recovery.is_some() || !pipeline.order.is_empty();
        if is_busy || !self.client.wire.flush() { Poll::Pending } else { Poll::Ready(()) }
    }
}

/// Keeps a second copy of the inlined request path out of the loop.
#[inline(never)]
fn dispatch_owned<T>(dispatch: &impl Fn(Request<'_>) -> T, request: &RequestBuf) -> T {
    dispatch(request.view())
}

impl Client {
    #[inline(always)]
    fn lacks_room(&self, output_limit: usize) -> Option<Stall> {
        let mut pipeline = self.pipeline.borrow_mut();
        let is_backed_up = || self.wire.unsent() + pipeline.order.held_bytes() >= output_limit;
        // Writing now tells a full socket, which will wake the task, from one not yet tried.
        if is_backed_up() && (!self.wire.flush() || is_backed_up()) {
            pipeline.wake_below = pipeline.order.len();
            // The wait for the client to read does not count against `cluster.hold`.
            self.activity.awaits_reader.set(true);
            return Some(Stall::Client);
        }
        if !pipeline.has_room() && !self.may_change_more_subscriptions() {
            pipeline.await_room();
            return Some(Stall::Cluster);
        }
        None
    }

    /// The time that has passed since a moment on the worker's clock.
    pub(super) fn since(&self, moment: u64) -> Duration {
        Duration::from_micros(self.worker.now().saturating_sub(moment))
    }

    #[cold]
    fn refuse_frame(&self, error: ProtocolError) {
        let reply = Reply::error(format!("ERR Protocol error: {error}"));
        self.worker.clients.count_drop(Reason::Protocol);
        self.pipeline.borrow_mut().order.append(Piece::of(reply.raw()), &self.wire);
        self.close_after_replies();
    }
}
