//! Decides how each request is served.

use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::commands::{self, NOAUTH, Operation};
use super::forward::{Sender, Sent};
use super::ordering::Label;
use super::registry::Registry;
use super::socket::Peer;
use super::state::Client;
use super::worker::DropReason;
use crate::command::{Call, Command, DenyList, Kind, Local, Sentinel, is_http};
use crate::execute::fan_out::{self, Split};
use crate::execute::{self, Context, atomic, rights, scripts};
use crate::keyspace::{Initials, is_reserved};
use crate::net::LARGE;
use crate::resp::{Reply, Request, RequestBuf};

/// Ends with the request to dispatch again, if it only cleared the way for one.
pub type Work = LocalBoxFuture<'static, Option<RequestBuf>>;

pub enum Flow {
    /// The request is on its way or answered.
    Next,
    /// The same for a whole transaction, which is more of the client's turn.
    NextAfterTransaction,
    /// Dispatch it again when the earlier ones have been answered.
    Park,
    /// Start this when the earlier requests have been answered, and send nothing until it ends.
    Run(Work),
}

impl From<Sent> for Flow {
    #[inline(always)]
    fn from(sent: Sent) -> Self {
        if sent.is_some() { Self::Next } else { Self::Park }
    }
}

/// Which shortcuts a client's state allows for commands with one key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// They go to the cluster as they are.
    Direct,
    /// Their key may need its stored name.
    Mapped,
    /// Their key may be atomic.
    Sifted,
    General,
}

impl Mode {
    #[inline]
    fn of(client: &Client, context: &Context) -> Self {
        let worker = client.worker();
        let is_ordinary = worker.gate.is_open() && !context.is_standalone();
        match is_ordinary && client.is_plain() && !worker.shared.monitors.are_listening() {
            true if context.snapshot.has_guards && atomic::has_guarded_keys(context) => {
                Self::Sifted
            }
            true if context.has_plain_names() => Self::Direct,
            true => Self::Mapped,
            false => Self::General,
        }
    }

    /// The keys that may be unfit to go to the cluster as they are.
    #[inline]
    fn indirect_keys(self, context: &Context) -> &Initials {
        match self {
            Self::Direct => &Initials::NONE,
            Self::Sifted if context.has_plain_names() => {
                &context.snapshot.atomic().guarded.initials
            }
            _ => &Initials::ALL,
        }
    }
}

/// Serves one batch of a client's requests. An operation ends the batch.
pub struct Dispatcher<'a> {
    client: &'a Rc<Client>,
    registry: &'a Rc<Registry>,
    context: &'a Context,
    mode: Mode,
    indirect_keys: &'a Initials,
}

impl<'a> Dispatcher<'a> {
    #[inline]
    pub fn new(client: &'a Rc<Client>, registry: &'a Rc<Registry>, context: &'a Context) -> Self {
        let mode = Mode::of(client, context);
        Self { client, registry, context, mode, indirect_keys: mode.indirect_keys(context) }
    }

