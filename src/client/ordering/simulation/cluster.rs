//! A model of a cluster: three nodes, two slots of two keys each, and the links to the nodes.

use std::collections::VecDeque;

use fastrand::Rng;

pub const NODES: usize = 3;
pub const SLOTS: usize = 2;

/// A set of keys of one slot, as two bits.
pub type Keys = u8;

#[derive(Clone, Copy)]
pub struct Request {
    /// Tells the driver whose it is.
    pub part: usize,
    pub slot: usize,
    pub keys: Keys,
    pub asking: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    /// With the moment at which it did.
    Ran(u32),
    Moved(usize),
    Ask(usize),
    TryAgain,
    Unavailable,
    Lost,
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub owner: usize,
    importer: Option<usize>,
    /// The keys that the importer has already.
    migrated: Keys,
}

#[derive(Default)]
struct Link {
    node: usize,
    set: crate::cluster::LinkSet,
    sent: VecDeque<Request>,
    answered: VecDeque<(Request, Outcome)>,
}

pub struct Cluster {
    pub slots: [Slot; SLOTS],
    is_down: [bool; NODES],
    links: Vec<Link>,
    /// The parts that have run, in the order in which they did.
    pub log: Vec<usize>,
    pub has_migrated: bool,
    /// How often each slot has begun to move, and how many outages and broken links there were.
    moves: [u8; SLOTS],
    faults: u8,
}

impl Cluster {
    pub fn new() -> Self {
        let slots = [0, 1].map(|owner| Slot { owner, importer: None, migrated: 0 });
        Self {
            slots,
            is_down: [false; NODES],
            links: Vec::new(),
            log: Vec::new(),
            has_migrated: false,
            moves: [0; SLOTS],
            faults: 0,
        }
    }

    /// Whether nothing has happened but that slots moved, each at most once.
    pub fn has_only_been_resharded(&self) -> bool {
        self.faults == 0 && self.moves.iter().all(|moves| *moves <= 1)
    }

    pub fn send(&mut self, node: usize, set: crate::cluster::LinkSet, request: Request) {
        match self.links.iter_mut().find(|link| (link.node, link.set) == (node, set)) {
            Some(link) => link.sent.push_back(request),
            None => self.links.push(Link { node, set, sent: [request].into(), ..Link::default() }),
        }
    }

    /// Has a node run a request, or returns the oldest answer of a link, with its node.
    pub fn advance(&mut self, rng: &mut Rng) -> Option<(usize, Request, Outcome)> {
        let index = (!self.links.is_empty()).then(|| rng.usize(..self.links.len()))?;
        let (node, link) = (self.links[index].node, &mut self.links[index]);
        if (link.answered.is_empty() || rng.bool())
            && let Some(request) = link.sent.pop_front()
        {
            let outcome = self.run(node, request);
            self.links[index].answered.push_back((request, outcome));
            return None;
        }
        let (request, outcome) = link.answered.pop_front()?;
        if link.answered.is_empty() && link.sent.is_empty() {
            self.links.swap_remove(index);
        }
        Some((node, request, outcome))
    }

    /// Redirects as a real node does.
    fn run(&mut self, node: usize, request: Request) -> Outcome {
        let Slot { owner, importer, migrated } = self.slots[request.slot];
        let (moved, left) = (request.keys & migrated, request.keys & !migrated);
        match importer {
            _ if self.is_down[node] => Outcome::Unavailable,
            _ if node != owner && !(request.asking && importer == Some(node)) => {
                Outcome::Moved(owner)
            }
            Some(importer) if node == owner && moved != 0 && left == 0 => Outcome::Ask(importer),
            Some(_) if moved != 0 && left != 0 => Outcome::TryAgain,
            _ => {
                self.log.push(request.part);
                Outcome::Ran(self.log.len() as u32)
            }
        }
    }

    /// Something happens to a slot, a node or a link. Returns what a broken link reports.
    pub fn disturb(&mut self, rng: &mut Rng) -> Vec<(usize, Request, Outcome)> {
        let (index, node, event) = (rng.usize(..SLOTS), rng.usize(..NODES), rng.u8(..8));
        let slot = &mut self.slots[index];
        self.moves[index] += u8::from(event <= 3 && slot.importer.is_none());
        self.faults += u8::from(matches!(event, 4 | 7));
        match (event, slot.importer) {
            (0..3, None) if node != slot.owner => {
                (slot.importer, slot.migrated, self.has_migrated) = (Some(node), rng.u8(..4), true);
            }
            (0..3, Some(importer)) if slot.migrated == 0b11 => {
                *slot = Slot { owner: importer, importer: None, migrated: 0 };
            }
            (0..3, Some(_)) => slot.migrated |= rng.u8(1..4),
            // A failover, or an atomic migration.
            (3, None) => slot.owner = node,
            (4, _) => self.is_down[node] = true,
            (5 | 6, _) => self.is_down = [false; NODES],
            (7, _) if !self.links.is_empty() => return self.break_link(rng),
            _ => {}
        }
        Vec::new()
    }

    /// Requests that were not written in full are known not to have run.
    fn break_link(&mut self, rng: &mut Rng) -> Vec<(usize, Request, Outcome)> {
        let Link { node, sent, answered, .. } =
            self.links.swap_remove(rng.usize(..self.links.len()));
        let written = answered.len() + rng.usize(..=sent.len());
        let outcome = |place| if place < written { Outcome::Lost } else { Outcome::Unavailable };
        let requests = answered.into_iter().map(|(request, _)| request).chain(sent);
        requests.enumerate().map(|(place, request)| (node, request, outcome(place))).collect()
    }
}
