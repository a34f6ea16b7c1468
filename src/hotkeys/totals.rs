//! The rates of keys through all proxies: what this one adds to them, and what it reads.

use super::ranking::{Load, MAX_KEY};
use super::sketch::Rates;
use crate::fleet::{Fleet, Rate};

const READS: u8 = b'r';
const WRITES: u8 = b'w';
/// With fewer keys in its requests per second, a worker neither adds nor gains anything.
pub const LEAST_LOAD: f32 = 8.0;

/// The least rate that this proxy adds. All proxies together leave out a quarter of the threshold
/// at most. `None` while it is alone.
pub fn least_share(fleet: &Fleet, threshold: u32) -> Option<f32> {
    let size = fleet.size();
    (size > 1).then(|| threshold as f32 / (4 * size) as f32)
}

pub fn offer(fleet: &Fleet, here: &Load, threshold: u32) {
    let least = least_share(fleet, threshold).unwrap_or(f32::MAX);
    let rates = here.rates.iter().flat_map(|(key, rates)| {
        let kinds = [(READS, rates.reads), (WRITES, rates.writes)].into_iter();
        kinds
            .filter(move |(_, rate)| *rate >= least)
            .map(move |(kind, rate)| ([&[kind], &**key].concat(), rate))
    });
    fleet.sums.offer(rates.collect());
}

pub fn read(fleet: &Fleet, threshold: u32) -> Load {
    let decode = |(name, rate): &Rate| {
        let (kind, key) = name.split_first().filter(|(_, key)| key.len() <= MAX_KEY)?;
        let of = |wanted| if *kind == wanted { *rate } else { 0.0 };
        Some((key.into(), Rates { reads: of(READS), writes: of(WRITES) }))
    };
    let threshold = if fleet.size() > 1 { threshold as f32 } else { f32::MAX };
    Load::sum(fleet.sums.latest().iter().flat_map(|it| it.iter()).filter_map(decode), threshold)
}
