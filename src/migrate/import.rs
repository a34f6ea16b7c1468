//! `slotmux import`: copies a standalone server's databases, and only reads from that server.

use std::fmt::Display;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::timeout;

use super::Error;
use super::hidden::SCAN_COUNT;
use super::report::{Key, KeyResult, Report, progress_bar};
use super::transfer::{Source, Transfer};
use crate::cluster::{Connection, DialError, Dialer, Gateway, Query};
use crate::config::{ClusterSettings, KeyspaceSettings, Secret};
use crate::execute::wide::split_page;
use crate::resp::{Protocol, Reply};

/// For one reply, which may be the dump of a very large value.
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
    #[arg(long = "database", value_name = "N")]
    pub databases: Vec<u32>,
    /// A file with the server's password, in place of one in the URL
    #[arg(long, value_name = "FILE")]
    pub source_password_file: Option<PathBuf>,
    /// PEM certificates to trust for the server, in place of the system's roots; turns TLS on
    #[arg(long, value_name = "FILE")]
    pub source_ca_file: Option<PathBuf>,
}

/// Copies each key to the database of the same number, under the name that `keyspace` gives it.
pub async fn import(
    gateway: &Rc<Gateway>,
    keyspace: &KeyspaceSettings,
    options: &ImportOptions,
) -> Result<Report, Error> {
    let mut source = Standalone::connect(options).await?;
    let mut sizes = database_sizes(&source.call(&["INFO", "keyspace"]).await?.text());
    sizes.retain(|(db, _)| options.databases.is_empty() || options.databases.contains(db));
    if let Some(&(db, _)) = sizes.iter().find(|(db, _)| *db >= keyspace.databases) {
        return Err(Error::TooFewDatabases { db, databases: keyspace.databases });
    }
    let mut transfer = Transfer::new(gateway, keyspace, options.apply);
    let progress = progress_bar(sizes.iter().map(|(_, keys)| keys).sum());
    for (db, _) in sizes {
        source.call(&["SELECT", &db.to_string()]).await?;
        let mut next = Some(0);
        while let Some(cursor) = next {
            let page = source.call(&["SCAN", &cursor.to_string(), "COUNT", SCAN_COUNT]).await?;
            let (cursor, names) = split_page(page).map_err(|error| Error::Source(error.text()))?;
            let scanned = names.len() as u64;
            let keys = names.into_iter().map(|name| Key { db, source: name.clone(), name });
            transfer.run(&mut source, keys.collect()).await?;
            progress.inc(scanned);
            next = (cursor != 0).then_some(cursor);
        }
    }
    Ok(transfer.report)
}

/// Reads the lines of INFO such as `db2:keys=10,expires=0`.
pub(super) fn database_sizes(info: &str) -> Vec<(u32, u64)> {
    let sizes = info.lines().filter_map(|line| {
        let (db, counts) = line.strip_prefix("db")?.split_once(":keys=")?;
        Some((db.parse().ok()?, counts.split(',').next()?.parse().ok()?))
    });
    sizes.collect()
}

struct Standalone(Connection);

impl Standalone {
    async fn connect(options: &ImportOptions) -> Result<Self, Error> {
        let mut settings = ClusterSettings::for_server(&options.url).map_err(unreadable)?;
        if let Some(path) = &options.source_password_file {
            let password = Secret::File(path.clone()).read().map_err(unreadable)?;
            settings.password = Some(Secret::Inline(password));
        }
        if let Some(path) = &options.source_ca_file {
            settings.tls.get_or_insert_default().ca_file = Some(path.clone());
        }
        let (address, deadline) = (settings.seeds[0].clone(), settings.timeout);
        let dialer = Dialer::new(settings).map_err(unreadable)?;
        let dial = async { timeout(deadline, dialer.dial(&address, Protocol::Resp2)).await? };
        let problem = match dial.await {
            Ok((_, greeting))
                if greeting.field("mode").is_some_and(|it| it.text() == "cluster")
                    && (options.databases.is_empty() || options.databases.contains(&0)) =>
            {
                "it is a cluster node; expected a standalone server, or --database with a number \
                 other than 0"
                    .into()
            }
            Ok((connection, _)) => return Ok(Self(connection)),
            Err(DialError::OwnCredentials(code)) => format!("it wants other credentials ({code})"),
            Err(DialError::TooOld(_)) => "it lacks HELLO; expected Redis 6.0 or later".into(),
            Err(error) => error.to_string(),
        };
        Err(unreadable(format!("{address}: {problem}")))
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
        for query in &queries {
            // EXEC would only say that an earlier command was refused, and not why.
            for _ in 1..query.commands {
                within_deadline(self.0.receive()).await?.into_result().map_err(Self::error)?;
            }
            replies.push(within_deadline(self.0.receive()).await?);
        }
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
    let result =
        timeout(DEADLINE, step).await.map_err(|_| unreadable("it did not answer in time"))?;
    result.map_err(unreadable)
}

fn unreadable(why: impl Display) -> Error {
    Error::Source(why.to_string())
}
