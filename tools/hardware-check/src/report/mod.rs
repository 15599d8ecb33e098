//! The report, in Markdown: a summary of bounded size, and the details.

mod cells;
mod details;
mod summary;

use self::cells::Cells;
use crate::findings::Findings;
use crate::workload::Size;

pub struct Report<'a> {
    cells: Cells<'a>,
    size: Size,
}

impl<'a> Report<'a> {
    pub fn new(findings: &'a Findings, size: Size) -> Self {
        Self { cells: Cells(findings), size }
    }

    pub fn summary(&self) -> String {
        summary::write(self.cells, self.size)
    }

    pub fn details(&self) -> String {
        details::write(self.cells)
    }
}
