//! Keeps this proxy in the fleet's records, and follows who else is there.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::connections::end_subscribers;

use super::members::{self, Entry, LEFT};
use super::records::{Moment, Problem, after};
use super::{Fleet, layouts};

use super::members::SHORTEST_TERM;

const TICK: Duration = Duration::from_millis(100);
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// The time between two looks at a list that is watched, or two attempts after an outage.
const QUICK: Duration = Duration::from_secs(1);
/// How long an entry must stay lapsed while the list can be written, for its proxy to count as dead.
const GRACE: Duration = Duration::from_millis(2500);
/// A look reads so many entries, so that its cost does not grow with the fleet.
const MOST_READ: usize = 32;

/// Runs on the control thread for the life of the process.
pub async fn take_part(fleet: Arc<Fleet>) {
    fleet.discovery.until_ready().await;
    let adding_up = fleet.sums.keep_adding_up(&fleet.records, || {
        let is_alone = fleet.size() == 1;
        is_alone.then(|| fleet.watch()).is_some()
    });
    tokio::join!(Upkeep::new(&fleet).run(), adding_up);
}

/// The time between two routine looks at the records.
pub fn period(fleet: &Fleet) -> Duration {
    fleet.discovery.dialer().settings.refresh.clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
}

struct Upkeep<'a> {
    fleet: &'a Arc<Fleet>,
    next_round: Instant,
    /// When the own entry was last written, and for how long.
    renewed: Option<(Instant, Duration)>,
    looked_at: Instant,
    /// When the own entry was found deleted. The others' may take a period to come back.
    emptied_at: Option<Instant>,
    /// By id, the end of each lapsed entry and when that was first seen.
    lapsed: HashMap<String, (Moment, Instant)>,
    other_layouts: Vec<String>,
    has_warned: bool,
    /// What the own entry last said.
    written: Option<Arc<members::Member>>,
}

impl<'a> Upkeep<'a> {
    fn new(fleet: &'a Arc<Fleet>) -> Self {
        Self {
            fleet,
            next_round: Instant::now(),
            renewed: None,
            looked_at: Instant::now(),
            emptied_at: None,
            lapsed: HashMap::new(),
            other_layouts: Vec::new(),
            has_warned: false,
            written: None,
        }
    }

