//! The way into the cluster for all requests of one profile on one thread.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::lease::IdleConnection;
use super::{
    Cluster, Connection, DialError, Effect, Failure, Link, LinkSet, Node, Outcome, Profile, Query,
    Reason, Refusal, Retry, Target,
};
use crate::keyspace::Slot;
use crate::resp::{Protocol, Reply};

/// How long the writes on a broken link wait for it to be ended on the node as well.
const KILL_DEADLINE: Duration = Duration::from_secs(3);
/// How long a link other than the main one stays open without use.
const IDLE_LIFETIME: Duration = Duration::from_secs(30);

pub struct Gateway {
    pub cluster: Rc<Cluster>,
    pub profile: Profile,
    /// A place for each [`LinkSet`] of each node.
    links: RefCell<Vec<Option<Rc<Link>>>>,
    /// Links to nodes that have left the topology, which may still owe replies.
    departing: RefCell<Vec<Rc<Link>>>,
    pub(super) idle_connections: RefCell<Vec<IdleConnection>>,
    pub(super) last_wanted: Cell<Instant>,
    is_revoked: Cell<bool>,
    tracking_refused: Cell<bool>,
}

impl Gateway {
    pub(super) fn new(cluster: Rc<Cluster>, profile: Profile) -> Self {
        Self {
            cluster,
            profile,
            links: RefCell::default(),
            departing: RefCell::default(),
            idle_connections: RefCell::default(),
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

    /// Runs a query on the owner of a slot, following redirects and waiting out outages for up to
    /// `cluster.hold`. Concurrent calls may overtake one another.
    pub async fn run(self: &Rc<Self>, slot: Slot, query: &Query) -> Result<Reply, Failure> {
        self.run_with(Retry::new(self, slot), query).await
    }

    /// Like [`Self::run`], with a [`Retry`] of the caller's own.
    pub async fn run_with(
        self: &Rc<Self>,
        mut retry: Retry,
        query: &Query,
    ) -> Result<Reply, Failure> {
        loop {
            let target = retry.target().await?;
            match retry.attempt(&target, query, false).await? {
                Ok(reply) => return Ok(reply),
                Err(refusal) => retry.absorb(refusal).await?,
            }
        }
    }

    /// Like [`Self::run`], but `None` if a migration has torn the query's keys apart, which may last.
    pub async fn run_unless_torn(
        self: &Rc<Self>,
        slot: Slot,
        query: &Query,
    ) -> Result<Option<Reply>, Failure> {
        let mut retry = Retry::new(self, slot);
        loop {
            let target = retry.target().await?;
            match retry.attempt(&target, query, false).await? {
                Ok(reply) => return Ok(Some(reply)),
                Err(refusal) if refusal.reason == Reason::TryAgain => return Ok(None),
                Err(refusal) => retry.absorb(refusal).await?,
            }
        }
    }

    /// The reply, or why the query should be sent again. Fails for a write that may have run.
    pub fn judge(
        &self,
        node: &Rc<Node>,
        query: &Query,
        outcome: Outcome,
    ) -> Result<Result<Reply, Refusal>, Failure> {
        if matches!(outcome, Outcome::Lost) && query.effect == Effect::Write {
            return Err(self.cluster.count(Failure::OutcomeUnknown));
        }
        Ok(outcome.or_refusal(node))
    }

    /// Like [`Self::run`], with the node's errors and the proxy's both as `Err`.
    pub async fn try_run(self: &Rc<Self>, slot: Slot, query: &Query) -> Result<Reply, Reply> {
        self.run(slot, query).await?.into_result()
    }

    /// Like [`Self::try_run`], for a query that any master can answer.
    pub async fn try_run_anywhere(self: &Rc<Self>, query: &Query) -> Result<Reply, Reply> {
        self.try_run(self.cluster.any_slot(), query).await
    }

    /// One attempt on one node. The query is queued before this returns.
    pub fn ask(
        self: &Rc<Self>,
        node: &Rc<Node>,
        query: &Query,
        asking: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        Self::ask_on(self.link(node), node, query, asking, false)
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
        Self::ask_on(self.link_in(set, &target.node), &target.node, query, target.asking, is_script)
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
        link: Option<Rc<Link>>,
        node: &Rc<Node>,
        query: &Query,
        asking: bool,
        is_script: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        let call = link.map(|link| link.call(query, asking, is_script));
        let call = call.ok_or_else(|| node.unavailable("it cannot be reached"));
        async {
            match call {
                Ok(call) => call.await,
                Err(refusal) => Outcome::Refused(refusal),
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

    /// RESP2 has no pushes, so a link that tracks comes with a connection for its invalidations.
    async fn prepare(
        &self,
        node: &Node,
        as_replica: bool,
    ) -> Result<(Connection, Option<Connection>), DialError> {
        // The proxy's own user sets the connection up, so a client's needs no rights for that.
        let (dialer, own) = (self.cluster.discovery.dialer(), Profile::own(self.profile.protocol));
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
            () = link.closed.notified() => return,
            connection = Box::pin(self.prepare(&link.node, link.set == LinkSet::REPLICA)) => connection,
        };
        let (connection, companion) = match connection {
            Ok(connection) => connection,
            Err(error) => {
                match error {
                    DialError::UserCredentials(_) => self.is_revoked.set(true),
                    _ => cluster.mark_down(&link.node, &error.to_string()),
                }
                return link.close(&error.to_string());
            }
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
    fn successors(&self, link: &Link) -> Vec<Rc<Link>> {
        let has_limits = self.cluster.client_memory().is_some();
        let mut others = self.open_links();
        others.retain(|it| Rc::ptr_eq(&it.node, &link.node) && it.set != link.set);
        others.retain(|it| it.set.carries_writes(has_limits));
        others.retain(|_| link.set.carries_writes(has_limits) && link.awaits_reply());
        others
    }

    /// A write on a broken link must not run after its client's next one. Each new connection sees
    /// to that, so one is made before the client is told, or else no open link is left.
    async fn fence_off(&self, link: &Link, why: &str) {
        if self.successors(link).is_empty() {
            return;
        }
        link.abandon();
        let (dialer, own) = (self.cluster.discovery.dialer(), Profile::default());
        if !matches!(timeout(KILL_DEADLINE, link.node.connect(&dialer, &own)).await, Ok(Ok(_))) {
            self.successors(link).iter().for_each(|other| other.close(why));
        }
    }

    pub(super) fn open_links(&self) -> Vec<Rc<Link>> {
        let (links, departing) = (self.links.borrow(), self.departing.borrow());
        links.iter().flatten().chain(&*departing).filter(|it| !it.is_closed()).cloned().collect()
    }

    /// Closes the links that are not worth waiting on. Returns whether any owes a reply.
    pub(super) fn inspect_links(&self) -> bool {
        let (mut links, mut departing) = (self.links.borrow_mut(), self.departing.borrow_mut());
        // The place of a node that has left may go to another.
        departing.extend(links.iter_mut().filter_map(|it| it.take_if(|it| it.node.has_left.get())));
        departing.retain(|link| !link.is_closed());
        drop((links, departing));
        let (open, budget) = (self.open_links(), self.cluster.reply_budget());
        for link in &open {
            link.adjust_window(budget);
            if let Some(why) = self.cluster.case_against(link) {
                self.cluster.mark_down(&link.node, why);
                self.successors(link).iter().chain([link]).for_each(|link| link.close(why));
            } else if link.set != LinkSet::MAIN && link.idle_time() > IDLE_LIFETIME {
                link.close("it is not in use");
            }
        }
        open.iter().any(|link| !link.is_idle())
    }
}

/// Returns why the connection ended.
async fn pass_on_invalidations(mut connection: Connection, cluster: &Cluster) -> String {
    loop {
        match connection.receive().await {
            Ok(push) => cluster.watches.on_push(&push),
            Err(error) => return error.to_string(),
        }
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let links = self.links.take().into_iter().flatten().chain(self.departing.take());
        links.for_each(|link| link.close("no client uses it"));
    }
}
