//! Channels that nobody publishes on, by which a proxy tells others how many subscribers it has.
//!
//! A node counts a worker once, however many clients are behind it. For the difference, the proxy
//! subscribes to one marker for each binary digit, so the nodes' counts of the markers add up to
//! the differences of all proxies. Unlike a key, a marker cannot be flushed or evicted, and it ends
//! with its proxy's connection.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::events::names::is_node_local;
use super::topic::{Family, Topic};

/// Proxies of every release leave the channels of keyspace events out of what the nodes list.
const PREFIX: &str = "__keyspace@0__:__slotmux:subscribers:";
/// A longer name is replaced by its digest.
const LONGEST_NAME: usize = 1024;
const POSITIVE_DIGITS: u32 = 24;
const NEGATIVE_DIGITS: u32 = 12;

/// The markers that one proxy holds for one topic.
#[derive(Clone, Default, PartialEq)]
pub struct Held {
    /// What to add to the nodes' count.
    pub difference: i64,
    /// For a pattern, the ids of the nodes that count it on this proxy's behalf.
    nodes: BTreeSet<Arc<str>>,
}

impl Held {
    /// `upstreams` has the id of the node of each.
    pub fn new(topic: &Topic, subscribers: usize, upstreams: &[Arc<str>]) -> Self {
        let difference = match topic.family {
            Family::Pattern => {
                return Self {
                    difference: (subscribers > 0).into(),
                    nodes: upstreams.iter().cloned().collect(),
                };
            }
            Family::Channel if is_node_local(&topic.name) => subscribers as i64,
            // The two differ only for the moment that a subscription takes to begin or end.
            _ if subscribers <= 1 && upstreams.len() <= 1 => 0,
            _ => subscribers as i64 - upstreams.len() as i64,
        };
        Self { difference, nodes: BTreeSet::new() }
    }

    pub fn names(&self, topic: &Topic) -> BTreeSet<Vec<u8>> {
        let is_set = |weight: i64| {
            weight.signum() == self.difference.signum() && self.difference.abs() & weight.abs() != 0
        };
        let digits = weights().filter(|weight| topic.family != Family::Pattern && is_set(*weight));
        let digits = digits.map(|weight| digit(topic, weight));
        let nodes = self.nodes.iter().map(|node| marker(&format!("node:{node}"), &topic.name));
        digits.chain(nodes).chain((self.difference != 0).then(|| presence(topic))).collect()
    }
}

pub fn weights() -> impl Iterator<Item = i64> + Clone {
    let positive = (0..POSITIVE_DIGITS).map(|digit| 1 << digit);
    positive.chain((0..NEGATIVE_DIGITS).map(|digit| -1 << digit))
}

/// Held by each proxy whose difference for the topic has this binary digit.
pub fn digit(topic: &Topic, weight: i64) -> Vec<u8> {
    marker(&format!("{}{weight:+}", topic.family.label()), &topic.name)
}

/// Held by each proxy whose difference for the topic is not zero.
pub fn presence(topic: &Topic) -> Vec<u8> {
    marker(topic.family.label(), &topic.name)
}

/// What the markers of a kind begin with. The kind is a family's label, or `node:` and a node's id.
pub fn prefix(kind: &str) -> String {
    format!("{PREFIX}{kind}=")
}

pub fn marker(kind: &str, name: &[u8]) -> Vec<u8> {
    match name.len() > LONGEST_NAME {
        true => format!("{}#{}", prefix(kind), sha1_smol::Sha1::from(name).digest()).into(),
        false => [prefix(kind).as_bytes(), name].concat(),
    }
}

/// The name in a marker of a kind.
pub fn name_in(kind: &str, marker: &Bytes) -> Option<Bytes> {
    marker.strip_prefix(prefix(kind).as_bytes()).map(|name| marker.slice_ref(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digits_add_up_to_the_difference_and_are_hidden() {
        let topic = Topic::new(Family::Channel, b"news");
        for (subscribers, upstreams) in [(1, 1), (2, 1), (1, 2), (0, 3), (1000, 4), (1 << 20, 0)] {
            let names =
                Held::new(&topic, subscribers, &vec!["node".into(); upstreams]).names(&topic);
            let sum: i64 = weights().filter(|it| names.contains(&digit(&topic, *it))).sum();
            assert_eq!(sum + upstreams as i64, subscribers as i64);
            assert_eq!(names.contains(&presence(&topic)), sum != 0);
            assert!(names.iter().all(|name| is_node_local(name)));
        }
    }
}
