//! Module commands that have no keys to be mapped or routed by.

use super::{Context, refusal};
use crate::cluster::Query;
use crate::command::{Call, Command, Kind, Wide};
use crate::config::HotKeyMode;
use crate::keyspace::glob_matches;
use crate::resp::Reply;

/// Refuses a command that would cover one shard only, or keys that the client must not see.
pub fn check(context: &Context, command: &Command) -> Result<(), Reply> {
    let (Kind::Wide(wide), true) = (command.kind, command.flags.module) else { return Ok(()) };
    let settings = context.settings();
    let is_listed = |glob: &Vec<u8>| glob_matches(glob, command.name.as_bytes());
    let stores_only_clients_names = settings.keyspace.databases == 1
        && context.names().pins().is_empty()
        && settings.hot_keys.mode != HotKeyMode::Copies;
    let reason = match wide {
        Wide::Module if !settings.keyspace.module_commands.iter().any(is_listed) => {
            "it names no keys, so one shard would answer for all; if the module itself asks the \
             whole cluster, list it in keyspace.module_commands"
        }
        Wide::Module if !stores_only_clients_names => {
            "it would also find the keys of other databases and the proxy's copies; it needs \
             keyspace.databases: 1, no keyspace.pins and no hot_keys.mode: copies"
        }
        _ if !context.has_plain_names() => {
            "it names no keys, so it cannot be kept to a numbered database or to one with \
             keyspace.pins"
        }
        _ => return Ok(()),
    };
    Err(refusal(command, reason))
}

pub async fn run(context: &Context, call: &Call) -> Reply {
    let (slot, query) = (context.cluster().any_slot(), Query::from(call));
    context.gateway.run(slot, &query).await.unwrap_or_else(Reply::from)
}
