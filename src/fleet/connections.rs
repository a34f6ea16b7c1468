//! Ends the subscriptions of a process that has frozen or whose host has vanished. A node would count
//! them for minutes, and keep their messages.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::cluster::{DialError, Discovery, NodeInfo, is_denial};
use crate::resp::Protocol;

const DEADLINE: Duration = Duration::from_secs(5);

/// Returns whether any node has denied it.
pub async fn end_subscribers(discovery: &Discovery, id: &str) -> bool {
    let (view, dialer, ending) = (discovery.view(), discovery.dialer(), format!(":{id}"));
    let is_its = |field: &str| field.starts_with("name=slotmux") && field.ends_with(&ending);
    let end_on = async |node: &NodeInfo| {
        let (mut connection, _) = dialer.dial_member(node, Protocol::Resp2).await?;
        let listing = connection.call(&["CLIENT", "LIST", "TYPE", "pubsub"]).await?;
        let mut is_denied = is_denial(&listing);
        for client in listing.text().lines().filter(|it| it.split(' ').any(is_its)) {
            let id = client.split(' ').find_map(|it| it.strip_prefix("id=")).unwrap_or_default();
            is_denied |= is_denial(&connection.call(&["CLIENT", "KILL", "ID", id]).await?);
        }
        Ok::<_, DialError>(is_denied)
    };
    let nodes = view.topology.nodes.iter().filter(|node| !node.failed);
    let results = join_all(nodes.map(|node| timeout(DEADLINE, end_on(node)))).await;
    results.iter().any(|result| matches!(result, Ok(Ok(true))))
}
