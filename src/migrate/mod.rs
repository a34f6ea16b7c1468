//! Moving keys into the cluster, to other stored names, and out again.
//!
//! Every run lists keys with [`scan`], reads them with [`dumps`] and talks in a [`batch`]. Two sets of
//! rules say what it may write:
//!
//! ```text
//! follow    --follow, --replace and every export: marks its copies, and keeps them in step
//! offline   any other import or remap: never overwrites, and keeps no state
//! ```

mod batch;
mod dumps;
mod error;
mod export;
mod follow;
mod hidden;
mod import;
mod native;
mod offline;
mod pace;
mod remap;
mod report;
mod scan;
mod standalone;

pub use error::Error;
pub use export::{ExportOptions, export};
pub use follow::{Ending, FOLLOWER, SwitchOptions, switch};
pub use hidden::{hidden_by_pins, problems};
pub use import::{ImportOptions, import};
pub use native::native_databases;
pub use remap::{RemapOptions, remap};
pub use standalone::{SourceAccess, answered_within, database_sizes, unreadable};
