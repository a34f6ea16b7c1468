//! One command on atomic keys: the form in which it runs, and its reply.

use std::rc::Rc;

use super::commit::guard::SCRIPT_GUARD;
use super::commit::lua::digest_of;
use super::commit::record::{Manner, Op, record_key};
use super::scope;
use super::source::{Source, split_shebang};
use super::texts::InPlace;
use crate::command::{AcrossSlots, Call, Command, KeyLayout, Kind, Script, Take, stream_options};
use crate::execute::blocking::Timeout;
use crate::execute::context::Context;
use crate::execute::fan_out::Split;
use crate::execute::{self, checks, scripts};
use crate::keyspace::{Slot, is_reserved, slot_of};
use crate::resp::{Reply, RequestBuf};

/// Where a script's keys begin.
const FIRST_KEY: usize = 3;

pub struct Step {
    /// In the database that is selected when it runs.
    pub context: Context,
    /// As the client sent it.
    pub command: &'static Command,
    /// With the client's own names, and in a form that does not wait for data.
    pub call: Call,
    /// The same on stored names.
    pub stored: Call,
    pub work: Work,
    in_place: Option<Rc<InPlace>>,
}

pub enum Work {
    /// It fails with this error whatever the keys hold.
    Fails(Reply),
    /// It runs where its keys are.
    Direct(Slot, Op),
    /// Likewise, in one share for each slot.
    FanOut(Split),
    /// It needs the values of several slots at once.
    Across,
    /// It may use any key.
    Script(Box<Source>),
    /// It is published once the transaction has taken effect.
    Message,
}

impl Step {
    /// `may_run_in_place` lets a script run where its keys are, if it provably stays there.
    pub fn new(context: &Context, call: &Call, may_run_in_place: bool) -> Self {
        let mut step = Self {
            context: context.clone(),
            command: call.command,
            call: call.clone(),
            stored: call.clone(),
            work: Work::Message,
            in_place: None,
        };
        step.work = step.prepare(may_run_in_place).unwrap_or_else(Work::Fails);
        step
    }

    fn prepare(&mut self, may_run_in_place: bool) -> Result<Work, Reply> {
        let context = &self.context;
        if self.command.kind == Kind::Publish {
            return Ok(Work::Message);
        }
        if matches!(self.command.kind, Kind::Wide(_)) {
            return Ok(Work::Across);
        }
        if let Some(call) = without_waiting(context, &self.call)? {
            self.call = call;
        }
        let (call, is_script) = (&self.call, matches!(self.command.kind, Kind::Script(_)));
        let has_patterns = scope::patterns_of(call).next().is_some();
        if !is_script && !has_patterns {
            self.stored = execute::prepare(context, call.clone())?;
            return self.work_of_command();
        }
        if call.keys().chain(scope::patterns_of(call)).any(is_reserved) {
            return Err(checks::reserved_name_error());
        }
        self.stored = execute::names::with_stored_keys(context, call);
        if has_patterns { Ok(Work::Across) } else { self.work_of_script(may_run_in_place) }
    }

    fn work_of_command(&self) -> Result<Work, Reply> {
        let (call, flags) = (&self.stored, self.stored.command.flags);
        if flags.pairs && call.view().arg_count().is_multiple_of(2) {
            return Err(call.command.arity_error());
        }
        if !call.spans_slots() {
            let slot = execute::slot_for(&self.context, call);
            return Ok(Work::Direct(slot, op_of(call, call.request.clone())));
        }
        match call.fans_out() {
            true => Split::by_slot(call.command, call.view()).map(Work::FanOut),
            false => Ok(Work::Across),
        }
    }

