//! Hot keys: finding them, and taking their reads off their owner. Keys here are stored names.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;

use crate::cluster::{Cluster, Effect, Gateway};
use crate::command::Command;
use crate::config::LiveSettings;
use crate::keyspace::Slot;
use crate::metrics::Metrics;
use crate::resp::{Reply, Request};

/// Replies from this size on are passed to [`HotKeys::observe_large_reply`].
pub const LARGE_REPLY: usize = 128 * 1024;

/// What the workers share about hot keys.
pub struct Registry {}

impl Registry {
    pub fn new(_settings: LiveSettings, _metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {})
    }

    /// The body of `/hotkeys`.
    pub fn report(&self) -> serde_json::Value {
        serde_json::Value::Null
    }
}

/// Where a read gets its answer.
pub enum HotRead {
    Owner,
    Ready(Reply),
    /// Falls back to the owner by itself.
    Later(LocalBoxFuture<'static, Reply>),
}

/// One worker's part.
pub struct HotKeys {}

impl HotKeys {
    pub fn start(_registry: Arc<Registry>, _cluster: Rc<Cluster>) -> Rc<Self> {
        Rc::new(Self {})
    }

    /// Called for every key of every request.
    #[inline]
    pub fn observe(&self, _key: &[u8], _slot: Slot, _effect: Effect) {}

    pub fn observe_large_reply(&self, _key: &[u8], _bytes: usize) {}

    /// Whether the mode is `copies` or `cache`. If not, the methods below need not be called.
    pub fn spreads(&self) -> bool {
        false
    }

    /// Offers a pure read with exactly one key, `key`; a one-key part of an MGET is one too. The
    /// caller has no write in flight on the slot, and sends none until it has the reply.
    pub fn read(
        self: &Rc<Self>,
        _gateway: &Rc<Gateway>,
        _command: &'static Command,
        _request: Request<'_>,
        _key: &[u8],
        _slot: Slot,
    ) -> HotRead {
        HotRead::Owner
    }

    /// A write to the key has ended, or its outcome is unknown. Called before its client is told.
    pub fn key_written(&self, _key: &[u8], _slot: Slot) {}

    /// Like [`Self::key_written`], for a script, which may write keys that it did not declare.
    pub fn script_ran(&self, _slot: Slot) {}

    /// Like [`Self::key_written`], for a flush or a script without keys.
    pub fn anything_written(&self) {}
}
