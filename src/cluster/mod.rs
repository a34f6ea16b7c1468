//! Everything that faces the cluster: its topology, connections to its nodes, and redirects.
//!
//! One [`Discovery`] per process finds the topology. Each thread has a [`Cluster`], its own view
//! of which node owns each slot, and reaches the nodes through [`Gateway`]s, one for each user and
//! protocol version. [`Gateway::run`] is the primitive that slower features are built on, and
//! [`Retry`] is the one place that decides what a redirect leads to.

pub(crate) mod builtin_commands;
mod capacity;
mod connection;
mod dialer;
mod discovery;
mod gateway;
mod headroom;
mod health;
mod isolation;
mod learner;
mod lease;
mod link;
mod masters;
mod membership;
mod node;
mod outcome;
mod pool;
mod query;
mod refresher;
mod replicas;
mod report;
mod retry;
mod routes;
mod suspects;
mod topology;
mod watches;
mod window;

pub use connection::Connection;
pub use dialer::{Credentials, DialError, Dialer, Profile, info_field, is_denial};
pub use discovery::{Discovery, ServerFacts, View};
pub use gateway::Gateway;
pub use headroom::{Account, Accounts, Headroom, Share};
pub use isolation::{LinkChoice, LinkSet, Risk};
pub use lease::Lease;
pub use link::{Delivery, Link, Receiver};
pub use masters::Survey;
pub use node::Node;
pub use outcome::{Failure, Outcome, Reason, Refusal};
pub use pool::Sending;
pub use query::{Effect, Query};
pub use refresher::Refresher;
pub use replicas::ReplicaRead;
pub use retry::{Hold, Retry, Target, Waited};
pub use routes::Cluster;
pub use suspects::Suspicion;
pub use topology::{NodeInfo, Topology};
pub use watches::{Watcher, Watches};
