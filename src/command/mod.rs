//! What a command is: its arity, its keys, its flags, and how slotmux treats it.
//!
//! Everything but the treatment is learned from the cluster's `COMMAND` reply, so module commands
//! and future ones route correctly.

mod call;
mod deny;
mod keys;
mod modules;
mod special;
mod table;

pub use call::Call;
pub use deny::DenyList;
pub use keys::{
    Begin, Extent, KeyAccess, KeyLayout, KeyPosition, KeySpec, SortOptions, StreamOptions,
    sort_options, stream_options,
};
pub use special::{AcrossSlots, Frame, Kind, Local, Merge, PubSub, Script, Wide};
pub use table::CommandTable;

use crate::resp::{Reply, Request};

/// A command or subcommand. Each definition that is learned is kept for good, hence `&'static`.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// Its ACL categories, such as `@write`.
    categories: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// Changes nothing, so it may be sent twice.
    pub read_only: bool,
    /// Its reply depends on the value of its key and on its arguments alone.
    pub pure_read: bool,
    /// Allowed before authentication.
    pub no_auth: bool,
    /// Not allowed inside MULTI.
    pub no_multi: bool,
    /// Not allowed inside a script.
    pub no_script: bool,
    /// Left out of MONITOR.
    pub admin: bool,
    /// Its second argument names a subcommand.
    pub container: bool,
    pub subcommand: bool,
    /// A node knows of its first key only, so it does not notice when another has migrated.
    pub hides_keys: bool,
    /// A module provides it.
    pub module: bool,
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

    /// Whether every request is nothing but keys with their values, and can be split among them.
    #[inline]
    pub fn fans_out(&self) -> bool {
        matches!(self.across_slots, AcrossSlots::FanOut { frame: Frame::Bare, .. })
    }

    /// The least number of arguments, the name included.
    pub fn least_arg_count(&self) -> usize {
        self.arity.unsigned_abs() as usize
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
