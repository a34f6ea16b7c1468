//! A RESP3 connection on which a node speaks unasked, with a heartbeat to tell quiet from dead.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use prometheus::IntGauge;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

use super::loss::{Loss, has_failed};
use super::share::Work;
use super::tally::Counts;
use super::topic::Topic;
use crate::cluster::{Cluster, DialError, Node, Profile, info_field};
use crate::keyspace::{Slot, own_key};
use crate::resp::{Protocol, Reply, RespWrite};

/// Silence is counted in ticks and not read from the clock, so that a pause of the proxy itself
/// is not held against the node.
const TICK: Duration = Duration::from_millis(100);
const TICKS_BETWEEN_PINGS: u32 = 3;
const TICKS_BETWEEN_SURVEYS: u32 = 9;
const TICKS_UNTIL_DOUBTFUL: u32 = 5;
const TICKS_UNTIL_SILENT: u32 = 20;
const MAX_OPTIONAL_QUESTIONS: usize = 64;
/// How long a node that could not be connected to is left alone.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// The pushes that stand in for a reply. `sunsubscribe` is not one, as it also comes unasked.
const CONFIRMATIONS: [&[u8]; 5] =
    [b"subscribe", b"psubscribe", b"ssubscribe", b"unsubscribe", b"punsubscribe"];

pub trait Listener {
    fn hear(self: Rc<Self>, feed: &Rc<Feed>, push: Reply);
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Well,
    /// The node is late with a reply, so it is time to prepare for its loss.
    Doubtful,
    /// Nobody waits for it any more, though it may yet come back with all that it owes.
    Silent,
    Closed,
}

struct Pending {
    then: Box<dyn FnOnce(Reply)>,
    skips_errors: bool,
    sent_at: Instant,
}

impl Pending {
    fn new(then: impl FnOnce(Reply) + 'static, skips_errors: bool) -> Self {
        Self { then: Box::new(then), skips_errors, sent_at: Instant::now() }
    }
}

pub struct Feed {
    pub node: Rc<Node>,
    pub cluster: Rc<Cluster>,
    pub loss: Loss,
    /// What it has a tap for.
    pub topics: RefCell<HashSet<Topic>>,
    pub counts: Counts,
    outgoing: RefCell<Vec<u8>>,
    has_outgoing: Notify,
    pending: RefCell<VecDeque<Pending>>,
    frames_heard: Cell<u64>,
    health: Cell<Health>,
    health_changed: Notify,
    retry_at: Cell<Option<Instant>>,
    heard_until: Cell<Instant>,
    run_id: RefCell<String>,
    was_written_off: Cell<bool>,
    lacks_memory_usage: Cell<bool>,
    is_master: Cell<bool>,
}

impl Feed {
    /// Commands queue up until the connection is made. It lasts until it fails or is closed.
    pub fn open(
        cluster: &Rc<Cluster>,
        node: &Rc<Node>,
        listener: Weak<dyn Listener>,
        open_feeds: IntGauge,
    ) -> Rc<Self> {
        let feed = Rc::new(Self {
            node: node.clone(),
            cluster: cluster.clone(),
            loss: Loss::default(),
            topics: RefCell::default(),
            counts: Counts::new(),
            outgoing: RefCell::default(),
            has_outgoing: Notify::new(),
            pending: RefCell::default(),
            frames_heard: Cell::new(0),
            health: Cell::new(Health::Well),
            health_changed: Notify::new(),
            retry_at: Cell::new(None),
            heard_until: Cell::new(Instant::now()),
            run_id: RefCell::default(),
            was_written_off: Cell::new(false),
            lacks_memory_usage: Cell::new(false),
            is_master: Cell::new(node.is_master()),
        });
        feed.ask_role();
        let running = feed.clone();
        tokio::task::spawn_local(async move {
            open_feeds.inc();
            let why = tokio::select! {
                biased;
                () = running.until(|health| health == Health::Closed) => None,
                Err(error) = running.serve(listener) => Some(error.to_string()),
                why = running.keep_watch() => Some(why.into()),
            };
            open_feeds.dec();
            if let Some(why) = why {
                tracing::debug!("a subscriber connection to {} ended: {why}", running.node.address);
                running.cluster.discovery.refresh_soon();
                match running.frames_heard() {
                    0 => running.close_for_a_while(),
                    _ => running.close(),
                }
            }
        });
        feed
    }

    pub fn health(&self) -> Health {
        self.health.get()
    }

    pub fn is_worth_waiting_for(&self) -> bool {
        self.health() < Health::Silent
    }

    pub fn is_closed(&self) -> bool {
        self.health() == Health::Closed
    }

    /// Whether it is closed and worth opening anew.
    pub fn is_due_for_retry(&self) -> bool {
        self.is_closed() && self.retry_at.get().is_none_or(|time| time <= Instant::now())
    }

