//! Turns scripts, and commands whose keys are in several slots, into fixed lists of commands.
//!
//! A server runs them against copies of their keys, and reports what they changed. A run that used
//! a key without a copy is thrown away and repeated with that key locked and copied too. It stands
//! if the key turns out not to exist, which is what the run took it for.

mod layouts;
mod run;

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

pub use self::run::{Body, Name};
use self::run::{Change, Report, Run, Value, split_number, unreadable};
use super::commit::lua::track;
use super::commit::nodes::Nodes;
use super::commit::protocol::{Answers, Locks, together};
use super::commit::record::{Manner, Op, Parts};
use super::plan::{Plan, Setback};
use super::scope;
use crate::command::{Call, Kind, Listing, Wide};
use crate::execute::context::Context;
use crate::execute::{across, names, pubsub, rights, wide};
use crate::keyspace::{Slot, is_reserved, readable, slot_of};
use crate::net::Charge;
use crate::resp::{Reply, RequestBuf};

/// The copies of one transaction.
pub struct Copies<'a> {
    nodes: &'a Nodes<'a>,
    /// What the next attempt locks from the start.
    needed: BTreeSet<Name>,
    /// Each with whether the transaction has changed it.
    values: HashMap<Name, (Value, bool)>,
    /// The sizes of the keys that were not copied, which matters only if they are used.
    too_large: HashMap<Name, usize>,
    answers: HashMap<Bytes, Vec<Bytes>>,
    /// The answers that the next attempt starts with, so that it needs the same keys.
    choices: HashMap<Bytes, Vec<Bytes>>,
    memory: Vec<Charge>,
    /// Of this attempt.
    pub bytes: usize,
    pub reruns: u32,
}

/// The keys of each slot, in the order of their probes.
pub type Fetch = Vec<(Slot, Name)>;

impl<'a> Copies<'a> {
    pub fn new(nodes: &'a Nodes<'a>) -> Self {
        let (needed, values, too_large, answers, choices, memory) = Default::default();
        Self { nodes, needed, values, too_large, answers, choices, memory, bytes: 0, reruns: 0 }
    }

    /// Begins an attempt, and adds the probes for these keys and for those that earlier ones used.
    pub fn begin(&mut self, keys: impl Iterator<Item = Name>, wanted: &mut Parts) -> Fetch {
        let mut needed = std::mem::take(&mut self.needed);
        let answers = std::mem::take(&mut self.choices);
        *self = Self { reruns: self.reruns, answers, ..Self::new(self.nodes) };
        needed.extend(keys);
        self.probe(needed, wanted)
    }

    fn probe(&self, names: impl IntoIterator<Item = Name>, wanted: &mut Parts) -> Fetch {
        let probe = |name: Name| {
            let stored = self.stored(&name);
            wanted.entry(slot_of(&stored)).or_default().push(Op::read(&[b"DUMP", &stored]));
            (slot_of(&stored), name)
        };
        names.into_iter().map(probe).collect()
    }

    fn stored(&self, (db, name): &Name) -> Vec<u8> {
        self.nodes.context.names().stored(*db, name).into_owned()
    }

    /// The stored names of the keys that have been used.
    pub fn used_keys(&self) -> Vec<Vec<u8>> {
        self.needed.iter().map(|name| self.stored(name)).collect()
    }

    /// Takes the answers to the probes. Returns whether any of the keys exists.
    pub async fn accept(&mut self, fetch: Fetch, mut answers: Answers) -> Result<bool, Reply> {
        let (context, before) = (self.nodes.context, self.bytes);
        if context.gateway.profile.user.is_some() {
            let checks = fetch.iter().map(async |(_, name)| {
                rights::check(context, &[&b"DUMP"[..], &self.stored(name)]).await
            });
            together(checks).await.into_iter().collect::<Result<(), _>>()?;
            for db in BTreeSet::from_iter(fetch.iter().map(|(_, (db, _))| *db)) {
                check_database(context, db).await?;
            }
        }
        if context.gateway.profile.tracking {
            let keys = Vec::from_iter(fetch.iter().map(|(_, name)| self.stored(name)));
            track(&self.nodes.gateway, keys.iter().map(Vec::as_slice)).await;
        }
        let mut exists = false;
        for (slot, name) in fetch.into_iter().rev() {
            let answer = answers.get_mut(&slot).and_then(Vec::pop);
            let answer = answer.ok_or_else(|| Reply::refusal("a node's reply was too short"))?;
            let mut parts = answer.clone().into_result()?.elements().filter_map(|it| it.to_bytes());
            let [payload, expiry] = [(); 2].map(|()| parts.next().unwrap_or_default());
            exists |= !payload.is_empty() || answer.as_integer().is_some();
            self.bytes += payload.len();
            match answer.as_integer() {
                Some(size) => drop(self.too_large.insert(name, size as usize)),
                None => drop(self.values.insert(name, (Value { payload, expiry }, false))),
            }
        }
        self.nodes.state().copied_bytes.inc_by((self.bytes - before) as u64);
        // A value is held as it came, in the request for the run, and in that run's report.
        self.memory.push(context.services().budget.hold(3 * (self.bytes - before)));
        self.check_size(self.bytes)?;
        Ok(exists)
    }

