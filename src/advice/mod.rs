//! Works out the pins that keep keys together. Errors, the log, the status page and `plan` use it.
//!
//! A [`Tie`] is a set of keys that must share a slot. [`Ties`] keeps one example of each kind in
//! bounded memory, and [`solve`] turns them into the narrowest pins that serve them all. No I/O.

mod bystanders;
mod candidates;
mod entry;
mod names;
mod rules;
mod solver;
#[cfg(test)]
mod tests;
mod tie;
mod ties;
mod widening;
mod words;

pub use bystanders::Bystanders;
pub use entry::{AtomicEntry, Entry};
pub use solver::solve;
pub use tie::{Anchor, Member, Tie};
pub use ties::Ties;
pub use words::common_length;
