//! Commands about the whole cluster: its keyspace, its settings and its statistics.
//!
//! Those about the keyspace run as the proxy's own user. A server's ACL does not filter them by
//! key either, and the caller has checked that the client may use them.

mod census;
mod flush;
mod info;
mod nodes;
mod scan;

pub use info::info;
pub use nodes::check_admin;
pub use scan::split_page;

use std::rc::Rc;

use super::Context;
use crate::cluster::{Gateway, Node, Profile, Refusal, Unit};
use crate::command::{Call, Wide};
use crate::keyspace::key_matches;
use crate::resp::{Protocol, Reply};

/// What the workers of a process remember for these commands.
#[derive(Default)]
pub struct Shared {}

/// The most passes over the masters that one command makes while slots move.
const MAX_PASSES: usize = 3;

pub async fn run(context: &Context, wide: Wide, call: &Call) -> Reply {
    let request = call.view();
    let result = match wide {
        Wide::Scan => scan::scan(context, request).await,
        Wide::Keys => scan::keys(context, request.arg(1)).await,
        Wide::DbSize => census::size(context).await,
        Wide::RandomKey => census::random_key(context).await,
        Wide::FlushDb | Wide::FlushAll => flush::flush(context, wide, request).await,
        _ => nodes::run(context, wide, call).await,
    };
    result.unwrap_or_else(|error| error)
}

/// Repeats `pass` if slots moved meanwhile: a key can leave a master that is asked late for one
/// that was asked early, and is then found by the next pass.
async fn until_settled(
    context: &Context,
    mut pass: impl AsyncFnMut() -> Result<(), Reply>,
) -> Result<(), Reply> {
    let mut before = context.cluster().survey().await?;
    for number in 1..=MAX_PASSES {
        pass().await?;
        let after = context.cluster().survey().await?;
        if after.layout == before.layout && (number > 1 || !after.is_migrating) {
            break;
        }
        before = after;
    }
    Ok(())
}

/// The proxy's own way into the cluster. Replies that are taken apart are asked for in RESP2.
fn inspector(context: &Context) -> Rc<Gateway> {
    context.cluster().gateway(&Profile::own(Protocol::Resp2))
}

/// One attempt to read from a node. `Err` is an obstacle that may pass.
async fn read_from(context: &Context, node: &Rc<Node>, unit: &Unit) -> Result<Reply, Refusal> {
    inspector(context).ask(node, unit, false).await.or_refusal(node)
}

/// The name that the client knows a stored key by, if it is in its database and fits the pattern.
fn visible<'a>(context: &Context, stored: &'a [u8], pattern: Option<&[u8]>) -> Option<&'a [u8]> {
    let (db, key) = context.names().original(stored)?;
    (db == context.db && pattern.is_none_or(|pattern| key_matches(pattern, key))).then_some(key)
}
