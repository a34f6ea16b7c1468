//! `clients.memory_limit`: one account of all that requests make the proxy hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use prometheus::IntGauge;
use tokio::sync::{Mutex, MutexGuard};

use crate::config::LiveSettings;
use crate::metrics::Metrics;

/// Memory is freed in many places, so the first in line looks for itself.
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// How far the process is past its limit. The room above it is for those who hold little.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    None,
    /// At the limit: clients that hold much wait.
    Over,
    /// An eighth above: whatever is large waits.
    High,
    /// Three eighths above: nothing is sent for a moment, and clients that do not read go.
    Critical,
}

pub struct Budget {
    settings: LiveSettings,
    used: IntGauge,
    reservations: AtomicUsize,
    line: Mutex<()>,
    overdraft: Mutex<()>,
    /// One for each power of four.
    side_lanes: [Mutex<()>; 32],
}

/// Memory that counts until this is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

/// A [`Charge`] that has waited for its turn.
pub struct Reservation(Charge);

impl Budget {
    pub fn new(settings: LiveSettings, metrics: &Metrics) -> Arc<Self> {
        let help = "Memory that counts against clients.memory_limit.";
        Arc::new(Self {
            settings,
            used: metrics.gauge("client_buffer_bytes", help),
            reservations: AtomicUsize::new(0),
            line: Mutex::default(),
            overdraft: Mutex::default(),
            side_lanes: Default::default(),
        })
    }

    /// For memory that has been taken already, or freed if `bytes` is negative.
    pub fn charge(&self, bytes: i64) {
        self.used.add(bytes);
    }

    pub fn pressure(&self) -> Pressure {
        self.pressure_with(0)
    }

    /// Whether some work waits for memory.
    pub fn is_awaited(&self) -> bool {
        self.line.try_lock().is_err()
    }

    pub fn limit(&self) -> usize {
        self.settings.borrow().clients.memory_limit
    }

    pub fn is_half_used(&self) -> bool {
        self.pressure_with(self.used.get()) >= Pressure::Over
    }

    /// What the pressure would be with so many more bytes, or fewer.
    pub fn pressure_with(&self, bytes: i64) -> Pressure {
        let limit = self.limit().max(1) as i128;
        match i128::from(self.used.get() + bytes) * 8 / limit {
            ..8 => Pressure::None,
            8 => Pressure::Over,
            9 | 10 => Pressure::High,
            _ => Pressure::Critical,
        }
    }

    /// Waits, in order of arrival, until there is room. What could never fit goes alone. A task
    /// must not ask while it has a reservation.
    pub async fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        let _turn = self.line.lock().await;
        let may_go_alone =
            || self.reservations.load(Relaxed) == 0 && self.pressure() < Pressure::High;
        while self.pressure_with(bytes as i64) >= Pressure::High && !may_go_alone() {
            tokio::time::sleep(POLL_PERIOD).await;
        }
        self.reservations.fetch_add(1, Relaxed);
        Reservation(self.hold(bytes))
    }

    /// For memory that cannot wait.
    pub fn hold(self: &Arc<Self>, bytes: usize) -> Charge {
        self.charge(bytes as i64);
        Charge { budget: self.clone(), bytes }
    }

    /// Lets one at a time pass the limit, whose memory is freed only when it has finished.
    pub async fn overdraft(&self) -> MutexGuard<'_, ()> {
        self.overdraft.lock().await
    }

    /// Lets one modest reply of each size pass the limit, so that it need not wait for clients
    /// that leave far larger ones unread. `None` if it is not modest.
    pub async fn side_lane(&self, bytes: usize) -> Option<MutexGuard<'_, ()>> {
        if bytes > self.limit() / 16 {
            return None;
        }
        Some(self.side_lanes[bytes.max(1).ilog(4) as usize].lock().await)
    }
}

impl Reservation {
    /// Corrects an estimate, without waiting.
    pub fn resize(&mut self, bytes: usize) {
        self.0.budget.charge(bytes as i64 - std::mem::replace(&mut self.0.bytes, bytes) as i64);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.budget.reservations.fetch_sub(1, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.charge(-(self.bytes as i64));
    }
}
