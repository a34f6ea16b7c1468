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
//! A subscriber that may have missed a message is disconnected: see [`Recipient::disconnect`].

mod audience;
mod broadcast;
mod counts;
mod event_names;
mod feed;
mod gate;
mod handover;
mod hub;
mod loss;
mod overlap;
mod owners;
mod publish;
mod redirect;
mod registry;
mod relay;
mod roles;
mod share;
mod sieve;
mod source;
mod subscriptions;
mod tally;
mod tap;
mod topic;
mod tracker;

pub use audience::Recipient;
pub use counts::{amend_publish, query};
pub use hub::Hub;
pub use publish::{must_pause, spublish};
pub use redirect::{Address, Inbox, Invalidation};
pub use registry::Registry;
pub use subscriptions::{Change, Subscriptions};
pub use topic::Family;
pub use tracker::{Cache, Tracker};
