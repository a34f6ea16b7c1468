//! One node's view of the cluster, and whether it is better than another.

use std::ops::RangeInclusive;

use super::info_field;
use crate::config::{Address, ClusterSettings};
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::Reply;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeInfo {
    pub id: String,
    /// Where the proxy reaches it, after `address_map`.
    pub address: Address,
    /// The ways in which a redirect may name it.
    pub aliases: Vec<Address>,
    /// Set for a replica.
    pub master_id: Option<String>,
    /// The cluster has agreed that it is down.
    pub failed: bool,
    /// The reporting node cannot reach it.
    pub suspected: bool,
    epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotRange {
    pub slots: RangeInclusive<Slot>,
    /// An index into [`Topology::nodes`].
    pub owner: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    /// Sorted by id.
    pub nodes: Vec<NodeInfo>,
    /// Sorted by slot.
    pub ranges: Vec<SlotRange>,
    /// `cluster_state` is `ok`.
    pub is_up: bool,
    pub epoch: u64,
}

/// A line of CLUSTER NODES.
pub struct NodeLine<'a> {
    pub id: &'a str,
    address: &'a str,
    flags: &'a str,
    pub master_id: &'a str,
    pub epoch: u64,
    /// Ranges, and on the reporting node's own line also marks such as `[42->-id]`.
    pub slots: &'a str,
}

impl<'a> NodeLine<'a> {
    /// Leaves out nodes that have not finished joining.
    pub fn parse_all(text: &'a str) -> impl Iterator<Item = Self> {
        let lines = text.lines().filter_map(|line| {
            let mut fields = line.splitn(9, ' ');
            Some(Self {
                id: fields.next()?,
                address: fields.next()?,
                flags: fields.next()?,
                master_id: fields.next()?,
                epoch: fields.nth(2)?.parse().ok()?,
                slots: fields.nth(1).unwrap_or_default(),
            })
        });
        lines.filter(|line| !line.has("handshake"))
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.split(',').any(|present| present == flag)
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<Slot>> {
        self.slots.split(' ').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (Slot, Slot) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last && usize::from(last) < SLOT_COUNT).then_some(first..=last)
        })
    }

    /// The IP address, the port and the host name, which may be empty.
    fn location(&self) -> (&'a str, u16, &'a str) {
        let (listed, rest) = self.address.split_once('@').unwrap_or_default();
        let (ip, port) = listed.rsplit_once(':').unwrap_or_default();
        (ip, port.parse().unwrap_or(0), rest.split(',').nth(1).unwrap_or_default())
    }

    /// An empty host means the one through which `reporter` was reached.
    fn describe(
        &self,
        preferred: Endpoint,
        reporter: &Address,
        settings: &ClusterSettings,
    ) -> NodeInfo {
        let (ip, port, name) = self.location();
        let name = Some(name).filter(|name| !name.is_empty());
        let endpoint = match preferred {
            Endpoint::Ip => ip,
            Endpoint::HostName => name.unwrap_or(ip),
            Endpoint::Unknown => "",
        };
        let hosts = [Some(endpoint), Some(ip), name];
        let aliases: Vec<_> =
            hosts.into_iter().flatten().map(|host| Address { host: host.into(), port }).collect();
        let mut announced = aliases[0].clone();
        if announced.host.is_empty() {
            announced.host.clone_from(&reporter.host);
        }
        let mapped = aliases.iter().chain([&announced]).find_map(|it| settings.address_map.get(it));
        NodeInfo {
            id: self.id.into(),
            address: mapped.cloned().unwrap_or(announced),
            aliases,
            master_id: self.has("slave").then(|| self.master_id.into()),
            failed: self.has("fail"),
            suspected: self.has("fail?") || self.has("noaddr"),
            epoch: self.epoch,
        }
    }
}

/// The id of the node that gave this answer to CLUSTER NODES.
pub(super) fn own_id(nodes: &Reply) -> String {
    let text = nodes.text();
    let myself = NodeLine::parse_all(&text).find(|line| line.has("myself"));
    myself.map(|line| line.id.to_owned()).unwrap_or_default()
}

/// The cluster's `cluster-preferred-endpoint-type`.
#[derive(Clone, Copy)]
enum Endpoint {
    Ip,
    HostName,
    Unknown,
}

