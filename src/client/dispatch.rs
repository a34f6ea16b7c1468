//! Decides how each request is served.

use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::Client;
use super::order::Label;
use super::session::Replies;

use crate::command::{Call, Command, Kind, Local, Wide};
use crate::execute::{
    self, Snapshot,
    fan_out::{self, Split},
    rights, scripts,
};
use crate::keyspace::{Names, is_reserved};
use crate::net::{LARGE, Piece};
use crate::resp::{Reply, Request, RequestBuf};

/// Ends with the request to dispatch again, if it only cleared the way for one.
pub type Operation = LocalBoxFuture<'static, Option<RequestBuf>>;

pub enum Flow {
    /// The request is on its way or answered.
    Next,
    /// Dispatch it again when the earlier ones have been answered.
    Park,
    /// Start this when the earlier requests have been answered, and send nothing until it ends.
    Run(Operation),
}

/// Which shortcuts a client's state allows for commands with one key.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Lane {
    /// They go to the cluster as they are.
    Direct,
    /// Their key may need its stored name.
    Mapped,
    #[default]
    General,
}

impl Client {
    #[inline(always)]
    pub(super) fn dispatch(
        self: &Rc<Self>,
        snapshot: &Snapshot,
        request: Request<'_>,
        lane: Lane,
    ) -> Flow {
        let command = snapshot.allowed.find(request);
        self.last_command.set(command);
        if let Some(command) = command
            && command.is_simple()
            && command.accepts_arg_count(request.arg_count())
            && !is_reserved(request.arg(1))
        {
            if lane == Lane::Direct {
                return self.forward_sole(Label::of(command), request.arg(1), request);
            }
            if lane == Lane::Mapped && request.raw().len() < LARGE / 2 {
                return self.forward_mapped(
                    Label::of(command),
                    &snapshot.settings.keyspace.names,
                    request,
                );
            }
        }
        self.dispatch_other(command, request, lane == Lane::Direct)
    }

    #[inline(never)]
    fn forward_mapped(self: &Rc<Self>, label: Label, names: &Names, request: Request<'_>) -> Flow {
        let key = names.stored(self.session.borrow().db, request.arg(1));
        let (mut encoded, mut flow) = (self.worker.scratch.take(), Flow::Next);
        encoded.clear();
        request.write_with_key(&key, &mut encoded);
        self.worker.executor.parse_again(&encoded, |request| {
            flow = self.forward_sole(Label { needs_amending: true, ..label }, &key, request);
        });
        self.worker.scratch.set(encoded);
        flow
    }

    #[inline(never)]
    fn dispatch_other(
        self: &Rc<Self>,
        command: Option<&'static Command>,
        request: Request<'_>,
        is_direct: bool,
    ) -> Flow {
        let suits =
            |it: &Command| matches!(it.kind, Kind::Local(Local::Subscription(_) | Local::Ping));
        if self.is_changing_subscriptions() && !command.is_some_and(suits) {
            return Flow::Park;
        }
        let replies = self.session.borrow().replies;
        let is_silent = replies != Replies::On;
        let is_denied = command.is_none();
        let Some(command) = command.or_else(|| self.worker.denied_command(request)) else {
            return self.dispatch_unknown(request, is_silent);
        };
        let label = Label { is_silent, ..Label::of(command) };
        let flow = match self.check(command, request, is_denied) {
            Err(error) => self.reject(label, error),
            Ok(()) => {
                let flow = self.route(label, command, request, is_direct);
                if !is_direct && !matches!(flow, Flow::Park) {
                    self.feed_monitors(command, request);
                }
                flow
            }
        };
        if matches!(flow, Flow::Next) {
            self.conclude_tracking(command);
        }
        if !matches!(flow, Flow::Park) {
            self.end_skip();
        }
        flow
    }

    /// CLIENT REPLY SKIP silences one request.
    pub(super) fn end_skip(&self) {
        if self.session.borrow().replies == Replies::SkipNext {
            self.session.borrow_mut().replies = Replies::On;
            self.refresh_mode();
        }
    }

