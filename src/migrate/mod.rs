//! Moving existing data to the names that the `keyspace` settings store it under.
//!
//! [`remap`] and [`import`] each list the keys of a [`transfer::Source`] and hand them to one
//! [`transfer::Transfer`]. Neither keeps any state: a key is written only where none exists, and an
//! old name goes only when the new one holds the same value, so any run can be cut off and repeated.
//!
//! With clients at work, and for [`export`], the engine in [`follow`] does the copying.

mod batch;
mod error;
mod export;
mod follow;
mod hidden;
mod import;
mod native;
mod pace;
mod remap;
mod report;
mod standalone;
mod transfer;

pub use error::Error;
pub use export::{ExportOptions, export};
pub use follow::{Ending, FOLLOWER, SwitchOptions, switch};
pub use hidden::hidden_by_pins;
pub use import::{ImportOptions, import};
pub use native::native_databases;
pub use remap::{RemapOptions, problems, remap};
pub use standalone::{SourceAccess, answered_within, database_sizes, unreadable};
