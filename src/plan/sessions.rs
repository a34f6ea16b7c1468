//! What is known of each connection: its name, and the keys of its WATCH and MULTI.

use ahash::AHashMap;

use crate::advice::{Member, Tie};

const MOST_BYTES: usize = 12 << 20;
const OVERHEAD: usize = 256;
/// MONITOR does not tell when a connection ends, and another may get its address.
const FORGOTTEN_SECONDS: f64 = 600.0;

/// The keys of a script or a transaction that has not ended.
#[derive(Default)]
pub struct Gathered {
    pub tie: Tie,
    pub spans_databases: bool,
}

impl Gathered {
    pub fn add(&mut self, db: u32, member: Member) {
        if self.tie.members.is_empty() {
            self.tie.db = db;
        }
        if db != self.tie.db {
            self.spans_databases = true;
        } else if !self.tie.members.iter().rev().take(16).any(|known| *known == member) {
            self.tie.members.push(member);
        }
    }
}

#[derive(Default)]
pub struct Session {
    pub name: Option<String>,
    pub keys: Gathered,
    pub is_watching: bool,
    pub is_in_multi: bool,
    last_seen: f64,
}

impl Session {
    pub fn end_transaction(&mut self) -> Gathered {
        (self.is_watching, self.is_in_multi) = (false, false);
        std::mem::take(&mut self.keys)
    }

    fn bytes(&self) -> usize {
        3 * OVERHEAD
            + self.keys.tie.members.iter().map(|it| it.name.len() + OVERHEAD / 4).sum::<usize>()
    }
}

#[derive(Default)]
pub struct Sessions {
    by_address: AHashMap<Vec<u8>, Session>,
    /// An upper bound on what they hold.
    bytes: usize,
    /// Transactions that had to be forgotten before their end.
    pub lost: u64,
}

impl Sessions {
    pub fn get(&mut self, address: &[u8], now: f64) -> Option<&mut Session> {
        let session = self.by_address.get_mut(address)?;
        if now - std::mem::replace(&mut session.last_seen, now) > FORGOTTEN_SECONDS {
            *session = Session { last_seen: now, ..Session::default() };
        }
        Some(session)
    }

    pub fn open(&mut self, address: &[u8], now: f64) -> &mut Session {
        if self.get(address, now).is_none() {
            self.account(3 * OVERHEAD);
        }
        self.by_address
            .entry(address.into())
            .or_insert(Session { last_seen: now, ..Session::default() })
    }

    pub fn account_for_key(&mut self, key: &[u8]) {
        self.account(key.len() + OVERHEAD / 4);
    }

    /// When memory is short, idle connections go first, and then those not heard from for longest.
    fn account(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes <= MOST_BYTES {
            return;
        }
        let mut sessions = Vec::from_iter(self.by_address.drain());
        let is_busy = |it: &Session| it.is_watching || it.is_in_multi;
        sessions.sort_by(|(_, one), (_, other)| {
            is_busy(other).cmp(&is_busy(one)).then(other.last_seen.total_cmp(&one.last_seen))
        });
        self.bytes = 0;
        for (address, session) in sessions {
            if self.bytes < MOST_BYTES / 2 {
                self.bytes += session.bytes();
                self.by_address.insert(address, session);
            } else {
                self.lost += u64::from(is_busy(&session));
            }
        }
    }
}
