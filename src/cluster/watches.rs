//! Who wants to hear that a key has changed.
//!
//! A node reports the next change to each key that was read on a tracking link. So: add a watcher,
//! then read the key through a gateway whose profile has `tracking`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use crate::keyspace::{Slot, slot_of};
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
type WatchedKeys = HashMap<Box<[u8]>, Watchers>;

#[derive(Default)]
pub struct Watches {
    slots: RefCell<HashMap<Slot, WatchedKeys>>,
    /// Those who do not know which keys were read for them.
    of_any_key: RefCell<Watchers>,
}

impl Watches {
    pub fn add(&self, key: &[u8], watcher: &Rc<dyn Watcher>) {
        let mut slots = self.slots.borrow_mut();
        let watchers = slots.entry(slot_of(key)).or_default().entry(key.into()).or_default();
        watchers.insert(address_of(&**watcher), Rc::downgrade(watcher));
    }

    /// A watcher that goes away must remove the keys that it has not been told about.
    pub fn remove(&self, key: &[u8], watcher: &dyn Watcher) {
        self.edit(key, |watchers| watchers.remove(&address_of(watcher)));
    }

    /// The same for one that may be gone already.
    pub fn remove_weak(&self, key: &[u8], watcher: &Weak<dyn Watcher>) {
        self.edit(key, |watchers| watchers.remove(&watcher.as_ptr().addr()));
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
            watchers.extend(self.of_any_key.borrow().clone());
            notify(key, watchers);
        }
    }

    /// A node says nothing when the slot of a missing key leaves it.
    pub(super) fn invalidate_slot(&self, slot: Slot) {
        let keys = self.slots.borrow_mut().remove(&slot);
        keys.into_iter().flatten().for_each(|(key, watchers)| notify(&key, watchers));
        notify_of_everything(self.of_any_key.take());
    }

    pub(super) fn invalidate_all(&self) {
        let keys = self.slots.take().into_values().flat_map(HashMap::into_values);
        notify_of_everything(keys.flatten().chain(self.of_any_key.take()).collect());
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
