//! Keyspace notifications, merged from all nodes.

mod filter;
mod handover;
mod migration;
pub mod names;
mod recent;
mod replicas;
mod source;

pub use filter::Filter;
pub use source::{LateUpstreams, Source};
