//! One run against copies: its request to `run.lua`, and what that reports.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;

use super::layouts::layouts;
use crate::cluster::Effect;
use crate::command::{Call, CommandTable};
use crate::execute::atomic::commit::lua::{Arguments, CALL_ALL, Lua, compact, unwrapped};
use crate::execute::atomic::commit::record::record_key;
use crate::execute::atomic::source::Source;
use crate::execute::context::Context;
use crate::keyspace::{Slot, own_key};
use crate::resp::{Fault, Reply, RequestBuf};

/// The body gets stand-ins for these globals. It starts on the first line, to keep its line numbers.
const HEAD: &str =
    "local body=function(redis,server,KEYS,ARGV,_G,pcall,xpcall,loadstring,load,getfenv,...)";

/// Only a script that has tampered with the code around it can cause this.
const UNREADABLE: Reply =
    Reply::fixed(b"-ERR slotmux: the script did not run: its report could not be read\r\n");

pub fn unreadable() -> Reply {
    UNREADABLE.with_fault(Some(Fault::Refused))
}

/// A key by its database and the name that clients know.
pub type Name = (u32, Bytes);

/// A key as the transaction has left it so far.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Value {
    /// As DUMP gives it. Empty if the key is missing.
    pub payload: Bytes,
    /// As RESTORE takes it with ABSTTL.
    pub expiry: Bytes,
}

pub enum Body<'a> {
    /// With its KEYS and its ARGV.
    Script(&'a Source, [Vec<&'a [u8]>; 2]),
    /// The reply has one element for each.
    Commands(Vec<&'a Call>),
}

pub struct Run<'a> {
    /// In the database that the body starts in.
    pub context: &'a Context,
    pub body: &'a Body<'a>,
    pub home: Slot,
    /// Of the home slot's lock.
    pub token: &'a [u8],
    /// Each with whether an earlier run has changed it.
    pub values: &'a HashMap<Name, (Value, bool)>,
    pub answers: &'a HashMap<Bytes, Vec<Bytes>>,
    /// Another run follows, which needs the new values.
    pub wants_values: bool,
    /// For `math.random`.
    pub seed: u32,
}

pub enum Change {
    None,
    Commands(Vec<RequestBuf>),
    Whole,
}

pub struct Report {
    /// Why the run was stopped. Empty if it went on for too long without the keys that it needs.
    pub problem: Option<String>,
    /// In the order of their first use. The value is that of a changed key, if it is needed.
    pub touched: Vec<(Name, Change, Value)>,
    /// Such as `keys 0 job:*`.
    pub questions: Vec<Bytes>,
    /// What it has picked at random. As answers, they make the next run pick the same.
    pub choices: Vec<(Bytes, Vec<Bytes>)>,
    pub messages: Vec<RequestBuf>,
    /// The name of the first command that writes.
    pub first_write: String,
    pub reply: Reply,
    /// The line at which the body raised the error that is its reply.
    failed_at: Option<i64>,
}

