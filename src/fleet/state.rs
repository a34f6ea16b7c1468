//! What this proxy knows of the fleet. All threads may ask.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::layouts;
use super::members::{self, Member};
use super::records::{Moment, Problem, Records};
use super::sums::Sums;
use crate::cluster::Discovery;
use crate::config::Settings;

const MOST_LISTED: usize = 1000;
/// How long the admin port waits for the records.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Fleet {
    pub discovery: Arc<Discovery>,
    pub records: Arc<Records>,
    pub(super) own: arc_swap::ArcSwap<Member>,
    /// What a running follower has last reported.
    pub follower: Mutex<Option<super::board::Progress>>,
    /// This proxy knows of a switch or a follower.
    pub has_record: AtomicBool,
    /// It has read where the keys are, and so may serve.
    pub knows_home: AtomicBool,
    /// Its entry may have been written since the last upkeep, which may not have run yet.
    pub(super) has_announced: AtomicBool,
    /// A look at the members has shown that one of them has `keyspace.atomic`.
    pub atomic_seen: tokio::sync::Notify,
    pub sums: Sums,
    pub(super) known: Mutex<Known>,
    /// Set by whoever needs the list of members to be current.
    pub(super) is_watched: AtomicBool,
    /// Its entry is then renewed often, so that they stop counting soon after it has died.
    pub has_subscribers: AtomicBool,
    pub(super) losses: AtomicU64,
    pub(super) gauges: Gauges,
}

#[derive(Default)]
pub(super) struct Known {
    pub members: Vec<Member>,
    /// The layouts of older proxies, each with the end of its claim.
    pub older: Vec<(String, Moment)>,
    pub problem: Option<Problem>,
    pub listed_at: Option<Instant>,
}

pub(super) struct Gauges {
    pub size: IntGauge,
    pub older: IntGauge,
    pub up: IntGauge,
    pub mismatches: IntGauge,
}

impl Fleet {
    pub fn new(discovery: Arc<Discovery>, settings: &Settings) -> Arc<Self> {
        let gauge = |name, help| discovery.metrics.gauge(name, help);
        let gauges = Gauges {
            size: gauge("fleet_members", "Proxies that serve this cluster, this one included."),
            older: gauge(
                "fleet_older_proxies",
                "Whether proxies run that are too old to be members.",
            ),
            up: gauge("fleet_up", "Whether this proxy can keep its entry in the fleet's list."),
            mismatches: gauge(
                "keyspace_mismatches",
                "Other sets of pins and databases that running proxies use on this cluster.",
            ),
        };
        gauges.size.set(1);
        Arc::new(Self {
            records: Records::new(discovery.clone()).into(),
            own: Arc::new(Member::this_proxy(settings)).into(),
            follower: Mutex::default(),
            has_record: AtomicBool::new(false),
            knows_home: AtomicBool::new(false),
            has_announced: AtomicBool::new(false),
            discovery,
            has_subscribers: AtomicBool::new(false),
            atomic_seen: Default::default(),
            sums: Sums::default(),
            known: Mutex::default(),
            is_watched: AtomicBool::new(false),
            losses: AtomicU64::new(0),
            gauges,
        })
    }

    pub fn own_id(&self) -> String {
        self.own.load().id.clone()
    }

    /// Whether this proxy's entry has that for `keyspace.atomic`.
    pub fn announces(&self, atomic: &crate::keyspace::Coverage) -> bool {
        self.own.load().atomic == atomic.to_string()
    }

    /// The number of members, this proxy included.
    pub fn size(&self) -> usize {
        self.gauges.size.get() as usize
    }

    /// Has the list of members read within a second, and not only once in a period.
    pub fn watch(&self) {
        self.is_watched.store(true, Relaxed);
    }

    /// Changes whenever a proxy may have ended. `None` if one could do so unnoticed.
    pub fn losses(&self) -> Option<u64> {
        let knows_all = self.gauges.up.get() == 1 && self.gauges.older.get() == 0;
        knows_all.then(|| self.losses.load(Relaxed))
    }

