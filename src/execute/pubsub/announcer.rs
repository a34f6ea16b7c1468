//! Holds this proxy's [markers](super::markers) on one node, over a feed of the first worker.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::feed::Feed;
use super::feeds::Feeds;
use super::hub::Hub;
use crate::cluster::is_denial;
use crate::fleet::Fleet;
use crate::resp::Reply;

const TICK: Duration = Duration::from_millis(100);
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(10);
/// Their confirmations must stay under any output limit of the node.
const TOPICS_AT_ONCE: usize = 32;

/// Runs for the life of the process.
pub async fn announce_subscribers(hub: Rc<Hub>, fleet: Arc<Fleet>) {
    let feeds = &hub.topics.feeds;
    let (registry, mut place, mut has_warned) = (&feeds.registry, None, false);
    loop {
        let _ = timeout(TICK, registry.markers.wanted.notified()).await;
        fleet.has_subscribers.store(registry.has_subscribers(), Relaxed);
        let Err(refusal) = catch_up(feeds, &mut place).await else { continue };
        let had_markers = place.take().is_some_and(|place| place.has_answered);
        registry.markers.start_over();
        if let Some(denial) = refusal.filter(is_denial) {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "other proxies cannot count this one's subscribers exactly, as its cluster user \
                     may not use the channels __keyspace@0__:__slotmux:*: {}",
                    denial.text()
                );
            }
            sleep(PAUSE_AFTER_DENIAL).await;
        } else if !had_markers {
            sleep(5 * TICK).await;
        }
    }
}

/// The feed that has the markers.
struct Place {
    feed: Rc<Feed>,
    names: BTreeSet<Vec<u8>>,
    has_answered: bool,
}

impl Drop for Place {
    /// A node that was silent may come back, and must not count them beside their new place.
    fn drop(&mut self) {
        self.names.iter().for_each(|name| self.feed.send(&[b"UNSUBSCRIBE", &name[..]], drop));
    }
}

/// Fails with the node's error, if it gave one.
async fn catch_up(feeds: &Feeds, place: &mut Option<Place>) -> Result<(), Option<Reply>> {
    let (registry, markers) = (&feeds.registry, &feeds.registry.markers);
    // A silent node loses the markers before the cluster fails it and it is no longer asked.
    if place.take_if(|it| !it.feed.is_worth_waiting_for()).is_some() {
        markers.start_over();
    }
    loop {
        let (mut replies, mut now_held) = (Vec::new(), Vec::new());
        for (topic, before) in markers.take_outdated(TOPICS_AT_ONCE) {
            let after = registry.markers_for(&topic);
            let (old, new) = (before.names(&topic), after.names(&topic));
            for name in new.difference(&old).chain(old.difference(&new)) {
                let place = match place {
                    Some(place) => place,
                    None => place.insert(choose_place(feeds).ok_or(None)?),
                };
                let is_new = !place.names.remove(name) && place.names.insert(name.clone());
                let verb = if is_new { &b"SUBSCRIBE"[..] } else { b"UNSUBSCRIBE" };
                replies.push(place.feed.call(&[verb.to_vec(), name.clone()]));
            }
            now_held.push((topic, after));
        }
        for reply in join_all(replies).await {
            reply.ok_or(None)?.into_result().map_err(Some)?;
            place.iter_mut().for_each(|place| place.has_answered = true);
        }
        if !markers.confirm(now_held) {
            return Ok(());
        }
        tokio::task::yield_now().await;
    }
}

fn choose_place(feeds: &Feeds) -> Option<Place> {
    let view = feeds.cluster.view();
    let is_well = |id: &str| view.topology.node(id).is_some_and(|it| !it.failed && !it.suspected);
    let mut masters = feeds.cluster.nodes();
    masters.retain(|node| node.is_master() && is_well(&node.id));
    fastrand::shuffle(&mut masters);
    let feed = masters.iter().find_map(|node| feeds.main(node))?;
    Some(Place { feed, names: BTreeSet::new(), has_answered: false })
}
