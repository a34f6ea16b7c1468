//! State that all workers share about a node, for as long as any of them uses it.

use std::sync::{Arc, Weak};

use dashmap::DashMap;

#[derive(Default)]
pub struct Registry<T>(DashMap<String, Weak<T>>);

impl<T: Default> Registry<T> {
    pub(super) fn get(&self, name: &str) -> Arc<T> {
        if let Some(known) = self.0.get(name).and_then(|it| it.upgrade()) {
            return known;
        }
        self.0.retain(|_, it| it.strong_count() > 0);
        let mut place = self.0.entry(name.into()).or_default();
        let shared = place.upgrade().unwrap_or_default();
        *place = Arc::downgrade(&shared);
        shared
    }
}
