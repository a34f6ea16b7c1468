//! Moving existing data to the names that the `keyspace` settings store it under.
//!
//! [`remap`] and [`import`] each list the keys of a [`transfer::Source`] and hand them to one
//! [`transfer::Transfer`]. Neither keeps any state: a key is written only where none exists, and an
//! old name goes only when the new one holds the same value, so any run can be cut off and repeated.

mod error;
mod hidden;
mod import;
mod native;
mod remap;
mod report;
mod standalone;
mod transfer;

pub use error::Error;
pub use hidden::hidden_by_pins;
pub use import::{ImportOptions, import};
pub use native::native_databases;
pub use remap::{RemapOptions, problems, remap};
pub use report::Report;
pub use standalone::{SourceAccess, answered_within, database_sizes, unreadable};
