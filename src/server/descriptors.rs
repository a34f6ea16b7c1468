//! The limit on open files, and how many clients fit under it.

use rlimit::Resource;

/// The most that is kept from clients, for node connections, listeners and files.
const MAX_RESERVE: usize = 4096;

#[derive(Clone, Copy)]
pub struct Descriptors {
    limit: usize,
}

impl Descriptors {
    /// Raises the soft limit as far as the hard one allows.
    pub fn raise_limit() -> Self {
        // The hard limit may be "unlimited", which no kernel grants.
        let limit = rlimit::increase_nofile_limit(1 << 30)
            .or_else(|_| Resource::NOFILE.get_soft())
            .unwrap_or(u64::MAX);
        Self { limit: limit.try_into().unwrap_or(usize::MAX) }
    }

    /// Clients that took every descriptor would leave the proxy unable to reach a new master.
    pub fn room_for_clients(self) -> usize {
        self.limit - (self.limit / 4).min(MAX_RESERVE)
    }

    /// What to tell the operator if `max_clients` do not fit.
    pub fn shortage(self, max_clients: usize) -> Option<String> {
        let (limit, room) = (self.limit, self.room_for_clients());
        (room < max_clients).then(|| {
            format!(
                "the limit of {limit} open files leaves room for {room} clients, not for \
                 clients.max ({max_clients}); raise it with `ulimit -n` or LimitNOFILE"
            )
        })
    }
}
