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

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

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
/// How long a proxy that has switched waits for the others to subscribe anew.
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
        let discovery = self.fleet.discovery.clone();
        let (routine, mut pause) = (|it: &Fleet| fleet::period(it), Duration::ZERO);
        if self.known.serial == 0 && self.ledger.server.is_none() {
            pause = routine(&self.fleet);
        }
        loop {
            discovery.assurance.give((2 * pause).max(fleet::TERM));
            let _ = timeout(pause, discovery.assurance.wanted()).await;
            self.sides.follow_reload();
            pause = match self.look().await {
                Ok(Some(pause)) => pause,
                Ok(None) if self.is_led || self.ledger.server.is_some() => WATCHFUL,
                Ok(None) | Err(Problem::Denied(_)) => routine(&self.fleet),
                Err(_) => {
                    discovery.assurance.give(RETRY_PAUSE);
                    let _ = timeout(
                        routine(&self.fleet).min(fleet::TERM),
                        discovery.assurance.wanted(),
                    )
                    .await;
                    Duration::ZERO
                }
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
        let began = Instant::now();
        loop {
            match self.read_at_start(began).await {
                Err(Problem::Unavailable(_)) => sleep(QUICK * 4).await,
                Err(unreadable @ Problem::Unreadable) => {
                    self.complain(format!("this proxy cannot serve: {unreadable}"));
                    sleep(WATCHFUL).await;
                }
                Ok(()) | Err(Problem::Denied(_)) => break,
            }
        }
        let (own, decisions) = (self.sides.home.clone(), self.known.decisions.clone());
        self.sides.edit_settings(|it| it.in_force.renamings = decisions.renamings);
        let home = decisions.resolve_at_start(&own);
        if *home != own {
            tracing::warn!(
                "this proxy serves from {home}, as `slotmux switch` has recorded, although its \
                 settings name {own}; {}",
                if decisions.resolve(&own) == home {
                    "update them"
                } else {
                    "they apply after the switch"
                }
            );
            self.change_to(home).await;
        }
        if self.is_called(&self.known) {
            self.take_part().await;
        }
        self.sides.clients.resume().await;
        self.fleet.knows_home.store(true, Relaxed);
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

    async fn read_board(&self) -> Result<Board, Problem> {
        let mut first = std::pin::pin!(self.ledger.first.board());
        let second =
            async { Ok(Board { record: self.ledger.read_second().await?, ..Board::default() }) };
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
        let (board, of_server) = match &self.ledger.server {
            Some(server) => {
                let of_server = timeout(HEAD_START * 2, Ledger::read_at(server));
                let (board, record) =
                    tokio::join!(timeout(HEAD_START * 3, self.read_board()), of_server);
                (board, record.ok().and_then(Result::ok))
            }
            None => (Ok(self.read_board().await), None),
        };
        let board = board.unwrap_or(Err(Problem::Unavailable(String::new())));
        let (board, problem) = match board {
            Ok(board) => (Some(board), None),
            Err(problem) => (None, Some(problem).filter(|_| of_server.is_none())),
        };
        let mut is_lost = board.as_ref().is_some_and(|it| self.learn(it.record.clone()));
        // Nothing is written to a source before the first attempt to leave it.
        is_lost |= of_server.is_some_and(|it| self.learn(it))
            && self.known.decisions.home.as_ref() == Some(&self.sides.home);
        if is_lost && self.known.phase == Phase::Final {
            self.write_back().await;
        }
        self.obey().await;
        problem.map_or(Ok(()), Err)?;
        let Some(board) = board else { return Ok(None) };
        self.attend(board).await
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

    fn is_called(&self, record: &Record) -> bool {
        record.phase != Phase::Final && self.route().is_some()
    }

    /// Does what the newest record asks of this proxy.
    async fn obey(&mut self) {
        let home = self.known.decisions.resolve(&self.sides.home).clone();
        if home != self.sides.home {
            tracing::warn!("the other proxies switched to {home} while this one was out of touch");
            self.fleet.discovery.assurance.set_outdated(true);
            self.sides.clients.pause().await;
            self.change_to(&home).await;
            self.sides.clients.disconnect_subscribers().await;
            self.sides.clients.resume().await;
        }
        if self.is_called(&self.known) {
            self.take_part().await;
            self.sides.clients.resume().await;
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
        self.fleet.discovery.assurance.give(max_pause + fleet::TERM);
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
            self.ledger.set_server(self.sides.server_dialer());
            return self.armed.1 = None;
        }
        // The follower commits without this proxy only if it does not know of it.
        self.fleet.discovery.assurance.set_outdated(problem.is_err());
        clients.pause().await;
        self.change_to(&home).await;
        tracing::info!("switched to {home}");
        if !self.meet_others(attempt.serial, last_undecided).await {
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
    async fn meet_others(&self, serial: i64, last_undecided: Instant) -> bool {
        let (is_early, deadline) = (last_undecided.elapsed() < BARRIER, Instant::now() + BARRIER);
        let meeting = async {
            let mut is_in_time = None;
            self.answer(serial, Answer::Switched).await.ok()?;
            loop {
                let answers = self.ledger.first.answers(serial).await.ok()?;
                let any = |wanted| answers.values().any(|it| *it == wanted);
                let is_in_time = *is_in_time.get_or_insert(!any(Answer::Impatient));
                if Instant::now() >= deadline {
                    self.answer(serial, Answer::Impatient).await.ok()?;
                } else if any(Answer::Paused) && !any(Answer::Impatient) {
                    sleep(self.quick()).await;
                    continue;
                }
                return Some(is_in_time);
            }
        };
        match timeout(2 * BARRIER, meeting).await {
            Ok(Some(is_in_time)) => is_early || is_in_time,
            _ => {
                tokio::time::sleep_until(deadline).await;
                is_early
            }
        }
    }
}
