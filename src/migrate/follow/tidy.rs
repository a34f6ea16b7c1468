//! Deletes what a follower leaves behind, after a switch or in place of one.

use std::rc::Rc;

use tokio::time::Instant;

use super::super::batch::{Batch, flags};
use super::super::error::Error;
use super::end::{End, Name};
use super::marks;
use crate::cluster::Gateway;
use crate::fleet::{Decisions, Home, Ledger, Phase, Route, TERM};

const PAGE: usize = 4000;

/// Changes the decisions, if the record is not in the middle of a switch.
pub async fn amend(ledger: &Ledger, change: impl FnOnce(&mut Decisions)) -> Result<(), Error> {
    let record = ledger.read_cluster().await?;
    let mut next = record.next(ledger.first.now().await?, Phase::Final);
    change(&mut next.decisions);
    if record.phase != Phase::Final {
        return Err(Error::Refused("a switch is under way".into()));
    } else if next.decisions != record.decisions {
        ledger.publish(&next).await?;
    }
    Ok(())
}

/// Deletes the marks and, after a remap, the old names. `server` is the route's standalone end.
pub async fn after_switch(
    cluster: &Rc<Gateway>,
    ledger: &Ledger,
    route: &Route,
    server: Option<&End>,
) -> Result<(), Error> {
    let end_of = |home: &Home| home.layout().map(|it| End::in_cluster(cluster, it.clone()));
    let destination = end_of(&route.to).or(server.cloned());
    let is_due = async || is_recorded(ledger, |it| it.untidy.as_ref() == Some(route)).await;
    if let (Some(old), Some(new)) = (end_of(&route.from), end_of(&route.to)) {
        // A key that a reshard takes past the scan is found by the next.
        let is_old = |name: &Name| name.0 < new.databases() && old.place(name) != new.place(name);
        while delete(&old, is_old, false, is_due).await? > 0 {}
    }
    if !is_due().await? {
        return Ok(());
    } else if let Some(destination) = destination {
        marks::delete_all(&destination).await?;
    }
    amend(ledger, |decisions| _ = decisions.untidy.take_if(|it| it == route)).await
}

/// Deletes the copies of a follower that will not be switched to. Returns how many there were.
pub async fn discard(ledger: &Ledger, route: &Route, destination: &End) -> Result<u64, Error> {
    let is_due = async || {
        let (notice, now) = (ledger.first.board().await?.notice, ledger.first.now().await?);
        let is_left = is_recorded(ledger, |it| it.following.as_ref() == Some(route)).await?;
        Ok(is_left && notice.is_none_or(|it| it.until <= now))
    };
    let count = delete(destination, |_| true, true, is_due).await?;
    if !is_due().await? {
        return Err(Error::Refused("another process has taken the copy over".into()));
    }
    marks::delete_all(destination).await?;
    amend(ledger, |decisions| decisions.following = None).await?;
    Ok(count)
}

/// Another process can finish the job while this one is slow or frozen. What would have been deleted
/// may then be in use again, so this is asked before each step.
async fn is_recorded(ledger: &Ledger, test: impl Fn(&Decisions) -> bool) -> Result<bool, Error> {
    loop {
        let (began, record) = (Instant::now(), ledger.read_cluster().await?);
        if record.serial == 0 {
            return Err(Error::Unavailable("the record of switches has been deleted".into()));
        } else if began.elapsed() < TERM {
            return Ok(test(&record.finalised().decisions));
        }
    }
}

async fn delete(
    end: &End,
    is_wanted: impl Fn(&Name) -> bool,
    needs_mark: bool,
    is_due: impl AsyncFn() -> Result<bool, Error>,
) -> Result<u64, Error> {
    let (mut scan, mut batch, mut count) = (end.scan().await?, Batch::new(&end.gateway), 0);
    while let Some(mut names) = scan.next(PAGE).await? {
        names.retain(&is_wanted);
        if needs_mark {
            for (db, stored) in names.iter().map(|name| end.place(name)) {
                marks::add(&mut batch, end, b"SISMEMBER", db, &stored);
            }
            let mut marked = flags(&mut batch).await?.into_iter();
            names.retain(|_| marked.next() == Some(true));
        }
        if !names.is_empty() && !is_due().await? {
            return Ok(0);
        }
        names.iter().for_each(|name| end.add(&mut batch, name, &[b"UNLINK"], &[]));
        count += flags(&mut batch).await?.into_iter().filter(|it| *it).count() as u64;
    }
    Ok(count)
}
