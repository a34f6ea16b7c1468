//! Finds out whether the subscribers of a feed that has ended must be told, and tells them.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::gate::Recipient;
use super::subscribers::Subscribers;
use crate::cluster::{Cluster, FeedLoss, Node, Profile, after_feed_loss};
use crate::net::{Signal, Turn};
use crate::resp::Protocol;

/// How long later messages are kept back for a verdict, so that none follows a gap.
const PATIENCE: Duration = Duration::from_secs(1);
const DIAL_PAUSE: Duration = Duration::from_millis(250);
/// The servers' default, for those that do not tell theirs.
const NODE_TIMEOUT: Duration = Duration::from_secs(15);
/// The time that news of a failed or forgotten node may take to reach the proxy.
pub const NEWS_DELAY: Duration = Duration::from_secs(2);

/// The time before a node was given up in which it could pass nothing on.
#[derive(Clone, Copy)]
pub struct Outage {
    pub since: Instant,
    /// Other nodes took a PUBLISH in it.
    pub has_publishes: bool,
    /// It was cut off from the others, which may yet get what it took meanwhile and repeat it.
    pub was_cut_off: bool,
}

/// What is known about the end of one feed.
pub struct Loss {
    cluster: Rc<Cluster>,
    node: Rc<Node>,
    /// That of the server when it was connected to.
    pub run_id: OnceCell<String>,
    is_reported: Cell<bool>,
    verdict: Cell<Option<FeedLoss>>,
    /// Those whose subscriptions it carried, by address.
    clients: RefCell<HashMap<usize, Weak<dyn Recipient>>>,
    outage: OnceCell<Option<Outage>>,
    changed: Signal,
}

impl Loss {
    pub fn new(cluster: Rc<Cluster>, node: Rc<Node>) -> Rc<Self> {
        let (run_id, is_reported, verdict, clients, outage, changed) = Default::default();
        Rc::new(Self { cluster, node, run_id, is_reported, verdict, clients, outage, changed })
    }

    /// Has the present subscribers disconnected if the node turns out to live on.
    pub fn report(self: &Rc<Self>, subscribers: &Subscribers) {
        match self.verdict.get() {
            Some(FeedLoss::Disconnect) => return subscribers.report_gap("its feed was closed"),
            Some(FeedLoss::Stay) => return,
            _ if self.is_reported.replace(true) => {}
            _ => drop(spawn_local(self.clone().investigate())),
        }
        let clients = subscribers.clients().into_iter().map(|it| (it.as_ptr().addr(), it));
        self.clients.borrow_mut().extend(clients);
    }

    pub fn note_outage(&self, outage: Option<Outage>) {
        self.outage.get_or_init(|| outage);
        self.changed.fire();
    }

    /// Waits briefly for what [`Self::report`] leads to.
    pub async fn settled(&self) -> Option<Outage> {
        while self.is_reported.get() && self.verdict.get().is_none() || self.outage.get().is_none()
        {
            self.changed.wait().await;
        }
        *self.outage.get()?
    }

    fn decide(&self, verdict: FeedLoss) {
        self.verdict.set(Some(verdict));
        self.changed.fire();
    }

    async fn investigate(self: Rc<Self>) {
        let mut outcome = std::pin::pin!(self.fate_of_node());
        let verdict = match timeout(PATIENCE, &mut outcome).await {
            Ok(verdict) => verdict,
            Err(_) => {
                self.decide(FeedLoss::Undecided);
                outcome.await
            }
        };
        if verdict == FeedLoss::Disconnect {
            tracing::warn!(
                "a subscriber connection to node {} ended, so its subscribers are disconnected; if \
                 the node closed it, see its client-output-buffer-limit pubsub",
                self.node.address
            );
        }
        // More can be reported between two turns.
        let mut turn = Turn::begin();
        while verdict == FeedLoss::Disconnect && !self.clients.borrow().is_empty() {
            for client in self.clients.take().values() {
                client.upgrade().inspect(|client| client.disconnect());
                turn.pass_if_over().await;
            }
        }
        self.clients.take();
        self.decide(verdict);
    }

    /// A node that cannot be reached, and that the cluster does not fail, lives on beyond reach.
    async fn fate_of_node(&self) -> FeedLoss {
        let Self { cluster, node, .. } = self;
        let deadline = Instant::now() + node_timeout(cluster) * 2 + NEWS_DELAY;
        while !node.is_written_off() {
            if Instant::now() > deadline {
                return FeedLoss::Disconnect;
            }
            let (dialer, profile) = (cluster.discovery.dialer(), Profile::own(Protocol::Resp3));
            let redial = node.connect(&dialer, &profile).await;
            match after_feed_loss(redial.map(|_| Some(&node.run_id()) == self.run_id.get())) {
                FeedLoss::Undecided => self.decide(FeedLoss::Undecided),
                verdict => return verdict,
            }
            cluster.discovery.refresh_soon();
            sleep(DIAL_PAUSE).await;
        }
        FeedLoss::Stay
    }
}

pub fn node_timeout(cluster: &Cluster) -> Duration {
    cluster.view().facts.node_timeout.unwrap_or(NODE_TIMEOUT)
}
