//! Commands for every master, on a list of masters that the masters themselves confirm.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use futures_util::future::join_all;

use super::topology::NodeLine;
use super::{
    Cluster, Failure, Gateway, Hold, Node, Outcome, Profile, Query, Refusal, Suspicion, Target,
    after_loss,
};
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::{Fault, Reply};

/// The masters at one moment.
pub struct Survey {
    /// Sorted by id.
    pub masters: Vec<Rc<Node>>,
    /// Differs between two surveys if a slot has moved or begun to.
    pub layout: u64,
    pub is_migrating: bool,
    /// Differs between two surveys if a slot has changed hands, even if it has come back since: a
    /// master that takes a slot from one with a higher epoch raises its own.
    pub version: u64,
    /// Each master's epoch and term.
    tenures: Vec<(u64, u32)>,
    /// By slot, the index of the master that says it owns it.
    owners: Vec<Option<usize>>,
    /// The holders of the slots that are migrating key by key.
    split: HashMap<Slot, Vec<usize>>,
}

impl Survey {
    /// The indexes of the masters that can have keys of a slot, in the order that keys travel.
    /// An atomic migration has no such stage: its importer hides the keys until it owns them.
    pub fn holders(&self, slot: Slot) -> &[usize] {
        self.split.get(&slot).map_or(self.owners[usize::from(slot)].as_slice(), Vec::as_slice)
    }

    /// Whether the slot's keys were with its holders all the time until a later survey.
    pub fn still_holds(&self, later: &Self, slot: Slot) -> bool {
        let (before, after) = (self.holders(slot), later.holders(slot));
        let is_same = |(&before, &after): (&usize, &usize)| {
            Rc::ptr_eq(&self.masters[before], &later.masters[after])
                && self.tenures[before] == later.tenures[after]
        };
        match before.len() {
            length if length != after.len() => false,
            0 => self.version == later.version,
            _ => before.iter().zip(after).all(is_same),
        }
    }

    /// `lines` are what each master says of itself.
    fn new(masters: Vec<Rc<Node>>, lines: &[NodeLine]) -> Self {
        let (mut layout, mut version) = (DefaultHasher::new(), sha1_smol::Sha1::new());
        let mut owners = vec![None; SLOT_COUNT];
        for (index, line) in lines.iter().enumerate() {
            // A set, as Valkey 9 at times lists a range twice.
            let entries = BTreeSet::from_iter(line.slots.split(' '));
            (line.id, &entries).hash(&mut layout);
            let ranges = Vec::from_iter(entries.iter().filter(|it| !it.starts_with('[')).copied());
            version.update(format!("{} {} {}\n", line.id, line.epoch, ranges.join(" ")).as_bytes());
            // For a moment after a hand-over, the former owner has not heard of it.
            for slot in line.ranges().flatten() {
                let owner: &mut Option<usize> = &mut owners[usize::from(slot)];
                if owner.is_none_or(|rival| lines[rival].epoch < line.epoch) {
                    *owner = Some(index);
                }
            }
        }
        let marked = |arrow: &'static str| {
            lines.iter().enumerate().flat_map(move |(index, line)| {
                line.slots.split(' ').filter_map(move |entry| {
                    let slot: Slot = entry.strip_prefix('[')?.split_once(arrow)?.0.parse().ok()?;
                    (usize::from(slot) < SLOT_COUNT).then_some((slot, index))
                })
            })
        };
        let marks = || marked("->-").chain(marked("-<-"));
        let owning = marks().filter_map(|(slot, _)| Some((slot, owners[usize::from(slot)]?)));
        let mut split = HashMap::<_, Vec<_>>::new();
        for (slot, index) in marked("->-").chain(owning).chain(marked("-<-")) {
            let holders = split.entry(slot).or_default();
            if !holders.contains(&index) {
                holders.push(index);
            }
        }
        let digest = version.digest().bytes();
        Self {
            layout: layout.finish(),
            is_migrating: !split.is_empty(),
            version: digest[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)),
            tenures: lines.iter().zip(&masters).map(|(line, it)| (line.epoch, it.term())).collect(),
            masters,
            owners,
            split,
        }
    }
}

