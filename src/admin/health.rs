//! Polls each node for the figures that applications behind the proxy cannot see, but only while
//! someone asks for them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::cluster::{Connection, DialError, Discovery, NodeInfo, info_field, is_denial};
use crate::resp::Protocol;

/// How long a node may take to answer.
const DEADLINE: Duration = Duration::from_secs(3);
/// How long requests wait for a poll. A slower node is shown with its previous reading.
const WAIT: Duration = Duration::from_millis(500);
/// How long connections and readings are kept after the last request.
const KEPT_FOR: Duration = Duration::from_secs(180);

/// What a node said in INFO.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct NodeHealth {
    pub clients: i64,
    pub keys: i64,
    pub memory_bytes: i64,
    /// `None` without `maxmemory`.
    pub memory_limit_bytes: Option<i64>,
    /// Whether its `maxmemory-policy` lets it evict keys.
    pub evicts: bool,
    pub operations_per_second: i64,
    /// `None` on a master.
    pub replication_link_up: Option<bool>,
    /// `None` on a master, and unless the link is up and the master answered as well.
    pub replication_lag_bytes: Option<i64>,
    #[serde(skip)]
    replication_offset: i64,
}

impl NodeHealth {
    fn parse(info: &str) -> Self {
        let number = |name| info_field(info, name).and_then(|it| it.parse().ok()).unwrap_or(0);
        let keys: u64 = crate::migrate::database_sizes(info).iter().map(|(_, keys)| keys).sum();
        Self {
            clients: number("connected_clients"),
            keys: keys as i64,
            memory_bytes: number("used_memory"),
            memory_limit_bytes: Some(number("maxmemory")).filter(|limit| *limit > 0),
            evicts: info_field(info, "maxmemory_policy").is_some_and(|it| it != "noeviction"),
            operations_per_second: number("instantaneous_ops_per_sec"),
            replication_link_up: info_field(info, "master_link_status").map(|link| link == "up"),
            replication_lag_bytes: None,
            replication_offset: number("master_repl_offset"),
        }
    }
}

#[derive(Clone, Default)]
pub enum Reading {
    /// The node has not been polled, or denies INFO.
    #[default]
    Unknown,
    Answered(NodeHealth),
    /// Why a new connection cannot be had. Those that are open may still work.
    Refused(String),
    /// Why there was no answer.
    Silent(String),
}

#[derive(Default)]
struct Probe {
    reading: Reading,
    connection: Option<Connection>,
    is_running: bool,
}

#[derive(Default)]
pub struct HealthPoller {
    /// By node id.
    probes: RefCell<HashMap<String, Probe>>,
    /// When the latest poll began, and the signal of its end.
    latest: RefCell<Option<(Instant, CancellationToken)>>,
    asked: Notify,
}

impl HealthPoller {
    pub fn of(&self, node: &NodeInfo) -> Reading {
        let probes = self.probes.borrow();
        let reading = |id| probes.get(id).map(|probe| probe.reading.clone()).unwrap_or_default();
        match (reading(&node.id), node.master_id.as_ref().map(reading)) {
            (Reading::Answered(mut health), Some(Reading::Answered(master)))
                if health.replication_link_up == Some(true) =>
            {
                // The two answer at slightly different moments, so the replica may seem ahead.
                let lag = master.replication_offset.saturating_sub(health.replication_offset);
                health.replication_lag_bytes = Some(lag.max(0));
                Reading::Answered(health)
            }
            (reading, _) => reading,
        }
    }

    /// Polls if the readings are older than `period` or lack a node. Callers share a poll.
    pub async fn refresh(self: &Rc<Self>, discovery: &Arc<Discovery>, period: Duration) {
        if period.is_zero() {
            return self.forget();
        }
        self.asked.notify_one();
        let nodes = &discovery.view().topology.nodes;
        let has_all = nodes.iter().all(|node| self.probes.borrow().contains_key(&node.id));
        let latest = self.latest.take().filter(|(began, _)| has_all && began.elapsed() < period);
        let (began, ended) = latest.unwrap_or_else(|| (Instant::now(), self.poll(discovery)));
        self.latest.replace(Some((began, ended.clone())));
        timeout_at(began + WAIT, ended.cancelled()).await.ok();
    }

    pub async fn forget_when_unused(&self) {
        loop {
            self.asked.notified().await;
            while timeout(KEPT_FOR, self.asked.notified()).await.is_ok() {}
            self.forget();
        }
    }

