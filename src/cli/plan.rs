//! `slotmux plan`. It exits with 1 if it could not listen for as long as it was asked to.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::plan::{Options, Report, SettingsFile, json, make};
use crate::server::Fallible;

pub fn run(options: &Options) -> Fallible<ExitCode> {
    let plan = make(options)?;
    if options.json {
        writeln!(io::stdout(), "{:#}", json(&plan))?;
    } else {
        write!(io::stdout(), "{}", SettingsFile(&plan))?;
        io::stderr().write_all(Report(&plan).to_string().as_bytes())?;
    }
    plan.cut_short.map_or(Ok(ExitCode::SUCCESS), |why| Err(why.into()))
}
