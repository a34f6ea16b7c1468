//! Holds this proxy's [markers](super::markers) on one node, over a connection of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::registry::Registry;
use crate::cluster::{Connection, DialError, is_denial};
use crate::fleet::{Fleet, name_subscriber};
use crate::resp::{Protocol, RespWrite};

const TICK: Duration = Duration::from_millis(100);
const DEADLINE: Duration = Duration::from_secs(3);
/// A node that is silent loses the markers before the cluster fails it and it is no longer asked.
const PING_PERIOD: Duration = Duration::from_secs(2);
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(10);
/// Their confirmations must stay under any output limit of the node.
const TOPICS_AT_ONCE: usize = 32;

/// Runs on the control thread for the life of the process.
pub async fn announce_subscribers(registry: Arc<Registry>, fleet: Arc<Fleet>) {
    let (mut announcer, mut has_warned) =
        (Announcer { registry: &registry, fleet: &fleet, session: None }, false);
    loop {
        let _ = timeout(TICK, registry.markers.wanted.notified()).await;
        fleet.has_subscribers.store(registry.has_subscribers(), Relaxed);
        let Err(error) = announcer.catch_up().await else { continue };
        let had_session = announcer.session.take().is_some();
        registry.markers.start_over();
        if let DialError::Refused { command: "SUBSCRIBE", error } = &error {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "other proxies cannot count this one's subscribers exactly, as its cluster user \
                     may not use the channels __keyspace@0__:__slotmux:*: {error}"
                );
            }
            sleep(PAUSE_AFTER_DENIAL).await;
        } else if !had_session {
            sleep(5 * TICK).await;
        }
    }
}

struct Announcer<'a> {
    registry: &'a Registry,
    fleet: &'a Fleet,
    session: Option<Session>,
}

struct Session {
    node_id: String,
    connection: Connection,
    heard: Instant,
}

impl Announcer<'_> {
    async fn catch_up(&mut self) -> Result<(), DialError> {
        let (markers, topology) =
            (&self.registry.markers, self.fleet.discovery.view().topology.clone());
        let is_gone = |it: &mut Session| {
            !it.connection.is_quiet() || topology.node(&it.node_id).is_none_or(|it| it.failed)
        };
        if self.session.take_if(is_gone).is_some() {
            markers.start_over();
        }
        loop {
            let topics = markers.take_outdated(TOPICS_AT_ONCE);
            let (mut requests, mut replies, mut now_held) = (Vec::new(), 0, Vec::new());
            for (topic, before) in topics {
                let after = self.registry.markers_for(&topic);
                let (old, new) = (before.names(&topic), after.names(&topic));
                let changes = new.difference(&old).map(|name| (&b"SUBSCRIBE"[..], name));
                for (verb, name) in
                    changes.chain(old.difference(&new).map(|name| (&b"UNSUBSCRIBE"[..], name)))
                {
                    requests.put_strings(&[verb, name]);
                    replies += 1;
                }
                now_held.push((topic, after));
            }
            let is_quiet = self.session.as_ref().is_some_and(|it| it.heard.elapsed() > PING_PERIOD);
            if replies == 0 && is_quiet && markers.holds_any() {
                requests.put_strings(&["PING"]);
                replies += 1;
            }
            if replies > 0 {
                timeout(DEADLINE, self.exchange(&requests, replies)).await??;
            }
            if !markers.confirm(now_held) {
                return Ok(());
            }
        }
    }

    async fn exchange(&mut self, requests: &[u8], replies: usize) -> Result<(), DialError> {
        let session = match &mut self.session {
            Some(session) => session,
            None => self.session.insert(connect(self.fleet).await?),
        };
        session.connection.send(requests).await?;
        let mut missing = replies;
        while missing > 0 {
            let reply = session.connection.receive().await?;
            if reply.is_error() {
                let command = if is_denial(&reply) { "SUBSCRIBE" } else { "PING" };
                return Err(DialError::Refused { command, error: reply.text() });
            }
            missing -=
                usize::from(reply.elements().next().is_none_or(|kind| kind.text() != "message"));
        }
        session.heard = Instant::now();
        Ok(())
    }
}

async fn connect(fleet: &Fleet) -> Result<Session, DialError> {
    let (discovery, view) = (&fleet.discovery, fleet.discovery.view());
    let masters = Vec::from_iter(view.topology.owners().filter(|it| !it.failed && !it.suspected));
    let node = fastrand::choice(masters).ok_or(std::io::Error::other("no master serves"))?;
    let (mut connection, _) = discovery.dialer().dial_member(node, Protocol::Resp2).await?;
    name_subscriber(&mut connection, discovery).await?;
    Ok(Session { node_id: node.id.clone(), connection, heard: Instant::now() })
}
