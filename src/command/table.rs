//! The table of known commands.

use ahash::AHashMap;

use super::keys::KeyLayout;
use super::{Admin, Command, DenyList, Flags, Kind, Wide, special};
use crate::resp::{Reply, Request};

const SHORTCUTS: usize = 1024;

/// Looks commands up by name, in any case. A command keeps its index when it is redefined.
#[derive(Clone)]
pub struct CommandTable {
    by_name: AHashMap<&'static [u8], &'static Command>,
    /// Short names that are all letters, packed into a word. The shorter of two keeps their place.
    shortcuts: Box<[(u64, Option<&'static Command>); SHORTCUTS]>,
    commands: Vec<&'static Command>,
    /// Definitions that were replaced. Nodes of two versions can bring them back in turn.
    former: Vec<&'static Command>,
    version: usize,
}

impl Default for CommandTable {
    /// The commands that need no cluster.
    fn default() -> Self {
        let mut table = Self::empty();
        for name in special::own_names() {
            if let Some((container, _)) = name.split_once('|') {
                let flags = Flags { container: true, ..Flags::default() };
                table.define(Command::new(container, -2, flags, KeyLayout::none()));
            }
            table.define(Command::new(name, 0, Flags::default(), KeyLayout::none()));
        }
        table
    }
}

impl CommandTable {
    /// The most commands that a table holds.
    pub const CAPACITY: usize = 2048;

    fn empty() -> Self {
        Self {
            by_name: AHashMap::new(),
            shortcuts: Box::new([(0, None); SHORTCUTS]),
            commands: Vec::new(),
            former: Vec::new(),
            version: 0,
        }
    }

    /// Grows whenever a command is added or redefined.
    pub fn version(&self) -> usize {
        self.version
    }

    /// A table for look-ups that finds none of the denied commands.
    pub fn without(&self, denied: DenyList<'_>) -> Self {
        let mut table = Self::empty();
        self.by_name.values().filter(|it| !denied.covers(it)).for_each(|it| table.enter(it));
        table
    }

    /// Makes look-ups miss all but the local commands, until they are learned again.
    pub fn forget(&mut self) {
        let is_own = |it: &Command| {
            special::own_names()
                .any(|own| own == it.name || own.split('|').next() == Some(&it.name))
        };
        self.shortcuts.fill((0, None));
        let known = std::mem::take(&mut self.by_name).into_values();
        known.filter(|it| is_own(it)).for_each(|it| self.enter(it));
    }

    /// Takes on the commands of another table, which may have given them other indexes.
    pub fn replace_with(&mut self, other: &Self) {
        self.forget();
        other.by_name.values().for_each(|command| self.define(Command::clone(command)));
    }

    /// Adds the commands of a `COMMAND` reply, and redefines those that it describes otherwise.
    pub fn learn(&mut self, entries: &Reply) {
        for entry in entries.elements() {
            let fields: Vec<_> = entry.elements().collect();
            let [name, arity, flags, _, _, _, categories, tips, key_specs, subcommands, ..] =
                &fields[..]
            else {
                continue;
            };
            let words = |list: &Reply| list.elements().map(|word| word.text()).collect::<Vec<_>>();
            let (name, flags, tips) = (name.text().to_lowercase(), words(flags), words(tips));
            let has = |wanted: &str| flags.iter().any(|flag| flag == wanted);
            let is_own = special::own_names().any(|own| own == name);
            let mut command = match self.named(&name).filter(|_| is_own) {
                Some(own) => own.clone(),
                None => {
                    let flags = Flags {
                        read_only: has("readonly"),
                        pure_read: !tips.iter().any(|tip| tip.starts_with("nondeterministic")),
                        no_multi: has("no_multi"),
                        grows: has("denyoom"),
                        plain_reply: !has("module")
                            && words(categories).iter().any(|it| special::has_plain_replies(it)),
                        admin: has("admin"),
                        container: subcommands.elements().next().is_some(),
                        module: has("module"),
                        ..Flags::default()
                    };
                    let keys = if special::uses_index(&name) {
                        KeyLayout::none()
                    } else {
                        KeyLayout::learn(key_specs)
                    };
                    let mut command =
                        Command::new(&name, arity.as_integer().unwrap_or(-1), flags, keys);
                    if command.kind == Kind::Unlisted {
                        command.kind = usual_kind(&command, has, &tips);
                    }
                    command.flags.read_only |= command.kind == Kind::AnyMaster && !has("write");
                    command.flags.pure_read &=
                        command.flags.read_only && command.kind == Kind::Keyed;
                    command
                }
            };
            (command.categories, command.flags.no_script) = (words(categories), has("noscript"));
            self.define(command);
            self.learn(subcommands);
        }
    }

    /// The command or subcommand that a request names.
    #[inline(always)]
    pub fn find(&self, request: Request<'_>) -> Option<&'static Command> {
        if let Some((word, place)) = pack(request.arg(0))
            && self.shortcuts[place].0 == word
        {
            return self.shortcuts[place].1;
        }
        self.find_by_name(request)
    }

    fn find_by_name(&self, request: Request<'_>) -> Option<&'static Command> {
        let command = self.get(&[request.arg(0)])?;
        match request.get(1) {
            Some(member) if command.flags.container => self.get(&[request.arg(0), b"|", member]),
            // A subcommand's full name is not a way to call it.
            _ if command.flags.subcommand => None,
            _ => Some(command),
        }
    }

    /// A command by its full name, such as `get` or `client|list`.
    pub fn named(&self, name: &str) -> Option<&'static Command> {
        self.get(&[name.as_bytes()])
    }

    pub fn all(&self) -> &[&'static Command] {
        &self.commands
    }

    fn get(&self, pieces: &[&[u8]]) -> Option<&'static Command> {
        let (mut name, mut length) = ([0; MAX_NAME], 0);
        for piece in pieces {
            name.get_mut(length..length + piece.len())?.copy_from_slice(piece);
            length += piece.len();
        }
        name[..length].make_ascii_lowercase();
        self.by_name.get(&name[..length]).copied()
    }

    fn define(&mut self, mut command: Command) {
        let index = self.commands.iter().position(|known| known.name == command.name);
        command.index = index.unwrap_or(self.commands.len());
        let known = self.commands.get(command.index).copied();
        if let Some(known) = known.filter(|known| **known == command) {
            return self.enter(known);
        } else if command.index == Self::CAPACITY {
            return;
        }
        let command = match self.former.iter().position(|former| **former == command) {
            Some(place) => self.former.swap_remove(place),
            None => Box::leak(Box::new(command)),
        };
        match known {
            Some(_) => {
                self.former.push(std::mem::replace(&mut self.commands[command.index], command))
            }
            None => self.commands.push(command),
        }
        self.version += 1;
        self.enter(command);
    }

    fn enter(&mut self, command: &'static Command) {
        self.by_name.insert(command.name.as_bytes(), command);
        let is_plain =
            !command.flags.container && command.name.bytes().all(|it| it.is_ascii_lowercase());
        if let Some((word, place)) = pack(command.name.as_bytes()).filter(|_| is_plain)
            && self.shortcuts[place]
                .1
                .is_none_or(|it| (it.name.len(), &it.name) >= (command.name.len(), &command.name))
        {
            self.shortcuts[place] = (word, Some(command));
        }
    }
}

/// The kind of a command that the table gives none. A module's tips say how to route one without keys.
fn usual_kind(command: &Command, has_flag: impl Fn(&str) -> bool, tips: &[String]) -> Kind {
    let tip = |name: &str| tips.iter().find_map(|tip| tip.strip_prefix(name));
    match (tip("request_policy:"), tip("response_policy:")) {
        _ if special::uses_index(&command.name) => Kind::Wide(Wide::Module),
        _ if !command.keys.is_empty() && has_flag("blocking") => Kind::Blocking,
        _ if !command.keys.is_empty() => Kind::Keyed,
        _ if !command.flags.module => Kind::Unlisted,
        (None, _) if has_flag("readonly") || has_flag("write") => Kind::Wide(Wide::Module),
        (None, _) => Kind::AnyMaster,
        (Some("all_shards"), Some("all_succeeded")) => Kind::Wide(Wide::EveryMaster),
        (Some("all_shards"), Some("agg_sum")) => Kind::Wide(Wide::Sum),
        (Some("all_shards"), Some("agg_min")) => Kind::Wide(Wide::Minimum),
        (Some("all_nodes"), Some("all_succeeded")) => {
            Kind::Wide(Wide::AdminEveryNode(Admin::Nothing))
        }
        _ => Kind::Refused("its replies from several nodes cannot be merged"),
    }
}

/// A web page can make a browser send a request whose body would be read as commands.
pub fn is_http(request: Request<'_>) -> bool {
    request.is(0, "post") || request.is(0, "host:")
}

/// A name of three to eight bytes with its letters in lower case, and its place among the shortcuts.
#[inline(always)]
fn pack(name: &[u8]) -> Option<(u64, usize)> {
    // Two loads that may overlap take the place of a loop over the bytes.
    let word = match (name, name.first_chunk(), name.last_chunk()) {
        (&[a, b, c], ..) => u64::from(u32::from_le_bytes([a, b, c, 0]) | 0x20_2020),
        (_, Some(first), Some(last)) if name.len() <= 8 => {
            let lower = |half: &[u8; 4]| u64::from(u32::from_le_bytes(*half) | 0x2020_2020);
            lower(first) | lower(last) << (8 * (name.len() - 4))
        }
        _ => return None,
    };
    Some((word, (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SHORTCUTS.ilog2())) as usize))
}

/// Longer than any command's name; bounds the work spent on a huge one.
const MAX_NAME: usize = 128;
