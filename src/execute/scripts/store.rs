//! The script bodies that this proxy has seen, within a budget of bytes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant, SystemTime};

use ahash::AHashMap;
use arc_swap::ArcSwapOption;
use prometheus::{IntCounter, IntGauge};

use super::libraries::Libraries;
use super::lua::{Code, split_shebang};
use super::prelude::Prelude;
use super::profile::{Profile, ProfileCell};
use crate::command::CommandTable;
use crate::metrics::Metrics;

/// For each of the two shelves.
const BUDGET: usize = 32 << 20;
/// A longer script is not kept.
pub const LONGEST_SCRIPT: usize = BUDGET / 4;
/// Roughly what an entry takes beside its text.
const ENTRY_SIZE: usize = 256;

/// How long, and for how many scripts, it is remembered that their bodies could not be found.
const FOREIGN_FOR: Duration = Duration::from_secs(10);
const MOST_FOREIGN: usize = 1 << 16;

/// Microseconds by the wall clock, which other proxies have too.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

/// The SHA-1 of a script.
pub type Digest = [u8; 20];

pub fn parse_digest(hex: &[u8]) -> Option<Digest> {
    let hex: &[u8; 40] = hex.try_into().ok()?;
    let mut digest = [0; 20];
    for (byte, pair) in digest.iter_mut().zip(hex.as_chunks::<2>().0) {
        let [high, low] = pair.map(|digit| char::from(digit).to_digit(16));
        *byte = (high? << 4 | low?) as u8;
    }
    Some(digest)
}

pub fn hex(digest: &Digest) -> [u8; 40] {
    std::array::from_fn(|place| {
        b"0123456789abcdef"[usize::from(digest[place / 2] >> (4 - place % 2 * 4) & 15)]
    })
}

pub fn digest(text: &[u8]) -> Digest {
    sha1_smol::Sha1::from(text).digest().bytes()
}

pub struct Script {
    pub digest: Digest,
    pub text: Vec<u8>,
    was_used: AtomicBool,
    /// When a client last sent its body.
    sent_at: AtomicU64,
    was_shared: AtomicBool,
    profile: ProfileCell,
}

impl Script {
    fn new(digest: Digest, text: Vec<u8>) -> Arc<Self> {
        Arc::new(Self {
            digest,
            text,
            was_used: AtomicBool::new(false),
            sent_at: now().into(),
            was_shared: AtomicBool::new(false),
            profile: ProfileCell::default(),
        })
    }

    /// True only once.
    pub fn is_yet_to_be_shared(&self) -> bool {
        !self.was_shared.swap(true, Relaxed)
    }

    pub fn profile(&self, commands: &CommandTable) -> Arc<Profile> {
        self.profile.get(commands, || Code::read(split_shebang(&self.text).1))
    }
}

/// The digest that clients know a script by, and the version of the prelude before it, if any.
type Key = (Digest, Option<usize>);

/// Evicts by the clock algorithm, so that a look-up needs no exclusive lock.
#[derive(Default)]
struct Shelf {
    scripts: AHashMap<Key, Arc<Script>>,
    clock: VecDeque<Key>,
    bytes: usize,
}

impl Shelf {
    fn get(&self, key: &Key) -> Option<Arc<Script>> {
        let script = self.scripts.get(key)?;
        if !script.was_used.load(Relaxed) {
            script.was_used.store(true, Relaxed);
        }
        Some(script.clone())
    }

    fn insert(&mut self, key: Key, script: &Arc<Script>) {
        if script.text.len() > LONGEST_SCRIPT || self.scripts.contains_key(&key) {
            return;
        }
        self.bytes += script.text.len() + ENTRY_SIZE;
        while self.bytes > BUDGET
            && let Some(oldest) = self.clock.pop_front()
        {
            match self.scripts.get(&oldest) {
                Some(script) if script.was_used.swap(false, Relaxed) => {
                    self.clock.push_back(oldest);
                }
                _ => {
                    self.remove(&oldest);
                    self.bytes -= ENTRY_SIZE;
                }
            }
        }
        self.scripts.insert(key, script.clone());
        self.clock.push_back(key);
    }

    /// Its place in the clock stays, and counts, until the hand gets there.
    fn remove(&mut self, key: &Key) {
        self.bytes -= self.scripts.remove(key).map_or(0, |script| script.text.len());
    }
}

/// Two shelves, so that a flood of one-off EVALs cannot push out what SCRIPT LOAD has promised.
#[derive(Default)]
struct Shelves {
    loaded: Shelf,
    others: Shelf,
    /// Scripts that only the nodes may have, with the time of the search for their bodies.
    foreign: AHashMap<Digest, Instant>,
}

/// Script bodies, shared by the workers.
pub struct Store {
    shelves: RwLock<Shelves>,
    prelude: ArcSwapOption<Prelude>,
    flushes: AtomicU32,
    /// The time of the last SCRIPT FLUSH that was heeded.
    flushed_at: AtomicU64,
    pub(super) libraries: Libraries,
    size: IntGauge,
    pub(super) resends: IntCounter,
    pub(super) unknown: IntCounter,
    pub(super) function_copies: IntCounter,
}

