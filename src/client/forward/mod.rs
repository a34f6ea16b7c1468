//! The pipelined path. It connects a client's `Pipeline` to the links and the clock.

mod messages;
mod parts;
mod receive;
mod retry;
mod send;

pub use messages::release_messages;
pub use retry::recover;
pub use send::{Sender, Sent};
