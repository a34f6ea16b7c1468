//! Locks, and the commit of a fixed list of commands. [`protocol`] explains the steps.

pub mod guard;
pub mod lua;
pub mod nodes;
pub mod protocol;
pub mod record;
#[cfg(test)]
mod simulation;
pub mod turns;
