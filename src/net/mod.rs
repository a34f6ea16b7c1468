//! Sockets and their buffers, for clients and nodes alike.
//!
//! Buffers belong to the worker and are lent to a connection only while it has bytes in them, so
//! an idle connection holds none. Output is collected during a turn of the event loop and each
//! socket is written once at its end.

mod aside;
mod backlog;
mod budget;
mod inbox;
mod outbox;
mod pacer;
mod piece;
mod reactor;
mod stream;
mod turns;
mod wire;

pub use aside::{aside_if, block_on};
pub use backlog::{Backlog, ShortReplies};
pub use budget::{Budget, Charge, Pressure, Reservation};
pub use inbox::Inbox;
pub use piece::{LARGE, Piece, append};
pub use reactor::{Output, Reactor, TURN_BYTES};
pub use stream::{Stream, keep_alive};
pub use turns::{AT_ONCE, Signal, Turn, in_turns, visit};
pub use wire::Wire;