    #[inline(always)]
    fn sender(&self) -> Sender<'a> {
        Sender { client: self.client, context: self.context }
    }

    #[inline(always)]
    pub fn dispatch(&mut self, request: Request<'_>) -> Flow {
        let command = self.context.snapshot.allowed.find(request);
        self.client.last_command.set(command);
        if let Some(command) = command
            && command.is_simple()
            && command.accepts_arg_count(request.arg_count())
            && !is_reserved(request.arg(1))
        {
            if !self.indirect_keys.include(request.arg(1)) {
                return self.sender().sole(Label::of(command), request.arg(1), request).into();
            }
            if self.mode == Mode::Mapped && request.raw().len() < LARGE / 2 {
                return self.sender().mapped(Label::of(command), request).into();
            }
            if self.mode == Mode::Sifted
                && let Some(sent) = self.send_unless_guarded(command, request)
            {
                return sent.into();
            }
        }
        let flow = self.dispatch_other(command, request);
        *self = Self::new(self.client, self.registry, self.context);
        flow
    }

    #[inline(never)]
    fn send_unless_guarded(&self, command: &'static Command, request: Request<'_>) -> Option<Sent> {
        let (context, label, key) = (self.context, Label::of(command), request.arg(1));
        match atomic::is_guarded(context, context.db, key) {
            true => None,
            false if context.has_plain_names() => Some(self.sender().sole(label, key, request)),
            false => {
                (request.raw().len() < LARGE / 2).then(|| self.sender().mapped(label, request))
            }
        }
    }

    /// Whether a fan-out can go as it is. A value that looks like an atomic key only slows it down.
    fn has_direct_keys(&self, request: Request<'_>) -> bool {
        let context = self.context;
        let is_guarded =
            |key| self.indirect_keys.include(key) && atomic::is_guarded(context, context.db, key);
        match self.mode {
            Mode::Direct => true,
            Mode::Sifted => context.has_plain_names() && !request.args().skip(1).any(is_guarded),
            Mode::Mapped | Mode::General => false,
        }
    }

    #[inline(never)]
    fn dispatch_other(&self, command: Option<&'static Command>, request: Request<'_>) -> Flow {
        let client = self.client;
        let suits =
            |it: &Command| matches!(it.kind, Kind::Local(Local::Subscription(_) | Local::Ping));
        if client.subscriber.is_changing() && !command.is_some_and(suits) {
            return Flow::Park;
        }
        let (is_silent, is_denied) = (client.session.is_silent(), command.is_none());
        let Some(command) = command.or_else(|| self.denied_command(request)) else {
            return self.dispatch_unknown(request, Label { is_silent, ..Label::default() });
        };
        let label = Label { is_silent, ..Label::of(command) };
        let flow = match self.check(command, request, is_denied) {
            Err(error) => self.reply(label, client.transaction.abort(Some(command), error)),
            Ok(()) if client.worker().gate.holds(command) => {
                return self.hold(label, command, request);
            }
            Ok(()) => {
                let flow = self.route(label, command, request);
                if self.mode == Mode::General && !matches!(flow, Flow::Park) {
                    self.show_monitors(command, request);
                }
                flow
            }
        };
        if matches!(flow, Flow::Next | Flow::NextAfterTransaction) {
            client.conclude(command);
        }
        if !matches!(flow, Flow::Park) {
            client.session.end_skip();
        }
        flow
    }

    /// Dispatches a request again when the gate has opened.
    #[cold]
    fn hold(&self, label: Label, command: &'static Command, request: Request<'_>) -> Flow {
        let (client, request) = (self.client.clone(), request.to_buf());
        let hold = self.context.settings().cluster.hold;
        Flow::Run(Box::pin(async move {
            let Err(failure) = client.worker().gate.pass(command, hold).await else {
                return Some(request);
            };
            let error = client.worker().executor.cluster.count(failure).into();
            client.reply_at_once(label, client.transaction.abort(Some(command), error));
            client.session.end_skip();
            None
        }))
    }

    /// The command that a request names, if `clients.deny` covers it.
    fn denied_command(&self, request: Request<'_>) -> Option<&'static Command> {
        let denied = DenyList(&self.context.settings().clients.deny);
        self.context.commands().find(request).filter(|command| denied.covers(command))
    }

    fn dispatch_unknown(&self, request: Request<'_>, label: Label) -> Flow {
        if is_http(request) {
            self.client.socket.drop_for(DropReason::Http);
            return Flow::Next;
        }
        // Clients often have no password for their Sentinels, and learn only where they are.
        if let Some(name) = &self.context.settings().clients.sentinel
            && !(self.client.transaction.is_open() || self.client.subscriber.is_confined())
            && let Some(question) = Sentinel::parse(request)
        {
            let (peer, protocol) = (&self.client.socket.peer, self.context.protocol());
            let answer = |it| commands::sentinel::answer(it, request, name, peer, protocol);
            self.client.session.end_skip();
            return self.reply(label, question.map_or_else(|error| error, answer));
        }
        if !self.client.session.is_authenticated() {
            // Libraries try out newer commands on a Sentinel, and give it up if it wants a password.
            let is_sentinel = self.context.settings().clients.sentinel.is_some();
            let unknown = || commands::unknown_here(self.context.commands(), request);
            return self.reply(label, if is_sentinel { unknown() } else { NOAUTH });
        }
        let (client, request) = (self.client.clone(), request.to_buf());
        Flow::Run(Box::pin(async move {
            let learned = commands::learn_command(&client.worker().anonymous, &request).await;
            let Err(error) = learned else { return Some(request) };
            client.reply_at_once(label, client.transaction.abort(None, error));
            client.session.end_skip();
            None
        }))
    }

    /// The server's own checks, in its order.
    fn check(&self, command: &Command, request: Request<'_>, is_denied: bool) -> Result<(), Reply> {
        if !command.accepts_arg_count(request.arg_count()) {
            return Err(command.arity_error());
        }
        let greets_sentinel = || {
            self.context.settings().clients.sentinel.is_some()
                && matches!(
                    command.kind,
                    Kind::Local(Local::ClientSetInfo | Local::ClientSetName | Local::Ping)
                )
        };
        if !self.client.session.is_authenticated() && !command.flags.no_auth && !greets_sentinel() {
            return Err(NOAUTH);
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
        if !suits_subscribers && self.client.subscriber.is_confined() {
            return Err(Reply::error(format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                 RESET are allowed in this context",
                command.name
            )));
        }
        if self.client.monitor.is_on() && touches_data(command) {
            return Err(Reply::error("ERR Replica can't interact with the keyspace"));
        }
        Ok(())
    }

    fn route(&self, label: Label, command: &'static Command, request: Request<'_>) -> Flow {
        let (client, context) = (self.client, self.context);
        // The cluster checks a user's rights on a forwarded request. Others need its approval.
        let has_user = context.gateway.profile.user.is_some();
        let is_fan_out = command.fans_out();
        let is_large = request.arg_count() > fan_out::MANY_ARGUMENTS;
        if is_fan_out && !has_user && !is_large && self.has_direct_keys(request) {
            return self.fan_out(label, command, request);
        }
        let call = || Call::new(command, request.to_buf());
        let operation = || self.operation(label, call());
        if scripts::is_unfamiliar(context, command, request) {
            return operation();
        }
        let needs_approval = has_user || rights::runs_as_another(command);
        if client.transaction.queues(command) {
            return match needs_approval {
                true => operation(),
                false => self.reply(label, client.transaction.queue(context, call())),
            };
        }
        match command.kind {
            Kind::Local(Local::Ping) if !has_user => {
                self.reply(label, commands::ping(client, command, request))
            }
            Kind::Local(Local::Echo) if !has_user => self.reply(label, Reply::bulk(request.arg(1))),
            Kind::Local(Local::Multi) if !has_user => {
                self.reply(label, client.transaction.open(context))
            }
            Kind::Local(Local::Exec) if !has_user && self.sender().takes_transactions() => {
                let sent = client
                    .transaction
                    .forward(context, |it| self.sender().whole(label, it).is_some());
                match sent {
                    Some(true) => Flow::NextAfterTransaction,
                    Some(false) => Flow::Park,
                    None => operation(),
                }
            }
            Kind::Local(Local::Subscription(kind)) => {
                client.subscriber.change(context, kind, call()).then_some(()).into()
            }
            Kind::Local(_) | Kind::Wide(_) | Kind::Refused(_) | Kind::Unlisted => operation(),
            Kind::Script(_) if scripts::may_echo_a_migration(request) => operation(),
            _ if is_large && is_fan_out || command.blocks(request) => operation(),
            _ if context.snapshot.has_guards
                && let Some(call) = Some(call()).filter(|it| atomic::concerns(context, it)) =>
            {
                let may_pipeline = !has_user && request.raw().len() < LARGE / 2;
                match may_pipeline.then(|| atomic::Step::in_one_request(context, &call)).flatten() {
                    Some((slot, step)) => {
                        commands::guarded::send(client, label, slot, step).then_some(()).into()
                    }
                    None => self.operation(label, call),
                }
            }
            // A message often announces a write, which its receiver then expects to see.
            Kind::Publish if !client.lanes.is_idle() => Flow::Park,
            _ => match execute::prepare(context, call()) {
                Ok(prepared) if context.is_standalone() => {
                    self.forward_prepared(label, command, &prepared)
                }
                Ok(_) if needs_approval && command.kind == Kind::BetweenDatabases => operation(),
                Ok(prepared) if command.flags.hides_keys && prepared.fans_out() => operation(),
                Ok(prepared) if prepared.spans_slots() && (has_user || !is_fan_out) => operation(),
                Ok(prepared) => self.forward_prepared(label, command, &prepared),
                Err(error) => self.reply(label, error),
            },
        }
    }

    fn forward_prepared(&self, label: Label, command: &Command, call: &Call) -> Flow {
        let needs_amending = !self.context.has_plain_names() || command.needs_amending();
        let label = Label { needs_amending, ..label };
        let is_split = call.command.fans_out() && !self.context.is_standalone();
        let sent = match is_split.then(|| Split::by_slot(call.command, call.view())) {
            None => self.sender().call(label, call),
            Some(Ok(split)) => self.sender().split(label, call.view(), split),
            Some(Err(error)) => return self.reply(label, error),
        };
        // Nothing is written before the turn ends, so this is still ahead of the request.
        sent.map(|()| self.client.tracking.track(self.context, call)).into()
    }

    fn fan_out(&self, label: Label, command: &Command, request: Request<'_>) -> Flow {
        if request.arg_count() == 2 && !is_reserved(request.arg(1)) {
            return self.sender().sole(label, request.arg(1), request).into();
        }
        match Split::by_slot(command, request) {
            Ok(split) if split.key_indexes().any(|index| is_reserved(request.arg(index))) => {
                self.reply(label, execute::reserved_name_error())
            }
            Ok(split) => self.sender().split(label, request, split).into(),
            Err(error) => self.reply(label, error),
        }
    }

    fn operation(&self, label: Label, call: Call) -> Flow {
        let bytes = call.request.raw().len() + size_of_val(&call.key_positions[..]);
        self.client.socket.usage.current.set(bytes);
        let operation = Operation { client: self.client.clone(), registry: self.registry.clone() };
        Flow::Run(operation.run(call, label.is_silent).map(|()| None).boxed_local())
    }

    fn reply(&self, label: Label, reply: Reply) -> Flow {
        self.client.reply_at_once(label, reply);
        Flow::Next
    }

    fn show_monitors(&self, command: &Command, request: Request<'_>) {
        let monitors = &self.client.worker().shared.monitors;
        if monitors.are_listening() && !command.flags.admin {
            let origin = match &self.client.socket.peer {
                Peer::Unix(path) => format!("unix:{}", path.display()),
                peer => peer.to_string(),
            };
            monitors.show(self.context.db, &origin, command.without_secrets(request.args()));
        }
    }
}

fn touches_data(command: &Command) -> bool {
    match command.kind {
        Kind::Wide(wide) => wide.touches_keys(),
        Kind::Local(_) | Kind::AnyMaster | Kind::Refused(_) | Kind::Unlisted => false,
        _ => true,
    }
}
