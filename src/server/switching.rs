//! A proxy's part in switches: it reads their record, pauses when asked, and follows the outcome.
//!
//! ```text
//!            call                preparing                 committed
//!  serving ───────► Armed ────────────────► Paused ─────────────────► Switched ─► serving
//!     ▲                                       │ aborted, by anyone
//!     └───────────────────────────────────────┘
//! ```
//!
//! Once it has said that it is paused, it serves again only when it knows the outcome.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::{Instant, sleep, timeout};

use super::sides::{Destination, Sides};
use crate::cluster::Identity;
use crate::execute::scripts::Handover;
use crate::fleet::{self, Answer, Board, Fleet, Home, Ledger, Phase, Problem, Record, Route};

/// The time between two readings: in an attempt, beside a follower, and with outdated settings.
const QUICK: Duration = Duration::from_millis(5);
const ATTENTIVE: Duration = Duration::from_millis(200);
const WATCHFUL: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long the first slot is waited for before the second is asked too.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long the cluster or the standalone server is waited for when the other has answered.
const STRAGGLER: Duration = Duration::from_millis(600);
/// A proxy that has switched waits for the others to subscribe anew: within `--max-pause`, or so long.
const BARRIER: Duration = Duration::from_secs(1);
/// How long a proxy with a source waits for the cluster at its start.
const START_PATIENCE: Duration = Duration::from_secs(3);

pub struct Switching {
    sides: Sides,
    fleet: Arc<Fleet>,
    ledger: Ledger,
    /// The newest record that has been read.
    known: Record,
    /// The serial of the latest call, and where it leads if this proxy takes part.
    armed: (i64, Option<Destination>),
    scripts: Handover,
    /// The settings that the process was given name another home.
    is_led: bool,
    follower: Option<String>,
    complaint: String,
}

impl Switching {
    pub fn new(sides: Sides) -> Self {
        let fleet = sides.services.fleet.clone();
        let mut ledger = Ledger::new(fleet.records.clone());
        ledger.set_server(sides.server_dialer());
        let (known, armed, scripts, follower, complaint) = Default::default();
        Self { sides, fleet, ledger, known, armed, scripts, is_led: false, follower, complaint }
    }

    /// Runs on the control thread for the life of the process.
    pub async fn run(mut self) {
        self.start().await;
        let (discovery, mut began) = (self.fleet.discovery.clone(), Instant::now());
        let assurance = &discovery.assurance;
        let is_idle = self.known.serial == 0 && self.ledger.server.is_none();
        let mut next = Some(if is_idle { fleet::period(&self.fleet) } else { Duration::ZERO });
        loop {
            let routine = fleet::period(&self.fleet);
            match next {
                Some(pause) => assurance.give(began, (2 * pause).max(fleet::TERM)),
                None if assurance.is_wary() => sleep(RETRY_PAUSE).await,
                None => assurance.give(Instant::now(), RETRY_PAUSE),
            }
            let retry = if assurance.is_wary() { RETRY_PAUSE } else { routine.min(fleet::TERM) };
            let _ = timeout(next.unwrap_or(retry), assurance.wanted()).await;
            self.sides.follow_reload();
            began = Instant::now();
            next = match self.look().await {
                Ok(Some(pause)) => Some(pause),
                Ok(None) if self.is_led || self.ledger.server.is_some() => Some(WATCHFUL),
                Ok(None) | Err(Problem::Denied(_)) => Some(routine),
                Err(_) => None,
            };
        }
    }

    fn complain(&mut self, text: String) {
        if self.complaint != text {
            tracing::warn!("{text}");
            self.complaint = text;
        }
    }

