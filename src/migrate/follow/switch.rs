//! `slotmux switch`: asks the follower to switch the proxies, and tells what came of it.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::super::error::Error;
use super::display::Display;
use super::recovery::{ledger_of, recover};
use crate::cluster::{Gateway, Identity};
use crate::config::Settings;
use crate::fleet::{self, Home, Ledger, Notice, Request, Route, TERM};

const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct SwitchOptions {
    /// Call the switch off if clients would have to wait for longer
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = humantime::parse_duration)]
    pub max_pause: Duration,
    /// Switch although some commands would be refused afterwards, or some keys cannot be copied
    #[arg(long)]
    pub force: bool,
}

pub async fn switch(
    cluster: &Rc<Gateway>,
    settings: &Settings,
    options: &SwitchOptions,
) -> Result<String, Error> {
    let (ledger, id) = (ledger_of(cluster), &Identity::own().id);
    let (mut display, mut route, mut heard_at) =
        (Display::of_switch(), None::<Route>, Instant::now());
    let mut failed_at = heard_at;
    let max_pause_ms = options.max_pause.as_millis().clamp(1, 3_600_000) as u64;
    loop {
        let look = async {
            let (board, now) = (ledger.first.board().await?, ledger.first.now().await?);
            let is_taken = |notice: &Notice| {
                board.request.as_ref().is_some_and(|it| {
                    let is_open = notice.verdict.as_ref().is_none_or(|done| done.request != it.id);
                    it.id != *id && it.follower == notice.id && it.until > now && is_open
                })
            };
            if let Some(notice) = board.notice.as_ref().filter(|it| it.until > now && !is_taken(it))
            {
                let request = Request {
                    id: id.clone(),
                    follower: notice.id.clone(),
                    until: fleet::after(now, TERM),
                    max_pause_ms,
                    force: options.force,
                };
                ledger.first.post_request(&request).await?;
            }
            Ok::<_, Error>((board, now))
        };
        match look.await {
            Ok((board, now)) => {
                let decisions = board.record.finalised().decisions;
                route = route.or(decisions.following);
                match (board.notice.as_ref().and_then(|it| it.verdict.as_ref()), &route) {
                    // Another `slotmux switch` may have asked for it.
                    (Some(verdict), Some(route))
                        if verdict.is_switched
                            && (verdict.request == *id
                                || decisions.former.contains(&route.from)) =>
                    {
                        return Ok(advice(route, &verdict.text));
                    }
                    (Some(verdict), _) if verdict.request == *id && !verdict.is_switched => {
                        return Err(called_off(&verdict.text));
                    }
                    _ => {}
                }
                match board.notice.filter(|it| it.until > now) {
                    Some(notice) => {
                        // The notice of an earlier follower outlives it for a moment.
                        if !notice.verdict.is_some_and(|it| it.is_switched) {
                            display.show(&notice.progress);
                        }
                        heard_at = Instant::now();
                    }
                    // The follower may just be starting, or may have to write a flushed notice back.
                    None if heard_at.max(failed_at).elapsed() > TERM => {
                        match without_follower(cluster, settings, route.clone()).await {
                            Err(Error::Unavailable(_))
                                if heard_at.elapsed() < settings.cluster.hold => {}
                            Err(_) if is_follower_back(&ledger).await => {}
                            result => return result,
                        }
                    }
                    None => {}
                }
            }
            Err(Error::Unavailable(_)) if heard_at.elapsed() < settings.cluster.hold.max(TERM) => {
                // The follower could not renew its notice either.
                failed_at = Instant::now();
            }
            Err(error) if route.is_none() => return Err(error),
            Err(error) => {
                let advice = "the outcome is not known; run `slotmux switch` again to learn it";
                return Err(Error::Refused(format!("{advice}: {error}")));
            }
        }
        sleep(POLL).await;
    }
}

async fn is_follower_back(ledger: &Ledger) -> bool {
    let (board, now) = (ledger.first.board().await, ledger.first.now().await);
    board.ok().and_then(|it| it.notice).zip(now.ok()).is_some_and(|(it, now)| it.until > now)
}

/// Finishes whatever a follower that has died may have begun.
async fn without_follower(
    cluster: &Rc<Gateway>,
    settings: &Settings,
    route: Option<Route>,
) -> Result<String, Error> {
    let (record, tidied) = recover(cluster, settings, None).await?;
    let decisions = &record.decisions;
    match (route.or(tidied), &decisions.home) {
        (Some(route), _) if decisions.former.contains(&route.from) => {
            Ok(advice(&route, "The follower ended before it had reported that."))
        }
        (Some(route), _) => Err(called_off(&format!(
            "the follower is not running; start `{} --apply --follow` again",
            route.command()
        ))),
        (None, Some(home)) => Err(Error::Refused(format!(
            "no follower is running, and the latest switch has led to {home}"
        ))),
        (None, None) => Err(Error::Refused(
            "no follower is running; start `slotmux import`, `export` or `remap` with --apply --follow".into(),
        )),
    }
}

fn called_off(why: &str) -> Error {
    Error::Refused(format!(
        "the switch was called off, and the proxies serve as before: {}",
        why.trim_end()
    ))
}

fn advice(Route { from, to }: &Route, details: &str) -> String {
    let next = match (from, to) {
        (Home::Server(server), _) => format!(
            "remove `source` from the proxies' settings, and give them the follower's `keyspace` \
             settings. They need no restart. The server {0} has the keys as they were before the \
             switch. The way back is `slotmux export {0} --apply --follow --replace`.",
            server.address
        ),
        (_, Home::Server(server)) => format!(
            "set `source: {}` in the proxies' settings, so that they can start without the cluster, \
             or point the applications at that server. The cluster has the keys as they were before \
             the switch.",
            server.address
        ),
        _ => "give the proxies the follower's `keyspace` settings. They need no restart. The follower \
              ends when it has deleted the old names."
            .into(),
    };
    format!("Switched: the proxies serve from {to}.\n{details}\nNext: {next}\n")
}
