//! Waiting for a condition, never for a fixed time.

use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. It is long because machines get busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds. `goal` completes the sentence "waiting until ...".
#[track_caller]
pub fn eventually(goal: &str, mut condition: impl FnMut() -> bool) {
    wait_for(goal, || condition().then_some(()));
}

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(goal: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {goal}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
