//! Reading and changing who owns what. Each change returns once all running nodes agree on it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Client, Cluster, Command, PATIENCE, eventually, wait_for};

pub fn slot_of(key: impl AsRef<[u8]>) -> u16 {
    let key = key.as_ref();
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        Some(&rest[..rest.iter().position(|&byte| byte == b'}')?])
    });
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % 16384
}

/// One line of `CLUSTER NODES`.
#[derive(PartialEq)]
struct Entry {
    id: String,
    /// The id of the master, for a replica.
    follows: Option<String>,
    epoch: u64,
    slots: Vec<(u16, u16)>,
}

impl Entry {
    fn parse(line: &str) -> Self {
        let fields: Vec<&str> = line.split(' ').collect();
        let ranges = fields[8..].iter().filter(|field| !field.starts_with('['));
        let slots = ranges.map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            (first.parse().unwrap(), last.parse().unwrap())
        });
        Self {
            id: fields[0].to_owned(),
            follows: (fields[3] != "-").then(|| fields[3].to_owned()),
            epoch: fields[6].parse().unwrap(),
            slots: slots.collect(),
        }
    }

    fn owns(&self, slot: u16) -> bool {
        self.slots.iter().any(|&(first, last)| (first..=last).contains(&slot))
    }
}

impl Cluster {
    pub fn node_id(&self, node: usize) -> String {
        self.own_entry(node).id
    }

    /// The running master that claims the slot. Waits for one, so it also waits out a failover.
    #[track_caller]
    pub fn owner(&self, slot: u16) -> usize {
        wait_for("a running master owns the slot", || claimant(&self.own_entries(), slot))
    }

    #[track_caller]
    pub fn owner_of_key(&self, key: impl AsRef<[u8]>) -> usize {
        self.owner(slot_of(key))
    }

    pub fn slots_of(&self, master: usize) -> Vec<u16> {
        self.own_entry(master).slots.into_iter().flat_map(|(first, last)| first..=last).collect()
    }

    /// The running masters, with or without slots.
    pub fn masters(&self) -> Vec<usize> {
        self.followers_of(None)
    }

    pub fn replicas_of(&self, master: usize) -> Vec<usize> {
        self.followers_of(Some(self.node_id(master)))
    }

    /// Marks a slot as migrating to master `to`. No key has moved yet.
    #[track_caller]
    pub fn begin_migration(&self, slot: u16, to: usize) -> Migration<'_> {
        Migration::begin(self, vec![slot], self.owner(slot), to)
    }

    #[track_caller]
    pub fn move_slot(&self, slot: u16, to: usize) {
        self.move_slots([slot], to);
    }

    /// Moves slots, key by key, from whichever masters own them.
    #[track_caller]
    pub fn move_slots(&self, slots: impl IntoIterator<Item = u16>, to: usize) {
        let entries = self.own_entries();
        let mut by_owner = BTreeMap::<usize, Vec<u16>>::new();
        for slot in slots {
            let owner = claimant(&entries, slot).expect("a running master owns the slot");
            by_owner.entry(owner).or_default().push(slot);
        }
        by_owner.remove(&to);
        for (from, slots) in by_owner {
            // Batches keep the time for which any one slot is migrating short.
            for batch in slots.chunks(512) {
                Migration::begin(self, batch.to_vec(), from, to).finish();
            }
        }
    }

    /// Promotes a replica by `CLUSTER FAILOVER`, which loses no write.
    #[track_caller]
    pub fn failover(&self, replica: usize) {
        // A replica gives a failover up after five seconds, as it must soon after an election.
        const ATTEMPT: Duration = Duration::from_secs(6);
        self.mark_disturbed();
        self.wait_until_in_sync(replica);
        let mut last_attempt = None::<Instant>;
        eventually("the replica is promoted", || {
            if last_attempt.is_none_or(|attempt| attempt.elapsed() > ATTEMPT)
                && !self.client(replica).call("CLUSTER FAILOVER").is_error()
            {
                last_attempt = Some(Instant::now());
            }
            self.own_entry(replica).follows.is_none()
        });
        self.wait_until_known(replica);
    }

    #[track_caller]
    pub fn wait_until_in_sync(&self, replica: usize) {
        eventually("the replica is in sync", || {
            let info = self.client(replica).ok("INFO replication");
            info.field("master_link_status").as_deref() == Some("up")
        });
    }

    /// Returns once the replicas of `master` have every write that it had made before the call.
    #[track_caller]
    pub fn wait_until_replicated(&self, master: usize) {
        let replicas = self.replicas_of(master);
        replicas.iter().for_each(|&replica| self.wait_until_in_sync(replica));
        let offset = |node| -> u64 {
            let info = self.client(node).ok("INFO replication");
            info.field("master_repl_offset").unwrap().parse().unwrap()
        };
        let written = offset(master);
        for replica in replicas {
            eventually("the replica has caught up", || offset(replica) >= written);
        }
    }

    /// Whether the servers can move a slot in one step, as Valkey 9 and Redis 8.4 can.
    pub fn migrates_atomically(&self) -> bool {
        let mut node = self.client(self.running_nodes()[0]);
        let commands = node.ok("COMMAND INFO cluster|migrateslots cluster|migration");
        commands.items().iter().any(|command| !command.is_nil())
    }

    /// Needs [`Cluster::migrates_atomically`].
    #[track_caller]
    pub fn move_slot_atomically(&self, slot: u16, to: usize) {
        self.mark_disturbed();
        let (node, command) = if self.is_valkey() {
            let target = self.node_id(to);
            let command = format!("CLUSTER MIGRATESLOTS SLOTSRANGE {slot} {slot} NODE {target}");
            (self.owner(slot), command)
        } else {
            (to, format!("CLUSTER MIGRATION IMPORT {slot} {slot}"))
        };
        // The command is refused while the slot is on its way, and starts anew after a failure.
        eventually("the slot has arrived", || {
            let has_arrived = self.own_entry(to).owns(slot);
            if !has_arrived {
                self.client(node).call(command.as_str());
            }
            has_arrived
        });
        self.wait_until_known(to);
    }

    /// Joins a master without slots and returns its index.
    pub fn add_shard(&mut self) -> usize {
        let master = self.local_mut().add_node().expect("a new node");
        eventually("the new master serves", || {
            let info = self.client(master).ok("CLUSTER INFO");
            info.field("cluster_state").as_deref() == Some("ok")
        });
        master
    }

    /// Joins a replica of `master` and returns its index.
    pub fn add_replica(&mut self, master: usize) -> usize {
        let replica = self.local_mut().add_node().expect("a new node");
        let (id, master_id) = (self.node_id(replica), self.node_id(master));
        self.client(replica).ok(format!("CLUSTER REPLICATE {master_id}"));
        self.wait_until_in_sync(replica);
        self.local().announce(replica).unwrap();
        for observer in self.running_nodes() {
            eventually("every node knows whom the replica follows", || {
                let table = self.client(observer).ok("CLUSTER NODES").text();
                let mut entries = table.lines().map(Entry::parse);
                entries.any(|entry| entry.id == id && entry.follows.as_ref() == Some(&master_id))
            });
        }
        replica
    }

    /// Gives a master's slots to `heir`, then kills it and its replicas and has them forgotten.
    pub fn remove_shard(&self, master: usize, heir: usize) {
        let mut leaving = self.replicas_of(master);
        leaving.push(master);
        self.move_slots(self.slots_of(master), heir);
        let ids: Vec<String> = leaving.iter().map(|&node| self.node_id(node)).collect();
        leaving.iter().for_each(|&node| self.server(node).kill());
        for node in self.running_nodes() {
            // Newer servers gossip a FORGET, and then refuse ours as naming an unknown node.
            self.client(node).pipeline(ids.iter().map(|id| format!("CLUSTER FORGET {id}")));
        }
    }

    fn followers_of(&self, master_id: Option<String>) -> Vec<usize> {
        let entries = self.own_entries().into_iter();
        entries.filter(|(_, entry)| entry.follows == master_id).map(|(node, _)| node).collect()
    }

    fn own_entries(&self) -> Vec<(usize, Entry)> {
        self.running_nodes().into_iter().map(|node| (node, self.own_entry(node))).collect()
    }

    fn own_entry(&self, node: usize) -> Entry {
        let table = self.client(node).ok("CLUSTER NODES").text();
        Entry::parse(table.lines().find(|line| line.contains("myself")).unwrap())
    }

    /// Until a master's new epoch is known everywhere, a following change could lose to it.
    #[track_caller]
    pub fn wait_until_known(&self, master: usize) {
        for observer in self.running_nodes() {
            eventually("every node knows the master's slots and epoch", || {
                let truth = self.own_entry(master);
                let table = self.client(observer).ok("CLUSTER NODES").text();
                table.lines().any(|line| Entry::parse(line) == truth)
            });
        }
    }
}

