//! Keeps promises 1 to 3 for one client: replies in order, requests in order, writes at most once.
//!
//! [`Pipeline`] is a state machine without sockets or clocks. Events and the time go in, and it
//! says what to send, what to reply and what to retry. `client/forward/` connects it to the
//! cluster, and `simulation/` to a model of one.

mod hazards;
mod messages;
mod pipeline;
mod recovery;
mod replies;
mod ring;
#[cfg(test)]
mod simulation;
mod window;

pub use hazards::Likeness;
pub use messages::Message;
pub use pipeline::{Pipeline, Way};
pub use recovery::{Action, Answer, Fate, Resend, Step, Unsettled};
pub use replies::{Label, Output, Progress, Ticket};
