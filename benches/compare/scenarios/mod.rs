//! What can be measured. A new scenario is a file here and a row in [`ALL`].

mod failover;
mod fleet;
mod growth;
mod hot_keys;
mod instructions;
mod memory;
pub mod neighbours;
mod paced;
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
    Scenario { name: "speed", run: speed::run },
    Scenario { name: "memory", run: memory::run },
    Scenario { name: "hot-keys", run: hot_keys::run },
    Scenario { name: "growth", run: growth::run },
    Scenario { name: "failover", run: failover::run },
    Scenario { name: "instructions", run: instructions::run },
    Scenario { name: "neighbours", run: neighbours::run },
    Scenario { name: "fleet", run: fleet::run },
    Scenario { name: "plan", run: plan::run },
];
