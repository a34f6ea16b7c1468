//! Which replicas may serve reads.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Cluster, Node, Outcome, Profile, Unit, info_field};
use crate::config::ReadFrom;
use crate::keyspace::Slot;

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
    if node.is_written_off() {
        return false;
    }
    let question = Unit::read(&["INFO", "replication", "persistence", "stats"]);
    let answer = cluster.gateway(&Profile::default()).ask(node, &question, false);
    let Ok(Outcome::Replied(info)) = timeout(CHECK_PERIOD, answer).await else {
        // A master that is too busy to answer needs its replicas most.
        return node.is_master();
    };
    let info = info.text();
    let is = |field, value| info_field(&info, field) == Some(value);
    if node.is_master() {
        // Where its master would answer ASK for a migrated key, a replica says that there is no
        // such key. A master keeps the socket of a MIGRATE for ten seconds.
        info_field(&info, "migrate_cached_sockets").is_none_or(|sockets| sockets == "0")
    } else {
        is("master_link_status", "up") && is("loading", "0")
    }
}
