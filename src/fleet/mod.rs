//! The proxies of one cluster, which know each other through records in that cluster alone.
//!
//! ```text
//! upkeep ──► layouts   which settings are in use; all that older proxies announce
//!    └─────► members   one entry for each proxy, which it renews
//! sums ────► rates     what all proxies together do in a second
//! ```
//!
//! All of it runs on the control thread, over one connection. No request waits for it. A flush or
//! an eviction can delete any record, so each proxy writes its own back.

mod connections;
mod layouts;
mod members;
mod records;
mod state;
mod sums;
mod upkeep;

pub use connections::name_subscriber;
pub use layouts::disagreement;
pub use state::Fleet;
pub use sums::Rate;
pub use upkeep::take_part;