    fn check_size(&self, bytes: usize) -> Result<(), Reply> {
        let (context, limit) = (self.nodes.context, self.nodes.copy_limit());
        if bytes <= limit {
            return Ok(());
        }
        let setting = match limit == context.settings().keyspace.gather_limit {
            true => "keyspace.gather_limit",
            false => "what the nodes' proto-max-bulk-len and client-query-buffer-limit allow",
        };
        let keys =
            Vec::from_iter(self.needed.iter().chain(self.values.keys()).map(|it| self.stored(it)));
        Err(Reply::refusal(format!(
            "the command would copy {bytes} bytes between slots, and {setting} is {limit}; raise \
             it, or {}",
            across::remedy(context, &Vec::from_iter(keys.iter().map(Vec::as_slice)))
        )))
    }

    /// Returns the body's reply, and adds what it did to the plan. A script that `may_be_foreign`
    /// has declared no atomic key.
    pub async fn run(
        &mut self,
        context: &Context,
        body: &Body<'_>,
        locks: &mut Locks<'_, Nodes<'_>>,
        plan: &mut Plan,
        [wants_values, may_be_foreign]: [bool; 2],
    ) -> Result<Reply, Setback> {
        let seed = fastrand::u32(..1 << 31);
        loop {
            let home = locks.primary().unwrap_or_else(|| settled_slot(context));
            let token = locks.token(home).cloned().unwrap_or_default();
            let (values, answers) = (&self.values, &self.answers);
            let run =
                Run { context, body, home, token: &token, values, answers, wants_values, seed };
            let (report, is_confirmed) = tokio::join!(run.send(), locks.confirm());
            if !is_confirmed? {
                return Err(Setback::Overtaken);
            }
            let mut report = report?;
            let choices = std::mem::take(&mut report.choices);
            self.choices.extend(choices.iter().cloned());
            self.answers.extend(choices);

            let names = || report.touched.iter().map(|(name, ..)| name);
            if names().any(|(_, name)| is_reserved(name)) {
                return Err(crate::execute::checks::reserved_name_error().into());
            }
            let is_guarded = |(db, name): &Name| scope::is_guarded(context, *db, name);
            if may_be_foreign && !report.touched.is_empty() && !names().any(is_guarded) {
                return Err(Setback::Foreign);
            }
            self.needed.extend(names().cloned());
            if let Some(size) = names().find_map(|name| self.too_large.get(name)) {
                self.check_size((self.bytes + size).max(self.nodes.copy_limit() + 1))?;
            }
            let mut wanted = Parts::new();
            let lacking = names().filter(|name| !self.values.contains_key(name)).cloned();
            let fetch = self.probe(lacking, &mut wanted);
            let was_cut_short = report.problem.as_ref().is_some_and(String::is_empty);
            let mut stands = report.questions.is_empty() && !was_cut_short;
            if !fetch.is_empty() {
                let answers = locks.acquire(&wanted).await?.ok_or(Setback::Overtaken)?;
                stands &= !self.accept(fetch, answers).await?;
            }
            if stands {
                return Ok(self.adopt(context, body, report, plan).await?);
            }
            for question in report.questions {
                let answer = answer(context, &question).await?;
                self.memory.push(context.services().budget.hold(answer.len() * 128));
                self.answers.insert(question, answer);
            }
            self.reruns += 1;
            self.nodes.state().reruns.with_label_values(&["keys"]).inc();
            self.nodes.check_time()?;
        }
    }

