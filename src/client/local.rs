//! Commands that the proxy answers itself.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Client;
use super::session::{Replies, Session, printable_word};
use crate::command::{Call, Command, Local, Log, Wide};
use crate::execute::names::database_numbered;
use crate::execute::{Interrupt, refusal, wait, wide};
use crate::resp::{Reply, Request, RequestBuf, RespWrite};

pub const BAD_NAME: Reply =
    Reply::fixed(b"-ERR Client names cannot contain spaces, newlines or special characters.\r\n");

impl Client {
    pub(super) async fn run_local(
        self: &Rc<Self>,
        local: Local,
        call: Call,
        interrupt: Option<&Interrupt>,
    ) -> Reply {
        let (request, protocol) = (call.view(), self.protocol());
        let result = match local {
            Local::Ping => Ok(self.ping(call.command, request)),
            Local::Echo => Ok(Reply::bulk(request.arg(1))),
            Local::Quit => {
                self.close_after_replies();
                Ok(Reply::OK)
            }
            Local::Reset => Ok(self.reset()),
            Local::Select => self.select(request),
            Local::Hello => Box::pin(self.hello(request)).await,
            Local::Auth => Box::pin(self.auth(request)).await,
            Local::WhoAmI => Ok(Reply::bulk(self.session.borrow().username())),
            Local::Role => Ok(Reply::fixed(b"*3\r\n$6\r\nmaster\r\n:0\r\n*0\r\n")),
            Local::Time => Ok(time()),
            Local::Info => Box::pin(wide::info(&self.context(), request, &self.own_info())).await,
            Local::ClusterDisabled => {
                Err(Reply::error("ERR This instance has cluster support disabled"))
            }
            Local::ClientId => Ok(Reply::integer(self.id as i64)),
            Local::ClientGetName => Ok(match &*self.session.borrow().name {
                "" => Reply::null(protocol),
                name => Reply::bulk(name),
            }),
            Local::ClientSetName => printable_word(request.arg(2)).ok_or(BAD_NAME).map(|name| {
                self.session.borrow_mut().name = name;
                Reply::OK
            }),
            Local::ClientSetInfo => self.set_info(request),
            Local::ClientInfo => {
                Ok(Reply::build(|out| out.put_text(protocol, self.describe().as_bytes())))
            }
            Local::ClientList => Box::pin(self.list_clients(request)).await,
            Local::ClientKill => Box::pin(self.kill_clients(request)).await,
            Local::ClientUnblock => Box::pin(self.unblock_client(request)).await,
            Local::ClientReply => self.set_replies(request),
            Local::ClientNoEvict => on_or_off(request, 2).map(|is_on| {
                self.session.borrow_mut().no_evict = is_on;
                Reply::OK
            }),
            // The only capability is that of following redirects, and none is ever sent.
            Local::ClientCapa => Ok(Reply::OK),
            Local::ClientTracking
            | Local::ClientCaching
            | Local::ClientTrackingInfo
            | Local::ClientGetRedir => Ok(Box::pin(self.tracking_command(local, &call)).await),
            Local::Multi | Local::Exec | Local::Discard | Local::Watch | Local::Unwatch => {
                Ok(Box::pin(self.transaction_command(local, call)).await)
            }
            Local::Wait | Local::WaitAof => {
                Ok(Box::pin(wait::run(&self.context(), &call, &self.writes, interrupt)).await)
            }
            Local::Monitor => Ok(self.start_monitoring()),
            Local::CommandLog(it) => Box::pin(self.command_log(it, &call)).await,
            Local::SlowLog(it) => self.worker.clients.slowlog.answer(it, request),
            Local::Subscription(kind) => Ok(Box::pin(self.subscription_command(kind, &call)).await),
        };
        result.unwrap_or_else(|error| error)
    }

    pub(super) fn ping(&self, command: &Command, request: Request<'_>) -> Reply {
        match request.get(1) {
            _ if request.arg_count() > 2 => command.arity_error(),
            text if self.is_confined_to_pubsub() => {
                Reply::build(|out| out.put_strings(&[b"pong", text.unwrap_or_default()]))
            }
            Some(text) => Reply::bulk(text),
            None => Reply::fixed(b"+PONG\r\n"),
        }
    }

