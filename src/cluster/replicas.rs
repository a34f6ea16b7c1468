//! Which replicas may serve reads.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Cluster, Delivery, Node, Outcome, Profile, Query, Reason, Receiver, Refusal, info_field,
};
use crate::config::{ClusterSettings, ReadFrom};
use crate::keyspace::Slot;
use crate::net::Piece;
use crate::resp::Reply;

const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// The checks stop after this long without a read, and the masters serve until the next check.
const DORMANT_AFTER: Duration = Duration::from_secs(10);
const DORMANT_PERIOD: Duration = Duration::from_millis(50);
/// A node's distance is the shortest of so many round trips, as a busy link prolongs some.
const ROUND_TRIPS_KEPT: usize = 8;
/// Nodes that are farther than the nearest by less than this and a fifth share the reads with it.
const SAME_DISTANCE: Duration = Duration::from_micros(200);

impl Cluster {
    pub(super) fn choose_replica(&self, slot: Slot) -> Option<Rc<Node>> {
        let master = self.node(self.settled_owner(slot)?)?;
        master.was_read.set(true);
        let readers = master.readers.borrow();
        let reader = readers.get(fastrand::usize(..readers.len().max(1)))?.as_ref()?;
        (!reader.is_master() && !reader.is_down()).then(|| reader.clone())
    }
}

/// A node that may serve reads.
struct Reader<'a> {
    node: &'a Rc<Node>,
    is_in_zone: bool,
    distance: Duration,
}

/// A replica that has lost its master goes on answering with old data, so each node is asked how
/// it is.
pub(super) async fn keep_choosing(cluster: Rc<Cluster>) {
    let (mut last_read, mut round_trips) = (Instant::now(), HashMap::<_, VecDeque<_>>::new());
    loop {
        let (nodes, dialer) = (cluster.nodes(), cluster.discovery.dialer());
        let settings = &dialer.settings;
        if nodes.iter().filter(|node| node.was_read.take()).count() > 0 || nodes.is_empty() {
            last_read = Instant::now();
        }
        let is_dormant = last_read.elapsed() > DORMANT_AFTER;
        let candidates =
            nodes.iter().filter(|_| settings.read_from != ReadFrom::Master && !is_dormant);
        let fit = join_all(candidates.map(|node| check(&cluster, node, settings))).await;
        let mut fit: Vec<_> = fit.into_iter().flatten().collect();
        round_trips.retain(|id, _| nodes.iter().any(|node| node.id == *id));
        for reader in &mut fit {
            let recent = round_trips.entry(reader.node.id.clone()).or_default();
            recent.truncate(ROUND_TRIPS_KEPT - 1);
            recent.push_front(reader.distance);
            reader.distance = recent.iter().copied().fold(reader.distance, Duration::min);
        }
        nodes.iter().for_each(|node| drop(node.readers.take()));
        for master in fit.iter().filter(|it| it.node.is_master()) {
            let follows = |it: &&Reader<'_>| it.node.master_id().as_ref() == Some(&master.node.id);
            let itself = (settings.read_from != ReadFrom::Replica).then_some(master);
            let mut readers = Vec::from_iter(fit.iter().filter(follows).chain(itself));
            if settings.read_from == ReadFrom::Nearest {
                keep_nearest(&mut readers);
            }
            let readers = readers.iter().map(|it| (!it.node.is_master()).then(|| it.node.clone()));
            master.node.readers.replace(readers.collect());
        }
        match settings.read_from {
            _ if nodes.is_empty() => cluster.changed().await,
            ReadFrom::Master => sleep(CHECK_PERIOD).await,
            _ => sleep(if is_dormant { DORMANT_PERIOD } else { CHECK_PERIOD }).await,
        }
    }
}

fn keep_nearest(readers: &mut Vec<&Reader<'_>>) {
    if readers.iter().any(|reader| reader.is_in_zone) {
        return readers.retain(|reader| reader.is_in_zone);
    }
    let least = readers.iter().map(|reader| reader.distance).min().unwrap_or_default();
    readers.retain(|reader| reader.distance <= least + least / 5 + SAME_DISTANCE);
}

