//! What a script or function can do that matters in a cluster, as far as its text tells.

use std::sync::OnceLock;

use super::digest::Digest;
use super::lua::{
    Argument, Code, Condition, Conditions, List, Part, Site, Token, Unread, skim, split_shebang,
};
use super::prelude::{Edits, Prelude, shape};
use crate::command::{Call, CommandTable, KeyLayout, Kind, Reach};
use crate::keyspace::is_reserved;
use crate::resp::RequestBuf;

/// These bound the size of an analysis, and the work for each call.
pub const MOST_SITES: usize = 64;
const MOST_LITERALS: usize = 256;
const LONGEST_LITERAL: usize = 64;

#[derive(Default)]
pub struct Analysis {
    /// That of the command table.
    pub version: usize,
    /// It could get a wrong answer even where keys are stored under their own names.
    pub needs_prelude: bool,
    /// And it does so whatever the arguments of a call are.
    pub always_needs_prelude: bool,
    pub has_undeclared_keys: bool,
    /// It calls commands on no keys but its KEYS, and cannot tell stored names from the client's own.
    pub takes_stored_names: bool,
    /// It may call commands at other places than its sites.
    pub has_hidden_calls: bool,
    /// The sites that can be refused. Those that may go beyond their keys come first.
    pub sites: Vec<(Site, Condition)>,
    /// The starts of its strings, which its undeclared keys may be made of.
    pub literals: Vec<Vec<u8>>,
    pub edits: Edits,
    /// The places after `return` in each `return redis.call(...)`, in order, after the shebang.
    pub tail_calls: Vec<usize>,
    /// It is not Lua, as far as the proxy can tell.
    pub is_unreadable: bool,
    wrapped_digest: OnceLock<Digest>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    WholeShard,
    UnknownCommand,
    UndeclaredKey,
    None,
}

impl Analysis {
    /// Of a script, or of one function of a library.
    pub fn new(
        body: &[u8],
        function: Option<&[u8]>,
        commands: &CommandTable,
        prelude: &Prelude,
        most_tokens: usize,
    ) -> Self {
        let text = split_shebang(body).1;
        let mut code = Code::read(text, most_tokens);
        if let (Ok(code), Some(name)) = (&mut code, function) {
            code.narrow_to(name);
        }
        let analysis = match &code {
            Ok(code) => Self::of_parsed(code, commands),
            Err(Unread::TooLarge) => Self::of_skimmed(text, commands),
            // It is either rejected, or run by an engine that the prelude is no use to.
            Err(Unread::NotLua) => Self { has_undeclared_keys: true, ..Self::default() },
        };
        let edits = if function.is_none() {
            prelude.edits(text, &code, commands)
        } else {
            Edits::default()
        };
        let mut tail_calls = Vec::from_iter(code.iter().flat_map(Code::tail_calls));
        tail_calls.sort_unstable();
        let is_unreadable = matches!(code, Err(Unread::NotLua));
        Self { version: commands.version(), edits, tail_calls, is_unreadable, ..analysis }
    }

    pub fn wrapped_digest(&self, body: &[u8]) -> Digest {
        *self.wrapped_digest.get_or_init(|| {
            let mut hash = sha1_smol::Sha1::new();
            self.edits.pieces(body).into_iter().for_each(|piece| hash.update(piece));
            hash.digest().bytes()
        })
    }

    /// Assumes the worst, and leaves most of the checking to the prelude.
    fn of_skimmed(text: &[u8], commands: &CommandTable) -> Self {
        let sites =
            skim::sites(text).filter(|site| risk(&site.arguments, commands) == Risk::WholeShard);
        let strings = skim::tokens(text)
            .filter_map(|it| if let Token::Text(it) = it { Some(it) } else { None });
        Self {
            needs_prelude: true,
            always_needs_prelude: true,
            has_undeclared_keys: true,
            has_hidden_calls: true,
            sites: sites.take(MOST_SITES).map(|site| (site, Condition::Unknown)).collect(),
            literals: starts_of(strings),
            ..Self::default()
        }
    }

    fn of_parsed(code: &Code<'_>, commands: &CommandTable) -> Self {
        let writes = |arguments: &[Argument]| {
            sample(arguments, commands).is_none_or(|call| {
                !call.command.flags.read_only && !matches!(call.command.kind, Kind::Local(_))
            })
        };
        let sites = code.sites(writes);
        let only_passes_keys = !sites.is_empty()
            && code
                .only_passes_keys(&sites, |site, are_keys| has_keys_at(site, are_keys, commands))
            && code.literals().all(|it| it != b"acl_check_cmd");
        let sites = sites.into_iter().map(|it| (risk(&it.arguments, commands), it));
        let mut sites: Vec<_> = sites.filter(|(risk, _)| *risk != Risk::None).collect();
        sites.sort_by_key(|(risk, site)| (*risk, !site.is_direct));
        let has = |wanted| sites.iter().any(|(risk, _)| *risk == wanted);
        let has_unknown_commands = code.has_hidden_calls || has(Risk::UnknownCommand);
        let has_undeclared_keys = has_unknown_commands || !sites.is_empty();

        let spells_own_key =
            |site: &Site| site.arguments.iter().any(|argument| is_reserved(&stand_in(argument)));
        let catches_errors = code.catches_errors || sites.iter().any(|(_, it)| it.is_protected);
        let always_needs_prelude = code.has_hidden_calls
            || sites.get(MOST_SITES).is_some_and(|(risk, _)| *risk < Risk::UndeclaredKey)
            || has_undeclared_keys && (catches_errors || code.literals().any(is_reserved))
            || sites.iter().any(|(_, site)| spells_own_key(site));
        let conditions = Conditions::new(code);
        let with_condition = |(_, site): (_, Site)| {
            let condition = conditions.of(site.id);
            (site, condition)
        };
        Self {
            needs_prelude: always_needs_prelude || has_unknown_commands || has(Risk::WholeShard),
            always_needs_prelude,
            has_undeclared_keys,
            takes_stored_names: only_passes_keys && !has_undeclared_keys,
            has_hidden_calls: code.has_hidden_calls,
            sites: sites.into_iter().take(MOST_SITES).map(with_condition).collect(),
            literals: starts_of(code.literals().filter(|_| has_undeclared_keys)),
            ..Self::default()
        }
    }
}

