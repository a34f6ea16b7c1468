//! The command line. A subcommand that fails says why in one line and exits with 1.

mod check;
mod demo;
mod denials;
mod migrate;
mod plan;
mod source;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::config::Flags;
use crate::migrate::{ExportOptions, FOLLOWER, ImportOptions, RemapOptions, SwitchOptions};
use crate::server::{Fallible, Server};

/// Makes a Redis or Valkey Cluster look like one standalone server.
#[derive(Parser)]
#[command(name = "slotmux", version, args_conflicts_with_subcommands = true)]
#[command(after_help = "To serve on 127.0.0.1:6379, name any node: slotmux --seed 10.0.0.5:6379")]
struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Action {
    /// Validate the settings, reach every node of the cluster and the source, and report problems
    Check(Flags),
    /// Start a throwaway local cluster and a proxy before it, on port 6380
    Demo(Flags),
    /// Watch a standalone server's traffic, and print the settings that it needs on a cluster
    Plan(crate::plan::Options),
    /// Move keys to the stored names that new pins give them
    Remap {
        #[command(flatten)]
        options: RemapOptions,
        #[command(flatten)]
        flags: Flags,
    },
    /// Copy a standalone server's databases into the cluster
    Import {
        #[command(flatten)]
        options: ImportOptions,
        #[command(flatten)]
        flags: Flags,
    },
    /// Copy the cluster's databases to a standalone server
    Export {
        #[command(flatten)]
        options: ExportOptions,
        #[command(flatten)]
        flags: Flags,
    },
    /// Move every proxy to the copy that `import`, `export` or `remap` keeps with --follow
    Switch {
        #[command(flatten)]
        options: SwitchOptions,
        #[command(flatten)]
        flags: Flags,
    },
    /// Print a script that completes slotmux's arguments in a shell
    Completions { shell: Shell },
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(
        Action::Remap { options: RemapOptions { following, .. }, .. }
        | Action::Import { options: ImportOptions { following, .. }, .. }
        | Action::Export { options: ExportOptions { following, .. }, .. },
    ) = &arguments.action
        && following.follow
    {
        crate::cluster::Identity::as_role(FOLLOWER);
    }
    let outcome = match arguments.action {
        None => serve(&arguments.flags),
        Some(Action::Check(flags)) => check::run(&flags),
        Some(Action::Demo(flags)) => demo::run(&flags),
        Some(Action::Plan(options)) => plan::run(&options),
        Some(Action::Remap { options, flags }) => {
            migrate::run(&flags, crate::migrate::remap, &options)
        }
        Some(Action::Import { options, flags }) => {
            migrate::run(&flags, crate::migrate::import, &options)
        }
        Some(Action::Export { options, flags }) => {
            migrate::run(&flags, crate::migrate::export, &options)
        }
        Some(Action::Switch { options, flags }) => {
            migrate::run(&flags, crate::migrate::switch, &options)
        }
        Some(Action::Completions { shell }) => print_completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn serve(flags: &Flags) -> Fallible<ExitCode> {
    let settings = flags.load()?;
    Server::bind(&settings)?.run(settings, || flags.load())?;
    Ok(ExitCode::SUCCESS)
}

fn print_completions(shell: Shell) -> Fallible<ExitCode> {
    // The generator panics when it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "slotmux", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
