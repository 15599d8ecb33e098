//! Formats timings for tables: the time, the share of the roofline, and the baselines.

use crate::figures::{CUBLAS, Key, PYTORCH, SHARDWRIGHT, Timing};
use crate::findings::Findings;

pub const NONE: &str = "-";

#[derive(Clone, Copy)]
pub struct Cells<'a>(pub &'a Findings);

impl<'a> Cells<'a> {
    pub fn ours(self, key: &Key) -> Option<&'a Timing> {
        self.0.timing(key, SHARDWRIGHT)
    }

    /// In bytes a second.
    pub fn bandwidth(self) -> Option<f64> {
        self.ours(&Key::copy()).map(|copy| copy.work.bytes / copy.seconds)
    }

    /// In floating-point operations a second.
    pub fn peak(self) -> Option<f64> {
        self.ours(&Key::peak_product()).map(|product| product.work.flops / product.seconds)
    }

    pub fn microseconds(self, key: &Key, by: &str) -> Option<String> {
        self.0.timing(key, by).map(|timing| number(timing.seconds * 1e6))
    }

    /// The share of the copy bandwidth that an op reaches. For a compute-bound op, its TFLOP/s follow.
    pub fn share(self, Timing { seconds, work, .. }: &Timing) -> String {
        let Some(bandwidth) = self.bandwidth() else { return format!("{} GB/s", number(work.bytes / seconds / 1e9)) };
        let reading = work.bytes / bandwidth;
        let share = format!("{:.0}%", 100.0 * reading / seconds);
        match self.peak() {
            Some(peak) if work.flops / peak > reading => format!("{share}, {} TF", number(work.flops / seconds / 1e12)),
            _ => share,
        }
    }

    /// Such as `12.3 (81%), cuBLAS 14.0`.
    pub fn whole(self, key: &Key) -> String {
        let ours = self.ours(key).map(|ours| format!("{} ({})", number(ours.seconds * 1e6), self.share(ours)));
        let baselines = [CUBLAS, PYTORCH].map(|by| Some(format!("{by} {}", self.microseconds(key, by)?)));
        let all = Vec::from_iter(ours.into_iter().chain(baselines.into_iter().flatten()));
        if all.is_empty() { NONE.to_owned() } else { all.join(", ") }
    }
}

/// Formats to three significant figures, or as a whole number if that is longer.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

/// A Markdown table. Rows without a figure are dropped, and a table without rows is empty.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = rows.into_iter().filter(|row| row.iter().skip(1).any(|cell| cell != NONE));
    let body: String = rows.map(|row| format!("| {} |\n", row.join(" | "))).collect();
    if body.is_empty() {
        body
    } else {
        format!("| {} |\n|{}\n{body}\n", header.join(" | "), " --- |".repeat(header.len()))
    }
}
