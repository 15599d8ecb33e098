//! The report's summary: the verdict and headline figures, short enough to fit in the tail of a log.

use super::cells::{Cells, NONE, number, table};
use crate::arguments::flag_value;
use crate::figures::{Key, PYTORCH, SHARDWRIGHT};
use crate::findings::{Findings, Outcome, Section};
use crate::model::Format;
use crate::workload::{ATTENTION, COLLECTIVES, GOAL, GREEDY, LAYER, NUCLEUS, PRODUCTS, SEND, Size, Workload};

const MOST_BYTES: usize = 11_500;
const SIMULATED: &str = "**The driver is the simulated one. No figure here is a GPU measurement.**\n\n";
const LEGEND: &str = "Times are in µs. In brackets: the share of the copy bandwidth, and TFLOP/s (TF) where compute \
    bounds the op. A step is sequences × new tokens @ context.\n\n";
const HEADLINE_OPS: [&str; 9] = ["norm", "QKV", "RoPE", ATTENTION, "output", "gate, up", "activation", "down", "head"];

/// The workload fixes the number of lines. Only notes and error messages can be long, so they are truncated until the
/// summary fits.
pub fn write(cells: Cells, size: Size) -> String {
    let (findings, workload) = (cells.0, Workload::of(size));
    let times = [hard_loads(cells, &workload), steps(cells, &workload), ops(cells, &workload)].concat();
    let legend = if times.is_empty() { "" } else { LEGEND };
    let figures = [&goal(cells, size), &served(cells), legend, &times, &collectives(cells, &workload)].concat();

    let (verdict, warning) = (verdict(findings), if findings.is_simulated { SIMULATED } else { "" });
    let cut_to = |width| {
        let outcomes = outcomes(findings, width);
        format!("# Shardwright hardware check\n\n{warning}{outcomes}{figures}**Verdict: {verdict}**\n")
    };
    (2..=30)
        .rev()
        .map(|twenties| cut_to(20 * twenties))
        .find(|text| text.len() <= MOST_BYTES)
        .unwrap_or_else(|| cut_to(20))
}

fn verdict(findings: &Findings) -> String {
    let result = match (findings.is_finished, findings.has_passed()) {
        (false, _) => "UNFINISHED",
        (true, false) => "FAILED",
        (true, true) => "passed",
    };
    let list = |label: &str, is_listed: fn(&Outcome) -> bool| {
        let listed = findings.sections.iter().filter(|section| is_listed(&section.outcome));
        let names = Vec::from_iter(listed.map(|section| flag_value(section.check)));
        if names.is_empty() { String::new() } else { format!(" {label}: {}.", names.join(", ")) }
    };
    let failed = list("Failed", |outcome| matches!(outcome, Outcome::Failed(_)));
    format!("{result}.{failed}{}", list("Not run", |outcome| matches!(outcome, Outcome::NotRun(_))))
}

fn outcomes(findings: &Findings, width: usize) -> String {
    let setup_error = findings.setup_error.iter().map(|why| format!("- No check could run: {}\n", cut(why, 2 * width)));
    let notes = findings.notes.iter().map(|(subject, fact)| format!("- {subject}: {}\n", cut(fact, 2 * width)));
    let row = |Section { check, outcome, time, .. }: &Section| {
        vec![
            flag_value(*check),
            cut(&outcome.to_string(), width).replace('|', "/"),
            format!("{:.1}", time.as_secs_f64()),
        ]
    };
    let checks = table(&["check", "result", "seconds"], findings.sections.iter().map(row));
    format!("{}\n{checks}", notes.chain(setup_error).collect::<String>())
}

/// Puts `text` on one line, and truncates it to about `bytes`.
fn cut(text: &str, bytes: usize) -> String {
    let kept = text.char_indices().take_while(|(at, _)| *at < bytes);
    let line: String = kept.map(|(_, letter)| if letter.is_control() { ' ' } else { letter }).collect();
    if text.len() > bytes { line + "…" } else { line }
}

