//! Words, counts and logs the refusals of scripts, whether the proxy, the prelude or a node made them.

use memchr::memmem;

use super::check::{Check, Violation};
use super::prepared::{analysis_of, without_prelude};
use super::wrapping::{FCALL, FIRST_KEY, is_guard};
use crate::advice::{Anchor, Member, Tie};
use crate::command::Call;
use crate::execute::{Context, across};
use crate::keyspace::{RESERVED_NAME, is_reserved, readable};
use crate::resp::{Reply, Request, RequestBuf};

/// As the prelude words them too.
const START: &str = "ERR slotmux: ";
const CANNOT_CALL: &str = "a script cannot call '";
const USED: &str = "the script used '";
const OUTSIDE: &str = "', which is outside the slot of its KEYS";
const ATOMIC: &str = "', which keyspace.atomic covers";

/// How the servers say that a key is out of a script's reach.
const ELSEWHERE: [&str; 3] = [
    "to access a non local key",
    "hash to the same slot",
    "undeclared keys were accessed during rehashing",
];

impl Violation {
    /// The error for a client's call that is not sent.
    pub fn refuse(&self, context: &Context, call: &Call) -> Reply {
        let keys: Vec<_> = call.keys().map(|key| context.names().stored(context.db, key)).collect();
        let keys: Vec<_> = keys.iter().map(|key| &key[..]).collect();
        Reply::refusal(self.report(context, call, &keys))
    }

    /// `keys` are the stored names of the declared keys.
    fn report(&self, context: &Context, call: &Call, keys: &[&[u8]]) -> String {
        let why = match self {
            Self::Command(name) => format!(
                "{CANNOT_CALL}{}', as it would act on one shard, or on other databases; no pin \
                 changes that, so send it as a command of its own",
                readable(name.as_bytes())
            ),
            Self::Outside(name) => {
                let used = Member::matching(name);
                let remedy = across::remedy_for(context, tie_of(context, call, keys, Some(used)));
                let by_eval = if call.command.kind == FCALL { " and use EVAL" } else { "" };
                format!("{}; {remedy}{by_eval}", blame(context, keys, name))
            }
            Self::Reserved => RESERVED_NAME.into(),
            Self::Atomic(name) => format!(
                "{USED}{}{ATOMIC}, but it declares no such key and so holds no lock; declare one, \
                 and cover all of the script's keys",
                readable(name)
            ),
            Self::Pinned(name) => format!(
                "the function may use '{}', and a function cannot be given the names that \
                 keyspace.pins stores keys under; use EVAL",
                readable(name)
            ),
            Self::UnknownPattern => "a function can call KEYS or SCAN only with a pattern that \
                begins with the hash tag of its declared keys, and is made of its keys, its \
                arguments and fixed text; use EVAL"
                .into(),
        };
        across::note_refusal(context, &call.command.name, keys, &why);
        why
    }
}

/// An error of a prepared request with advice added, if it stopped a script for leaving its slot.
pub fn explain(context: &Context, request: Request<'_>, error: &[u8]) -> Option<Vec<u8>> {
    let command = context.commands().find(request)?;
    let call = Call::new(command, request.to_buf());
    let end = memmem::rfind(error, b" script: ").unwrap_or(error.len() - 2);
    let (text, place) = error.split_at(end);
    let keys: Vec<_> = call.keys().filter(|key| !is_guard(key)).collect();
    let why = if let Some(own) = text[1..].strip_prefix(START.as_bytes()) {
        let inside = |start: &str, end: &str| {
            own.strip_prefix(start.as_bytes())?.strip_suffix(end.as_bytes())
        };
        let used = [OUTSIDE, ATOMIC].map(|end| inside(USED, end));
        let violation = match (inside(CANNOT_CALL, "'"), used) {
            (Some(name), _) => Violation::Command(String::from_utf8_lossy(name).into()),
            (_, [Some(name), _]) => Violation::Outside(name.into()),
            (_, [_, Some(name)]) => Violation::Atomic(name.into()),
            _ => (own == RESERVED_NAME.as_bytes()).then_some(Violation::Reserved)?,
        };
        format!("{START}{}", violation.report(context, &call, &keys))
    } else {
        let text = str::from_utf8(&text[1..]).ok().filter(|text| text.starts_with("ERR "))?;
        ELSEWHERE.iter().any(|phrase| text.contains(phrase)).then_some(())?;
        let why = format!(
            "a key that the script does not declare is in another slot, or its slot is migrating; {}",
            remedy_for_undeclared(context, &call, &keys)
        );
        across::note_refusal(context, &command.name, &keys, &why);
        format!("{text}. slotmux: {why}")
    };
    Some([b"-", why.as_bytes(), place].concat())
}

/// Names the key that a pin leaves out, which may be a declared one.
fn blame(context: &Context, declared: &[&[u8]], used: &[u8]) -> String {
    let names = context.names();
    let mut declared = declared.iter().filter_map(|key| names.original(key));
    match (
        declared.find(|(db, key)| names.pin_of(*db, key).is_none()),
        names.pin_of(context.db, used),
    ) {
        (Some((_, key)), Some(pin)) => format!(
            "the pin {} does not cover the declared key '{}', so the script's pinned keys are \
             outside the slot of its KEYS",
            pin.name,
            readable(key)
        ),
        _ => format!("{USED}{}{OUTSIDE}", readable(used)),
    }
}

/// The node does not say which key it lacks, but the text of the script may.
fn remedy_for_undeclared(context: &Context, call: &Call, declared: &[&[u8]]) -> String {
    let tie = tie_of(context, call, declared, None);
    if tie.members.is_empty()
        || tie.anchor == Anchor::DeclaredKey && tie.holds_under(context.names())
    {
        return "give its keys one hash tag, or cover them with one entry of keyspace.pins, which \
                `slotmux plan` can work out; if such keys exist already, `slotmux remap` must then \
                move them"
            .into();
    }
    across::remedy_for(context, tie)
}

/// The keys that a script declares, the one that it `used`, and those that its text shows.
fn tie_of(context: &Context, call: &Call, declared: &[&[u8]], used: Option<Member>) -> Tie {
    let originals =
        Vec::from_iter(declared.iter().filter_map(|key| Some(context.names().original(key)?.1)));
    let mut members = Vec::from_iter(originals.iter().copied().map(Member::key).chain(used));
    if let Some(analysis) = analysis_of(context, call) {
        // The check reads the call as its client wrote it.
        let call = without_prelude(context, call).unwrap_or_else(|| call.clone());
        let mut args = Vec::from_iter(call.view().args());
        args.iter_mut().skip(FIRST_KEY).zip(&originals).for_each(|(arg, key)| *arg = key);
        let call = Call::new(call.command, RequestBuf::new(&args));
        let check = Check::new(context, &call, &analysis);
        let shown = check.known_keys().filter(|(name, _)| !is_reserved(name));
        members.extend(shown.map(
            |(name, is_whole)| if is_whole { Member::key(name) } else { Member::start(name) },
        ));
    }
    let anchor = if declared.is_empty() { Anchor::Nothing } else { Anchor::DeclaredKey };
    Tie { db: context.db, members, anchor }
}
