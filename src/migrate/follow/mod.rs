//! Keeps a copy of a keyspace in step while clients write, and switches the proxies to it.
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
mod recovery;
mod run;
mod session;
mod switch;
mod tidy;
mod values;

pub use company::FOLLOWER;
pub use end::is_own_on_server;
pub use job::{Direction, Ending, FollowOptions, Job};
pub use recovery::{ledger_of, make_way};
pub use switch::{SwitchOptions, switch};
