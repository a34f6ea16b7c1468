//! The command line, which `make bench` passes on from `PEERS` and `ARGS`.

use std::path::PathBuf;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::contender::Contender;
use crate::scenarios::neighbours::floods;
use crate::{Result, scenarios};

/// Compares slotmux with twemproxy and any other proxy it is given.
#[derive(Parser)]
pub struct Options {
    /// Another proxy, as NAME=COMMAND
    ///
    /// For a name that starts with predixy, twemproxy or slotmux, COMMAND is the binary and any
    /// extra flags; the settings are written for it. Any other COMMAND is a template in which
    /// {port} is the loopback port to listen on and {seed} a cluster node. It must stay in the
    /// foreground as one process.
    #[arg(long = "peer", value_name = "NAME=COMMAND", value_parser = Contender::parse)]
    peers: Vec<Contender>,

    /// Proxies to leave out, by name
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    without: Vec<String>,

    /// What to measure
    ///
    /// speed, fixed-rate and memory compare all proxies. patterns and jobs compare them with a
    /// standalone server, as far as they can serve the load. instructions and neighbours compare this build with
    /// the peers whose name starts with slotmux. The others measure this build alone.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "patterns,jobs,fixed-rate,speed,memory,hot-keys",
        value_parser = PossibleValuesParser::new(scenarios::ALL.iter().map(|scenario| scenario.name))
    )]
    pub scenarios: Vec<String>,

    /// The loads of the speed, patterns, jobs, fixed-rate and moving scenarios [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(scenarios::load_names()))]
    pub loads: Vec<String>,

    /// The floods of the neighbours scenario [default: all]
    #[arg(
        long,
        value_delimiter = ',',
        value_parser = PossibleValuesParser::new(floods::ALL.iter().map(|flood| flood.name))
    )]
    pub floods: Vec<String>,

    /// Measurements of each load; their median is reported. jobs takes three at most
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,

    /// The rough length of one measurement in speed, growth and neighbours; patterns and
    /// fixed-rate take a third of it
    #[arg(long, default_value_t = 1.8)]
    pub seconds: f64,

    /// Also draw the speed scenario, into this SVG file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,

    /// Added by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    pub fn wants(&self, load: &str) -> bool {
        self.loads.is_empty() || self.loads.iter().any(|name| name == load)
    }

    /// The first is the one that ratios refer to.
    pub fn contenders(&self) -> Result<Vec<Contender>> {
        let mut contenders = vec![Contender::this_build()];
        if !self.peers.iter().any(|peer| peer.name == "twemproxy") {
            match Contender::installed_twemproxy() {
                Some(twemproxy) => contenders.push(twemproxy),
                None => eprintln!("twemproxy is left out: nutcracker is not on PATH"),
            }
        }
        contenders.extend_from_slice(&self.peers);
        contenders.retain(|contender| !self.without.contains(&contender.name));
        if contenders.is_empty() {
            return Err("--without leaves no proxy to measure".into());
        }
        Ok(contenders)
    }
}
