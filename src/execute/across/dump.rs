//! A value on its way from one slot to another, and the limit on its size.

use std::ops::AddAssign;
use std::rc::Rc;

use bytes::Bytes;

use super::advice::remedy;
use super::large_query::LargeQuery;
use crate::cluster::{Effect, Failure, Gateway, Query};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

const DUMP_WITH_EXPIRY: &[u8] = b"#!lua flags=no-writes\n\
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
    /// `None` if the key is missing. Its size is given if it is large. The value and the expiry
    /// are those of one moment.
    pub async fn fetch(
        gateway: &Rc<Gateway>,
        key: &[u8],
        large: Option<usize>,
        with_expiry: bool,
    ) -> Result<Option<Self>, Reply> {
        let command: &[&[u8]] =
            if with_expiry { &[b"EVAL", DUMP_WITH_EXPIRY, b"1", key] } else { &[b"DUMP", key] };
        let query = LargeQuery::of(Effect::Read, command);
        let reply = match query.run(gateway, slot_of(key), large).await {
            Err(Failure::EndsConnection) => return Err(too_large_to_dump()),
            reply => reply?.into_result()?,
        };
        Ok(Self::from_replies(reply.elements().chain((!with_expiry).then_some(reply))))
    }

    /// From the reply to DUMP and, if it follows, that to PEXPIRETIME.
    pub fn from_replies(mut replies: impl Iterator<Item = Reply>) -> Option<Self> {
        let payload = replies.next()?.to_bytes()?;
        let expiry = replies.next().and_then(|expiry| expiry.as_integer()).unwrap_or(0);
        Some(Self { payload, expiry: expiry.max(0).to_string() })
    }
}

pub fn too_large_to_dump() -> Reply {
    Reply::refusal(
        "the command did not run: a node closed the connection each time that it dumped a value \
         to copy between slots; raise its client-output-buffer-limit or maxmemory-clients, or \
         give the keys one hash tag or a pin",
    )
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
    let limit = Limit::on_copies(context).bytes.to_string();
    let script = [b"EVAL", MEASURE.as_bytes(), b"1", key, limit.as_bytes(), ELEMENT_OVERHEAD];
    let mut sizes =
        gateway.try_run(slot, &Query::read(&script)).await?.elements().map_while(number);
    Ok(sizes.next().map(|bytes| Size { bytes, memory: sizes.next().unwrap_or(bytes) }))
}

/// A bound on the bytes that one command takes from slot to slot.
pub struct Limit<'a> {
    context: &'a Context,
    setting: &'static str,
    pub bytes: usize,
}

impl<'a> Limit<'a> {
    pub fn on_copies(context: &'a Context) -> Self {
        let gather_limit = context.settings().keyspace.gather_limit;
        // A node closes the connection on a longer argument.
        let (setting, bytes) = match context.facts().limits.argument_bytes {
            longest if longest < gather_limit => ("the cluster's proto-max-bulk-len", longest),
            _ => ("keyspace.gather_limit", gather_limit),
        };
        Self { context, setting, bytes }
    }

    /// A node hangs up on a command or a transaction with more.
    pub fn on_requests(context: &'a Context) -> Self {
        let bytes = context.facts().limits.request_bytes.saturating_sub(ENVELOPE);
        Self { context, setting: "what the cluster's client-query-buffer-limit allows", bytes }
    }

    /// For a command on these stored keys.
    pub fn check<'k>(
        &self,
        keys: impl IntoIterator<Item = &'k [u8]>,
        bytes: usize,
    ) -> Result<(), Reply> {
        let Self { context, setting, bytes: limit } = *self;
        if bytes <= limit {
            return Ok(());
        }
        Err(Reply::refusal(format!(
            "the command would copy {bytes} bytes between slots, and {setting} is {limit}; raise \
             it, or {}",
            remedy(context, &Vec::from_iter(keys))
        )))
    }
}
