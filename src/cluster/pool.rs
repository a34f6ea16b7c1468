//! A thread's gateways: one for each profile, for as long as it is in use.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, Gateway, Profile};

/// How long the connections of a cluster user outlive its last client.
const LINGER: Duration = Duration::from_secs(30);
/// The bytes of replies that a node without limits is made to buffer, for all workers.
const MOST_REPLY_BYTES: usize = 1 << 30;
/// How many large replies are read at once on connections other than links.
const INTAKE_SHARES: usize = 8;
const LONGEST_INTAKE_WAIT: Duration = Duration::from_secs(2);
const PAUSE_POLL_PERIOD: Duration = Duration::from_millis(2);

struct Intake(Semaphore);

impl Default for Intake {
    fn default() -> Self {
        Self(Semaphore::new(INTAKE_SHARES))
    }
}

#[derive(Default)]
pub(super) struct Gateways {
    current: RefCell<HashMap<Profile, Rc<Gateway>>>,
    /// Replaced since their credentials were refused. Their open links still need watching.
    revoked: RefCell<Vec<Rc<Gateway>>>,
    /// Until when the nodes are taken to have a limit on replies that they do not report.
    pub limited_until: Cell<Option<Instant>>,
    /// The bytes of replies that the proxy has room for from one link, if that has been said.
    reply_room: Cell<Option<usize>>,
    pub(super) are_paused: Cell<bool>,
    intake: Intake,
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

    /// How many gateways act as this cluster user.
    pub fn gateways_of(&self, username: &[u8]) -> usize {
        let is_its =
            |profile: &&Profile| profile.user.as_ref().is_some_and(|it| it.username == username);
        self.gateways.current.borrow().keys().filter(is_its).count()
    }

    /// The bytes of replies that one link may have its node buffer.
    pub(super) fn reply_budget(&self) -> usize {
        if self.gateways.are_paused.get() {
            return 0;
        }
        let limits =
            [self.client_memory().map(|it| it / 2), self.view().facts.max_memory.map(|it| it / 8)];
        let of_node = limits.into_iter().flatten().fold(MOST_REPLY_BYTES, usize::min);
        let share = of_node / self.discovery.view.receiver_count().max(1);
        share.min(self.gateways.reply_room.get().unwrap_or(usize::MAX)).max(1)
    }

    /// Leases have no window, and one push can answer them all. So their large replies stay on the
    /// node until it is their turn, but never for so long that one could be taken for lost.
    pub(super) async fn turn_to_receive(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        let Gateways { intake, are_paused, reply_room, .. } = &self.gateways;
        let share = (reply_room.get()? / INTAKE_SHARES).max(1);
        let turn = async {
            let turn = intake.0.acquire_many(bytes.div_ceil(share).min(INTAKE_SHARES) as u32).await;
            while are_paused.get() {
                sleep(PAUSE_POLL_PERIOD).await;
            }
            turn.ok()
        };
        let patience = LONGEST_INTAKE_WAIT.min(self.discovery.dialer().settings.timeout / 2);
        timeout(patience, turn).await.ok()?
    }

    pub fn set_reply_room(&self, bytes: usize) {
        self.gateways.reply_room.set(Some(bytes));
    }

    pub fn awaits_replies(&self) -> bool {
        self.gateways.current.borrow().values().any(|gateway| gateway.awaits_replies())
    }

    /// Holds back all requests, or lets them go. Returns whether they were held back before.
    pub fn pause_links(&self, is_paused: bool) -> bool {
        let was_paused = self.gateways.are_paused.replace(is_paused);
        if was_paused && !is_paused {
            let (current, budget) = (self.gateways.current.borrow(), self.reply_budget());
            current.values().for_each(|gateway| gateway.adjust_windows(budget));
        }
        was_paused
    }

    pub(super) fn inspect_gateways(&self) {
        let Gateways { current, revoked, .. } = &self.gateways;
        self.close_suspects_connections();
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
