//! Commands that the proxy answers itself.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{auth, list};
use crate::client::registry::Registry;
use crate::client::socket::Peer;
use crate::client::state::{Client, client_name};
use crate::command::{Call, Command, Local, Log, Wide};
use crate::execute::{Context, Interrupt, unsupported, wait, wide};
use crate::resp::{Reply, Request, RequestBuf, RespWrite};

/// Runs any local command but those of transactions.
pub async fn run(
    client: &Client,
    registry: &Registry,
    context: &Context,
    local: Local,
    call: &Call,
    interrupt: Option<&Interrupt>,
) -> Result<Reply, Reply> {
    let Client { socket, session, tracking, .. } = client;
    let (request, protocol, ok) = (call.view(), context.protocol(), |()| Reply::OK);
    Ok(match local {
        Local::Ping => ping(client, call.command, request),
        Local::Echo => Reply::bulk(request.arg(1)),
        Local::Quit => {
            socket.close_after_replies();
            Reply::OK
        }
        Local::Reset => {
            client.release();
            session.reset(&socket.worker.anonymous);
            Reply::fixed(b"+RESET\r\n")
        }
        Local::Select => session.select(context, request).map(ok)?,
        Local::Hello => Box::pin(auth::hello(client, context, request)).await?,
        Local::Auth => Box::pin(auth::auth(client, context, request)).await.map(ok)?,
        Local::WhoAmI => Reply::bulk(session.username()),
        Local::Role => Reply::fixed(b"*3\r\n$6\r\nmaster\r\n:0\r\n*0\r\n"),
        Local::Time => time(),
        Local::Info if context.is_standalone() => {
            Box::pin(crate::execute::standalone::info(context, request, &own_info(client, context)))
                .await?
        }
        Local::Info => Box::pin(wide::info(context, request, &own_info(client, context))).await?,
        Local::ClusterDisabled => Reply::error("ERR This instance has cluster support disabled"),
        Local::ClientId => Reply::integer(socket.id as i64),
        Local::ClientGetName => match &*session.names().client {
            "" => Reply::null(protocol),
            name => Reply::bulk(name),
        },
        Local::ClientSetName => {
            client_name(request.arg(2)).map(|it| session.set_name(it)).map(ok)?
        }
        Local::ClientSetInfo => session.set_info(request).map(ok)?,
        Local::ClientInfo => {
            Reply::build(|out| out.put_text(protocol, list::describe(client).as_bytes()))
        }
        Local::ClientList => Box::pin(list::list(registry, protocol, request)).await?,
        Local::ClientKill => Box::pin(list::kill(registry, socket.id, request)).await?,
        Local::ClientUnblock => Box::pin(list::unblock(registry, request)).await?,
        Local::ClientReply => session.set_replies(request).map(ok)?,
        Local::ClientNoEvict => session.set_no_evict(request).map(ok)?,
        // The only capability is that of following redirects, and none is ever sent.
        Local::ClientCapa => Reply::OK,
        Local::ClientTracking => {
            let find = async |id: i64| {
                let address = move |it: &Registry| Some(it.get(id as u64)?.subscriber.address());
                registry.ask_workers(address).await.pop()
            };
            Box::pin(tracking.switch(socket, session, request, find)).await.map(ok)?
        }
        Local::ClientCaching => tracking.reverse_caching(request).map(ok)?,
        Local::ClientTrackingInfo => tracking.info(protocol),
        Local::ClientGetRedir => Reply::integer(tracking.redirection()),
        Local::Wait | Local::WaitAof => {
            Box::pin(wait::run(context, call, &client.writes, interrupt)).await
        }
        Local::Monitor => client.monitor.start(socket),
        Local::CommandLog(it) => Box::pin(command_log(client, context, it, call)).await?,
        Local::SlowLog(it) => socket.worker.shared.slowlog.answer(it, request)?,
        Local::Subscription(kind) => Box::pin(client.subscriber.change_now(kind, call)).await,
        Local::Multi | Local::Exec | Local::Discard | Local::Watch | Local::Unwatch => {
            unsupported(call.command, "it belongs to a transaction")
        }
    })
}

pub fn ping(client: &Client, command: &Command, request: Request<'_>) -> Reply {
    match request.get(1) {
        _ if request.arg_count() > 2 => command.arity_error(),
        text if client.subscriber.is_confined() => {
            Reply::build(|out| out.put_strings(&[b"pong", text.unwrap_or_default()]))
        }
        Some(text) => Reply::bulk(text),
        None => Reply::fixed(b"+PONG\r\n"),
    }
}

/// Valkey's COMMANDLOG, whose type is its last argument. That of slow commands is SLOWLOG.
async fn command_log(
    client: &Client,
    context: &Context,
    subcommand: Log,
    call: &Call,
) -> Result<Reply, Reply> {
    let (request, last) = (call.view(), call.view().arg_count() - 1);
    if request.is(last, "slow") {
        let without_type = RequestBuf::new(&Vec::from_iter(request.args().take(last)));
        return client.worker().shared.slowlog.answer(subcommand, without_type.view());
    }
    let is_large = request.is(last, "large-request") || request.is(last, "large-reply");
    if is_large && subcommand != Log::Len {
        return Err(unsupported(
            call.command,
            "the nodes log large commands; connect to one directly",
        ));
    }
    // The masters sum their lengths, or name the valid types.
    wide::run(context, Wide::Sum, call).await
}

/// The fields of INFO that are about the proxy rather than about the masters.
fn own_info(client: &Client, context: &Context) -> Vec<(&'static str, String)> {
    let clients = &client.worker().shared;
    let uptime = clients.started.elapsed().as_secs();
    let port = match client.socket.peer {
        Peer::Tcp { local, .. } => local.port(),
        Peer::Unix(_) => 0,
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
        ("maxclients", context.settings().clients.max.to_string()),
        ("total_connections_received", clients.last_id.load(Relaxed).to_string()),
    ]
}

fn time() -> Reply {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Reply::build(|out| {
        out.put_strings(&[now.as_secs().to_string(), now.subsec_micros().to_string()])
    })
}
