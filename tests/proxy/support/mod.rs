//! What the tests are written with. Helpers panic on failure, so tests need no error handling.
//!
//! ```ignore
//! let cluster = Cluster::start();
//! let proxy = Proxy::start(&cluster);
//! let mut client = proxy.client();
//! assert_eq!(client.call("SET a 1"), "OK");
//! cluster.move_slot(slot_of("a"), 0);
//! assert_eq!(client.call("INCR a"), 2);
//!
//! // Where a standalone server defines the right answer, let it:
//! compare_script("SET a 1 \n MGET a b c");
//! ```
//!
//! In a new cluster of three masters, keys `b`, `c` and `a` live on nodes 0, 1 and 2.

mod client;
mod cluster;
mod command;
mod differential;
mod pool;
mod proxy;
mod relay;
mod self_test;
mod tls;
mod tools;
mod topology;
mod value;
mod wait;

pub use slotmux::demo::{ClusterPlan, Port, Server};

pub use self::{
    client::*, cluster::*, command::*, differential::*, proxy::*, relay::*, tls::*, tools::*,
    topology::*, value::*, wait::*,
};
