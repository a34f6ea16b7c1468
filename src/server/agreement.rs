//! Puts `keyspace.atomic` in force, step by step with the other proxies.
//!
//! A proxy guards what any member announces, and announces its own setting only once it guards
//! that. It runs transactions on the keys that all members announce. So while one proxy holds a
//! lock, no other lets a command past it, however the setting is turned on or off.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::client::Clients;
use crate::config::{Atomic, Settings};
use crate::execute::Services;
use crate::fleet;
use crate::keyspace::Coverage;

/// The time between two readings while the members differ, and the longest that clients are held.
const PERIOD: Duration = Duration::from_secs(1);

pub struct Agreement {
    pub services: Arc<Services>,
    pub clients: Arc<Clients>,
    pub settings: watch::Sender<Arc<Settings>>,
}

impl Agreement {
    /// Runs on the control thread for the life of the process. Clients are held until it has begun.
    pub async fn run(self) {
        let (fleet, mut live) = (&self.services.fleet, self.settings.subscribe());
        while !fleet.knows_home.load(Relaxed) {
            sleep(PERIOD / 1000).await;
        }
        let mut has_begun = false;
        loop {
            let settings = live.borrow_and_update().clone();
            let (wanted, old) = (&settings.keyspace.atomic, &settings.in_force.atomic);
            let new = self.decide(wanted, old).await;
            let changes_keys = (&new.guarded, &new.agreed) != (&old.guarded, &old.agreed);
            if has_begun && changes_keys && timeout(PERIOD, self.clients.hold()).await.is_err() {
                self.clients.release().await;
                tracing::warn!(
                    "keyspace.atomic cannot change yet, as some requests have not ended"
                );
                sleep(5 * PERIOD).await;
                continue;
            }
            if new != *old {
                self.settings.send_modify(|it| Arc::make_mut(it).in_force.atomic = new.clone());
                self.report(old, &new);
            }
            if !std::mem::replace(&mut has_begun, true) || changes_keys {
                self.clients.release().await;
            }
            // A switch announces this proxy too, perhaps with the settings of a moment ago.
            if !fleet.announces(&new.announced) {
                let settings = self.settings.borrow().clone();
                fleet.announce(&settings).await;
            }
            let is_settled = new.guarded == new.agreed && new.guarded == *wanted;
            tokio::select! {
                _ = live.changed() => {}
                () = fleet.atomic_seen.notified() => {}
                () = sleep(PERIOD), if !is_settled => fleet.watch(),
            }
        }
    }

    async fn decide(&self, wanted: &Coverage, old: &Atomic) -> Atomic {
        let fleet = &self.services.fleet;
        let reading = async {
            let members = fleet::living(&fleet.records).await?;
            let has_older = !wanted.is_empty() && fleet::has_older_proxies(&fleet.records).await?;
            Ok::<_, fleet::Problem>((members, has_older))
        };
        let (members, has_older) = match reading.await {
            Ok(reading) => reading,
            Err(problem) => {
                let (guarded, agreed) =
                    (old.guarded.union(wanted), old.agreed.intersection(wanted));
                let obstacle = format!("the list of proxies cannot be read: {problem}");
                let obstacle = (agreed != *wanted).then_some(obstacle);
                return Atomic { guarded, agreed, announced: wanted.clone(), obstacle };
            }
        };
        // What this proxy has stopped announcing stays guarded until the list shows that.
        let mut guarded = wanted.union(&old.announced);
        let mut agreed = wanted.intersection(&old.announced);
        let mut obstacle = None;
        for member in &members {
            let announced = Coverage::parse(&member.atomic);
            if announced != *wanted {
                obstacle =
                    Some(format!("proxy {:?} on {:?} has another setting", member.id, member.host));
            }
            (guarded, agreed) = (guarded.union(&announced), agreed.intersection(&announced));
        }
        if has_older {
            agreed = Coverage::default();
            obstacle = Some("proxies of an older release are running".into());
        }
        // A flush or an eviction has deleted entries, which their proxies will write back.
        if members.len() < fleet.size() || !members.iter().any(|it| it.id == fleet.own_id()) {
            (guarded, agreed) = (guarded.union(&old.guarded), agreed.intersection(&old.agreed));
            obstacle = obstacle.or(Some("the list of proxies is not complete yet".into()));
        }
        let obstacle = obstacle.filter(|_| agreed != guarded && old.announced == *wanted);
        Atomic { guarded, agreed, announced: wanted.clone(), obstacle }
    }

    fn report(&self, old: &Atomic, new: &Atomic) {
        let state = &self.services.atomic;
        state.in_force.set((!new.agreed.is_empty() && new.agreed == new.announced).into());
        let has_shrunk = |old: &Coverage, new| old.intersection(new) != *old;
        if has_shrunk(&old.agreed, &new.agreed) || has_shrunk(&old.guarded, &new.guarded) {
            state.ask_for_sweep();
        }
        match &new.obstacle {
            Some(why) if new.obstacle != old.obstacle => {
                tracing::warn!("keyspace.atomic is not in force for all of its keys: {why}");
            }
            None if new.agreed != old.agreed && !new.agreed.is_empty() => {
                tracing::info!("keyspace.atomic is in force, as all proxies have it");
            }
            _ => {}
        }
    }
}