    fn work_of_script(&mut self, may_run_in_place: bool) -> Result<Work, Reply> {
        let (context, request) = (&self.context, self.call.view());
        let is_function = self.command.kind == Kind::Script(Script::Function);
        match request.integer(FIRST_KEY - 1) {
            Some(count) if count == self.call.key_positions.len() as i64 => {}
            _ if is_function && scripts::Code::of(context, &self.call).is_err() => {}
            None if is_function => {
                return Err(Reply::error("ERR Bad number of keys provided"));
            }
            None => return Err(Reply::not_an_integer()),
            Some(..0) => return Err(Reply::error("ERR Number of keys can't be negative")),
            Some(_) => {
                return Err(Reply::error(
                    "ERR Number of keys can't be greater than number of args",
                ));
            }
        }
        let source = Box::new(Source::of(context, &self.call)?);
        // In place it would have the rights of the proxy's own user.
        let stays = may_run_in_place
            && context.gateway.profile.user.is_none()
            && source.allows_cluster
            && !source.is_function
            && !source.is_strange
            && !self.stored.spans_slots()
            && !scripts::may_stray(context, &self.call, |_| true)
            // Its prelude would keep it from the atomic keys.
            && !scripts::may_reach_atomic_keys(context, &self.call);
        let Some(slot) = self.stored.slot().filter(|_| stays) else {
            return Ok(Work::Script(source));
        };

        self.stored = execute::prepare(context, self.call.clone())?;
        // Only the prelude adds arguments.
        let has_prelude = self.stored.view().arg_count() > request.arg_count();
        let kept = &source.texts.in_place[usize::from(has_prelude)];
        let script = match kept.get() {
            Some(script) => script,
            None => {
                let text = scripts::text_for_node(context, &self.stored)?;
                kept.get_or_init(|| behind_guard(&text).into())
            }
        };
        self.in_place = Some(script.clone());

        let (request, keys) = (self.stored.view(), self.stored.key_positions.len());
        let (count, record) = ((keys + 1).to_string(), record_key(slot));
        let is_read_only = if self.command.flags.read_only_script { b"1" } else { b"0" };
        let mut args =
            vec![is_read_only, &script.text[..], script.digest.as_bytes(), count.as_bytes()];
        args.extend(
            self.stored.keys().chain([&record[..]]).chain(request.args().skip(FIRST_KEY + keys)),
        );
        Ok(Work::Direct(slot, Op::new(Manner::Script, RequestBuf::new(&args))))
    }

    /// The KEYS and the ARGV of a script.
    pub fn lists(&self, source: &Source) -> [Vec<&[u8]>; 2] {
        let (request, keys) = (self.call.view(), Vec::from_iter(self.call.keys()));
        let name = source.is_function.then(|| request.arg(1));
        let args = request.args().skip(FIRST_KEY + keys.len()).chain(name).collect();
        [keys, args]
    }

    pub fn needs_copies(&self) -> bool {
        matches!(self.work, Work::Across | Work::Script(_))
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        let own = if let Work::Direct(slot, _) = self.work { Some(slot) } else { None };
        let has_keys = own.is_none() && !matches!(self.work, Work::Fails(_) | Work::Message);
        self.stored.keys().filter(move |_| has_keys).map(slot_of).chain(own)
    }

    /// The client's reply, from that of the form in which the command ran.
    pub fn reply(&self, reply: Reply) -> Reply {
        let (command, protocol) = (self.command, self.context.protocol());
        let pops = command.across_slots == AcrossSlots::FirstOf;
        let reply = match (&self.work, command.takes) {
            (Work::Fails(_) | Work::Script(_), _) => return reply,
            _ if reply.is_error() => self.own_error(reply),
            _ if reply.is_null() => {
                let has_count = command.flags.pops_many && self.call.view().arg_count() > 2;
                match pops || has_count || command.across_slots == AcrossSlots::Streams {
                    true => Reply::null_array(protocol),
                    false => reply,
                }
            }
            (_, Some(Take::Pop(end))) => {
                let mut parts = reply.elements();
                let (key, taken) = (parts.next(), parts.next().and_then(|it| it.elements().next()));
                let taken = match end.is_of_list() {
                    true => Vec::from_iter(taken),
                    false => taken.iter().flat_map(Reply::elements).collect(),
                };
                Reply::array(&Vec::from_iter(key.into_iter().chain(taken)))
            }
            _ if command.adds.is_some() => reply.as_integer().map_or(reply, Reply::integer),
            _ => reply,
        };
        match self.work {
            // Its reply has values only.
            Work::Across if command.keys == KeyLayout::Sort => reply,
            _ => execute::amended(&self.context, command, &self.stored, reply),
        }
    }

