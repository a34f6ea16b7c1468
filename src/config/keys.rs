//! Every key, and how its value is read. Files, variables and flags all go through this table.

use super::draft::Key;
use super::seeds;
use super::settings::automatic_workers;

pub(super) fn find(path: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.path == path)
}

/// The names directly inside `section`, which is empty for the top level.
pub(super) fn names_in(section: &str) -> Vec<&'static str> {
    let inside = |key: &Key| match section {
        "" => Some(key.path),
        _ => key.path.strip_prefix(section)?.strip_prefix('.'),
    };
    let mut names: Vec<_> = KEYS.iter().filter_map(|key| inside(key)?.split('.').next()).collect();
    names.dedup();
    names
}

/// A row names a field of the settings and parses its value, or names a key and edits the draft.
macro_rules! key {
    ($($field:ident).+, |$value:ident| $parsed:expr) => {
        key!(stringify!($($field).+), |draft, $value| draft.settings.$($field).+ = $parsed)
    };
    ($path:expr, |$draft:ident, $value:ident| $action:expr) => {
        Key {
            path: $path,
            set: |$draft, $value| {
                $action;
                Ok(())
            },
        }
    };
}

const MOST: usize = i32::MAX as usize;

/// Variables apply in this order, so each `tls` switch has the last word over the keys inside it.
#[rustfmt::skip]
pub(super) static KEYS: &[Key] = &[
    key!(listen, |value| value.listen_addresses()?),
    key!(admin, |value| value.admin_address()?),
    key!(admin_remote, |value| value.choice()?),
    key!(workers, |value| value.auto_or_count(1024)?.unwrap_or_else(automatic_workers)),
    key!(batch_interval, |value| value.short_duration()?),
    key!(drain, |value| value.duration()?),
    key!(source, |value| Some(value.text()?.parse().map_err(|problem: &str| value.mistake(problem))?)),
    key!(source_password_file, |value| Some(value.password_file()?)),
    key!(source_ca_file, |value| Some(value.path()?)),
    key!(log.level, |value| value.log_level()?),
    key!(log.format, |value| value.choice()?),

    key!("cluster.seeds", |draft, value| draft.seeds = Some(seeds::parse_all(value)?)),
    key!(cluster.username, |value| Some(value.text()?.to_owned())),
    key!(cluster.password, |value| Some(value.password()?)),
    key!("cluster.password_file", |draft, value| draft.settings.cluster.password = Some(value.password_file()?)),
    key!("cluster.tls.ca_file", |draft, value| draft.cluster_tls.keys.ca_file = Some(value.path()?)),
    key!("cluster.tls.cert_file", |draft, value| draft.cluster_tls.keys.cert_file = Some(value.path()?)),
    key!("cluster.tls.key_file", |draft, value| draft.cluster_tls.keys.key_file = Some(value.path()?)),
    key!("cluster.tls.server_name", |draft, value| draft.cluster_tls.keys.server_name = Some(value.server_name()?)),
    key!("cluster.tls", |draft, value| draft.cluster_tls.on = Some(value.boolean()?)),
    key!(cluster.read_from, |value| value.choice()?),
    key!(cluster.zone, |value| Some(value.text()?.to_owned())),
    key!(cluster.timeout, |value| value.positive_duration()?),
    key!(cluster.hold, |value| value.duration()?),
    key!(cluster.refresh, |value| value.positive_duration()?),
    key!(cluster.health_poll, |value| value.duration()?),
    key!(cluster.max_leases, |value| value.number(1..=MOST)?),
    key!(cluster.address_map, |value| value.address_map()?),

    key!(clients.password, |value| Some(value.password()?)),
    key!("clients.password_file", |draft, value| draft.settings.clients.password = Some(value.password_file()?)),
    key!(clients.auth, |value| value.choice()?),
    key!("clients.tls.cert_file", |draft, value| draft.client_tls.keys.cert_file = Some(value.path()?)),
    key!("clients.tls.key_file", |draft, value| draft.client_tls.keys.key_file = Some(value.path()?)),
    key!("clients.tls.ca_file", |draft, value| draft.client_tls.keys.ca_file = Some(value.path()?)),
    key!("clients.tls", |draft, value| draft.client_tls.on = Some(value.boolean()?)),
    key!(clients.protected_mode, |value| value.boolean()?),
    key!(clients.allow_admin, |value| value.boolean()?),
    key!(clients.deny, |value| value.command_rules()?),
    key!(clients.sentinel, |value| Some(value.text()?.to_owned())),
    key!(clients.max, |value| value.number(1..=MOST)?),
    key!(clients.idle_timeout, |value| value.duration()?),
    key!(clients.buffer_limit, |value| value.size()?),
    key!(clients.stall_timeout, |value| value.positive_duration()?),
    key!(clients.query_limit, |value| value.size()?),
    key!(clients.memory_limit, |value| value.size()?),
    key!(clients.socket_mode, |value| value.file_mode()?),
    key!(clients.slowlog_threshold, |value| value.duration()?),
    key!(clients.slowlog_length, |value| value.number(0..=MOST)?),

    key!(keyspace.cross_slot, |value| value.choice()?),
    key!(keyspace.databases, |value| value.number(1..=MOST as u32)?),
    key!("keyspace.pins", |draft, value| draft.set_pins(value.items())?),
    key!(keyspace.atomic, |value| value.coverage()?),
    key!(keyspace.gather_limit, |value| value.size()?),
    key!(keyspace.module_commands, |value| value.comma_separated()?.iter().map(|(_, glob)| glob.to_lowercase().into()).collect()),

    key!(hot_keys.mode, |value| value.choice()?),
    key!(hot_keys.threshold, |value| value.number(1..=MOST as u32)?),
    key!(hot_keys.fleet_threshold, |value| value.number(1..=MOST as u32)?),
    key!(hot_keys.combine, |value| value.boolean()?),
    key!(hot_keys.always, |value| value.byte_strings()?),
    key!(hot_keys.never, |value| value.byte_strings()?),
    key!(hot_keys.copies, |value| value.auto_or_count(1024)?),
    key!(hot_keys.max_staleness, |value| value.positive_duration()?),
    key!(hot_keys.max_value, |value| value.size()?),
    key!(hot_keys.cache_size, |value| value.size()?),
];
