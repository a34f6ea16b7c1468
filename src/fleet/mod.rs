//! The proxies of one cluster, which know each other through records in that cluster alone.
//!
//! ```text
//! upkeep ──► layouts   which settings are in use; all that older proxies announce
//!    └─────► members   one entry for each proxy, which it renews
//! sums ────► rates     what all proxies together do in a second
//! ledger ──► home      where the keys are served from, as switches have decided
//! board                how a follower, `slotmux switch` and the proxies arrange a switch
//! ```
//!
//! All of it runs on the control thread, over one connection. No request waits for it. A flush or
//! an eviction can delete any record, so each proxy writes its own back.

mod board;
mod connections;
mod home;
mod layouts;
mod ledger;
mod members;
mod records;
mod state;
mod sums;
mod upkeep;

pub use board::{Answer, Board, Notice, Progress, Request, TERM, Verdict};
pub use connections::end_subscribers;
pub use home::{Decisions, Home, Route, Server};
pub use layouts::{disagreement, has_older_proxies};
pub use ledger::{Ledger, Phase, Record, record_key};
pub use members::living;
pub use records::{Problem, Records, after};
pub use state::Fleet;
pub use sums::Rate;
pub use upkeep::{period, take_part};