impl Cluster {
    /// The routing table learns of a new or demoted master only when a key leads there, which is
    /// too late for a command that has none. So this asks the masters, until they agree with it.
    pub async fn survey(self: &Rc<Self>) -> Result<Survey, Failure> {
        let (gateway, mut hold) = (self.gateway(&Profile::default()), Hold::new(self));
        loop {
            let masters = self.masters();
            let question = match masters.first().filter(|_| self.view().is_standalone) {
                Some(server) => {
                    Query::read(&["PING", &super::standalone::node_line(&server.address)])
                }
                None => Query::read(&["CLUSTER", "NODES"]),
            };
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
        let is_listed = |id: &str| masters.iter().any(|master| master.id == id);
        let (mut texts, mut own_lines) = (Vec::new(), Vec::new());
        for (master, answer) in masters.iter().zip(answers) {
            let reply = answer.or_refusal(master)?.into_result();
            texts.push(reply.map_err(|error| master.unavailable(error.text()))?.text());
        }
        for (master, text) in masters.iter().zip(&texts) {
            let mut own_line = None;
            for line in NodeLine::parse_all(text) {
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
                    own_line = Some(line);
                }
            }
            own_lines.push(own_line.ok_or_else(|| master.unavailable("it does not list itself"))?);
        }
        if self.view().topology.ranges.is_empty() {
            return Err(None);
        }
        Ok(Survey::new(masters, &own_lines))
    }
}

impl Gateway {
    /// Runs a query once on each master, waiting for those that are being replaced.
    pub async fn on_masters(
        self: &Rc<Self>,
        query: &Query,
    ) -> Result<Vec<(Rc<Node>, Reply)>, Failure> {
        let (mut hold, mut replies) = (Hold::new(&self.cluster), Vec::<(Rc<Node>, Reply)>::new());
        loop {
            let mut masters = self.cluster.survey().await?.masters;
            replies.retain(|(node, _)| masters.iter().any(|master| Rc::ptr_eq(master, node)));
            masters.retain(|master| !replies.iter().any(|(node, _)| Rc::ptr_eq(master, node)));
            let outcomes =
                join_all(masters.iter().map(|it| self.ask_until_answered(it, query))).await;
            let mut obstacle = None;
            for (master, outcome) in masters.into_iter().zip(outcomes) {
                match self.judge(&master, query, outcome?)? {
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

    /// Like [`Self::on_masters`], with the first error of any master as `Err`.
    pub async fn try_on_masters(self: &Rc<Self>, query: &Query) -> Result<Vec<Reply>, Reply> {
        self.on_masters(query).await?.into_iter().map(|(_, reply)| reply.into_result()).collect()
    }

    /// Like [`Self::ask`], but a read whose connection ends is sent to the node again.
    pub async fn ask_until_answered(
        self: &Rc<Self>,
        node: &Rc<Node>,
        query: &Query,
    ) -> Result<Outcome, Failure> {
        let (target, mut suspicion) =
            (Target { node: node.clone(), asking: false }, Suspicion::default());
        let (mut hold, mut was_lost) = (Hold::new(&self.cluster), false);
        loop {
            match self.attempt(&target, query, false, &mut suspicion).await? {
                Outcome::Lost if after_loss(query.effect).is_ok() => was_lost = true,
                // It may still be busy with the read, and must not get that on the link again.
                Outcome::Refused(refusal)
                    if was_lost && node.is_master() && !node.is_written_off() =>
                {
                    hold.wait_for(&refusal).await?
                }
                outcome => return Ok(outcome),
            }
        }
    }

    /// One attempt on one node, with anything but a successful reply as `Err`.
    pub async fn try_ask(self: &Rc<Self>, node: &Rc<Node>, query: &Query) -> Result<Reply, Reply> {
        let unavailable = format_args!("node {} is unavailable", node.address);
        match self.judge(node, query, self.ask(node, query, false).await)? {
            Ok(reply) => reply.into_result(),
            Err(_) => Err(Reply::own_error(Fault::Unavailable, unavailable)),
        }
    }
}
