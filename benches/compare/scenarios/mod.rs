//! What can be measured. A new scenario is a file here and a row in [`ALL`].

mod atomic;
mod failover;
mod fixed_rate;
mod fleet;
mod growth;
mod hot_keys;
mod instructions;
mod jobs;
mod memory;
mod moving;
pub mod neighbours;
mod paced;
mod patterns;
mod plan;
pub mod speed;

use crate::Result;
use crate::contender::Contender;
use crate::options::Options;
use crate::testbed::Testbed;

pub struct Scenario {
    pub name: &'static str,
    pub run: fn(&Options, &Testbed, &[Contender]) -> Result<()>,
}

pub const ALL: &[Scenario] = &[
    Scenario { name: "patterns", run: patterns::run },
    Scenario { name: "jobs", run: jobs::run },
    Scenario { name: "fixed-rate", run: fixed_rate::run },
    Scenario { name: "speed", run: speed::run },
    Scenario { name: "memory", run: memory::run },
    Scenario { name: "hot-keys", run: hot_keys::run },
    Scenario { name: "growth", run: growth::run },
    Scenario { name: "failover", run: failover::run },
    Scenario { name: "instructions", run: instructions::run },
    Scenario { name: "neighbours", run: neighbours::run },
    Scenario { name: "fleet", run: fleet::run },
    Scenario { name: "plan", run: plan::run },
    Scenario { name: "atomic", run: atomic::run },
    Scenario { name: "moving", run: moving::run },
];

/// What `--loads` can pick.
pub fn load_names() -> Vec<&'static str> {
    let (patterns, jobs) = (patterns::ALL.map(|it| it.name), jobs::ALL.map(|it| it.name));
    let (rates, speed) = (fixed_rate::ALL.map(|it| it.name), speed::loads().map(|it| it.name));
    [&patterns[..], &jobs, &rates, &speed, &moving::SIZES.map(|it| it.0)].concat()
}

/// The samples of each of `count` rivals. They take turns, and each round starts with the next one,
/// so that a slow spell of the machine does not fall on one of them.
fn take_turns<T>(
    title: &str,
    rounds: u16,
    count: usize,
    mut measure: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut samples = Vec::from_iter((0..count).map(|_| Vec::new()));
    for round in 0..usize::from(rounds) {
        eprintln!("{title}: round {} of {rounds}", round + 1);
        for index in (round..round + count).map(|turn| turn % count) {
            samples[index].push(measure(index)?);
        }
    }
    Ok(samples)
}
