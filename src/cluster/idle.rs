//! Connections that wait for their next lease.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Connection, Node};

const LIFETIME: Duration = Duration::from_secs(30);
/// So many are kept for that long to each node, and the others only briefly.
const FEW: usize = 4;
const SURPLUS_LIFETIME: Duration = Duration::from_secs(1);

/// Oldest first.
#[derive(Default)]
pub(super) struct IdleConnections(RefCell<Vec<(Rc<Node>, Connection, Instant)>>);

impl IdleConnections {
    pub fn put(&self, node: Rc<Node>, connection: Connection) {
        self.0.borrow_mut().push((node, connection, Instant::now()));
    }

    pub fn take(&self, node: &Rc<Node>) -> Option<Connection> {
        let mut idle = self.0.borrow_mut();
        loop {
            let newest = idle.iter().rposition(|(to, ..)| Rc::ptr_eq(to, node))?;
            let (_, mut connection, _) = idle.remove(newest);
            if connection.is_quiet() {
                return Some(connection);
            }
        }
    }

    pub fn close_stale(&self) {
        let (mut idle, mut newer) = (self.0.borrow_mut(), HashMap::<_, usize>::new());
        idle.iter().for_each(|(node, ..)| *newer.entry(node.index).or_default() += 1);
        idle.retain(|(node, _, since)| {
            let newer = *newer.entry(node.index).and_modify(|count| *count -= 1).or_default();
            let lifetime = if newer < FEW { LIFETIME } else { SURPLUS_LIFETIME };
            let is_in_the_way = node.capacity.is_full() || newer > 0 && node.capacity.is_crowded();
            since.elapsed() < lifetime && !node.is_written_off() && !is_in_the_way
        });
    }
}
