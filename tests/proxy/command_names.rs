//! Only `src/command` looks at a command's name. The rest of the code reads columns of its table.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

const COMMANDS: &str = include_str!("../../src/cluster/builtin_commands.txt");

/// Commands whose names are also options, fields of replies, types of keys or keyspace events.
const OTHER_WORDS: &str = "get set type keys auth role cluster memory sync del restore";

/// What may not follow or precede `command.name`.
const AFTER_NAME: &str =
    "== != .as_str() .as_bytes()[ .contains .starts_with .ends_with .strip_ .split .eq .find .trim";
const BEFORE_NAME: &str = "== != match";

/// What stands around a string that something is compared with.
const AFTER_STRING: &str = "=> | == != if";
const BEFORE_STRING: &str =
    "== != | _with( _prefix( _suffix( .contains( .contains(& _case( .is(0, .is(1,";

fn files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The places in some code that branch on a command's name.
fn branches(code: &str) -> Vec<String> {
    let names = COMMANDS.lines().filter_map(|line| Some(line.split_once(" = ")?.0));
    let mut names: HashSet<_> = names.flat_map(|names| names.split(' ')).collect();
    OTHER_WORDS.split(' ').for_each(|word| assert!(names.remove(word), "{word}"));

    let code = code.split("#[cfg(test)]\nmod tests").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = String::from_iter(lines.flat_map(str::split_whitespace));
    let mut found = Vec::new();
    let mut check = |before: &str, what: &str, after: &str, signs: [&str; 2]| {
        if signs[0].split(' ').any(|sign| before.ends_with(sign))
            || signs[1].split(' ').any(|sign| after.starts_with(sign))
        {
            found.push(format!("{what}{}", String::from_iter(after.chars().take(30))));
        }
    };
    for (at, what) in code.match_indices("command.name") {
        let before = ["call.", "original.", "self.", "prepared.", "*", "&"]
            .iter()
            .fold(&code[..at], |before, path| before.trim_end_matches(path));
        check(before, what, &code[at + what.len()..], [BEFORE_NAME, AFTER_NAME]);
    }
    for (at, _) in code.match_indices('"') {
        let Some((string, after)) = code[at + 1..].split_once('"') else { continue };
        if names.contains(&*string.to_lowercase()) {
            check(code[..at].trim_end_matches('b'), string, after, [BEFORE_STRING, AFTER_STRING]);
        }
    }
    found.extend(code.matches(".is(0,").map(String::from));
    found
}

#[test]
fn nothing_outside_the_table_branches_on_a_name() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = files(&root);
    files.retain(|it| {
        it.extension().is_some_and(|it| it == "rs") && !it.starts_with(root.join("command"))
    });
    assert!(files.len() > 100);
    let found = files.iter().map(|path| (path, branches(&fs::read_to_string(path).unwrap())));
    let found: Vec<_> = found.filter(|(_, branches)| !branches.is_empty()).collect();
    assert!(found.is_empty(), "make these columns in src/command/special.rs: {found:#?}");
}

#[test]
fn each_way_of_branching_on_a_name_is_found() {
    for code in [
        r#"command.name.ends_with("mpop")"#,
        r#"match call.command.name.as_str() { _ => {} }"#,
        r#"match &*call.command.name { _ => {} }"#,
        r#"if name == "spublish" {}"#,
        r#"match name { "blpop" | "brpop" => {} }"#,
        r#"matches!(name, b"LMOVE" | b"BLMOVE")"#,
        r#"name.eq_ignore_ascii_case(b"script|load")"#,
        r#"request.is(0, "get")"#,
    ] {
        assert!(!branches(code).is_empty(), "{code}");
    }
    let harmless = r#"refuse(&command.name); Query::read(&["DBSIZE"]); request.is(index, "get")"#;
    assert_eq!(branches(harmless), [""; 0]);
}
