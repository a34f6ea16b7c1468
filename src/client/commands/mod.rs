//! Requests that have the connection to themselves, and those that the proxy answers itself.

mod auth;
pub mod guarded;
mod list;
mod local;
mod operation;
pub mod sentinel;
mod unknown;

pub use auth::{NOAUTH, verify};
pub use local::ping;
pub use operation::Operation;
pub use unknown::{is_http_request_line, learn_command, unknown_here};
