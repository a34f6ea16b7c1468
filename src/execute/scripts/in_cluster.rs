//! Loaded scripts, kept in the cluster for the other proxies.
//!
//! A node cannot give a body back, and no proxy can put the prelude before a script without it.
//! So a script that needs the prelude also goes into a hash. The hash holds the time of the last
//! SCRIPT FLUSH too, by which the other proxies forget their bodies.

use std::sync::Arc;
use std::time::Duration;

use super::digest::{Digest, hex};
use super::functions::STRAGGLER_WAIT;
use super::reading;
use super::store::{Script, now};
use crate::cluster::Query;
use crate::execute::{Caller, Context};
use crate::keyspace::{Slot, own_key};
use crate::resp::Reply;

/// It is the first slot of whichever master owns it, where DBSIZE knows to look for own keys.
const SLOT: Slot = 0;
pub const LONGEST_SCRIPT: usize = 256 << 10;
const FLUSHED_AT: &[u8] = b"flushed";
const FLUSH_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Keeps at most 1,024 scripts, for 30 days after the last one was loaded.
pub const SAVE: &[u8] = b"\
    if redis.call('hexists', KEYS[1], ARGV[1]) == 0 and redis.call('hlen', KEYS[1]) >= 1024 then \
        redis.call('hdel', KEYS[1], redis.call('hrandfield', KEYS[1])) \
    end \
    redis.call('hset', KEYS[1], ARGV[1], ARGV[2]) \
    return redis.call('expire', KEYS[1], 30 * 86400)";

/// Each has a hash of its own. The body of an EVAL is kept before any node has accepted it, so it
/// must neither push out a loaded script nor pass for one.
#[derive(Clone, Copy)]
pub enum Origin {
    Loaded,
    Evaluated,
}

impl Origin {
    pub fn key(self) -> Vec<u8> {
        match self {
            Self::Loaded => own_key(SLOT, "scripts", b""),
            Self::Evaluated => own_key(SLOT, "scripts", b"evaluated"),
        }
    }
}

pub async fn save(caller: &Caller, origin: Origin, script: &Script) {
    if script.text.len() <= LONGEST_SCRIPT {
        set(caller, origin, &hex(&script.digest), &script.text).await;
    }
}

/// Also adds the script to this proxy's store.
pub async fn fetch(context: &Context, wanted: Digest) -> Option<Arc<Script>> {
    let body = async |origin| {
        let text = get(context, origin, &hex(&wanted)).await?.to_bytes()?;
        Some(reading::read(context, text).await).filter(|script| script.digest == wanted)
    };
    match tokio::join!(body(Origin::Loaded), body(Origin::Evaluated)) {
        (loaded @ Some(_), _) => {
            loaded.inspect(|script| context.services().scripts.add_loaded(script))
        }
        (None, evaluated) => evaluated.inspect(|script| reading::keep(context, script)),
    }
}

/// Makes all proxies forget the scripts that they have seen so far.
pub async fn flush(caller: &Caller) {
    let (time, keys) = (now(), [Origin::Loaded, Origin::Evaluated].map(Origin::key));
    attempt(caller, Query::write(&[&b"UNLINK"[..], &keys[0], &keys[1]])).await;
    set(caller, Origin::Loaded, FLUSHED_AT, time.to_string().as_bytes()).await;
    caller.services().scripts.flush(time);
}

/// Forgets the scripts that were flushed through another proxy.
pub async fn heed_flush(caller: &Caller) {
    let store = &caller.services().scripts;
    if !store.is_empty()
        && let Some(reply) = get(caller, Origin::Loaded, FLUSHED_AT).await
        && let Ok(time) = reply.text().parse()
    {
        store.flush(time);
    }
}

/// For the bodies that are sent to nodes unasked. Runs for the life of the process.
pub async fn keep_heeding_flushes(caller: &Caller) {
    loop {
        tokio::time::sleep(FLUSH_CHECK_PERIOD).await;
        heed_flush(caller).await;
    }
}

async fn get(caller: &Caller, origin: Origin, field: &[u8]) -> Option<Reply> {
    attempt(caller, Query::read(&[b"HGET", &origin.key()[..], field])).await
}

async fn set(caller: &Caller, origin: Origin, field: &[u8], value: &[u8]) {
    attempt(caller, Query::write(&[b"EVAL", SAVE, b"1", &origin.key(), field, value])).await;
}

/// Does not wait for a master that is known to be down.
async fn attempt(caller: &Caller, query: Query) -> Option<Reply> {
    caller
        .cluster()
        .owner(SLOT)
        .filter(|owner| !owner.is_down() && !caller.cluster().view().is_standalone)?;
    let gateway = caller.plain_gateway();
    let reply = tokio::time::timeout(STRAGGLER_WAIT, gateway.try_run(SLOT, &query)).await;
    reply.ok()?.ok()
}
