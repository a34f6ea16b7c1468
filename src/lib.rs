//! slotmux makes a Redis or Valkey Cluster look like one standalone server.
//!
//! Only what the binary, the tests and the benchmark import is public, and it is not a stable API.
//! `docs/architecture.md` has the module map.

mod admin;
mod advice;
pub mod cli;
mod client;
mod cluster;
pub mod command;
pub mod config;
pub mod demo;
mod execute;
mod fleet;
mod hotkeys;
pub mod keyspace;
mod metrics;
mod migrate;
mod net;
mod plan;
pub mod resp;
mod server;