    /// Clients are held until this returns.
    async fn start(&mut self) {
        self.insist_on_record().await;
        let (own, decisions) = (self.sides.home.clone(), self.known.decisions.clone());
        self.sides.edit_settings(|it| it.in_force.renamings = decisions.renamings);
        let home = decisions.resolve_at_start(&own);
        if *home != own {
            tracing::warn!(
                "this proxy serves from {home}, as `slotmux switch` has recorded, although its \
                 settings name {own}; {}",
                match decisions.following.as_ref().is_some_and(|route| route.to == own) {
                    true => "they apply after the switch",
                    false => "update them",
                }
            );
            self.change_to(home).await;
            // The server that was left knows nothing of later switches.
            if own.server().is_some() && home.layout().is_some() {
                self.insist_on_record().await;
            }
        }
        self.obey().await;
        self.sides.clients.resume().await;
        self.fleet.knows_home.store(true, Relaxed);
    }

    async fn insist_on_record(&mut self) {
        let began = Instant::now();
        loop {
            match self.read_at_start(began).await {
                Err(Problem::Unavailable(_)) => sleep(QUICK * 4).await,
                Err(unreadable @ Problem::Unreadable) => {
                    self.complain(format!("this proxy cannot serve: {unreadable}"));
                    sleep(WATCHFUL).await;
                }
                Ok(()) | Err(Problem::Denied(_)) => return,
            }
        }
    }

    async fn read_at_start(&mut self, began: Instant) -> Result<(), Problem> {
        let (view, settings) = (self.sides.cluster().view(), self.sides.settings());
        let was_asked = self.sides.cluster().has_refreshed() && view.problem.is_some();
        let of_cluster = async {
            if view.topology.ranges.is_empty() {
                return Err(Problem::Unavailable(String::new()));
            }
            // A follower writes and then lists the members, so one of the two sees the other.
            self.fleet.announce(&settings).await;
            self.ledger.read_cluster().await
        };
        let Some(server) = &self.ledger.server else {
            return of_cluster.await.map(|record| _ = self.learn(record));
        };
        let of_server =
            async { Ok::<_, Problem>((Ledger::read_at(server).await?, server.run_id().await?)) };
        let (of_cluster, of_server) =
            tokio::join!(timeout(START_PATIENCE, of_cluster), timeout(START_PATIENCE, of_server));
        let is_patient = began.elapsed() < START_PATIENCE && !was_asked;
        let has_cluster = match of_cluster {
            Ok(Ok(record)) => Some(self.learn(record)).is_some(),
            Ok(Err(Problem::Unreadable)) => return Err(Problem::Unreadable),
            Ok(Err(Problem::Denied(_))) => true,
            _ => false,
        };
        match of_server {
            Ok(Ok((record, run_id))) if has_cluster || !is_patient => {
                self.learn_of_server(record, run_id);
                Ok(())
            }
            Ok(Err(Problem::Denied(_))) if has_cluster => Ok(()),
            _ if has_cluster && self.known.decisions.former.contains(&self.sides.home) => Ok(()),
            Ok(Err(problem)) => Err(problem),
            _ => Err(Problem::Unavailable(String::new())),
        }
    }

    /// A server that has the record of a switch to the cluster is the one that was left, under
    /// whichever address and since whichever restart.
    fn learn_of_server(&mut self, record: Record, run_id: String) {
        let decisions = &record.decisions;
        let is_left = decisions.home.as_ref().is_some_and(|home| home.layout().is_some())
            && decisions.following.as_ref().is_none_or(|it| it.from.server().is_none());
        let left = decisions.former.iter().rfind(|it| is_left && it.server().is_some());
        match (left, &mut self.sides.home) {
            (Some(left), home) => *home = left.clone(),
            (None, Home::Server(server)) => server.run_id = run_id,
            _ => {}
        }
        self.learn(record);
    }

    /// Returns whether the place that held it is behind.
    fn learn(&mut self, record: Record) -> bool {
        let is_behind = record.age() < self.known.age();
        if !is_behind {
            self.fleet.has_record.store(record.serial > 0, Relaxed);
            self.known = record;
        }
        is_behind
    }

    /// The record, with the rest of the board unless only the second slot has answered.
    async fn read_board(&self) -> Result<(Record, Option<Board>), Problem> {
        let mut first =
            pin!(async { self.ledger.first.board().await.map(|it| (it.record.clone(), Some(it))) });
        let second = async { Ok((self.ledger.read_second().await?, None)) };
        match timeout(HEAD_START, &mut first).await {
            Ok(Err(Problem::Unavailable(_))) => second.await,
            Ok(board) => board,
            Err(_) => tokio::select! {
                board = first => board,
                Ok::<_, Problem>(board) = second => Ok(board),
            },
        }
    }

