//! What is done with a read of a hot key, and why.

use futures_util::future::LocalBoxFuture;

use crate::resp::Reply;

/// Where a read gets its answer.
pub enum HotRead {
    Owner,
    Ready(Reply),
    /// Falls back to the owner by itself.
    Later(LocalBoxFuture<'static, Reply>),
}

/// Why a hot key's reads go to its owner.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("hot_keys.mode is detect")]
    OnlyDetecting,
    #[error("clients.auth is cluster, and only the original knows what a user may read")]
    ClusterUsers,
    #[error("it is hot by its writes, which cannot be spread")]
    OnlyWritten,
    #[error("it is hot in the fleet, but this proxy reads it too rarely to gain from spreading it")]
    TooFewReads,
    #[error("it matches hot_keys.never")]
    Never,
    #[error("none of its reads so far could be answered by anything but the original")]
    NoSuitableRead,
    #[error("it changes too often for spreading to gain anything")]
    ChangesTooOften,
    #[error("it is larger than hot_keys.max_value")]
    TooLarge,
    #[error("the cache has reached hot_keys.cache_size")]
    NoRoom,
    #[error("it does not exist, so there is nothing to copy")]
    Missing,
    #[error("it has fields that expire, which a copy's master would do by its own clock")]
    FieldsExpire,
    #[error("there is no other master to hold a copy")]
    NoOtherMaster,
    #[error("spreading it failed: {0}")]
    Failed(String),
}

#[derive(Clone)]
pub enum Status {
    Cached,
    /// With the addresses of the masters that hold a copy.
    Copied(Vec<String>),
    LeftAlone(Obstacle),
}

impl Status {
    /// Decides whose word counts when workers differ.
    pub fn significance(&self) -> u8 {
        match self {
            Self::LeftAlone(Obstacle::NoSuitableRead) => 0,
            Self::LeftAlone(Obstacle::TooFewReads) => 1,
            Self::LeftAlone(_) => 2,
            Self::Cached | Self::Copied(_) => 3,
        }
    }
}