    /// Whether so many answers are outstanding that optional questions would only add to its lag.
    pub fn is_behind(&self) -> bool {
        self.pending.borrow().len() >= MAX_OPTIONAL_QUESTIONS
    }

    pub fn frames_heard(&self) -> u64 {
        self.frames_heard.get()
    }

    /// All that the node had to say before this time has been heard.
    pub fn heard_until(&self) -> Instant {
        self.heard_until.get()
    }

    /// By what the node has said so far. The topology can be older or newer than what is heard.
    pub fn is_master(&self) -> bool {
        self.is_master.get()
    }

    /// HELLO tells the role, needs no permission, and is answered in any state.
    pub fn ask_role(self: &Rc<Self>) {
        let feed = Rc::downgrade(self);
        self.send(&["HELLO"], move |greeting| {
            if let (Some(feed), Some(role)) = (feed.upgrade(), greeting.field("role")) {
                feed.is_master.set(role.text() == "master");
            }
        });
    }

    /// That of the server when it was connected to.
    pub fn run_id(&self) -> String {
        self.run_id.borrow().clone()
    }

    /// Whether it was closed because the cluster had failed or dropped the node.
    pub fn was_written_off(&self) -> bool {
        self.was_written_off.get()
    }

    pub async fn until(&self, is_awaited: impl Fn(Health) -> bool) {
        while !is_awaited(self.health()) {
            self.health_changed.notified().await;
        }
    }

    /// Queues a command. `then` runs before any later push is heard, or is dropped with the feed.
    pub fn send<T: AsRef<[u8]>>(&self, args: &[T], then: impl FnOnce(Reply) + 'static) {
        self.enqueue(args, Some(Pending::new(then, false)));
    }

    /// Like [`Self::send`] for SUNSUBSCRIBE, whose only reply of its own would be an error. HELLO,
    /// which never fails, marks its end.
    pub fn send_unanswered<T: AsRef<[u8]>>(&self, args: &[T], then: impl FnOnce(Reply) + 'static) {
        self.enqueue(args, None);
        self.enqueue(&["HELLO"], Some(Pending::new(then, true)));
    }

    /// Queues a command at once. `None` if the feed ends or goes silent before the reply.
    pub fn call<T: AsRef<[u8]>>(
        self: &Rc<Self>,
        args: &[T],
    ) -> impl Future<Output = Option<Reply>> + use<T> {
        let (feed, (sender, reply)) = (self.clone(), oneshot::channel());
        if self.is_worth_waiting_for() {
            self.send(args, move |reply| drop(sender.send(reply)));
        }
        async move {
            tokio::select! {
                biased;
                reply = reply => reply.ok(),
                () = feed.until(|health| health >= Health::Silent) => None,
            }
        }
    }

    /// Asks for a key of the slot that never exists, to see whether and how the node redirects.
    pub async fn probe(self: &Rc<Self>, slot: Slot, is_asking: bool) -> Option<Reply> {
        let key = own_key(slot, "probe", b"");
        loop {
            if is_asking {
                self.send(&["ASKING"], drop);
            }
            let is_last_resort = self.lacks_memory_usage.get();
            let reply = self.call(&existence_questions(&key)[usize::from(is_last_resort)]).await?;
            if !is_denial(&reply) {
                return Some(reply);
            } else if is_last_resort {
                return None;
            }
            self.lacks_memory_usage.set(true);
        }
    }

    /// Like [`Self::probe`], in the manner of [`Self::send`] and with one attempt.
    pub fn probe_then(&self, slot: Slot, then: impl FnOnce(Reply) + 'static) {
        let key = own_key(slot, "probe", b"");
        self.send(&existence_questions(&key)[usize::from(self.lacks_memory_usage.get())], then);
    }

    pub fn close(&self) {
        self.set_health(Health::Closed);
        drop((self.outgoing.take(), self.pending.take()));
    }

    pub fn close_for_a_while(&self) {
        self.retry_at.set(Some(Instant::now() + RETRY_PAUSE));
        self.close();
    }

    fn enqueue<T: AsRef<[u8]>>(&self, args: &[T], pending: Option<Pending>) {
        if !self.is_closed() {
            self.outgoing.borrow_mut().put_strings(args);
            self.pending.borrow_mut().extend(pending);
            self.has_outgoing.notify_one();
        }
    }

    fn set_health(&self, health: Health) {
        if !self.is_closed() && self.health.replace(health) != health {
            self.health_changed.notify_waiters();
        }
    }

