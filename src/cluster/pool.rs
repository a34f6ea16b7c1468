//! A thread's gateways: one for each profile, for as long as it is in use.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Cluster, Gateway, Profile};

/// How long the connections of a cluster user outlive its last client.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Gateways {
    current: RefCell<HashMap<Profile, Rc<Gateway>>>,
    /// Replaced since their credentials were refused. Their open links still need watching.
    revoked: RefCell<Vec<Rc<Gateway>>>,
}

impl Cluster {
    pub fn gateway(self: &Rc<Self>, profile: &Profile) -> Rc<Gateway> {
        let mut current = self.gateways.current.borrow_mut();
        if let Some(gateway) = current.get(profile).filter(|gateway| !gateway.is_revoked()) {
            gateway.last_wanted.set(Instant::now());
            return gateway.clone();
        }
        let gateway = Rc::new(Gateway::new(self.clone(), profile.clone()));
        self.gateways.revoked.borrow_mut().extend(current.insert(profile.clone(), gateway.clone()));
        gateway
    }

    pub(super) fn inspect_gateways(&self) {
        let Gateways { current, revoked } = &self.gateways;
        let all: Vec<_> = current.borrow().values().chain(&*revoked.borrow()).cloned().collect();
        for gateway in all {
            gateway.close_stale_idle_connections();
            // The pool and this loop each hold the gateway once.
            if gateway.inspect_links() || Rc::strong_count(&gateway) > 2 {
                gateway.last_wanted.set(Instant::now());
            } else if gateway.is_revoked()
                || gateway.profile.user.is_some() && gateway.last_wanted.get().elapsed() > LINGER
            {
                current.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, &gateway));
                revoked.borrow_mut().retain(|other| !Rc::ptr_eq(other, &gateway));
            }
        }
    }
}
