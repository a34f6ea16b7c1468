//! Which replicas may serve reads.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    Cluster, Delivery, Node, Outcome, Profile, Query, Reason, Receiver, Refusal, info_field,
};
use crate::config::ReadFrom;
use crate::keyspace::Slot;
use crate::net::Piece;
use crate::resp::Reply;

const CHECK_PERIOD: Duration = Duration::from_millis(500);

impl Cluster {
    pub(super) fn choose_replica(&self, slot: Slot) -> Option<Rc<Node>> {
        let master = self.node(self.settled_owner(slot)?)?;
        let readers = master.readers.borrow();
        let reader = readers.get(fastrand::usize(..readers.len().max(1)))?.as_ref()?;
        (!reader.is_master() && !reader.is_down()).then(|| reader.clone())
    }
}

/// A replica that has lost its master goes on answering with old data, so each node is asked how
/// it is.
pub(super) async fn keep_choosing(cluster: Rc<Cluster>) {
    loop {
        let (nodes, read_from) = (cluster.nodes(), cluster.discovery.dialer().settings.read_from);
        let candidates = nodes.iter().filter(|_| read_from != ReadFrom::Master);
        let fit = join_all(candidates.map(async |it| is_fit(&cluster, it).await.then_some(it)));
        let fit: Vec<_> = fit.await.into_iter().flatten().collect();
        nodes.iter().for_each(|node| drop(node.readers.take()));
        for master in fit.iter().filter(|node| node.is_master()) {
            let follows = |replica: &&&Rc<Node>| replica.master_id().as_ref() == Some(&master.id);
            let replicas = fit.iter().filter(follows).map(|it| Some(Rc::clone(it)));
            let itself = (read_from == ReadFrom::Any).then_some(None);
            master.readers.replace(replicas.chain(itself).collect());
        }
        if nodes.is_empty() {
            cluster.changed().await;
        } else {
            tokio::time::sleep(CHECK_PERIOD).await;
        }
    }
}

/// Whether a replica may serve reads, or a master may leave them to its replicas.
async fn is_fit(cluster: &Rc<Cluster>, node: &Rc<Node>) -> bool {
    if node.is_written_off() || node.is_master() {
        return !node.is_written_off();
    }
    let gateway = cluster.gateway(&Profile::default());
    let ask = async |question: &[&str]| gateway.try_ask(node, &Query::read(question)).await;
    let is_in_sync = async {
        match ask(&["INFO", "replication", "persistence"]).await {
            Ok(info) => {
                let info = info.text();
                let is = |field, value| info_field(&info, field) == Some(value);
                is("master_link_status", "up") && is("loading", "0")
            }
            Err(_) => {
                let state = ask(&["ROLE"]).await.ok().and_then(|role| role.elements().nth(3));
                state.is_some_and(|state| state.text() == "connected")
            }
        }
    };
    timeout(CHECK_PERIOD, is_in_sync).await.unwrap_or(false)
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
