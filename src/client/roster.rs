//! CLIENT LIST, INFO, KILL and UNBLOCK, about this proxy's clients.

use std::collections::HashSet;
use std::time::Duration;

use super::Client;
use super::session::Peer;
use crate::execute::Cause;
use crate::resp::{Reply, Request, RespWrite};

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
        let kind = if client.is_subscribed() { "pubsub" } else { "normal" };
        self.spared != Some(client.id)
            && self.ids.as_ref().is_none_or(|ids| ids.contains(&client.id))
            && self.kind.as_ref().is_none_or(|wanted| wanted == kind)
            && self.address.as_ref().is_none_or(|it| it == client.peer.to_string().as_bytes())
            && self.local_address.as_ref().is_none_or(|it| it == client.peer.local().as_bytes())
            && self.user.as_ref().is_none_or(|user| user == client.session.borrow().username())
            && client.age() >= self.min_age
    }
}

impl Client {
    fn age(&self) -> Duration {
        Duration::from_micros(self.worker.now() - self.activity.connected_at)
    }

    /// Its line in CLIENT LIST. Libraries parse every field that a server has, so those that mean
    /// nothing in a proxy are there as zeros.
    pub(super) fn describe(&self) -> String {
        let (session, [channels, patterns, sharded]) =
            (self.session.borrow(), self.subscription_counts());
        let flags = [
            ('O', session.is_monitor),
            ('P', self.is_subscribed()),
            ('x', self.in_multi()),
            ('b', self.blocked.borrow().is_some()),
            ('t', self.is_tracking()),
            ('R', self.has_broken_redirect()),
            ('B', self.is_tracking_by_prefix()),
            ('U', matches!(self.peer, Peer::Unix(_))),
            ('e', session.no_evict),
        ];
        let flags: String =
            flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).collect();
        let (input, output) = (self.usage.input(), self.unread_output());
        format!(
            "id={} addr={} laddr={} fd=0 name={} age={} idle={} flags={} db={} sub={channels} \
             psub={patterns} ssub={sharded} multi={} qbuf={input} qbuf-free=0 argv-mem=0 multi-mem=0 \
             rbs=0 rbp=0 obl=0 oll=0 omem={output} tot-mem={} events=r cmd={} user={} redir={} resp={} \
             lib-name={} lib-ver={}\n",
            self.id,
            self.peer,
            self.peer.local(),
            session.name,
            self.age().as_secs(),
            self.stillness().as_secs(),
            if flags.is_empty() { "N" } else { &flags },
            session.db,
            if self.in_multi() { self.queued_commands() as i64 } else { -1 },
            input + output,
            self.last_command.get().map_or("NULL", |command| &command.name),
            session.username().escape_ascii(),
            self.redirection(),
            session.protocol as u8,
            session.library_name,
            session.library_version,
        )
    }

    pub(super) async fn list_clients(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let mut filter = Filter::default();
        if request.arg_count() == 4 && request.is(2, "type") {
            filter.set_kind(request.arg(3))?;
        } else if request.arg_count() > 3 && request.is(2, "id") {
            let ids = (3..request.arg_count()).map(|index| Some(request.integer(index)? as u64));
            filter.ids = Some(
                ids.collect::<Option<_>>().ok_or_else(|| Reply::error("ERR Invalid client ID"))?,
            );
        } else if request.arg_count() != 2 {
            return Err(Reply::syntax_error());
        }
        let describe =
            move |client: &Client| filter.matches(client).then(|| (client.id, client.describe()));
        let mut lines = self.worker.clients.survey(describe).await;
        lines.sort_unstable();
        let text: String = lines.into_iter().map(|(_, line)| line).collect();
        Ok(Reply::build(|out| out.put_text(self.protocol(), text.as_bytes())))
    }

    pub(super) async fn kill_clients(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let is_old_form = request.arg_count() == 3;
        let filter = match is_old_form {
            true => Filter { address: Some(request.arg(2).into()), ..Filter::default() },
            false => self.kill_filter(request)?,
        };
        let own_id = self.id;
        let kill = move |client: &Client| {
            filter.matches(client).then(|| match client.id == own_id {
                true => client.close_after_replies(),
                false => client.kill(),
            })
        };
        match self.worker.clients.survey(kill).await.len() {
            0 if is_old_form => Err(Reply::error("ERR No such client")),
            _ if is_old_form => Ok(Reply::OK),
            killed => Ok(Reply::integer(killed as i64)),
        }
    }

    fn kill_filter(&self, request: Request<'_>) -> Result<Filter, Reply> {
        let mut filter = Filter { spared: Some(self.id), ..Filter::default() };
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
                b"skipme" if request.is(index + 1, "yes") => filter.spared = Some(self.id),
                b"skipme" if request.is(index + 1, "no") => filter.spared = None,
                _ => return Err(Reply::syntax_error()),
            }
        }
        Ok(filter)
    }

    pub(super) async fn unblock_client(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let cause = match request.arg_count() {
            3 => Cause::Timeout,
            4 if request.is(3, "timeout") => Cause::Timeout,
            4 if request.is(3, "error") => Cause::Error,
            4 => return Err(Reply::error("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
            _ => return Err(Reply::syntax_error()),
        };
        let id = request.integer(2).ok_or_else(Reply::not_an_integer)? as u64;
        let unblock =
            move |client: &Client| (client.id == id && client.interrupt(cause)).then_some(());
        Ok(Reply::integer(self.worker.clients.survey(unblock).await.len() as i64))
    }
}
