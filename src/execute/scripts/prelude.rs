//! Puts the prelude before a script's body, on one line, so that the body keeps its line numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::lua::{Argument, Code, Part, Site, Token, Unread, skim, split_shebang};
use crate::command::{
    AcrossSlots, Begin, Command, CommandTable, Extent, KeyLayout, KeySpec, Kind, Reach,
};

/// The globals that `globals.lua` replaces. A script needs that only if it can catch a refusal or
/// reach `redis` by another way than its name.
const REPLACED: [&str; 15] = [
    "redis",
    "server",
    "_G",
    "pcall",
    "xpcall",
    "coroutine",
    "load",
    "loadstring",
    "getfenv",
    "rawget",
    "rawset",
    "next",
    "pairs",
    "getmetatable",
    "setmetatable",
];

/// The library functions by which a command's name can differ from what a site spells, or be given
/// at another place than a site.
const HIDE_NAMES: [&[u8]; 3] = [b"lower", b"upper", b"acl_check_cmd"];

pub struct Prelude {
    /// That of the command table.
    pub version: usize,
    line: Arc<str>,
    line_with_globals: Arc<str>,
    /// For a script whose commands all have a shape.
    short_line: Arc<str>,
}

/// What turns one body into its wrapped form.
#[derive(Default)]
pub struct Edits {
    line: Arc<str>,
    /// Takes the place of SHAPES in the line.
    shapes: String,
    /// Follows the line.
    locals: String,
    /// With their places after the shebang, in order.
    insertions: Vec<(usize, &'static str)>,
}

impl Prelude {
    pub fn new(commands: &CommandTable) -> Self {
        let core = one_line(include_str!("prelude.lua"));
        let by_layout =
            one_line(include_str!("layouts.lua")).replace("LAYOUTS", &layouts(commands));
        let line = core.replace("BY_LAYOUT", &by_layout);
        Self {
            version: commands.version(),
            line_with_globals: line
                .replace("GLOBALS", &one_line(include_str!("globals.lua")))
                .into(),
            line: line.replace("GLOBALS", "").into(),
            short_line: core.replace("BY_LAYOUT", "").replace("GLOBALS", "").into(),
        }
    }

    /// `text` is without its shebang.
    pub fn edits(
        &self,
        text: &[u8],
        code: &Result<Code<'_>, Unread>,
        commands: &CommandTable,
    ) -> Edits {
        let (line, locals) = match code {
            Ok(code) => return self.edits_of_parsed(code, commands),
            // The server will say what is wrong. Should it disagree, no name leads past the prelude.
            Err(Unread::NotLua) => (&self.line, format!("local {};", REPLACED[1..].join(","))),
            // Its globals cannot be told from its other names, so locals stand in for them.
            Err(Unread::TooLarge) => {
                let named = |token| REPLACED[1..].iter().find(|name| token == Token::Name(name));
                let local = |name| format!("local {name}=__slotmux.rawget(__slotmux,'{name}');");
                let names = BTreeSet::from_iter(skim::tokens(text).filter_map(named));
                (&self.line_with_globals, names.into_iter().map(local).collect())
            }
        };
        Edits { line: line.clone(), locals, ..Edits::default() }
    }

    fn edits_of_parsed(&self, code: &Code<'_>, commands: &CommandTable) -> Edits {
        // Lua forgets a function that ends by calling another, and with it the line of an error.
        let mut insertions: Vec<_> = code.tail_calls().map(|at| (at, " nil or")).collect();
        let needs_globals =
            code.has_hidden_calls || code.globals().any(|(name, _)| REPLACED[1..6].contains(&name));
        if needs_globals {
            let replaced = code.globals().filter(|(name, _)| REPLACED.contains(name));
            insertions.extend(replaced.map(|(_, at)| (at, "__slotmux.")));
        }
        insertions.sort_unstable();
        let sites = code.sites(|_| false);
        let shapes = BTreeSet::from_iter(sites.iter().map(|site| shape_field(site, commands)));
        let line =
            match shapes.contains(&None) || code.literals().any(|it| HIDE_NAMES.contains(&it)) {
                _ if needs_globals => &self.line_with_globals,
                true => &self.line,
                false => &self.short_line,
            };
        let shapes = shapes.into_iter().flatten().collect();
        Edits { line: line.clone(), shapes, locals: String::new(), insertions }
    }
}

impl Edits {
    pub fn apply(&self, body: &[u8]) -> Vec<u8> {
        self.pieces(body).concat()
    }

