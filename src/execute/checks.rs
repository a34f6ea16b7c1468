//! The requests that the proxy refuses to pass on, whatever their keys hold.

use super::Context;
use crate::command::{Call, Command, Kind, Wide};
use crate::config::HotKeyMode;
use crate::keyspace::{RESERVED_NAME, glob_matches};
use crate::net::LARGE;
use crate::resp::{Fault, Reply};

pub const EVENTS: &str = "notify-keyspace-events";
pub const ADMIN: &str = "it administers the servers; set clients.allow_admin to allow it";
pub const NO_ROUTE: &str = "it has no keys to route it by";

/// Refuses a command that would cover one shard only, or keys that the client must not see.
pub fn check_module(context: &Context, command: &Command) -> Result<(), Reply> {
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
    Err(unsupported(command, reason))
}

/// Refuses a command that is not served, or that the settings do not allow.
pub fn check_supported(context: &Context, call: &Call) -> Result<(), Reply> {
    let reason = match call.command.kind {
        Kind::Refused(reason) => reason,
        Kind::Unlisted => NO_ROUTE,
        Kind::Wide(_) if context.settings().clients.allow_admin => return Ok(()),
        Kind::Wide(Wide::ConfigSet) if !only_sets_events(call) => ADMIN,
        Kind::Wide(Wide::AdminEveryNode(_) | Wide::AdminAnyMaster) => ADMIN,
        _ => return Ok(()),
    };
    Err(unsupported(call.command, reason))
}

pub fn only_sets_events(config_set: &Call) -> bool {
    let request = config_set.view();
    (2..request.arg_count()).step_by(2).all(|index| request.is(index, EVENTS))
}

/// Mapping makes a name or a script longer. A node answers one that is then over its limit by
/// closing the connection, which other clients share.
#[inline]
pub fn check_length(context: &Context, arg: &[u8]) -> Result<(), Reply> {
    if arg.len() < LARGE || arg.len() <= context.facts().limits.argument_bytes {
        return Ok(());
    }
    Err(Reply::refusal(
        "in its stored form, a name or a script is longer than the nodes' \
         proto-max-bulk-len",
    ))
}

pub fn reserved_name_error() -> Reply {
    Reply::refusal(RESERVED_NAME)
}

pub fn unsupported(command: &Command, reason: &str) -> Reply {
    Reply::error(format!("ERR slotmux does not support '{}': {reason}", command.name))
        .with_fault(Some(Fault::Refused))
}

/// The proxy's own Lua can refuse a request too, and only text comes back from a node.
pub fn from_own_lua(reply: Reply) -> Reply {
    let fault = reply.is_error_of("ERR slotmux").then_some(Fault::Refused);
    reply.with_fault(fault)
}
