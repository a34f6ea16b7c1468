//! Everything that faces the cluster: its topology, connections to its nodes, and redirects.
//!
//! One [`Discovery`] per process finds the topology. Each thread has a [`Cluster`], its own view
//! of which node owns each slot, and reaches the nodes through [`Gateway`]s, one for each user and
//! protocol version. [`Gateway::run`] is the primitive that slower features are built on, and
//! `policy.rs` is the one place that decides what a redirect or a lost connection leads to.

mod assurance;
pub(crate) mod builtin_commands;
mod capacity;
mod connection;
mod dialer;
mod discovery;
mod events;
mod exchange;
mod failure;
mod gateway;
mod headroom;
mod health;
mod hold;
mod idle;
mod info;
mod isolation;
mod kept;
mod learner;
mod lease;
mod link;
mod masters;
mod membership;
mod node;
mod outcome;
mod pipe;
mod policy;
mod query;
mod reason;
mod refresher;
mod registry;
mod replicas;
mod report;
mod retry;
mod routes;
mod standalone;
mod suspects;
mod throttle;
mod topology;
mod upkeep;
mod watches;
mod window;

pub use connection::Connection;
pub use dialer::{Credentials, DialError, Dialer, Identity, Profile};
pub use discovery::{Discovery, ServerFacts, View};
pub use failure::Failure;
pub use gateway::{Cluster, Gateway};
pub use headroom::{Account, Accounts, Headroom, Share};
pub use hold::{Hold, Waited};
pub use info::{info_field, is_denial};
pub use isolation::{LinkChoice, LinkSet, Risk};
pub use lease::Lease;
pub use link::{Delivery, Link, Receiver};
pub use masters::Survey;
pub use node::{Node, Target};
pub use outcome::{Outcome, Refusal};
pub use pipe::serve_pipe;
pub use policy::{FeedLoss, after_feed_loss, after_loss};
pub use query::{Effect, Query};
pub use reason::Reason;
pub use refresher::Refresher;
pub use replicas::ReplicaRead;
pub use retry::Retry;
pub use suspects::Suspicion;
pub use throttle::Sending;
pub use topology::{NodeInfo, NodeLine, Topology};
pub use watches::{Watcher, Watches};