/// `None` unless a replica may serve reads, or a master may leave them to its replicas.
async fn check<'a>(
    cluster: &Rc<Cluster>,
    node: &'a Rc<Node>,
    settings: &ClusterSettings,
) -> Option<Reader<'a>> {
    let far = Reader { node, is_in_zone: false, distance: CHECK_PERIOD };
    if node.is_written_off() || node.is_master() && settings.read_from != ReadFrom::Nearest {
        return (!node.is_written_off()).then_some(far);
    }
    let gateway = cluster.gateway(&Profile::default());
    let ask = async |question: &[&str]| gateway.try_ask(node, &Query::read(question)).await;
    let asking = async {
        let began = Instant::now();
        let info = ask(&["INFO", "replication", "persistence", "server"]).await.map(|it| it.text());
        let distance = began.elapsed();
        let is = |field, value| info.as_ref().is_ok_and(|it| info_field(it, field) == Some(value));
        let is_in_sync = match &info {
            Ok(_) => is("master_link_status", "up") && is("loading", "0"),
            Err(_) => {
                let state = ask(&["ROLE"]).await.ok().and_then(|role| role.elements().nth(3));
                state.is_some_and(|state| state.text() == "connected")
            }
        };
        let is_in_zone = settings.zone.as_ref().is_some_and(|zone| is("availability_zone", zone));
        (is_in_sync || node.is_master()).then_some(Reader { node, is_in_zone, distance })
    };
    timeout(CHECK_PERIOD, asking).await.unwrap_or(node.is_master().then_some(far))
}

/// Passes a replica's reply on, unless it may mean that a key is missing. Where its master would
/// redirect for a key that has migrated, a replica says that there is none, so the master is asked.
pub struct ReplicaRead {
    pub receiver: Rc<dyn Receiver>,
    /// Each element of the reply is about another key.
    pub has_many_keys: bool,
}

impl Receiver for ReplicaRead {
    fn receive(self: Rc<Self>, ticket: u64, mut delivery: Delivery<'_>) {
        if let Outcome::Replied(reply) = &delivery.outcome
            && if self.has_many_keys { has_null(reply) } else { is_blank(reply) }
        {
            let node = delivery.node.clone();
            delivery.outcome = Outcome::Refused(Refusal { node, reason: Reason::TryAgain });
        }
        self.receiver.clone().receive(ticket, delivery);
    }

    fn is_script(&self, _: u64) -> bool {
        false
    }
}

fn has_null(reply: &Piece<'_>) -> bool {
    Reply::from_raw(reply.to_bytes()).elements().any(|element| element.is_null())
}

/// Whether a reply has nothing in it but what commands say of a missing key: nulls, zeros, -1, -2,
/// `none`, empty strings, errors, and collections of those.
fn is_blank(reply: &[u8]) -> bool {
    const BLANKS: [&[u8]; 12] =
        [b"$-1", b"_", b":0", b":-1", b":-2", b"+none", b"#f", b",0", b"$0", b"", b"$1", b"0"];
    // A longer string ends the search at its header, so no value is read.
    let mut lines = reply.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
    lines.all(|line| matches!(line, [b'*' | b'%' | b'~' | b'-', ..]) || BLANKS.contains(&line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_with_data_are_not_blank() {
        for blank in ["$-1", "%0", "*2 $1 0 *0", "*2 :0 :0", "$0 ", "-ERR", ":-2"] {
            assert!(is_blank(format!("{blank} ").replace(' ', "\r\n").as_bytes()), "{blank}");
        }
        for data in ["$1 1", ":1", "*2 $-1 $2 00", "+string", "*2 :0 :1"] {
            assert!(!is_blank(format!("{data} ").replace(' ', "\r\n").as_bytes()), "{data}");
        }
    }
}