    fn reset(&self) -> Reply {
        self.release_features();
        let mut session = self.session.borrow_mut();
        let old = std::mem::take(&mut *session);
        *session = Session {
            library_name: old.library_name,
            library_version: old.library_version,
            ..self.worker.new_session()
        };
        Reply::fixed(b"+RESET\r\n")
    }

    fn select(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let number = request.integer(1).ok_or_else(Reply::not_an_integer)?;
        let context = self.context();
        let db = database_numbered(&context, number)?;
        wide::note_selected(&context, db);
        self.session.borrow_mut().db = db;
        Ok(Reply::OK)
    }

    fn set_info(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let mut session = self.session.borrow_mut();
        let field = match () {
            () if request.is(2, "lib-name") => &mut session.library_name,
            () if request.is(2, "lib-ver") => &mut session.library_version,
            () => {
                return Err(Reply::error(
                    [b"ERR Unrecognized option '", request.arg(2), b"'"].concat(),
                ));
            }
        };
        let complaint = b" cannot contain spaces, newlines or special characters.";
        *field = printable_word(request.arg(3))
            .ok_or_else(|| Reply::error([b"ERR ", request.arg(2), complaint].concat()))?;
        Ok(Reply::OK)
    }

    fn set_replies(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let replies = &mut self.session.borrow_mut().replies;
        if !request.is(2, "skip") {
            *replies = if on_or_off(request, 2)? { Replies::On } else { Replies::Off };
        } else if *replies == Replies::On {
            *replies = Replies::SkipNext;
        }
        Ok(Reply::OK)
    }

    /// Valkey's COMMANDLOG, whose type is its last argument. That of slow commands is SLOWLOG.
    async fn command_log(&self, subcommand: Log, call: &Call) -> Result<Reply, Reply> {
        let (request, last) = (call.view(), call.view().arg_count() - 1);
        if request.is(last, "slow") {
            let without_type = RequestBuf::new(&Vec::from_iter(request.args().take(last)));
            return self.worker.clients.slowlog.answer(subcommand, without_type.view());
        }
        let is_large = request.is(last, "large-request") || request.is(last, "large-reply");
        if is_large && subcommand != Log::Len {
            return Err(refusal(
                call.command,
                "the nodes log large commands; connect to one directly",
            ));
        }
        // The masters sum their lengths, or name the valid types.
        wide::run(&self.context(), Wide::Sum, call).await.into_result()
    }

    /// The fields of INFO that are about the proxy rather than about the masters.
    fn own_info(&self) -> Vec<(&'static str, String)> {
        let (clients, snapshot) = (&self.worker.clients, self.worker.snapshot());
        let uptime = clients.started.elapsed().as_secs();
        let port = match self.peer {
            super::Peer::Tcp { local, .. } => local.port(),
            super::Peer::Unix(_) => 0,
        };
        let errors: u64 = clients.services.discovery.metrics.errors.counts().values().sum();
        vec![
            ("total_error_replies", errors.to_string()),
            ("process_id", std::process::id().to_string()),
            ("tcp_port", port.to_string()),
            ("uptime_in_seconds", uptime.to_string()),
            ("uptime_in_days", (uptime / 86_400).to_string()),
            ("connected_clients", clients.connected.load(Relaxed).to_string()),
            ("blocked_clients", clients.blocked.get().to_string()),
            ("maxclients", snapshot.settings.clients.max.to_string()),
            ("total_connections_received", clients.last_id.load(Relaxed).to_string()),
        ]
    }
}

fn on_or_off(request: Request<'_>, index: usize) -> Result<bool, Reply> {
    let is_on = request.is(index, "on");
    (is_on || request.is(index, "off")).then_some(is_on).ok_or_else(Reply::syntax_error)
}

fn time() -> Reply {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Reply::build(|out| {
        out.put_strings(&[now.as_secs().to_string(), now.subsec_micros().to_string()])
    })
}
