//! The clients' side of the proxy.
//!
//! ```text
//! connection ─► dispatch ─┬─► forward/send ──► link ──► forward/receive ─┬─► socket
//!  (reads, paces)         │                          (refused) ▼         │
//!                         │                           forward/retry ─────┤
//!                         └─► commands (alone; local ones and `execute`) ┘
//! ```
//!
//! Forwarded requests are pipelined. Anything else is an *operation*, which starts when the
//! client's earlier requests have been answered and holds back its later ones.
//!
//! | Folder | Owns |
//! |---|---|
//! | `ordering/` | The order of requests and replies. No I/O. |
//! | `worker/` | What the clients of a thread, and of the process, share. |
//! | `socket/` | One connection's output, its memory and its life. |
//! | `state/` | Its session, transaction, subscriptions, tracking and monitor. |
//! | `forward/`, `commands/` | The two ways to serve a request. |
//! | `upkeep/` | Periodic checks of all clients. |

mod commands;
mod connection;
mod dispatch;
mod forward;
mod frontend;
mod holding;
mod intake;
mod ordering;
mod registry;
mod socket;
mod state;
mod switching;
mod upkeep;
mod worker;

pub use frontend::Frontend;
pub use registry::Clients;
pub use socket::Peer;
