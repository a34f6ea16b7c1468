//! What the masters' statistics tell of changes that tracking does not report.

use super::super::error::Error;
use super::end::End;
use crate::cluster::info_field;
use crate::command::{changes_streams_unreported, swaps_databases};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    /// `None` if a master does not count its commands.
    pub stream_commands: Option<u64>,
    pub swaps: u64,
}

impl Counters {
    pub async fn read(end: &End) -> Result<Self, Error> {
        let texts = Vec::from_iter(
            end.on_masters(&["INFO", "commandstats"]).await?.iter().map(|it| it.text()),
        );
        let calls = |is_wanted: fn(&str) -> bool| {
            let lines = texts.iter().flat_map(|it| it.lines());
            let lines = lines.filter_map(|it| it.strip_prefix("cmdstat_")?.split_once(":calls="));
            let counts = lines
                .filter(|it| is_wanted(it.0))
                .filter_map(|it| it.1.split(',').next()?.parse().ok());
            counts.fold(0, u64::wrapping_add)
        };
        let is_counted = texts.iter().all(|it| it.contains("cmdstat_"));
        Ok(Self {
            stream_commands: is_counted.then(|| calls(changes_streams_unreported)),
            swaps: calls(swaps_databases),
        })
    }
}

pub async fn evictions(end: &End) -> Result<u64, Error> {
    let texts = end.on_masters(&["INFO", "stats"]).await?;
    let counts = texts.iter().filter_map(|it| info_field(&it.text(), "evicted_keys")?.parse().ok());
    Ok(counts.fold(0, u64::wrapping_add))
}
