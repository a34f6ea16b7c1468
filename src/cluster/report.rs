//! One node's report on the cluster, and the vote that is held when it looks outdated.
//!
//! Epochs say which of two views is newer, until an operator repairs or restores a cluster: then
//! the right view can have the lower ones. A repair differs from a node that lags behind in that
//! the masters agree with it.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::dialer::unless_denied;
use super::topology::own_id;
use super::{DialError, Dialer, NodeInfo, Topology};
use crate::config::Address;
use crate::resp::{Protocol, Reply};

pub(super) struct Report {
    pub reporter_id: String,
    pub topology: Topology,
}

impl Report {
    /// Asks the node at `address`, which must be the one with `id` if that is given.
    pub async fn ask(
        dialer: &Dialer,
        address: &Address,
        id: Option<&str>,
    ) -> Result<Self, DialError> {
        let mut connection = match id.and_then(|id| dialer.kept.take(id, address)) {
            Some(connection) => connection,
            None => dialer.dial_node(address, Protocol::Resp2).await?.0,
        };
        if dialer.settings.is_standalone {
            DialError::check("PING", connection.call(&["PING"]).await?)?;
            let (nodes, none) =
                (Reply::bulk(super::standalone::node_line(address)), Reply::bulk(""));
            let topology = Topology::parse([&none, &nodes, &none], address, &dialer.settings);
            dialer.kept.put(&own_id(&nodes), address, connection);
            return Ok(Self { reporter_id: own_id(&nodes), topology });
        }
        let questions: [&[_]; 3] =
            [&["CLUSTER", "INFO"], &["CLUSTER", "NODES"], &["CLUSTER", "SLOTS"]];
        let [info, nodes, slots] = connection.call_all(questions).await?;
        let info = unless_denied("CLUSTER INFO", info)?.unwrap_or(Reply::bulk(""));
        let nodes = DialError::check("CLUSTER NODES", nodes)?;
        let slots = unless_denied("CLUSTER SLOTS", slots)?.unwrap_or(Reply::array(&[]));
        let reporter_id = own_id(&nodes);
        if id.is_some_and(|id| id != reporter_id) {
            return Err(DialError::Impostor(reporter_id));
        }
        let topology = Topology::parse([&info, &nodes, &slots], address, &dialer.settings);
        // Another node could have been forgotten by the cluster, and would go on listing itself.
        if id.is_some() && topology.owners().any(|owner| owner.id == reporter_id) {
            dialer.kept.put(&reporter_id, address, connection);
        }
        Ok(Self { reporter_id, topology })
    }
}

/// Asks the owners of both views, for up to `patience`. If they bear `doubted` out, returns the
/// newest report that agrees with it.
pub(super) async fn hold_vote(
    dialer: &Dialer,
    known: &Topology,
    doubted: &Topology,
    patience: Duration,
) -> Option<Report> {
    let mut voters: Vec<_> = doubted.owners().chain(known.owners()).collect();
    voters.retain(|voter| !voter.failed);
    voters.sort_by_key(|voter| &voter.id);
    voters.dedup_by_key(|voter| &voter.id);
    let ask = async |voter: &NodeInfo| Report::ask(dialer, &voter.address, Some(&voter.id)).await;
    let answers: FuturesUnordered<_> = voters.into_iter().map(ask).collect();
    let answers: Vec<_> = answers.take_until(sleep(patience)).collect().await;
    count_votes(known, doubted, answers.into_iter().flatten().collect())
}

fn count_votes(known: &Topology, doubted: &Topology, mut votes: Vec<Report>) -> Option<Report> {
    votes.retain(|vote| !vote.topology.is_minority());
    let (ayes, noes): (Vec<_>, Vec<_>) =
        votes.into_iter().partition(|vote| vote.topology.has_the_owners_of(doubted));
    let is_among = |votes: &[Report], id: &str| votes.iter().any(|vote| vote.reporter_id == id);
    let has_majority_in = |view: &Topology| {
        view.owners().filter(|owner| is_among(&ayes, &owner.id)).count() * 2 > view.owners().count()
    };
    // A master that the others still list may have taken its slots so lately that they have not
    // heard. It must agree, or be silent and outvoted by its peers.
    let is_overruled = |owner: &&NodeInfo| {
        doubted.node(&owner.id).is_none()
            || is_among(&ayes, &owner.id)
            || !is_among(&noes, &owner.id) && has_majority_in(known)
    };
    let is_carried = has_majority_in(doubted)
        && ayes.len() > noes.len()
        && doubted.overlooked_claimants(known).iter().all(is_overruled);
    ayes.into_iter().filter(|_| is_carried).max_by_key(|vote| vote.topology.epoch)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ClusterSettings;

    /// Each node is `ID EPOCH` and then its slots, if it has any.
    fn view(nodes: &str) -> Topology {
        let line = |node: &str| {
            let (id, rest) = node.split_once(' ').unwrap();
            let (epoch, slots) = rest.split_once(' ').unwrap_or((rest, ""));
            format!("{id} {id}:1@2 master - 0 0 {epoch} connected {slots}\n")
        };
        let nodes = Reply::bulk(nodes.split(", ").map(line).collect::<String>());
        let replies = [&Reply::bulk(""), &nodes, &Reply::array(&[])];
        Topology::parse(replies, &"seed:1".parse().unwrap(), &ClusterSettings::default())
    }

    fn is_carried(known: &str, doubted: &str, ayes: &str, noes: &str) -> bool {
        let votes = |ids: &str, nodes| -> Vec<_> {
            ids.chars().map(|id| Report { reporter_id: id.into(), topology: view(nodes) }).collect()
        };
        let votes = votes(ayes, doubted).into_iter().chain(votes(noes, known)).collect();
        count_votes(&view(known), &view(doubted), votes).is_some()
    }

    const KNOWN: &str = "a 1 0, b 2 1, c 3, d 4 2";

    #[test]
    fn a_forgotten_master_is_outvoted() {
        let repaired = "a 1 0 2, b 2 1, c 3";
        assert!(is_carried(KNOWN, repaired, "ab", ""));
        assert!(is_carried(KNOWN, repaired, "ab", "d"));
        assert!(!is_carried(KNOWN, repaired, "a", "b"));
    }

    #[test]
    fn a_listed_master_keeps_the_slots_that_it_claims() {
        let before = "a 1 0, b 2 1, c 3 2, d 0";
        assert!(!is_carried(KNOWN, before, "abc", "d"));
        assert!(!is_carried(KNOWN, before, "c", ""));
        assert!(is_carried(KNOWN, before, "abcd", ""));
        assert!(is_carried(KNOWN, before, "abc", ""));
    }

    #[test]
    fn a_lone_node_does_not_outvote_the_cluster() {
        assert!(!is_carried(KNOWN, "a 1 0-2", "a", "bd"));
        assert!(!is_carried("a 1, b 2 0", "a 1 0, b 0", "a", ""), "b replaced a, which is cut off");
    }
}
