//! CLIENT TRACKING.

mod broadcast;
mod redirect;
mod tracker;

pub use redirect::{Address, Inbox, Invalidation};
pub use tracker::{Cache, Tracker, Trackers};
