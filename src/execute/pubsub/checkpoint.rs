//! A node's role, slots and command counts, read on a feed so that they have a place among what the
//! feed hears. Two equal counts prove that the command did not run in between.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use crate::cluster::{NodeLine, info_field};
use crate::command::{CommandTable, Kind};
use crate::keyspace::Slot;

/// Rises of a counter that are closer together than this are remembered as one.
const ONE_RISE: Duration = Duration::from_secs(1);
const TABLES_KEPT: usize = 8;

/// From INFO commandstats.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    shard_publishes: u64,
    /// MIGRATE, which deletes the keys that it has sent.
    pub exports: u64,
    /// RESTORE-ASKING, by which MIGRATE delivers a key.
    pub imports: u64,
    pub restores: u64,
    /// CLUSTER SETSLOT, which begins and ends a migration by key.
    pub slot_changes: u64,
    /// CLUSTER SYNCSLOTS. In an atomic migration the importer runs one after the last key of the
    /// snapshot, and another to take the slots over.
    pub migration_steps: u64,
    /// The snapshot of an atomic migration begins with SELECT.
    pub selects: u64,
    /// Commands that may have changed a key, other than those of a migration by key.
    pub writes: u64,
    /// Those that were refused, as with MOVED.
    refused_writes: u64,
}

