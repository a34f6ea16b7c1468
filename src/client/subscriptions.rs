//! A client's subscriptions.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::sweep::Reason;
use super::{Client, Worker};
use crate::cluster::Unit;
use crate::command::{Call, PubSub};
use crate::config::AuthMode;
use crate::execute::pubsub::{Family, Recipient, Subscriptions};
use crate::net::Piece;
use crate::resp::{Protocol, Reply};

/// How often the cluster is asked whether its users may still hear what they subscribe to.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
const NAMES_PER_CHECK: usize = 1000;

#[derive(Default)]
pub(super) struct State(RefCell<Option<Rc<Subscriptions>>>);

impl Client {
    /// Channels, patterns and sharded channels.
    pub(super) fn subscription_counts(&self) -> [usize; 3] {
        let subscriptions = self.subscriptions.0.borrow();
        subscriptions.as_ref().map_or([0; 3], |it| Family::ALL.map(|family| it.count(family)))
    }

    /// The reply may hold several frames.
    pub(super) async fn subscription_command(self: &Rc<Self>, kind: PubSub, call: &Call) -> Reply {
        let (hub, client) = (self.worker.executor.hub.clone(), Rc::downgrade(self));
        let create = || Rc::new(Subscriptions::new(hub, client));
        let subscriptions = self.subscriptions.0.borrow_mut().get_or_insert_with(create).clone();
        let names: Vec<_> = call.view().args().skip(1).collect();
        let (family, is_subscribe) = match kind {
            PubSub::Subscribe => (Family::Channel, true),
            PubSub::Unsubscribe => (Family::Channel, false),
            PubSub::PatternSubscribe => (Family::Pattern, true),
            PubSub::PatternUnsubscribe => (Family::Pattern, false),
            PubSub::ShardSubscribe => (Family::Shard, true),
            PubSub::ShardUnsubscribe => (Family::Shard, false),
        };
        if is_subscribe {
            subscriptions.subscribe(self.protocol(), family, &names).await
        } else {
            subscriptions.unsubscribe(self.protocol(), family, &names).await
        }
    }

    /// On RESET and disconnecting.
    pub(super) fn end_subscriptions(&self) {
        self.subscriptions.0.take();
    }

    /// The cluster user that it acts as, and its subscriptions of one family.
    fn subscribed_as(&self, family: Family) -> Option<(Vec<u8>, Vec<Bytes>)> {
        let names = self.subscriptions.0.borrow().as_ref()?.names(family);
        Some((self.session.borrow().user.as_ref()?.username.clone(), names))
    }
}

impl Recipient for Client {
    fn protocol(&self) -> Protocol {
        Client::protocol(self)
    }

    fn send(&self, frame: &Reply) {
        self.push(Piece::of(frame.raw()));
    }
}

impl Worker {
    /// A server drops a subscriber whose user loses the channel. The nodes know only the proxy's
    /// own user as a subscriber, so the question has to be asked.
    pub(super) async fn keep_checking_subscribers(self: Rc<Self>) {
        while self.snapshot().settings.clients.auth == AuthMode::Cluster {
            tokio::time::sleep(CHECK_PERIOD).await;
            for family in Family::ALL {
                self.check_subscribers(family).await;
            }
        }
    }

    async fn check_subscribers(&self, family: Family) {
        let mut names_by_user = HashMap::<_, BTreeSet<_>>::new();
        self.each_client(|client| {
            if let Some((username, names)) = client.subscribed_as(family) {
                names_by_user.entry(username).or_default().extend(names);
            }
        });
        for (username, names) in names_by_user {
            let denied = self.denied_among(&username, family, &Vec::from_iter(names)).await;
            if denied.is_empty() {
                continue;
            }
            self.each_client(|client| {
                if let Some((user, names)) = client.subscribed_as(family)
                    && user == username
                    && names.iter().any(|name| denied.contains(name))
                {
                    client.drop_for(Reason::Revoked);
                }
            });
        }
    }

    /// A verdict is on a whole command, so a batch that is denied is asked about in halves.
    async fn denied_among(&self, user: &[u8], family: Family, names: &[Bytes]) -> BTreeSet<Bytes> {
        let (mut batches, mut denied) =
            (Vec::from_iter(names.chunks(NAMES_PER_CHECK)), BTreeSet::new());
        while let Some(batch) = batches.pop() {
            let mut args = vec![&b"ACL"[..], b"DRYRUN", user, family.subscribe().as_bytes()];
            args.extend(batch.iter().map(|name| &name[..]));
            let slot = self.executor.cluster.any_slot();
            match (self.anonymous.gateway.try_run(slot, &Unit::read(&args)).await, batch) {
                // An outage takes nobody's rights away, and a deleted user fails to verify.
                (Err(_), _) => break,
                (Ok(verdict), _) if verdict == Reply::OK => {}
                (Ok(_), [name]) => denied.extend([name.clone()]),
                (Ok(_), _) => batches.extend(batch.chunks(batch.len().div_ceil(2))),
            }
        }
        denied
    }
}