impl Store {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            shelves: RwLock::default(),
            prelude: ArcSwapOption::empty(),
            flushes: AtomicU32::new(0),
            flushed_at: AtomicU64::new(0),
            libraries: Libraries::default(),
            size: metrics.gauge(
                "script_store_bytes",
                "Memory taken by the script bodies that are kept for nodes that lack them.",
            ),
            resends: metrics.counter(
                "script_resends_total",
                "EVALSHA calls that were sent again with their body after a node said NOSCRIPT.",
            ),
            unknown: metrics.counter(
                "unknown_scripts_total",
                "EVALSHA calls that got NOSCRIPT because the proxy did not have the body either.",
            ),
            function_copies: metrics.counter(
                "function_copies_total",
                "Times that the loaded function libraries were copied to a master that had none.",
            ),
        }
    }

    pub(super) fn get(&self, digest: Digest) -> Option<Arc<Script>> {
        let shelves = self.read();
        shelves.loaded.get(&(digest, None)).or_else(|| shelves.others.get(&(digest, None)))
    }

    /// Whether a server has accepted it from a user who may load scripts.
    pub(super) fn was_loaded(&self, digest: Digest) -> bool {
        self.read().loaded.scripts.contains_key(&(digest, None))
    }

    pub(super) fn add_loaded(&self, text: &[u8]) -> Arc<Script> {
        let digest = digest(text);
        let script = self.get_again(digest).unwrap_or_else(|| Script::new(digest, text.to_vec()));
        self.change(|shelves| shelves.loaded.insert((script.digest, None), &script));
        script
    }

    pub(super) fn add_evaluated(&self, text: &[u8]) -> Arc<Script> {
        let digest = digest(text);
        self.get_again(digest).unwrap_or_else(|| {
            let script = Script::new(digest, text.to_vec());
            self.change(|shelves| shelves.others.insert((digest, None), &script));
            script
        })
    }

    fn get_again(&self, digest: Digest) -> Option<Arc<Script>> {
        self.get(digest).inspect(|script| script.sent_at.store(now(), Relaxed))
    }

    pub(super) fn is_empty(&self) -> bool {
        let shelves = self.read();
        shelves.loaded.scripts.is_empty() && shelves.others.scripts.is_empty()
    }

    pub(super) fn is_foreign(&self, digest: Digest) -> bool {
        self.read().foreign.get(&digest).is_some_and(|since| since.elapsed() < FOREIGN_FOR)
    }

    pub(super) fn set_foreign(&self, digest: Digest, is_foreign: bool) {
        self.change(|Shelves { foreign, .. }| {
            if foreign.len() >= MOST_FOREIGN {
                foreign.clear();
            }
            match is_foreign {
                true => foreign.insert(digest, Instant::now()),
                false => foreign.remove(&digest),
            };
        });
    }

    /// The script with the prelude before it.
    pub(super) fn wrapped(&self, script: &Script, commands: &CommandTable) -> Arc<Script> {
        let key = (script.digest, Some(commands.version()));
        let known = self.read().others.get(&key);
        known.unwrap_or_else(|| {
            let text = self.prelude(commands).wrap(&script.text);
            let wrapped = Script::new(digest(&text), text);
            self.change(|shelves| shelves.others.insert(key, &wrapped));
            wrapped
        })
    }

    /// For a script that turned out not to compile.
    pub(super) fn forget_evaluated(&self, digest: Digest) {
        self.change(|shelves| shelves.others.remove(&(digest, None)));
    }

    /// Forgets the scripts that were sent before a SCRIPT FLUSH, through whichever proxy.
    pub(super) fn flush(&self, time: u64) {
        if self.flushed_at.swap(time, Relaxed) == time {
            return;
        }
        self.change(|shelves| {
            let Shelves { loaded, others, .. } = std::mem::take(shelves);
            for (old, new) in [(loaded, &mut shelves.loaded), (others, &mut shelves.others)] {
                let later = old.scripts.iter().filter(|(_, it)| it.sent_at.load(Relaxed) > time);
                later.for_each(|(key, script)| new.insert(*key, script));
            }
        });
        self.flushes.fetch_add(1, Relaxed);
    }

    pub(super) fn flushes(&self) -> u32 {
        self.flushes.load(Relaxed)
    }

    fn prelude(&self, commands: &CommandTable) -> Arc<Prelude> {
        let known = self.prelude.load_full().filter(|it| it.version == commands.version());
        known.unwrap_or_else(|| {
            let prelude = Arc::new(Prelude::new(commands));
            self.prelude.store(Some(prelude.clone()));
            prelude
        })
    }

    fn read(&self) -> RwLockReadGuard<'_, Shelves> {
        self.shelves.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Shelves)) {
        let mut shelves = self.shelves.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut shelves);
        self.size.set((shelves.loaded.bytes + shelves.others.bytes) as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_are_written_as_a_server_writes_them() {
        let text = b"e0e1f9fabfc9d4800c877a703b823ac0578ff8db";
        assert_eq!(&hex(&digest(b"return 1")), text);
        assert_eq!(parse_digest(&text.to_ascii_uppercase()), Some(digest(b"return 1")));
        assert_eq!(parse_digest(&[b'g'; 40]), None);
    }

    #[test]
    fn a_flood_stays_within_the_budget_and_spares_what_is_in_use() {
        let mut shelf = Shelf::default();
        let key = |number| ([number; 20], None);
        for number in 0..100 {
            shelf.insert(key(number), &Script::new([number; 20], vec![0; 1 << 20]));
            assert!(shelf.get(&key(0)).is_some());
            assert!(shelf.bytes <= BUDGET);
            if number % 10 == 5 {
                shelf.remove(&key(number));
            }
        }
        assert!(shelf.get(&key(1)).is_none() && shelf.get(&key(99)).is_some());
        assert_eq!(shelf.bytes, (shelf.scripts.len() << 20) + shelf.clock.len() * ENTRY_SIZE);
    }
}
