//! CLIENT TRACKING's BCAST mode: every master reports the changes to keys with certain prefixes.
//!
//! A connection cannot give up a prefix or take on one that overlaps, so a broadcast keeps its
//! prefixes for life and has connections of its own. Clients share any that covers theirs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use prometheus::IntGauge;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::cluster::{Cluster, Failure, Node};
use crate::execute::pubsub::feed::{Feed, Listener};
use crate::keyspace::RESERVED;
use crate::resp::Reply;

const ROUND: Duration = Duration::from_millis(100);
/// Past this many in one worker, or with more prefixes than this, a broadcast takes all keys.
const MAX_NARROW_BROADCASTS: usize = 4;
const MAX_PREFIXES: usize = 64;

pub trait Receiver {
    /// `None` stands for any key.
    fn on_broadcast(&self, stored_keys: Option<&[Bytes]>);
}

pub struct Broadcast {
    cluster: Rc<Cluster>,
    open_feeds: IntGauge,
    /// Of stored names. None starts with another.
    prefixes: Vec<Vec<u8>>,
    /// By address.
    pub trackers: RefCell<HashMap<usize, Weak<dyn Receiver>>>,
    /// By the node's index.
    masters: RefCell<HashMap<usize, Rc<MasterFeed>>>,
    refusal: RefCell<Option<Reply>>,
    changed: Notify,
}

struct MasterFeed {
    feed: Rc<Feed>,
    is_confirmed: Cell<bool>,
}

impl Broadcast {
    /// One that reports at least the keys with these prefixes, in every database and pin.
    pub fn covering(
        wanted: &BTreeSet<Vec<u8>>,
        broadcasts: &mut Vec<Weak<Self>>,
        cluster: &Rc<Cluster>,
        open_feeds: &IntGauge,
    ) -> Rc<Self> {
        broadcasts.retain(|broadcast| broadcast.strong_count() > 0);
        let covers = |it: &Rc<Self>| {
            wanted.iter().all(|prefix| it.prefixes.iter().any(|own| prefix.starts_with(own)))
        };
        if let Some(broadcast) = broadcasts.iter().filter_map(Weak::upgrade).find(covers) {
            return broadcast;
        }
        let mut prefixes = vec![Vec::new()];
        if broadcasts.len() < MAX_NARROW_BROADCASTS && wanted.len() <= MAX_PREFIXES {
            prefixes = wanted.iter().cloned().chain([RESERVED.to_vec()]).collect();
            prefixes.sort();
            prefixes.dedup_by(|later, earlier| later.starts_with(earlier));
        }
        let (cluster, open_feeds) = (cluster.clone(), open_feeds.clone());
        let (trackers, masters, refusal, changed) = Default::default();
        let broadcast =
            Rc::new(Self { cluster, open_feeds, prefixes, trackers, masters, refusal, changed });
        broadcasts.push(Rc::downgrade(&broadcast));
        broadcast.follow_masters();
        let (cluster, kept) = (broadcast.cluster.clone(), Rc::downgrade(&broadcast));
        tokio::task::spawn_local(async move {
            while kept.upgrade().inspect(Self::follow_masters).is_some() {
                let _ = timeout(ROUND, cluster.changed()).await;
            }
        });
        broadcast
    }

    /// Waits for the masters that answer. One that does so later causes a flush.
    pub async fn established(&self) -> Result<(), Reply> {
        let cluster = &self.cluster;
        let is_settled = || {
            let masters = self.masters.borrow();
            let is_pending =
                |it: &Rc<MasterFeed>| !it.is_confirmed.get() && it.feed.is_worth_waiting_for();
            masters.values().any(|master| master.is_confirmed.get())
                && !masters.values().any(is_pending)
        };
        let settled = async {
            while self.refusal.borrow().is_none() && !is_settled() {
                self.changed.notified().await;
            }
        };
        let settings = &cluster.discovery.dialer().settings;
        if timeout(settings.hold.max(settings.timeout), settled).await.is_err() {
            let (hold, reason) = (settings.hold, "no master can be reached".into());
            return Err(cluster.count(Failure::HoldExpired { hold, reason }).into());
        }
        self.catch_up().await;
        self.refusal.borrow().as_ref().map_or(Ok(()), |refusal| {
            Err(Reply::error(format!("ERR slotmux: a node refused to track: {}", refusal.text())))
        })
    }

    /// Waits for what the masters have reported so far.
    pub async fn catch_up(&self) {
        let pings: Vec<_> =
            self.masters.borrow().values().map(|it| it.feed.call(&["PING"])).collect();
        join_all(pings).await;
    }

    /// Changes go unreported between the loss of a master and the next one's confirmation, and a
    /// client may fill its cache meanwhile. So it is told to flush at both ends.
    fn follow_masters(self: &Rc<Self>) {
        let mut has_lost_one = false;
        self.masters.borrow_mut().retain(|_, master| {
            if !master.feed.node.is_master() {
                master.feed.close();
            }
            has_lost_one |= master.feed.is_closed() && master.is_confirmed.take();
            !master.feed.is_due_for_retry()
        });
        if has_lost_one {
            self.announce(None);
        }
        for node in self.cluster.nodes() {
            if node.is_master() && !node.is_written_off() {
                self.masters
                    .borrow_mut()
                    .entry(node.index)
                    .or_insert_with(|| self.listen_to(&node));
            }
        }
        self.changed.notify_waiters();
    }

    fn listen_to(self: &Rc<Self>, node: &Rc<Node>) -> Rc<MasterFeed> {
        let broadcast = Rc::downgrade(self);
        let feed = Feed::open(&self.cluster, node, broadcast.clone(), self.open_feeds.clone());
        let master = Rc::new(MasterFeed { feed, is_confirmed: Cell::new(false) });
        let mut request = vec![&b"CLIENT"[..], b"TRACKING", b"ON", b"BCAST"];
        request.extend(self.prefixes.iter().flat_map(|prefix| [&b"PREFIX"[..], prefix]));
        let asking = Rc::downgrade(&master);
        master.feed.send(&request, move |reply| {
            let (Some(broadcast), Some(master)) = (broadcast.upgrade(), asking.upgrade()) else {
                return;
            };
            let is_passing = reply.is_error_of("BUSY") || reply.is_error_of("LOADING");
            master.is_confirmed.set(!reply.is_error());
            if reply.is_error() {
                master.feed.close_for_a_while();
            }
            broadcast.refusal.replace(reply.into_result().err().filter(|_| !is_passing));
            broadcast.announce(None);
            broadcast.changed.notify_waiters();
        });
        master
    }

    fn announce(&self, stored_keys: Option<&[Bytes]>) {
        let trackers: Vec<_> = self.trackers.borrow().values().filter_map(Weak::upgrade).collect();
        trackers.iter().for_each(|tracker| tracker.on_broadcast(stored_keys));
    }
}

impl Listener for Broadcast {
    fn hear(&self, _: &Rc<Feed>, push: Reply) -> Option<JoinHandle<()>> {
        let keys = push.elements().nth(1)?;
        let stored_keys: Vec<_> = keys.elements().filter_map(|key| key.to_bytes()).collect();
        self.announce((!keys.is_null()).then_some(&stored_keys));
        None
    }
}

impl Drop for Broadcast {
    fn drop(&mut self) {
        self.masters.take().values().for_each(|master| master.feed.close());
    }
}