    pub fn pieces<'a>(&'a self, body: &'a [u8]) -> Vec<&'a [u8]> {
        let (shebang, text) = split_shebang(body);
        // The server rejects a shebang that no line follows.
        if !shebang.is_empty() && !shebang.ends_with(b"\n") {
            return vec![body];
        }
        let (start, end) = self.line.split_once("SHAPES").unwrap_or_default();
        let (mut pieces, mut copied) = (vec![shebang], 0);
        pieces.extend([start, &self.shapes, end, &self.locals].map(str::as_bytes));
        for &(at, insertion) in self.insertions.iter().chain(&[(text.len(), "")]) {
            pieces.extend([&text[copied..at], insertion.as_bytes()]);
            copied = at;
        }
        pieces
    }
}

/// A node hashes the whole text of every EVAL, so spaces that Lua does not need are dropped too.
fn one_line(source: &str) -> String {
    let lines = source.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with("--"));
    let spaced = lines.collect::<Vec<_>>().join(" ");
    let is_word = |it: Option<char>| it.is_some_and(|it| it.is_alphanumeric() || it == '_');
    let (mut line, mut quote, mut characters) = (String::new(), None, spaced.chars().peekable());
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, ' ') if !is_word(line.chars().last()) => continue,
            (None, ' ') if !is_word(characters.peek().copied()) => continue,
            _ => {}
        }
        line.push(character);
    }
    line
}

/// The entry of the prelude's `shapes` for a site's command, if it can have one.
fn shape_field(site: &Site, commands: &CommandTable) -> Option<String> {
    let Argument::One(name) = site.arguments.first()? else { return None };
    let [Part::Literal(name)] = &name[..] else { return None };
    let name = str::from_utf8(name).ok()?;
    let command = commands.named(&name.to_ascii_lowercase()).filter(|it| !it.flags.container)?;
    Some(format!("[{}]={},", quote(name), shape(command)?))
}

/// How many of a command's first arguments are keys, or -1 if all are. `None` if it takes more than
/// that to map the command and its reply.
pub fn shape(command: &Command) -> Option<isize> {
    let is_special = command.kind == Kind::BetweenDatabases
        || command.across_slots == AcrossSlots::FirstOf
        || command.flags.subcommand;
    let specs = match (command.reach(), &command.keys) {
        (Reach::Named, KeyLayout::Sole(_)) if !is_special => return Some(1),
        (Reach::Named, KeyLayout::Specs(specs)) if !is_special => specs,
        _ => return None,
    };
    specs.iter().try_fold(0, |count: isize, spec| match (&spec.begin, &spec.extent) {
        (&Begin::Index(at), &Extent::Range { last, step: 1, share: ..=1 })
            if usize::try_from(count).is_ok_and(|count| at == count + 1) =>
        {
            match last {
                0 => Some(count + 1),
                -1 => Some(-1),
                _ => None,
            }
        }
        _ => None,
    })
}

/// Lua that returns the layout of the command named `c`, unless its first argument is its one key.
fn layouts(commands: &CommandTable) -> String {
    let mut names_by_layout = BTreeMap::<String, Vec<String>>::new();
    for command in commands.all() {
        if let Some(layout) = layout(command, commands) {
            names_by_layout.entry(layout).or_default().push(format!("c=={}", quote(&command.name)));
        }
    }
    // Commands with keys come first, as scripts call them most.
    let tests = names_by_layout.into_iter().rev().partition(|(layout, _)| layout.starts_with("{{"));
    let (keyed, others): (Vec<_>, Vec<_>) = tests;
    let branches = keyed.iter().chain(&others);
    branches.map(|(layout, it)| format!("if {}then return{layout}end ", it.join("or "))).collect()
}

