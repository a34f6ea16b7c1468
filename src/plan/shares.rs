//! How much of the data and of the traffic a pin would hold.

use std::collections::HashMap;

use serde::Serialize;

use super::samples::SampledKey;
use crate::keyspace::{Names, Pin, slot_of};

/// Each from 0 to 1. Bytes are missing if no size is known.
#[derive(Serialize)]
pub struct Shares {
    pub keys: f64,
    pub bytes: Option<f64>,
    pub traffic: f64,
}

impl Shares {
    /// A pin that puts more of anything on one shard is worth a second thought.
    pub fn is_heavy(&self) -> bool {
        [self.keys, self.bytes.unwrap_or(0.0), self.traffic].iter().any(|share| *share > 0.3)
    }
}

/// The shares of all keys that a pin covers, and of those in its fullest slot.
pub fn of_pin(names: &Names, pin: &Pin, keys: &[SampledKey], uses: &[SampledKey]) -> [Shares; 2] {
    let measure = |sample: &[SampledKey], weight: fn(&SampledKey) -> f64| {
        let mut by_slot = HashMap::<_, f64>::new();
        for key in sample
            .iter()
            .filter(|key| names.pin_of(key.db, &key.name).is_some_and(|it| it.name == pin.name))
        {
            *by_slot.entry(slot_of(&names.stored(key.db, &key.name))).or_default() += weight(key);
        }
        let total: f64 = sample.iter().map(weight).sum();
        let parts = [by_slot.values().sum(), by_slot.into_values().fold(0.0, f64::max)];
        parts.map(|part| (total > 0.0).then(|| rounded(part / total)))
    };
    let (bytes, traffic) =
        (measure(keys, |key| key.weight * key.bytes as f64), measure(uses, |key| key.weight));
    let keys = measure(keys, |key| key.weight);
    [0, 1].map(|it| Shares {
        keys: keys[it].unwrap_or(0.0),
        bytes: bytes[it],
        traffic: traffic[it].unwrap_or(0.0),
    })
}

pub fn rounded(value: f64) -> f64 {
    (value * 10_000.0).round().abs() / 10_000.0
}
