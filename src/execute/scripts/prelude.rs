//! Puts the prelude before a script's body, on one line, so that the body keeps its line numbers.

use std::collections::BTreeMap;

use memchr::{memchr, memmem};

use super::tail_calls;
use crate::command::{
    AcrossSlots, Begin, Command, CommandTable, Extent, KeyLayout, KeySpec, Kind, Local, Wide,
};

pub struct Prelude {
    /// Stands for the version of the command table, which only ever grows.
    pub command_count: usize,
    line: String,
}

impl Prelude {
    pub fn new(commands: &CommandTable) -> Self {
        let line = one_line(include_str!("prelude.lua")).replace("LAYOUTS", &layouts(commands));
        Self { command_count: commands.all().len(), line }
    }

    pub fn wrap(&self, body: &[u8]) -> Vec<u8> {
        let shebang_length = match body {
            [b'#', b'!', ..] => memchr(b'\n', body).map(|end| end + 1),
            _ => Some(0),
        };
        // The server rejects a shebang that no line follows.
        let Some(shebang_length) = shebang_length else { return body.to_vec() };
        let (shebang, code) = body.split_at(shebang_length);
        let mut wrapped = [shebang, self.line.as_bytes()].concat();
        if ["_G", "loadstring"].iter().any(|name| memmem::find(code, name.as_bytes()).is_some()) {
            wrapped.extend(one_line(include_str!("globals.lua")).as_bytes());
        }
        tail_calls::append_without(code, &mut wrapped);
        wrapped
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
    let has_keyed_subcommand = || {
        let family = format!("{}|", command.name);
        commands.all().iter().any(|it| it.name.starts_with(&family) && !it.keys.is_empty())
    };
    let fields = match (command.kind, &command.keys) {
        (_, keys) if command.flags.subcommand && keys.is_empty() => return None,
        _ if command.flags.container && has_keyed_subcommand() => "family=true".into(),
        (Kind::Wide(Wide::Keys), _) => kind("keys"),
        (Kind::Wide(Wide::Scan), _) => kind("scan"),
        (Kind::Wide(Wide::DbSize | Wide::RandomKey | Wide::FlushDb | Wide::FlushAll), _)
        | (Kind::Local(Local::Select | Local::ClusterDisabled), _)
        | (Kind::BetweenDatabases, KeyLayout::Sole(_)) => kind("refused"),
        _ if matches!(&*command.name, "swapdb" | "migrate") => kind("refused"),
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

    #[test]
    fn the_prelude_adds_no_line_and_follows_a_shebang() {
        let prelude = Prelude::new(&CommandTable::default());
        let wrapped = String::from_utf8(prelude.wrap(b"#!lua\nreturn _G.x\n")).unwrap();
        let lines: Vec<_> = wrapped.lines().collect();
        assert_eq!((lines.len(), lines[0]), (2, "#!lua"));
        assert!(lines[1].starts_with("local redis") && lines[1].ends_with("end;return _G.x"));
    }

    #[test]
    fn a_name_cannot_end_its_string() {
        assert_eq!(quote("a'\\\n1é"), r"'a\039\092\0101\195\169'");
    }
}
