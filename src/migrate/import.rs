//! `slotmux import`: copies a standalone server's databases, and only reads from that server.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;

use super::Error;
use super::batch::Pipeline;
use super::follow::{Direction, Ending, FollowOptions, Job, is_own_on_server, make_way};
use super::offline::{Purpose, Transfer};
use super::report::{Key, Report, progress_bar};
use super::scan::PAGE;
use super::standalone::{answered_within, connect, database_sizes, unreadable};
use crate::cluster::{Connection, Gateway};
use crate::config::Settings;
use crate::execute::wide::split_page;
use crate::resp::{Reply, RespWrite};

/// While one lane waits for a server, the others work.
const LANES: usize = 3;
/// For one batch, which may be the dump of a very large value.
const DEADLINE: Duration = Duration::from_secs(120);

/// Not `Debug`, as the URL can hold a password.
#[derive(clap::Args)]
pub struct ImportOptions {
    /// The standalone server: host:port or redis[s]://[user:password@]host[:port]
    pub url: String,
    /// Copy the keys; without it, only report what would be copied
    #[arg(long)]
    pub apply: bool,
    /// Copy only this database; may be repeated
    #[arg(long = "database", value_name = "N", conflicts_with_all = ["follow", "replace"])]
    pub databases: Vec<u32>,
    #[command(flatten)]
    pub following: FollowOptions,
}

/// Copies each key to the database of the same number, under the name that `keyspace` gives it.
pub async fn import(
    gateway: &Rc<Gateway>,
    settings: &Settings,
    options: &ImportOptions,
) -> Result<Ending, Error> {
    let following = &options.following;
    if following.follow || following.replace || following.discard {
        let job = Job { cluster: gateway, settings, options: following, apply: options.apply };
        return job.run(Direction::Import(options.url.parse().map_err(unreadable)?)).await;
    }
    let (mut source, keyspace) = (Source::connect(settings, options).await?, &settings.keyspace);
    let mut sizes = database_sizes(&source.call(&["INFO", "keyspace"]).await?.text());
    sizes.retain(|(db, _)| options.databases.is_empty() || options.databases.contains(db));
    for &(db, _) in sizes.iter().filter(|(db, _)| *db >= keyspace.databases) {
        // It may hold nothing but the record of a switch that was called off.
        let cursor = Mutex::new(Some(0));
        while let Some(keys) = source.next_page(db, &cursor).await? {
            if !keys.is_empty() {
                return Err(Error::TooFewDatabases { db, databases: keyspace.databases });
            }
        }
    }
    if options.apply {
        make_way(gateway, settings, false).await?;
    }
    let mut sources = vec![source];
    while sources.len() < LANES && following.rate.is_none() {
        sources.push(Source::connect(settings, options).await?);
    }
    let mut lanes = Vec::from_iter(sources.into_iter().map(|source| {
        Transfer::new((source, Purpose::Copy), gateway, keyspace, options.apply, following.rate)
    }));
    let progress = progress_bar(sizes.iter().map(|(_, keys)| keys).sum());
    for (db, _) in sizes {
        let cursor = Mutex::new(Some(0));
        let copy = async |lane: &mut Transfer<'_, Source>| {
            while let Some(keys) = lane.origin.next_page(db, &cursor).await? {
                progress.inc(keys.len() as u64);
                lane.run(keys).await?;
            }
            Ok::<_, Error>(())
        };
        futures_util::future::try_join_all(lanes.iter_mut().map(copy)).await?;
    }
    let reports = lanes.into_iter().map(|lane| lane.report);
    Ok(reports.fold(Report::new(!options.apply), Report::joined).into())
}

/// A bare connection. A gateway would need more rights, and could not lead to one node of a cluster.
struct Source {
    connection: Connection,
    db: u32,
    /// The commands that have been added, and their number.
    queued: (Vec<u8>, usize),
}

impl Source {
    async fn connect(settings: &Settings, options: &ImportOptions) -> Result<Self, Error> {
        let copies_first = options.databases.is_empty() || options.databases.contains(&0);
        let expected = "a standalone server, or --database with a number other than 0";
        let server = settings.for_server(&options.url.parse().map_err(unreadable)?);
        let connection = connect(server, copies_first.then_some(expected)).await?;
        Ok(Self { connection, db: 0, queued: Default::default() })
    }

    /// Selects the database. The lanes take turns with one cursor, which is `None` at the end.
    async fn next_page(
        &mut self,
        db: u32,
        cursor: &Mutex<Option<u64>>,
    ) -> Result<Option<Vec<Key>>, Error> {
        let mut cursor = cursor.lock().await;
        let Some(start) = *cursor else { return Ok(None) };
        if std::mem::replace(&mut self.db, db) != db {
            self.call(&["SELECT", &db.to_string()]).await?;
        }
        let page = self.call(&["SCAN", &start.to_string(), "COUNT", &PAGE.to_string()]).await?;
        let (next, names) = split_page(page).map_err(Self::error)?;
        *cursor = (next != 0).then_some(next);
        let names = names.into_iter().filter(|name| !is_own_on_server(name));
        Ok(Some(names.map(|name| Key { db, source: name.clone(), name }).collect()))
    }

    async fn call(&mut self, command: &[&str]) -> Result<Reply, Error> {
        let reply = answered_within(DEADLINE, self.connection.call(command)).await?;
        reply.into_result().map_err(Self::error)
    }
}

impl Pipeline for Source {
    fn add(&mut self, db: u32, _key: &[u8], args: &[&[u8]]) {
        debug_assert_eq!(db, self.db, "keys come from the latest page");
        self.queued.0.put_strings(args);
        self.queued.1 += 1;
    }

    async fn run(&mut self) -> Result<Vec<Reply>, Error> {
        let (requests, count) = std::mem::take(&mut self.queued);
        let exchange = async {
            self.connection.send(&requests).await?;
            let mut replies = Vec::with_capacity(count);
            while replies.len() < count {
                replies.push(self.connection.receive().await?);
            }
            Ok(replies)
        };
        answered_within(DEADLINE, exchange).await
    }

    fn error(reply: Reply) -> Error {
        unreadable(reply.text())
    }
}
