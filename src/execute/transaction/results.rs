//! What became of each queued command, and the reply to EXEC that says so.

use super::plan::Part;
use super::step::{Route, Step, is_refusal};
use crate::cluster::Failure;
use crate::execute::{self, Context};
use crate::net::LARGE;
use crate::resp::Reply;

const SKIPPED: Reply = Reply::fixed(
    b"-ERR slotmux: the command did not run, because another part of its transaction failed\r\n",
);

/// What became of one command, or of one share of a fan-out.
#[derive(Clone)]
enum StepResult {
    Ran(Reply),
    DidNotRun(Reply),
    Unknown,
}

pub struct Results<'a> {
    steps: &'a [Step],
    /// The results of all shares of all steps, in order.
    results: Vec<StepResult>,
    /// Where each step's results begin, and where the last one's end.
    starts: Vec<usize>,
    /// The error that speaks for the whole transaction as long as nothing of it is known to have run.
    failure: Option<Reply>,
    /// A part's large reply, which need not be copied if it turns out to be the whole reply.
    large: Option<Reply>,
}

impl<'a> Results<'a> {
    pub fn new(steps: &'a [Step]) -> Self {
        let (mut starts, mut count) = (vec![0], 0);
        for step in steps {
            count += match &step.route {
                Route::FanOut(split, _) => split.parts().count(),
                _ => 1,
            };
            starts.push(count);
        }
        let results = vec![StepResult::DidNotRun(SKIPPED); count];
        Self { steps, results, starts, failure: None, large: None }
    }

    /// Nothing is started after a failure: it may depend on what did not run.
    pub fn has_failure(&self) -> bool {
        self.failure.is_some()
    }

    pub fn record_part(&mut self, part: &Part, result: Result<Reply, Failure>) {
        let result = match result {
            Ok(reply) if !reply.is_error() => {
                self.large = (reply.raw().len() >= LARGE).then(|| reply.clone());
                let mut results = reply.elements().map(StepResult::Ran);
                return self.set(part, || results.next().unwrap_or(StepResult::Unknown));
            }
            Ok(error) => {
                let cause = error.text();
                self.failure.get_or_insert(error);
                StepResult::DidNotRun(Reply::refusal(format!(
                    "the command did not run, because the node of slot {} refused \
                     its part of the transaction: {cause}",
                    part.slot
                )))
            }
            Err(Failure::OutcomeUnknown) => {
                self.failure = Some(Failure::OutcomeUnknown.into());
                StepResult::Unknown
            }
            Err(failure) => {
                let error = Reply::from(failure);
                self.failure.get_or_insert_with(|| error.clone());
                StepResult::DidNotRun(error)
            }
        };
        self.set(part, || result.clone());
    }

    /// Records the reply to a step that ran by itself.
    pub fn record_step(&mut self, step: usize, reply: Reply) {
        if matches!(self.steps[step].route, Route::Barrier { touches_keys: true })
            && is_refusal(&reply)
        {
            self.failure = Some(reply.clone());
        }
        self.results[self.starts[step]] = StepResult::Ran(reply);
    }

    fn set(&mut self, part: &Part, mut result: impl FnMut() -> StepResult) {
        for (place, _) in &part.commands {
            self.results[self.starts[place.step] + place.share] = result();
        }
    }

    pub fn into_reply(self, context: &Context) -> Reply {
        if let Some(failure) = &self.failure
            && !self.results.iter().any(|result| matches!(result, StepResult::Ran(_)))
        {
            return failure.clone();
        }
        let replies = self.steps.iter().zip(self.starts.windows(2)).map(|(step, range)| {
            let reply = merged(step, &self.results[range[0]..range[1]]);
            let Some(prepared) = step.prepared() else { return reply };
            execute::amended(&context.in_database(step.db), step.original.command, prepared, reply)
        });
        let replies: Vec<_> = replies.collect();
        let is_whole = |large: &Reply| {
            let place = |reply: &Reply| reply.raw().as_ptr_range();
            large.elements().map(|it| place(&it)).eq(replies.iter().map(place))
        };
        self.large.filter(is_whole).unwrap_or_else(|| Reply::array(&replies))
    }
}

fn merged(step: &Step, results: &[StepResult]) -> Reply {
    let (mut replies, mut error) = (Vec::new(), None);
    for result in results {
        match result {
            StepResult::Ran(reply) => replies.push(reply.clone()),
            StepResult::DidNotRun(cause) => error = error.or(Some(cause)),
            StepResult::Unknown => return Failure::OutcomeUnknown.into(),
        }
    }
    match (error, &step.route) {
        (Some(_), _) if !replies.is_empty() && !step.original.command.flags.read_only => {
            Reply::unfinished(
                "the command ran for only some of its keys, because a part of its \
                 transaction failed",
            )
        }
        (Some(error), _) => error.clone(),
        (None, Route::FanOut(split, _)) => split.merged(&replies),
        (None, _) => replies.pop().unwrap_or(SKIPPED),
    }
}
