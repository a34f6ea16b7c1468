//! Loaded scripts, kept in the cluster for the other proxies.
//!
//! A node cannot give a body back, and no proxy can put the prelude before a script without it.
//! So a script that is loaded where it needs the prelude also goes into one hash. If that fails,
//! another proxy answers NOSCRIPT, as a restarted server would.

use std::sync::Arc;

use super::store::{Digest, Script, digest, hex};
use crate::cluster::{Profile, Unit};
use crate::execute::Context;
use crate::keyspace::{Slot, own_key};
use crate::resp::Reply;

/// It is the first slot of whichever master owns it, where DBSIZE knows to look for own keys.
const SLOT: Slot = 0;
const LONGEST_SCRIPT: usize = 256 << 10;

/// Keeps at most 1,024 scripts, for 30 days after the last one was loaded.
const SAVE: &[u8] = b"\
    if redis.call('hexists', KEYS[1], ARGV[1]) == 0 and redis.call('hlen', KEYS[1]) >= 1024 then \
        redis.call('hdel', KEYS[1], redis.call('hrandfield', KEYS[1])) \
    end \
    redis.call('hset', KEYS[1], ARGV[1], ARGV[2]) \
    return redis.call('expire', KEYS[1], 30 * 86400)";

pub async fn save(context: &Context, script: &Script) {
    if script.text.len() <= LONGEST_SCRIPT {
        let (key, field) = (key(), hex(&script.digest));
        attempt(context, Unit::write(&[b"EVAL", SAVE, b"1", &key, &field, &script.text])).await;
    }
}

/// Also adds the script to this proxy's store.
pub async fn fetch(context: &Context, wanted: Digest) -> Option<Arc<Script>> {
    let reply = attempt(context, Unit::read(&[&b"HGET"[..], &key(), &hex(&wanted)])).await?;
    let text = reply.as_bytes().filter(|text| digest(text) == wanted)?;
    Some(context.services().scripts.add_loaded(text))
}

pub async fn clear(context: &Context) {
    attempt(context, Unit::write(&[&b"UNLINK"[..], &key()])).await;
}

fn key() -> Vec<u8> {
    own_key(SLOT, "scripts", b"")
}

/// Does not wait for a master that is known to be down.
async fn attempt(context: &Context, unit: Unit) -> Option<Reply> {
    let cluster = context.cluster();
    cluster.owner(SLOT).filter(|owner| !owner.is_down())?;
    let gateway = cluster.gateway(&Profile::default());
    let reply = tokio::time::timeout(super::STRAGGLER_WAIT, gateway.try_run(SLOT, &unit)).await;
    reply.ok()?.ok()
}