fn starts_of(strings: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<Vec<u8>> {
    let mut starts: Vec<Vec<u8>> = Vec::new();
    for string in strings {
        let start = &string.as_ref()[..string.as_ref().len().min(LONGEST_LITERAL)];
        if starts.len() < MOST_LITERALS && starts.iter().all(|known| known != start) {
            starts.push(start.into());
        }
    }
    starts
}

const UNKNOWN: u8 = 0xff;

/// An argument with a mark in place of all that is not written out.
fn stand_in(argument: &Argument) -> Vec<u8> {
    let Argument::One(text) = argument else { return vec![UNKNOWN] };
    let pieces = text.iter().map(|part| match part {
        Part::Literal(literal) => &literal[..],
        _ => &[UNKNOWN],
    });
    pieces.collect::<Vec<_>>().concat()
}

/// A call like those that a site makes, if the text names its command.
fn sample(arguments: &[Argument], commands: &CommandTable) -> Option<Call> {
    arguments.first()?;
    let request = RequestBuf::new(&arguments.iter().map(stand_in).collect::<Vec<_>>());
    Some(Call::new(commands.find(request.view())?, request))
}

/// Whether a site's command takes just these arguments for keys, and has no name in its reply.
fn has_keys_at(site: &Site, are_keys: &[bool], commands: &CommandTable) -> bool {
    let command = sample(&site.arguments, commands).map(|call| call.command);
    let command = command.filter(|it| !it.flags.names_in_reply && !it.flags.container);
    let Some(shape) = command.and_then(shape) else { return false };
    let last_key = usize::try_from(shape).unwrap_or(usize::MAX);
    site.arguments.iter().zip(are_keys).enumerate().all(|(place, (argument, is_key))| {
        let can_spill = *is_key && shape >= 0 && !matches!(argument, Argument::One(_));
        *is_key == (1..=last_key).contains(&place) && !can_spill
    })
}

fn risk(arguments: &[Argument], commands: &CommandTable) -> Risk {
    let is_vague = |argument: &Argument| stand_in(argument).contains(&UNKNOWN);
    let Some(call) = sample(arguments, commands) else {
        let is_unknown = arguments.iter().take(2).any(is_vague);
        return if is_unknown { Risk::UnknownCommand } else { Risk::None };
    };
    let is_declared = |argument: &Argument| match argument {
        Argument::One(text) => matches!(text[..], [Part::Item(List::Keys, _)]),
        Argument::Rest(list, _) => *list == List::Keys,
        Argument::Unknown => false,
    };
    let may_be = |word: &str, from| {
        let mut places = from..arguments.len();
        places.any(|place| call.view().is(place, word) || is_vague(&arguments[place]))
    };
    let are_keys_declared = || {
        let keys = &call.key_positions;
        !keys.is_empty() && keys.iter().all(|key| is_declared(&arguments[key.index]))
    };
    let is_open = |it: &Argument| !matches!(it, Argument::One(_)) && !is_declared(it);
    // A count or an option that is not written out can make a key of any later argument.
    let may_have_more = || {
        let decides = |at: &usize| is_vague(&arguments[*at]) && call.command.keys.depends_on(*at);
        (1..arguments.len())
            .find(decides)
            .is_some_and(|at| !arguments[at + 1..].iter().all(is_declared))
    };
    match (call.command.reach(), &call.command.keys) {
        (Reach::Copy, _) if may_be("db", 3) => Risk::WholeShard,
        (Reach::Copy, _) if arguments.iter().any(is_open) => Risk::WholeShard,
        (Reach::Info, _) if may_be("keyspace", 1) => Risk::WholeShard,
        (Reach::Keys | Reach::Scan | Reach::Select | Reach::Cluster | Reach::Shard, _) => {
            Risk::WholeShard
        }
        (_, keys) if keys.is_empty() => Risk::None,
        (_, KeyLayout::Sole(_)) if are_keys_declared() => Risk::None,
        (_, KeyLayout::Sort) if may_be("by", 2) || may_be("get", 2) => Risk::UndeclaredKey,
        _ if are_keys_declared() && !arguments.iter().any(is_open) && !may_have_more() => {
            Risk::None
        }
        _ => Risk::UndeclaredKey,
    }
}
