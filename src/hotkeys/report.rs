//! The hot keys as JSON, under the names that clients know.

use std::sync::atomic::Ordering::Relaxed;

use ahash::AHashMap;
use serde_json::{Value, json};

use super::ranking::{HotKey, REPORTED_KEYS, matches_any};
use super::registry::{Findings, Registry};
use super::sketch::Rates;
use super::status::{Obstacle, Status};
use crate::config::{AuthMode, HotKeyMode, Settings};
use crate::keyspace::{readable, slot_of};

const SHOWN_NAME: usize = 256;

impl Registry {
    /// The body of `/hotkeys`.
    pub async fn report(&self) -> Value {
        if self.mode != HotKeyMode::Off && self.fleet.catch_up_on_sums().await {
            self.rank(&mut self.findings.lock());
        }
        let (settings, findings) = (self.settings(), self.findings.lock());
        let keys = self.rows(&settings, &findings).into_iter().filter_map(
            |(key, [rates, fleet], status)| {
                let mut row = identify(key, &settings, &findings)?;
                row["reads_per_second"] = json!(rates.reads.round() as u64);
                row["writes_per_second"] = json!(rates.writes.round() as u64);
                row["fleet_reads_per_second"] = json!(fleet.reads.round() as u64);
                row["fleet_writes_per_second"] = json!(fleet.writes.round() as u64);
                let (action, reason, copies) = match status {
                    Status::Cached => ("cache", None, Vec::new()),
                    Status::Copied(masters) => ("copies", None, masters),
                    Status::LeftAlone(obstacle) => ("none", Some(obstacle.to_string()), Vec::new()),
                };
                (row["action"], row["reason"], row["copies"]) =
                    (json!(action), json!(reason), json!(copies));
                Some(row)
            },
        );
        let large_replies = findings.large_replies.recent().filter_map(|reply| {
            let mut row = identify(&reply.key, &settings, &findings)?;
            (row["bytes"], row["count"]) = (json!(reply.bytes), json!(reply.count));
            Some(row)
        });
        json!({
            "mode": self.mode,
            "threshold": settings.hot_keys.threshold,
            "fleet_threshold": settings.hot_keys.fleet_threshold,
            "cache_bytes": self.cache_bytes.load(Relaxed),
            "keys": keys.collect::<Vec<_>>(),
            "large_replies": large_replies.collect::<Vec<_>>(),
        })
    }

    /// The keys that were found hot and those that `hot_keys.always` made so, hottest first.
    fn rows<'a>(
        &self,
        settings: &Settings,
        findings: &'a Findings,
    ) -> Vec<(&'a [u8], [Rates; 2], Status)> {
        let mut handled = AHashMap::<&[u8], (f32, &Status)>::new();
        for key in findings.workers.iter().flat_map(|worker| &worker.handled) {
            let (reads, status) = handled.entry(&key.key).or_insert((0.0, &key.status));
            *reads += key.reads_per_second;
            if key.status.significance() > status.significance() {
                *status = &key.status;
            }
        }
        let found = findings.hot.iter().take(REPORTED_KEYS).map(|hot| {
            let status = handled.remove(&*hot.key).map(|(_, status)| status.clone());
            let status = status.filter(|status| status.significance() > 0);
            let status = status.unwrap_or_else(|| Status::LeftAlone(self.obstacle(hot, settings)));
            (&*hot.key, [hot.rates, hot.fleet_rates], status)
        });
        let mut rows: Vec<_> = found.collect();
        for (key, (reads, status)) in handled {
            rows.push((key, [Rates { reads, writes: 0.0 }; 2], status.clone()));
        }
        rows.sort_by(|left, right| right.1[1].total().total_cmp(&left.1[1].total()));
        rows.truncate(REPORTED_KEYS);
        rows
    }

    /// Why no worker has taken a hot key on.
    fn obstacle(&self, hot: &HotKey, settings: &Settings) -> Obstacle {
        match () {
            () if !hot.is_read_hot() => Obstacle::OnlyWritten,
            () if self.writes.is_none() => Obstacle::OnlyDetecting,
            () if matches_any(&settings.hot_keys.never, &hot.key) => Obstacle::Never,
            () if settings.clients.auth == AuthMode::Cluster => Obstacle::ClusterUsers,
            () => Obstacle::NoSuitableRead,
        }
    }
}

fn identify(stored: &[u8], settings: &Settings, findings: &Findings) -> Option<Value> {
    let (db, key) = settings.keyspace.names.original(stored)?;
    let (topology, slot) = (&findings.topology, slot_of(stored));
    let range = topology.ranges.iter().find(|range| range.slots.contains(&slot));
    Some(json!({
        "key": key[..key.len().min(SHOWN_NAME)].escape_ascii().to_string(),
        "name": readable(key),
        "db": db,
        "slot": slot,
        "master": range.map(|range| topology.nodes[range.owner].address.to_string()),
    }))
}
