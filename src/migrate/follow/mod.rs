//! One engine keeps a copy of a keyspace in step while clients write, and switches the proxies to it.
//! Import, export and remap differ only in their two [`end`]s.
//!
//! ```text
//! job ───► run ───┬─► follower ─┬─► changes   which keys to read again
//!          ▲      │             └─► copier    DUMP and RESTORE, or `values`; `marks`
//!  switch ─┘      └─► attempt ─► the proxies pause ─► commit ─► tidy
//! ```

mod attempt;
mod changes;
mod company;
mod copier;
mod counters;
mod display;
mod end;
mod follower;
mod functions;
mod job;
mod marks;
mod run;
mod session;
mod switch;
mod tidy;
mod values;

pub use company::FOLLOWER;
pub use job::{Direction, Ending, FollowOptions, Job, ledger_of};
pub use switch::{SwitchOptions, switch};
