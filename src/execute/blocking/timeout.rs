//! The timeout argument of a command that waits.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, sleep_until};

use crate::cluster::{Failure, Query, Waited};
use crate::command::Call;
use crate::execute::Context;
use crate::resp::Reply;

/// How often a waiting command looks whether the routing table still leads to its node.
pub const ROUTE_CHECK_PERIOD: Duration = Duration::from_millis(250);
/// How long after its timeout a node may take to answer before it is prompted.
pub const GRACE: Duration = Duration::from_secs(1);
/// However short its timeout, a command sits out a hold as brief as that of one key's migration.
const LEAST_HOLD: Duration = Duration::from_millis(100);
const HOLD_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// A timeout that has started to run.
#[derive(Clone, Copy, Debug)]
pub struct Timeout {
    /// `None` is never.
    pub deadline: Option<Instant>,
    /// Its place among the request's arguments.
    index: usize,
    /// Otherwise in milliseconds.
    is_in_seconds: bool,
}

impl Timeout {
    /// For a call whose timeout the proxy cannot read, and so leaves to the node.
    pub const NEVER: Self = Self { deadline: None, index: 0, is_in_seconds: false };

    /// The call's timeout, counted from its arrival, or the server's error. `None` if the call does
    /// not wait, or is a module's, whose arguments are unknown.
    pub fn start(call: &Call) -> Result<Option<Self>, Reply> {
        let Some((index, is_in_seconds)) = call.command.find_timeout(call.view()) else {
            return Ok(None);
        };
        let millis = parse_millis(call.view().arg(index), is_in_seconds)?;
        let deadline = Instant::now()
            .checked_add(Duration::from_millis(millis).saturating_sub(Waited::so_far()));
        Ok(Some(Self { deadline: deadline.filter(|_| millis > 0), index, is_in_seconds }))
    }

    pub fn has_run_out(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Completes `grace` after the deadline, if there is one.
    pub async fn overdue_by(&self, grace: Duration) {
        match self.deadline {
            Some(deadline) => sleep_until(deadline + grace).await,
            None => std::future::pending().await,
        }
    }

    /// Completes once the time is up while the task's request is held. A request that is merely on
    /// its way is given the time that it takes.
    pub async fn runs_out_in_hold(&self) {
        let earliest = Instant::now() + LEAST_HOLD;
        self.overdue_by(Duration::ZERO).await;
        sleep_until(earliest).await;
        loop {
            let before = Waited::so_far();
            sleep(HOLD_CHECK_PERIOD).await;
            if Waited::so_far() > before {
                return;
            }
        }
    }

    /// The reply of a command whose time ran out before it could look at its keys.
    pub fn did_not_run(context: &Context) -> Reply {
        let (hold, reason) =
            (context.settings().cluster.hold, "its own timeout ran out first".into());
        context.cluster().count(Failure::HoldExpired { hold, reason }).into()
    }

    /// Runs work that changes nothing, and gives it up if the time runs out while it is held.
    pub async fn unless_held<T>(
        &self,
        context: &Context,
        work: impl Future<Output = Result<T, Reply>>,
    ) -> Result<T, Reply> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.runs_out_in_hold() => Err(Self::did_not_run(context)),
        }
    }

    pub fn briefest_query(&self, call: &Call) -> Query {
        Self { deadline: Some(Instant::now()), ..*self }.remaining_query(call)
    }

    /// The call with the time that is left. That is never zero, which means forever.
    pub fn remaining_query(&self, call: &Call) -> Query {
        let Some(deadline) = self.deadline else { return call.into() };
        let left = deadline.saturating_duration_since(Instant::now());
        let millis = left.as_micros().div_ceil(1000).max(1);
        let text = match self.is_in_seconds {
            true => format!("{}.{:03}", millis / 1000, millis % 1000),
            false => millis.to_string(),
        };
        let mut args: Vec<_> = call.view().args().collect();
        args[self.index] = text.as_bytes();
        Query::new(Query::from(call).effect, &args)
    }
}

fn parse_millis(text: &[u8], is_in_seconds: bool) -> Result<u64, Reply> {
    let millis = match is_in_seconds {
        false => crate::resp::parse_integer(text)
            .ok_or_else(|| Reply::error("ERR timeout is not an integer or out of range"))?,
        true => {
            let seconds = str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok());
            let seconds = seconds
                .filter(|seconds| !seconds.is_nan())
                .ok_or_else(|| Reply::error("ERR timeout is not a float or out of range"))?;
            (seconds * 1000.0).ceil() as i64
        }
    };
    let millis = u64::try_from(millis).map_err(|_| Reply::error("ERR timeout is negative"))?;
    // The server adds the time of day, in a signed 64-bit number.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    if i64::try_from(now + u128::from(millis)).is_err() {
        return Err(Reply::error("ERR timeout is out of range"));
    }
    Ok(millis)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_as_the_server_reads_them() {
        let (seconds, millis) = (true, false);
        for (text, unit, expected) in [
            ("0", seconds, Ok(0)),
            ("1.5", seconds, Ok(1500)),
            ("0.0001", seconds, Ok(1)),
            ("-0.0001", seconds, Ok(0)),
            ("1e2", seconds, Ok(100_000)),
            ("-1", seconds, Err("ERR timeout is negative")),
            ("1e300", seconds, Err("ERR timeout is out of range")),
            ("nan", seconds, Err("ERR timeout is not a float or out of range")),
            (" 1", seconds, Err("ERR timeout is not a float or out of range")),
            ("250", millis, Ok(250)),
            ("1.5", millis, Err("ERR timeout is not an integer or out of range")),
            ("9223372036854775807", millis, Err("ERR timeout is out of range")),
        ] {
            let parsed = parse_millis(text.as_bytes(), unit);
            assert_eq!(parsed, expected.map_err(Reply::error), "{text}");
        }
    }
}
