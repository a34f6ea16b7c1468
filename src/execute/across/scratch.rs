//! The proxy's own keys and requests in the course of a command across slots.

use std::hash::{BuildHasher, RandomState};

use futures_util::{Stream, StreamExt, stream};

use crate::cluster::Query;
use crate::execute::Context;
use crate::keyspace::{Slot, own_key, slot_of};
use crate::resp::Reply;

/// The requests of one command that are in flight at a time.
const CONCURRENT_REQUESTS: usize = 512;
/// How long a value that no key would take is kept: a week.
pub const STRANDED_SECONDS: u32 = 604_800;

/// A key that lives no longer than one command. One ACL pattern covers them all.
pub fn scratch_key(slot: Slot, name: &str) -> Vec<u8> {
    own_key(slot, "across", name.as_bytes())
}

/// A new key for a value that could not be put back. Counted.
pub fn stranded_key(context: &Context, slot: Slot) -> Vec<u8> {
    context.services().across.stranded_moves.inc();
    scratch_key(slot, &format!("stranded:{}", unique_id()))
}

/// 128 bits from the hasher's keys, which the operating system seeds.
pub fn unique_id() -> String {
    let random = RandomState::new();
    format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

/// Runs `command key args` as the proxy's own user. It may be sent twice.
pub async fn ask_as_proxy(
    context: &Context,
    command: &str,
    key: &[u8],
    args: &[&[u8]],
) -> Result<Reply, Reply> {
    let query = Query::repeatable(&[&[command.as_bytes(), key], args].concat());
    context.own_gateway().try_run(slot_of(key), &query).await
}

/// The results of `requests`, in order.
pub fn concurrently<F: Future>(
    requests: impl IntoIterator<Item = F>,
) -> impl Stream<Item = F::Output> {
    stream::iter(requests).buffered(CONCURRENT_REQUESTS)
}
