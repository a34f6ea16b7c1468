//! Follows the commands, and gathers the keys that each script and transaction uses.

use std::collections::BTreeSet;

use ahash::{AHashMap, RandomState};

use super::findings::{Findings, Tally, Verdict};
use super::lines::Line;
use super::samples::Samples;
use super::sessions::{Gathered, Sessions};
use crate::advice::{Anchor, Member, Tie, Ties};
use crate::cluster::builtin_commands;
use crate::command::{
    AcrossSlots, Call, Command, CommandTable, KeyLayout, Kind, Local, Reach, Script, Wide,
    sort_options,
};
use crate::execute::NO_ROUTE;
use crate::keyspace::{RESERVED_NAME, is_reserved, readable};
use crate::resp::{Reply, RequestBuf};

const TIE_BYTES: usize = 6 << 20;
/// A script or transaction with more keys is reduced to examples as it goes.
const MOST_MEMBERS: usize = 1024;
const MOST_NAMED: usize = 20;
const MOST_SCRIPTS: usize = 4096;

/// A command's name, and what becomes of it if its keys are in several slots.
pub type Label = (&'static str, Verdict);

pub struct Traffic {
    pub table: CommandTable,
    sessions: Sessions,
    script: Option<RunningScript>,
    /// By a digest of the script, a key that it has used without being given it.
    built_keys: AHashMap<(u32, u64), Member>,
    hasher: RandomState,
    /// Keys that must share a slot.
    pub tied: Ties<Label, Tally>,
    /// Keys that are used together but need not, and those of functions, which no pin can serve.
    pub loose: Ties<Label, Tally>,
    pub findings: Findings,
    pub samples: Samples,
    pub commands: u64,
    pub last_database: u32,
    /// The first and the last line's time.
    pub span: Option<(f64, f64)>,
    /// For how many seconds, if the traffic is live.
    pub listened: Option<f64>,
    pub unreadable: u64,
    pub unreadable_lines: Vec<u64>,
    pub unknown_commands: BTreeSet<String>,
    /// Scripts and transactions that there was no memory for.
    pub untracked: u64,
}

struct RunningScript {
    command: &'static Command,
    /// A digest of its text or its name.
    id: u64,
    address: Vec<u8>,
    client: String,
    keys: Gathered,
    /// Digests of the arguments, if it declares no key.
    arguments: Option<Vec<u64>>,
    has_key_in_arguments: bool,
}

impl Traffic {
    /// `commands` is a server's reply to COMMAND.
    pub fn new(commands: Option<&Reply>) -> Self {
        let mut table = CommandTable::default();
        table.learn(&builtin_commands::reply());
        commands.inspect(|commands| table.learn(commands));
        Self {
            table,
            sessions: Sessions::default(),
            script: None,
            built_keys: AHashMap::new(),
            hasher: RandomState::new(),
            tied: Ties::new(TIE_BYTES, Tally::merge),
            loose: Ties::new(TIE_BYTES, Tally::merge),
            findings: Findings::default(),
            samples: Samples::new(),
            commands: 0,
            last_database: 0,
            span: None,
            listened: None,
            unreadable: 0,
            unreadable_lines: Vec::new(),
            unknown_commands: BTreeSet::new(),
            untracked: 0,
        }
    }

    pub fn observe(&mut self, line: Result<Line<'_>, u64>) {
        let line = match line {
            Ok(line) => line,
            Err(number) => {
                self.unreadable += 1;
                self.unreadable_lines
                    .extend((self.unreadable_lines.len() < MOST_NAMED).then_some(number));
                // It may have begun another script.
                return self.end_script();
            }
        };
        self.commands += 1;
        self.last_database = self.last_database.max(line.db);
        self.span = Some((self.span.map_or(line.seconds, |(first, _)| first), line.seconds));
        let is_in_script = line.client == b"lua";
        if !is_in_script {
            self.end_script();
        }
        let request = RequestBuf::new(&line.args);
        let Some(command) = self.table.find(request.view()) else {
            if self.unknown_commands.len() < MOST_NAMED {
                self.unknown_commands.insert(readable(&line.args[0].to_ascii_lowercase()));
            }
            return;
        };
        if !command.accepts_arg_count(line.args.len()) {
            return;
        }
        let call = Call::new(command, request);
        if !matches!(command.kind, Kind::Script(_) | Kind::Publish | Kind::Local(_)) {
            let size = if command.flags.read_only { 0 } else { line.size };
            for key in call.keys() {
                self.samples.note(line.db, key, size / call.key_positions.len() as u64);
            }
        }
        if call.keys().any(is_reserved) {
            self.refuse(&line, command, RESERVED_NAME);
        } else if is_in_script {
            self.observe_in_script(&line, &call);
        } else {
            self.observe_from_client(&line, &call);
        }
    }

    pub fn finish(&mut self) {
        self.end_script();
        self.untracked += self.sessions.lost;
    }

    fn observe_from_client(&mut self, line: &Line<'_>, call: &Call) {
        let (command, address, now) = (call.command, line.client, line.seconds);
        match command.kind {
            Kind::Local(Local::Multi) => self.sessions.open(address, now).is_in_multi = true,
            Kind::Local(Local::Watch) => self.sessions.open(address, now).is_watching = true,
            Kind::Local(Local::ClientSetName) => {
                self.sessions.open(address, now).name = Some(readable(line.args[2]))
            }
            Kind::Local(local @ (Local::Exec | Local::Discard | Local::Unwatch | Local::Reset)) => {
                return self.end_transaction(line, command, local);
            }
            Kind::Refused(reason) => self.refuse(line, command, reason),
            Kind::Unlisted => self.refuse(line, command, NO_ROUTE),
            Kind::Wide(Wide::Module) => {
                self.refuse(line, command, "it needs keyspace.module_commands")
            }
            Kind::Local(_) | Kind::Publish => return,
            Kind::Script(_) => self.begin_script(line, call),
            _ if call.key_positions.len() > 1 || command.keys == KeyLayout::Sort => {
                self.observe_keys(line, call)
            }
            _ => {}
        }
        let is_watch = command.kind == Kind::Local(Local::Watch);
        let Some(session) = self.sessions.get(address, now).filter(|it| it.is_in_multi || is_watch)
        else {
            return;
        };
        call.keys().for_each(|key| session.keys.add(line.db, Member::key(key)));
        if session.keys.tie.members.len() > MOST_MEMBERS {
            let ties = if session.is_watching { &mut self.tied } else { &mut self.loose };
            ties.shrink(&mut session.keys.tie, MOST_MEMBERS / 2);
        }
        if session.is_watching && matches!(command.kind, Kind::Wide(wide) if wide.touches_keys()) {
            self.refuse(line, command, "it cannot be atomic with watched keys; send it by itself");
        }
        call.keys().take(MOST_MEMBERS).for_each(|key| self.sessions.account_for_key(key));
    }

    fn observe_keys(&mut self, line: &Line<'_>, call: &Call) {
        let members = Vec::from_iter(call.keys().map(Member::key).chain(patterns(call)));
        let verdict = match call.command.across_slots {
            _ if members.iter().any(|member| !member.is_whole) => Verdict::RefusedWithoutPins,
            AcrossSlots::Gather | AcrossSlots::Move | AcrossSlots::FirstOf => Verdict::Emulated,
            AcrossSlots::Streams => Verdict::NotAtomic,
            _ if call.fans_out() => Verdict::NotAtomic,
            _ => Verdict::RefusedWithoutPins,
        };
        let client = self.describe(line);
        self.record(
            (&call.command.name, verdict),
            Tie { db: line.db, members, ..Tie::default() },
            &client,
        );
    }

    fn end_transaction(&mut self, line: &Line<'_>, command: &'static Command, local: Local) {
        let session = self.sessions.get(line.client, line.seconds);
        let Some(session) = session.filter(|it| local != Local::Unwatch || !it.is_in_multi) else {
            return;
        };
        let (was_watching, keys) = (session.is_watching, session.end_transaction());
        if local != Local::Exec {
            return;
        }
        if was_watching && keys.spans_databases {
            self.refuse(
                line,
                command,
                "its watched transaction spans databases, which no pin does",
            );
        }
        let verdict = if was_watching { Verdict::RefusedWithoutPins } else { Verdict::NotAtomic };
        let client = self.describe(line);
        self.record((&command.name, verdict), keys.tie, &client);
    }

    fn begin_script(&mut self, line: &Line<'_>, call: &Call) {
        let mut keys = Gathered::default();
        keys.tie.db = line.db;
        call.keys().for_each(|key| keys.add(line.db, Member::key(key)));
        let arguments =
            line.args.iter().skip(3).take(MOST_MEMBERS).map(|it| self.hasher.hash_one(it));
        let arguments = call.key_positions.is_empty().then(|| arguments.collect());
        self.script = Some(RunningScript {
            command: call.command,
            id: self.hasher.hash_one(line.args[1]),
            address: line.client.into(),
            client: self.describe(line),
            keys,
            arguments,
            has_key_in_arguments: false,
        });
    }

    fn observe_in_script(&mut self, line: &Line<'_>, call: &Call) {
        let Some(script) = &mut self.script else { return };
        let is_refused = match call.command.reach() {
            Reach::Shard => true,
            Reach::Select => call.view().integer(1) != Some(script.keys.tie.db.into()),
            Reach::Info => (1..line.args.len()).any(|index| call.view().is(index, "keyspace")),
            _ => false,
        };
        if is_refused {
            let kind = (
                Verdict::Refused,
                &call.command.name[..],
                "a script cannot call it, as it would act on one shard or on other databases",
            );
            return self.findings.of(kind).tally.note(&script.client);
        }
        let keys = call.keys().filter(|_| call.command.kind != Kind::Publish);
        if let (Some(arguments), Some(key)) = (&script.arguments, keys.clone().next()) {
            script.has_key_in_arguments |= arguments.contains(&self.hasher.hash_one(key));
        }
        keys.map(Member::key)
            .chain(patterns(call))
            .for_each(|member| script.keys.add(line.db, member));
        if script.keys.tie.members.len() > MOST_MEMBERS {
            self.tied.shrink(&mut script.keys.tie, MOST_MEMBERS / 2);
        }
    }

    fn end_script(&mut self) {
        let Some(script) = self.script.take() else { return };
        let RunningScript { command, client, keys: Gathered { mut tie, .. }, .. } = script;
        tie.anchor = match script.arguments {
            None => Anchor::DeclaredKey,
            Some(_) if script.has_key_in_arguments => Anchor::Argument,
            Some(_) => Anchor::Nothing,
        };
        let now = self.span.map_or(0.0, |(_, last)| last);
        if let Some(session) = self.sessions.get(&script.address, now).filter(|it| it.is_in_multi) {
            tie.members.iter().for_each(|member| session.keys.add(tie.db, member.clone()));
            tie.members.iter().for_each(|member| self.sessions.account_for_key(&member.name));
        }
        // A proxy may be unable to tell such a script's calls apart, so all go to one pin.
        if let Some(first) = tie.members.first().filter(|_| tie.anchor == Anchor::Nothing)
            && (self.built_keys.len() < MOST_SCRIPTS
                || self.built_keys.contains_key(&(tie.db, script.id)))
        {
            let earlier = self.built_keys.entry((tie.db, script.id)).or_insert(first.clone());
            tie.members.push(earlier.clone());
        }
        let is_function = command.kind == Kind::Script(Script::Function);
        let verdict = if is_function { Verdict::Refused } else { Verdict::RefusedWithoutPins };
        self.record((&command.name, verdict), tie, &client);
    }

    fn record(&mut self, label: Label, tie: Tie, client: &str) {
        let is_trivial = match &tie.members[..] {
            [] => true,
            [only] => only.is_whole && tie.anchor == Anchor::DeclaredKey,
            _ => false,
        };
        if is_trivial && label.1 != Verdict::Refused {
            return;
        }
        let ties =
            if label.1 == Verdict::RefusedWithoutPins { &mut self.tied } else { &mut self.loose };
        match ties.add(label, tie) {
            Some(tally) => tally.note(client),
            None => self.untracked += 1,
        }
    }

    fn refuse(&mut self, line: &Line<'_>, command: &'static Command, reason: &'static str) {
        let client = self.describe(line);
        self.findings.of((Verdict::Refused, &command.name, reason)).tally.note(&client);
    }

    fn describe(&mut self, line: &Line<'_>) -> String {
        if let Some(script) = self.script.as_ref().filter(|_| line.client == b"lua") {
            return script.client.clone();
        }
        let name = self.sessions.get(line.client, line.seconds).and_then(|it| it.name.as_ref());
        name.iter().fold(readable(line.client), |address, name| format!("{address} ({name})"))
    }
}

/// The keys that a call finds by a pattern.
fn patterns(call: &Call) -> Vec<Member> {
    let request = call.view();
    match call.command.reach() {
        Reach::Keys => vec![Member::matching(request.arg(1))],
        Reach::Scan => {
            let option =
                (2..request.arg_count()).step_by(2).rfind(|index| request.is(*index, "match"));
            vec![Member::matching(option.and_then(|index| request.get(index + 1)).unwrap_or(b"*"))]
        }
        _ if call.command.keys == KeyLayout::Sort => {
            let patterns =
                sort_options(request).patterns.into_iter().map(|index| request.arg(index));
            patterns
                .filter_map(|it| Some(Member::start(&it[..memchr::memchr(b'*', it)?])))
                .collect()
        }
        _ => Vec::new(),
    }
}