    /// Returns how soon to look again, if a follower asks for that.
    async fn look(&mut self) -> Result<Option<Duration>, Problem> {
        let (of_cluster, of_server) = match &self.ledger.server {
            Some(server) => either_or_both(self.read_board(), Ledger::read_at(server)).await,
            None => (self.read_board().await, Err(Problem::Unavailable(String::new()))),
        };
        let (of_cluster, board) = match (of_cluster, &of_server) {
            (Ok((record, board)), _) => (Some(record), board),
            (Err(_), Ok(_)) if self.sides.home.server().is_some() => (None, None),
            (Err(_), Err(denial @ Problem::Denied(_))) => return Err(denial.clone()),
            (Err(problem), _) => return Err(problem),
        };
        let mut is_lost = of_cluster.is_some_and(|it| self.learn(it));
        // Nothing is written to a source before the first attempt to leave it.
        is_lost |= of_server.is_ok_and(|it| self.learn(it))
            && self.known.decisions.home.as_ref() == Some(&self.sides.home);
        if is_lost && self.known.phase == Phase::Final {
            self.write_back().await;
        }
        self.obey().await;
        let Some(board) = board else { return Ok(self.route().map(|_| ATTENTIVE)) };
        match self.attend(board).await {
            // The record has been read all the same.
            Err(Problem::Unavailable(_)) => Ok(Some(RETRY_PAUSE)),
            pause => pause,
        }
    }

    async fn write_back(&mut self) {
        let is_home = self.known.decisions.home.as_ref() == Some(&self.sides.home);
        let server = self.ledger.server.take_if(|_| !is_home);
        self.ledger.restore(&self.known).await;
        self.ledger.server = self.ledger.server.take().or(server);
    }

    fn route(&self) -> Option<&Route> {
        self.known.decisions.following.as_ref().filter(|it| it.from == self.sides.home)
    }

    /// Does what the newest record asks of this proxy.
    async fn obey(&mut self) {
        let (discovery, clients) = (self.fleet.discovery.clone(), self.sides.clients.clone());
        let (assurance, mut has_paused) = (&discovery.assurance, false);
        let mut is_in_touch = assurance.holds_at(Instant::now());
        loop {
            assurance.set_wary(self.route().is_some() || self.sides.home.server().is_some());
            let home = self.known.decisions.resolve(&self.sides.home).clone();
            let is_awaited = is_in_touch || self.armed.0 == self.known.serial;
            if home != self.sides.home {
                tracing::warn!(
                    "the other proxies switched to {home} while this one was out of touch"
                );
                assurance.set_outdated(true);
                assurance.suspend();
                clients.pause().await;
                self.change_to(&home).await;
                clients.disconnect_subscribers().await;
                has_paused = true;
            } else if self.known.phase == Phase::Final || self.route().is_none() {
                break;
            } else if self.known.phase == Phase::Preparing && is_awaited {
                self.take_part().await;
                has_paused = true;
            } else {
                // The follower may not know of this proxy, so it must not finish its requests.
                let cause = format!("proxy {} was out of touch; try again", Identity::own().id);
                let outcome = self.settle(&self.known.aborted(cause)).await;
                self.learn(outcome);
                self.disarm();
            }
            is_in_touch = false;
        }
        if has_paused {
            clients.resume().await;
        }
        let upcoming = self.route().and_then(|route| route.to.layout().cloned());
        if upcoming != self.sides.settings().in_force.upcoming {
            let own = self.sides.server_dialer().map(|_| self.sides.settings().keyspace.layout());
            if upcoming.is_some() && upcoming != own {
                self.sides.services.objections.forget();
            }
            self.sides.edit_settings(|settings| settings.in_force.upcoming = upcoming);
        }
    }

