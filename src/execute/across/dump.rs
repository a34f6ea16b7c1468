//! A value on its way from one slot to another, and the limit on its size.

use std::ops::AddAssign;
use std::rc::Rc;

use bytes::Bytes;

use super::large_query::LargeQuery;
use super::report::remedy;
use crate::cluster::{Effect, Failure, Gateway, Query};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

const DUMP_WITH_EXPIRY: &str = "#!lua flags=no-writes\n\
    return {redis.call('DUMP', KEYS[1]), redis.call('PEXPIRETIME', KEYS[1])}";

/// A key that looks small enough to copy is measured exactly, as a sample may mislead.
const MEASURE: &str = concat!(
    include_str!("estimate.lua"),
    "local size, count = estimate(KEYS[1])\n\
     if size and size > tonumber(ARGV[1]) then return {size} end\n\
     local dump = redis.call('DUMP', KEYS[1])\n\
     return dump and {#dump, size and math.max(size, #dump) + (count or 0) * ARGV[2]}"
);
/// What a node is taken to need for each element of a collection, beyond its bytes.
const ELEMENT_OVERHEAD: &[u8] = b"64";
/// How many elements MEMORY USAGE looks at. Its default of five misses a few large ones.
const SAMPLES: &[u8] = b"4096";
/// What a request may need around a value.
const ENVELOPE: usize = 8192;

#[derive(Clone, Copy, Default)]
pub struct Size {
    /// About the most that a dump takes.
    pub bytes: usize,
    /// What the value takes when it has been loaded.
    pub memory: usize,
}

impl Size {
    pub fn plain(bytes: usize) -> Self {
        Self { bytes, memory: bytes }
    }
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.memory += other.memory;
    }
}

pub struct Dump {
    /// As DUMP gives it.
    pub payload: Bytes,
    /// As RESTORE takes it with ABSTTL: zero is never.
    pub expiry: String,
}

impl Dump {
    /// The key's value alone, whose size is given if it is large. `None` if the key is missing.
    pub async fn value_of(
        gateway: &Rc<Gateway>,
        key: &[u8],
        large: Option<usize>,
    ) -> Result<Option<Self>, Reply> {
        Ok(Self::from_replies(std::iter::once(dump(gateway, key, &[b"DUMP", key], large).await?)))
    }

    /// The key's value and expiry, as they were at one moment.
    pub async fn copy_of(
        gateway: &Rc<Gateway>,
        key: &[u8],
        large: Option<usize>,
    ) -> Result<Option<Self>, Reply> {
        let command = [b"EVAL", DUMP_WITH_EXPIRY.as_bytes(), b"1", key];
        Ok(Self::from_replies(dump(gateway, key, &command, large).await?.elements()))
    }

    /// From the reply to DUMP and, if it follows, that to PEXPIRETIME.
    pub fn from_replies(mut replies: impl Iterator<Item = Reply>) -> Option<Self> {
        let payload = replies.next()?.to_bytes()?;
        let expiry = replies.next().and_then(|expiry| expiry.as_integer()).unwrap_or(0);
        Some(Self { payload, expiry: expiry.max(0).to_string() })
    }
}

pub const DUMP_TOO_LARGE: &str = "ERR slotmux: the command did not run: a node closed the \
    connection each time that it dumped a value to copy between slots; raise its \
    client-output-buffer-limit or maxmemory-clients, or give the keys one hash tag or a pin";

async fn dump(
    gateway: &Rc<Gateway>,
    key: &[u8],
    command: &[&[u8]],
    large: Option<usize>,
) -> Result<Reply, Reply> {
    match LargeQuery::of(Effect::Read, command).run(gateway, slot_of(key), large).await {
        Err(Failure::EndsConnection) => Err(Reply::error(DUMP_TOO_LARGE)),
        reply => reply?.into_result(),
    }
}

/// The server's estimate of a key's size, which is quick where a DUMP may not be. `None` if the
/// key is missing.
pub async fn size_of_key(context: &Context, key: &[u8]) -> Result<Option<Size>, Reply> {
    let (gateway, slot) = (context.own_gateway(), slot_of(key));
    let number = |reply: Reply| usize::try_from(reply.as_integer()?).ok();
    let usage = Query::read(&[&b"MEMORY"[..], b"USAGE", key, b"SAMPLES", SAMPLES]);
    let usage = gateway.run(slot, &usage).await?;
    if !usage.is_error() {
        return Ok(number(usage).map(Size::plain));
    }
    // Managed services remove or deny MEMORY.
    let limit = copy_limit(context).1.to_string();
    let script = [b"EVAL", MEASURE.as_bytes(), b"1", key, limit.as_bytes(), ELEMENT_OVERHEAD];
    let mut sizes =
        gateway.try_run(slot, &Query::read(&script)).await?.elements().map_while(number);
    Ok(sizes.next().map(|bytes| Size { bytes, memory: sizes.next().unwrap_or(bytes) }))
}

/// The most bytes that one command may copy, and the setting that says so.
pub fn copy_limit(context: &Context) -> (&'static str, usize) {
    let gather_limit = context.settings().keyspace.gather_limit;
    // A node closes the connection on a longer argument.
    match context.facts().limits.argument_bytes {
        longest if longest < gather_limit => ("the cluster's proto-max-bulk-len", longest),
        _ => ("keyspace.gather_limit", gather_limit),
    }
}

/// Fails if a command on these stored keys may not copy so many bytes.
pub fn check_size<'a>(
    context: &Context,
    keys: impl IntoIterator<Item = &'a [u8]>,
    bytes: usize,
) -> Result<(), Reply> {
    check(context, keys, bytes, copy_limit(context))
}

/// The most bytes of values that a node takes in one command or transaction.
pub fn request_limit(context: &Context) -> usize {
    context.facts().limits.request_bytes.saturating_sub(ENVELOPE)
}

/// Fails if a node would hang up on being sent so many bytes.
pub fn check_request<'a>(
    context: &Context,
    keys: impl IntoIterator<Item = &'a [u8]>,
    bytes: usize,
) -> Result<(), Reply> {
    let setting = "what the cluster's client-query-buffer-limit allows";
    check(context, keys, bytes, (setting, request_limit(context)))
}

fn check<'a>(
    context: &Context,
    keys: impl IntoIterator<Item = &'a [u8]>,
    bytes: usize,
    (setting, limit): (&str, usize),
) -> Result<(), Reply> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Reply::error(format!(
        "ERR slotmux: the command would copy {bytes} bytes between slots, and {setting} is \
         {limit}; raise it, or {}",
        remedy(context, &Vec::from_iter(keys))
    )))
}
