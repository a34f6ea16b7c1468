//! Tells `run.lua` what the command table knows: where the keys are, and which of them may change.

use std::collections::BTreeMap;

use crate::command::{
    AcrossSlots, Begin, Command, CommandTable, Extent, Frame, KeyAccess, KeyLayout, KeySpec, Kind,
    Reach, Wide,
};

/// Lua that returns the layout of the command `c`, whose name has a space on each side.
pub fn layouts(commands: &CommandTable) -> String {
    let mut names_by_layout = BTreeMap::<String, Vec<&str>>::new();
    for command in commands.all() {
        names_by_layout.entry(layout(command)).or_default().push(&command.name);
    }
    names_by_layout.remove("");
    // The longest lists have the commands that scripts call most.
    let mut tests = Vec::from_iter(names_by_layout);
    tests.sort_by_key(|(_, names)| usize::MAX - names.len());
    let test = |(layout, names): &(String, Vec<&str>)| {
        format!("if find(' {} ',c,1,true)then return{{{layout}}}end ", escaped(&names.join(" ")))
    };
    tests.iter().map(test).collect()
}

fn layout(command: &Command) -> String {
    let kind = |kind: &str| format!("kind='{kind}'");
    let first = |access| format!("{{at=1,last=0{}}}", written(access));
    let mut fields = match (command.kind, command.reach(), &command.keys) {
        (_, Reach::Cluster, _) => return kind("cluster"),
        _ if command.flags.container => return "family=true".into(),
        (Kind::BetweenDatabases, Reach::Copy, _) => vec![kind("copy")],
        (Kind::BetweenDatabases, ..) => vec![kind("move")],
        (Kind::Wide(Wide::DbSize), ..) => return kind("dbsize"),
        (Kind::Wide(Wide::RandomKey), ..) => return kind("randomkey"),
        (Kind::Publish, ..) => return kind("publish"),
        (_, Reach::Keys, _) => return kind("keys"),
        (_, Reach::Scan, _) => return kind("scan"),
        (_, Reach::Select, _) => return kind("select"),
        (_, Reach::Info, _) => return kind("info"),
        (_, Reach::Shard, _) => return kind("refused"),
        (.., keys) if keys.is_empty() || command.flags.no_script => return String::new(),
        (.., KeyLayout::Sole(access)) => vec![first(*access)],
        (.., KeyLayout::Sort) => vec![kind("sort")],
        (.., KeyLayout::Radius) => vec![first(KeyAccess::Read), kind("radius")],
        (.., KeyLayout::Streams(_)) => vec![kind("streams")],
        (.., KeyLayout::Specs(specs)) => specs.iter().map(spec).collect(),
    };
    let flags = [
        ("keyed", true),
        ("writes", !command.flags.read_only),
        ("whole", command.flags.module || command.kind != Kind::Keyed),
        ("pops", command.across_slots == AcrossSlots::FirstOf),
    ];
    fields.extend(flags.iter().filter(|(_, is_set)| *is_set).map(|(it, _)| format!("{it}=true")));
    if let AcrossSlots::FanOut { stride, frame: Frame::Bare, .. } = command.across_slots
        && !command.flags.module
    {
        fields.push(format!("stride={stride}"));
    }
    fields.join(",")
}

fn written(access: KeyAccess) -> &'static str {
    if access == KeyAccess::Read { "" } else { ",written=true" }
}

fn spec(spec: &KeySpec) -> String {
    let begin = match &spec.begin {
        Begin::Index(index) => format!("at={index}"),
        Begin::Keyword { word, from } => {
            format!("at={from},word='{}'", escaped(&word.to_lowercase()))
        }
    };
    let extent = match spec.extent {
        Extent::Range { last, step, share } => {
            format!("last={last},step={step},share={}", share.max(1))
        }
        Extent::Counted { count_at, first, step } => {
            format!("count={count_at},first={first},step={step}")
        }
    };
    format!("{{{begin},{extent}{}}}", written(spec.access))
}

/// For a Lua string. Modules choose their commands' names freely.
fn escaped(text: &str) -> String {
    let escape = |byte| match byte {
        b' '..=b'~' if byte != b'\'' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:03}"),
    };
    text.bytes().map(escape).collect()
}