    /// An error without the traces of the Lua that the command ran in.
    fn own_error(&self, error: Reply) -> Reply {
        let text = error.as_bytes().unwrap_or_default();
        if let Some(script) = &self.in_place {
            let (sent, known) = (script.digest.as_bytes(), script.plain_digest.as_bytes());
            let Some(at) = memchr::memmem::rfind(text, sent) else { return error };
            return Reply::error([&text[..at], known, &text[at + sent.len()..]].concat());
        }
        if let Some(cause) = text.strip_prefix(b"ERR ACL failure in script: ") {
            return Reply::error([b"NOPERM ", cause].concat());
        }
        let what = match text.strip_prefix(b"ERR The user executing the script can't ") {
            Some([b'r', ..]) => format!("run the '{}' command", self.command.name),
            Some(_) => "access one of the keys used as arguments".into(),
            None => return error,
        };
        Reply::error(format!("NOPERM this user has no permissions to {what}"))
    }
}

fn behind_guard(plain: &[u8]) -> InPlace {
    let ((shebang, code), [before, after]) =
        (split_shebang(plain), SCRIPT_GUARD.map(str::as_bytes));
    let (line_end, code) = code.split_at(usize::from(!shebang.is_empty()));
    let text = [shebang, line_end, before, code, after].concat();
    InPlace { digest: digest_of(&text), plain_digest: digest_of(plain), text }
}

/// `request` is the call, or its share of one slot.
pub fn op_of(call: &Call, request: RequestBuf) -> Op {
    let (command, view) = (call.command, request.view());
    // Lua loses the order of several streams, and the kind of null that a deleted entry has.
    let reads_history = command.across_slots == AcrossSlots::Streams
        && (stream_options(view).keys.len() > 1 || view.args().next_back() != Some(b">"));
    let flags = command.flags;
    let manner = match () {
        () if flags.read_only => Manner::Read,
        () if flags.no_script || flags.module || flags.unfit_for_lua || reads_history => {
            Manner::Watched
        }
        () if view.arg_count() > Op::MOST_ARGUMENTS => Manner::Watched,
        () => Manner::Write,
    };
    Op { manner, request, has_plain_reply: flags.plain_reply }
}

/// The command that does at once what a blocking one would. `None` if the call needs no other form.
pub fn without_waiting(context: &Context, call: &Call) -> Result<Option<Call>, Reply> {
    let (request, count) = (call.view(), call.key_positions.len().to_string());
    let Some((timeout, _)) = call.command.find_timeout(request) else { return Ok(None) };
    let mut args = Vec::from_iter(request.args());
    args.remove(timeout);
    match call.command.takes {
        Some(Take::Pop(end)) => {
            args.splice(..1, [end.multi_pop().as_bytes(), count.as_bytes()]);
            args.push(end.word().as_bytes());
        }
        Some(Take::MultiPop([end, _])) => args[0] = end.multi_pop().as_bytes(),
        Some(Take::Element(ends)) => {
            args[0] = b"LMOVE";
            args.extend(ends.into_iter().flatten().map(|end| end.word().as_bytes()));
        }
        _ => drop(args.remove(timeout - 1)),
    }
    let request = RequestBuf::new(&args);
    let command = context.commands().find(request.view());
    let lacking =
        || checks::unsupported(call.command, "the servers lack its form that does not wait");
    let stand_in = Call::new(command.ok_or_else(lacking)?, request);
    // A server finds a wrong option before a wrong timeout.
    if call.command.takes.is_none()
        || stand_in.popped_end().is_some()
        || stand_in.moved_ends().is_some()
    {
        Timeout::start(call)?;
    }
    Ok(Some(stand_in))
}
