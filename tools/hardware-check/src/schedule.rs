//! Runs the checks in order, each in its own process, and writes the report.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::arguments::{Arguments, bundled, flag_value};
use crate::check::Check;
use crate::findings::{Findings, Outcome, Section};
use crate::host::{Host, detect_host};
use crate::python::Python;
use crate::report::Report;
use crate::workload::{Size, Workload};
use crate::{figures, libraries, process};

/// The limit for the whole run: just under 8 minutes.
const DEADLINE: Duration = Duration::from_secs(470);

/// Returns whether all checks passed. The summary is always printed last, even after an error.
pub fn run(arguments: &Arguments) -> bool {
    let mut findings = Findings::default();
    findings.setup_error = run_checks(arguments, &mut findings).err().map(|error| format!("{error:#}"));
    findings.is_finished = true;
    if let Err(error) = save(arguments, &findings) {
        findings.note("Report", format!("{error:#}"));
    }
    let report = Report::new(&findings, arguments.size);
    // If stdout is closed, there is nowhere to report the error.
    let _ = write!(std::io::stdout(), "\n{}{}", report.details(), report.summary());
    findings.has_passed()
}

fn run_checks(arguments: &Arguments, findings: &mut Findings) -> Result<()> {
    let deadline = Instant::now() + DEADLINE;
    let commit = std::fs::read_to_string(bundled("COMMIT")?).unwrap_or("unknown".to_owned());
    findings.note("Commit", format!("{}, at the {} size", commit.trim(), flag_value(arguments.size)));
    findings.note("Changed", arguments.overrides.changes()?);

    let scratch = TempDir::new().context("cannot make a temporary folder")?;
    let host = detect_host(arguments, scratch.path(), findings)?;
    let schedule = Schedule { arguments, host: &host, scratch: scratch.path(), deadline };
    for &check in Check::value_variants().iter().filter(|check| check.runs_with(arguments.asked_for())) {
        // Save before each check, so that an interrupted run leaves a report. Only the final save reports errors.
        let _ = save(arguments, findings);
        eprint!("{}: ", check.title());
        let (start, figures) = (Instant::now(), scratch.path().join(format!("{}.jsonl", flag_value(check))));
        let (outcome, log) = schedule
            .run(check, &figures)
            .unwrap_or_else(|error| (Outcome::Failed(format!("{error:#}")), String::new()));
        eprintln!("{outcome}");
        findings.sections.push(Section { check, outcome, time: start.elapsed(), log });
        figures::read(&figures).into_iter().for_each(|figure| findings.add(figure));
    }
    Ok(())
}

fn save(arguments: &Arguments, findings: &Findings) -> Result<()> {
    let report = Report::new(findings, arguments.size);
    std::fs::write(&arguments.report, format!("{}\n{}", report.summary(), report.details()))
        .with_context(|| format!("cannot write {}", arguments.report.display()))
}

struct Schedule<'a> {
    arguments: &'a Arguments,
    host: &'a Host,
    /// Holds the links to the libraries.
    scratch: &'a Path,
    deadline: Instant,
}

impl Schedule<'_> {
    fn run(&self, check: Check, figures: &Path) -> Result<(Outcome, String)> {
        let Self { arguments, host, scratch, deadline } = *self;
        let absent = |what: &str| Ok((Outcome::NotRun(format!("{what} is absent")), String::new()));
        let python = Python { program: &arguments.python, host, scratch, workload: Workload::of(arguments.size) };
        let mut command = match check {
            Check::Sdpa | Check::Transformers | Check::Pytorch if !host.has_python => return absent("Python"),
            Check::Sdpa => python.sdpa()?,
            Check::Transformers => python.transformers()?,
            Check::Pytorch => python.plain_pytorch()?,
            Check::Memcheck | Check::Racecheck => match &host.sanitizer {
                Some(sanitizer) => self.sanitized(sanitizer, check)?,
                None => return absent("compute-sanitizer"),
            },
            part => self.with_part(Command::new(std::env::current_exe()?), part, arguments.size),
        };
        arguments.overrides.pass_to(command.env(figures::FILE, figures));
        let left = deadline.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), "no time was left for it");
        let ended = process::run(&command, check.limit().min(left))?;
        Ok((Outcome::of(&ended), ended.output))
    }

    /// Uses the small size, because the sanitizer slows kernels many times over.
    fn sanitized(&self, sanitizer: &Path, tool: Check) -> Result<Command> {
        let mut command = Command::new(sanitizer);
        command.args(["--tool", &flag_value(tool), "--error-exitcode", "1", "--print-limit", "10"]);
        // We check each call's status ourselves, and some are expected to fail.
        command.args(["--report-api-errors", "no"]).arg(std::env::current_exe()?);
        Ok(self.with_part(command, Check::Kernels, Size::Small))
    }

    fn with_part(&self, mut command: Command, part: Check, size: Size) -> Command {
        command.args(["--part", &flag_value(part), "--size", &flag_value(size), "--only"]);
        command.args(self.arguments.asked_for().iter().copied().map(flag_value));
        command.env("LD_LIBRARY_PATH", &self.host.library_path);
        command.env(libraries::LINKS, self.scratch).env("TMPDIR", self.scratch);
        command
    }
}
