//! What nodes say unasked: messages, keyspace notifications and invalidations.
//!
//! ```text
//!                              ┌── Relay ◄──────────── Upstream on one node ────┐
//! Subscriptions ◄─ Subscribers ┤                                                ├─ Feed ◄─ node
//! (one client)     (one topic) └── Source ◄─ Filter ◄─ Upstreams on every node ─┘
//!
//! Tracker ◄─┬── the tracking links that its reads travel on
//!           └── Broadcast ◄─ a Feed to every master
//! ```
//!
//! A worker's [`Hub`] holds these together, and the process's [`Registry`] counts subscribers.
//! A subscriber that may have missed a message is disconnected: see [`Recipient::disconnect`].

mod account;
mod announced;
mod announcer;
mod checkpoint;
mod counts;
mod events;
mod feed;
mod feeds;
mod gate;
mod hub;
mod loss;
mod markers;
mod outage;
mod overlap;
mod publish;
mod questions;
mod registry;
mod relay;
mod subscribers;
mod subscriptions;
mod topic;
mod topics;
mod tracking;
mod upstream;

pub use announcer::announce_subscribers;
pub use counts::{amend_publish, query};
pub use gate::Recipient;
pub use hub::Hub;
pub use publish::{must_pause, publish};
pub use registry::Registry;
pub use subscriptions::{Change, Subscriptions};
pub use topic::Family;
pub use tracking::{Address, Cache, Inbox, Invalidation, Tracker};