impl Endpoint {
    /// Tells it from how CLUSTER SLOTS names a master. CLUSTER SHARDS would say it outright, but
    /// Redis 8.8 loops for ever on that when, in a failover, two nodes seem to follow each other.
    fn shown_by(slots: &Reply, lines: &[NodeLine]) -> Option<Self> {
        let master = slots.elements().next()?.elements().nth(2)?;
        let (endpoint, id) = (master.elements().next()?, master.elements().nth(2)?.text());
        let (_, _, name) = lines.iter().find(|line| line.id == id)?.location();
        Some(match endpoint.text().as_str() {
            _ if endpoint.is_null() => Self::Unknown,
            host if host == "?" || host == name && !name.is_empty() => Self::HostName,
            _ => Self::Ip,
        })
    }
}

impl Topology {
    /// Reads what `reporter` answered to CLUSTER INFO, NODES and SLOTS. The first and the last
    /// may be empty.
    pub fn parse(
        [info, nodes, slots]: [&Reply; 3],
        reporter: &Address,
        settings: &ClusterSettings,
    ) -> Self {
        let (info, nodes) = (info.text(), nodes.text());
        let mut lines: Vec<_> = NodeLine::parse_all(&nodes).collect();
        lines.sort_by_key(|line| line.id);
        let mut ranges = Vec::new();
        for (owner, line) in lines.iter().enumerate() {
            ranges.extend(line.ranges().map(|slots| SlotRange { slots, owner }));
        }
        ranges.sort_by_key(|range| *range.slots.start());
        // Valkey 9 at times lists a range twice.
        ranges.dedup();
        let epoch = info_field(&info, "cluster_current_epoch").and_then(|it| it.parse().ok());
        let preferred = Endpoint::shown_by(slots, &lines).unwrap_or(Endpoint::Ip);
        let describe = |line: &NodeLine| line.describe(preferred, reporter, settings);
        let epoch = epoch.or_else(|| lines.iter().map(|line| line.epoch).max()).unwrap_or(0);
        let mut topology =
            Self { nodes: lines.iter().map(describe).collect(), ranges, is_up: false, epoch };
        topology.is_up = match info_field(&info, "cluster_state") {
            Some(state) => state == "ok",
            None => !topology.is_minority() && topology.owners().all(|owner| !owner.failed),
        };
        topology
    }

    pub fn node(&self, id: &str) -> Option<&NodeInfo> {
        let index = self.nodes.binary_search_by(|node| node.id.as_str().cmp(id)).ok()?;
        Some(&self.nodes[index])
    }

    pub fn assigned_slots(&self) -> usize {
        self.ranges.iter().map(|range| range.slots.len()).sum()
    }

    /// The masters that own slots.
    pub fn owners(&self) -> impl Iterator<Item = &NodeInfo> {
        let mut owns = vec![false; self.nodes.len()];
        self.ranges.iter().for_each(|range| owns[range.owner] = true);
        self.nodes.iter().zip(owns).filter_map(|(node, owns)| owns.then_some(node))
    }

    pub fn shares_a_node_with(&self, other: &Self) -> bool {
        self.nodes.iter().any(|node| other.node(&node.id).is_some())
    }

    /// Whether the reporter sees at most half of the owners, as one that is cut off does.
    pub fn is_minority(&self) -> bool {
        let reachable = self.owners().filter(|node| !node.failed && !node.suspected).count();
        reachable * 2 <= self.owners().count()
    }

    /// Whether its nodes have the addresses of all the owners in `known`, which are several.
    /// Chance gives an address to a stranger, but not all of them to one cluster.
    pub fn has_taken_the_place_of(&self, known: &Self) -> bool {
        let is_taken = |old: &NodeInfo| self.nodes.iter().any(|new| new.address == old.address);
        known.owners().count() > 1 && known.owners().all(is_taken)
    }

    pub fn has_the_owners_of(&self, other: &Self) -> bool {
        self.slots_moved_since(other).next().is_none()
    }

    /// A voter learns the epoch of an election before its result, so the epoch alone does not
    /// tell. A view is also older if it leaves a slot with a node that a later claim has beaten.
    pub fn is_older_than(&self, known: &Self) -> bool {
        self.epoch < known.epoch || !self.overlooked_claimants(known).is_empty()
    }

