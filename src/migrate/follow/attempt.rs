//! The follower's side of one attempt to switch.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::super::error::Error;
use super::company::Company;
use super::end::End;
use super::session::Session;
use crate::cluster::{Query, info_field, is_denial};
use crate::config::AuthMode;
use crate::execute::scripts::Handover;
use crate::execute::{atomic, has_unfinished_moves};
use crate::fleet::{self, Answer, Home, Ledger, Phase, Record, Request};
use crate::keyspace::own_key;

/// An idle proxy looks for a follower every ten seconds.
const CALL_PATIENCE: Duration = Duration::from_secs(13);
/// How long a client that has just written gets to show that it has stopped.
const WRITER_PATIENCE: Duration = Duration::from_millis(3200);
const CALM: Duration = Duration::from_millis(1200);
/// How long the origin is watched for writers that the proxies do not hold.
const WATCH: Duration = Duration::from_millis(50);
/// A proxy clears up after a move or a transaction when its client has the reply.
const CLEARING_PATIENCE: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(2);

fn call_off<T>(why: impl Into<String>) -> Result<T, Error> {
    Err(Error::Refused(why.into()))
}

pub struct Attempt<'a> {
    session: &'a mut Session,
    request: &'a Request,
    record: Record,
    scripts: Handover,
}

impl<'a> Attempt<'a> {
    pub async fn new(session: &'a mut Session, request: &'a Request) -> Result<Self, Error> {
        let now = session.ledger.first.now().await?;
        let mut record = session.record.borrow().next(now, Phase::Preparing);
        record.max_pause_ms = request.max_pause_ms;
        Ok(Self { session, request, record, scripts: Handover::default() })
    }

    /// Returns the final record, and for how long clients were paused. Before the pause it can fail,
    /// or give `None` if the request has lapsed or the copy must be compared again.
    pub async fn run(&mut self) -> Result<Option<(Record, Duration)>, Error> {
        self.check_left_out()?;
        self.wait_for_writers_to_stop().await?;
        self.session.notice.borrow_mut().call = Some(self.record.serial);
        if !self.call_proxies().await? {
            return Ok(None);
        }
        self.load_scripts().await?;
        self.session.follower.catch_up().await?;
        self.session.follower.catch_up().await?;
        if !self.session.follower.is_compared() || !self.session.is_requested(&self.request.id) {
            return Ok(None);
        }
        let (began, max_pause) = (Instant::now(), Duration::from_millis(self.request.max_pause_ms));
        let mut stage = String::new();
        let wish = match timeout(max_pause, self.in_pause(&mut stage)).await {
            Ok(Ok(())) => self.record.committed(),
            Ok(Err(why)) => self.record.aborted(why.to_string()),
            Err(_) => self.record.aborted(format!("--max-pause passed while {stage}")),
        };
        Ok(Some((settle(&self.session.ledger, &wish).await, began.elapsed())))
    }

    fn check_left_out(&self) -> Result<(), Error> {
        let (follower, force) = (&self.session.follower, self.request.force);
        let is_remap = self.session.route.server().is_none();
        match follower.left_out() {
            Some((report, true)) => call_off(format!(
                "the destination already had keys with other values; delete them there, or run the \
                 follower with --replace\n{report}"
            )),
            // Their old names would be deleted.
            Some((report, _)) if is_remap => {
                call_off(format!("some keys cannot be moved\n{report}"))
            }
            Some((report, _)) if !force => call_off(format!(
                "some keys cannot be copied; --force switches without them\n{report}"
            )),
            _ => match follower.function_problems.first().filter(|_| !force) {
                Some(problem) => call_off(format!("{problem}; --force switches without it")),
                None => Ok(()),
            },
        }
    }

    async fn keep_up_for(&mut self, span: Duration) -> Result<(), Error> {
        let end = Instant::now() + span;
        while self.session.follower.step().await? && Instant::now() < end {}
        sleep_until(end).await;
        Ok(())
    }

    /// A client that writes now and then would not be noticed within the pause.
    async fn wait_for_writers_to_stop(&mut self) -> Result<(), Error> {
        let (began, origin) = (Instant::now(), self.session.follower.copier.origin.clone());
        let mut calm_since = began;
        loop {
            let company = Company::of(&origin).await?;
            if company.is_unknown && !self.request.force {
                return call_off(format!(
                    "{} denies CLIENT LIST, so a frozen proxy or a client that bypasses the proxies \
                     could go on writing there unseen; allow it, or rule that out and add --force",
                    origin.home
                ));
            }
            match company.writer {
                Some(writer) if began.elapsed() > WRITER_PATIENCE => {
                    return call_off(format!(
                        "a client at {writer} still writes to {} directly; point it at a proxy",
                        origin.home
                    ));
                }
                Some(_) => calm_since = Instant::now(),
                None if !company.has_busy_client || calm_since.elapsed() > CALM => return Ok(()),
                None => {}
            }
            self.keep_up_for(Duration::from_millis(50)).await?;
        }
    }

