//! Commands about the whole cluster: its keyspace, its settings and its statistics.
//!
//! Those about the keyspace run as the proxy's own user. A server's ACL does not filter them by
//! key either, and the caller has checked that the client may use them.

mod census;
mod config;
mod count;
mod first_keys;
mod flush;
mod info;
mod keys;
mod keyspace;
mod latency;
mod memory;
mod nodes;
mod scan;
mod walk;

pub use census::note_selected;
pub use first_keys::{note_call, note_written};
pub use info::info;
pub use nodes::check_admin;
pub use walk::split_page;

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use super::Context;
use crate::cluster::{Gateway, Node, Profile, Query, Refusal};
use crate::command::{Call, Wide};
use crate::keyspace::key_matches;
use crate::resp::{Protocol, Reply};

/// What the workers of a process remember for these commands.
#[derive(Default)]
pub struct Shared {
    counts: census::Counts,
    /// The ids of the replicas that are yet to be given `notify-keyspace-events`.
    behind: Mutex<HashSet<String>>,
    /// The version of the latest survey that a SCAN made.
    scanned_version: AtomicU64,
}

pub async fn run(context: &Context, wide: Wide, call: &Call) -> Reply {
    let request = call.view();
    let result = match wide {
        Wide::Scan => scan::scan(context, request).await,
        Wide::Keys => keys::keys(context, request.arg(1)).await,
        Wide::RandomKey => keys::random_key(context).await,
        Wide::DbSize => keyspace::size(context).await,
        Wide::FlushDb | Wide::FlushAll => flush::flush(context, wide, request).await,
        Wide::Latency(report) => latency::answer(context, report, call).await,
        Wide::MemoryStats => memory::stats(context, call).await,
        _ => nodes::run(context, wide, call).await,
    };
    result.unwrap_or_else(|error| error)
}

/// The proxy's own way into the cluster. Replies that are taken apart are asked for in RESP2.
fn inspector(context: &Context) -> Rc<Gateway> {
    context.cluster().gateway(&Profile::own(Protocol::Resp2))
}

/// The context for commands that run as the proxy's own user.
fn as_inspector(context: &Context) -> Context {
    let mut own = context.clone();
    own.caller.gateway = inspector(context);
    own
}

/// One attempt to read from a node. `Err` is an obstacle that may pass.
async fn read_from(context: &Context, node: &Rc<Node>, query: &Query) -> Result<Reply, Refusal> {
    inspector(context).ask(node, query, false).await.or_refusal(node)
}

/// The name that the client knows a stored key by, if it is in its database and fits the pattern.
fn visible<'a>(context: &Context, stored: &'a [u8], pattern: Option<&[u8]>) -> Option<&'a [u8]> {
    let (db, key) = context.names().original(stored)?;
    (db == context.db && pattern.is_none_or(|pattern| key_matches(pattern, key))).then_some(key)
}