    /// Shows the follower's progress, and answers its call.
    async fn attend(&mut self, board: Board) -> Result<Option<Duration>, Problem> {
        let now = if board.notice.is_some() { self.ledger.first.now().await? } else { 0 };
        let notice = board.notice.filter(|notice| notice.until > now);
        *self.fleet.follower.lock() = notice.as_ref().map(|notice| notice.progress.clone());
        let id = notice.as_ref().map(|notice| notice.id.clone());
        // A server keeps all that it has to tell a frozen follower, and evicts keys for it.
        if let Some(silent) = std::mem::replace(&mut self.follower, id).filter(|_| notice.is_none())
        {
            let discovery = self.fleet.discovery.clone();
            tokio::task::spawn_local(
                async move { fleet::end_subscribers(&discovery, &silent).await },
            );
        }
        let Some(notice) = notice else {
            return Ok(self.route().map(|_| WATCHFUL));
        };
        let Some(serial) = notice.call.filter(|serial| *serial > self.known.serial) else {
            self.disarm();
            return Ok(Some(ATTENTIVE));
        };
        if serial != self.armed.0 {
            let answer = self.arm(serial).await.unwrap_or_else(Answer::Objects);
            self.answer(serial, answer).await.inspect_err(|_| self.armed.0 = 0)?;
        }
        Ok(Some(self.quick()))
    }

    /// A large fleet must not flood the master of the record.
    fn quick(&self) -> Duration {
        QUICK + Duration::from_micros(50) * self.fleet.size() as u32
    }

    async fn answer(&self, serial: i64, answer: Answer) -> Result<(), Problem> {
        self.ledger.first.answer(serial, &Identity::own().id, &answer).await
    }

    /// Does beforehand what would lengthen the pause.
    async fn arm(&mut self, serial: i64) -> Result<Answer, String> {
        (self.armed, self.scripts) = ((serial, None), Handover::default());
        let Some(route) = self.route().cloned() else { return Ok(Answer::Aside) };
        let destination = self.sides.reach(&route.to).await?;
        self.ledger.set_server(destination.server_dialer().or(self.sides.server_dialer()));
        self.armed.1 = Some(destination);
        self.save_scripts()
            .await
            .map_err(|problem| format!("its scripts cannot be saved: {problem}"))?;
        Ok(Answer::Armed(self.sides.services.objections.recent()))
    }

    /// Lets go of the destination.
    fn disarm(&mut self) {
        if self.armed.1.take().is_some() || self.sides.home.server().is_none() {
            self.ledger.set_server(self.sides.server_dialer());
        }
    }

    async fn save_scripts(&mut self) -> Result<(), Problem> {
        let saves = self.scripts.saves(&self.sides.services.scripts);
        for some in saves.chunks(16) {
            self.ledger.first.call(some).await?;
        }
        Ok(())
    }

    /// Takes the clients through an attempt, and leaves them paused.
    async fn take_part(&mut self) {
        let (attempt, id) = (self.known.clone(), &Identity::own().id);
        let (mut last_undecided, max_pause) =
            (Instant::now(), Duration::from_millis(attempt.max_pause_ms));
        let deadline = last_undecided + max_pause;
        // Requests under way may need a new connection.
        self.fleet.discovery.assurance.suspend();
        let clients = self.sides.clients.clone();
        let pausing = async {
            if self.armed.0 != attempt.serial || self.armed.1.is_none() {
                self.arm(attempt.serial).await?;
            }
            clients.pause().await;
            self.save_scripts().await.map_err(|problem| problem.to_string())?;
            self.answer(attempt.serial, Answer::Paused).await.map_err(|problem| problem.to_string())
        };
        let problem = timeout(max_pause, pausing).await.unwrap_or(Err(
            "its requests did not end within --max-pause; a client may not be reading its replies"
                .into(),
        ));
        let mut wish = attempt.aborted("the follower did not finish within --max-pause");
        if let Err(problem) = &problem {
            wish = attempt.aborted(format!("proxy {id} could not pause: {problem}"));
        }
        while problem.is_ok() && Instant::now() < deadline {
            let asked = Instant::now();
            match tokio::time::timeout_at(deadline, Ledger::read_at(&self.ledger.first)).await {
                Ok(Ok(record)) if record.age() != (attempt.serial, 0) => break,
                Ok(Ok(_)) => last_undecided = asked,
                _ => {}
            }
            sleep(self.quick()).await;
        }
        let outcome = self.settle(&wish).await;
        self.learn(outcome);
        let home = self.known.decisions.resolve(&self.sides.home).clone();
        if home == self.sides.home {
            tracing::info!("the switch was called off: {}", self.known.cause);
            return self.disarm();
        }
        // The follower commits without this proxy only if it does not know of it.
        self.fleet.discovery.assurance.set_outdated(problem.is_err());
        clients.pause().await;
        self.change_to(&home).await;
        tracing::info!("switched to {home}");
        if !self.meet_others(attempt.serial, last_undecided, deadline).await {
            clients.disconnect_subscribers().await;
        }
    }

