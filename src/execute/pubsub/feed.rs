//! A RESP3 connection on which a node speaks unasked, with a heartbeat to tell quiet from dead.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::ops::ControlFlow;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntGauge;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::checkpoint::{Checkpoints, Counter};
use super::loss::{Loss, node_timeout};
use super::topic::Topic;
use crate::cluster::{Cluster, DialError, Node, Profile, info_field, serve_pipe};
use crate::net::{Signal, Turn, Wire, in_turns};
use crate::resp::{Protocol, Reply, RespWrite};

/// Silence is counted in ticks and not read from the clock, so that a pause of the proxy itself
/// is not held against the node.
const TICK: Duration = Duration::from_millis(100);
/// An eighth of `cluster-node-timeout`, within these bounds. Every worker of a fleet asks every node.
const TICKS_BETWEEN_SURVEYS: (u32, u32) = (3, 20);
const TICKS_UNTIL_DOUBTFUL: u32 = 5;
const TICKS_UNTIL_SILENT: u32 = 20;
/// Nodes ping one another within half of `cluster-node-timeout`, give or take this.
const GOSSIP_SLACK: Duration = Duration::from_millis(500);
/// How long a node that could not be connected to is left alone.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// The pushes that stand in for a reply. `sunsubscribe` is not one, as it also comes unasked.
const CONFIRMATIONS: [&[u8]; 5] =
    [b"subscribe", b"psubscribe", b"ssubscribe", b"unsubscribe", b"punsubscribe"];

pub trait Listener {
    fn opened(&self, _: &Rc<Feed>) {}

