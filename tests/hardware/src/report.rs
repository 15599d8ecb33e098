//! The report, in Markdown.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use crate::schedule::Check;

const SIMULATED: &str = "**The driver is the simulated one. No figure here is a GPU measurement.**";

#[derive(Default)]
pub struct Report {
    pub is_simulated: bool,
    is_finished: bool,
    /// Why no check could run.
    obstacle: Option<anyhow::Error>,
    notes: Vec<(&'static str, String)>,
    sections: Vec<Section>,
}

struct Section {
    check: Check,
    outcome: Outcome,
    time: Duration,
    /// A figure is a line of the form `name: number unit`.
    output: String,
}

pub enum Outcome {
    Passed,
    Failed(String),
    /// The host lacks this, which is no failure.
    Absent(String),
}

impl Report {
    pub fn note(&mut self, subject: &'static str, fact: impl Into<String>) {
        self.notes.push((subject, fact.into()));
    }

    pub fn add(&mut self, check: Check, outcome: Outcome, time: Duration, output: String) {
        self.sections.push(Section { check, outcome, time, output });
    }

    pub fn finish(&mut self, obstacle: Option<anyhow::Error>) {
        (self.is_finished, self.obstacle) = (true, obstacle);
    }

    pub fn has_passed(&self) -> bool {
        let has_failed = |section: &Section| matches!(section.outcome, Outcome::Failed(_));
        self.is_finished && self.obstacle.is_none() && !self.sections.iter().any(has_failed)
    }

    fn figure(&self, check: Check, name: &str) -> Option<f64> {
        let section = self.sections.iter().find(|section| section.check == check)?;
        let rest = section.output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))?;
        rest.split(' ').next()?.parse().ok()
    }

    /// The figures that take two checks.
    fn comparisons(&self) -> Vec<String> {
        let over = |ours, check, theirs| Some(self.figure(Check::Serving, ours)? / self.figure(check, theirs)?);
        let share = |load, reads| {
            let percent = 100.0 * over(reads, Check::Bandwidth, "copy bandwidth")?;
            Some(format!("Our {load} reads memory at {percent:.1}% of the copy bandwidth."))
        };
        let pace =
            |load| Some(format!("Our {load} has {:.2}× the speed of PyTorch's.", over(load, Check::Pytorch, load)?));
        let found =
            [share("decode", "decode reads"), share("prefill", "prefill reads"), pace("decode"), pace("prefill")];
        found.into_iter().flatten().collect()
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let verdict = match (self.is_finished, self.has_passed()) {
            (false, _) => "UNFINISHED",
            (true, false) => "FAILED",
            (true, true) => "passed",
        };
        writeln!(out, "# Shardwright hardware check: {verdict}\n")?;
        if self.is_simulated {
            writeln!(out, "{SIMULATED}\n")?;
        }
        if let Some(obstacle) = &self.obstacle {
            writeln!(out, "No check could run: {obstacle:#}\n")?;
        }
        self.notes.iter().try_for_each(|(subject, fact)| writeln!(out, "- {subject}: {fact}"))?;

        if !self.sections.is_empty() {
            writeln!(out, "\n| check | result | seconds |\n| --- | --- | --- |")?;
        }
        for Section { check, outcome, time, .. } in &self.sections {
            writeln!(out, "| {} | {outcome} | {:.1} |", check.title(), time.as_secs_f64())?;
        }
        if let comparisons @ [_, ..] = self.comparisons().as_slice() {
            writeln!(out, "\n- {}", comparisons.join("\n- "))?;
        }
        for Section { check, output, .. } in self.sections.iter().filter(|section| !section.output.is_empty()) {
            writeln!(out, "\n## {}\n\n```\n{}\n```", check.title(), output.trim_end())?;
        }
        Ok(())
    }
}

impl Display for Outcome {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Passed => write!(out, "passed"),
            Self::Failed(how) => write!(out, "FAILED ({how})"),
            Self::Absent(what) => write!(out, "not run: {what} is absent"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compares_the_figures_that_both_sides_gave() {
        let mut report = Report::default();
        for (check, output) in [
            (Check::Bandwidth, "copy bandwidth: 2000.0 GB/s, read and written"),
            (Check::Serving, "decode reads: 1500 GB/s\ndecode: 100 tokens/s\nprefill: 9000 tokens/s"),
            (Check::Pytorch, "a warning\ndecode: 40 tokens/s"),
        ] {
            report.add(check, Outcome::Passed, Duration::ZERO, output.to_owned());
        }
        let expected =
            ["Our decode reads memory at 75.0% of the copy bandwidth.", "Our decode has 2.50× the speed of PyTorch's."];
        assert_eq!(report.comparisons(), expected);
    }
}