    /// The answers so far, and a proxy whose answer is not `is_enough`.
    async fn roll_call(
        &self,
        is_enough: impl Fn(&Answer) -> bool,
    ) -> Result<(HashMap<String, Answer>, Option<String>), Error> {
        let (records, route) = (&self.session.ledger.first, &self.session.route);
        let members = async { Ok::<_, Error>(fleet::living(records).await?) };
        let (members, company) =
            tokio::try_join!(members, Company::of(&self.session.follower.copier.origin))?;
        let answers = records.answers(self.record.serial).await?;
        if let Some(address) = company.older_proxy {
            return call_off(format!("the proxy at {address} is too old to switch; upgrade it"));
        }
        // One that has answered counts on being waited for, even if it is cut off since.
        let armed = answers.iter().filter(|it| matches!(it.1, Answer::Armed(_))).map(|it| it.0);
        let ids = members.iter().map(|it| &it.id).chain(&company.proxies).chain(armed);
        let ids = BTreeSet::from_iter(ids);
        let mut missing = None;
        for id in ids {
            let member = members.iter().find(|it| it.id == *id);
            let proxy = member
                .map_or(format!("proxy {id}, which is not in the fleet's list,"), |it| {
                    format!("proxy {id} on {:?}", it.host)
                });
            let serves_cluster = member.is_none_or(|it| !matches!(it.home, Some(Home::Server(_))));
            let is_concerned = match &route.from {
                Home::Cluster(_) => serves_cluster,
                Home::Server(_) => company.proxies.contains(id),
            };
            match answers.get(id) {
                _ if member.is_some_and(|it| it.home.is_none()) => {
                    return call_off(format!("{proxy} is too old to switch; upgrade it"));
                }
                Some(Answer::Objects(why)) => {
                    return call_off(format!("{proxy} cannot switch: {why}{}", self.hint()));
                }
                Some(Answer::Aside) if is_concerned => {
                    return call_off(format!(
                        "{proxy} does not serve from {}; give it the same settings, or stop it",
                        route.from
                    ));
                }
                Some(Answer::Aside) => {}
                Some(answer) if is_enough(answer) => {}
                _ => missing = Some(proxy),
            }
        }
        Ok((answers, missing))
    }

