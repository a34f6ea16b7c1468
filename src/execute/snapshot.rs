//! The settings, the cluster's view and the layout of the keys, as they were at one moment.
//!
//! A request takes one snapshot and keeps it, so a reload or a refresh cannot change the rules in
//! the middle of it. Only the owner of each slot is read live, as redirects change that.

use std::sync::Arc;

use crate::cluster::View;
use crate::command::{CommandTable, DenyList};
use crate::config::Settings;
use crate::keyspace::Names;
use crate::resp::Limits;

/// Each worker has its own, so that reading it touches nothing shared.
pub struct Snapshot {
    pub settings: Arc<Settings>,
    pub view: Arc<View>,
    /// The view's commands without the denied ones, which so cost the others no check.
    pub allowed: Arc<CommandTable>,
    /// On a client's request: the nodes' limits and `clients.query_limit`.
    pub limits: Limits,
}

impl Snapshot {
    pub fn new(settings: Arc<Settings>, view: Arc<View>) -> Self {
        let request_bytes = view.facts.limits.request_bytes.min(settings.clients.query_limit);
        let limits = Limits { request_bytes, ..view.facts.limits };
        let allowed = match &settings.clients.deny[..] {
            [] => view.commands.clone(),
            rules => Arc::new(view.commands.without(DenyList(rules))),
        };
        Self { settings, view, allowed, limits }
    }

    /// Where each key is stored.
    pub fn names(&self) -> &Names {
        &self.settings.keyspace.names
    }
}
