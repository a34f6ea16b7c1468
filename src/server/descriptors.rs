//! The limit on open files, and how many clients fit under it.

/// The most that is kept from clients, for node connections, listeners and files.
const MAX_RESERVE: usize = 4096;

#[derive(Clone, Copy)]
pub struct Descriptors {
    limit: usize,
}

impl Descriptors {
    /// Raises the soft limit as far as the hard one allows.
    pub fn raise_limit() -> Self {
        let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live `rlimit`. The call fails only on invalid arguments.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) };
        // The hard limit may be "unlimited", or above what the kernel grants.
        let mut wanted = libc::rlimit { rlim_cur: limits.rlim_max.min(1 << 30), ..limits };
        // SAFETY: as above.
        let is_granted = |wanted| unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &wanted) } == 0;
        while wanted.rlim_cur > limits.rlim_cur && !is_granted(wanted) {
            wanted.rlim_cur /= 2;
        }
        Self { limit: wanted.rlim_cur.max(limits.rlim_cur).try_into().unwrap_or(usize::MAX) }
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
