//! Does things to the cluster, one at a time, and restores it to health after each.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::clients::Stage;
use super::history::{Disruption, Exposure, History};
use super::workloads::OVERWRITTEN;
use crate::faults::{Bus, is_up, wait_until_healthy};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    KillMaster,
    FreezeMaster,
    CutOffMaster,
    DropConnections,
    /// A live node closes the connections that carry subscriptions, as at its output limit.
    DropSubscribers,
    KillProxy,
    /// These two strike a proxy while it has atomic keys locked.
    KillLockHolder,
    FreezeLockHolder,
    RestartReplica,
    Failover,
    Reshard,
    /// Adds a shard to three, and removes one of four.
    Resize,
}

use Event::*;

/// Longer than a lock lasts, so that the other proxy overtakes the frozen one.
const FROZEN_TIME: Duration = Duration::from_secs(3);

pub const EVENTS: [Event; 14] = [
    KillLockHolder,
    FreezeLockHolder,
    KillMaster,
    FreezeMaster,
    CutOffMaster,
    DropConnections,
    DropSubscribers,
    KillProxy,
    RestartReplica,
    Failover,
    Reshard,
    Reshard,
    Resize,
    Resize,
];

pub struct Nemesis<'a> {
    pub cluster: &'a mut Cluster,
    pub bus: &'a mut Bus,
    pub stage: &'a Stage,
    pub history: &'a mut History,
    pub rng: Rng,
    /// The slots that the clients use.
    pub busy_slots: Vec<u16>,
    pub moved_slots: usize,
}

