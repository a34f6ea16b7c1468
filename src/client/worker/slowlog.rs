//! SLOWLOG, about the time that requests spent in this proxy and behind it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::command::Log;
use crate::config::ClientSettings;
use crate::resp::{Reply, Request, RespWrite};

/// An entry keeps as much of its request as the server's does.
const MAX_ARGUMENTS: usize = 32;
const MAX_ARGUMENT_BYTES: usize = 128;
const DEFAULT_COUNT: i64 = 10;

/// The entries that one worker may add between two sweeps. Under overload every request is slow,
/// and logging each would cost several times as much as serving it.
const ALLOWANCE: u32 = 512;

/// Decides which of a worker's requests are logged.
#[derive(Default)]
pub struct Gate {
    threshold_micros: Cell<u64>,
    allowance: Cell<u32>,
}

impl Gate {
    pub fn renew(&self, settings: &ClientSettings) {
        self.threshold_micros
            .set(settings.slowlog_threshold.as_micros().try_into().unwrap_or(u64::MAX));
        self.allowance.set(ALLOWANCE);
    }

    #[inline]
    pub fn admits(&self, micros: u64) -> bool {
        micros >= self.threshold_micros.get()
            && self.allowance.replace(self.allowance.get().saturating_sub(1)) > 0
    }
}

#[derive(Default)]
pub struct SlowLog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    next_id: i64,
    newest_first: VecDeque<Reply>,
}

impl SlowLog {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn answer(&self, subcommand: Log, request: Request<'_>) -> Result<Reply, Reply> {
        let entries = &mut self.entries().newest_first;
        if subcommand == Log::Reset {
            entries.clear();
            return Ok(Reply::OK);
        }
        if subcommand == Log::Len {
            return Ok(Reply::integer(entries.len() as i64));
        }
        let count = match request.arg_count() {
            2 => Some(DEFAULT_COUNT),
            3 => request.integer(2).filter(|count| *count >= -1),
            _ => return Err(Reply::syntax_error()),
        };
        let count =
            count.ok_or_else(|| Reply::error("ERR count should be greater than or equal to -1"))?;
        let count = usize::try_from(count).unwrap_or(usize::MAX).min(entries.len());
        Ok(Reply::array(&entries.make_contiguous()[..count]))
    }

    /// `client` is its address and its name. Only the newest `length` entries are kept.
    pub fn add(&self, args: &[&[u8]], micros: u64, client: [&str; 2], length: usize) {
        let count = args.len();
        let kept = if count > MAX_ARGUMENTS { MAX_ARGUMENTS - 1 } else { count };
        let shorten = |arg: &[u8]| match arg.split_at_checked(MAX_ARGUMENT_BYTES) {
            Some((start, rest @ [_, ..])) => {
                [start, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
            }
            _ => arg.to_vec(),
        };
        let mut args: Vec<_> = args[..kept].iter().copied().map(shorten).collect();
        args.extend(
            (kept < count).then(|| format!("... ({} more arguments)", count - kept).into()),
        );

        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut entries = self.entries();
        let entry = Reply::build(|out| {
            out.put_array(6);
            [entries.next_id, now.as_secs() as i64, micros as i64]
                .into_iter()
                .for_each(|it| out.put_integer(it));
            out.put_strings(&args);
            client.iter().for_each(|it| out.put_bulk(it));
        });
        entries.next_id += 1;
        entries.newest_first.push_front(entry);
        entries.newest_first.truncate(length);
    }
}
