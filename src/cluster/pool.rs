//! A thread's gateways: one for each profile, for as long as it is in use.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, Gateway, Link, Profile};

/// How long the connections of a cluster user outlive its last client.
const LINGER: Duration = Duration::from_secs(30);
/// The bytes of replies that a node without limits is made to buffer, for all workers.
const MOST_REPLY_BYTES: usize = 1 << 30;
/// How many large replies are read at once on connections other than links.
const INTAKE_SHARES: usize = 8;
/// How long such a reply waits for memory before it is read anyway.
const LONGEST_INTAKE_WAIT: Duration = Duration::from_millis(500);
/// The window of each link under [`Sending::InOrder`].
const IN_ORDER_WINDOW: usize = 1;
const PAUSE_POLL_PERIOD: Duration = Duration::from_millis(2);

/// What the links may send.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sending {
    #[default]
    Open,
    /// A few requests at a time, the oldest of any link first, so that few replies have to be kept
    /// until earlier ones have come.
    InOrder,
    Paused,
}

/// Whether the proxy has memory for so many more bytes.
type MemoryCheck = Box<dyn Fn(usize) -> bool>;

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
    has_memory: RefCell<Option<MemoryCheck>>,
    pub(super) sending: Cell<Sending>,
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
        if self.gateways.sending.get() != Sending::Open {
            return 0;
        }
        // `maxmemory-clients` is for all connections together, and a worker has two for reads.
        let limits =
            [self.client_memory().map(|it| it / 4), self.view().facts.max_memory.map(|it| it / 8)];
        let of_node = limits.into_iter().flatten().fold(MOST_REPLY_BYTES, usize::min);
        let share = of_node / self.discovery.view.receiver_count().max(1);
        share.min(self.gateways.reply_room.get().unwrap_or(usize::MAX)).max(1)
    }

    /// Leases have no window, and one push can answer them all. So their large replies stay on the
    /// node until it is their turn, but never for so long that one could be taken for lost.
    pub(super) async fn turn_to_receive(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        let Gateways { intake, sending, reply_room, has_memory, .. } = &self.gateways;
        let share = (reply_room.get()? / INTAKE_SHARES).max(1);
        let turn = async {
            let turn = intake.0.acquire_many(bytes.div_ceil(share).min(INTAKE_SHARES) as u32).await;
            let began = Instant::now();
            let lacks_memory = || has_memory.borrow().as_ref().is_some_and(|has| !has(bytes));
            while sending.get() == Sending::Paused
                || lacks_memory() && began.elapsed() < LONGEST_INTAKE_WAIT
            {
                sleep(PAUSE_POLL_PERIOD).await;
            }
            turn.ok()
        };
        timeout(self.discovery.dialer().settings.timeout / 2, turn).await.ok()?
    }

    /// Tells how many bytes of replies one link may have on their way, and how to ask for more.
    pub fn set_reply_room(&self, bytes: usize, has_memory: impl Fn(usize) -> bool + 'static) {
        self.gateways.reply_room.set(Some(bytes));
        self.gateways.has_memory.replace(Some(Box::new(has_memory)));
    }

    pub fn sending(&self) -> Sending {
        self.gateways.sending.get()
    }

    /// Must not be called while a reply is being delivered, unless it is to pause.
    pub fn set_sending(&self, sending: Sending) {
        self.gateways.sending.set(sending);
        if sending != Sending::Paused {
            self.regulate_links();
        }
    }

    /// Brings all windows in line with the sending.
    #[cold]
    pub(super) fn regulate_links(&self) {
        let gateways = self.gateways.current.borrow();
        let links: Vec<Rc<Link>> = gateways.values().flat_map(|it| it.open_links()).collect();
        let budget = self.reply_budget();
        links.iter().for_each(|link| link.adjust_window(budget));
        let oldest = || {
            let waiting = links.iter().filter_map(|link| Some((link.oldest_held_back()?, link)));
            waiting.min_by_key(|(number, _)| *number).map(|(_, link)| link)
        };
        while self.sending() == Sending::InOrder
            && oldest().is_some_and(|it| it.release_oldest(IN_ORDER_WINDOW))
        {}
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
