//! Why a run stops before its end.

use crate::cluster::Failure;
use crate::resp::Reply;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the cluster failed: {0}")]
    Cluster(String),
    #[error("{0}")]
    Unavailable(String),
    /// Trying again will not help.
    #[error("{0}")]
    Refused(String),
    #[error("cannot read the source: {0}")]
    Source(String),
    #[error(
        "the cluster cannot read the dumped value, as it comes from a newer or different server; \
         its nodes must run the version that wrote the value, or a later one"
    )]
    DumpFormat,
    #[error(
        "the source has keys in database {db}, but keyspace.databases is {databases}; raise it, \
         or choose databases with --database"
    )]
    TooFewDatabases { db: u32, databases: u32 },
    #[error("slots moved or a master changed during the scan, so keys may be left; run it again")]
    Resharded,
    #[error(
        "proxies with other keyspace settings are running, and would lose sight of the moved \
         keys; pass the right settings, or stop those proxies and wait 30 seconds, or add --force"
    )]
    OtherProxies,
    #[error(
        "cannot read which settings the running proxies have: slot 0 may be migrating, or the user \
         may lack TIME and ZRANGE; try again, or add --force"
    )]
    UnknownProxies,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Cluster(failure.to_string())
    }
}

impl From<crate::fleet::Problem> for Error {
    fn from(problem: crate::fleet::Problem) -> Self {
        match problem {
            crate::fleet::Problem::Unavailable(why) => Self::Unavailable(why),
            other => Self::Refused(other.to_string()),
        }
    }
}

/// A node's error reply.
impl From<Reply> for Error {
    fn from(error: Reply) -> Self {
        if error.is_error_of("ERR DUMP payload version") {
            return Self::DumpFormat;
        }
        if crate::cluster::is_denial(&error) {
            return Self::Refused(format!("a server refused: {}", error.text()));
        }
        Self::Cluster(error.text())
    }
}
