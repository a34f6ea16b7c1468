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

/// A replica that has lost its master goes on answering with old data, so each is asked how it is.
pub(super) async fn keep_choosing(cluster: Rc<Cluster>) {
    loop {
        let (nodes, read_from) = (cluster.nodes(), cluster.discovery.dialer().settings.read_from);
        let replicas =
            nodes.iter().filter(|node| read_from != ReadFrom::Master && !node.is_master());
        let in_sync =
            join_all(replicas.map(async |it| is_in_sync(&cluster, it).await.then_some(it))).await;
        for master in &nodes {
            let follows = |replica: &&&Rc<Node>| replica.master_id().as_ref() == Some(&master.id);
            let replicas = in_sync.iter().flatten().filter(follows).map(|it| Some(Rc::clone(it)));
            master
                .readers
                .replace(replicas.chain((read_from == ReadFrom::Any).then_some(None)).collect());
        }
        if nodes.is_empty() {
            cluster.changed().await;
        } else {
            tokio::time::sleep(CHECK_PERIOD).await;
        }
    }
}

async fn is_in_sync(cluster: &Rc<Cluster>, replica: &Rc<Node>) -> bool {
    if replica.is_written_off() {
        return false;
    }
    let question = Unit::read(&["INFO", "replication", "persistence"]);
    let answer = cluster.gateway(&Profile::default()).ask(replica, &question, false);
    let Ok(Outcome::Replied(info)) = timeout(CHECK_PERIOD, answer).await else { return false };
    let info = info.text();
    info_field(&info, "master_link_status") == Some("up")
        && info_field(&info, "loading") == Some("0")
}
