//! Numbered databases and pins: keys are stored under other names, and no client can tell.

mod between;
mod counting;
mod groups;
mod moving;
mod names;
mod pins;
pub mod places;
mod restricted;
mod whole_database;