    async fn run(mut self) {
        loop {
            let problem = self.do_what_is_due().await.err();
            let pause = match &problem {
                None => TICK,
                Some(Problem::Unavailable(_) | Problem::Unreadable) => self.period().min(2 * QUICK),
                Some(denial) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        tracing::warn!(
                            "this proxy serves, but knows nothing of the others: {denial}"
                        );
                    }
                    self.period()
                }
            };
            self.fleet.gauges.up.set(problem.is_none().into());
            self.fleet.has_announced.store(false, Relaxed);
            if problem.is_some() {
                // The others may not be able to renew their entries either.
                self.lapsed.clear();
                self.renewed = self.renewed.map(|(at, _)| (at, Duration::ZERO));
            }
            self.fleet.known.lock().problem = problem;
            sleep(pause).await;
        }
    }

    fn period(&self) -> Duration {
        period(self.fleet)
    }

    async fn do_what_is_due(&mut self) -> Result<(), Problem> {
        let is_round = Instant::now() >= self.next_round;
        if is_round {
            // Jittered, so that proxies that started together drift apart.
            self.next_round = Instant::now() + self.period().mul_f64(0.95 + fastrand::f64() / 5.0);
            self.compare_layouts().await?;
        }
        let term = match self.fleet.has_subscribers.load(Relaxed) {
            true => SHORTEST_TERM,
            false => (3 * self.period()).max(SHORTEST_TERM),
        };
        let is_fresh = |(at, written_for): (Instant, Duration)| {
            written_for == term
                && at.elapsed() < term.saturating_sub(LONGEST_PERIOD).max(term * 2 / 5)
        };
        let is_current =
            self.written.as_ref().is_some_and(|it| Arc::ptr_eq(it, &self.fleet.own.load()));
        if !self.renewed.is_some_and(is_fresh) || !is_current {
            self.renew(term).await?;
        }
        let is_wanted = || !self.lapsed.is_empty() || self.fleet.is_watched.swap(false, Relaxed);
        if is_round || self.looked_at.elapsed() >= QUICK && is_wanted() {
            self.look(term).await?;
        }
        Ok(())
    }

    async fn compare_layouts(&mut self) -> Result<(), Problem> {
        let Fleet { records, own, gauges, known, .. } = &**self.fleet;
        let own = own.load_full();
        let (claims, now) = (layouts::read(records).await?, records.now().await?);
        let others = layouts::others(&claims, &own.layout);
        if others != self.other_layouts {
            match others.is_empty() {
                true => tracing::info!("all running proxies have the same keyspace settings again"),
                false => tracing::warn!("{}", layouts::explain(&own.layout, &others)),
            }
            gauges.mismatches.set(others.len() as i64);
            self.other_layouts = others;
        }
        {
            let older = &mut known.lock().older;
            for claim in claims.iter().filter(|claim| claim.is_of_older_proxy) {
                older.retain(|(layout, _)| *layout != claim.layout);
                older.push((claim.layout.clone(), claim.end));
            }
            let lapsed = older.extract_if(.., |(_, end)| *end < now).count();
            self.fleet.losses.fetch_add(lapsed as u64, Relaxed);
            gauges.older.set((!older.is_empty()).into());
        }
        layouts::renew(records, &claims, &own.layout, self.period()).await
    }

    async fn renew(&mut self, term: Duration) -> Result<(), Problem> {
        let Fleet { records, own, losses, .. } = &**self.fleet;
        let own = self.written.insert(own.load_full());
        let was_missing = members::write(records, own, after(records.now().await?, term)).await?;
        if self.renewed.replace((Instant::now(), term)).is_some() && was_missing {
            // The entry of a dead proxy may have gone with it.
            losses.fetch_add(1, Relaxed);
            self.emptied_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Counts the members, and removes the dead.
    async fn look(&mut self, term: Duration) -> Result<(), Problem> {
        let Fleet { records, own, gauges, .. } = &**self.fleet;
        let own = own.load_full();
        self.looked_at = Instant::now();
        let (entries, now) = (members::read(records, MOST_READ).await?, records.now().await?);
        let is_whole = entries.len() < MOST_READ;
        let listed = if is_whole { entries.len() } else { members::count(records).await? };
        let lacks_self = is_whole && !entries.iter().any(|it| it.member.id == own.id);
        let lapsed = Vec::from_iter(entries.iter().filter(|it| it.end <= now && it.member != *own));
        // Only a list that can be written shows that a proxy has stopped renewing.
        if lacks_self || lapsed.iter().any(|it| it.end > LEFT) {
            self.renew(term).await?;
        }
        let size = (listed + usize::from(lacks_self)).saturating_sub(lapsed.len()).max(1);
        let is_refilling = self.emptied_at.is_some_and(|at| at.elapsed() < self.period() * 3 / 2);
        gauges.size.set(if is_refilling { size.max(self.fleet.size()) } else { size } as i64);

        if !own.atomic.is_empty() || entries.iter().any(|it| !it.member.atomic.is_empty()) {
            self.fleet.atomic_seen.notify_one();
        }

        let before = std::mem::take(&mut self.lapsed);
        for entry in lapsed {
            let seen = before.get(&entry.member.id).filter(|(end, _)| *end == entry.end);
            let since = seen.map_or_else(Instant::now, |(_, since)| *since);
            if entry.end <= LEFT || since.elapsed() >= GRACE {
                self.bury(entry).await?;
            } else {
                self.lapsed.insert(entry.member.id.clone(), (entry.end, since));
            }
        }
        Ok(())
    }

    /// Whoever removes the entry clears up after its proxy.
    async fn bury(&self, entry: &Entry) -> Result<(), Problem> {
        // Counted first, as the reply to the removal could be lost.
        self.fleet.losses.fetch_add(1, Relaxed);
        let records = &self.fleet.records;
        // A proxy that has switched has a new entry, and may have failed to withdraw the old one.
        let lives_on =
            async || Ok(members::living(records).await?.iter().any(|it| it.id == entry.member.id));
        if members::remove(records, entry).await? && entry.end > LEFT && !lives_on().await? {
            let (fleet, members::Member { id, host, .. }) =
                (self.fleet.clone(), entry.member.clone());
            tracing::info!("proxy {id:?} on {host:?} has stopped renewing its entry");
            spawn_local(async move {
                if end_subscribers(&fleet.discovery, &id).await {
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| {
                        tracing::warn!(
                            "the subscribers of a frozen or vanished proxy go on counting, as the \
                             proxy's cluster user may not run CLIENT LIST and CLIENT KILL"
                        )
                    });
                }
            });
        }
        Ok(())
    }
}
