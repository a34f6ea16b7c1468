//! Finds the nodes that do not answer, keeps requests away from them, and notices their return.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::node::Trouble;
use super::routes::Routes;
use super::{Link, LinkSet, Node, Profile};

/// After this much silence the topology is watched closely, in case the node is failed over.
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(500);
/// How long a suspiciously silent replica gets for the reads that it owes.
const REPLICA_GRACE: Duration = Duration::from_secs(2);
/// The same for other links to a node without slots. A master that hands over pauses writes for up
/// to ten seconds and then refuses them, which is better than losing them.
const HANDOVER_GRACE: Duration = Duration::from_secs(11);
const PROBE_DEADLINE: Duration = Duration::from_secs(3);
const PROBE_PERIOD: Duration = Duration::from_millis(100);
/// A node without slots is probed only at every so many periods.
const NEEDLESS_PROBE_PERIODS: u32 = 10;

impl Routes {
    /// Completes once the cluster has declared a node failed or has dropped it.
    pub async fn written_off(&self, node: &Node) {
        while !node.is_written_off() {
            self.changed().await;
        }
    }

    /// Why a link is not worth waiting on, if it is not.
    pub(super) fn case_against(&self, link: &Link) -> Option<Trouble> {
        let (node, needless_since) = (&link.node, link.needless_since.take());
        let has_failed = node.is_written_off() && !node.has_left.get();
        let Some(silence) = link.silence() else {
            // An idle link goes too, or the next write would vanish into it.
            return (node.has_left.get() || has_failed && node.is_down())
                .then_some(Trouble::WrittenOff);
        };
        if silence > self.discovery.dialer().settings.timeout {
            return Some(Trouble::Silent);
        }
        if silence <= SUSPICIOUS_SILENCE {
            return None;
        }
        if has_failed {
            return Some(Trouble::Failed);
        }
        if !node.has_left.get() && self.serves_slots(node) {
            self.discovery.refresh_urgently();
            return None;
        }
        let since = needless_since.unwrap_or_else(Instant::now);
        link.needless_since.set(Some(since));
        let grace = if link.set == LinkSet::REPLICA { REPLICA_GRACE } else { HANDOVER_GRACE };
        (since.elapsed() > grace).then_some(Trouble::Replaced)
    }

    /// Keeps requests away from a node until a new connection to it succeeds. One that is full is
    /// alive, and its room sets the pace of dialling.
    pub(super) fn mark_down(&self, node: &Rc<Node>, why: &Trouble) {
        let is_full = matches!(why, Trouble::Dial(error) if error.is_full());
        if node.is_down() || node.has_left.get() || is_full {
            return;
        }
        tracing::warn!("node {} is unreachable: {why}", node.address);
        node.down.replace(Some((Instant::now(), why.clone())));
        node.reprieved.set(None);
        self.discovery.refresh_urgently();
        self.discovery.relearn_from(&node.id);
        // The receiver lives as long as the thread's runtime.
        let _ = self.gone_down.send(node.clone());
    }

    pub(super) async fn probe(&self, node: Rc<Node>) {
        for round in (0..NEEDLESS_PROBE_PERIODS).cycle().take_while(|_| !node.has_left.get()) {
            if (round == 0 || self.serves_slots(&node)) && self.answers(&node).await {
                tracing::info!("node {} is reachable again", node.address);
                node.down.replace(None);
                if self.owns_slots(&node) {
                    node.reprieve();
                }
                self.outages.end(&node);
                return self.announce_change();
            }
            sleep(PROBE_PERIOD).await;
        }
    }

    async fn answers(&self, node: &Node) -> bool {
        let (dialer, profile) = (self.discovery.dialer(), Profile::default());
        matches!(timeout(PROBE_DEADLINE, node.connect(&dialer, &profile)).await, Ok(Ok(_)))
    }
}
