//! Waits for data without holding a connection.
//!
//! A waiter stands in one line for each of its keys. Only the first of a line has the key tracked,
//! and polls it now and then in case a change goes unreported, so the load does not grow with the
//! length of the line. When it leaves, the next one wakes and looks for itself.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::pending;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::sync::Notify;
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::lines::{Arrival, Collection, Lines, Want};
use super::scratch::concurrently;
use crate::cluster::{Gateway, Profile, Query, Waited, Watcher};
use crate::execute::blocking::Timeout;
use crate::execute::{Cause, Context, Interrupt};
use crate::keyspace::slot_of;
use crate::resp::{Protocol, Reply};

const POLL_PERIOD: Duration = Duration::from_secs(5);
/// XGROUP DESTROY and XGROUP SETID are not reported as changes of their stream.
const GROUP_POLL_PERIOD: Duration = Duration::from_millis(500);
/// For a cluster that refuses CLIENT TRACKING, and for entries that fall due with no change.
const UNTRACKED_POLL_PERIOD: Duration = Duration::from_millis(100);
/// For a waiter whose element has arrived, in case someone else takes it before its turn.
const EAGER_POLL_PERIOD: Duration = Duration::from_millis(20);
/// With many lines, polls are this far apart on average, whatever their period.
const POLL_SPACING: Duration = Duration::from_millis(2);
/// The same where only a poll can find the data.
const UNTRACKED_POLL_SPACING: Duration = Duration::from_micros(200);
/// A waiter that a sick node holds up for this long lets those behind it pass.
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// What a key holds for one waiter.
pub enum Availability {
    Nothing,
    /// Those ahead in its line will take all that it has.
    Owed,
    /// It has enough, but those ahead in its line take theirs first. No later key may be used.
    Pending,
    Something,
    WrongType(Reply),
}

pub struct Waiter<'a> {
    context: &'a Context,
    wants: Vec<Want>,
    /// `None` for a command that does not block.
    patience: Option<(Timeout, &'a Interrupt)>,
    arrival: Arrival,
    watcher: Rc<dyn Watcher>,
    has_waited: Cell<bool>,
    is_eager: Cell<bool>,
    is_in_line: Cell<bool>,
    /// The latest look found a key of the wrong type.
    saw_wrong_type: Cell<bool>,
    spans_slots: bool,
}

