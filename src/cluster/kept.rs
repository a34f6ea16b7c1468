//! The connections over which masters are asked for the topology and their settings, kept so that
//! an idle proxy opens none.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Connection;
use crate::config::Address;

/// In a large cluster, a proxy so ends up with connections to a few masters only.
const LIFETIME: Duration = Duration::from_secs(45);

/// By the node's id and address, with the time of the last use.
#[derive(Default)]
pub(super) struct Kept(Mutex<HashMap<(String, Address), (Connection, Instant)>>);

impl Kept {
    pub fn has(&self, id: &str, address: &Address) -> bool {
        self.0.lock().contains_key(&(id.into(), address.clone()))
    }

    pub fn take(&self, id: &str, address: &Address) -> Option<Connection> {
        let (mut connection, _) = self.0.lock().remove(&(id.into(), address.clone()))?;
        connection.is_quiet().then_some(connection)
    }

    pub fn put(&self, id: &str, address: &Address, connection: Connection) {
        self.0.lock().insert((id.into(), address.clone()), (connection, Instant::now()));
    }

    /// Closes those that are out of use, and tells the ids of the nodes that have hung up.
    pub fn tidy(&self, mut has_hung_up: impl FnMut(&str)) {
        let mut kept = self.0.lock();
        let latest = kept.values().map(|(_, used)| *used).max();
        kept.retain(|(id, _), (connection, used)| {
            let is_open = connection.is_quiet();
            if !is_open {
                has_hung_up(id);
            }
            is_open && (used.elapsed() < LIFETIME || Some(*used) == latest)
        });
    }
}
