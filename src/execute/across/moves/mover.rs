//! The part of a move that its own proxy plays, up to the delivery.

use std::cell::Cell;

use futures_util::future::join;

use super::fingerprint::{HELD_UP, OVERWRITTEN};
use super::steps::{Ending, Move, PutBack, PutBackResult, Taken, Ticket};
use crate::cluster::{Effect, Failure, Waited};
use crate::execute::Context;
use crate::execute::across::destination::{
    Commit, DESTINATION_CHANGED, DestinationWatch, TimeLimit,
};
use crate::execute::across::dump::Dump;
use crate::execute::checks::from_own_lua;
use crate::resp::Reply;

const OVERTAKEN: &str = "a flush or another proxy ended the move between slots while \
                         it was held up; its outcome is unknown";

/// The client's reply, without which the move should start over, and what is left to clear up.
pub type Conclusion = (Option<Reply>, Ending);

pub struct Mover<'a> {
    pub context: &'a Context,
    pub steps: &'a Move,
    pub time_limit: TimeLimit,
    pub may_start_over: bool,
    /// Whether steps 1 and 2 may go together. Cleared if that fails.
    pub may_hurry: &'a Cell<bool>,
}

impl Mover<'_> {
    /// Steps 1 to 4, and the putting back. With `Err` the move is left to a rescuer.
    pub async fn carry_out(&self) -> Result<Conclusion, Reply> {
        let (steps, own) = (self.steps, self.context.own_gateway());
        let untaken = |reply| Ok((reply, Ending::Untaken));
        let watch = async {
            match steps.intent.action.takes_whole_key() {
                true => DestinationWatch::set(self.context, &own, &steps.intent.destination).await,
                false => None,
            }
        };
        let hurried = self.may_hurry.get().then(|| steps.permit_and_record()).flatten();
        let permit = async { if hurried.is_some() { Ok(()) } else { steps.permit().await } };
        let (watch, permit) = join(watch, permit).await;
        permit?;
        let lifetime = watch.is_none().then_some(self.time_limit.length);
        let is_hurried = hurried.is_some();
        let record = async {
            let Some(hurried) = hurried else { return steps.record().await };
            self.may_hurry.set(hurried.await);
            Ok(())
        };
        let token = match join(record, steps.open_ticket(lifetime)).await {
            (_, Ok(_)) if is_hurried && !self.may_hurry.get() => return untaken(None),
            (Ok(()), Ok(Ticket::Open(token))) => token,
            (Ok(()), Ok(Ticket::Answered(_))) => return untaken(None),
            (Err(error), _) | (_, Err(error)) => return untaken(Some(error)),
        };
        // After a long wait for the cluster, a fresh start is better than a late delivery.
        if self.may_start_over && self.time_limit.is_spent() {
            return untaken(None);
        }
        let taken = steps.take(&self.context.gateway).await;
        // What has been taken must be brought somewhere, however long the request has waited.
        if matches!(taken, Taken::Staged(_) | Taken::TooLarge | Taken::InDoubt(_)) {
            Waited::reset();
        }
        let value = match taken {
            Taken::Staged(value) => Ok(value),
            Taken::TooLarge => return self.withdraw(None).await,
            Taken::Nothing(reply) => return untaken(Some(reply)),
            Taken::NoPermit => return untaken(None),
            Taken::InDoubt(error) => match steps.staged_for_good().await.map_err(unfinished)? {
                Some(value) => value,
                None => return self.recover(error).await,
            },
        };
        self.deliver(watch, &token, &value).await
    }

    async fn deliver(
        &self,
        watch: Option<DestinationWatch>,
        token: &[u8],
        value: &Result<Dump, Reply>,
    ) -> Result<Conclusion, Reply> {
        let (steps, overtaken) = (self.steps, Reply::unfinished(OVERTAKEN));
        let delivery = steps.delivery(token, value);
        let mut may_arrive = false;
        if let Some(watch) = watch {
            match watch.commit(&delivery).await {
                Commit::Ran(replies) => return self.heed(replies.elements().next()).await,
                Commit::Changed if self.time_limit.is_spent() => {
                    let error = Reply::refusal(DESTINATION_CHANGED);
                    return self.withdraw(steps.intent.action.replaces().then_some(error)).await;
                }
                Commit::Lost => may_arrive = true,
                Commit::Changed | Commit::Refused => {}
            }
            // Without the watch, only the ticket's expiry stops a delivery that is held up.
            let is_in_time = !self.time_limit.is_spent()
                && steps.shorten_ticket(self.time_limit.length).await.is_ok()
                && !self.time_limit.is_spent();
            match (is_in_time, may_arrive) {
                (true, _) => {}
                (false, true) => return self.recover(overtaken).await,
                (false, false) => return self.withdraw(None).await,
            }
        }
        let reply = match steps.send_delivery(&delivery, Effect::Write).await {
            Err(Failure::OutcomeUnknown) => steps.send_delivery(&delivery, Effect::Read).await,
            Err(failure) if !may_arrive => return self.withdraw(Some(failure.into())).await,
            reply => reply,
        };
        self.heed(Some(reply.map_err(unfinished)?)).await
    }

    /// Acts on the reply of the script that delivers.
    async fn heed(&self, reply: Option<Reply>) -> Result<Conclusion, Reply> {
        match reply.and_then(|reply| reply.elements().next()) {
            Some(answer) => self.conclude(answer).await,
            // The token is void, or the node stopped the script.
            None => self.recover(Reply::unfinished(OVERTAKEN)).await,
        }
    }

    async fn recover(&self, otherwise: Reply) -> Result<Conclusion, Reply> {
        match self.steps.recover().await.map_err(unfinished)? {
            Some(answer) => self.conclude(answer).await,
            None => Ok((Some(otherwise), Ending::Untaken)),
        }
    }

    /// What was refused is back in its source before the client hears of it.
    async fn conclude(&self, answer: Reply) -> Result<Conclusion, Reply> {
        if Ending::of(Some(&answer)) == Ending::Delivered {
            return Ok((Some(answer), Ending::Delivered));
        }
        let was_late = answer.is_error_of(HELD_UP) || answer.is_error_of(OVERWRITTEN);
        let manner = match self.time_limit.is_spent() && !was_late {
            true => PutBack::Late,
            false => PutBack::Return,
        };
        let reply = match self.steps.put_back(manner).await.map_err(unfinished)? {
            PutBackResult::Astray(error) => Some(error),
            _ => (!was_late).then(|| from_own_lua(answer)),
        };
        Ok((reply, Ending::Refused))
    }

    /// Calls off a move of which no delivery can arrive, unless a rescuer has taken it over.
    async fn withdraw(&self, reply: Option<Reply>) -> Result<Conclusion, Reply> {
        match self.steps.put_back(PutBack::Withdraw).await.map_err(unfinished)? {
            PutBackResult::Staged => match reply {
                Some(error) if Failure::did_not_run_in_time(&error) => Err(unfinished(HELD)),
                _ => {
                    let (outcome, ending) = self.recover(Reply::unfinished(OVERTAKEN)).await?;
                    Ok((outcome.or(reply), ending))
                }
            },
            PutBackResult::Back => Ok((reply, Ending::Refused)),
            PutBackResult::Astray(error) => Ok((Some(error), Ending::Refused)),
        }
    }
}

const HELD: Reply = Reply::fixed(b"-the cluster could not serve its destination in time\r\n");

fn unfinished(cause: impl Into<Reply>) -> Reply {
    Reply::unfinished(format!(
        "the move between slots was interrupted and its outcome is unknown; a proxy \
         will finish or undo it once the cluster allows. The cause: {}",
        cause.into().text()
    ))
}