    async fn settle(&mut self, wish: &Record) -> Record {
        loop {
            // Without the standalone end, a lost record could be taken for an aborted one.
            if self.ledger.server.is_none()
                && let Some(route) = self.route().filter(|it| it.server().is_some())
            {
                let url = route.server().and_then(|it| it.url());
                let settings = url.map(|url| self.sides.settings().for_server(&url));
                self.ledger.set_server(
                    settings.and_then(|it| crate::cluster::Dialer::new(it).ok()).map(Arc::new),
                );
            }
            match self.ledger.settle(wish).await {
                Ok(outcome) => return outcome,
                Err(problem) => self.complain(format!(
                    "clients are held until the outcome of a switch is known: {problem}"
                )),
            }
            self.sides.cluster().refresh_urgently();
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn change_to(&mut self, home: &Home) {
        let mut destination = self.armed.1.take().filter(|it| it.home == *home);
        while destination.is_none() {
            match self.sides.reach(home).await {
                Ok(reached) => destination = Some(reached),
                Err(problem) => {
                    self.complain(format!("clients are held until {home} is reached: {problem}"));
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
        let Some(destination) = destination else { return };
        self.sides.change_to(destination, self.known.decisions.renamings).await;
        self.ledger.set_server(self.sides.server_dialer());
        self.is_led = true;
        let (fleet, settings) = (self.fleet.clone(), self.sides.settings());
        tokio::task::spawn_local(async move { fleet.announce(&settings).await });
    }

    /// Waits until all proxies hear the new side. Returns false if one may have published before this
    /// one did. None gives up sooner than [`BARRIER`] after the attempt was `last_undecided`.
    async fn meet_others(&self, serial: i64, last_undecided: Instant, deadline: Instant) -> bool {
        let is_early = last_undecided.elapsed() < BARRIER;
        let (deadline, mut is_in_time) = (deadline.max(Instant::now() + BARRIER), None);
        let mut meet = async || {
            self.answer(serial, Answer::Switched).await?;
            loop {
                let answers = self.ledger.first.answers(serial).await?;
                let any = |wanted| answers.values().any(|it| *it == wanted);
                is_in_time.get_or_insert(!any(Answer::Impatient));
                if !any(Answer::Paused) || any(Answer::Impatient) {
                    return Ok(());
                } else if Instant::now() >= deadline {
                    return self.answer(serial, Answer::Impatient).await;
                }
                sleep(self.quick()).await;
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
}

/// Waits for both, but not for long once one has succeeded.
async fn either_or_both<A, B>(
    one: impl Future<Output = Result<A, Problem>>,
    other: impl Future<Output = Result<B, Problem>>,
) -> (Result<A, Problem>, Result<B, Problem>) {
    async fn late<T>(
        is_needed: bool,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let patience = if is_needed { Duration::MAX } else { STRAGGLER };
        timeout(patience, work).await.unwrap_or(Err(Problem::Unavailable(String::new())))
    }
    match select(pin!(one), pin!(other)).await {
        Either::Left((one, other)) => {
            let other = late(one.is_err(), other).await;
            (one, other)
        }
        Either::Right((other, one)) => (late(other.is_err(), one).await, other),
    }
}
