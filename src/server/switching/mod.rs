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

mod barrier;
mod known;
mod start;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use self::barrier::meet_others;
use self::known::{Known, RETRY_PAUSE, WATCHFUL};
use self::start::insist_on_record;
use super::sides::{Destination, Sides};
use crate::cluster::Identity;
use crate::execute::scripts::Handover;
use crate::fleet::{self, Answer, Board, Fleet, Home, Ledger, Phase, Problem, Record, Route};
use crate::keyspace::Coverage;

/// The time between two readings beside a follower.
const ATTENTIVE: Duration = Duration::from_millis(200);

pub struct Switching {
    sides: Sides,
    fleet: Arc<Fleet>,
    known: Known,
    /// The serial of the latest call, and where it leads if this proxy takes part.
    armed: (i64, Option<Destination>),
    scripts: Handover,
    /// The settings that the process was given name another home.
    is_led: bool,
    /// The atomic keys under which the present objections were raised.
    atomic: Coverage,
    follower: Option<String>,
    complaint: String,
}

impl Switching {
    pub fn new(sides: Sides) -> Self {
        let fleet = sides.services.fleet.clone();
        let known = Known::new(fleet.clone(), sides.server_dialer());
        let (armed, scripts, atomic, follower, complaint) = Default::default();
        Self { sides, fleet, known, armed, scripts, is_led: false, atomic, follower, complaint }
    }

