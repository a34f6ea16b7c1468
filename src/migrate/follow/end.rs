//! One end of a copy: a standalone server, or the cluster under one layout.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::super::batch::Batch;
use super::super::error::Error;
use super::super::standalone::database_sizes;
use crate::cluster::{Cluster, Dialer, Discovery, Gateway, Node, Profile, Query, Refresher};
use crate::config::{ServerUrl, Settings};
use crate::execute::wide::split_page;
use crate::fleet::{self, Home, Records, Server};
use crate::keyspace::{Layout, is_reserved, own_key, slot_of};
use crate::resp::Reply;

/// What the sets of marks are named after.
pub const MARKS: &str = "copied";

/// A key's database, and its name as clients know it.
pub type Name = (u32, Bytes);

#[derive(Clone)]
pub struct End {
    pub home: Home,
    pub gateway: Rc<Gateway>,
}

impl End {
    pub fn in_cluster(gateway: &Rc<Gateway>, layout: Layout) -> Self {
        Self { home: Home::Cluster(layout), gateway: gateway.clone() }
    }

    /// `beside` is any gateway of the thread.
    pub async fn on_server(
        beside: &Gateway,
        settings: &Settings,
        url: &ServerUrl,
    ) -> Result<Self, Error> {
        let dialer =
            Dialer::new(settings.for_server(url)).map_err(|it| Error::Refused(it.to_string()))?;
        let discovery = Discovery::new(dialer, Arc::default());
        let mut refresher = Refresher::new(discovery.clone());
        refresher.refresh().await;
        if let Some(problem) = &discovery.view().problem {
            return Err(Error::Refused(problem.clone()));
        }
        tokio::task::spawn_local(refresher.run());
        let run_id = Records::on_server(discovery.dialer()).run_id().await?;
        let cluster = Cluster::start(discovery, beside.cluster.reactor.clone());
        Ok(Self {
            home: Home::Server(Server::new(url, run_id)),
            gateway: cluster.gateway(&Profile::default()),
        })
    }

    pub fn dialer(&self) -> Arc<Dialer> {
        self.gateway.cluster.discovery.dialer()
    }

    pub fn databases(&self) -> u32 {
        match &self.home {
            Home::Cluster(layout) => layout.databases,
            Home::Server(_) => self.gateway.cluster.view().facts.databases.unwrap_or(1),
        }
    }

    /// The server's database for slotmux's own keys.
    pub fn own_database(&self) -> u32 {
        self.home.server().map_or(0, |_| self.databases() - 1)
    }

    pub fn major_version(&self) -> u32 {
        self.gateway.cluster.view().facts.rank().0.first().copied().unwrap_or(0)
    }

    /// The server's database and name for a key.
    pub fn place<'a>(&self, (db, key): &'a Name) -> (u32, Cow<'a, [u8]>) {
        match &self.home {
            Home::Cluster(layout) => (0, layout.names.stored(*db, key)),
            Home::Server(_) => (*db, key[..].into()),
        }
    }

    /// `None` if no client can see the stored key.
    pub fn name_of(&self, db: u32, stored: Bytes) -> Option<Name> {
        match &self.home {
            Home::Cluster(layout) => {
                let (db, key) =
                    layout.names.original(&stored).filter(|it| it.0 < layout.databases)?;
                Some((db, stored.slice_ref(key)))
            }
            // Of the reserved names, only slotmux's own are passed over without a word.
            Home::Server(_) if is_reserved(&stored) && is_own_on_server(&stored) => None,
            Home::Server(_) => Some((db, stored)),
        }
    }

    /// Adds `command KEY arguments` to a batch.
    pub fn add(&self, batch: &mut Batch, name: &Name, command: &[&[u8]], arguments: &[&[u8]]) {
        let (db, key) = self.place(name);
        batch.add(db, &key, &[command, &[&key[..]], arguments].concat());
    }

    pub async fn on_masters(&self, args: &[&str]) -> Result<Vec<Reply>, Error> {
        let replies = self.gateway.on_masters(&Query::read(args)).await?;
        Ok(replies.into_iter().map(|(_, reply)| reply).collect())
    }

    /// The server's databases that have keys, and how many each has.
    pub async fn sizes(&self) -> Result<Vec<(u32, u64)>, Error> {
        if self.home.server().is_some() {
            let info = self.gateway.try_run(0, &Query::read(&["INFO", "keyspace"])).await?;
            return Ok(database_sizes(&info.text()));
        }
        let sizes = self.gateway.try_on_masters(&Query::read(&["DBSIZE"])).await?;
        Ok(vec![(0, sizes.iter().filter_map(Reply::as_integer).map(i64::unsigned_abs).sum())])
    }

    /// Milliseconds since 1970.
    pub async fn time(&self) -> Result<i64, Error> {
        let time = self.gateway.try_run_anywhere(&Query::read(&["TIME"])).await?;
        let part = |index| time.elements().nth(index).and_then(|it| it.as_integer()).unwrap_or(0);
        Ok(part(0).saturating_mul(1000).saturating_add(part(1) / 1000))
    }

    pub async fn scan(&self) -> Result<Scan, Error> {
        let (masters, sizes) = (self.gateway.cluster.survey().await?.masters, self.sizes().await?);
        let cursors =
            masters.iter().flat_map(|master| sizes.iter().map(|(db, _)| (master.clone(), *db, 0)));
        let total = sizes.iter().map(|(_, keys)| keys).sum();
        Ok(Scan { end: self.clone(), cursors: cursors.collect(), total, scanned: 0 })
    }
}

fn is_own_on_server(stored: &[u8]) -> bool {
    stored == fleet::record_key() || stored == own_key(slot_of(stored), MARKS, b"")
}

pub struct Scan {
    end: End,
    cursors: VecDeque<(Rc<Node>, u32, u64)>,
    pub total: u64,
    pub scanned: u64,
}

/// A server takes about a millisecond for a SCAN of so many keys, and serves nobody else meanwhile.
const PAGE_KEYS: usize = 2000;

impl Scan {
    /// About so many keys, or `None` at the end. After a failure, the same can be asked for again.
    pub async fn next(&mut self, count: usize) -> Result<Option<Vec<Name>>, Error> {
        let pages = count.div_ceil(PAGE_KEYS).max(1);
        let Some(mut names) = self.page(count / pages).await? else { return Ok(None) };
        for _ in 1..pages {
            let Ok(Some(more)) = self.page(count / pages).await else { break };
            names.extend(more);
        }
        Ok(Some(names))
    }

    async fn page(&mut self, count: usize) -> Result<Option<Vec<Name>>, Error> {
        let Some((master, db, cursor)) = self.cursors.front().cloned() else { return Ok(None) };
        let gateway = self.end.gateway.cluster.gateway(&Profile { db, ..Profile::default() });
        let scan = Query::read(&["SCAN", &cursor.to_string(), "COUNT", &count.to_string()]);
        let (cursor, keys) = split_page(gateway.try_ask(&master, &scan).await?)?;
        self.cursors.pop_front();
        self.cursors.extend((cursor != 0).then_some((master, db, cursor)));
        self.scanned += keys.len() as u64;
        Ok(Some(keys.into_iter().filter_map(|key| self.end.name_of(db, key)).collect()))
    }
}
