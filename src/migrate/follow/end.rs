//! One end of a copy: a standalone server, or the cluster under one layout.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::super::batch::{Batch, Pipeline};
use super::super::dumps::Place;
use super::super::error::Error;
use super::super::scan::{self, Scan};
use crate::cluster::{Cluster, Dialer, Discovery, Gateway, Profile, Query, Refresher};
use crate::config::{ServerUrl, Settings};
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
        // On a busy machine, this process may itself be too slow for the deadline of a first contact.
        const SLOW: std::time::Duration = std::time::Duration::from_secs(2);
        let mut retries = 0..3;
        loop {
            let began = tokio::time::Instant::now();
            match Self::contact(beside, settings, url).await {
                Err(_) if began.elapsed() > SLOW && retries.next().is_some() => {}
                result => return result,
            }
        }
    }

    async fn contact(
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

    pub fn place<'a>(&self, (db, key): &'a Name) -> Place<'a> {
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
            Home::Server(_) if is_own_on_server(&stored) => None,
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
        scan::sizes(&self.gateway).await
    }

    /// Milliseconds since 1970.
    pub async fn time(&self) -> Result<i64, Error> {
        let time = self.gateway.try_run_anywhere(&Query::read(&["TIME"])).await?;
        let part = |index| time.elements().nth(index).and_then(|it| it.as_integer()).unwrap_or(0);
        Ok(part(0).saturating_mul(1000).saturating_add(part(1) / 1000))
    }

    pub async fn scan(&self) -> Result<Scan<Name>, Error> {
        let end = self.clone();
        Scan::start(&self.gateway, move |db, stored| end.name_of(db, stored)).await
    }
}

/// Of a standalone server's reserved names, only slotmux's own are passed over without a word.
pub fn is_own_on_server(stored: &[u8]) -> bool {
    is_reserved(stored)
        && (stored == fleet::record_key() || stored == own_key(slot_of(stored), MARKS, b""))
}
