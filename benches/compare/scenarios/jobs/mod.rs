//! The jobs a second of real queue libraries, beside a standalone server. The jobs do nothing.

use std::env;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use super::take_turns;
use crate::Result;
use crate::contender::{Contender, Running};
use crate::load::run_to_end;
use crate::options::Options;
use crate::report::{grouped, median, print_table, spread};
use crate::testbed::Testbed;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const JOBS: &str = "2000";
/// Each round starts the library anew, which takes seconds.
const MOST_ROUNDS: u16 = 3;
/// The programs give up before this, and then end their workers.
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
pub struct Library {
    /// Also that of its settings in `config`.
    pub name: &'static str,
    title: &'static str,
    interpreter: &'static str,
    program: &'static str,
    /// An expression that fails if the library is not installed.
    probe: &'static str,
    database: u8,
}

pub const ALL: [Library; 2] = [
    Library {
        name: "bullmq",
        title: "BullMQ",
        interpreter: "node",
        program: "bullmq.cjs",
        probe: "require.resolve('bullmq')",
        database: 0,
    },
    Library {
        name: "sidekiq",
        title: "Sidekiq",
        interpreter: "ruby",
        program: "sidekiq.rb",
        probe: "require 'sidekiq'",
        database: 3,
    },
];

pub fn run(options: &Options, testbed: &Testbed, contenders: &[Contender]) -> Result<()> {
    let mut rows = Vec::new();
    for library in ALL.iter().filter(|it| options.wants(it.name)) {
        if run_to_end(library.command(&["-e", library.probe]), PATIENCE).is_err() {
            println!("\n{} is skipped: it is not installed. See `make test-all`.", library.title);
            continue;
        }
        let proxies = contenders.iter().filter(|it| it.is_slotmux()).cloned().map(|mut it| {
            it.args.push(format!("--config={ROOT}/config/{}.yaml", library.name));
            it.start(testbed)
        });
        let proxies = proxies.collect::<Result<Vec<Running>>>()?;
        let mut targets = vec![("standalone", testbed.standalones[0].address())];
        targets.extend(proxies.iter().map(|it| (it.name.as_str(), it.address())));
        let rounds = options.rounds.min(MOST_ROUNDS);
        let samples = take_turns(library.title, rounds, targets.len(), |index| {
            library.jobs_per_second(targets[index].1)
        })?;
        let direct = median(samples[0].iter().copied());
        for ((name, _), rates) in targets.iter().zip(&samples) {
            let rate = median(rates.iter().copied());
            rows.push([
                library.title.to_owned(),
                name.to_string(),
                grouped(rate),
                format!("{:.0}%", 100.0 * spread(rates.iter().copied())),
                format!("{:.2}", rate / direct),
            ]);
        }
    }
    if !rows.is_empty() {
        print_table(["Library", "Through", "Jobs/s", "Spread", "Ratio"], 2, &rows);
    }
    Ok(())
}

impl Library {
    fn command(&self, args: &[&str]) -> Command {
        let packages = format!("{ROOT}/tests/applications/node_modules");
        let mut command = Command::new(self.interpreter);
        command.args(args).env("NODE_PATH", env::var_os("NODE_PATH").unwrap_or(packages.into()));
        command
    }

    fn jobs_per_second(&self, address: SocketAddr) -> Result<f64> {
        let program = format!("{ROOT}/benches/compare/scenarios/jobs/{}", self.program);
        let mut command = self.command(&[&program, JOBS]);
        command.env("REDIS_URL", format!("redis://{address}/{}", self.database));
        let output = run_to_end(command, PATIENCE)?;
        let rate = output.lines().find_map(|line| line.strip_prefix("jobs a second: "));
        Ok(rate.ok_or_else(|| format!("{} printed no rate: {output}", self.title))?.parse()?)
    }
}
