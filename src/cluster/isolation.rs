//! Which of the links to a node a request takes, so that one client's replies do not hurt others.
//!
//! A large reply delays all that are behind it. On a node that limits its clients' buffers it also
//! ends the connection: a read can then be sent again, but a write's outcome is unknown.

/// For how long a client is expected to go on as it did, in microseconds.
const MEMORY: u64 = 10_000_000;

/// One link to each node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkSet(u8);

impl LinkSet {
    pub const MAIN: Self = Self(0);
    /// Set up with READONLY.
    pub const REPLICA: Self = Self(1);
    /// For clients with large values. On nodes with limits, only for their reads.
    pub(super) const HEAVY: Self = Self(2);
    /// On nodes with limits, for the reads of the other clients.
    const READS: Self = Self(3);
    /// For risky writes that find no private set free.
    pub(super) const OVERFLOW: Self = Self(4);
    pub(super) const COUNT: u8 = 16;

    /// Each serves one client at a time.
    pub(super) fn private() -> impl Iterator<Item = Self> {
        (Self::OVERFLOW.0 + 1..Self::COUNT).map(Self)
    }

    pub(super) fn is_for_light_clients(self) -> bool {
        matches!(self, Self::MAIN | Self::READS)
    }

    pub(super) fn carries_writes(self, has_limits: bool) -> bool {
        !(matches!(self, Self::REPLICA | Self::READS) || has_limits && self == Self::HEAVY)
    }

    /// Where its link to a node is kept in a list of all links.
    #[inline]
    pub(super) fn place(self, node_index: usize) -> usize {
        node_index * usize::from(Self::COUNT) + usize::from(self.0)
    }
}

/// What the choice of a link depends on in a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Risk {
    Read,
    /// The client has a write to the same slot in flight.
    ReadAfterWrite,
    /// Its reply is a status or a count.
    Write,
    /// Its reply can have any size, and it cannot simply be sent again.
    WriteWithData,
}

/// The links of one client. They change only while it has nothing in flight, because requests on
/// two links can pass each other.
#[derive(Default)]
pub struct LinkChoice {
    reads: LinkSet,
    writes: LinkSet,
    /// It is heavy, or may have requests on other links than the main ones.
    is_special: bool,
    heavy_until: u64,
    mixes_until: u64,
}

impl LinkChoice {
    /// If not, and the nodes have no limits, all its requests take [`LinkSet::MAIN`].
    #[inline]
    pub fn is_special(&self) -> bool {
        self.is_special
    }

    /// Whether a read on `set` can be passed by the client's next write.
    pub fn is_apart(&self, set: LinkSet) -> bool {
        set != self.writes
    }

    /// The client has sent or received a large value.
    pub fn note_heavy(&mut self, now: u64) {
        (self.is_special, self.heavy_until) = (true, now + MEMORY);
    }

    /// `None` if the request must wait until the client's earlier ones have been answered.
    pub fn choose(
        &mut self,
        risk: Risk,
        is_idle: bool,
        has_limits: bool,
        now: u64,
        free_private_set: impl FnOnce() -> Option<LinkSet>,
    ) -> Option<LinkSet> {
        let is_heavy = now < self.heavy_until;
        if is_idle {
            let light = if has_limits { LinkSet::READS } else { LinkSet::MAIN };
            self.reads = if is_heavy { LinkSet::HEAVY } else { light };
            self.writes = if has_limits { LinkSet::MAIN } else { self.reads };
            self.is_special = is_heavy || has_limits;
            // On a private set, reads and writes need not wait for each other.
            if has_limits && (risk == Risk::WriteWithData || now < self.mixes_until && !is_heavy) {
                match free_private_set() {
                    Some(set) => (self.reads, self.writes) = (set, set),
                    None if risk == Risk::WriteWithData => self.writes = LinkSet::OVERFLOW,
                    None => {}
                }
            }
        } else if is_heavy && self.reads.is_for_light_clients() {
            return None;
        }
        match risk {
            Risk::ReadAfterWrite if self.is_apart(self.reads) => {
                self.mixes_until = now + MEMORY;
                None
            }
            Risk::Read | Risk::ReadAfterWrite => Some(self.reads),
            Risk::WriteWithData if has_limits && self.writes == LinkSet::MAIN => None,
            Risk::Write | Risk::WriteWithData => Some(self.writes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_client_changes_links_only_between_bursts() {
        let mut choice = LinkChoice::default();
        choice.note_heavy(0);
        let mut write = |is_idle, now| choice.choose(Risk::Write, is_idle, false, now, || None);
        assert_eq!(write(false, 1), None);
        assert_eq!(write(true, 1), Some(LinkSet::HEAVY));
        assert_eq!(write(false, MEMORY), Some(LinkSet::HEAVY));
        assert_eq!(write(true, MEMORY), Some(LinkSet::MAIN));
        assert!(!choice.is_special());
    }

    #[test]
    fn on_nodes_with_limits_the_main_link_gets_only_short_replies() {
        let (mut choice, private) = (LinkChoice::default(), LinkSet::private().next());
        let mut choose = |risk, is_idle, free| choice.choose(risk, is_idle, true, 1, || free);
        assert_eq!(choose(Risk::Write, true, private), Some(LinkSet::MAIN));
        assert_eq!(choose(Risk::Read, false, private), Some(LinkSet::READS));
        assert_eq!(choose(Risk::WriteWithData, false, private), None);
        assert_eq!(choose(Risk::WriteWithData, true, None), Some(LinkSet::OVERFLOW));
        assert_eq!(choose(Risk::ReadAfterWrite, false, private), None);
        assert_eq!(choose(Risk::Write, true, private), private);
        assert_eq!(choose(Risk::ReadAfterWrite, false, None), private);
    }
}
