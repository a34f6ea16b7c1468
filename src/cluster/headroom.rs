//! How much memory a node can spare for the proxy's own work, and who is using it.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Notify;

use super::registry::Registry;
use super::{Gateway, Node, Outcome, Query, info_field};

/// One proxy uses one part in so many of what is free. The rest is for other proxies and for data.
const PARTS: usize = 4;
/// A cache is always full. One part in so many of its memory may be evicted to make room.
const EXPENDABLE_PARTS: usize = 100;

/// What a node has left under `maxmemory`.
#[derive(Clone, Copy)]
pub struct Headroom {
    /// The most that one piece of work may take.
    pub most: usize,
    /// The most that all work of one proxy may take together.
    pub share: usize,
    pub evicts: bool,
}

impl Headroom {
    pub async fn of(gateway: &Rc<Gateway>, node: &Rc<Node>) -> Self {
        let info = match gateway.ask(node, &Query::read(&["INFO", "memory"]), false).await {
            Outcome::Replied(info) => info.text(),
            Outcome::Refused(_) | Outcome::Lost => String::new(),
        };
        Self::read(&info).unwrap_or_else(|| {
            // Nothing is refused on a guess, but less runs at a time.
            let limit = gateway.cluster.view().facts.max_memory;
            let share = limit.map_or(usize::MAX, |limit| limit / PARTS / PARTS);
            Self { most: usize::MAX, share, evicts: false }
        })
    }

    fn read(info: &str) -> Option<Self> {
        let number = |name| info_field(info, name)?.parse::<usize>().ok();
        let limit = number("maxmemory").filter(|limit| *limit > 0)?;
        let uncounted = number("mem_not_counted_for_evict").unwrap_or(0);
        let free = limit.saturating_sub(number("used_memory")?.saturating_sub(uncounted));
        let evicts = info_field(info, "maxmemory_policy") != Some("noeviction");
        let expendable = if evicts { limit / EXPENDABLE_PARTS } else { 0 };
        Some(Self { most: free.max(expendable), share: (free / PARTS).max(expendable), evicts })
    }
}

/// Bytes that the workers use together.
#[derive(Default)]
pub struct Account {
    used: AtomicUsize,
    line: tokio::sync::Mutex<()>,
    freed: Notify,
}

/// Counts until it is dropped.
pub struct Share {
    account: Arc<Account>,
    bytes: usize,
}

impl Account {
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Waits, in order of arrival, until the bytes fit. What could never fit goes alone.
    pub async fn take(self: &Arc<Self>, bytes: usize, capacity: impl AsyncFn() -> usize) -> Share {
        let _turn = self.line.lock().await;
        loop {
            let freed = pin!(self.freed.notified());
            // Read first, so that one who goes alone has seen the capacity with nobody else in it.
            let used = self.used();
            let capacity = capacity().await;
            if used == 0 || self.used().saturating_add(bytes) <= capacity {
                self.used.fetch_add(bytes, Relaxed);
                return Share { account: self.clone(), bytes };
            }
            freed.await;
        }
    }

    /// For work that can be left undone.
    pub fn try_take(self: &Arc<Self>, bytes: usize, capacity: usize) -> Option<Share> {
        let add = |used: usize| used.checked_add(bytes).filter(|sum| *sum <= capacity);
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Share { account: self.clone(), bytes })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.account.used.fetch_sub(self.bytes, Relaxed);
        self.account.freed.notify_waiters();
    }
}

/// An account for each node, while it is in use.
pub type Accounts = Registry<Account>;

impl Accounts {
    pub fn of(&self, node: &Node) -> Arc<Account> {
        self.get(&node.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cache_gives_more_than_is_free() {
        let read = |used: usize, policy: &str| {
            let info = format!("used_memory:{used}\r\nmaxmemory:1000\r\nmaxmemory_policy:{policy}");
            Headroom::read(&info).map(|it| (it.most, it.share))
        };
        assert_eq!(read(200, "allkeys-lru"), Some((800, 200)));
        assert_eq!(read(1001, "allkeys-lru"), Some((10, 10)));
        assert_eq!(read(1001, "noeviction"), Some((0, 0)));
        assert!(Headroom::read("used_memory:5\r\nmaxmemory:0\r\n").is_none());
    }
}
