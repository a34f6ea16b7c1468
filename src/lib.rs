//! slotmux makes a Redis or Valkey Cluster look like one standalone server.
//!
//! The public items exist for the binary, the tests and the benchmarks; they are not a stable API.
//! `docs/architecture.md` has the module map.

pub mod admin;
pub mod cli;
pub mod client;
pub mod cluster;
pub mod command;
pub mod config;
pub mod demo;
pub mod execute;
pub mod hotkeys;
pub mod keyspace;
pub mod metrics;
pub mod migrate;
pub mod net;
pub mod resp;
pub mod server;
