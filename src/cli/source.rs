//! The part of `slotmux check` about `source`.

use std::time::Duration;

use super::denials::{self, Costs};
use super::migrate::discover;
use crate::config::{ServerUrl, Settings};
use crate::resp::Reply;

const DEADLINE: Duration = Duration::from_secs(5);

const COSTS: Costs = &[
    (&["client|tracking", "scan", "dump", "info", "time"], "`slotmux import --follow` fails"),
    (&["eval", "hmget", "hset", "hdel"], "`slotmux switch` cannot keep its record there"),
    (&["client|list"], "`slotmux switch` cannot see who writes there directly, and needs --force"),
];

/// What is in order and the warnings, or why clients could not be served from it.
pub async fn examine(
    settings: &Settings,
    url: &ServerUrl,
) -> Result<(String, Vec<String>), String> {
    let discovery = discover(settings.for_server(url)).await.map_err(|it| it.to_string())?;
    let (view, address) = (discovery.view(), &url.address);
    if let Some(problem) = &view.problem {
        return Err(problem.clone());
    }
    let field =
        |name| view.facts.greeting.field(name).as_ref().map(Reply::text).unwrap_or_default();
    if field("role") == "replica" {
        return Err(format!("the source {address} is a replica; name its master"));
    }
    let ask = async |mut it, _| denials::denied_commands(&mut it, &view.commands, COSTS).await;
    let warnings = match discovery.dialer().visit(view.topology.owners(), DEADLINE, ask).await.pop()
    {
        Some(Ok(Some(denied))) => {
            denials::explain(&denied, COSTS).map(|it| format!("the source refuses {it}")).collect()
        }
        _ => vec!["cannot look for commands that the source refuses".into()],
    };
    Ok((format!("the source {address} is up: {} {}", field("server"), field("version")), warnings))
}
