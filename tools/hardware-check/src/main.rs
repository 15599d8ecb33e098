//! The hardware check: all that only a real GPU can tell, in one run and one report.
//!
//! The `survey` finds what the host offers. The `schedule` then runs each of the `parts` as a process of its own, so
//! that a crash or a hang costs only that part. Their logs and `figures` are the `findings`, which the `report` shows.

#![allow(unsafe_code)]

mod arguments;
mod check;
mod driver;
mod figures;
mod findings;
mod libraries;
mod model;
mod parts;
mod process;
mod python;
mod report;
mod schedule;
mod step;
mod survey;
mod switches;
mod workload;

use std::process::ExitCode;

use clap::Parser;

use crate::arguments::Arguments;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match (&arguments.write_kernel_sources, arguments.part) {
        (Some(folder), _) => switches::write_sources(folder).map(|()| true),
        (None, Some(part)) => parts::run(part, &arguments).map(|()| true),
        (None, None) => Ok(schedule::run(&arguments)),
    };
    let has_passed = outcome.inspect_err(|error| eprintln!("error: {error:#}")).unwrap_or(false);
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
