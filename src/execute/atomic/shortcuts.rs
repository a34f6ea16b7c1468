//! Commands across slots that a few small reads decide, so that no queue is copied to pop from it.

use super::commit::protocol::Answers;
use super::commit::record::{Op, Parts};
use super::plan::{Outcome, Place, Plan};
use super::step::{Step, Work, op_of};
use crate::command::{AcrossSlots, Call, End, Take, stream_options};
use crate::keyspace::slot_of;
use crate::resp::{Reply, RequestBuf};

const WRONG_TYPE: Reply =
    Reply::fixed(b"-WRONGTYPE Operation against a key holding the wrong kind of value\r\n");

#[derive(Clone, Copy)]
enum Form {
    FirstOf(End),
    Element([End; 2]),
    Member,
    /// MSETNX.
    AllOrNone,
    Streams,
}

pub struct Shortcut<'a> {
    step: &'a Step,
    form: Form,
    probes: Vec<Place>,
}

impl<'a> Shortcut<'a> {
    /// Adds the probes. `None` for any other command, and for one that a server must reject.
    pub fn begin(step: &'a Step, wanted: &mut Parts) -> Option<Self> {
        let (call, request) = (&step.stored, step.stored.view());
        let form = match (call.command.takes, &step.work) {
            (Some(Take::MultiPop(_)), Work::Across) => Form::FirstOf(call.popped_end()?),
            (Some(Take::Element(_)), Work::Across) => Form::Element(call.moved_ends()?),
            (Some(Take::Member), Work::Across) => Form::Member,
            (_, Work::Across) if call.command.flags.pairs => Form::AllOrNone,
            (_, Work::Across) if call.command.across_slots == AcrossSlots::Streams => Form::Streams,
            _ => return None,
        };
        let mut probes = Vec::new();
        let mut probe = |args: &[&[u8]]| {
            let (slot, op) = (slot_of(args[1]), Op::read(args));
            let part = wanted.entry(slot).or_default();
            probes.push((slot, part.len()));
            part.push(op);
        };
        let group = (1..stream_options(request).keys.start).find(|at| request.is(*at, "group"));
        match (form, group) {
            (Form::Streams, None) => {}
            (Form::Streams, Some(group)) => call.keys().for_each(|key| {
                probe(&[b"XPENDING", key, request.arg(group + 1), b"-", b"+", b"1"]);
            }),
            _ => call.keys().for_each(|key| probe(&[b"TYPE", key])),
        }
        match form {
            Form::Element([from, _]) => {
                probe(&[b"LINDEX", request.arg(1), if from == End::Left { b"0" } else { b"-1" }]);
            }
            Form::Member => probe(&[b"SISMEMBER", request.arg(1), request.arg(3)]),
            _ => {}
        }
        Some(Self { step, form, probes })
    }

    /// Adds the step to the plan.
    pub fn decide(&self, answers: &Answers, plan: &mut Plan) -> Result<(), Reply> {
        let answer = |(slot, number): &Place| answers.get(slot)?.get(*number).cloned();
        let seen: Option<Vec<_>> = self.probes.iter().map(answer).collect();
        let seen = seen.ok_or_else(|| Reply::refusal("a node's reply was too short"))?;
        let is_fault = |it: &&Reply| {
            it.is_error() && !it.is_error_of("WRONGTYPE") && !it.is_error_of("NOGROUP")
        };
        seen.iter().find(is_fault).map_or(Ok(()), |error| Err(error.clone()))?;
        let outcome = self.outcome(&seen, plan);
        plan.outcomes.push(outcome);
        Ok(())
    }

    fn outcome(&self, seen: &[Reply], plan: &mut Plan) -> Outcome {
        let (call, request) = (&self.step.stored, self.step.stored.view());
        let is = |place: usize, kind: &str| seen[place].as_bytes() == Some(kind.as_bytes());
        let mut write = |args: &[&[u8]]| plan.add_effects(slot_of(args[1]), [Op::write(args)]);
        let fit = |kind| is(0, kind) && (is(1, kind) || is(1, "none"));
        Outcome::Known(match self.form {
            Form::Element(_) if is(0, "none") => Reply::null(self.step.context.protocol()),
            Form::Member if is(0, "none") => Reply::integer(0),
            Form::Element([from, to]) if fit("list") => {
                write(&[from.pop().as_bytes(), request.arg(1)]);
                write(&[
                    to.push().as_bytes(),
                    request.arg(2),
                    seen[2].as_bytes().unwrap_or_default(),
                ]);
                seen[2].clone()
            }
            Form::Member if fit("set") => {
                if seen[2].as_integer() == Some(1) {
                    write(&[b"SREM", request.arg(1), request.arg(3)]);
                    write(&[b"SADD", request.arg(2), request.arg(3)]);
                }
                seen[2].clone()
            }
            Form::Element(_) | Form::Member => WRONG_TYPE,
            Form::AllOrNone => {
                let are_free = (0..seen.len()).all(|place| is(place, "none"));
                for key in call.key_positions.iter().filter(|_| are_free) {
                    write(&[b"SET", request.arg(key.index), request.arg(key.index + 1)]);
                }
                Reply::integer(are_free.into())
            }
            // If no key has anything, the command still runs, for its options to be checked.
            Form::FirstOf(end) => {
                let place = (0..seen.len()).find(|place| !is(*place, "none")).unwrap_or(0);
                let key = request.arg(call.key_positions[place].index);
                let options = request.args().skip(2 + seen.len());
                let args = [end.multi_pop().as_bytes(), b"1", key].into_iter().chain(options);
                return Outcome::At(vec![plan.add(slot_of(key), Op::write(&Vec::from_iter(args)))]);
            }
            Form::Streams => return Outcome::At(read_streams(call, seen, plan)),
        })
    }
}

/// One read for each stream. If that of a group would fail, it is the only one.
fn read_streams(call: &Call, seen: &[Reply], plan: &mut Plan) -> Vec<Place> {
    let (request, keys) = (call.view(), stream_options(call.view()).keys);
    let id = |key: usize| request.arg(key + keys.len());
    let is_valid = |id: &[u8]| {
        let is_number = |part: &str| part.parse::<u64>().is_ok();
        id == b">"
            || id == b"-"
            || str::from_utf8(id).is_ok_and(|id| id.splitn(2, '-').all(is_number))
    };
    let failing = keys.clone().zip(seen).find(|(key, seen)| seen.is_error() || !is_valid(id(*key)));
    let read = |key: usize| {
        let args =
            Vec::from_iter(request.args().take(keys.start).chain([request.arg(key), id(key)]));
        plan.add(slot_of(request.arg(key)), op_of(call, RequestBuf::new(&args)))
    };
    failing.map_or(keys.clone(), |(key, _)| key..key + 1).map(read).collect()
}