    /// The server's own checks, in its order.
    fn check(&self, command: &Command, request: Request<'_>, is_denied: bool) -> Result<(), Reply> {
        if !command.accepts_arg_count(request.arg_count()) {
            return Err(command.arity_error());
        }
        let session = self.session.borrow();
        if !session.is_authenticated && !command.flags.no_auth {
            return Err(super::auth::NOAUTH);
        }
        if is_denied {
            return Err(Reply::error(format!(
                "NOPERM this user has no permissions to run the '{}' command (clients.deny)",
                command.name
            )));
        }
        let suits_subscribers = matches!(
            command.kind,
            Kind::Local(Local::Subscription(_) | Local::Ping | Local::Quit | Local::Reset)
        );
        if !suits_subscribers && self.is_confined_to_pubsub() {
            return Err(Reply::error(format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                 RESET are allowed in this context",
                command.name
            )));
        }
        if session.is_monitor && touches_data(command) {
            return Err(Reply::error("ERR Replica can't interact with the keyspace"));
        }
        Ok(())
    }

    fn route(
        self: &Rc<Self>,
        label: Label,
        command: &'static Command,
        request: Request<'_>,
        is_direct: bool,
    ) -> Flow {
        // The cluster checks a user's rights on a forwarded request. Others need its approval.
        let has_user = self.session.borrow().user.is_some();
        let is_fan_out = command.fans_out();
        let is_large = request.arg_count() > fan_out::MANY_ARGUMENTS;
        if is_direct && is_fan_out && !has_user && !is_large {
            return self.fan_out(label, command, request);
        }
        let call = || Call::new(command, request.to_buf());
        let context = self.context();
        if scripts::is_unfamiliar(&context, command, request) {
            return self.operation(label, call());
        }
        let needs_approval = has_user || rights::runs_as_another(command);
        if self.is_queued(command) {
            return match needs_approval {
                true => self.operation(label, call()),
                false => self.reply_at_once(label, self.queue(call())),
            };
        }
        match command.kind {
            Kind::Local(Local::Ping) if !has_user => {
                self.reply_at_once(label, self.ping(command, request))
            }
            Kind::Local(Local::Echo) if !has_user => {
                self.reply_at_once(label, Reply::bulk(request.arg(1)))
            }
            Kind::Local(Local::Subscription(kind)) => self.change_subscriptions(kind, call()),
            _ if is_large && is_fan_out => self.operation(label, call()),
            Kind::Local(_) | Kind::Wide(_) | Kind::Refused(_) | Kind::Unlisted => {
                self.operation(label, call())
            }
            _ if command.blocks(request) => self.operation(label, call()),
            _ => {
                let prepared = execute::prepare(&context, call());
                match prepared {
                    Ok(_) if needs_approval && command.kind == Kind::BetweenDatabases => {
                        self.operation(label, call())
                    }
                    Ok(prepared) if command.flags.hides_keys && prepared.fans_out() => {
                        self.operation(label, call())
                    }
                    Ok(prepared) if prepared.spans_slots() && (has_user || !is_fan_out) => {
                        self.operation(label, call())
                    }
                    Ok(prepared) => self.forward_prepared(label, command, &prepared),
                    Err(error) => self.reply_at_once(label, error),
                }
            }
        }
    }

    fn forward_prepared(self: &Rc<Self>, label: Label, command: &Command, call: &Call) -> Flow {
        let needs_amending = self.mode.get().maps_names || command.needs_amending();
        let label = Label { needs_amending, ..label };
        let flow = if call.command.fans_out() {
            match Split::by_slot(call.command, call.view()) {
                Ok(split) => self.forward_split(label, call.view(), split),
                Err(error) => self.reply_at_once(label, error),
            }
        } else {
            self.forward_call(label, call)
        };
        // Nothing is written before the turn ends, so this is still ahead of the request.
        if self.is_tracking() && !matches!(flow, Flow::Park) {
            self.track(call);
        }
        flow
    }

    fn fan_out(self: &Rc<Self>, label: Label, command: &Command, request: Request<'_>) -> Flow {
        if request.arg_count() == 2 && !is_reserved(request.arg(1)) {
            return self.forward_sole(label, request.arg(1), request);
        }
        match Split::by_slot(command, request) {
            Ok(split) if split.key_indexes().any(|index| is_reserved(request.arg(index))) => {
                self.reply_at_once(label, execute::reserved_name_error())
            }
            Ok(split) => self.forward_split(label, request, split),
            Err(error) => self.reply_at_once(label, error),
        }
    }

    /// Whether MULTI takes the command into its queue.
    pub(super) fn is_queued(&self, command: &Command) -> bool {
        use Local::{Discard, Exec, Multi, Quit, Reset, Watch};
        self.in_multi()
            && !matches!(command.kind, Kind::Local(Exec | Discard | Multi | Watch | Quit | Reset))
    }

    fn operation(self: &Rc<Self>, label: Label, call: Call) -> Flow {
        self.usage.current.set(call.request.raw().len() + size_of_val(&call.key_positions[..]));
        Flow::Run(self.clone().operate(call, label.is_silent).map(|()| None).boxed_local())
    }

    fn reject(&self, label: Label, error: Reply) -> Flow {
        let error = self.abort_transaction(label.command, error);
        self.reply_at_once(label, error)
    }

    /// A request that is turned down spoils the transaction that it was meant for.
    pub(super) fn abort_transaction(&self, command: Option<&Command>, error: Reply) -> Reply {
        if command.is_some_and(|command| command.kind == Kind::Local(Local::Exec)) {
            self.end_transaction();
            self.refresh_mode();
            let text = error.text();
            return Reply::aborted(text.strip_prefix("ERR ").unwrap_or(&text));
        }
        if self.in_multi() {
            self.fail_transaction();
        }
        error
    }

    pub(super) fn reply_at_once(&self, label: Label, reply: Reply) -> Flow {
        self.worker.timing_of(label.command).record(0, reply.is_error());
        if reply.is_error() {
            self.worker.note_error(reply.raw());
        }
        if !label.is_silent {
            self.pipeline.borrow_mut().order.append(Piece::of(reply.raw()), &self.wire);
        }
        Flow::Next
    }
}

fn touches_data(command: &Command) -> bool {
    use Wide::{DbSize, FlushAll, FlushDb, Keys, RandomKey, Scan};
    match command.kind {
        Kind::Wide(wide) => matches!(wide, Scan | Keys | DbSize | RandomKey | FlushDb | FlushAll),
        Kind::Local(_) | Kind::AnyMaster | Kind::Refused(_) | Kind::Unlisted => false,
        _ => true,
    }
}
