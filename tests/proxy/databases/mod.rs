//! Numbered databases and pins: keys are stored under other names, and no client can tell.

mod between;
mod names;
mod pins;
pub mod places;
mod whole_database;
