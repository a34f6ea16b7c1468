//! Settings from a file, variables and flags, parsed into valid types.
//!
//! `load` turns each source into `yaml` nodes and offers them to the table in `keys`, which fills
//! a `draft`. The draft checks the keys against each other and becomes the [`Settings`].

mod address;
mod draft;
mod error;
mod keys;
mod load;
mod reload;
mod secret;
mod seeds;
mod server;
mod settings;
#[cfg(test)]
mod tests;
mod tls;
mod values;
mod yaml;

pub(crate) use address::{Address, ListenAddress};
pub(crate) use error::ConfigError;
pub(crate) use load::Flags;
pub(crate) use secret::Secret;
pub(crate) use server::ServerUrl;
pub(crate) use settings::{
    AdminRemote, Atomic, AuthMode, ClientSettings, ClusterSettings, CrossSlot, HotKeyMode,
    KeyspaceSettings, LogFormat, LogSettings, ReadFrom, Settings,
};
pub(crate) use tls::ClientTls;
pub use tls::ClusterTls;

/// The settings in force, which a reload replaces.
pub(crate) type LiveSettings = tokio::sync::watch::Receiver<std::sync::Arc<Settings>>;
