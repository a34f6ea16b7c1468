//! A reply to COMMAND for nodes that refuse to give one.
//!
//! `builtin_commands.txt` has the commands of Redis 7.0, Redis 8.8 and Valkey 9.1, each with the
//! loosest of its arities. A line is `NAMES = ARITY WORDS`, where a word is a flag, an `@category`,
//! the tip `nondeterministic`, or a key specification:
//!
//! ```text
//! ACCESS:BEGIN                          one key; BEGIN is INDEX or KEYWORD/FROM
//! ACCESS:BEGIN:range:LAST:STEP:LIMIT
//! ACCESS:BEGIN:count:COUNT_AT:STEP:FIRST
//! ```

use crate::resp::Reply;

const COMMANDS: &str = include_str!("builtin_commands.txt");

pub fn reply() -> Reply {
    let lines = COMMANDS.lines().filter_map(|line| line.split_once(" = "));
    let all: Vec<_> =
        lines.flat_map(|(names, words)| names.split(' ').map(move |name| (name, words))).collect();
    let entries = all.iter().filter(|(name, _)| !name.contains('|')).map(|&(name, words)| {
        let is_member = |sub: &str| sub.split_once('|').is_some_and(|(family, _)| family == name);
        let members = all.iter().filter(|(sub, _)| is_member(sub));
        entry(name, words, list(members.map(|(sub, words)| entry(sub, words, list([])))))
    });
    list(entries)
}

/// Redis 6 lists no key specifications and no subcommands. So its commands are taken from here, and
/// only the others, such as those of modules, from the places of their keys.
pub fn with_key_specifications(commands: Reply) -> Reply {
    const OLD_FIELDS: usize = 7;
    if commands.elements().any(|it| it.elements().count() > OLD_FIELDS) {
        return commands;
    }
    let known = Vec::from_iter(reply().elements());
    let name = |entry: &Reply| entry.elements().next();
    let others = commands.elements().filter(|it| known.iter().all(|own| name(own) != name(it)));
    let others = others.filter_map(|command| {
        let [name, arity, flags, first, last, step, ..] = &Vec::from_iter(command.elements())[..]
        else {
            return None;
        };
        let [arity, first, last, step] = [arity, first, last, step].map(Reply::as_integer);
        let mut words = Vec::from_iter([arity?.to_string(), "module".into()]);
        words.extend(flags.elements().map(|flag| flag.text()));
        let (first, last) = (first?, last?);
        let last = if last < 0 { last } else { last - first };
        words.extend((first > 0).then_some(format!("RW:{first}:range:{last}:{}:0", step?)));
        Some(entry(&name.text(), &words.join(" "), list([])))
    });
    list(others.chain(known.iter().cloned()))
}

fn entry(name: &str, words: &str, subcommands: Reply) -> Reply {
    let (arity, words) = words.split_once(' ').unwrap_or((words, ""));
    let (specs, words): (Vec<_>, Vec<_>) = words.split(' ').partition(|word| word.contains(':'));
    let (categories, words): (Vec<_>, Vec<_>) = words.iter().partition(|it| it.starts_with('@'));
    let (tips, flags): (Vec<&str>, Vec<_>) =
        words.iter().partition(|it| **it == "nondeterministic");
    let [flags, categories, tips] =
        [flags, categories, tips].map(|words| list(words.into_iter().map(Reply::bulk)));
    let (specs, zero) = (list(specs.into_iter().filter_map(key_spec)), || Reply::integer(0));
    let (name, arity) = (Reply::bulk(name), value(arity));
    list([name, arity, flags, zero(), zero(), zero(), categories, tips, specs, subcommands])
}

fn key_spec(spec: &str) -> Option<Reply> {
    let fields: Vec<_> = spec.split(':').collect();
    let (&[access, begin], extent) = fields.split_first_chunk()?;
    let begin = match begin.split_once('/') {
        Some((keyword, from)) => search(&["keyword", keyword, "startfrom", from]),
        None => search(&["index", begin]),
    };
    let find = match *extent {
        ["range", last, step, limit] => search(&["lastkey", last, "keystep", step, "limit", limit]),
        ["count", at, step, first] => {
            search(&["keynumidx", at, "keystep", step, "firstkey", first])
        }
        _ => search(&["lastkey", "0", "keystep", "1", "limit", "0"]),
    };
    let flags = list([value(access)]);
    Some(list([value("flags"), flags, value("begin_search"), begin, value("find_keys"), find]))
}

fn search(fields: &[&str]) -> Reply {
    list([value("spec"), list(fields.iter().copied().map(value))])
}

fn value(text: &str) -> Reply {
    text.parse().map_or_else(|_| Reply::bulk(text), Reply::integer)
}

fn list(elements: impl IntoIterator<Item = Reply>) -> Reply {
    Reply::array(&Vec::from_iter(elements))
}
