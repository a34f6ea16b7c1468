//! CLIENT TRACKING's BCAST mode: every master reports the changes to keys with certain prefixes.
//!
//! A connection cannot give up a prefix or take on one that overlaps, so a broadcast keeps its
//! prefixes for life and has connections of its own. Clients share any that covers theirs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::feed::{Feed, Listener};
use super::{Hub, Tracker};
use crate::cluster::{Failure, Node};
use crate::keyspace::RESERVED;
use crate::resp::Reply;

const ROUND: Duration = Duration::from_millis(100);
/// Past this many in one worker, or with more prefixes than this, a broadcast takes all keys.
const MAX_NARROW_BROADCASTS: usize = 4;
const MAX_PREFIXES: usize = 64;

pub(super) struct Broadcast {
    hub: Rc<Hub>,
    /// Of stored names. None starts with another.
    prefixes: Vec<Vec<u8>>,
    /// By address.
    pub trackers: RefCell<HashMap<usize, Weak<Tracker>>>,
    /// By the node's index.
    posts: RefCell<HashMap<usize, Rc<Post>>>,
    refusal: RefCell<Option<Reply>>,
    changed: Notify,
}

struct Post {
    feed: Rc<Feed>,
    is_confirmed: Cell<bool>,
}

impl Broadcast {
    /// One that reports at least the keys with these prefixes, in every database and pin.
    pub fn covering(hub: &Rc<Hub>, wanted: &BTreeSet<Vec<u8>>) -> Rc<Self> {
        let mut broadcasts = hub.broadcasts.borrow_mut();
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
        let (hub, (trackers, posts, refusal)) = (hub.clone(), Default::default());
        let broadcast =
            Rc::new(Self { hub, prefixes, trackers, posts, refusal, changed: Notify::new() });
        broadcasts.push(Rc::downgrade(&broadcast));
        broadcast.follow_masters();
        let (cluster, kept) = (broadcast.hub.cluster.clone(), Rc::downgrade(&broadcast));
        tokio::task::spawn_local(async move {
            while kept.upgrade().inspect(Self::follow_masters).is_some() {
                let _ = timeout(ROUND, cluster.changed()).await;
            }
        });
        broadcast
    }

    /// Waits for the masters that answer. One that does so later causes a flush.
    pub async fn established(&self) -> Result<(), Reply> {
        let cluster = &self.hub.cluster;
        let is_settled = || {
            let posts = self.posts.borrow();
            let is_pending =
                |it: &Rc<Post>| !it.is_confirmed.get() && it.feed.is_worth_waiting_for();
            posts.values().any(|post| post.is_confirmed.get()) && !posts.values().any(is_pending)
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
            self.posts.borrow().values().map(|it| it.feed.call(&["PING"])).collect();
        join_all(pings).await;
    }

    /// Changes go unreported between the loss of a master and the next one's confirmation, and a
    /// client may fill its cache meanwhile. So it is told to flush at both ends.
    fn follow_masters(self: &Rc<Self>) {
        let mut has_lost_one = false;
        self.posts.borrow_mut().retain(|_, post| {
            if !post.feed.node.is_master() {
                post.feed.close();
            }
            has_lost_one |= post.feed.is_closed() && post.is_confirmed.take();
            !post.feed.is_due_for_retry()
        });
        if has_lost_one {
            self.flush();
        }
        for node in self.hub.cluster.nodes() {
            if node.is_master() && !node.is_written_off() {
                self.posts.borrow_mut().entry(node.index).or_insert_with(|| self.open_post(&node));
            }
        }
        self.changed.notify_waiters();
    }

    fn open_post(self: &Rc<Self>, node: &Rc<Node>) -> Rc<Post> {
        let (hub, broadcast) = (&self.hub, Rc::downgrade(self));
        let feed = Feed::open(&hub.cluster, node, broadcast.clone(), hub.registry.feeds.clone());
        let post = Rc::new(Post { feed, is_confirmed: Cell::new(false) });
        let mut request = vec![&b"CLIENT"[..], b"TRACKING", b"ON", b"BCAST"];
        request.extend(self.prefixes.iter().flat_map(|prefix| [&b"PREFIX"[..], prefix]));
        let asking = Rc::downgrade(&post);
        post.feed.send(&request, move |reply| {
            let (Some(broadcast), Some(post)) = (broadcast.upgrade(), asking.upgrade()) else {
                return;
            };
            let is_passing = reply.is_error_of("BUSY") || reply.is_error_of("LOADING");
            post.is_confirmed.set(!reply.is_error());
            if reply.is_error() {
                post.feed.close_for_a_while();
            }
            broadcast.refusal.replace(reply.into_result().err().filter(|_| !is_passing));
            broadcast.flush();
            broadcast.changed.notify_waiters();
        });
        post
    }

    fn flush(&self) {
        self.listening().iter().for_each(|tracker| tracker.flush());
    }

    fn listening(&self) -> Vec<Rc<Tracker>> {
        self.trackers.borrow().values().filter_map(Weak::upgrade).collect()
    }
}

impl Listener for Broadcast {
    fn hear(self: Rc<Self>, _: &Rc<Feed>, push: Reply) {
        let Some(stored_keys) = push.elements().nth(1) else { return };
        if stored_keys.is_null() {
            return self.flush();
        }
        let stored_keys: Vec<_> = stored_keys.elements().filter_map(|key| key.to_bytes()).collect();
        let keys = stored_keys.iter().filter_map(|stored| Some(self.hub.names.original(stored)?.1));
        let keys: Vec<_> = keys.collect();
        if !keys.is_empty() {
            self.listening().iter().for_each(|tracker| tracker.on_broadcast(&keys));
        }
    }
}

impl Drop for Broadcast {
    fn drop(&mut self) {
        self.posts.take().values().for_each(|post| post.feed.close());
    }
}
