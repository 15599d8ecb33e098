mod libraries;
mod plan;
mod serve;

use std::io::Write;

use shardwright_planner::Refusal;
use shardwright_protocol::{ExitCause, ExitReport, PlanError};
use shardwright_worker::Fault;

use crate::cli::Command;
use crate::logging;

pub const FAILED: i32 = 1;
const BAD_INPUT: i32 = 2;
const DOES_NOT_FIT: i32 = 3;

/// Returns the exit code.
pub async fn run(command: Command) -> i32 {
    match command {
        Command::Plan(arguments) => match plan::run(&arguments).await {
            Ok(true) => 0,
            Ok(false) => DOES_NOT_FIT,
            Err(error) => fail(&error, BAD_INPUT),
        },
        Command::Serve(arguments) => {
            let (termination_log, has_plan) = (arguments.termination_log.clone(), arguments.plan.is_some());
            let Err(error) = serve::run(*arguments).await else { return 0 };
            // An operator that passes flags is too old to read a report.
            let message = if has_plan { exit_report(&error).to_json() } else { format!("{error:#}") };
            if let Some(Err(failure)) = termination_log.map(|path| std::fs::write(path, message)) {
                tracing::warn!("cannot write the termination log: {failure}");
            }
            tracing::error!("stopped by an error: {error:#}");
            if error.is::<Refusal>() { DOES_NOT_FIT } else { FAILED }
        }
        Command::Bench(arguments) => match shardwright_bench::run(arguments).await {
            Ok(report) => {
                print(&report);
                0
            }
            Err(error) => fail(&error, FAILED),
        },
        Command::GrammarTrial { limits } => {
            shardwright_text::run_trial(&limits).map_or_else(|error| fail(&error, FAILED), |()| 0)
        }
        Command::Libraries => libraries::run().map_or_else(|error| fail(&error, FAILED), |()| 0),
    }
}

fn exit_report(error: &anyhow::Error) -> ExitReport {
    let report = ExitReport::from_text(&format!("{error:#}"));
    let cause = match error.downcast_ref::<Refusal>() {
        Some(Refusal::InvalidRequest(_)) => ExitCause::InvalidPlan,
        Some(_) => ExitCause::DoesNotFit,
        None if error.is::<PlanError>() => ExitCause::InvalidPlan,
        None => report.cause,
    };
    ExitReport { cause, node_rank: error.downcast_ref::<Fault>().and_then(|fault| fault.node_rank), ..report }
}

pub fn fail(error: &anyhow::Error, code: i32) -> i32 {
    logging::flush();
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    code
}

/// Unlike `println!`, does not panic when the reader has gone, as under `| head`.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
