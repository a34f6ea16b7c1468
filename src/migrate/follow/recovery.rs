//! Deals with what an earlier follower has left unfinished, before another run begins.

use std::rc::Rc;

use super::super::error::Error;
use super::end::End;
use super::{attempt, tidy};
use crate::cluster::Gateway;
use crate::config::Settings;
use crate::fleet::{Home, Ledger, Phase, Problem, Record, Records, Route};

pub fn ledger_of(cluster: &Gateway) -> Ledger {
    Ledger::new(Records::new(cluster.cluster.discovery.clone()).into())
}

pub fn refuse<T>(why: String) -> Result<T, Error> {
    Err(Error::Refused(why))
}

pub fn unfinished<T>(route: &Route) -> Result<T, Error> {
    let (Route { from, to }, command) = (route, route.command());
    refuse(format!(
        "a copy from {from} to {to} was begun and not switched to; delete it with `{command} --apply \
         --discard`, or go on with `{command} --apply --follow` and the settings that it was begun with"
    ))
}

/// Ends an attempt and a clean-up that a follower has left. Returns the record, and the route of a
/// switch that needed cleaning up after. Fails while a follower runs.
pub async fn recover(
    cluster: &Rc<Gateway>,
    settings: &Settings,
    server: Option<&End>,
) -> Result<(Record, Option<Route>), Error> {
    let mut ledger = ledger_of(cluster);
    wait_for_notice_to_lapse(&ledger).await?;
    let mut record = ledger.read_cluster().await?;
    let decisions = &record.decisions;
    let begun = decisions.following.clone().filter(|_| record.phase != Phase::Final);
    let Some(route) = begun.or(decisions.untidy.clone()) else { return Ok((record, None)) };
    let is_needed = record.phase != Phase::Final || route.to.server().is_some();
    let server = match (route.server(), server) {
        (Some(wanted), Some(end)) if end.home.server() == Some(wanted) => Some(end.clone()),
        (Some(wanted), _) if is_needed => {
            let own = settings.source.clone().filter(|it| it.address.to_string() == wanted.address);
            let url = own.or(wanted.url()).ok_or(Error::Refused("the record is damaged".into()))?;
            Some(End::on_server(cluster, settings, &url).await?)
        }
        _ => None,
    };
    ledger.set_server(server.as_ref().map(End::dialer));
    if record.phase != Phase::Final {
        record = attempt::settle(&ledger, &record.aborted("the follower ended")).await;
    }
    let Some(route) = record.decisions.untidy.clone() else { return Ok((record, None)) };
    tidy::after_switch(cluster, &ledger, &route, server.as_ref()).await?;
    Ok((ledger.read_cluster().await?, Some(route)))
}

/// Before a run that moves keys with the proxies stopped: such a run is a switch of its own.
pub async fn make_way(
    cluster: &Rc<Gateway>,
    settings: &Settings,
    is_remap: bool,
) -> Result<(), Error> {
    let record = match ledger_of(cluster).read_cluster().await {
        // No switch can have been made with these rights, and the run itself needs no record.
        Err(Problem::Denied(_) | Problem::Unavailable(_)) => return Ok(()),
        record => record?,
    };
    if record.serial == 0 {
        return Ok(());
    }
    let record = recover(cluster, settings, None).await?.0;
    if let Some(begun) = &record.decisions.following {
        return unfinished(begun);
    }
    let is_replaced = |home: &Home| home.layout().is_some() == is_remap;
    if record.decisions.home.as_ref().is_some_and(is_replaced) {
        let own = Home::Cluster(settings.keyspace.layout());
        tidy::amend(&ledger_of(cluster), |decisions| decisions.lead_to(own)).await?;
    }
    Ok(())
}

/// A follower that has just been killed leaves a notice that is good for a moment.
async fn wait_for_notice_to_lapse(ledger: &Ledger) -> Result<(), Error> {
    let until =
        async || Ok::<_, Error>(ledger.first.board().await?.notice.map_or(0, |it| it.until));
    let first = until().await?;
    while ledger.first.now().await? <= first {
        if until().await? > first {
            return refuse("a follower is running; stop it first".into());
        }
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    Ok(())
}
