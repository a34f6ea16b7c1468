//! Wakes waiters whose keys have changed, a few at a time, so that other clients get their turns.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::task::{spawn_local, yield_now};

use crate::cluster::Watcher;

const BELLS_PER_TURN: usize = 16;

thread_local! {
    /// A task is ringing them whenever there are any.
    static DUE: RefCell<VecDeque<Arc<Notify>>> = RefCell::default();
}

pub struct Alarm(pub Arc<Notify>);

impl Watcher for Alarm {
    fn key_changed(&self, _key: &[u8]) {
        self.everything_changed();
    }

    fn everything_changed(&self) {
        DUE.with_borrow_mut(|due| {
            if due.is_empty() {
                spawn_local(ring_all());
            }
            due.push_back(self.0.clone());
        });
    }
}

async fn ring_all() {
    let ring_some = |due: &mut VecDeque<Arc<Notify>>| {
        due.drain(..due.len().min(BELLS_PER_TURN)).for_each(|bell| bell.notify_one());
        !due.is_empty()
    };
    while DUE.with_borrow_mut(ring_some) {
        yield_now().await;
    }
}