    /// Writes this proxy's entry now, with these settings. If that fails, the upkeep does it later.
    pub async fn announce(&self, settings: &Settings) {
        let own = Arc::new(Member::this_proxy(settings));
        let former = self.own.swap(own.clone());
        self.has_announced.store(true, Relaxed);
        let announcement = async {
            let end = super::records::after(self.records.now().await?, members::SHORTEST_TERM);
            members::write(&self.records, &own, end).await?;
            if former != own {
                members::write(&self.records, &former, members::LEFT).await?;
            }
            if former.layout != own.layout {
                layouts::withdraw(&self.records, &former.layout).await?;
            }
            Ok::<_, Problem>(())
        };
        let _ = timeout(PATIENCE / 2, announcement).await;
    }

    /// Runs a flush, and writes the members' entries back. A proxy that started or reloaded before
    /// they do so themselves would take itself for the only one, and act on its own `keyspace.atomic`.
    pub async fn keeping_members<T>(self: &Arc<Self>, flush: impl Future<Output = T>) -> T {
        let entries = Rc::new(Cell::new(Vec::new()));
        let read = entries.clone();
        self.briefly(async move |it| {
            members::read(&it.records, MOST_LISTED).await.map(|it| read.set(it))
        })
        .await;
        let result = flush.await;
        self.briefly(async move |it| members::restore(&it.records, &entries.take()).await).await;
        result
    }

    /// After a flush: waits until the record of switches has been written back.
    pub async fn restore_record(&self) {
        if self.has_record.load(Relaxed) {
            self.discovery.assurance.doubt();
            self.discovery.assurance.confirm().await;
        }
    }

    /// Tells the others that this proxy has stopped.
    pub async fn leave(&self) {
        if self.gauges.up.get() == 1 || self.has_announced.load(Relaxed) {
            // If this fails, the entry lapses.
            let _ = timeout(
                PATIENCE / 4,
                members::write(&self.records, &self.own.load_full(), members::LEFT),
            )
            .await;
        }
    }

    /// Reads the totals of [`Sums`], which a proxy with nothing to add does not follow. Returns
    /// whether there was a need to.
    pub async fn catch_up_on_sums(self: &Arc<Self>) -> bool {
        let is_behind = self.sums.latest().is_none() && self.gauges.up.get() == 1;
        if is_behind {
            self.briefly(async |fleet| {
                if fleet.size() == 1 {
                    fleet.list_members().await?;
                }
                fleet.sums.read(&fleet.records).await
            })
            .await;
        }
        is_behind
    }

    /// The body of `/fleet`.
    pub async fn report(self: &Arc<Self>) -> Value {
        if self.known.lock().listed_at.is_none_or(|at| at.elapsed() > PATIENCE) {
            self.known.lock().listed_at = Some(Instant::now());
            self.briefly(async |fleet| fleet.list_members().await).await;
        }
        let (known, own) = (self.known.lock(), &*self.own.load_full());
        let others = known.members.iter().filter(|member| member.id != own.id);
        let members = [own].into_iter().chain(others).map(|member| {
            let mut row = json!(member);
            row["agrees"] = json!(member.layout == own.layout);
            row["serves_from"] = json!(member.home.as_ref().map(ToString::to_string));
            row["is_self"] = json!(member.id == own.id);
            row
        });
        let members = Vec::from_iter(members);
        let older =
            |(layout, _): &(String, _)| json!({"layout": layout, "agrees": *layout == own.layout});
        json!({
            "id": own.id,
            "problem": known.problem.as_ref().map(Problem::to_string),
            "size": if members.len() < MOST_LISTED { members.len() } else { self.size() },
            "members": members,
            "follower": *self.follower.lock(),
            "older_proxies": Vec::from_iter(known.older.iter().map(older)),
        })
    }

    async fn list_members(&self) -> Result<(), Problem> {
        let now = self.records.now().await?;
        let entries = members::read(&self.records, MOST_LISTED).await?.into_iter();
        let mut members = Vec::from_iter(entries.filter(|it| it.end > now).map(|it| it.member));
        members.sort_by(|left, right| (&left.host, &left.id).cmp(&(&right.host, &right.id)));
        self.gauges.size.set(self.size().max(members.len()) as i64);
        self.known.lock().members = members;
        Ok(())
    }

    /// Work that takes longer goes on by itself, as cancelling it would cost the connection.
    async fn briefly(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(&Self) -> Result<(), Problem> + 'static,
    ) {
        let fleet = self.clone();
        let _ =
            timeout(PATIENCE, tokio::task::spawn_local(async move { work(&fleet).await })).await;
    }
}
