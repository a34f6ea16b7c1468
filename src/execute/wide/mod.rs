//! Commands about the whole cluster: its keyspace, its settings and its statistics.
//!
//! Those about the keyspace run as the proxy's own user. A server's ACL does not filter them by
//! key either, and the caller has checked that the client may use them.

mod config;
mod count;
mod counting;
mod first_keys;
mod flush;
mod info;
mod keys;
mod keyspace;
mod latency;
mod nodes;
mod scan;
mod walk;

pub use config::as_standalone;
pub use counting::KeyCounts;
pub use info::info;
pub use keyspace::{note_call, note_selected, note_written};
pub use walk::split_page;

use super::Context;
use crate::cluster::Query;
use crate::command::{Call, Wide};
use crate::resp::Reply;

/// Takes any kind but those that [`super::run`] serves in another way.
pub async fn run(context: &Context, wide: Wide, call: &Call) -> Result<Reply, Reply> {
    let request = call.view();
    let on_masters = async || context.gateway.try_on_masters(&call.into()).await;
    let on_any_master = async || context.gateway.try_run_anywhere(&Query::repeating(call)).await;
    let merged = async |merge: fn(i64, i64) -> i64| {
        let integers = on_masters().await?.into_iter().filter_map(|reply| reply.as_integer());
        Ok(Reply::integer(integers.reduce(merge).unwrap_or(0)))
    };
    match wide {
        Wide::Scan => scan::scan(context, request).await,
        Wide::Keys => keys::keys(context, request.arg(1)).await,
        Wide::RandomKey => keys::random_key(context).await,
        Wide::DbSize => keyspace::size(context).await,
        Wide::FlushDb | Wide::FlushAll => flush::flush(context, wide, request).await,
        Wide::Latency(report) => latency::answer(context, report, call).await,
        Wide::MemoryStats => nodes::memory_stats(context, call).await,
        Wide::ConfigGet => on_any_master().await.map(|it| config::as_standalone(context, &it)),
        Wide::ConfigSet => config::set(context, call).await,
        Wide::AdminAnyMaster => on_any_master().await,
        Wide::AdminEveryNode(changes) => nodes::on_every_node(context, call, changes).await,
        Wide::Minimum => merged(i64::min).await,
        Wide::Sum => merged(i64::saturating_add).await,
        _ => on_masters().await.map(|mut replies| replies.pop().unwrap_or(Reply::OK)),
    }
}