impl Nemesis<'_> {
    /// Returns false if the cluster also failed a master over of its own accord, as it does on a
    /// machine that is too busy to run it.
    pub fn unleash(&mut self, event: Event) -> bool {
        let (start, before) = (Instant::now(), self.cluster.masters());
        let master = self.cluster.owner(self.busy_slots[self.rng.usize(..self.busy_slots.len())]);
        let replica = self.cluster.replicas_of(master)[0];
        let mut demoted = None;
        match event {
            KillMaster | FreezeMaster | CutOffMaster => {
                self.depose(event, master, replica);
                demoted = Some(master);
            }
            DropConnections => {
                self.stage.hurried(|| self.cluster.client(master).ok("CLIENT KILL TYPE normal"));
            }
            DropSubscribers => self.stage.hurried(|| {
                let mut nodes = self.cluster.running_nodes();
                nodes.retain(|node| *node == master || self.rng.bool());
                // A gap is short, so it takes several for a message to fall into one.
                for &node in nodes.iter().cycle().take(30) {
                    self.cluster.client(node).ok("CLIENT KILL TYPE pubsub");
                    thread::sleep(Duration::from_millis(10));
                }
            }),
            KillProxy => {
                let aim = |victim: &Proxy| stop_in_mid_move(self.cluster, victim);
                self.stage.replace_proxy(self.cluster, self.rng.usize(..2), aim);
            }
            KillLockHolder | FreezeLockHolder => {
                let (place, has_committed) = (self.rng.usize(..2), self.rng.bool());
                let mut aim = |victim: &Proxy| {
                    let is_hit = stop_with_a_lock(self.cluster, victim, has_committed);
                    self.history.stopped_lock_holders += usize::from(is_hit);
                };
                if event == KillLockHolder {
                    self.stage.replace_proxy(self.cluster, place, aim);
                } else {
                    let victim = &self.stage.proxies.read().unwrap()[place];
                    self.stage.hurried(|| aim(victim));
                    thread::sleep(FROZEN_TIME);
                    self.stage.hurried(|| victim.signal(libc::SIGCONT));
                }
            }
            RestartReplica => {
                let killed = Instant::now();
                self.cluster.server(replica).restart().unwrap();
                self.history.crashes.push(killed..=Instant::now());
            }
            Failover => {
                self.stage.hurried(|| self.cluster.failover(replica));
                demoted = Some(master);
            }
            Reshard => (0..4).for_each(|_| self.move_a_busy_slot(None)),
            Resize => demoted = self.resize(),
        }
        wait_until_healthy(self.cluster);
        let (time, after) = (start..=Instant::now(), self.cluster.masters());
        let went_to_plan = before.iter().all(|it| after.contains(it) || demoted == Some(*it));
        if !went_to_plan {
            self.history.crashes.push(time.clone());
            self.history
                .exposures
                .push(Exposure { time: time.clone(), slots: (0..16384).collect() });
        }
        if matches!(event, Failover | Reshard | Resize) {
            self.history.handovers.push(time.clone());
        }
        if !went_to_plan || !matches!(event, RestartReplica | Failover | Reshard | Resize) {
            let kills_a_proxy = matches!(event, KillProxy | KillLockHolder);
            self.history.disruptions.push(Disruption { time, kills_a_proxy });
        }
        went_to_plan
    }

    /// Makes the cluster replace a master, and then brings that back as a replica.
    fn depose(&mut self, event: Event, master: usize, replica: usize) {
        if event == CutOffMaster {
            // The nodes drop their links to one another for this, with the messages in them.
            let start = Instant::now();
            self.bus.intercept(self.cluster);
            let time = start..=Instant::now();
            self.history.crashes.push(time.clone());
            self.history.bus_outages.push(Exposure { time, slots: (0..16384).collect() });
        }
        let (cluster, bus) = (&*self.cluster, &*self.bus);
        let (server, slots) = (cluster.server(master), cluster.slots_of(master));
        let mut expose = |since| {
            let slots = slots.iter().copied().collect();
            self.history.exposures.push(Exposure { time: since..=Instant::now(), slots });
        };
        let replicated = self.stage.hurried(|| {
            let replicated = Instant::now();
            cluster.wait_until_replicated(master);
            match event {
                KillMaster => server.kill(),
                FreezeMaster => server.freeze().unwrap(),
                _ => bus.cut_off(cluster, master),
            }
            replicated
        });
        if event != CutOffMaster {
            self.history.crashes.push(replicated..=Instant::now());
        }
        let is_master = |node| cluster.client(node).ok("ROLE").items()[0] == "master";
        if event == CutOffMaster {
            eventually("the master knows that it is cut off", || !is_up(cluster, master));
        }
        expose(replicated);
        eventually("the replica is promoted", || is_master(replica));
        thread::sleep(Duration::from_millis(self.rng.u64(..400)));

        let returned = Instant::now();
        match event {
            KillMaster => server.restart().unwrap(),
            FreezeMaster => server.thaw().unwrap(),
            _ => bus.heal(),
        }
        eventually("the old master steps down", || !is_master(master));
        // Only a thawed master does not know that it has been away, and accepts writes at once.
        if event == FreezeMaster {
            expose(returned);
        } else if event == CutOffMaster {
            // It refuses writes once it knows that it is cut off, but never a PUBLISH.
            let (time, slots) = (replicated..=Instant::now(), slots.iter().copied().collect());
            self.history.bus_outages.push(Exposure { time, slots });
        }
    }

    fn move_a_busy_slot(&mut self, to: Option<usize>) {
        let slot = self.busy_slots[self.rng.usize(..self.busy_slots.len())];
        let (cluster, mut masters) = (&*self.cluster, self.cluster.masters());
        let owner = cluster.owner(slot);
        masters.retain(|master| *master != owner && to.is_none_or(|to| to == *master));
        let Some(to) = self.rng.choice(masters) else { return };
        // A master without slots has no vote, and its replica cannot replace it.
        if cluster.slots_of(owner).len() == 1 {
            return;
        }
        self.moved_slots += 1;
        if self.moved_slots.is_multiple_of(2) && cluster.migrates_atomically() {
            let start = Instant::now();
            self.stage.hurried(|| cluster.move_slot_atomically(slot, to));
            return self.history.atomic_migrations.push(start..=Instant::now());
        }
        self.stage.hurried(|| {
            let mut migration = cluster.begin_migration(slot, to);
            for key in cluster.client(owner).ok(format!("CLUSTER GETKEYSINSLOT {slot} 2")).items() {
                migration.migrate_keys([key.bytes()]);
                thread::sleep(Duration::from_millis(self.rng.u64(..30)));
            }
            migration.finish();
        });
    }

    /// Returns the master that was removed. It is always the one with the fewest slots.
    fn resize(&mut self) -> Option<usize> {
        let mut masters = self.cluster.masters();
        if masters.len() == 3 {
            let newcomer = self.cluster.add_shard();
            self.cluster.add_replica(newcomer);
            while self.cluster.slots_of(newcomer).len() < 4 {
                self.move_a_busy_slot(Some(newcomer));
            }
            return None;
        }
        masters.sort_by_cached_key(|master| self.cluster.slots_of(*master).len());
        let (leaver, heir) = (masters[0], masters[self.rng.usize(1..4)]);
        let slots = self.cluster.slots_of(leaver);
        self.stage.hurried(|| self.cluster.move_slots(slots, heir));
        // A node that is shut down at once may take a request with it that it would have refused.
        thread::sleep(Duration::from_secs(1));
        let killed = Instant::now();
        self.cluster.remove_shard(leaver, heir);
        self.history.crashes.push(killed..=Instant::now());
        Some(leaver)
    }
}

