//! What a command is: its arity, its keys, its flags, and how slotmux treats it.
//!
//! Everything but the treatment is learned from the cluster's `COMMAND` reply, so module commands
//! and future ones route correctly.

mod call;
mod keys;
mod special;
mod table;

pub use call::Call;
pub use keys::{
    Begin, Extent, KeyAccess, KeyLayout, KeyPosition, KeySpec, SortOptions, StreamOptions,
    sort_options, stream_options,
};
pub use special::{AcrossSlots, Kind, Local, Merge, PubSub, Script, Wide};
pub use table::CommandTable;

use crate::resp::{Reply, Request};

/// A command or subcommand. Commands are learned once and never forgotten, hence `&'static`.
#[derive(Debug)]
pub struct Command {
    /// In lower case; a subcommand is `client|list`.
    pub name: String,
    /// Dense and stable, for per-command counters.
    pub index: usize,
    pub kind: Kind,
    pub across_slots: AcrossSlots,
    pub flags: Flags,
    /// Counts the name; negative means at least that many.
    arity: i64,
    pub keys: KeyLayout,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Flags {
    /// Changes nothing, so it may be sent twice.
    pub read_only: bool,
    /// Its reply depends on the value of its key and on its arguments alone.
    pub pure_read: bool,
    /// Allowed before authentication.
    pub no_auth: bool,
    /// Not allowed inside MULTI.
    pub no_multi: bool,
    /// Left out of MONITOR.
    pub admin: bool,
    /// Its second argument names a subcommand.
    pub container: bool,
    pub subcommand: bool,
}

impl Command {
    #[inline]
    pub fn accepts_arg_count(&self, count: usize) -> bool {
        let count = count as i64;
        count == self.arity || (self.arity < 0 && count >= -self.arity)
    }

    pub fn arity_error(&self) -> Reply {
        Reply::error(format!("ERR wrong number of arguments for '{}' command", self.name))
    }

    /// Whether the first argument is always the one and only key, as it is for most commands.
    #[inline]
    pub fn has_sole_key(&self) -> bool {
        matches!(self.keys, keys::KeyLayout::Sole(_))
    }

    /// Whether it only ever needs passing to the owner of its first argument.
    #[inline]
    pub fn is_simple(&self) -> bool {
        matches!(self.kind, Kind::Keyed) && self.has_sole_key()
    }

    #[inline]
    pub fn fans_out(&self) -> bool {
        matches!(self.across_slots, AcrossSlots::FanOut { .. })
    }

    /// Appends the places of the request's keys. A malformed key count yields none: the server
    /// rejects such a request wherever it is sent.
    pub fn find_keys(&self, request: Request<'_>, found: &mut Vec<KeyPosition>) {
        self.keys.find(request, found);
    }

    /// Whether the request can wait for data. XREAD and XREADGROUP do so only with BLOCK.
    pub fn blocks(&self, request: Request<'_>) -> bool {
        match self.kind {
            Kind::Blocking => true,
            Kind::StreamRead => keys::stream_options(request).block.is_some(),
            _ => false,
        }
    }
}
