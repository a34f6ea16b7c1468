//! Who wants to hear that a key has changed.
//!
//! A node reports the next change to each key that was read on a tracking link. So: add a watcher,
//! then read the key through a gateway whose profile has `tracking`.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use crate::keyspace::{Slot, slot_of};
use crate::net::in_turns;
use crate::resp::Reply;

/// Called while replies are being read, so it must not send on a link; it may wake a task.
pub trait Watcher {
    /// A watched key may have changed, and is watched no longer.
    fn key_changed(&self, key: &[u8]);

    /// Any key may have changed, and none is watched any longer. Called once for each watcher.
    fn everything_changed(&self);
}

/// By the watcher's address, so that each is listed once for a key.
type Watchers = HashMap<usize, Weak<dyn Watcher>>;
type Counted = (Weak<dyn Watcher>, usize);
/// A tree never stops the worker to grow.
type WatchedKeys = BTreeMap<Box<[u8]>, Watchers>;

#[derive(Default)]
pub struct Watches {
    slots: RefCell<HashMap<Slot, WatchedKeys>>,
    /// Each watcher and the number of its keys, so that all can be told without a walk over those.
    counts: RefCell<HashMap<usize, Counted>>,
    /// Those who do not know which keys were read for them.
    of_any_key: RefCell<Watchers>,
}

impl Watches {
    pub fn add(&self, key: &[u8], watcher: &Rc<dyn Watcher>) {
        let mut slots = self.slots.borrow_mut();
        let watchers = slots.entry(slot_of(key)).or_default().entry(key.into()).or_default();
        let (address, watcher) = (address_of(&**watcher), Rc::downgrade(watcher));
        if watchers.insert(address, watcher.clone()).is_none() {
            self.counts.borrow_mut().entry(address).or_insert((watcher, 0)).1 += 1;
        }
    }

    /// A watcher that goes away must remove the keys that it has not been told about.
    pub fn remove(&self, key: &[u8], watcher: &dyn Watcher) {
        self.remove_at(key, address_of(watcher));
    }

    /// The same for one that may be gone already.
    pub fn remove_weak(&self, key: &[u8], watcher: &Weak<dyn Watcher>) {
        self.remove_at(key, watcher.as_ptr().addr());
    }

    /// The watcher hears of every key that is reported, until everything has changed.
    pub fn add_for_any(&self, watcher: &Rc<dyn Watcher>) {
        self.of_any_key.borrow_mut().insert(address_of(&**watcher), Rc::downgrade(watcher));
    }

    pub fn remove_for_any(&self, watcher: &dyn Watcher) {
        self.of_any_key.borrow_mut().remove(&address_of(watcher));
    }

    pub(super) fn on_push(&self, push: &Reply) {
        let mut parts = push.elements();
        let (Some(kind), Some(keys)) = (parts.next(), parts.next()) else { return };
        if kind.as_bytes() != Some(b"invalidate") {
            return;
        }
        if keys.is_null() {
            return self.invalidate_all();
        }
        for key in keys.elements() {
            let key = key.as_bytes().unwrap_or_default();
            let mut watchers = self.edit(key, std::mem::take).unwrap_or_default();
            watchers.keys().for_each(|address| self.uncount(*address));
            watchers.extend(self.of_any_key.borrow().clone());
            notify(key, watchers);
        }
    }

    /// A node says nothing when the slot of a missing key leaves it.
    pub(super) fn invalidate_slot(&self, slot: Slot) {
        let keys = self.slots.borrow_mut().remove(&slot);
        for (key, watchers) in keys.into_iter().flatten() {
            watchers.keys().for_each(|address| self.uncount(*address));
            notify(&key, watchers);
        }
        notify_of_everything(self.of_any_key.take());
    }

    pub(super) fn invalidate_all(&self) {
        in_turns(self.slots.take().into_values().flatten(), drop);
        let watchers = self.counts.take().into_iter().map(|(address, it)| (address, it.0));
        notify_of_everything(watchers.chain(self.of_any_key.take()).collect());
    }

    fn remove_at(&self, key: &[u8], address: usize) {
        if self.edit(key, |watchers| watchers.remove(&address)).flatten().is_some() {
            self.uncount(address);
        }
    }

    fn uncount(&self, address: usize) {
        if let Entry::Occupied(mut entry) = self.counts.borrow_mut().entry(address) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }

    /// Changes a key's watchers, and forgets the key if none are left.
    fn edit<T>(&self, key: &[u8], change: impl FnOnce(&mut Watchers) -> T) -> Option<T> {
        let (mut slots, slot) = (self.slots.borrow_mut(), slot_of(key));
        let keys = slots.get_mut(&slot)?;
        let watchers = keys.get_mut(key)?;
        let result = change(watchers);
        if watchers.is_empty() {
            keys.remove(key);
        }
        if keys.is_empty() {
            slots.remove(&slot);
        }
        Some(result)
    }
}

fn address_of(watcher: &dyn Watcher) -> usize {
    std::ptr::from_ref(watcher).addr()
}

fn notify(key: &[u8], watchers: Watchers) {
    watchers.values().filter_map(Weak::upgrade).for_each(|watcher| watcher.key_changed(key));
}

fn notify_of_everything(watchers: Watchers) {
    watchers.values().filter_map(Weak::upgrade).for_each(|watcher| watcher.everything_changed());
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Counts how often everything has changed.
    impl Watcher for Cell<u32> {
        fn key_changed(&self, _: &[u8]) {}

        fn everything_changed(&self) {
            self.set(self.get() + 1);
        }
    }

    #[test]
    fn only_those_who_still_watch_a_key_are_told_of_everything() {
        let (watches, watchers) = (Watches::default(), [0; 4].map(Cell::new).map(Rc::new));
        for (index, key) in [(0, "a"), (0, "d"), (1, "a"), (1, "a"), (2, "b"), (3, "c")] {
            watches.add(key.as_bytes(), &(watchers[index].clone() as Rc<dyn Watcher>));
        }
        watches.remove(b"a", &*watchers[1]);
        watches.invalidate_slot(slot_of(b"b"));
        watches.on_push(&Reply::from_raw(">2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\nc\r\n"));
        watches.invalidate_all();
        watches.invalidate_all();
        assert_eq!(watchers.map(|it| it.get()), [1, 0, 0, 0]);
    }
}
