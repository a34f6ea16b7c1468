//! A value on its way from one slot to another, and the limit on its size.

use std::rc::Rc;

use bytes::Bytes;

use super::ask_as_proxy;
use super::report::remedy;
use crate::cluster::{Gateway, Unit};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

const DUMP_WITH_EXPIRY: &str = "#!lua flags=no-writes\n\
    return {redis.call('DUMP', KEYS[1]), redis.call('PEXPIRETIME', KEYS[1])}";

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
    let size = ask_as_proxy(context, &["MEMORY", "USAGE"], key, &[]).await?;
    Ok(size.as_integer().and_then(|size| size.try_into().ok()))
}

/// Fails if a command on these stored keys may not copy so many bytes.
pub fn check_size(context: &Context, keys: &[&[u8]], bytes: usize) -> Result<(), Reply> {
    // A node closes the connection on a longer argument.
    let longest_argument = context.cluster().view().facts.limits.argument_bytes;
    let limits = [
        ("keyspace.gather_limit", context.settings().keyspace.gather_limit),
        ("the cluster's proto-max-bulk-len", longest_argument),
    ];
    match limits.into_iter().find(|(_, limit)| bytes > *limit) {
        None => Ok(()),
        Some((setting, limit)) => Err(Reply::error(format!(
            "ERR slotmux: the command would copy {bytes} bytes between slots, and {setting} is \
             {limit}; raise it, or {}",
            remedy(context, keys)
        ))),
    }
}