/// Leaves a proxy stopped. Returns whether it holds a lock, before or after its commit as asked.
fn stop_with_a_lock(cluster: &Cluster, proxy: &Proxy, has_committed: bool) -> bool {
    let mut nodes: Vec<_> = cluster.masters().into_iter().map(|it| cluster.client(it)).collect();
    let mut look = || {
        let mut fields = Vec::new();
        for node in &mut nodes {
            let records = node.ok("KEYS __slotmux:atomic:*").texts();
            let replies = node.pipeline(records.iter().map(|name| ["HGETALL", name]));
            fields.extend(replies.iter().filter(|it| !it.is_error()).flat_map(Value::pairs));
        }
        // The record of a commit is a field that is named after the start of its locks' tokens.
        let is_recorded =
            |token: &Value| fields.iter().any(|it| token.bytes().starts_with(it.0.bytes()));
        let locks =
            fields.iter().filter(|it| it.0 == "holder" && is_recorded(&it.1) == has_committed);
        Vec::from_iter(locks.map(|(_, token)| token.text()))
    };
    let deadline = Instant::now() + Duration::from_secs(3);
    loop {
        proxy.signal(libc::SIGSTOP);
        // What the other proxy has locked is soon free.
        let tokens = look();
        let is_hit = (0..5).all(|_| {
            thread::sleep(Duration::from_millis(if tokens.is_empty() { 0 } else { 10 }));
            look().iter().any(|token| tokens.contains(token))
        });
        if is_hit || Instant::now() > deadline {
            return is_hit;
        }
        proxy.signal(libc::SIGCONT);
        thread::sleep(Duration::from_millis(2));
    }
}

/// Tries to leave a proxy stopped while it has taken a value for a key that will be overwritten.
/// A kill at a random moment rarely hits that.
fn stop_in_mid_move(cluster: &Cluster, proxy: &Proxy) {
    let mut nodes: Vec<_> = cluster.masters().into_iter().map(|it| cluster.client(it)).collect();
    let has_one = |node: &mut Client| {
        let staged = node.ok("KEYS __slotmux:across:*staged:*").texts();
        let values = node.pipeline(staged.iter().map(|name| ["GET", name]));
        values.iter().any(|it| matches!(it, Value::Bulk(_)) && it.text().contains(OVERWRITTEN))
    };
    let deadline = Instant::now() + Duration::from_secs(3);
    while Instant::now() < deadline {
        proxy.signal(libc::SIGSTOP);
        // What the other proxy has taken is soon gone.
        if (0..3).all(|_| nodes.iter_mut().any(has_one)) {
            return;
        }
        proxy.signal(libc::SIGCONT);
        thread::sleep(Duration::from_millis(2));
    }
}