    fn forget(&self) {
        self.probes.take();
        self.latest.take();
    }

    /// Leaves out the nodes that still owe an answer. Returns the signal of its end.
    fn poll(self: &Rc<Self>, discovery: &Arc<Discovery>) -> CancellationToken {
        let topology = &discovery.view().topology;
        let mut probes = self.probes.borrow_mut();
        probes.retain(|id, _| topology.node(id).is_some());
        let questions = topology.nodes.iter().filter_map(|node| {
            let probe = probes.entry(node.id.clone()).or_default();
            (!std::mem::replace(&mut probe.is_running, true)).then(|| {
                self.clone().probe(discovery.clone(), node.clone(), probe.connection.take())
            })
        });
        let (answers, ended) = (join_all(questions), CancellationToken::new());
        let guard = ended.clone().drop_guard();
        spawn_local(async move {
            answers.await;
            drop(guard);
        });
        ended
    }

    async fn probe(
        self: Rc<Self>,
        discovery: Arc<Discovery>,
        node: NodeInfo,
        kept: Option<Connection>,
    ) {
        let answer = async { timeout(DEADLINE, ask(&discovery, &node, kept)).await? }.await;
        let (reading, connection) = match answer {
            Ok((reading, connection)) => (reading, Some(connection)),
            Err(error) if error.spares_open_connections() => {
                (Reading::Refused(error.to_string()), None)
            }
            Err(error) => (Reading::Silent(error.to_string()), None),
        };
        // An idle proxy rarely reads the topology, so a death or a failover may be news to it.
        let has_other_role = matches!(&reading, Reading::Answered(health)
            if health.replication_link_up.is_some() != node.master_id.is_some());
        if has_other_role || matches!(reading, Reading::Silent(_)) != node.failed {
            discovery.refresh_soon();
        }
        if let Some(probe) = self.probes.borrow_mut().get_mut(&node.id) {
            *probe = Probe { reading, connection, is_running: false };
        }
    }
}

async fn ask(
    discovery: &Discovery,
    node: &NodeInfo,
    mut kept: Option<Connection>,
) -> Result<(Reading, Connection), DialError> {
    // A node that closes idle connections is not down.
    let mut connection = match kept.take_if(|connection| connection.is_quiet()) {
        Some(connection) => connection,
        None => {
            if kept.is_some() {
                discovery.relearn_from(&node.id);
            }
            discovery.dialer().dial_member(node, Protocol::Resp2).await?.0
        }
    };
    let question = ["INFO", "clients", "memory", "stats", "replication", "keyspace"];
    // Redis 6 takes one section at most, and has these among its default ones.
    let question = &question[..if discovery.view().is_standalone { 1 } else { question.len() }];
    let reading = match connection.call(question).await?.into_result() {
        Ok(info) => Reading::Answered(NodeHealth::parse(&info.text())),
        Err(error) if is_denial(&error) => Reading::Unknown,
        Err(error) => Reading::Silent(error.text()),
    };
    Ok((reading, connection))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Topology;
    use crate::config::ClusterSettings;
    use crate::resp::Reply;

    #[test]
    fn lag_is_the_difference_of_the_offsets_while_the_link_is_up() {
        let nodes = "a host:1@2 master - 0 0 1 connected 0\nb host:3@4 slave a 0 0 1 connected\n";
        let replies = [&Reply::bulk(""), &Reply::bulk(nodes), &Reply::array(&[])];
        let reporter = "host:1".parse().unwrap();
        let topology = Topology::parse(replies, &reporter, &ClusterSettings::default());
        let lag = |master: Option<&str>, link, offset| {
            let replica = format!("master_link_status:{link}\r\nmaster_repl_offset:{offset}\r\n");
            let readings = [("a", master), ("b", Some(replica.as_str()))];
            let probes = readings.map(|(id, info)| {
                let reading = info.map(NodeHealth::parse).map(Reading::Answered);
                (id.into(), Probe { reading: reading.unwrap_or_default(), ..Probe::default() })
            });
            let poller = HealthPoller { probes: RefCell::new(probes.into()), ..Default::default() };
            let Reading::Answered(health) = poller.of(&topology.nodes[1]) else { panic!() };
            health.replication_lag_bytes
        };
        let master = Some("master_repl_offset:500\r\n");
        assert_eq!(lag(master, "up", 200), Some(300));
        assert_eq!(lag(master, "up", 501), Some(0));
        assert_eq!(lag(master, "down", 200), None);
        assert_eq!(lag(None, "up", 200), None);
    }
}