    fn hint(&self) -> &'static str {
        match self.session.route.to {
            Home::Server(_) => {
                ". For a password or a CA, set source_password_file or source_ca_file on the proxies, and reload them"
            }
            Home::Cluster(_) => "",
        }
    }

    /// Returns false if the request has lapsed meanwhile.
    async fn call_proxies(&mut self) -> Result<bool, Error> {
        if fleet::has_older_proxies(&self.session.ledger.first).await? {
            return call_off(
                "a proxy that is too old to switch uses the cluster; upgrade it, and wait 30 seconds",
            );
        }
        if let Some(address) =
            Company::of(&self.session.follower.copier.destination).await?.other_follower
        {
            return call_off(format!(
                "another follower, at {address}, is connected to the destination; end it"
            ));
        }
        let began = Instant::now();
        let answers = loop {
            match self.roll_call(|it| matches!(it, Answer::Armed(_))).await? {
                (answers, None) => break answers,
                _ if !self.session.is_requested(&self.request.id) => return Ok(false),
                (_, Some(proxy)) if began.elapsed() > CALL_PATIENCE => {
                    return call_off(format!(
                        "{proxy} is silent; if it is frozen, end it; if it has died, wait 30 seconds"
                    ));
                }
                _ => self.keep_up_for(Duration::from_millis(50)).await?,
            }
        };
        let refusals = answers
            .into_values()
            .flat_map(|it| if let Answer::Armed(list) = it { list } else { Vec::new() });
        let refusals = std::collections::BTreeMap::from_iter(refusals);
        if refusals.is_empty() || self.request.force {
            return Ok(true);
        }
        let lines = String::from_iter(
            refusals.iter().map(|(command, error)| format!("\n  {command}: {error}")),
        );
        call_off(format!(
            "clients have sent commands in the last ten minutes that would be refused afterwards; \
             stop the follower, --discard its copy and follow with other settings, or add --force{lines}"
        ))
    }

    async fn load_scripts(&mut self) -> Result<(), Error> {
        let (session, destination) = (&*self.session, &self.session.follower.copier.destination);
        let trusts_evaluated = session.settings.clients.auth == AuthMode::Local;
        Ok(self.scripts.load(&session.cluster, &destination.gateway, trusts_evaluated).await?)
    }

    /// Their records are not copied, so they would stay half done.
    async fn wait_for_unfinished_work(&self) -> Result<(), Error> {
        let (session, began) = (&*self.session, Instant::now());
        let origin = &session.follower.copier.origin;
        if origin.home.layout().is_none() {
            return Ok(());
        }
        let has_atomic_keys = !session.settings.keyspace.atomic.is_empty()
            || fleet::living(&session.ledger.first).await?.iter().any(|it| !it.atomic.is_empty());
        loop {
            let is_late = began.elapsed() > CLEARING_PATIENCE;
            let is_unfinished = has_unfinished_moves(&origin.gateway).await?
                || has_atomic_keys && atomic::has_unfinished(&origin.gateway).await?;
            match (is_unfinished, is_late) {
                (false, _) => return Ok(()),
                (true, false) => sleep(POLL).await,
                (true, true) => {
                    return call_off(
                        "a proxy has left a move or a transaction unfinished; try again in a minute",
                    );
                }
            }
        }
    }

    /// Succeeds if the switch may be committed. `stage` says what it is waiting for.
    async fn in_pause(&mut self, stage: &mut String) -> Result<(), Error> {
        *stage = "the attempt was being recorded".into();
        if self.session.ledger.publish(&self.record).await? != self.record {
            return call_off("the record of switches has changed");
        }
        while let (_, Some(proxy)) = self.roll_call(|it| *it == Answer::Paused).await? {
            *stage = format!("{proxy} had not paused");
            if Ledger::read_at(&self.session.ledger.first).await? != self.record {
                return call_off("a flush, an eviction or a failover deleted its record");
            }
            sleep(POLL).await;
        }
        let (watched_until, copier) =
            (Instant::now() + WATCH, self.session.follower.copier.clone());
        *stage = "moves and transactions were being finished".into();
        self.wait_for_unfinished_work().await?;
        *stage = "the last changes were being copied; a large key that changes all the time needs a longer one".into();

        self.session.follower.catch_up().await?;
        self.load_scripts().await?;
        self.check_left_out()?;
        *stage = "the destination's replicas were catching up".into();
        wait_for_replicas(&copier.destination).await?;
        sleep_until(watched_until).await;
        *stage = "the copy was being checked".into();
        if let Some(why) = self.session.follower.doubt().await? {
            return call_off(why);
        }
        match self.roll_call(|it| *it == Answer::Paused).await? {
            (_, Some(proxy)) => call_off(format!("{proxy} has just started; try again")),
            _ => Ok(()),
        }
    }
}

/// Nothing may be copied until the outcome is known.
pub async fn settle(ledger: &Ledger, wish: &Record) -> Record {
    let mut has_said = false;
    loop {
        match ledger.settle(wish).await {
            Ok(outcome) => return outcome,
            Err(problem) if !std::mem::replace(&mut has_said, true) => {
                eprintln!("Waiting to learn the outcome of the switch: {problem}");
            }
            Err(_) => {}
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Waits until the replicas that are in touch have every copy, so that a failover loses none.
async fn wait_for_replicas(end: &End) -> Result<(), Error> {
    let (gateway, cluster) = (&end.gateway, &end.gateway.cluster);
    let failed = |error: &dyn std::fmt::Display| Error::Unavailable(error.to_string());
    let waits = cluster.masters().into_iter().map(async |master| {
        let info = gateway
            .try_ask(&master, &Query::read(&["INFO", "replication"]))
            .await
            .map(|it| it.text());
        let info = info.unwrap_or_default();
        let replicas = info_field(&info, "connected_slaves")
            .map_or(0, |_| info.matches("state=online").count());
        let Some(slot) = cluster.first_slot_of(&master).filter(|_| replicas > 0) else {
            return Ok(());
        };
        // WAIT covers the writes before the connection's own latest.
        let key = String::from_utf8_lossy(&own_key(slot, "wait", b"")).into_owned();
        let mut connection = gateway.connect(&master).await.map_err(|it| failed(&it))?;
        let commands: [&[&str]; 3] =
            [&["INCR", &key], &["DEL", &key], &["WAIT", &replicas.to_string(), "0"]];
        match connection.call_all(commands).await.map_err(|it| failed(&it))? {
            [write, _, _] if write.is_error() => Err(Error::from(write)),
            [_, _, wait] if wait.is_error() && !is_denial(&wait) => Err(wait.into()),
            _ => Ok(()),
        }
    });
    try_join_all(waits).await.map(drop)
}
