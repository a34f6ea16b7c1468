//! What a transaction has decided to do, and where each command's reply will come from.

use super::commit::protocol::Answers;
use super::commit::record::{Op, Parts};
use super::step::{Step, Work, op_of};
use crate::command::{AcrossSlots, Call};
use crate::execute::context::Context;
use crate::execute::{self, pubsub};
use crate::keyspace::Slot;
use crate::resp::{Fault, Reply, RequestBuf, RespWrite};

/// Why an attempt has no plan.
pub enum Setback {
    /// It lost a lock, or must take its locks in another order.
    Overtaken,
    /// The script turns out to be about keys that are not atomic.
    Foreign,
    Failed(Reply),
}

impl From<Reply> for Setback {
    fn from(error: Reply) -> Self {
        Self::Failed(error)
    }
}

/// A command's slot, and its number within that slot's part.
pub type Place = (Slot, usize);

pub enum Outcome {
    Known(Reply),
    At(Vec<Place>),
}

#[derive(Default)]
pub struct Plan {
    pub parts: Parts,
    /// One for each step.
    pub outcomes: Vec<Outcome>,
    /// The commands that stand for what was decided earlier, and so should not fail.
    effects: Vec<Place>,
    /// Each with its step, unless a script has published it.
    messages: Vec<(Option<usize>, Call)>,
    /// A full server would refuse it.
    pub needs_room: bool,
}

impl Plan {
    pub fn add(&mut self, slot: Slot, op: Op) -> Place {
        let part = self.parts.entry(slot).or_default();
        part.push(op);
        (slot, part.len() - 1)
    }

    pub fn add_effects(&mut self, slot: Slot, ops: impl IntoIterator<Item = Op>) {
        for op in ops {
            let place = self.add(slot, op);
            self.effects.push(place);
        }
    }

    pub fn add_message(&mut self, step: Option<usize>, call: Call) {
        self.messages.push((step, call));
    }

    /// Adds the next step, which needs no copies.
    pub fn add_step(&mut self, step: &Step) {
        let outcome = match &step.work {
            Work::Fails(error) => Outcome::Known(error.clone()),
            Work::Direct(slot, op) => Outcome::At(vec![self.add(*slot, op.clone())]),
            Work::FanOut(split) => {
                let shares = split.parts().filter_map(|part| {
                    let request = RequestBuf::decode(part.to_query(&step.stored).bytes)?;
                    Some(self.add(part.slot(), op_of(&step.stored, request)))
                });
                Outcome::At(shares.collect())
            }
            Work::Message | Work::Across | Work::Script(_) => {
                self.add_message(Some(self.outcomes.len()), step.call.clone());
                Outcome::Known(Reply::integer(0))
            }
        };
        self.outcomes.push(outcome);
    }

    /// Such a message may carry what the script has read, and so must not be overtaken.
    pub fn has_messages_of_scripts(&self) -> bool {
        self.messages.iter().any(|(step, _)| step.is_none())
    }

    pub async fn publish(&mut self, context: &Context) {
        for (step, call) in std::mem::take(&mut self.messages) {
            let reply = pubsub::publish(context, &call).await.unwrap_or_else(Reply::from);
            match step {
                Some(step) => self.outcomes[step] = Outcome::Known(reply),
                None if reply.is_error() => {
                    tracing::warn!("a script's message was lost: {}", reply.text())
                }
                None => {}
            }
        }
    }

    /// Publishes the messages of a transaction that has committed, and gives each step its reply.
    pub async fn conclude(
        mut self,
        context: &Context,
        steps: &[Step],
        answers: &Answers,
    ) -> Result<Vec<Reply>, Reply> {
        self.publish(context).await;
        let answer = |(slot, number): &Place| answers.get(slot)?.get(*number).cloned();
        if let Some(error) = self.effects.iter().filter_map(answer).find(Reply::is_error) {
            tracing::error!("a node refused a write of a committed transaction: {}", error.text());
            return Err(Reply::unfinished(format!(
                "the transaction took effect only in part, as a node refused one of its writes: {}",
                error.text()
            )));
        }
        let reply = |(step, outcome): (&Step, Outcome)| {
            step.reply(match outcome {
                Outcome::Known(reply) => reply,
                Outcome::At(places) => match places.iter().map(answer).collect() {
                    Some(replies) => merged(step, replies),
                    None => Reply::own_error(
                        Fault::Lost,
                        "the transaction is committed and takes effect whole, but the outcome of \
                         this command is unknown: its reply was lost, or its slot is out of reach",
                    ),
                },
            })
        };
        Ok(steps.iter().zip(self.outcomes).map(reply).collect())
    }
}

fn merged(step: &Step, mut replies: Vec<Reply>) -> Reply {
    let protocol = step.context.protocol();
    match &step.work {
        Work::FanOut(split) => split.merged(&replies),
        Work::Across if step.command.across_slots == AcrossSlots::Streams => {
            if let Some(error) = replies.iter().find(|reply| reply.is_error()) {
                return error.clone();
            }
            replies.retain(|reply| !reply.is_null());
            if replies.is_empty() {
                return Reply::null(protocol);
            }
            Reply::build(|out| {
                out.put_header(protocol.pick(b'*', b'%'), replies.len());
                replies.iter().flat_map(Reply::elements).for_each(|it| out.put_raw(it.raw()));
            })
        }
        _ => replies.pop().unwrap_or_else(|| execute::unsupported(step.command, "it has no keys")),
    }
}
