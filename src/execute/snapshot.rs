//! The settings, the cluster's view and the layout of the keys, as they were at one moment.
//!
//! A request takes one snapshot and keeps it, so a reload or a refresh cannot change the rules in
//! the middle of it. Only the owner of each slot is read live, as redirects change that.

use std::sync::{Arc, LazyLock};

use crate::cluster::View;
use crate::command::{CommandTable, DenyList};
use crate::config::{Atomic, Settings};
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
    /// That of a cluster which the keys may be switched to, to find out what it would refuse.
    pub rehearsal: Option<std::rc::Rc<Snapshot>>,
    pub is_rehearsal: bool,
    /// Some keys are atomic, for this proxy or another.
    pub has_guards: bool,
}

impl Snapshot {
    pub fn new(settings: Arc<Settings>, view: Arc<View>) -> Self {
        let request_bytes = view.facts.limits.request_bytes.min(settings.clients.query_limit);
        let limits = Limits { request_bytes, ..view.facts.limits };
        let allowed = match &settings.clients.deny[..] {
            [] => view.commands.clone(),
            rules => Arc::new(view.commands.without(DenyList(rules))),
        };
        let has_guards = !view.is_standalone && !settings.in_force.atomic.guarded.is_empty();
        let mut snapshot = Self {
            settings,
            view,
            allowed,
            limits,
            rehearsal: None,
            is_rehearsal: false,
            has_guards,
        };
        snapshot.rehearsal = snapshot.for_rehearsal().map(Into::into);
        snapshot
    }

    fn for_rehearsal(&self) -> Option<Self> {
        let own = || self.view.is_standalone.then(|| self.settings.keyspace.layout());
        let layout = self.settings.in_force.upcoming.clone().or_else(own)?;
        let mut settings = Settings::clone(&self.settings);
        settings.keyspace.set_layout(layout);
        let view = View { is_standalone: false, ..View::clone(&self.view) };
        let has_guards = !settings.in_force.atomic.guarded.is_empty();
        Some(Self { settings: settings.into(), view: view.into(), has_guards, ..self.quiet() })
    }

    /// A copy under which refusals are neither counted nor logged.
    pub fn quiet(&self) -> Self {
        let (settings, view, allowed) =
            (self.settings.clone(), self.view.clone(), self.allowed.clone());
        Self { settings, view, allowed, rehearsal: None, is_rehearsal: true, ..*self }
    }

    /// A standalone server is atomic by itself.
    #[inline]
    pub fn atomic(&self) -> &Atomic {
        static NONE: LazyLock<Atomic> = LazyLock::new(Atomic::default);
        if self.has_guards { &self.settings.in_force.atomic } else { &NONE }
    }

    /// Where each key is stored.
    pub fn names(&self) -> &Names {
        if self.view.is_standalone { Names::native() } else { &self.settings.keyspace.names }
    }
}
