//! Tells subscribers when a node that lives has been out of touch with the others.
//!
//! Nodes pass messages on without confirmation, and drop a link that has been silent for half of
//! `cluster-node-timeout`. What was on it is lost, or arrives after later messages.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep};

use super::feed::{Feed, Health, has_failed};
use super::loss::{NEWS_DELAY, Outage, node_timeout};
use super::topic::Family;
use super::topics::Topics;
use crate::cluster::Node;
use crate::keyspace::{SLOT_COUNT, Slot, slot_of};

/// How often a node that is cut off is looked at. Its old messages get as long to arrive.
const PAUSE: Duration = Duration::from_millis(500);

/// Runs beside each of a hub's feeds.
pub async fn watch(topics: Rc<Topics>, feed: Rc<Feed>) {
    let watch_gossip = async {
        loop {
            feed.until(|_| feed.is_isolated()).await;
            spawn_local(follow_cut_off(topics.clone(), feed.node.clone()));
            feed.until(|_| !feed.is_isolated()).await;
        }
    };
    let mut outage = tokio::select! {
        outage = watch_health(&topics, &feed) => outage,
        never = watch_gossip => never,
    };
    // It still answered, but the other nodes' messages had stopped reaching it.
    if outage.is_none() && feed.was_written_off() {
        let was_cut_off = has_failed(&feed.cluster, &feed.node);
        let since = Instant::now().checked_sub(NEWS_DELAY).unwrap_or(feed.heard_until());
        if was_cut_off && feed.frames_heard() > 0 && !feed.is_isolated() {
            spawn_local(follow_cut_off(topics.clone(), feed.node.clone()));
        }
        outage = Some(Outage { was_cut_off, ..examine(&topics, &feed, since).await });
    }
    feed.loss.note_outage(outage);
}

/// Returns when the feed has ended, with the silence that came before that.
async fn watch_health(topics: &Topics, feed: &Rc<Feed>) -> Option<Outage> {
    let mut outage = None;
    loop {
        feed.until(|health| health != Health::Well).await;
        let (since, was_closed) = (feed.heard_until(), feed.is_closed());
        let slots = slots_of(topics, &feed.node);
        if !feed.topics.borrow().is_empty() {
            topics.review().await;
        }
        if was_closed {
            return outage;
        }
        // The standbys go first, so that the question covers all that they will miss.
        yield_now().await;
        let examined = examine(topics, feed, since).await;
        feed.until(|health| health == Health::Well || health == Health::Closed).await;
        outage = feed.is_closed().then_some(examined);
        if !feed.is_closed() && since.elapsed() > node_timeout(&feed.cluster) / 2 {
            report_gap(topics, &feed.node, &slots).await;
        }
    }
}

/// A node that is cut off goes on taking messages. Subscribers are told again when it is replaced
/// and when it is back, as they have subscribed anew meanwhile.
async fn follow_cut_off(topics: Rc<Topics>, node: Rc<Node>) {
    let (feeds, slots) = (&topics.feeds, slots_of(&topics, &node));
    let is_isolated = |feed: &Rc<Feed>| Rc::ptr_eq(&feed.node, &node) && feed.is_isolated();
    let mut was_master = None;
    while has_failed(&feeds.cluster, &node) || feeds.open().iter().any(is_isolated) {
        let is_owner = |slot: &Slot| feeds.cluster.owner(*slot).is_some_and(|it| it.id == node.id);
        let is_master = Some(slots.first().is_some_and(is_owner));
        if std::mem::replace(&mut was_master, is_master) != is_master {
            report_gap(&topics, &node, &slots).await;
        }
        feeds.cluster.discovery.refresh_soon();
        sleep(PAUSE).await;
    }
    sleep(PAUSE).await;
    report_gap(&topics, &node, &slots).await;
}

/// Tells those who listen on the node, and those to whom it may have owed a message. A script on
/// a master can publish on any channel.
async fn report_gap(topics: &Topics, node: &Node, slots: &[Slot]) {
    let tell = topics.each_relay(|relay| {
        let topic = &relay.subscribers.topic;
        let is_owed = match topic.family {
            Family::Shard => slots.binary_search(&slot_of(&topic.name)).is_ok(),
            _ => !slots.is_empty(),
        };
        if is_owed || relay.upstream().is_some_and(|it| it.feed.node.id == node.id) {
            relay.subscribers.report_gap("a node was out of touch with the others");
        }
    });
    tell.await;
}

fn slots_of(topics: &Topics, node: &Rc<Node>) -> Vec<Slot> {
    let owns =
        |slot: &Slot| topics.feeds.cluster.owner(*slot).is_some_and(|it| Rc::ptr_eq(&it, node));
    (0..SLOT_COUNT as Slot).filter(owns).collect()
}

/// Asks the other nodes whether they took a message since the node was last heard.
async fn examine(topics: &Topics, feed: &Feed, since: Instant) -> Outage {
    let others = topics.feeds.open().into_iter().filter(|it| !Rc::ptr_eq(&it.node, &feed.node));
    let answers = others.map(async |other| other.has_published_since(since).await);
    Outage { since, has_publishes: join_all(answers).await.contains(&true), was_cut_off: false }
}