    async fn serve(self: &Rc<Self>, listener: Weak<dyn Listener>) -> Result<(), DialError> {
        let (dialer, profile) = (self.cluster.discovery.dialer(), Profile::own(Protocol::Resp3));
        let mut connection = Box::pin(self.node.connect(&dialer, &profile)).await?;
        self.run_id.replace(self.node.run_id());
        let mut turn = Work::default();
        loop {
            let frame = tokio::select! {
                biased;
                () = self.has_outgoing.notified() => {
                    connection.send(&self.outgoing.take()).await?;
                    continue;
                }
                frame = connection.receive() => frame?,
            };
            self.frames_heard.set(self.frames_heard() + 1);
            self.set_health(Health::Well);
            if !frame.is_push() || is_confirmation(&frame) {
                self.answer_oldest(frame);
                tokio::task::coop::consume_budget().await;
            } else if let Some(listener) = listener.upgrade() {
                // One message can be work for thousands of subscribers, whose sockets need a turn.
                turn.spend(|| listener.hear(self, frame)).await;
            }
        }
    }

    fn answer_oldest(&self, reply: Reply) {
        let is_answered = |oldest: &mut Pending| !(oldest.skips_errors && reply.is_error());
        let oldest = self.pending.borrow_mut().pop_front_if(is_answered);
        if let Some(oldest) = oldest {
            self.heard_until.set(oldest.sent_at);
            (oldest.then)(reply);
        }
    }

    /// Returns the reason for giving the node up.
    async fn keep_watch(self: &Rc<Self>) -> &'static str {
        let (mut tick, mut silent_ticks, mut heard) = (0_u32, 0, 0);
        let outlook = Rc::default();
        self.survey(&outlook);
        let mut was_failed = has_failed(&self.cluster, &self.node);
        loop {
            sleep(TICK).await;
            tick = tick.wrapping_add(1);
            let is_silent = heard == self.frames_heard() && !self.pending.borrow().is_empty();
            silent_ticks = if is_silent { silent_ticks + 1 } else { 0 };
            heard = self.frames_heard();
            // Requests may go on using a failed node that answers, so its failing counts too.
            let is_failed = has_failed(&self.cluster, &self.node);
            let has_just_failed = !std::mem::replace(&mut was_failed, is_failed) && is_failed;
            if has_just_failed || self.node.is_written_off() {
                // It may still answer, but the other nodes' messages do not reach it.
                self.was_written_off.set(true);
                return "the cluster has declared it failed or has dropped it";
            } else if TICK * silent_ticks > self.cluster.discovery.dialer().settings.timeout {
                return "it was silent for longer than cluster.timeout";
            } else if silent_ticks >= TICKS_UNTIL_DOUBTFUL {
                let is_brief = silent_ticks < TICKS_UNTIL_SILENT;
                self.set_health(if is_brief { Health::Doubtful } else { Health::Silent });
                self.cluster.discovery.refresh_soon();
            } else if tick.is_multiple_of(TICKS_BETWEEN_SURVEYS) {
                self.survey(&outlook);
            } else if tick.is_multiple_of(TICKS_BETWEEN_PINGS) {
                self.ask_role();
            }
        }
    }

    /// A subscriber sends no keys, so no redirect would tell it of a new or lost node.
    fn survey(self: &Rc<Self>, outlook: &Rc<Cell<Option<String>>>) {
        let (outlook, cluster) = (outlook.clone(), self.cluster.clone());
        let feed = Rc::downgrade(self);
        self.send(&["CLUSTER", "INFO"], move |info| {
            let Some(feed) = feed.upgrade().filter(|_| !info.is_error()) else { return };
            let info = info.text();
            feed.counts.note_publishes(&info);
            let field = |name| info_field(&info, name).unwrap_or_default();
            let now = ["cluster_state", "cluster_known_nodes", "cluster_current_epoch"].map(field);
            let before = outlook.replace(Some(now.join(" "))).unwrap_or_else(|| {
                let topology = &cluster.view().topology;
                format!("ok {} {}", topology.nodes.len(), topology.epoch)
            });
            if before != now.join(" ") {
                cluster.discovery.refresh_soon();
            }
        });
    }
}

/// The first is preferred where the nodes have it: it causes no `keymiss` event, and leaves their
/// hit ratio alone. Both answer with a positive number if the key exists.
pub fn existence_questions(key: &[u8]) -> [Vec<&[u8]>; 2] {
    [vec![b"MEMORY", b"USAGE", key], vec![b"EXISTS", key]]
}

/// Whether a node lacks the command, or does not let the proxy run it.
pub fn is_denial(reply: &Reply) -> bool {
    reply.is_error_of("ERR") || reply.is_error_of("NOPERM")
}

fn is_confirmation(push: &Reply) -> bool {
    let kind = push.elements().next();
    kind.is_some_and(|kind| CONFIRMATIONS.contains(&kind.as_bytes().unwrap_or_default()))
}