    /// The feed reads on once the task that is returned has finished.
    fn hear(&self, feed: &Rc<Feed>, push: Reply) -> Option<JoinHandle<()>>;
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
    /// A copy that many can share.
    pub node_id: Arc<str>,
    pub loss: Rc<Loss>,
    /// What it has an upstream for.
    pub topics: RefCell<BTreeSet<Topic>>,
    pub checkpoints: Checkpoints,
    /// The messages that the node has passed to others.
    pub publishes: Counter,
    /// The cluster's state, size and epoch, as the node last gave them.
    outlook: Cell<Option<String>>,
    /// The node's count of messages from others, and since when it has been that.
    gossip: Cell<Option<(u64, Instant)>>,
    is_isolated: Cell<bool>,
    wire: Rc<Wire>,
    pending: RefCell<VecDeque<Pending>>,
    frames_heard: Cell<u64>,
    health: Cell<Health>,
    health_changed: Signal,
    retry_at: Cell<Option<Instant>>,
    heard_until: Cell<Instant>,
    was_written_off: Cell<bool>,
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
            node_id: node.id.as_str().into(),
            loss: Loss::new(cluster.clone(), node.clone()),
            topics: RefCell::default(),
            checkpoints: Checkpoints::new(node.is_master()),
            publishes: Counter::default(),
            outlook: Cell::new(None),
            gossip: Cell::new(None),
            is_isolated: Cell::new(false),
            wire: Wire::new(cluster.reactor.clone()),
            pending: RefCell::default(),
            frames_heard: Cell::new(0),
            health: Cell::new(Health::Well),
            health_changed: Signal::default(),
            retry_at: Cell::new(None),
            heard_until: Cell::new(Instant::now()),
            was_written_off: Cell::new(false),
        });
        feed.survey();
        let running = feed.clone();
        tokio::task::spawn_local(async move {
            open_feeds.inc();
            let why = tokio::select! {
                biased;
                () = running.until(|health| health == Health::Closed) => None,
                error = running.serve(listener) => Some(error.to_string()),
                why = running.keep_watch() => Some(why.into()),
            };
            open_feeds.dec();
            if let Some(why) = why.filter(|_| !running.is_closed()) {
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

    pub fn frames_heard(&self) -> u64 {
        self.frames_heard.get()
    }

    /// All that the node had to say before this time has been heard.
    pub fn heard_until(&self) -> Instant {
        self.heard_until.get()
    }

    /// Whether the node answers, but has stopped hearing from any other.
    pub fn is_isolated(&self) -> bool {
        self.is_isolated.get()
    }

    /// Whether it was closed because the cluster had failed or dropped the node.
    pub fn was_written_off(&self) -> bool {
        self.was_written_off.get()
    }

    pub async fn until(&self, is_awaited: impl Fn(Health) -> bool) {
        while !is_awaited(self.health()) {
            self.health_changed.wait().await;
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

    pub fn close(&self) {
        self.set_health(Health::Closed);
        self.wire.close();
        in_turns(self.pending.take(), drop);
    }

    pub fn close_for_a_while(&self) {
        self.retry_at.set(Some(Instant::now() + RETRY_PAUSE));
        self.close();
    }

    fn enqueue<T: AsRef<[u8]>>(&self, args: &[T], pending: Option<Pending>) {
        if !self.is_closed() {
            self.wire.write(|out| out.put_strings(args));
            self.pending.borrow_mut().extend(pending);
        }
    }

    fn set_health(&self, health: Health) {
        if !self.is_closed() && self.health.replace(health) != health {
            self.health_changed.fire();
        }
    }

    /// Returns why the connection ended.
    async fn serve(self: &Rc<Self>, listener: Weak<dyn Listener>) -> DialError {
        let (dialer, profile) = (self.cluster.discovery.dialer(), Profile::own(Protocol::Resp3));
        let connection = match Box::pin(self.node.connect(&dialer, &profile)).await {
            Ok(connection) => connection,
            Err(error) => return error,
        };
        self.loss.run_id.get_or_init(|| self.node.run_id());
        let mut delivery = None::<JoinHandle<()>>;
        let ended = serve_pipe(&self.wire, connection, |frames| {
            delivery.take_if(|it| it.is_finished());
            if delivery.is_some() {
                frames.pause();
                return Ok(());
            }
            let turn = Turn::begin();
            frames.for_each(|frame| {
                let frame = Reply::from_raw(frame.to_bytes());
                self.frames_heard.set(self.frames_heard() + 1);
                self.set_health(Health::Well);
                if !frame.is_push() || is_confirmation(&frame) {
                    self.answer_oldest(frame);
                } else {
                    delivery = listener.upgrade().and_then(|it| it.hear(self, frame));
                }
                match delivery.is_some() || turn.is_over() || self.is_closed() {
                    true => ControlFlow::Break(()),
                    false => ControlFlow::Continue(()),
                }
            })
        });
        ended.await.into()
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
            } else if tick.is_multiple_of(self.ticks_between_surveys()) {
                self.survey();
            }
        }
    }

    fn ticks_between_surveys(&self) -> u32 {
        let (least, most) = TICKS_BETWEEN_SURVEYS;
        (node_timeout(&self.cluster).div_duration_f32(8 * TICK) as u32).clamp(least, most)
    }

    /// A subscriber sends no keys, so no redirect would tell it of a new or lost node.
    pub fn survey(self: &Rc<Self>) {
        let (feed, asked_at) = (Rc::downgrade(self), Instant::now());
        if self.cluster.view().is_standalone {
            return self.send(&["PING"], drop);
        }
        self.send(&["CLUSTER", "INFO"], move |info| {
            if let Some(feed) = feed.upgrade().filter(|_| !info.is_error()) {
                feed.note_survey(&info.text(), asked_at);
            }
        });
    }

    fn note_survey(&self, info: &str, asked_at: Instant) {
        let field = |name| info_field(info, name).unwrap_or_default();
        let number = |name| field(name).parse().unwrap_or(0);
        self.publishes.record(number("cluster_stats_messages_publish_sent"), asked_at);
        let forwarded = number("cluster_stats_messages_publishshard_received");
        self.checkpoints.forwarded.update(|(then, _)| (then, forwarded));

        let received = number("cluster_stats_messages_received");
        let since = self.gossip.get().filter(|it| it.0 == received).map_or(asked_at, |it| it.1);
        self.gossip.set(Some((received, since)));
        let is_isolated = received > 0
            && number("cluster_known_nodes") > 1
            && asked_at - since > node_timeout(&self.cluster) / 2 + GOSSIP_SLACK;
        if self.is_isolated.replace(is_isolated) != is_isolated {
            self.health_changed.fire();
        }

        let now = ["cluster_state", "cluster_known_nodes", "cluster_current_epoch"].map(field);
        let before = self.outlook.replace(Some(now.join(" "))).unwrap_or_else(|| {
            let topology = &self.cluster.view().topology;
            format!("ok {} {}", topology.nodes.len(), topology.epoch)
        });
        if before != now.join(" ") {
            self.cluster.discovery.refresh_soon();
        }
    }
}

pub fn has_failed(cluster: &Cluster, node: &Node) -> bool {
    cluster.view().topology.nodes.iter().any(|it| it.id == node.id && it.failed)
}

fn is_confirmation(push: &Reply) -> bool {
    let kind = push.elements().next();
    kind.is_some_and(|kind| CONFIRMATIONS.contains(&kind.as_bytes().unwrap_or_default()))
}
