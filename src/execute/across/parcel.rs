//! A value on its way from one slot to another, and the limit on its size.

use std::rc::Rc;

use bytes::Bytes;

use super::report::remedy;
use crate::cluster::{Gateway, Unit};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

const DUMP_WITH_EXPIRY: &str = "#!lua flags=no-writes\n\
    return {redis.call('DUMP', KEYS[1]), redis.call('PEXPIRETIME', KEYS[1])}";

/// A key that looks small enough to copy is measured exactly, as a sample may mislead.
const MEASURE: &str = concat!(
    include_str!("estimate.lua"),
    "local size = estimate(KEYS[1])\n\
     if size and size > tonumber(ARGV[1]) then return size end\n\
     local dump = redis.call('DUMP', KEYS[1])\n\
     return dump and #dump"
);

pub struct Parcel {
    /// As DUMP gives it.
    pub payload: Bytes,
    /// As RESTORE takes it with ABSTTL: zero is never.
    pub expiry: String,
}

impl Parcel {
    /// The key's value alone. `None` if the key is missing.
    pub async fn value_of(gateway: &Rc<Gateway>, key: &[u8]) -> Result<Option<Self>, Reply> {
        let dump = gateway.try_run(slot_of(key), &Unit::read(&[b"DUMP", key])).await?;
        Ok(Self::from_replies(std::iter::once(dump)))
    }

    /// The key's value and expiry, as they were at one moment.
    pub async fn copy_of(gateway: &Rc<Gateway>, key: &[u8]) -> Result<Option<Self>, Reply> {
        let unit = Unit::read(&[b"EVAL", DUMP_WITH_EXPIRY.as_bytes(), b"1", key]);
        Ok(Self::from_replies(gateway.try_run(slot_of(key), &unit).await?.elements()))
    }

    /// From the reply to DUMP and, if it follows, that to PEXPIRETIME.
    pub fn from_replies(mut replies: impl Iterator<Item = Reply>) -> Option<Self> {
        let payload = replies.next()?.to_bytes()?;
        let expiry = replies.next().and_then(|expiry| expiry.as_integer()).unwrap_or(0);
        Some(Self { payload, expiry: expiry.max(0).to_string() })
    }
}

/// The server's estimate of a key's size, which is quick where a DUMP may not be. `None` if the
/// key is missing.
pub async fn size_of_key(context: &Context, key: &[u8]) -> Result<Option<usize>, Reply> {
    let (gateway, slot) = (context.own_gateway(), slot_of(key));
    let mut size = gateway.run(slot, &Unit::read(&[&b"MEMORY"[..], b"USAGE", key])).await?;
    // Managed services remove or deny MEMORY.
    if size.is_error() {
        let limit = copy_limit(context).1.to_string();
        let unit = Unit::read(&[b"EVAL", MEASURE.as_bytes(), b"1", key, limit.as_bytes()]);
        size = gateway.try_run(slot, &unit).await?;
    }
    Ok(size.as_integer().and_then(|size| size.try_into().ok()))
}

/// The most bytes that one command may copy, and the setting that says so.
pub fn copy_limit(context: &Context) -> (&'static str, usize) {
    let gather_limit = context.settings().keyspace.gather_limit;
    // A node closes the connection on a longer argument.
    match context.cluster().view().facts.limits.argument_bytes {
        longest if longest < gather_limit => ("the cluster's proto-max-bulk-len", longest),
        _ => ("keyspace.gather_limit", gather_limit),
    }
}

/// Fails if a command on these stored keys may not copy so many bytes.
pub fn check_size(context: &Context, keys: &[&[u8]], bytes: usize) -> Result<(), Reply> {
    let (setting, limit) = copy_limit(context);
    if bytes <= limit {
        return Ok(());
    }
    Err(Reply::error(format!(
        "ERR slotmux: the command would copy {bytes} bytes between slots, and {setting} is \
         {limit}; raise it, or {}",
        remedy(context, keys)
    )))
}
