//! A thread's ways into the cluster: one for all requests of each profile.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::exchange::UNWRAPPED;
use super::idle::IdleConnections;
use super::node::Trouble;
use super::routes::Routes;
use super::{
    Connection, DialError, Effect, Failure, Link, LinkSet, Node, Outcome, Profile, Query, Refusal,
    Target, after_loss,
};
use crate::keyspace::Slot;
use crate::resp::{Protocol, Reply};

/// How long the writes on a broken link wait for it to be ended on the node as well.
const KILL_DEADLINE: Duration = Duration::from_secs(3);

/// The cluster as one thread sees it: its routing table, and the gateways that are in use.
pub struct Cluster {
    pub(super) routes: Routes,
    pub(super) gateways: RefCell<HashMap<Profile, Rc<Gateway>>>,
    /// Replaced since their credentials were refused. Their open links still need watching.
    pub(super) revoked: RefCell<Vec<Rc<Gateway>>>,
}

impl Deref for Cluster {
    type Target = Routes;

    #[inline]
    fn deref(&self) -> &Routes {
        &self.routes
    }
}

impl Cluster {
    pub fn gateway(self: &Rc<Self>, profile: &Profile) -> Rc<Gateway> {
        let mut gateways = self.gateways.borrow_mut();
        if let Some(gateway) = gateways.get(profile).filter(|gateway| !gateway.is_revoked()) {
            gateway.last_wanted.set(Instant::now());
            return gateway.clone();
        }
        let gateway = Rc::new(Gateway::new(self.clone(), profile.clone()));
        self.revoked.borrow_mut().extend(gateways.insert(profile.clone(), gateway.clone()));
        gateway
    }

    /// How many gateways act as this cluster user.
    pub fn gateways_of(&self, username: &[u8]) -> usize {
        let is_its =
            |profile: &&Profile| profile.user.as_ref().is_some_and(|it| it.username == username);
        self.gateways.borrow().keys().filter(is_its).count()
    }
}

pub struct Gateway {
    pub cluster: Rc<Cluster>,
    pub profile: Profile,
    /// A place for each [`LinkSet`] of each node.
    links: RefCell<Vec<Option<Rc<Link>>>>,
    /// Links to nodes that have left the topology, which may still owe replies.
    departing: RefCell<Vec<Rc<Link>>>,
    pub(super) idle_connections: IdleConnections,
    pub(super) last_wanted: Cell<Instant>,
    is_revoked: Cell<bool>,
    tracking_refused: Cell<bool>,
}

impl Gateway {
    fn new(cluster: Rc<Cluster>, profile: Profile) -> Self {
        Self {
            cluster,
            profile,
            links: RefCell::default(),
            departing: RefCell::default(),
            idle_connections: IdleConnections::default(),
            last_wanted: Cell::new(Instant::now()),
            is_revoked: Cell::new(false),
            tracking_refused: Cell::new(false),
        }
    }

