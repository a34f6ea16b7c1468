//! Lists the keys of all masters, which take turns so that a scan cut short has sampled each.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;

use super::error::Error;
use super::standalone::database_sizes;
use crate::cluster::{Gateway, Node, Profile, Query, Survey};
use crate::execute::wide::split_page;
use crate::resp::Reply;

/// How many keys to ask for, where nothing speaks for another number.
pub const PAGE: usize = 1000;
/// A server takes about a millisecond for a SCAN of so many keys, and serves nobody else meanwhile.
const LARGEST_PAGE: usize = 2000;

pub struct Scan<Key> {
    gateway: Rc<Gateway>,
    pick: Box<dyn Fn(u32, Bytes) -> Option<Key>>,
    layout: (u64, Vec<String>),
    cursors: VecDeque<(Rc<Node>, u32, u64)>,
    /// The keys on all masters at the start.
    pub total: u64,
    pub scanned: u64,
}

impl<Key> Scan<Key> {
    /// `pick` is given the server's database and name of each key.
    pub async fn start(
        gateway: &Rc<Gateway>,
        pick: impl Fn(u32, Bytes) -> Option<Key> + 'static,
    ) -> Result<Self, Error> {
        let (survey, sizes) = (gateway.cluster.survey().await?, sizes(gateway).await?);
        let databases = |master: &Rc<Node>| {
            Vec::from_iter(sizes.iter().map(|(db, _)| (master.clone(), *db, 0)))
        };
        Ok(Self {
            gateway: gateway.clone(),
            pick: Box::new(pick),
            layout: layout_of(&survey),
            cursors: survey.masters.iter().flat_map(databases).collect(),
            total: sizes.iter().map(|(_, keys)| keys).sum(),
            scanned: 0,
        })
    }

    /// About so many keys, or `None` at the end. After a failure, the same can be asked for again.
    pub async fn next(&mut self, count: usize) -> Result<Option<Vec<Key>>, Error> {
        let pages = count.div_ceil(LARGEST_PAGE).max(1);
        let Some(mut keys) = self.page(count / pages).await? else { return Ok(None) };
        for _ in 1..pages {
            let Ok(Some(more)) = self.page(count / pages).await else { break };
            keys.extend(more);
        }
        Ok(Some(keys))
    }

    async fn page(&mut self, count: usize) -> Result<Option<Vec<Key>>, Error> {
        let Some((master, db, cursor)) = self.cursors.front().cloned() else { return Ok(None) };
        let gateway = self.gateway.cluster.gateway(&Profile { db, ..Profile::default() });
        let scan = Query::read(&["SCAN", &cursor.to_string(), "COUNT", &count.to_string()]);
        let (cursor, keys) = split_page(gateway.try_ask(&master, &scan).await?)?;
        self.cursors.pop_front();
        self.cursors.extend((cursor != 0).then_some((master, db, cursor)));
        self.scanned += keys.len() as u64;
        Ok(Some(keys.into_iter().filter_map(|key| (self.pick)(db, key)).collect()))
    }

    /// Fails if keys may have escaped the scan by moving to a master that it had finished with.
    pub async fn confirm(&self) -> Result<(), Error> {
        let survey = self.gateway.cluster.survey().await?;
        if survey.is_migrating || layout_of(&survey) != self.layout {
            return Err(Error::Resharded);
        }
        Ok(())
    }
}

/// The servers' own databases that have keys, and how many each has.
pub async fn sizes(gateway: &Rc<Gateway>) -> Result<Vec<(u32, u64)>, Error> {
    if gateway.cluster.view().is_standalone {
        let info = gateway.try_run(0, &Query::read(&["INFO", "keyspace"])).await?;
        return Ok(database_sizes(&info.text()));
    }
    let sizes = gateway.try_on_masters(&Query::read(&["DBSIZE"])).await?;
    Ok(vec![(0, sizes.iter().filter_map(Reply::as_integer).map(i64::unsigned_abs).sum())])
}

/// A restart voids a cursor as surely as a failover does.
fn layout_of(survey: &Survey) -> (u64, Vec<String>) {
    (survey.layout, survey.masters.iter().map(|master| master.run_id()).collect())
}
