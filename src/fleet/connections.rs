//! The connections that hold a proxy's subscriptions. They carry its id, so that others can end
//! them if it freezes or its host vanishes: a node would count them for minutes.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::cluster::{Connection, DialError, Discovery, NodeInfo, is_denial};
use crate::resp::Protocol;

const DEADLINE: Duration = Duration::from_secs(5);

fn name(proxy_id: &str) -> String {
    format!("slotmux:{proxy_id}")
}

/// Call it before the first subscription. A node that refuses only makes the connection outlive its proxy.
pub async fn name_subscriber(
    connection: &mut Connection,
    discovery: &Discovery,
) -> std::io::Result<()> {
    connection.call(&["CLIENT", "SETNAME", &name(&discovery.proxy_id)]).await.map(drop)
}

/// Returns whether any node has denied it.
pub(super) async fn end_subscribers(discovery: &Discovery, proxy_id: &str) -> bool {
    let (view, dialer, field) =
        (discovery.view(), discovery.dialer(), format!("name={}", name(proxy_id)));
    let end_on = async |node: &NodeInfo| {
        let (mut connection, _) = dialer.dial_member(node, Protocol::Resp2).await?;
        let listing = connection.call(&["CLIENT", "LIST", "TYPE", "pubsub"]).await?;
        let mut is_denied = is_denial(&listing);
        for client in listing.text().lines().filter(|it| it.split(' ').any(|it| it == field)) {
            let id = client.split(' ').find_map(|it| it.strip_prefix("id=")).unwrap_or_default();
            is_denied |= is_denial(&connection.call(&["CLIENT", "KILL", "ID", id]).await?);
        }
        Ok::<_, DialError>(is_denied)
    };
    let nodes = view.topology.nodes.iter().filter(|node| !node.failed);
    let results = join_all(nodes.map(|node| timeout(DEADLINE, end_on(node)))).await;
    results.iter().any(|result| matches!(result, Ok(Ok(true))))
}
