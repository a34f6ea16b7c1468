//! A node's command counts, read on a feed so that they are in step with what the feed has heard.
//!
//! Two equal counts prove that the command did not run in between.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::feed::{Feed, Health};
use crate::cluster::info_field;
use crate::command::{CommandTable, Kind};
use crate::resp::Reply;

/// How often and for how long a node is tallied when a slot may be about to become its own.
const CLOSE_PAUSE: Duration = Duration::from_millis(2);
const CLOSE_SPELL: Duration = Duration::from_secs(1);
/// A few may be behind events. More would only add to the lag of a busy worker.
const MAX_AWAITED: u32 = 6;
/// How many changes of a sampled count are remembered.
const CHANGES_KEPT: usize = 256;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub shard_publishes: u64,
    /// MIGRATE, which deletes the keys that it has sent.
    pub exports: u64,
    /// RESTORE-ASKING, by which MIGRATE delivers a key.
    pub imports: u64,
    pub restores: u64,
    /// CLUSTER SETSLOT, which begins and ends a migration by key.
    pub slot_changes: u64,
    /// CLUSTER SYNCSLOTS, by which nodes conduct an atomic migration and hand its slots over.
    pub migration_steps: u64,
    /// Commands that may have changed a key, other than those of a migration by key.
    pub writes: u64,
}

impl Tally {
    pub const QUESTION: [&str; 2] = ["INFO", "commandstats"];

    /// `None` if the node keeps its counts to itself.
    pub fn parse(reply: &Reply, commands: &CommandTable) -> Option<Self> {
        let (text, mut tally) = (reply.text(), None::<Self>);
        let counts = text.lines().filter_map(|line| {
            let (name, rest) = line.strip_prefix("cmdstat_")?.split_once(":calls=")?;
            Some((name, rest.split(',').next()?.parse::<u64>().ok()?))
        });
        for (name, calls) in counts {
            let tally = tally.get_or_insert_default();
            match name {
                "spublish" => tally.shard_publishes = calls,
                "migrate" => tally.exports = calls,
                "restore-asking" => tally.imports = calls,
                "cluster|setslot" => tally.slot_changes = calls,
                "cluster|syncslots" => tally.migration_steps = calls,
                _ if writes_keys(commands, name) => tally.writes = tally.writes.wrapping_add(calls),
                _ => {}
            }
            if name == "restore" {
                tally.restores = calls;
            }
        }
        tally
    }
}

/// A script's commands are counted by themselves.
fn writes_keys(commands: &CommandTable, name: &str) -> bool {
    commands.named(name).is_some_and(|command| {
        !command.flags.read_only
            && matches!(
                command.kind,
                Kind::Keyed | Kind::Blocking | Kind::StreamRead | Kind::BetweenDatabases
            )
    })
}

/// What one feed knows of its node's counts.
pub struct Counts {
    latest: Cell<Option<Tally>>,
    awaited: Cell<u32>,
    arrived: Notify,
    close_until: Cell<Option<Instant>>,
    shard_messages: Cell<u64>,
    /// SPUBLISH calls, less the shard messages that came on the feed. On a replica it falls.
    unheard: Sampled,
    /// The messages that it has passed to other nodes.
    publishes: Sampled,
    /// The commands by which slots come and go.
    migrations: Sampled,
}

impl Counts {
    pub fn new() -> Self {
        let (latest, awaited, arrived, close_until, shard_messages) = Default::default();
        let (unheard, publishes) = (Sampled::from_zero(), Sampled::default());
        Self {
            latest,
            awaited,
            arrived,
            close_until,
            shard_messages,
            unheard,
            publishes,
            migrations: Sampled::default(),
        }
    }

    /// The last tally before what is being heard now.
    pub fn latest(&self) -> Option<Tally> {
        self.latest.get()
    }

    /// Whatever the node has done so far concerns no subscriber.
    pub fn restart(&self) {
        self.unheard.value.take();
    }

    pub fn has_migrated_since(&self, time: Instant) -> bool {
        self.migrations.may_have_risen_since(time)
    }

    pub fn note_shard_message(&self) {
        self.shard_messages.update(|count| count + 1);
    }

    pub fn note_publishes(&self, cluster_info: &str) {
        let count = info_field(cluster_info, "cluster_stats_messages_publish_sent");
        self.publishes.record(count.and_then(|count| count.parse().ok()).unwrap_or(0));
    }

