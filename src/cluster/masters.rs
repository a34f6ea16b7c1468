//! Commands for every master, on a list of masters that the masters themselves confirm.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use futures_util::future::join_all;

use super::topology::NodeLine;
use super::{Cluster, Failure, Gateway, Hold, Node, Outcome, Profile, Reason, Refusal, Unit};
use crate::resp::Reply;

/// The masters at one moment.
pub struct Survey {
    /// Sorted by id.
    pub masters: Vec<Rc<Node>>,
    /// Differs between two surveys if a slot has moved or begun to.
    pub layout: u64,
    pub is_migrating: bool,
}

impl Cluster {
    /// The routing table learns of a new or demoted master only when a key leads there, which is
    /// too late for a command that has none. So this asks the masters, until they agree with it.
    pub async fn survey(self: &Rc<Self>) -> Result<Survey, Failure> {
        let (gateway, mut hold) = (self.gateway(&Profile::default()), Hold::new(self));
        let question = Unit::read(&["CLUSTER", "NODES"]);
        loop {
            let masters = self.masters();
            let answers =
                join_all(masters.iter().map(|it| gateway.ask(it, &question, false))).await;
            match self.compile(masters, answers) {
                Ok(survey) => return Ok(survey),
                Err(Some(refusal)) => hold.wait_for(&refusal).await?,
                Err(None) => {
                    let problem = self.view().problem.clone().unwrap_or_default();
                    hold.wait_out(None, &problem).await?;
                }
            }
        }
    }

    fn compile(
        &self,
        masters: Vec<Rc<Node>>,
        answers: Vec<Outcome>,
    ) -> Result<Survey, Option<Refusal>> {
        let (mut layout, mut is_migrating) = (DefaultHasher::new(), false);
        let is_listed = |id: &str| masters.iter().any(|master| master.id == id);
        for (master, answer) in masters.iter().zip(answers) {
            let reply = answer.or_refusal(master)?.into_result();
            let text = reply.map_err(|error| master.unavailable(error.text()))?.text();
            for line in NodeLine::parse_all(&text) {
                let is_own = line.has("myself");
                let marks = line.slots.split(' ').filter_map(|slots| slots.strip_suffix(']'));
                let mut importers = marks.filter_map(|mark| Some(mark.split_once("->-")?.1));
                let is_news = is_own && line.has("slave")
                    || !line.slots.is_empty() && !line.has("fail") && !is_listed(line.id)
                    || importers.any(|importer| !is_listed(importer));
                if is_news {
                    return Err(Some(master.unavailable("the topology is changing")));
                }
                if is_own {
                    // A set, as Valkey 9 at times lists a range twice.
                    (line.id, BTreeSet::from_iter(line.slots.split(' '))).hash(&mut layout);
                    is_migrating |= line.slots.contains('[');
                }
            }
        }
        if self.view().topology.ranges.is_empty() {
            return Err(None);
        }
        Ok(Survey { masters, layout: layout.finish(), is_migrating })
    }
}

impl Hold {
    /// Waits after a refusal of a command that is meant for one node rather than for a slot.
    pub async fn wait_for(&mut self, refusal: &Refusal) -> Result<(), Failure> {
        let reason = match &refusal.reason {
            Reason::Unavailable(reason) => reason,
            _ => "the topology is changing",
        };
        self.wait_out(Some(&refusal.node), reason).await
    }
}

impl Gateway {
    /// Runs a unit once on each master, waiting for those that are being replaced.
    pub async fn on_masters(
        self: &Rc<Self>,
        unit: &Unit,
    ) -> Result<Vec<(Rc<Node>, Reply)>, Failure> {
        let (mut hold, mut replies) = (Hold::new(&self.cluster), Vec::<(Rc<Node>, Reply)>::new());
        loop {
            let mut masters = self.cluster.survey().await?.masters;
            replies.retain(|(node, _)| masters.iter().any(|master| Rc::ptr_eq(master, node)));
            masters.retain(|master| !replies.iter().any(|(node, _)| Rc::ptr_eq(master, node)));
            let outcomes = join_all(masters.iter().map(|it| self.ask(it, unit, false))).await;
            let mut obstacle = None;
            for (master, outcome) in masters.into_iter().zip(outcomes) {
                match self.judge(&master, unit, outcome)? {
                    Ok(reply) => replies.push((master, reply)),
                    Err(refusal) => obstacle = Some(refusal),
                }
            }
            match obstacle {
                Some(refusal) => hold.wait_for(&refusal).await?,
                None => return Ok(replies),
            }
        }
    }

    /// One attempt on one node, with anything but a successful reply as `Err`.
    pub async fn try_ask(self: &Rc<Self>, node: &Rc<Node>, unit: &Unit) -> Result<Reply, Reply> {
        match self.ask(node, unit, false).await {
            Outcome::Replied(reply) => reply.into_result(),
            Outcome::Lost => Err(self.cluster.count(Failure::OutcomeUnknown).into()),
            Outcome::Refused(_) => {
                Err(Reply::error(format!("ERR slotmux: node {} is unavailable", node.address)))
            }
        }
    }
}