impl Run<'_> {
    pub async fn send(&self) -> Result<Report, Reply> {
        let (context, (script, lines)) = (self.context, &*self.script());
        let args = self.arguments(*lines);
        if args.bytes() + (64 << 10) > context.facts().limits.request_bytes {
            return Err(Reply::refusal(
                "the command did not run: with copies of its keys, it is longer than the nodes' \
                 client-query-buffer-limit",
            ));
        }
        // The client's own user runs it, so that a script can do no more than that user may.
        let reply = script.run(&context.gateway, self.home, &args, Effect::Read).await?;
        let reply = match (reply.into_result(), self.body) {
            (Err(error), Body::Script(source, _)) => {
                return Err(source.explain(context, error).await);
            }
            (result, _) => result?,
        };
        let mut report = self.report(&reply).ok_or_else(unreadable)?;
        if let (Some(line), Body::Script(source, _)) = (report.failed_at, self.body) {
            report.reply = source.error(context, &report.reply, line).await;
        }
        Ok(report)
    }

    /// With the number of the body's last line.
    fn script(&self) -> Rc<(Lua, usize)> {
        thread_local!(static RUNNER: RefCell<Option<Runner>> = RefCell::default());
        let commands = self.context.commands();
        RUNNER.with_borrow_mut(|runner| {
            runner.take_if(|it| it.version != commands.version());
            let runner = runner.get_or_insert_with(|| Runner::new(commands));
            let Body::Script(source, _) = self.body else { return runner.of_commands.clone() };
            source.texts.on_copies.get_or_init(|| around(&source.texts.code, &runner.text)).clone()
        })
    }

    fn arguments(&self, lines: usize) -> Arguments {
        let (context, mut args) = (self.context, Arguments::default());
        // Every copy's name begins with this key, which never exists itself.
        args.push("1");
        args.push(own_key(self.home, "across", b"copy:"));
        args.push(record_key(self.home));
        args.push(self.token);
        args.push_number(context.db);
        args.push_number(context.settings().keyspace.databases);
        args.push_number(lines);
        args.push_number(self.seed);
        let source = if let Body::Script(source, _) = self.body { Some(source) } else { None };
        let options = [
            ('r', source.is_some_and(|it| it.is_read_only)),
            ('d', self.wants_values),
            ('c', source.is_some_and(|it| it.texts.uses_message_counts)),
        ];
        args.push(String::from_iter(options.iter().filter(|it| it.1).map(|it| it.0)));
        match self.body {
            Body::Script(_, lists) => lists.iter().for_each(|list| push_list(&mut args, list)),
            Body::Commands(commands) => {
                args.push("0");
                args.push_number(
                    1 + commands.iter().map(|it| 1 + it.view().arg_count()).sum::<usize>(),
                );
                args.push(context.protocol().pick("2", "3"));
                for call in commands {
                    args.push_command(call.view(), !call.command.flags.read_only);
                }
            }
        }
        args.push_number(self.values.len());
        for ((db, name), (value, is_changed)) in self.values {
            args.push([db.to_string().as_bytes(), b":", name].concat());
            args.push(&value.payload);
            args.push(&value.expiry);
            args.push_number(u8::from(*is_changed));
        }
        args.push_number(self.answers.len());
        for (question, answer) in self.answers {
            args.push(question);
            push_list(&mut args, answer);
        }
        args
    }

    /// A script can forge its report, so nothing in it is taken on trust.
    fn report(&self, reply: &Reply) -> Option<Report> {
        let fields = Vec::from_iter(reply.elements());
        let [problem, touched, questions, choices, messages, first_write, failure, line, result] =
            &fields[..]
        else {
            return None;
        };
        let text = |reply: &Reply| reply.raw().starts_with(b"$").then(|| reply.to_bytes())?;
        let requests = |list: &Reply| -> Option<Vec<_>> {
            list.elements().map(|it| RequestBuf::decode(it.raw().clone())).collect()
        };
        let key = |row: Reply| {
            let [id, change, payload, expiry] = &Vec::from_iter(row.elements())[..] else {
                return None;
            };
            let change = match change.as_integer() {
                Some(0) => Change::None,
                Some(_) => Change::Whole,
                None => Change::Commands(requests(change)?),
            };
            let value = Value { payload: text(payload).unwrap_or_default(), expiry: text(expiry)? };
            let name = split_number(&text(id)?, b':');
            Some((
                name.filter(|(db, _)| *db < self.context.settings().keyspace.databases)?,
                change,
                value,
            ))
        };
        let reply =
            text(failure).map_or_else(|| unwrapped(result, self.context.protocol()), Reply::error);
        Some(Report {
            problem: text(problem).map(|_| problem.text()),
            touched: touched.elements().map(key).collect::<Option<_>>()?,
            questions: questions.elements().map(|it| text(&it)).collect::<Option<_>>()?,
            messages: requests(messages)?,
            choices: choices
                .pairs()
                .map(|(name, list)| {
                    Some((
                        text(&name)?,
                        list.elements().map(|it| text(&it)).collect::<Option<_>>()?,
                    ))
                })
                .collect::<Option<_>>()?,
            first_write: first_write.text(),
            failed_at: text(failure).and(line.as_integer()),
            reply,
        })
    }
}

/// `run.lua` for one version of the command table.
struct Runner {
    version: usize,
    text: String,
    of_commands: Rc<(Lua, usize)>,
}

impl Runner {
    fn new(commands: &CommandTable) -> Self {
        let text = compact(&[include_str!("run.lua")]).replace("LAYOUTS", &layouts(commands));
        let body = compact(&[CALL_ALL, "return call_all(redis, ARGV, 2, ARGV[1])"]);
        Self { version: commands.version(), of_commands: around(body.as_bytes(), &text), text }
    }
}

fn around(body: &[u8], runner: &str) -> Rc<(Lua, usize)> {
    let text = [HEAD.as_bytes(), body, b"\nend\n", runner.as_bytes()].concat();
    // Lua takes either of these bytes for the end of a line.
    let ends = |byte| memchr::memchr_iter(byte, body).count();
    Rc::new((Lua::new(text), 1 + ends(b'\n').max(ends(b'\r'))))
}

fn push_list(args: &mut Arguments, list: &[impl AsRef<[u8]>]) {
    args.push_number(list.len());
    list.iter().for_each(|item| args.push(item));
}

/// Splits a text that begins with a number and a separator.
pub fn split_number(text: &Bytes, separator: u8) -> Option<(u32, Bytes)> {
    let end = memchr::memchr(separator, text)?;
    Some((str::from_utf8(&text[..end]).ok()?.parse().ok()?, text.slice(end + 1..)))
}