    async fn adopt(
        &mut self,
        context: &Context,
        body: &Body<'_>,
        report: Report,
        plan: &mut Plan,
    ) -> Result<Reply, Reply> {
        if let Some(problem) = report.problem {
            return Err(Reply::refusal(problem));
        }
        let mut names = report.touched.iter().map(|(name, ..)| name);
        if matches!(body, Body::Script(..))
            && let Some((_, name)) = names.find(|(db, name)| !scope::is_agreed(context, *db, name))
        {
            return Err(scope::refuse_mixture(context, "the script", &readable(name)));
        }
        let call_of = |request: RequestBuf| {
            let command = context.commands().find(request.view());
            let command = command.filter(|it| it.accepts_arg_count(request.view().arg_count()));
            Ok::<_, Reply>(Call::new(command.ok_or_else(unreadable)?, request))
        };
        let mut effects = Vec::new();
        for (name, change, value) in report.touched {
            let (stored, old) = (self.stored(&name), self.values.get(&name).map(|it| &it.0));
            let is_same = old
                .is_some_and(|old| *old == value || old.payload.len() + value.payload.len() == 0);
            match change {
                Change::None => continue,
                Change::Whole if is_same => continue,
                Change::Whole if value.payload.is_empty() => {
                    effects.push(Op::write(&[b"DEL", &stored]))
                }
                Change::Whole => {
                    let Value { payload, expiry } = &value;
                    effects.push(Op::write(&[
                        b"RESTORE", &stored, expiry, payload, b"REPLACE", b"ABSTTL",
                    ]));
                }
                Change::Commands(requests) => {
                    for request in requests {
                        let call = Some(call_of(request)?).filter(|call| {
                            matches!(call.command.kind, Kind::Keyed)
                                && call.keys().eq([&name.1[..]])
                        });
                        let args = names::stored_args(
                            context.names(),
                            name.0,
                            call.as_ref().ok_or_else(unreadable)?,
                        );
                        effects.push(Op::new(Manner::Write, RequestBuf::new(&args)));
                    }
                }
            }
            wide::note_written(context, &stored);
            for op in &effects {
                rights::check(context, &Vec::from_iter(op.request.view().args())).await?;
            }
            plan.add_effects(slot_of(&stored), effects.drain(..));
            self.values.insert(name, (value, true));
        }
        for request in report.messages {
            let call = Some(call_of(request)?).filter(|it| it.command.kind == Kind::Publish);
            let call = call.ok_or_else(unreadable)?;
            rights::check(context, &Vec::from_iter(call.view().args())).await?;
            plan.add_message(None, call);
        }
        // A full server lets a script go on if its first write frees memory.
        let first_grows =
            context.commands().named(&report.first_write).is_some_and(|it| it.flags.grows);
        plan.needs_room |= match body {
            Body::Script(source, _) => source.needs_room.unwrap_or(first_grows),
            Body::Commands(_) => false,
        };
        Ok(report.reply)
    }
}

/// No node sees a script's SELECT.
async fn check_database(context: &Context, db: u32) -> Result<(), Reply> {
    match context.gateway.profile.user.as_ref().filter(|_| db != context.db) {
        Some(user) => rights::check_databases(context, &user.username, db..db + 1).await,
        None => Ok(()),
    }
}

/// A place for a run that has no key yet.
fn settled_slot(context: &Context) -> Slot {
    let cluster = context.cluster();
    let mut masters = cluster.masters();
    masters.retain(|master| !master.is_down() && !master.is_written_off());
    let slot = fastrand::choice(masters).and_then(|master| cluster.first_slot_of(&master));
    slot.unwrap_or_else(|| cluster.any_slot())
}

/// What no single node can tell a script: which keys match, or how many receive a message.
async fn answer(context: &Context, question: &Bytes) -> Result<Vec<Bytes>, Reply> {
    let (kind, rest) = question.split_at(memchr::memchr(b' ', question).ok_or_else(unreadable)?);
    let (db, argument) =
        split_number(&question.slice_ref(&rest[1..]), b' ').ok_or_else(unreadable)?;
    check_database(context, db).await?;
    let context = context.in_database(names::database_numbered(context, db.into())?);
    let command =
        context.commands().find(RequestBuf::new(&[kind]).view()).ok_or_else(unreadable)?;
    let call = |args: &[&[u8]]| {
        let request = RequestBuf::new(args);
        Ok::<_, Reply>(Call::new(
            context.commands().find(request.view()).ok_or_else(unreadable)?,
            request,
        ))
    };
    let reply = if command.kind == Kind::Publish {
        let name = if command.flags.sharded { &b"SHARDNUMSUB"[..] } else { b"NUMSUB" };
        let counts =
            pubsub::query(&context, Listing::Subscribers, &call(&[b"PUBSUB", name, &argument])?)
                .await;
        Reply::array(&Vec::from_iter(counts.into_result()?.elements().skip(1)))
    } else {
        rights::check(&context, &[&b"KEYS"[..], &argument]).await.or(rights::check(
            &context,
            &["SCAN", "0"],
        )
        .await)?;
        wide::run(&context, Wide::Keys, &call(&[b"KEYS", &argument])?).await?
    };
    Ok(reply.elements().filter_map(|it| it.to_bytes()).collect())
}
