//! Polls each node for the figures that applications behind the proxy cannot see.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::cluster::{Connection, Discovery, NodeInfo, info_field, is_denial};
use crate::config::LiveSettings;
use crate::resp::Protocol;

const DEADLINE: Duration = Duration::from_secs(3);
/// How often to look whether the cluster's nodes have become known.
const DISCOVERY_PAUSE: Duration = Duration::from_millis(100);

/// What a node said in INFO.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct NodeHealth {
    pub clients: i64,
    pub keys: i64,
    pub memory_bytes: i64,
    /// `None` without `maxmemory`.
    pub memory_limit_bytes: Option<i64>,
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
        let keys = info_field(info, "db0")
            .and_then(|counts| counts.strip_prefix("keys=")?.split(',').next()?.parse().ok());
        Self {
            clients: number("connected_clients"),
            keys: keys.unwrap_or(0),
            memory_bytes: number("used_memory"),
            memory_limit_bytes: Some(number("maxmemory")).filter(|limit| *limit > 0),
            operations_per_second: number("instantaneous_ops_per_sec"),
            replication_link_up: info_field(info, "master_link_status").map(|link| link == "up"),
            replication_lag_bytes: None,
            replication_offset: number("master_repl_offset"),
        }
    }
}

/// The result of the latest poll by node id. `None` is a node that did not answer.
#[derive(Default)]
pub struct HealthPoller(RefCell<HashMap<String, Option<NodeHealth>>>);

impl HealthPoller {
    /// `None` if the node has not been polled or denies INFO, and `Some(None)` if it did not answer.
    pub fn of(&self, node: &NodeInfo) -> Option<Option<NodeHealth>> {
        let readings = self.0.borrow();
        let Some(mut health) = *readings.get(&node.id)? else { return Some(None) };
        if health.replication_link_up == Some(true) {
            let master = node.master_id.as_ref().and_then(|id| *readings.get(id)?);
            // The two answer at slightly different moments, so the replica may seem to be ahead.
            health.replication_lag_bytes = master.map(|master| {
                master.replication_offset.saturating_sub(health.replication_offset).max(0)
            });
        }
        Some(Some(health))
    }

    pub async fn keep_polling(&self, discovery: &Discovery, mut settings: LiveSettings) {
        let mut connections = HashMap::new();
        loop {
            let period = settings.borrow_and_update().cluster.health_poll;
            let topology = discovery.view().topology.clone();
            let nodes = if period.is_zero() { &[][..] } else { &topology.nodes };
            connections = self.poll(discovery, nodes, connections).await;
            let pause = match nodes {
                [] => DISCOVERY_PAUSE,
                // Jittered, so that a fleet of proxies does not ask in step.
                _ => period.mul_f64(0.9 + fastrand::f64() / 5.0),
            };
            tokio::select! {
                () = sleep(pause), if !period.is_zero() => {}
                Ok(()) = settings.changed() => {}
                else => return std::future::pending().await,
            }
        }
    }

    /// Returns the connections that are worth keeping for the next poll.
    async fn poll(
        &self,
        discovery: &Discovery,
        nodes: &[NodeInfo],
        mut connections: HashMap<String, Connection>,
    ) -> HashMap<String, Connection> {
        let questions = nodes
            .iter()
            .map(|node| timeout(DEADLINE, ask(discovery, node, connections.remove(&node.id))));
        let answers = join_all(questions).await;
        let (mut readings, mut kept) = (HashMap::new(), HashMap::new());
        for (node, answer) in nodes.iter().zip(answers) {
            let (health, connection) = answer.ok().flatten().unzip();
            if !matches!(health, Some(None)) {
                readings.insert(node.id.clone(), health.flatten());
            }
            kept.extend(connection.map(|connection| (node.id.clone(), connection)));
        }
        self.0.replace(readings);
        kept
    }
}

/// `None` if the node does not answer, and no health if it denies INFO.
async fn ask(
    discovery: &Discovery,
    node: &NodeInfo,
    mut kept: Option<Connection>,
) -> Option<(Option<NodeHealth>, Connection)> {
    // A node that closes idle connections is not down.
    let mut connection = match kept.take_if(|connection| connection.is_quiet()) {
        Some(connection) => connection,
        None => {
            if kept.is_some() {
                discovery.relearn_from(&node.id);
            }
            discovery.dialer().dial_member(node, Protocol::Resp2).await.ok()?.0
        }
    };
    let question = ["INFO", "clients", "memory", "stats", "replication", "keyspace"];
    let info = connection.call(&question).await.ok()?;
    if is_denial(&info) {
        return Some((None, connection));
    }
    Some((Some(NodeHealth::parse(&info.into_result().ok()?.text())), connection))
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
            let readings = readings.map(|(id, info)| (id.into(), info.map(NodeHealth::parse)));
            let health = HealthPoller(RefCell::new(readings.into()));
            health.of(&topology.nodes[1]).flatten().unwrap().replication_lag_bytes
        };
        let master = Some("master_repl_offset:500\r\n");
        assert_eq!(lag(master, "up", 200), Some(300));
        assert_eq!(lag(master, "up", 501), Some(0));
        assert_eq!(lag(master, "down", 200), None);
        assert_eq!(lag(None, "up", 200), None);
    }
}