fn goal(cells: Cells, size: Size) -> String {
    let here = match cells.ours(&Key::served("decode")).map(|decode| decode.seconds.recip()) {
        _ if cells.0.is_simulated || size != Size::Full => "Only the full size on a real GPU measures it".to_owned(),
        Some(speed) => format!("This GPU gave {speed:.1}, which is {:.0}% of it", 100.0 * speed / GOAL),
        None => "It was not measured".to_owned(),
    };
    let rate = |rate: Option<f64>, unit: f64, name: &str| {
        rate.map_or("not measured".to_owned(), |rate| format!("{} {name}", number(rate / unit)))
    };
    let (bandwidth, peak) = (rate(cells.bandwidth(), 1e9, "GB/s"), rate(cells.peak(), 1e12, "TFLOP/s"));
    format!(
        "- The goal is {GOAL} tokens/s for one stream of Llama-3.1-8B on an H100. {here}. No speed fails the check.\n\
         - Copy bandwidth: {bandwidth}. cuBLAS's peak in bf16: {peak}.\n\n"
    )
}

fn served(cells: Cells) -> String {
    let row = |load: &str| {
        let key = Key::served(load);
        let speed = |by| cells.0.timing(&key, by).map(|token| number(token.seconds.recip()));
        let figures = [speed(SHARDWRIGHT), cells.ours(&key).map(|token| cells.share(token)), speed(PYTORCH)];
        [load.to_owned()].into_iter().chain(figures.map(|figure| figure.unwrap_or(NONE.to_owned()))).collect()
    };
    table(&["served", "tokens/s", "share of the bandwidth", "plain PyTorch"], ["decode", "prefill", "batch"].map(row))
}

fn hard_loads(cells: Cells, workload: &Workload) -> String {
    let row = |title: &str, hard: Key, easy: Key, cell: &dyn Fn(&Key) -> String| {
        let ratio = cells.ours(&hard).zip(cells.ours(&easy)).map(|(hard, easy)| hard.seconds / easy.seconds);
        vec![title.to_owned(), cell(&hard), cell(&easy), ratio.map_or(NONE.to_owned(), |ratio| format!("{ratio:.2}"))]
    };
    let whole = |key: &Key| cells.whole(key);
    let of_ops = workload
        .hard_loads
        .iter()
        .map(|hard_load| row(&hard_load.title, hard_load.hard.key(), hard_load.easy.key(), &whole));
    let top_p = row("A served token with top-p / greedy", Key::served(NUCLEUS), Key::served(GREEDY), &whole);
    let tokens = workload.collective_tokens[1];
    let [wide, narrow, _] = COLLECTIVES.map(|op| Key::collective(tokens, op));
    let sums = row(&format!("All-reduce in f32 / bf16, {tokens} tokens"), wide, narrow, &|key| on_the_bus(cells, key));
    table(&["hard / easy", "hard", "easy", "ratio"], of_ops.chain([top_p, sums]))
}

fn steps(cells: Cells, workload: &Workload) -> String {
    let [bf16, int8, int4] = Format::PROFILED;
    let columns = [(bf16, ATTENTION), (bf16, PRODUCTS), (bf16, LAYER), (int8, LAYER), (int4, LAYER)];
    let rows = workload.steps.iter().map(|step| {
        let figures = columns.map(|(format, op)| cells.whole(&Key::new(workload.shape.with_format(format), step, op)));
        [step.to_string()].into_iter().chain(figures).collect()
    });
    table(&["step", ATTENTION, PRODUCTS, "layer in bf16", "in int8", "in int4"], rows)
}

fn ops(cells: Cells, workload: &Workload) -> String {
    let (model, steps) = (workload.shape.with_format(Format::Bf16), [0, 1].map(|at| workload.steps[at].to_string()));
    let row = |op: &str| {
        [op.to_owned()].into_iter().chain(steps.iter().map(|step| cells.whole(&Key::new(model, step, op)))).collect()
    };
    table(&["op in bf16", &steps[0], &steps[1]], HEADLINE_OPS.map(row))
}

fn collectives(cells: Cells, workload: &Workload) -> String {
    let ops = [&COLLECTIVES[..], &[SEND]].concat();
    let row = |tokens: usize| {
        let figures = ops.iter().map(|op| on_the_bus(cells, &Key::collective(tokens, op)));
        [tokens.to_string()].into_iter().chain(figures).collect()
    };
    table(&[&["NCCL: tokens; µs (bus bandwidth)"], &ops[..]].concat(), workload.collective_tokens.map(row))
}

