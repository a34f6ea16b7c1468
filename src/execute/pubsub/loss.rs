//! Decides whether the subscribers of a feed that has ended must be told.
//!
//! What was in flight in a node that has crashed is lost like its latest writes, and subscribers
//! stay connected through the failover. Any other loss ends their connections.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::ErrorKind;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::Hub;
use super::audience::{Audience, Recipient};
use super::feed::{Feed, Health};
use crate::cluster::{Cluster, DialError, Node, Profile};
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::Protocol;

/// How long later messages are kept back for a verdict, so that none follows a gap.
const PATIENCE: Duration = Duration::from_secs(1);
const DIAL_PAUSE: Duration = Duration::from_millis(250);
/// The servers' default, for those that do not tell theirs.
const NODE_TIMEOUT: Duration = Duration::from_secs(15);
/// The time that news of a failed or forgotten node may take to reach the proxy.
const NEWS_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Verdict {
    #[default]
    Unasked,
    Awaited,
    /// The node does not answer, and the cluster has not failed it yet.
    Open,
    Crashed,
    Lives,
}

/// The time before a node was given up in which it could pass nothing on.
#[derive(Clone, Copy)]
pub struct Blindness {
    pub since: Instant,
    /// Other nodes took a PUBLISH in it.
    pub has_publishes: bool,
    /// It was cut off from the others, which may yet get what it took meanwhile and repeat it.
    pub was_cut_off: bool,
}

/// What is known about the end of one feed.
#[derive(Default)]
pub struct Loss {
    verdict: Cell<Verdict>,
    /// Those whose subscriptions it carried, by address.
    clients: RefCell<HashMap<usize, Weak<dyn Recipient>>>,
    is_examined: Cell<bool>,
    blindness: Cell<Option<Blindness>>,
    changed: Notify,
}

/// Has the present members of an audience disconnected if the node turns out to live on.
pub fn report(feed: &Rc<Feed>, audience: &Audience) {
    let loss = &feed.loss;
    match loss.verdict.get() {
        Verdict::Lives => return audience.report_gap(),
        Verdict::Crashed => return,
        Verdict::Unasked => {
            loss.verdict.set(Verdict::Awaited);
            spawn_local(investigate(feed.clone()));
        }
        Verdict::Awaited | Verdict::Open => {}
    }
    let clients = audience.clients().into_iter().map(|client| (client.as_ptr().addr(), client));
    loss.clients.borrow_mut().extend(clients);
}

/// Waits briefly for what [`report`] leads to.
pub async fn settled(feed: &Feed) -> Option<Blindness> {
    let loss = &feed.loss;
    while loss.verdict.get() == Verdict::Awaited || !loss.is_examined.get() {
        loss.changed.notified().await;
    }
    loss.blindness.get()
}

/// Runs beside each of a hub's feeds. Standbys are placed when a node becomes doubtful, so that is
/// when the other nodes are asked whether they took a message since it was last heard.
pub async fn watch(hub: Rc<Hub>, feed: Rc<Feed>) {
    let mut blindness = None;
    loop {
        feed.until(|health| health != Health::Well).await;
        if feed.is_closed() {
            break;
        }
        let examined = examine(&hub, &feed, feed.heard_until()).await;
        feed.until(|health| health == Health::Well || health == Health::Closed).await;
        blindness = feed.is_closed().then_some(examined);
    }
    // It still answered, but the other nodes' messages had stopped reaching it.
    if blindness.is_none() && feed.was_written_off() {
        let has_failed = has_failed(&feed.cluster, &feed.node);
        let since = Instant::now().checked_sub(NEWS_DELAY).unwrap_or(feed.heard_until());
        if has_failed && feed.frames_heard() > 0 {
            spawn_local(follow_cut_off(hub.clone(), feed.node.clone()));
        }
        blindness =
            Some(Blindness { was_cut_off: has_failed, ..examine(&hub, &feed, since).await });
    }
    feed.loss.blindness.set(blindness);
    feed.loss.is_examined.set(true);
    feed.loss.changed.notify_waiters();
}

/// A master that is cut off takes the PUBLISHes of its slots until it is replaced or is back, and
/// cannot pass them on. Subscribers on other nodes are told then, so that those who have subscribed
/// again meanwhile are told too.
async fn follow_cut_off(hub: Rc<Hub>, node: Rc<Node>) {
    let owns = |slot| hub.cluster.owner(slot).is_some_and(|it| Rc::ptr_eq(&it, &node));
    let slots: Vec<_> = (0..SLOT_COUNT as Slot).filter(|slot| owns(*slot)).collect();
    let Some(first) = slots.first() else { return };
    while owns(*first) && has_failed(&hub.cluster, &node) {
        sleep(DIAL_PAUSE).await;
    }
    hub.report_gap_in(|slot| slots.binary_search(&slot).is_ok()).await;
}

async fn examine(hub: &Hub, feed: &Rc<Feed>, since: Instant) -> Blindness {
    let others = hub.open_feeds().into_iter().filter(|other| !Rc::ptr_eq(other, feed));
    let answers = others.map(async |other| other.has_published_since(since).await);
    Blindness { since, has_publishes: join_all(answers).await.contains(&true), was_cut_off: false }
}

pub fn has_failed(cluster: &Cluster, node: &Node) -> bool {
    cluster.view().topology.nodes.iter().any(|it| it.id == node.id && it.failed)
}

fn node_timeout(feed: &Feed) -> Duration {
    feed.cluster.view().facts.node_timeout.unwrap_or(NODE_TIMEOUT)
}

async fn investigate(feed: Rc<Feed>) {
    let loss = &feed.loss;
    let decide = |verdict| {
        loss.verdict.set(verdict);
        loss.changed.notify_waiters();
    };
    let mut outcome = std::pin::pin!(fate_of(&feed, || decide(Verdict::Open)));
    let verdict = match timeout(PATIENCE, &mut outcome).await {
        Ok(verdict) => verdict,
        Err(_) => {
            decide(Verdict::Open);
            outcome.await
        }
    };
    let clients = loss.clients.take();
    if verdict == Verdict::Lives {
        tracing::warn!(
            "a subscriber connection to node {} ended, so its subscribers are disconnected; if \
             the node closed it, see its client-output-buffer-limit pubsub",
            feed.node.address
        );
        clients.values().filter_map(Weak::upgrade).for_each(|client| client.disconnect());
    }
    decide(verdict);
}

/// A node that cannot be reached, and that the cluster does not fail, lives on beyond reach.
async fn fate_of(feed: &Feed, on_no_answer: impl Fn()) -> Verdict {
    let (node, deadline) = (&feed.node, Instant::now() + node_timeout(feed) * 2 + NEWS_DELAY);
    while !node.is_written_off() {
        if Instant::now() > deadline {
            return Verdict::Lives;
        }
        let (dialer, profile) = (feed.cluster.discovery.dialer(), Profile::own(Protocol::Resp3));
        match node.connect(&dialer, &profile).await {
            Ok(_) if node.run_id() == feed.run_id() => return Verdict::Lives,
            Ok(_) | Err(DialError::Impostor(_)) => break,
            Err(DialError::Refused { .. } | DialError::OwnCredentials(_)) => return Verdict::Lives,
            Err(DialError::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => break,
            Err(_) => on_no_answer(),
        }
        feed.cluster.discovery.refresh_soon();
        sleep(DIAL_PAUSE).await;
    }
    Verdict::Crashed
}
