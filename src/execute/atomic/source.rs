//! The code of a client's script or function, made ready to run against copies.

use std::rc::Rc;

use super::texts::Texts;

use crate::cluster::Query;
use crate::command::{Call, Kind, Script};
use crate::execute::context::Context;
use crate::execute::scripts::Code;
use crate::resp::Reply;

/// Runs a library's code to collect its functions, and calls the one named by the last argument.
const AROUND_LIBRARY: [&str; 2] = [
    "local __functions={} rawset(redis,'register_function',function(name,callback)\
     if type(name)=='table'then name,callback=name.function_name,name.callback end \
     __functions[name:lower()]=callback end);(function()",
    "\nend)()return(__functions[table.remove(ARGV):lower()](KEYS,ARGV))",
];

pub struct Source {
    pub texts: Rc<Texts>,
    original: Code,
    pub is_function: bool,
    pub is_read_only: bool,
    /// Whether a full server refuses it. `None` if its first write decides.
    pub needs_room: Option<bool>,
    /// It has a flag, an engine or a syntax that only a server can judge.
    pub is_strange: bool,
    /// It can run where its keys are, as far as its flags tell.
    pub allows_cluster: bool,
    /// Its flags let it use several slots of one node.
    pub may_cross_slots: bool,
}

impl Source {
    /// Fails as a server does for a script that it lacks.
    pub fn of(context: &Context, call: &Call) -> Result<Self, Reply> {
        let is_function = call.command.kind == Kind::Script(Script::Function);
        let original = Code::of(context, call)?;
        let (shebang, _) = split_shebang(&original.text);
        let mut words = str::from_utf8(shebang).unwrap_or("?").split_whitespace();
        let has_lua = words.next().is_none_or(|engine| engine.eq_ignore_ascii_case("#!lua"));
        let lists = words.map(|word| word.strip_prefix("flags=").unwrap_or("?"));
        let flags: Vec<&str> = match is_function {
            true => original.flags.iter().map(String::as_str).collect(),
            false => lists.flat_map(|list| list.split(',')).filter(|it| !it.is_empty()).collect(),
        };
        let known =
            ["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"];
        let (has_flags, no_writes) = (!shebang.is_empty(), flags.contains(&"no-writes"));
        let is_read_only_call = call.command.flags.read_only_script;
        let is_strange = !has_lua
            || original.is_unreadable()
            || flags.iter().any(|flag| !known.contains(flag))
            || has_flags && original.text.len() == shebang.len();
        if is_read_only_call && has_flags && !no_writes && !is_strange {
            return Err(Reply::error(
                "ERR Can not execute a script with write flag using *_ro command.",
            ));
        }
        let [before, after] = if is_function { AROUND_LIBRARY } else { [""; 2] }.map(str::as_bytes);
        let code = || [before, &original.traceable()[shebang.len()..], after].concat();
        Ok(Self {
            texts: Texts::of(&original, context.commands().version(), code),
            is_function,
            is_read_only: is_read_only_call || no_writes,
            needs_room: has_flags.then(|| !no_writes && !flags.contains(&"allow-oom")),
            is_strange,
            allows_cluster: !flags.contains(&"no-cluster"),
            may_cross_slots: flags.contains(&"allow-cross-slot-keys"),
            original,
        })
    }

    /// Whether it may need more round trips than one run and a commit take.
    pub fn may_take_long(&self) -> bool {
        self.texts.may_publish || self.original.has_undeclared_keys()
    }

    /// An error that the code has raised, as a server words it.
    pub async fn error(&self, context: &Context, raised: &Reply, line: i64) -> Reply {
        let text = raised.as_bytes().unwrap_or_default();
        // Some releases of Valkey leave the name out.
        let sample = Query::read(&["EVAL", "error('')", "0"]);
        let is_nameless = context.facts().is_valkey()
            && (context.own_gateway().try_run_anywhere(&sample).await)
                .is_err_and(|error| error.text().contains(" script: on @"));
        let name = if is_nameless { String::new() } else { format!("{}, ", self.original.name) };
        let chunk = if self.is_function { "user_function" } else { "user_script" };
        let text = match text.strip_prefix(b"ERR user_script:") {
            Some(rest) => [format!("ERR {chunk}:").as_bytes(), rest].concat(),
            None => text.into(),
        };
        let place = format!(" script: {name}on @{chunk}:{}.", line.max(1));
        Reply::error([&text, place.as_bytes()].concat())
    }

    /// What a server says of the code by itself, if it rejects it.
    pub async fn rejection(&self, context: &Context) -> Option<Reply> {
        (!self.is_function).then_some(())?;
        let query = Query::read(&[b"SCRIPT", &b"LOAD"[..], &self.original.text]);
        let error = context.own_gateway().try_run_anywhere(&query).await.err()?;
        if error.fault().is_some() || error.is_error_of("NOPERM") {
            return None;
        }
        self.original.forget(context);
        Some(error)
    }

    /// A compiler's error would be about the text around the code too.
    pub async fn explain(&self, context: &Context, error: Reply) -> Reply {
        match error.is_error_of("ERR Error compiling script") {
            true => self.rejection(context).await.unwrap_or(error),
            false => error,
        }
    }
}

/// The shebang, without the end of its line, and the rest.
pub fn split_shebang(text: &[u8]) -> (&[u8], &[u8]) {
    let end = memchr::memchr(b'\n', text).unwrap_or(text.len());
    text.split_at(if text.starts_with(b"#!") { end } else { 0 })
}
