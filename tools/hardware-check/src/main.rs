//! The hardware check: tests and times what needs a real GPU, and writes one report.
//!
//! `host` finds the driver and libraries. `schedule` then runs each check in `parts` as a separate process, so that a
//! crash or hang loses only that check. Their logs and `figures` are collected in `findings`, which `report` formats.

#![allow(unsafe_code)]

mod arguments;
mod check;
mod driver;
mod family;
mod figures;
mod findings;
mod host;
mod libraries;
mod model;
mod overrides;
mod parts;
mod process;
mod python;
mod report;
mod schedule;
mod step;
mod workload;

use std::process::ExitCode;

use clap::Parser;

use crate::arguments::Arguments;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match (&arguments.write_kernel_sources, arguments.part) {
        (Some(folder), _) => overrides::write_sources(folder).map(|()| true),
        (None, Some(part)) => parts::run(part, &arguments).map(|()| true),
        (None, None) => Ok(schedule::run(&arguments)),
    };
    let has_passed = outcome.inspect_err(|error| eprintln!("error: {error:#}")).unwrap_or(false);
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
