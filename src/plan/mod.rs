//! `slotmux plan`: from a standalone server's MONITOR output to settings and a report.
//!
//! ```text
//! listener or capture ─ lines ─ traffic ─┬─ outcome ─ text
//!                                survey ─┘
//! ```

mod atomic;
mod capture;
mod findings;
mod lines;
mod listener;
mod live;
mod outcome;
mod samples;
mod sessions;
mod shares;
mod survey;
mod text;
mod traffic;

use std::path::PathBuf;

pub use outcome::Plan;
pub use text::{Report, SettingsFile, json};

use crate::migrate::{Error, SourceAccess};

/// Not `Debug`, as the URL can hold a password.
#[derive(clap::Args)]
pub struct Options {
    /// The standalone server: host:port or redis[s]://[user:password@]host[:port]
    #[arg(required_unless_present = "capture")]
    source: Option<String>,
    /// Listen for this long; without it, until Ctrl-C
    #[arg(long, value_name = "N", value_parser = seconds)]
    seconds: Option<std::time::Duration>,
    /// Read saved output of `redis-cli monitor` in place of a server; - is standard input
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["source", "seconds", "source_password_file", "source_ca_file"])]
    capture: Option<PathBuf>,
    /// Print the settings and the report as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    access: SourceAccess,
}

pub fn make(options: &Options) -> Result<Plan, Error> {
    match &options.capture {
        Some(path) => capture::read(path),
        None => live::watch(
            options.source.as_deref().unwrap_or_default(),
            &options.access,
            options.seconds,
        ),
    }
}

fn seconds(text: &str) -> Result<std::time::Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0 && *seconds <= 1e9);
    seconds.map(std::time::Duration::from_secs_f64).ok_or("expected a number of seconds above 0")
}