fn claimant(entries: &[(usize, Entry)], slot: u16) -> Option<usize> {
    let claims = entries.iter().filter(|(_, entry)| entry.owns(slot));
    claims.max_by_key(|(_, entry)| entry.epoch).map(|&(node, _)| node)
}

/// A migration in progress: the source answers ASK for the keys it no longer has.
pub struct Migration<'a> {
    cluster: &'a Cluster,
    slots: Vec<u16>,
    source: Client,
    from: usize,
    to: usize,
}

impl<'a> Migration<'a> {
    #[track_caller]
    fn begin(cluster: &'a Cluster, slots: Vec<u16>, from: usize, to: usize) -> Self {
        cluster.mark_disturbed();
        let migration = Self { cluster, slots, source: cluster.client(from), from, to };
        migration.set_slots(to, "IMPORTING", from);
        migration.set_slots(from, "MIGRATING", to);
        migration
    }

    #[track_caller]
    pub fn migrate_keys(&mut self, keys: impl IntoIterator<Item: AsRef<[u8]>>) {
        let target = self.cluster.server(self.to);
        let mut command = Command::new(&format!("MIGRATE 127.0.0.1 {}", target.address().port()))
            .args(["", "0", &PATIENCE.as_millis().to_string()]);
        if let Some(password) = target.password() {
            command = command.args(["AUTH", password]);
        }
        self.source.ok(command.arg("KEYS").args(keys));
    }

    /// Moves the remaining keys and hands the slot over.
    #[track_caller]
    pub fn finish(mut self) {
        for slot in self.slots.clone() {
            loop {
                let keys = self.source.ok(format!("CLUSTER GETKEYSINSLOT {slot} 1000"));
                if keys.items().is_empty() {
                    break;
                }
                self.migrate_keys(keys.items().iter().map(|key| key.bytes()));
            }
        }
        // The target first: it must accept the slot before the source sends clients there.
        self.set_slots(self.to, "NODE", self.to);
        self.set_slots(self.from, "NODE", self.to);
        self.cluster.wait_until_known(self.to);
    }

    #[track_caller]
    fn set_slots(&self, node: usize, state: &str, peer: usize) {
        let id = self.cluster.node_id(peer);
        let commands = self.slots.iter().map(|slot| format!("CLUSTER SETSLOT {slot} {state} {id}"));
        for reply in self.cluster.client(node).pipeline(commands) {
            assert_eq!(reply, "OK", "CLUSTER SETSLOT {state} on node {node}");
        }
    }
}
