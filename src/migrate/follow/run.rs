//! The loop of `--follow`: it keeps the copy in step, and switches when it is asked to.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::super::error::Error;
use super::attempt::Attempt;
use super::company::Company;
use super::display::Display;
use super::session::Session;
use super::tidy;
use crate::fleet::{Request, TERM, Verdict};

const IDLE: Duration = Duration::from_millis(10);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const OWN_CHECK_PERIOD: Duration = Duration::from_secs(5);
/// How long the origin is watched after the switch, for a client that bypasses the proxies.
const AFTERMATH: Duration = Duration::from_millis(300);

impl Session {
    /// Returns when the proxies have switched.
    pub async fn run(mut self) -> Result<String, Error> {
        let heartbeat = self.heartbeat();
        heartbeat.beat().await?;
        tokio::select! {
            result = self.follow() => result,
            error = heartbeat.run() => Err(error),
        }
    }

    async fn follow(&mut self) -> Result<String, Error> {
        let (mut display, mut served, mut compared_for) =
            (Display::of_follower(), String::new(), String::new());
        let mut checked_at = Instant::now();
        loop {
            let mut step = self.follower.step().await;
            if step.is_ok() && checked_at.elapsed() > OWN_CHECK_PERIOD {
                checked_at = Instant::now();
                step = step.and(self.spare_origin().await);
            }
            {
                let progress = &mut self.notice.borrow_mut().progress;
                self.follower.show(progress);
                progress.problem = step.as_ref().err().map(Error::to_string);
                display.show(progress);
            }
            match step {
                Err(error @ Error::Refused(_)) => return Err(error),
                Err(_) => {
                    compared_for.clear();
                    self.follower.distrust();
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
                Ok(true) => {}
                Ok(false) => sleep(IDLE).await,
            }
            let Some(request) = self.request.borrow().clone().filter(|it| it.id != served) else {
                continue;
            };
            if !self.follower.is_in_step() {
                continue;
            } else if request.id != compared_for || !self.follower.is_compared() {
                compared_for = request.id;
                self.follower.compare();
                continue;
            }
            let verdict = self.attempt(&request).await;
            self.notice.borrow_mut().call = None;
            let Some(verdict) = verdict else {
                // Gives the heartbeat time to find out what has happened.
                sleep(RETRY_PAUSE).await;
                continue;
            };
            served = request.id;
            self.notice.borrow_mut().verdict = Some(verdict.clone());
            if verdict.is_switched {
                drop(display);
                return self.finish(verdict).await;
            }
            eprintln!("The switch was called off: {}", verdict.text);
        }
    }

    /// Gives up the connections that report changes, if the origin has to keep too much for them.
    async fn spare_origin(&mut self) -> Result<bool, Error> {
        if Company::of(&self.follower.copier.origin).await?.is_lagging {
            self.follower.stop_listening();
        }
        Ok(true)
    }

    async fn attempt(&mut self, request: &Request) -> Option<Verdict> {
        let attempt = async { Attempt::new(self, request).await?.run().await };
        let (is_switched, text) = match attempt.await.transpose()? {
            Err(why) => (false, why.to_string()),
            Ok((record, pause)) => {
                let is_switched = record.decisions.former.contains(&self.route.from);
                let text = match is_switched {
                    true => format!("Clients were paused for {} ms.", pause.as_millis()),
                    false => record.cause.clone(),
                };
                self.record.replace(record);
                (is_switched, text)
            }
        };
        let mut verdict = Verdict { request: request.id.clone(), is_switched, text };
        if is_switched {
            sleep(AFTERMATH).await;
            if let Ok(Ok(Some(key))) = tokio::time::timeout(TERM, self.follower.stray()).await {
                verdict.text += &format!(
                    "\nWarning: a client that bypasses the proxies has since written {key} at the \
                     origin. That was not copied. Point the client at a proxy."
                );
            }
        }
        Some(verdict)
    }

    async fn finish(&mut self, verdict: Verdict) -> Result<String, Error> {
        self.follower.stop_listening();
        let server =
            Some(&self.follower.copier.destination).filter(|it| it.home.server().is_some());
        // The heartbeat would come too late if there is little to delete.
        let notice = self.notice.borrow().clone();
        let _ = self.ledger.first.post_notice(&notice).await;
        let deadline = Instant::now() + self.settings.cluster.hold;
        loop {
            match tidy::after_switch(&self.cluster, &self.ledger, &self.route, server).await {
                Err(error) if Instant::now() > deadline => {
                    let advice = "the proxies have switched, but old names or marks are left; run `slotmux switch` to delete them";
                    return Err(Error::Refused(format!("{advice}: {error}")));
                }
                Err(_) => {
                    let record = self.record.borrow().clone();
                    self.ledger.restore(&record).await;
                    sleep(RETRY_PAUSE).await;
                }
                Ok(()) => {
                    return Ok(format!(
                        "The proxies serve from {}.\n{}\n",
                        self.route.to, verdict.text
                    ));
                }
            }
        }
    }
}