    fn record(&self, tally: Option<Tally>) {
        if let Some(tally) = tally {
            self.migrations.record(tally.slot_changes.wrapping_add(tally.migration_steps) as i64);
            self.unheard
                .record(tally.shard_publishes.wrapping_sub(self.shard_messages.get()) as i64);
        }
        self.latest.set(tally);
        self.awaited.update(|count| count - 1);
        self.arrived.notify_waiters();
    }
}

impl Feed {
    /// Asks for a tally, unless one is on its way.
    pub fn request_tally(self: &Rc<Self>) {
        if self.counts.awaited.get() == 0 {
            self.send_tally();
        }
    }

    fn send_tally(self: &Rc<Self>) {
        self.counts.awaited.update(|count| count + 1);
        let feed = Rc::downgrade(self);
        self.send(&Tally::QUESTION, move |reply| {
            let Some(feed) = feed.upgrade() else { return };
            let before = feed.counts.migrations.value.get();
            feed.counts.record(Tally::parse(&reply, &feed.cluster.view().commands));
            // A slot can move without an event that is listened to.
            if before.is_some() && before != feed.counts.migrations.value.get() {
                feed.cluster.discovery.refresh_soon();
            }
        });
    }

    /// Asks for one now, and keeps doing so for a while.
    pub fn tally_closely(self: &Rc<Self>) {
        self.request_tally();
        if self.counts.close_until.replace(Some(Instant::now() + CLOSE_SPELL)).is_some() {
            return;
        }
        let feed = self.clone();
        tokio::task::spawn_local(async move {
            while feed.counts.close_until.get() > Some(Instant::now()) {
                sleep(CLOSE_PAUSE).await;
                if feed.counts.awaited.get() < MAX_AWAITED {
                    feed.send_tally();
                }
            }
            feed.counts.close_until.take();
        });
    }

    /// A tally that was taken after all that has been heard so far.
    pub async fn next_tally(self: &Rc<Self>) -> Option<Tally> {
        let arrived = self.counts.arrived.notified();
        self.request_tally();
        tokio::select! {
            biased;
            () = arrived => self.counts.latest(),
            () = self.until(|health| health >= Health::Silent) => None,
        }
    }

    /// Whether the node may have taken an SPUBLISH that did not come on this feed.
    pub async fn has_unheard_since(self: &Rc<Self>, time: Instant) -> bool {
        self.next_tally().await.is_none() || self.counts.unheard.may_have_risen_since(time)
    }

    /// The SPUBLISH calls that it has taken since about then, less the shard messages that came.
    pub async fn unheard_since(self: &Rc<Self>, time: Instant) -> Option<i64> {
        self.next_tally().await?;
        let changes = self.counts.unheard.changes.borrow();
        Some(changes.iter().filter(|(at, _)| *at > time).map(|(_, change)| change).sum())
    }

    /// Whether the node is known to have taken a PUBLISH at about that time or later.
    pub async fn has_published_since(self: &Rc<Self>, time: Instant) -> bool {
        if let Some(info) = self.call(&["CLUSTER", "INFO"]).await.filter(|it| !it.is_error()) {
            self.counts.note_publishes(&info.text());
        }
        self.counts.publishes.may_have_risen_since(time)
    }
}

/// A count that is read now and then, and when it was last found to have risen.
#[derive(Default)]
struct Sampled {
    value: Cell<Option<i64>>,
    risen_at: Cell<Option<Instant>>,
    changes: RefCell<VecDeque<(Instant, i64)>>,
}

impl Sampled {
    /// One whose first value counts as a rise, unless it is zero.
    fn from_zero() -> Self {
        Self { value: Cell::new(Some(0)), ..Self::default() }
    }

    fn record(&self, value: i64) {
        let Some(before) = self.value.replace(Some(value)).filter(|it| *it != value) else {
            return;
        };
        if before < value {
            self.risen_at.set(Some(Instant::now()));
        }
        let mut changes = self.changes.borrow_mut();
        if changes.len() == CHANGES_KEPT {
            changes.pop_front();
        }
        changes.push_back((Instant::now(), value.wrapping_sub(before)));
    }

    fn may_have_risen_since(&self, time: Instant) -> bool {
        self.risen_at.get() > Some(time)
    }
}