    /// Runs on the control thread for the life of the process.
    pub async fn run(mut self) {
        self.start().await;
        let (discovery, mut began) = (self.fleet.discovery.clone(), Instant::now());
        let assurance = &discovery.assurance;
        let is_idle = self.known.record.serial == 0 && self.known.ledger.server.is_none();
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
                Ok(None) if self.is_led || self.known.ledger.server.is_some() => Some(WATCHFUL),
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
        insist_on_record(&mut self.sides, &mut self.known).await;
        let (own, decisions) = (self.sides.home.clone(), self.known.record.decisions.clone());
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
                insist_on_record(&mut self.sides, &mut self.known).await;
            }
        }
        self.obey().await;
        self.sides.clients.resume().await;
        self.fleet.knows_home.store(true, Relaxed);
    }

    /// Returns how soon to look again, if a follower asks for that.
    async fn look(&mut self) -> Result<Option<Duration>, Problem> {
        let board = self.known.read(&self.sides.home).await?;
        self.obey().await;
        let Some(board) = board else { return Ok(self.route().map(|_| ATTENTIVE)) };
        match self.attend(board).await {
            // The record has been read all the same.
            Err(Problem::Unavailable(_)) => Ok(Some(RETRY_PAUSE)),
            pause => pause,
        }
    }

    fn route(&self) -> Option<&Route> {
        self.known.record.decisions.following.as_ref().filter(|it| it.from == self.sides.home)
    }

    /// Does what the newest record asks of this proxy.
    async fn obey(&mut self) {
        let (discovery, clients) = (self.fleet.discovery.clone(), self.sides.clients.clone());
        let (assurance, mut has_paused) = (&discovery.assurance, false);
        let mut is_in_touch = assurance.holds_at(Instant::now());
        loop {
            assurance.set_wary(self.route().is_some() || self.sides.home.server().is_some());
            let home = self.known.record.decisions.resolve(&self.sides.home).clone();
            let is_awaited = is_in_touch || self.armed.0 == self.known.record.serial;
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
            } else if self.known.record.phase == Phase::Final || self.route().is_none() {
                break;
            } else if self.known.record.phase == Phase::Preparing && is_awaited {
                self.take_part().await;
                has_paused = true;
            } else {
                // The follower may not know of this proxy, so it must not finish its requests.
                let cause = format!("proxy {} was out of touch; try again", Identity::own().id);
                let outcome = self.settle(&self.known.record.aborted(cause)).await;
                self.known.learn(outcome);
                self.disarm();
            }
            is_in_touch = false;
        }
        if has_paused {
            clients.resume().await;
        }
        self.rehearse_what_is_to_come();
    }

    /// What other settings would have refused is then no obstacle to a switch.
    fn rehearse_what_is_to_come(&mut self) {
        let atomic = self.sides.settings().in_force.atomic.agreed.clone();
        if std::mem::replace(&mut self.atomic, atomic) != self.atomic {
            self.sides.services.objections.forget();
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
        let now = if board.notice.is_some() { self.known.ledger.first.now().await? } else { 0 };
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
        let Some(serial) = notice.call.filter(|serial| *serial > self.known.record.serial) else {
            self.disarm();
            return Ok(Some(ATTENTIVE));
        };
        if serial != self.armed.0 {
            let answer = self.arm(serial).await.unwrap_or_else(Answer::Objects);
            self.known.answer(serial, answer).await.inspect_err(|_| self.armed.0 = 0)?;
        }
        Ok(Some(self.known.quick()))
    }

    /// Does beforehand what would lengthen the pause.
    async fn arm(&mut self, serial: i64) -> Result<Answer, String> {
        (self.armed, self.scripts) = ((serial, None), Handover::default());
        let Some(route) = self.route().cloned() else { return Ok(Answer::Aside) };
        let destination = self.sides.reach(&route.to).await?;
        self.known.ledger.set_server(destination.server_dialer().or(self.sides.server_dialer()));
        self.armed.1 = Some(destination);
        self.save_scripts()
            .await
            .map_err(|problem| format!("its scripts cannot be saved: {problem}"))?;
        Ok(Answer::Armed(self.sides.services.objections.recent()))
    }

    /// Lets go of the destination.
    fn disarm(&mut self) {
        if self.armed.1.take().is_some() || self.sides.home.server().is_none() {
            self.known.ledger.set_server(self.sides.server_dialer());
        }
    }

    async fn save_scripts(&mut self) -> Result<(), Problem> {
        let saves = self.scripts.saves(&self.sides.services.scripts);
        for some in saves.chunks(16) {
            self.known.ledger.first.call(some).await?;
        }
        Ok(())
    }

    /// Takes the clients through an attempt, and leaves them paused.
    async fn take_part(&mut self) {
        let (attempt, id) = (self.known.record.clone(), &Identity::own().id);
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
            self.known
                .answer(attempt.serial, Answer::Paused)
                .await
                .map_err(|problem| problem.to_string())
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
            match tokio::time::timeout_at(deadline, Ledger::read_at(&self.known.ledger.first)).await
            {
                Ok(Ok(record)) if record.age() != (attempt.serial, 0) => break,
                Ok(Ok(_)) => last_undecided = asked,
                _ => {}
            }
            sleep(self.known.quick()).await;
        }
        let outcome = self.settle(&wish).await;
        self.known.learn(outcome);
        let home = self.known.record.decisions.resolve(&self.sides.home).clone();
        if home == self.sides.home {
            tracing::info!("the switch was called off: {}", self.known.record.cause);
            return self.disarm();
        }
        // The follower commits without this proxy only if it does not know of it.
        self.fleet.discovery.assurance.set_outdated(problem.is_err());
        clients.pause().await;
        self.change_to(&home).await;
        tracing::info!("switched to {home}");
        if !meet_others(&self.known, attempt.serial, last_undecided, deadline).await {
            clients.disconnect_subscribers().await;
        }
    }

    async fn settle(&mut self, wish: &Record) -> Record {
        loop {
            // Without the standalone end, a lost record could be taken for an aborted one.
            if self.known.ledger.server.is_none()
                && let Some(route) = self.route().filter(|it| it.server().is_some())
            {
                let url = route.server().and_then(|it| it.url());
                let settings = url.map(|url| self.sides.settings().for_server(&url));
                self.known.ledger.set_server(
                    settings.and_then(|it| crate::cluster::Dialer::new(it).ok()).map(Arc::new),
                );
            }
            match self.known.ledger.settle(wish).await {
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
        self.sides.change_to(destination, self.known.record.decisions.renamings).await;
        self.known.ledger.set_server(self.sides.server_dialer());
        self.is_led = true;
        let (fleet, settings) = (self.fleet.clone(), self.sides.settings());
        tokio::task::spawn_local(async move { fleet.announce(&settings).await });
    }
}
