//! One command: what a server says about it, and what its row in the table adds.

use super::columns::{
    AcrossSlots, Flags, Frame, Increment, Kind, Local, Reach, Take, TimeoutAt, Wide,
};
use super::keys::{self, KeyLayout, KeyPosition};
use super::special::{self, Column};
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
    pub(super) categories: Vec<String>,
    timeout: Option<TimeoutAt>,
    pub takes: Option<Take>,
    pub adds: Option<Increment>,
    /// The arguments from this one on may hold a password.
    secret_from: usize,
}

impl Command {
    /// As its row in the table has it, with the given facts where the row is silent.
    pub(super) fn new(name: &str, arity: i64, flags: Flags, keys: KeyLayout) -> Self {
        let mut command = Self {
            name: name.into(),
            index: 0,
            kind: Kind::Unlisted,
            across_slots: AcrossSlots::Refuse,
            flags: Flags {
                subcommand: name.contains('|'),
                about_client: name.starts_with("client|"),
                ..flags
            },
            arity,
            keys,
            categories: Vec::new(),
            timeout: None,
            takes: None,
            adds: None,
            secret_from: usize::MAX,
        };
        special::row(name).iter().for_each(|column| command.set(*column));
        let is_script = matches!(command.kind, Kind::Script(_));
        command.flags.returns_data = is_script
            || special::returns_data(name)
            || command.flags.read_only && !special::only_measures(name);
        command.flags.wakes |= is_script && !flags.read_only;
        if command.keys.is_empty() {
            command.across_slots = AcrossSlots::Refuse;
        }
        command
    }

    fn set(&mut self, column: Column) {
        let flags = &mut self.flags;
        match column {
            Column::Is(kind) => self.kind = kind,
            Column::Own(local, arity, categories) => {
                (self.kind, self.arity) = (Kind::Local(local), arity);
                self.categories = categories.split_whitespace().map(String::from).collect();
            }
            Column::Across(across_slots) => self.across_slots = across_slots,
            Column::Timeout(at) => self.timeout = Some(at),
            Column::Takes(take) => {
                let is_pop = matches!(take, Take::Pop(_) | Take::MultiPop(_));
                self.across_slots = if is_pop { AcrossSlots::FirstOf } else { AcrossSlots::Move };
                self.takes = Some(take);
            }
            Column::Adds(increment) => self.adds = Some(increment),
            Column::SecretFrom(index) => self.secret_from = index,
            Column::Keys(layout) => self.keys = layout(),
            Column::HiddenKeys(specs) => {
                (self.keys, flags.hides_keys) = (KeyLayout::Specs(specs()), true)
            }
            Column::Flag(set) => set(flags),
        }
    }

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

    /// Appends the places of the request's keys. A malformed key count yields one at most, and
    /// the server rejects the request.
    pub fn find_keys(&self, request: Request<'_>, found: &mut Vec<KeyPosition>) {
        self.keys.find(request, found);
    }

    /// Whether the request's reply can hold stored values, as it does for SET with GET.
    pub fn may_return_data(&self, request: Request<'_>) -> bool {
        self.flags.returns_data || (3..request.arg_count()).any(|index| request.is(index, "get"))
    }

    /// Whether the request can wait for data. XREAD and XREADGROUP do so only with BLOCK.
    pub fn blocks(&self, request: Request<'_>) -> bool {
        self.kind == Kind::Blocking || self.find_timeout(request).is_some()
    }

    /// The place of the request's timeout, and whether that is in seconds rather than milliseconds.
    pub fn find_timeout(&self, request: Request<'_>) -> Option<(usize, bool)> {
        Some(match self.timeout? {
            TimeoutAt::FirstInSeconds => (1, true),
            TimeoutAt::LastInSeconds => (request.arg_count() - 1, true),
            TimeoutAt::LastInMilliseconds => (request.arg_count() - 1, false),
            TimeoutAt::Block => (keys::stream_options(request).block?, false),
        })
    }

    /// The arguments, with those that may hold a password replaced.
    pub fn without_secrets<'a>(
        &self,
        args: impl Iterator<Item = &'a [u8]>,
    ) -> impl Iterator<Item = &'a [u8]> {
        args.zip(0..).map(|(arg, index)| if index < self.secret_from { arg } else { b"(redacted)" })
    }

    /// Whether its reply may need a change even where keys are stored under their own names.
    pub fn needs_amending(&self) -> bool {
        matches!(self.kind, Kind::Script(_) | Kind::Publish | Kind::BetweenDatabases)
            || self.keys == KeyLayout::Sort
    }

    /// Whether a client that has just sent it counts as one that writes.
    pub fn may_change_keys(&self) -> bool {
        let is_migration = self.flags.suits_standalone && !self.keys.is_empty();
        match self.kind {
            Kind::Local(local) => local == Local::Exec,
            Kind::Script(_) => !self.flags.read_only && !self.flags.read_only_script,
            Kind::Publish => true,
            _ => !is_migration && self.categories.iter().any(|it| it == "@write"),
        }
    }

    pub fn reach(&self) -> Reach {
        match self.kind {
            Kind::Local(Local::ClusterDisabled) => Reach::Cluster,
            _ if self.flags.no_script => Reach::Named,
            Kind::Wide(Wide::Keys) => Reach::Keys,
            Kind::Wide(Wide::Scan) => Reach::Scan,
            Kind::Local(Local::Select) => Reach::Select,
            Kind::Local(Local::Info) => Reach::Info,
            Kind::BetweenDatabases if !self.has_sole_key() => Reach::Copy,
            Kind::BetweenDatabases | Kind::Wide(_) | Kind::Refused(_) => Reach::Shard,
            _ => Reach::Named,
        }
    }

    /// The subcommands of a container.
    pub fn members<'a>(&'a self, all: &'a [&Self]) -> impl Iterator<Item = &'a Self> {
        all.iter()
            .copied()
            .filter(|it| it.name.split_once('|').is_some_and(|(name, _)| name == self.name))
    }
}