    /// The owners in `known` of whose claims this view has not heard.
    pub fn overlooked_claimants<'a>(&self, known: &'a Self) -> Vec<&'a NodeInfo> {
        let has_not_heard_of = |owner: &NodeInfo| match self.node(&owner.id) {
            Some(node) => node.epoch < owner.epoch,
            None => !owner.failed && !owner.suspected,
        };
        let owners = self.slot_owners().into_iter().zip(known.slot_owners());
        let claimants = owners.filter_map(|(ours, theirs)| {
            let (ours, theirs) = ours.zip(theirs)?;
            let is_beaten = ours.epoch < theirs.epoch && ours.id != theirs.id;
            (is_beaten && has_not_heard_of(theirs)).then_some(theirs)
        });
        let mut claimants: Vec<_> = claimants.collect();
        claimants.sort_by_key(|owner| &owner.id);
        claimants.dedup_by_key(|owner| &owner.id);
        claimants
    }

    /// The old and the new owner of each slot that has another now.
    pub(super) fn slots_moved_since<'a>(
        &'a self,
        old: &'a Self,
    ) -> impl Iterator<Item = (Option<&'a NodeInfo>, Option<&'a NodeInfo>)> {
        let owners = old.slot_owners().into_iter().zip(self.slot_owners());
        owners.filter(|(was, now)| was.map(|it| &it.id) != now.map(|it| &it.id))
    }

    fn slot_owners(&self) -> Vec<Option<&NodeInfo>> {
        let mut owners = vec![None; SLOT_COUNT];
        for SlotRange { slots, owner } in &self.ranges {
            owners[usize::from(*slots.start())..=usize::from(*slots.end())]
                .fill(Some(&self.nodes[*owner]));
        }
        owners
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(epoch: u64, nodes: &str) -> Topology {
        let info = Reply::bulk(format!("cluster_state:ok\r\ncluster_current_epoch:{epoch}\r\n"));
        let reporter = Address { host: "seed".into(), port: 1 };
        let replies = [&info, &Reply::bulk(nodes), &Reply::array(&[])];
        Topology::parse(replies, &reporter, &ClusterSettings::default())
    }

    const BEFORE: &str = "a ::1:7001@17001 master - 0 0 1 connected 0-99 101 [5->-b]\n\
                          b :7002@17002,name myself,master - 0 0 2 connected 100\n\
                          c 10.0.0.3:7003@17003 slave a 0 0 1 connected\n\
                          d 10.0.0.4:7004@17004 handshake - 0 0 0 connected\n";
    const AFTER: &str = "a ::1:7001@17001 master,fail - 0 0 1 connected\n\
                         b :7002@17002,name myself,master - 0 0 2 connected 100\n\
                         c 10.0.0.3:7003@17003 master - 0 0 3 connected 0-99 101\n";

    #[test]
    fn addresses_and_ranges_are_read() {
        let topology = view(2, BEFORE);
        let addresses: Vec<_> =
            topology.nodes.iter().map(|node| node.address.to_string()).collect();
        assert_eq!(addresses, ["[::1]:7001", "seed:7002", "10.0.0.3:7003"]);
        assert_eq!(topology.assigned_slots(), 102);
    }

    #[test]
    fn a_range_that_is_listed_twice_counts_once() {
        assert_eq!(view(2, &BEFORE.replace("0-99 101", "0-99 101 0-99 101")), view(2, BEFORE));
    }

    #[test]
    fn a_view_from_before_a_failover_is_older_even_at_the_same_epoch() {
        let after = view(3, AFTER);
        assert!(view(2, BEFORE).is_older_than(&after));
        assert!(view(3, BEFORE).is_older_than(&after));
        assert!(view(4, BEFORE).is_older_than(&after), "it has heard of another election only");
        assert!(!after.is_older_than(&view(3, BEFORE)));
    }

    #[test]
    fn a_master_that_was_emptied_may_follow_one_with_a_lower_epoch() {
        let before = "a :1@1 myself,master - 0 0 1 connected 0\n\
                      b :2@2 master - 0 0 2 connected 1\n\
                      c :3@3 master - 0 0 3 connected 2\n";
        let after = "a :1@1 myself,master - 0 0 1 connected 0\n\
                     b :2@2 slave a 0 0 1 connected\n\
                     c :3@3 master - 0 0 3 connected 1-2\n";
        assert!(!view(3, after).is_older_than(&view(3, before)));
    }

    #[test]
    fn a_node_that_reaches_no_other_owner_is_a_minority() {
        assert!(!view(2, BEFORE).is_minority());
        assert!(view(2, &BEFORE.replacen("master", "master,fail?", 1)).is_minority());
    }
}