impl Calls {
    /// `None` if the node keeps its counts to itself.
    pub fn parse(info: &str, commands: &CommandTable) -> Option<Self> {
        let number = |figures: &str, name| {
            let mut figures = figures.split(',');
            figures.find_map(|it| it.strip_prefix(name)?.parse::<u64>().ok()).unwrap_or(0)
        };
        let calls = |field| number(info_field(info, field).unwrap_or_default(), "calls=");
        let mut all = Self {
            shard_publishes: calls("cmdstat_spublish"),
            exports: calls("cmdstat_migrate"),
            imports: calls("cmdstat_restore-asking"),
            restores: calls("cmdstat_restore"),
            slot_changes: calls("cmdstat_cluster|setslot"),
            migration_steps: calls("cmdstat_cluster|syncslots"),
            selects: calls("cmdstat_select"),
            ..Self::default()
        };
        let lines = info.lines().filter_map(|it| it.strip_prefix("cmdstat_")?.split_once(':'));
        for (_, figures) in lines.filter(|(name, _)| writes_keys(commands, name)) {
            all.writes = all.writes.wrapping_add(number(figures, "calls="));
            all.refused_writes =
                all.refused_writes.wrapping_add(number(figures, "rejected_calls="));
        }
        info.contains("cmdstat_").then_some(all)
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

/// What a node's CLUSTER NODES says of the slots.
pub struct SlotTable {
    pub asked_at: Instant,
    pub is_master: bool,
    /// The node's own. To gain a slot, it must have or take the highest of all.
    pub epoch: u64,
    /// In order: each range, its owner's epoch, and whether that is the node or its master.
    ranges: Vec<(RangeInclusive<Slot>, u64, bool)>,
    /// The slots that are leaving or arriving key by key, in order.
    migrating: Vec<Slot>,
}

impl SlotTable {
    pub fn parse(nodes: &str, asked_at: Instant) -> Self {
        let lines: Vec<_> = NodeLine::parse_all(nodes).collect();
        let own = lines.iter().find(|line| line.has("myself"));
        let ranges = lines.iter().flat_map(|line| {
            let is_own = own.is_some_and(|own| [own.id, own.master_id].contains(&line.id));
            line.ranges().map(move |range| (range, line.epoch, is_own))
        });
        let marks = own.iter().flat_map(|own| own.slots.split(' '));
        let marks =
            marks.filter_map(|it| it.strip_prefix('[')?.split('-').next()?.parse::<Slot>().ok());
        let (mut ranges, mut migrating) = (Vec::from_iter(ranges), Vec::from_iter(marks));
        ranges.sort_by_key(|(range, ..)| *range.start());
        migrating.sort();
        let is_master = own.is_some_and(|own| own.has("master"));
        Self { asked_at, is_master, epoch: own.map_or(0, |own| own.epoch), ranges, migrating }
    }

    /// Whether the slot is its shard's.
    pub fn owns(&self, slot: Slot) -> bool {
        self.range_of(slot).is_some_and(|(.., is_own)| *is_own)
    }

    pub fn is_migrating(&self, slot: Slot) -> bool {
        self.migrating.binary_search(&slot).is_ok()
    }

    pub fn epoch_of_owner(&self, slot: Slot) -> u64 {
        self.range_of(slot).map_or(0, |(_, epoch, _)| *epoch)
    }

    pub fn has_highest_epoch(&self) -> bool {
        self.ranges.iter().all(|(_, epoch, _)| *epoch <= self.epoch)
    }

    pub fn owns_the_same_as(&self, other: &Self) -> bool {
        self.is_master == other.is_master && self.own_ranges().eq(other.own_ranges())
    }

    fn own_ranges(&self) -> impl Iterator<Item = &RangeInclusive<Slot>> {
        self.ranges.iter().filter(|(.., is_own)| *is_own).map(|(range, ..)| range)
    }

    fn range_of(&self, slot: Slot) -> Option<&(RangeInclusive<Slot>, u64, bool)> {
        let index = self.ranges.partition_point(|(range, ..)| *range.end() < slot);
        self.ranges.get(index).filter(|(range, ..)| range.contains(&slot))
    }
}

#[derive(Clone)]
pub struct Checkpoint {
    pub asked_at: Instant,
    pub is_master: bool,
    pub calls: Option<Calls>,
    /// That of an earlier checkpoint, unless there was a reason to read it again.
    pub slots: Rc<SlotTable>,
}

impl Checkpoint {
    /// Whether the node has changed its role since, or has taken part in a migration.
    pub fn shows_change_since(&self, earlier: &Self) -> bool {
        let state =
            |it: &Self| (it.is_master, it.calls.map(|it| (it.slot_changes, it.migration_steps)));
        state(self) != state(earlier)
    }
}

/// The part of a feed between two checkpoints.
pub struct Interval {
    pub start: Checkpoint,
    end: OnceCell<Checkpoint>,
}

impl Interval {
    pub fn new(start: Checkpoint) -> Rc<Self> {
        Rc::new(Self { start, end: OnceCell::new() })
    }

    pub fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    /// A node that does not answer is taken to be as it was.
    pub fn end(&self) -> &Checkpoint {
        self.end.get().unwrap_or(&self.start)
    }

    /// How often a command ran in it, if the node tells.
    pub fn calls(&self, count: fn(&Calls) -> u64) -> Option<u64> {
        Some(count(&self.end.get()?.calls?).wrapping_sub(count(&self.start.calls?)))
    }
}

/// What one feed knows from its checkpoints.
#[derive(Default)]
pub struct Checkpoints {
    current: RefCell<Option<Rc<Interval>>>,
    /// The last table from each time in which the node's own slots stayed the same.
    tables: RefCell<VecDeque<Rc<SlotTable>>>,
    /// See [`Checkpoint::shows_change_since`].
    pub changed_at: Cell<Option<Instant>>,
    /// The shard messages that upstreams have taken since the latest checkpoint.
    pub shard_messages: Cell<u64>,
    /// The node's count of shard messages from other nodes: then, and now.
    pub forwarded: Cell<(u64, u64)>,
    /// Rises when the node may have run an SPUBLISH that no upstream took.
    pub unheard: Counter,
    pub refused_writes: Counter,
    pub awaited: Cell<u32>,
    /// Until then they are taken in quick succession.
    pub hurry_until: Cell<Option<Instant>>,
    /// That of the routing table when the slots were last read.
    pub generation: Cell<Option<u64>>,
}

impl Checkpoints {
    pub fn new(is_master: bool) -> Self {
        let asked_at = Instant::now();
        let slots = Rc::new(SlotTable::parse("", asked_at));
        let first = Interval::new(Checkpoint { asked_at, is_master, calls: None, slots });
        let checkpoints = Self { current: Some(first).into(), ..Self::default() };
        // All that a newly found node has taken so far was missed.
        checkpoints.unheard.record(0, asked_at);
        checkpoints
    }

    /// The interval of what is being heard now.
    pub fn interval(&self) -> Rc<Interval> {
        self.current.borrow().clone().expect("there is one from the start")
    }

    pub fn latest(&self) -> Checkpoint {
        self.interval().start.clone()
    }

    /// The last table in which the node was the slot's master, with an epoch below this.
    pub fn last_owned(&self, slot: Slot, epoch: u64) -> Option<Rc<SlotTable>> {
        let tables = self.tables.borrow();
        tables.iter().rfind(|it| it.is_master && it.epoch < epoch && it.owns(slot)).cloned()
    }

    pub fn record(&self, checkpoint: Checkpoint) {
        if let Some(calls) = checkpoint.calls {
            // A message from another node must not stand in for one of the node's own.
            let (then, now) = self.forwarded.get();
            self.forwarded.set((now, now));
            let heard = self.shard_messages.take().saturating_sub(now.wrapping_sub(then));
            let before = self.latest().calls.unwrap_or_default().shard_publishes;
            let has_unheard = calls.shard_publishes.wrapping_sub(before) > heard;
            self.unheard.record(self.unheard.value() + u64::from(has_unheard), checkpoint.asked_at);
            self.refused_writes.record(calls.refused_writes, checkpoint.asked_at);
        }
        let (mut tables, table) = (self.tables.borrow_mut(), &checkpoint.slots);
        if !tables.is_empty() && checkpoint.shows_change_since(&self.latest()) {
            self.changed_at.set(Some(Instant::now()));
        }
        tables.pop_back_if(|last| Rc::ptr_eq(last, table) || last.owns_the_same_as(table));
        if tables.len() == TABLES_KEPT {
            tables.pop_front();
        }
        tables.push_back(table.clone());
        self.interval().end.get_or_init(|| checkpoint.clone());
        self.current.replace(Some(Interval::new(checkpoint)));
    }
}

/// A count that is read now and then.
#[derive(Default)]
pub struct Counter {
    /// The last value, and when it was asked for.
    last: Cell<Option<(u64, Instant)>>,
    /// The times between which it last rose.
    rise: Cell<Option<(Instant, Instant)>>,
}

impl Counter {
    fn value(&self) -> u64 {
        self.last.get().map_or(0, |(value, _)| value)
    }

    pub fn record(&self, value: u64, asked_at: Instant) {
        if let Some((_, then)) =
            self.last.replace(Some((value, asked_at))).filter(|it| it.0 < value)
        {
            let ongoing = self.rise.get().filter(|(_, to)| to.elapsed() < ONE_RISE);
            self.rise.set(Some((ongoing.map_or(then, |(from, _)| from), Instant::now())));
        }
    }

    /// The next value does not count as a rise.
    pub fn restart(&self) {
        self.last.take();
    }

    pub fn may_have_risen(&self, from: Instant, to: Instant) -> bool {
        self.rise.get().is_some_and(|rise| rise.0 <= to && from < rise.1)
    }
}