fn layout(command: &Command, commands: &CommandTable) -> Option<String> {
    let kind = |kind| format!("kind='{kind}'");
    let has_listed_subcommand =
        || command.members(commands.all()).any(|it| layout(it, commands).is_some());
    let fields = match (command.reach(), &command.keys) {
        (Reach::Cluster, _) if command.flags.subcommand => return None,
        (Reach::Cluster, _) => kind("cluster"),
        _ if command.flags.container && has_listed_subcommand() => "family=true".into(),
        (Reach::Keys, _) => kind("keys"),
        (Reach::Scan, _) => kind("scan"),
        (Reach::Select, _) => kind("select"),
        (Reach::Info, _) => kind("info"),
        (Reach::Shard, _) => kind("refused"),
        (_, keys) if command.flags.subcommand && keys.is_empty() => return None,
        (_, KeyLayout::Sole(_)) => return None,
        (_, KeyLayout::Sort) => format!("{{at=1,last=0}},{}", kind("sort")),
        (_, KeyLayout::Radius) => format!("{{at=1,last=0}},{}", kind("radius")),
        (_, KeyLayout::Streams(_)) => kind("streams"),
        (_, KeyLayout::Specs(specs)) => {
            let mut fields: Vec<_> = specs.iter().map(spec).collect();
            fields.extend((command.kind == Kind::BetweenDatabases).then(|| kind("copy")));
            let pops = command.across_slots == AcrossSlots::FirstOf;
            fields.extend(pops.then(|| "pops=true".into()));
            fields.join(",")
        }
    };
    Some(format!("{{{fields}}}"))
}

fn spec(spec: &KeySpec) -> String {
    let begin = match &spec.begin {
        Begin::Index(index) => format!("at={index}"),
        Begin::Keyword { word, from } => format!("at={from},word={}", quote(&word.to_lowercase())),
    };
    let above_one = |name, it: usize| if it > 1 { format!(",{name}={it}") } else { String::new() };
    let extent = match spec.extent {
        Extent::Range { last, step, share } => {
            format!("last={last}{}{}", above_one("step", step), above_one("share", share))
        }
        Extent::Counted { count_at, first, step } => {
            format!("count={count_at},first={first}{}", above_one("step", step))
        }
    };
    format!("{{{begin},{extent}}}")
}

/// A Lua string. Modules choose their commands' names freely.
fn quote(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match byte {
        b' '..=b'~' if byte != b'\'' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:03}"),
    });
    format!("'{}'", escaped.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrap(body: &str) -> String {
        let text = split_shebang(body.as_bytes()).1;
        let commands = CommandTable::default();
        let edits = Prelude::new(&commands).edits(text, &Code::read(text, 100), &commands);
        String::from_utf8(edits.apply(body.as_bytes())).unwrap()
    }

    #[test]
    fn the_prelude_adds_no_line_and_follows_a_shebang() {
        let wrapped = wrap("#!lua\nreturn _G.x\n");
        let lines: Vec<_> = wrapped.lines().collect();
        assert_eq!((lines.len(), lines[0]), (2, "#!lua"));
        assert!(lines[1].starts_with("local redis"));
        assert!(lines[1].ends_with("end;return __slotmux._G.x"));
    }

    #[test]
    fn only_globals_and_tail_calls_are_changed() {
        let before = "local load, s = {pcall = 'pcall'}, server --[[_G]] return s.call(load.pcall)";
        let after = before.replace("server", "__slotmux.server").replace("return", "return nil or");
        assert!(wrap(before).ends_with(&after));
    }

    #[test]
    fn a_name_cannot_end_its_string() {
        assert_eq!(quote("a'\\\n1é"), r"'a\039\092\0101\195\169'");
    }
}
