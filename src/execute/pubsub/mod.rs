//! What nodes say unasked: messages, keyspace notifications and invalidations.
//!
//! ```text
//!                           ┌── Relay ◄─────────── Tap on one node ─────┐
//! Subscriptions ◄─ Audience ┤                                           ├─ Feed ◄─ node
//! (one client)   (one topic)└── Source ◄─ Sieve ◄─ Taps on every node ──┘
//!
//! Tracker ◄─┬── the tracking links that its reads travel on
//!           └── Broadcast ◄─ a Feed to every master
//! ```
//!
//! A worker's [`Hub`] holds these together, and the process's [`Registry`] counts subscribers.

mod audience;
mod broadcast;
mod counts;
mod event_names;
mod feed;
mod gate;
mod hub;
mod registry;
mod relay;
mod sieve;
mod source;
mod subscriptions;
mod tap;
mod topic;
mod tracker;

pub use audience::Recipient;
pub use counts::{amend_publish, query};
pub use hub::Hub;
pub use registry::Registry;
pub use subscriptions::{Change, Subscriptions};
pub use topic::Family;
pub use tracker::Tracker;
