//! `make bench`: slotmux side by side with other proxies. Needs Linux and two cores.
//!
//! Every proxy gets one worker on one core. The servers and `redis-benchmark` share another, which
//! usually limits throughput, so the figure to compare is requests per second of proxy CPU time.
//! Progress goes to standard error and Markdown tables to standard output.

mod chart;
mod contender;
mod load;
mod machine;
mod options;
mod replies;
mod report;
mod scenarios;
mod testbed;

use std::process::ExitCode;

use clap::Parser;

use options::Options;
use testbed::Testbed;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    // `cargo test --all-targets` also runs this program, unoptimised and without the flag.
    if !std::env::args().any(|arg| arg == "--bench") {
        return ExitCode::SUCCESS;
    }
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("benchmark failed: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let contenders = options.contenders()?;
    let testbed = Testbed::start(3)?;
    println!("{}", testbed.describe()?);
    for scenario in scenarios::ALL {
        if options.scenarios.iter().any(|name| name == scenario.name) {
            (scenario.run)(options, &testbed, &contenders)?;
        }
    }
    Ok(())
}
