//! What a command is: its arity, its keys, its flags, and how slotmux treats it.
//!
//! The treatment is in the table in [`special`]. The rest is learned from the cluster's `COMMAND`
//! reply, so module commands and future ones route correctly. No other module looks at a command's
//! name to decide anything: it reads a column.

mod call;
mod columns;
mod definition;
mod deny;
mod keys;
mod sentinel;
mod special;
mod table;

pub(crate) use call::Call;
pub use columns::Kind;
pub(crate) use columns::*;
pub(crate) use definition::Command;
pub(crate) use deny::DenyList;
pub(crate) use keys::{
    Begin, Extent, KeyAccess, KeyLayout, KeyPosition, KeySpec, sort_options, stream_options,
};
pub(crate) use sentinel::Sentinel;
pub(crate) use special::take_of;
pub(crate) use special::{changes_streams_unreported, swaps_databases};
pub use table::CommandTable;
pub(crate) use table::is_http;
