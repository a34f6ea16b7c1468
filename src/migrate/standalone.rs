//! Reaches the standalone server that `import` or `plan` reads.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::timeout;

use super::Error;
use crate::cluster::{Connection, DialError, Dialer};
use crate::config::{ClusterSettings, Secret, Settings};
use crate::resp::Protocol;

#[derive(Clone, clap::Args)]
pub struct SourceAccess {
    /// A file with the server's password, in place of one in the URL
    #[arg(long, value_name = "FILE")]
    pub source_password_file: Option<PathBuf>,
    /// PEM certificates to trust for the server, in place of the system's roots; turns TLS on
    #[arg(long, value_name = "FILE")]
    pub source_ca_file: Option<PathBuf>,
}

impl SourceAccess {
    /// `not_a_node` is what to expect in place of a cluster node, if that will not do.
    pub async fn connect(&self, url: &str, not_a_node: Option<&str>) -> Result<Connection, Error> {
        let settings = Settings {
            source_password_file: self.source_password_file.clone().map(Secret::File),
            source_ca_file: self.source_ca_file.clone(),
            ..Settings::default()
        };
        connect(settings.for_server(&url.parse().map_err(unreadable)?), not_a_node).await
    }
}

pub async fn connect(
    settings: ClusterSettings,
    not_a_node: Option<&str>,
) -> Result<Connection, Error> {
    settings.password.as_ref().map(Secret::read).transpose().map_err(unreadable)?;
    let (address, deadline) = (settings.seeds[0].clone(), settings.timeout);
    let dialer = Dialer::new(settings).map_err(unreadable)?;
    let dial = async { timeout(deadline, dialer.dial(&address, Protocol::Resp2)).await? };
    let problem = match dial.await {
        Ok((connection, greeting)) => {
            let is_node = greeting.field("mode").is_some_and(|it| it.text() == "cluster");
            match not_a_node.filter(|_| is_node) {
                Some(expected) => format!("it is a cluster node; expected {expected}"),
                None => return Ok(connection),
            }
        }
        Err(error) => DialError::for_server(&error),
    };
    Err(unreadable(format!("{address}: {problem}")))
}

/// Reads the lines of INFO such as `db2:keys=10,expires=0`.
pub fn database_sizes(info: &str) -> Vec<(u32, u64)> {
    let sizes = info.lines().filter_map(|line| {
        let (db, counts) = line.strip_prefix("db")?.split_once(":keys=")?;
        Some((db.parse().ok()?, counts.split(',').next()?.parse().ok()?))
    });
    sizes.collect()
}

pub async fn answered_within<T>(
    deadline: Duration,
    step: impl Future<Output = std::io::Result<T>>,
) -> Result<T, Error> {
    let result =
        timeout(deadline, step).await.map_err(|_| unreadable("it did not answer in time"))?;
    result.map_err(unreadable)
}

pub fn unreadable(why: impl Display) -> Error {
    Error::Source(why.to_string())
}
