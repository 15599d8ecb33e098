//! Each check's log, and the time of every op in every step.

use super::cells::{Cells, NONE, table};
use crate::figures::{CUBLAS, Key, OWN_KERNEL, PYTORCH, SHARDWRIGHT, Timing};

const COLUMNS: [&str; 4] = [SHARDWRIGHT, OWN_KERNEL, CUBLAS, PYTORCH];

pub fn write(cells: Cells) -> String {
    let logged = cells.0.sections.iter().filter(|section| !section.log.is_empty());
    let mut text: String = logged
        .map(|section| format!("## {}\n\n```\n{}\n```\n\n", section.check.title(), section.log.trim_end()))
        .collect();

    let mut steps: Vec<Vec<&Timing>> = Vec::new();
    // The other figures are all in the summary.
    for timing in cells.0.timings.iter().filter(|timing| timing.by == SHARDWRIGHT && timing.key.step.contains('@')) {
        let Key { model, step, op } = &timing.key;
        match steps.iter_mut().find(|ops| (&ops[0].key.model, &ops[0].key.step) == (model, step)) {
            Some(ops) if ops.iter().any(|known| known.key.op == *op) => {}
            Some(ops) => ops.push(timing),
            None => steps.push(vec![timing]),
        }
    }
    for ops in steps {
        let row = |timing: &&Timing| {
            let times = COLUMNS.map(|by| cells.microseconds(&timing.key, by).unwrap_or(NONE.to_owned()));
            [std::slice::from_ref(&timing.key.op), &times[..], &[cells.share(timing)]].concat()
        };
        text += &format!("## {}, {}\n\n", ops[0].key.model, ops[0].key.step);
        text += &table(&[&["µs"], &COLUMNS[..], &["share of the bandwidth"]].concat(), ops.iter().map(row));
    }
    text
}
