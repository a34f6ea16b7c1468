//! CLIENT LIST, INFO, KILL and UNBLOCK, about this proxy's clients.

use std::collections::HashSet;
use std::time::Duration;

use crate::client::registry::Registry;
use crate::client::socket::Peer;
use crate::client::state::Client;
use crate::execute::Cause;
use crate::resp::{Protocol, Reply, Request, RespWrite};

/// Selects clients. Every condition that is set must hold.
#[derive(Default)]
struct Filter {
    ids: Option<HashSet<u64>>,
    /// `normal`, `pubsub`, or a kind that the proxy has none of.
    kind: Option<String>,
    address: Option<Vec<u8>>,
    local_address: Option<Vec<u8>>,
    user: Option<Vec<u8>>,
    min_age: Duration,
    spared: Option<u64>,
}

impl Filter {
    fn set_kind(&mut self, text: &[u8]) -> Result<(), Reply> {
        let kind = String::from_utf8_lossy(text).to_lowercase();
        if !["normal", "pubsub", "master", "primary", "replica", "slave"].contains(&kind.as_str()) {
            return Err(Reply::error([b"ERR Unknown client type '", text, b"'"].concat()));
        }
        self.kind = Some(kind);
        Ok(())
    }

    fn matches(&self, client: &Client) -> bool {
        let kind = if client.subscriber.is_subscribed() { "pubsub" } else { "normal" };
        self.spared != Some(client.socket.id)
            && self.ids.as_ref().is_none_or(|ids| ids.contains(&client.socket.id))
            && self.kind.as_ref().is_none_or(|wanted| wanted == kind)
            && self
                .address
                .as_ref()
                .is_none_or(|it| it == client.socket.peer.to_string().as_bytes())
            && self
                .local_address
                .as_ref()
                .is_none_or(|it| it == client.socket.peer.local().as_bytes())
            && self.user.as_ref().is_none_or(|user| *user == client.session.username())
            && age(client) >= self.min_age
    }
}

fn age(client: &Client) -> Duration {
    client.worker().since(client.socket.activity.connected_at)
}

/// Its line in CLIENT LIST. Libraries parse every field that a server has, so those that mean
/// nothing in a proxy are there as zeros.
pub fn describe(client: &Client) -> String {
    let Client { socket, session, transaction, subscriber, tracking, monitor, .. } = client;
    let (names, [channels, patterns, sharded]) = (session.names(), subscriber.counts());
    let flags = [
        ('O', monitor.is_on()),
        ('P', subscriber.is_subscribed()),
        ('x', transaction.is_open()),
        ('b', socket.is_blocked()),
        ('t', tracking.is_on()),
        ('R', tracking.has_broken_redirect()),
        ('B', tracking.is_by_prefix()),
        ('U', matches!(socket.peer, Peer::Unix(_))),
        ('e', session.no_evict()),
    ];
    let flags: String = flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).collect();
    let (input, output) = (socket.usage.input.get(), socket.unread_output());
    format!(
        "id={} addr={} laddr={} fd=0 name={} age={} idle={} flags={} db={} sub={channels} \
         psub={patterns} ssub={sharded} multi={} qbuf={input} qbuf-free=0 argv-mem=0 multi-mem=0 \
         rbs=0 rbp=0 obl=0 oll=0 omem={output} tot-mem={} events=r cmd={} user={} redir={} resp={} \
         lib-name={} lib-ver={}\n",
        socket.id,
        socket.peer,
        socket.peer.local(),
        names.client,
        age(client).as_secs(),
        socket.stillness().as_secs(),
        if flags.is_empty() { "N" } else { &flags },
        session.db(),
        transaction.length().map_or(-1, |length| length as i64),
        input + output,
        client.last_command.get().map_or("NULL", |command| &command.name),
        session.username().escape_ascii(),
        tracking.redirection(),
        session.protocol.get() as u8,
        names.library,
        names.library_version,
    )
}

pub async fn list(
    registry: &Registry,
    protocol: Protocol,
    request: Request<'_>,
) -> Result<Reply, Reply> {
    let mut filter = Filter::default();
    if request.arg_count() == 4 && request.is(2, "type") {
        filter.set_kind(request.arg(3))?;
    } else if request.arg_count() > 3 && request.is(2, "id") {
        let ids = (3..request.arg_count()).map(|index| Some(request.integer(index)? as u64));
        filter.ids =
            Some(ids.collect::<Option<_>>().ok_or_else(|| Reply::error("ERR Invalid client ID"))?);
    } else if request.arg_count() != 2 {
        return Err(Reply::syntax_error());
    }
    let line_of =
        move |client: &Client| filter.matches(client).then(|| (client.socket.id, describe(client)));
    let mut lines = registry.survey(line_of).await;
    lines.sort_unstable();
    let text: String = lines.into_iter().map(|(_, line)| line).collect();
    Ok(Reply::build(|out| out.put_text(protocol, text.as_bytes())))
}

pub async fn kill(registry: &Registry, own_id: u64, request: Request<'_>) -> Result<Reply, Reply> {
    let is_old_form = request.arg_count() == 3;
    let filter = match is_old_form {
        true => Filter { address: Some(request.arg(2).into()), ..Filter::default() },
        false => kill_filter(own_id, request)?,
    };
    let kill = move |client: &Client| {
        filter.matches(client).then(|| match client.socket.id == own_id {
            true => client.socket.close_after_replies(),
            false => client.socket.kill(),
        })
    };
    match registry.survey(kill).await.len() {
        0 if is_old_form => Err(Reply::error("ERR No such client")),
        _ if is_old_form => Ok(Reply::OK),
        killed => Ok(Reply::integer(killed as i64)),
    }
}

fn kill_filter(own_id: u64, request: Request<'_>) -> Result<Filter, Reply> {
    let mut filter = Filter { spared: Some(own_id), ..Filter::default() };
    for index in (2..request.arg_count()).step_by(2) {
        let value = request.get(index + 1).ok_or_else(Reply::syntax_error)?;
        let positive = |what: &str| {
            let number = request.integer(index + 1).filter(|number| *number > 0);
            number
                .map(|it| it as u64)
                .ok_or_else(|| Reply::error(format!("ERR {what} should be greater than 0")))
        };
        match &request.arg(index).to_ascii_lowercase()[..] {
            b"id" => filter.ids = Some([positive("client-id")?].into()),
            b"maxage" => filter.min_age = Duration::from_secs(positive("maxage")?),
            b"type" => filter.set_kind(value)?,
            b"addr" => filter.address = Some(value.into()),
            b"laddr" => filter.local_address = Some(value.into()),
            b"user" => filter.user = Some(value.into()),
            b"skipme" if request.is(index + 1, "yes") => filter.spared = Some(own_id),
            b"skipme" if request.is(index + 1, "no") => filter.spared = None,
            _ => return Err(Reply::syntax_error()),
        }
    }
    Ok(filter)
}

pub async fn unblock(registry: &Registry, request: Request<'_>) -> Result<Reply, Reply> {
    let cause = match request.arg_count() {
        3 => Cause::Timeout,
        4 if request.is(3, "timeout") => Cause::Timeout,
        4 if request.is(3, "error") => Cause::Error,
        4 => return Err(Reply::error("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
        _ => return Err(Reply::syntax_error()),
    };
    let id = request.integer(2).ok_or_else(Reply::not_an_integer)? as u64;
    let unblock = move |client: &Client| {
        (client.socket.id == id && client.socket.interrupt(cause)).then_some(())
    };
    Ok(Reply::integer(registry.survey(unblock).await.len() as i64))
}