impl<'a> Waiter<'a> {
    /// `number` is its place in every line.
    pub fn new(
        context: &'a Context,
        wants: Vec<Want>,
        patience: Option<(Timeout, &'a Interrupt)>,
        number: u64,
    ) -> Self {
        let arrival = Arrival { number, wakeup: Arc::default() };
        Self {
            context,
            wants,
            patience,
            watcher: Rc::new(KeyWatcher(arrival.wakeup.clone())),
            arrival,
            has_waited: Cell::new(false),
            is_eager: Cell::new(false),
            is_in_line: Cell::new(false),
            saw_wrong_type: Cell::new(false),
            spans_slots: true,
        }
    }

    /// Stands in line from the start, so that no later waiter gets to the node before it.
    pub fn in_one_slot(mut self) -> Self {
        self.spans_slots = false;
        self.join_lines();
        self
    }

    /// Repeats `attempt` whenever it might succeed, until it does. An attempt must begin with
    /// [`Self::look_at_keys`] of all keys once the waiter has waited. `None` if a command that does
    /// not block found nothing.
    pub async fn serve<T>(
        &self,
        attempt: impl AsyncFn() -> Result<Option<T>, Reply>,
    ) -> Result<Option<T>, Reply> {
        let reply = self.without_stalling_others(attempt()).await?;
        if reply.is_some() || self.patience.is_none() {
            return Ok(reply);
        }
        self.has_waited.set(true);
        if self.spans_slots {
            self.context.services().across.waiters.inc();
        }
        self.join_lines();
        // The first attempt had nothing tracked, so a change since then would go unnoticed.
        if self.wants.iter().any(|want| self.should_track(want)) {
            self.arrival.wakeup.notify_one();
        }
        loop {
            // The cluster has answered, so the next outage gets `cluster.hold` in full.
            Waited::reset();
            self.close_lines();
            tokio::select! {
                biased;
                reply = self.end_of_patience() => return Err(reply),
                () = self.arrival.wakeup.notified() => {}
                () = self.time_to_poll() => {}
            }
            if let Some(reply) = self.without_stalling_others(attempt()).await? {
                return Ok(Some(reply));
            }
        }
    }

    /// Once it has, a key of the wrong type is no error: the server, too, keeps a client blocked.
    pub fn has_waited(&self) -> bool {
        self.has_waited.get()
    }

    /// Whether sending the blocking command to the node would pass nobody, and have it wait on.
    pub fn may_block_on_node(&self) -> bool {
        let is_behind = |want: &Want| want.kind != Collection::Stream && !self.is_first_for(want);
        !self.saw_wrong_type.get() && !self.wants.iter().any(is_behind)
    }

    /// Whether it may pop from these keys without a look. A line whose first has not found its key
    /// empty holds only others that have just come.
    pub fn may_try_at_once(&self, keys: Range<usize>) -> bool {
        let is_free = |want| self.is_first_for(want) || !self.lines().is_stalled(want);
        self.patience.is_none() || !self.has_waited() && self.wants[keys].iter().all(is_free)
    }

    /// Keeps newcomers from trying at once, in the lines that it leads.
    pub fn close_lines(&self) {
        let takes = |want: &&Want| matches!(want.kind, Collection::List | Collection::SortedSet);
        for want in self.wants.iter().filter(takes).filter(|_| self.is_in_line.get()) {
            self.lines().set_stalled(&self.arrival, want, true);
        }
    }

    /// Whether a newcomer must leave a stream's new entries to its group's line. One that moves
    /// may be passed, or it would never dissolve under a backlog.
    pub fn must_queue(&self, index: usize) -> bool {
        let want = &self.wants[index];
        self.patience.is_some()
            && want.kind != Collection::Stream
            && !self.is_first_for(want)
            && self.lines().is_stalled(want)
    }

    pub fn note_read(&self, index: usize, has_entries: bool) {
        if self.is_in_line.get() {
            self.lines().set_stalled(&self.arrival, &self.wants[index], !has_entries);
        }
    }

    /// Runs work that may be cancelled. Fails with the client's reply if its wait ends meanwhile.
    pub async fn patiently<T>(&self, work: impl Future<Output = T>) -> Result<T, Reply> {
        tokio::select! {
            biased;
            reply = self.end_of_patience() => Err(reply),
            outcome = work => Ok(outcome),
        }
    }

    /// Looks at the first `count` keys, [`Self::patiently`].
    pub async fn look_at_keys(&self, count: usize) -> Result<Vec<Availability>, Reply> {
        self.look_among(0..count).await
    }

    pub async fn look_among(&self, keys: Range<usize>) -> Result<Vec<Availability>, Reply> {
        self.close_lines();
        self.saw_wrong_type.set(false);
        let states = concurrently(self.wants[keys].iter().map(|want| self.look_at(want)));
        self.patiently(states.try_collect()).await?
    }

    async fn look_at(&self, want: &Want) -> Result<Availability, Reply> {
        let gateway = if self.has_waited() && self.should_track(want) {
            self.context.cluster().watches.add(&want.key, &self.watcher);
            self.tracking_gateway()
        } else {
            self.context.own_gateway()
        };
        let command = match want.kind {
            Collection::List => "LLEN",
            Collection::SortedSet => "ZCARD",
            Collection::Stream | Collection::GroupStream | Collection::ClaimedStream => "XLEN",
        };
        let query = Query::read(&[command.as_bytes(), &want.key]);
        let length = gateway.run(slot_of(&want.key), &query).await?;
        if length.is_error_of("WRONGTYPE") {
            self.saw_wrong_type.set(true);
            return Ok(Availability::WrongType(length));
        }
        let length = length.into_result()?.as_integer().unwrap_or(0) as usize;
        Ok(self.share_of(want, length))
    }

    /// A newcomer need not stand in line for a key that has enough for everyone: if it did, a
    /// line would never dissolve under a backlog, and consumers would take turns for good.
    fn share_of(&self, want: &Want, length: usize) -> Availability {
        let is_its_turn = !self.has_waited() || self.is_first_for(want);
        let has_some = match want.kind {
            // Only the read itself can tell.
            Collection::Stream => return Availability::Something,
            Collection::GroupStream | Collection::ClaimedStream => is_its_turn,
            _ if self.patience.is_none() => length > 0,
            _ => self.lines().reaches(&self.arrival, want, length),
        };
        match (has_some, is_its_turn) {
            (false, _) if length == 0 => Availability::Nothing,
            (false, _) => Availability::Owed,
            (true, true) => Availability::Something,
            (true, false) => {
                self.is_eager.set(true);
                Availability::Pending
            }
        }
    }

    /// An entry of a stream is for all of its plain readers, so they wake together.
    fn should_track(&self, want: &Want) -> bool {
        want.kind == Collection::Stream || self.is_first_for(want)
    }

    fn is_first_for(&self, want: &Want) -> bool {
        self.lines().reaches(&self.arrival, want, 1)
    }

    async fn time_to_poll(&self) {
        if self.is_eager.take() {
            return sleep(EAGER_POLL_PERIOD).await;
        }
        if !self.wants.iter().any(|want| self.is_first_for(want)) {
            return pending().await;
        }
        let period = match self.wants[0].kind {
            _ if self.tracking_gateway().tracking_refused() => UNTRACKED_POLL_PERIOD,
            Collection::ClaimedStream => UNTRACKED_POLL_PERIOD,
            Collection::GroupStream => GROUP_POLL_PERIOD,
            _ => POLL_PERIOD,
        };
        // One poll comes shortly before the timeout, so that a short wait misses nothing either.
        let last_poll = self.patience.and_then(|(timeout, _)| timeout.deadline);
        let last_poll = last_poll.and_then(|deadline| deadline.checked_sub(EAGER_POLL_PERIOD));
        let now = Instant::now();
        let last_poll = last_poll.filter(|last| *last > now && period < POLL_PERIOD);
        let spacing =
            if period == UNTRACKED_POLL_PERIOD { UNTRACKED_POLL_SPACING } else { POLL_SPACING };
        let spread = spacing.mul_f64(self.lines().count() as f64 * (0.5 + fastrand::f64()));
        let period = period.max(spread);
        sleep_until(last_poll.map_or(now + period, |last| last.min(now + period))).await;
    }

    /// However short its timeout, a command gets one whole attempt, unless that is held.
    async fn end_of_patience(&self) -> Reply {
        let Some((timeout, interrupt)) = &self.patience else { return pending().await };
        let cause = tokio::select! {
            biased;
            cause = interrupt.raised() => cause,
            () = timeout.overdue_by(Duration::ZERO), if self.has_waited() => Cause::Timeout,
            () = timeout.runs_out_in_hold() => return Timeout::did_not_run(self.context),
        };
        match cause {
            Cause::Error => Interrupt::UNBLOCKED,
            Cause::Timeout | Cause::ClientLeft | Cause::Switch => {
                Reply::null_array(self.context.protocol())
            }
        }
    }

    pub async fn without_stalling_others<T>(&self, attempt: impl Future<Output = T>) -> T {
        let mut attempt = pin!(attempt);
        if let Ok(outcome) = timeout(LONGEST_TURN, &mut attempt).await {
            return outcome;
        }
        if !self.is_in_line.get() {
            return attempt.await;
        }
        self.leave_lines();
        let outcome = attempt.await;
        self.join_lines();
        // It may have become the first of a line without being told.
        self.arrival.wakeup.notify_one();
        outcome
    }

    fn join_lines(&self) {
        self.is_in_line.set(true);
        self.wants.iter().for_each(|want| self.lines().join(&self.arrival, want));
    }

    fn leave_lines(&self) {
        self.is_in_line.set(false);
        self.wants.iter().for_each(|want| self.lines().leave(&self.arrival, want));
    }

    fn lines(&self) -> &Lines {
        &self.context.services().across.lines
    }

    fn tracking_gateway(&self) -> Rc<Gateway> {
        self.context.cluster().gateway(&Profile { tracking: true, ..Profile::own(Protocol::Resp3) })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.is_in_line.get() {
            self.leave_lines();
        }
        if self.has_waited() {
            for want in &self.wants {
                self.context.cluster().watches.remove(&want.key, &*self.watcher);
            }
            if self.spans_slots {
                self.context.services().across.waiters.dec();
            }
        }
    }
}

const WAKEUPS_PER_TURN: usize = 16;

thread_local! {
    /// A task is waking them whenever there are any.
    static DUE: RefCell<VecDeque<Arc<Notify>>> = RefCell::default();
}

/// Wakes waiters whose keys have changed, a few at a time, so that other clients get their turns.
struct KeyWatcher(Arc<Notify>);

impl Watcher for KeyWatcher {
    fn key_changed(&self, _key: &[u8]) {
        self.everything_changed();
    }

    fn everything_changed(&self) {
        DUE.with_borrow_mut(|due| {
            if due.is_empty() {
                spawn_local(wake_all());
            }
            due.push_back(self.0.clone());
        });
    }
}

async fn wake_all() {
    let wake_some = |due: &mut VecDeque<Arc<Notify>>| {
        due.drain(..due.len().min(WAKEUPS_PER_TURN)).for_each(|wakeup| wakeup.notify_one());
        !due.is_empty()
    };
    while DUE.with_borrow_mut(wake_some) {
        yield_now().await;
    }
}
