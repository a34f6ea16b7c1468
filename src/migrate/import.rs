//! `slotmux import`: copies a standalone server's databases, and only reads from that server.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;

use super::Error;
use super::follow::{Direction, Ending, FollowOptions, Job};
use super::hidden::SCAN_COUNT;
use super::report::{Key, KeyResult, Report, progress_bar};
use super::standalone::{answered_within, connect, database_sizes, unreadable};
use super::transfer::{Source, Transfer};
use crate::cluster::{Connection, Gateway, Query};
use crate::config::Settings;
use crate::execute::wide::split_page;
use crate::resp::Reply;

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
    let (mut source, keyspace) =
        (Standalone::connect(settings, options).await?, &settings.keyspace);
    let mut sizes = database_sizes(&source.call(&["INFO", "keyspace"]).await?.text());
    sizes.retain(|(db, _)| options.databases.is_empty() || options.databases.contains(db));
    if let Some(&(db, _)) = sizes.iter().find(|(db, _)| *db >= keyspace.databases) {
        return Err(Error::TooFewDatabases { db, databases: keyspace.databases });
    }
    if options.apply {
        Job::make_way(gateway, settings, false).await?;
    }
    let mut sources = vec![source];
    while sources.len() < LANES && following.rate.is_none() {
        sources.push(Standalone::connect(settings, options).await?);
    }
    let transfer = || Transfer::new(gateway, keyspace, options.apply, following.rate);
    let mut lanes = Vec::from_iter(sources.into_iter().map(|source| (source, transfer())));
    let progress = progress_bar(sizes.iter().map(|(_, keys)| keys).sum());
    for (db, _) in sizes {
        let cursor = Mutex::new(Some(0));
        let copy = async |(source, transfer): &mut (Standalone, Transfer<'_>)| {
            source.call(&["SELECT", &db.to_string()]).await?;
            while let Some(names) = source.next_page(&cursor).await? {
                progress.inc(names.len() as u64);
                let keys = names.into_iter().map(|name| Key { db, source: name.clone(), name });
                transfer.run(source, keys.collect()).await?;
            }
            Ok::<_, Error>(())
        };
        futures_util::future::try_join_all(lanes.iter_mut().map(copy)).await?;
    }
    let reports = lanes.into_iter().map(|(_, transfer)| transfer.report);
    Ok(reports.fold(Report::new(!options.apply), Report::joined).into())
}

struct Standalone(Connection);

impl Standalone {
    async fn connect(settings: &Settings, options: &ImportOptions) -> Result<Self, Error> {
        let copies_first = options.databases.is_empty() || options.databases.contains(&0);
        let expected = "a standalone server, or --database with a number other than 0";
        let server = settings.for_server(&options.url.parse().map_err(unreadable)?);
        connect(server, copies_first.then_some(expected)).await.map(Self)
    }

    /// The lanes take turns with one cursor, which is `None` at the end.
    async fn next_page(
        &mut self,
        cursor: &Mutex<Option<u64>>,
    ) -> Result<Option<Vec<bytes::Bytes>>, Error> {
        let mut cursor = cursor.lock().await;
        let Some(start) = *cursor else { return Ok(None) };
        let page = self.call(&["SCAN", &start.to_string(), "COUNT", SCAN_COUNT]).await?;
        let (next, names) = split_page(page).map_err(Self::error)?;
        *cursor = (next != 0).then_some(next);
        Ok(Some(names))
    }

    async fn call(&mut self, command: &[&str]) -> Result<Reply, Error> {
        let reply = within_deadline(self.0.call(command)).await?;
        reply.into_result().map_err(Self::error)
    }
}

impl Source for Standalone {
    const DRY_RUN: KeyResult = KeyResult::WouldCopy;

    async fn ask_each(
        &mut self,
        keys: &[Key],
        question: fn(&[u8]) -> Query,
    ) -> Result<Vec<Reply>, Error> {
        let queries: Vec<_> = keys.iter().map(|key| question(&key.source)).collect();
        let requests: Vec<_> = queries.iter().map(|query| &query.bytes[..]).collect();
        within_deadline(self.0.send(&requests.concat())).await?;
        let mut replies = Vec::new();
        let receive_all = async {
            for query in &queries {
                // EXEC would only say that an earlier command was refused, and not why.
                for _ in 1..query.commands {
                    if let Err(error) = self.0.receive().await?.into_result() {
                        return Ok(Err(error));
                    }
                }
                replies.push(self.0.receive().await?);
            }
            Ok(Ok(()))
        };
        within_deadline(receive_all).await?.map_err(Self::error)?;
        Ok(replies)
    }

    fn error(reply: Reply) -> Error {
        unreadable(reply.text())
    }

    async fn finish(&self, _key: &Key, _dump: &[u8], was_there: bool) -> Result<KeyResult, Error> {
        Ok(if was_there { KeyResult::AlreadyThere } else { KeyResult::Copied })
    }
}

async fn within_deadline<T>(step: impl Future<Output = std::io::Result<T>>) -> Result<T, Error> {
    answered_within(DEADLINE, step).await
}
