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
mod settings;
#[cfg(test)]
mod tests;
pub mod tls;
mod values;
mod yaml;

pub use address::{Address, AddressError, ListenAddress};
pub use error::ConfigError;
pub use load::Flags;
pub use secret::Secret;
pub use settings::{
    AdminRemote, AuthMode, ClientSettings, ClusterSettings, CrossSlot, HotKeyMode, HotKeySettings,
    KeyspaceSettings, LogFormat, LogSettings, ReadFrom, Settings,
};
pub use tls::{ClientTls, ClusterTls};

/// The settings in force, which a reload replaces.
pub type LiveSettings = tokio::sync::watch::Receiver<std::sync::Arc<Settings>>;