fn on_the_bus(cells: Cells, key: &Key) -> String {
    cells.ours(key).map_or(NONE.to_owned(), |timing| {
        format!("{} ({} GB/s)", number(timing.seconds * 1e6), number(timing.work.bytes / timing.seconds / 1e9))
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use clap::ValueEnum;

    use super::*;
    use crate::check::Check;
    use crate::figures::{CUBLAS, Timing, Work};

    /// Findings for a GPU that copies 2000 GB/s and computes 500 TFLOP/s.
    fn with_roofline() -> Findings {
        let mut findings = Findings { is_finished: true, ..Findings::default() };
        add(&mut findings, Key::copy(), SHARDWRIGHT, 1.0, [2e12, 0.0]);
        add(&mut findings, Key::peak_product(), SHARDWRIGHT, 1.0, [0.0, 5e14]);
        findings
    }

    fn add(findings: &mut Findings, key: Key, by: &str, seconds: f64, [bytes, flops]: [f64; 2]) {
        findings.timings.push(Timing { key, by: by.to_owned(), seconds, work: Work { bytes, flops } });
    }

    #[test]
    fn compares_each_figure_with_the_goal_the_roofline_and_its_baseline() {
        let (mut findings, hard_loads) = (with_roofline(), Workload::of(Size::Full).hard_loads);
        add(&mut findings, Key::served("decode"), SHARDWRIGHT, 1.0 / 95.0, [16e9, 16e9]);
        add(&mut findings, Key::served("decode"), PYTORCH, 1.0 / 40.0, [0.0; 2]);
        add(&mut findings, hard_loads[0].hard.key(), SHARDWRIGHT, 200e-6, [1e8, 5e10]);
        add(&mut findings, hard_loads[0].hard.key(), PYTORCH, 150e-6, [0.0; 2]);
        add(&mut findings, hard_loads[0].easy.key(), SHARDWRIGHT, 62.5e-6, [1e8, 1e9]);
        let summary = write(Cells(&findings), Size::Full);
        for phrase in [
            "This GPU gave 95.0, which is 50% of it",
            "| decode | 95.0 | 76% | 40.0 |",
            "1×24@32768 | 200 (25%, 250 TF), PyTorch 150 | 62.5 (80%) | 3.20 |",
            "**Verdict: passed.**",
        ] {
            assert!(summary.contains(phrase), "no `{phrase}` in:\n{summary}");
        }
        findings.is_simulated = true;
        assert!(!write(Cells(&findings), Size::Full).contains("This GPU gave"));
    }

    #[test]
    fn fits_its_bounds_with_every_figure_and_every_check_failing_at_length() {
        let (mut findings, workload) = (with_roofline(), Workload::of(Size::Full));
        let mut keys = Vec::from_iter(["decode", "prefill", "batch", GREEDY, NUCLEUS].map(Key::served));
        keys.extend(workload.hard_loads.iter().flat_map(|hard_load| [hard_load.hard.key(), hard_load.easy.key()]));
        keys.extend(
            workload
                .collective_tokens
                .iter()
                .flat_map(|size| COLLECTIVES.into_iter().chain([SEND]).map(|op| Key::collective(*size, op))),
        );
        for (format, step) in workload.steps.iter().flat_map(|step| Format::PROFILED.map(|format| (format, step))) {
            let ops = HEADLINE_OPS.iter().chain(&[PRODUCTS, LAYER]);
            keys.extend(ops.map(|op| Key::new(workload.shape.with_format(format), step, op)));
        }
        for key in keys {
            add(&mut findings, key.clone(), SHARDWRIGHT, 0.123, [1e11, 5e13]);
            add(&mut findings, key.clone(), if key.model == "served" { PYTORCH } else { CUBLAS }, 0.123, [0.0; 2]);
        }
        let long = "a cause × that goes on\n".repeat(5000);
        (0..16).for_each(|note| findings.note(&format!("A long subject {note}"), &*long));
        for &check in Check::value_variants() {
            let (outcome, time) = (Outcome::Failed(long.clone()), Duration::from_secs(150));
            findings.sections.push(Section { check, outcome, time, log: long.clone() });
        }

        let summary = write(Cells(&findings), Size::Full);
        assert!(summary.lines().count() <= 100 && summary.len() < 12_000, "{summary}");
        assert!(!summary.contains("| - |"), "{summary}");
        assert_eq!(summary.matches("| FAILED: a cause × that goes on").count(), Check::value_variants().len());
        assert!(summary.lines().last().unwrap().starts_with("**Verdict: FAILED. Failed: gpu, compile,"));
    }
}