    /// A node has refused the credentials of the profile's user.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.get()
    }

    /// A node has refused CLIENT TRACKING, so changes to keys may go unreported.
    pub fn tracking_refused(&self) -> bool {
        self.tracking_refused.get()
    }

    /// The reply, or why the query should be sent again. Fails for a write that may have run.
    pub fn judge(
        &self,
        node: &Rc<Node>,
        query: &Query,
        outcome: Outcome,
    ) -> Result<Result<Reply, Refusal>, Failure> {
        match &outcome {
            Outcome::Lost => after_loss(query.effect).map_err(|it| self.cluster.count(it))?,
            Outcome::Replied(reply) => self.learn_from(reply.raw()),
            _ => {}
        }
        Ok(outcome.or_refusal(node))
    }

    /// A reply can show that a node has begun to refuse MULTI.
    pub fn learn_from(&self, reply: &[u8]) {
        if UNWRAPPED.raw() == reply {
            self.cluster.discovery.relearn_commands();
        }
    }

    /// The error for a query of several commands, if it must not be sent. Without MULTI they would
    /// run one by one, and without EXEC the next client's would be queued behind them.
    pub fn refuse_transaction(&self, commands: u32) -> Option<Reply> {
        let denial =
            (commands > 1).then(|| self.cluster.view().facts.transaction_denial.clone())??;
        // Other users have rights of their own, which were checked.
        (self.profile.user.is_none() || denial.is_error_of("ERR")).then(|| {
            Reply::error("NOPERM slotmux needs MULTI and EXEC for this, and the nodes refuse one of them; nothing was run")
        })
    }

    /// One attempt on one node. The query is queued before this returns.
    pub fn ask(
        self: &Rc<Self>,
        node: &Rc<Node>,
        query: &Query,
        asking: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        self.ask_on(self.link(node), node, query, asking, false)
    }

    /// Like [`Self::ask`], for a query that may overtake others.
    pub(super) fn ask_as(
        self: &Rc<Self>,
        target: &Target,
        query: &Query,
        is_script: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        let is_limited = !self.profile.tracking && self.cluster.client_memory().is_some();
        let set = match query.effect {
            _ if !is_limited || target.node.is_full() => LinkSet::MAIN,
            Effect::Read => LinkSet::HEAVY,
            Effect::Write => self.free_private_set().unwrap_or(LinkSet::OVERFLOW),
        };
        self.ask_on(self.link_in(set, &target.node), &target.node, query, target.asking, is_script)
    }

    /// A private set that no request is using.
    pub fn free_private_set(&self) -> Option<LinkSet> {
        let links = self.links.borrow();
        LinkSet::private().find(|set| {
            let own = links.iter().skip(set.place(0)).step_by(LinkSet::COUNT.into());
            own.flatten().all(|link| link.is_idle())
        })
    }

    fn ask_on(
        &self,
        link: Option<Rc<Link>>,
        node: &Rc<Node>,
        query: &Query,
        asking: bool,
        is_script: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        let call = match (self.refuse_transaction(query.commands), link) {
            (Some(error), _) => Err(Outcome::Replied(error)),
            (None, Some(link)) => Ok(link.call(query, asking, is_script)),
            (None, None) => Err(Outcome::Refused(node.unavailable("it cannot be reached"))),
        };
        async {
            match call {
                Ok(call) => call.await,
                Err(outcome) => outcome,
            }
        }
    }

    /// The link for a request that needs no special care. `None` if the slot is migrating, has no
    /// owner, or has one that is down.
    #[inline(always)]
    pub fn direct_link(self: &Rc<Self>, set: LinkSet, slot: Slot) -> Option<Rc<Link>> {
        let index = self.cluster.settled_owner(slot)?;
        self.open_link(set.place(index)).or_else(|| self.link_by_index(set, index))
    }

    #[cold]
    fn link_by_index(self: &Rc<Self>, set: LinkSet, index: usize) -> Option<Rc<Link>> {
        self.link_in(set, &self.cluster.node(index)?)
    }

    /// A link to a replica of the slot's owner, or `None` if the owner should serve the read.
    pub fn replica_link(self: &Rc<Self>, slot: Slot) -> Option<Rc<Link>> {
        self.link_in(LinkSet::REPLICA, &self.cluster.choose_replica(slot)?)
    }

    /// `None` if the node is known to be down.
    pub fn link(self: &Rc<Self>, node: &Rc<Node>) -> Option<Rc<Link>> {
        self.link_in(LinkSet::MAIN, node)
    }

    pub(super) fn can_reach(&self, node: &Node) -> bool {
        let is_linked = || {
            self.open_link(LinkSet::MAIN.place(node.index))
                .is_some_and(|link| link.is_established())
        };
        !node.has_left.get() && (!node.is_down() || is_linked())
    }

    #[inline(always)]
    fn open_link(&self, place: usize) -> Option<Rc<Link>> {
        self.links.borrow().get(place)?.as_ref().filter(|link| !link.is_closed()).cloned()
    }

    fn link_in(self: &Rc<Self>, set: LinkSet, node: &Rc<Node>) -> Option<Rc<Link>> {
        let place = set.place(node.index);
        if node.has_left.get() {
            return None;
        }
        if let Some(link) = self.open_link(place) {
            return Some(link);
        }
        if node.is_down() || self.is_revoked() {
            return None;
        }
        let link =
            Link::new(node.clone(), set, self.cluster.reactor.clone(), self.cluster.reply_budget());
        let mut links = self.links.borrow_mut();
        let length = links.len().max(place + 1);
        links.resize(length, None);
        links[place] = Some(link.clone());
        tokio::task::spawn_local(self.clone().drive(link.clone()));
        Some(link)
    }

    /// A connection of the caller's own, as the profile's user and without tracking.
    pub async fn connect(&self, node: &Node) -> Result<Connection, DialError> {
        let connection = node.connect(&self.cluster.discovery.dialer(), &self.profile).await;
        if let Err(DialError::UserCredentials(_)) = connection {
            self.is_revoked.set(true);
        }
        connection
    }

    /// Holds a failed dial against the node, unless it was the user's credentials that failed.
    pub(super) fn blame(&self, node: &Rc<Node>, error: DialError) -> Trouble {
        let is_users = matches!(error, DialError::UserCredentials(_));
        let trouble = Trouble::Dial(error.into());
        match is_users {
            true => self.is_revoked.set(true),
            false => self.cluster.mark_down(node, &trouble),
        }
        trouble
    }

    /// RESP2 has no pushes, so a link that tracks comes with a connection for its invalidations.
    async fn prepare(
        &self,
        node: &Node,
        as_replica: bool,
    ) -> Result<(Connection, Option<Connection>), DialError> {
        // The proxy's own user sets the connection up, so a client's needs no rights for that.
        let own = Profile { db: self.profile.db, ..Profile::own(self.profile.protocol) };
        let dialer = self.cluster.discovery.dialer();
        let mut connection = node.connect(&dialer, &own).await?;
        if as_replica {
            DialError::check("READONLY", connection.call(&["READONLY"]).await?)?;
        }
        let mut companion = None;
        if self.profile.tracking {
            let mut request = ["CLIENT", "TRACKING", "ON"].map(String::from).to_vec();
            if self.profile.protocol == Protocol::Resp2 {
                let opened = node.connect(&dialer, &Profile::own(Protocol::Resp3)).await?;
                request.extend(["REDIRECT".into(), opened.id.unwrap_or_default().to_string()]);
                companion = Some(opened);
            }
            if connection.call(&request).await?.is_error() {
                self.tracking_refused.set(true);
            }
        }
        if let Some(user) = &self.profile.user {
            connection.become_user(user).await?;
        }
        Ok((connection, companion))
    }

    async fn drive(self: Rc<Self>, link: Rc<Link>) {
        let (cluster, tracking) = (self.cluster.clone(), self.profile.tracking);
        let connection = tokio::select! {
            biased;
            () = link.closed.cancelled() => return,
            connection = Box::pin(self.prepare(&link.node, link.set == LinkSet::REPLICA)) => connection,
        };
        let (connection, companion) = match connection {
            Ok(connection) => connection,
            Err(error) => return link.close(self.blame(&link.node, error)),
        };
        // An open link must not keep a gateway that no client uses any more.
        let gateway = Rc::downgrade(&self);
        drop(self);
        let connections = &cluster.discovery.counters.connections;
        let gauge = connections.with_label_values(&[link.node.address.to_string()]);
        gauge.inc();
        let serving = link.serve(connection, &cluster);
        let why = match companion {
            None => serving.await,
            Some(companion) => tokio::select! {
                why = serving => why,
                why = Box::pin(pass_on_invalidations(companion, &cluster)) => why,
            },
        };
        gauge.dec();
        if !link.is_closed() {
            tracing::debug!("a connection to node {} ended: {why}", link.node.address);
            if let Some(gateway) = gateway.upgrade() {
                Box::pin(gateway.fence_off(&link, &why)).await;
            }
            link.close(&why);
            cluster.discovery.relearn_from(&link.node.id);
        }
        if tracking {
            cluster.watches.invalidate_all();
        }
    }

    /// The other links that may carry the next write of a client that has one on `link`.
    pub(super) fn successors(&self, link: &Link) -> Vec<Rc<Link>> {
        let has_limits = self.cluster.client_memory().is_some();
        let mut others = self.open_links();
        others.retain(|it| Rc::ptr_eq(&it.node, &link.node) && it.set != link.set);
        others.retain(|it| it.set.carries_writes(has_limits));
        others.retain(|_| link.set.carries_writes(has_limits) && link.awaits_reply());
        others
    }

    /// A write on a broken link must not run after its client's next one. Each new connection sees
    /// to that, so one is made before the client is told, or else no open link is left.
    async fn fence_off(&self, link: &Link, why: &io::Error) {
        if self.successors(link).is_empty() {
            return;
        }
        link.abandon();
        let (dialer, own) = (self.cluster.discovery.dialer(), Profile::default());
        if !matches!(timeout(KILL_DEADLINE, link.node.connect(&dialer, &own)).await, Ok(Ok(_))) {
            self.successors(link).iter().for_each(|other| other.close(why));
        }
    }

    /// The place of a node that has left may go to another, so its links are kept elsewhere.
    pub(super) fn set_aside_departed(&self) {
        let (mut links, mut departing) = (self.links.borrow_mut(), self.departing.borrow_mut());
        departing.extend(links.iter_mut().filter_map(|it| it.take_if(|it| it.node.has_left.get())));
        departing.retain(|link| !link.is_closed());
    }

    pub(super) fn open_links(&self) -> Vec<Rc<Link>> {
        let (links, departing) = (self.links.borrow(), self.departing.borrow());
        links.iter().flatten().chain(&*departing).filter(|it| !it.is_closed()).cloned().collect()
    }
}

/// Returns why the connection ended.
async fn pass_on_invalidations(mut connection: Connection, cluster: &Cluster) -> io::Error {
    loop {
        match connection.receive().await {
            Ok(push) => cluster.watches.on_push(&push),
            Err(error) => return error,
        }
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let links = self.links.take().into_iter().flatten().chain(self.departing.take());
        links.for_each(|link| link.close("no client uses it"));
    }
}
