//! After a switch, no proxy lets its clients publish until all have subscribed anew.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::known::{Known, RETRY_PAUSE};
use crate::fleet::Answer;

/// A proxy that has switched waits for the others to subscribe anew: within `--max-pause`, or so long.
const BARRIER: Duration = Duration::from_secs(1);

/// Waits until all proxies hear the new side. Returns false if one may have published before this
/// one did. None gives up sooner than [`BARRIER`] after the attempt was `last_undecided`.
pub async fn meet_others(
    known: &Known,
    serial: i64,
    last_undecided: Instant,
    deadline: Instant,
) -> bool {
    let is_early = last_undecided.elapsed() < BARRIER;
    let (deadline, mut is_in_time) = (deadline.max(Instant::now() + BARRIER), None);
    let mut meet = async || {
        known.answer(serial, Answer::Switched).await?;
        loop {
            let answers = known.ledger.first.answers(serial).await?;
            let any = |wanted| answers.values().any(|it| *it == wanted);
            is_in_time.get_or_insert(!any(Answer::Impatient));
            if !any(Answer::Paused) || any(Answer::Impatient) {
                return Ok(());
            } else if Instant::now() >= deadline {
                return known.answer(serial, Answer::Impatient).await;
            }
            sleep(known.quick()).await;
        }
    };
    let meeting = async {
        while meet().await.is_err() && Instant::now() < deadline {
            sleep(RETRY_PAUSE).await;
        }
    };
    let _ = tokio::time::timeout_at(deadline + BARRIER, meeting).await;
    is_early || is_in_time == Some(true)
}
