//! The results of a run so far: outcomes, notes and timings.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use crate::check::Check;
use crate::figures::{Figure, Key, Timing};
use crate::process::ProcessOutput;

/// A check that lacks a prerequisite prints this prefix and the reason, and exits with 0.
pub const NOT_RUN: &str = "not run: ";

#[derive(Default)]
pub struct Findings {
    pub is_simulated: bool,
    pub is_finished: bool,
    /// Why the checks could not start.
    pub setup_error: Option<String>,
    pub notes: Vec<(String, String)>,
    pub timings: Vec<Timing>,
    pub sections: Vec<Section>,
}

pub struct Section {
    pub check: Check,
    pub outcome: Outcome,
    pub time: Duration,
    pub log: String,
}

pub enum Outcome {
    Passed,
    Failed(String),
    /// The host lacks a prerequisite. This is not a failure.
    NotRun(String),
}

impl Findings {
    /// Replaces any earlier note on the subject.
    pub fn note(&mut self, subject: &str, fact: impl Into<String>) {
        match self.notes.iter_mut().find(|(known, _)| known == subject) {
            Some((_, earlier)) => *earlier = fact.into(),
            None => self.notes.push((subject.to_owned(), fact.into())),
        }
    }

    pub fn add(&mut self, figure: Figure) {
        match figure {
            Figure::Note(subject, fact) => self.note(&subject, fact),
            Figure::Timing(timing) => self.timings.push(timing),
        }
    }

    pub fn timing(&self, key: &Key, by: &str) -> Option<&Timing> {
        self.timings.iter().find(|timing| timing.key == *key && timing.by == by)
    }

    pub fn has_passed(&self) -> bool {
        let has_failed = |section: &Section| matches!(section.outcome, Outcome::Failed(_));
        self.is_finished && self.setup_error.is_none() && !self.sections.iter().any(has_failed)
    }
}

impl Outcome {
    /// A failure quotes the first error, which is the likely cause, or else the last line of output.
    pub fn of(ProcessOutput { output, failure }: &ProcessOutput) -> Self {
        let starting = |prefix: &str| output.lines().find_map(|line| line.strip_prefix(prefix)).map(str::to_owned);
        let Some(how) = failure else { return starting(NOT_RUN).map_or(Self::Passed, Self::NotRun) };
        let last = output.lines().rfind(|line| !line.trim().is_empty());
        let ending = || last.map_or_else(|| how.clone(), |line| format!("{how}, after: {line}"));
        Self::Failed(starting("error: ").unwrap_or_else(ending))
    }
}

impl Display for Outcome {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Passed => write!(out, "passed"),
            Self::Failed(why) => write!(out, "FAILED: {why}"),
            Self::NotRun(why) => write!(out, "{NOT_RUN}{why}"),
        }
    }
}
