//! Who last wrote and read each byte of shared memory, and so whether the next access is a race.

use std::ops::Range;

use super::order::{AccessRecord, HappensBefore};
use crate::exec::{MAX_ACCESS, Mask};

/// The history of some adjacent bytes.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// It has several lanes if they wrote the same value, and none before the first write.
    write: AccessRecord,
    read: AccessRecord,
    /// The write is a `cp.async` for which nobody has waited yet.
    in_flight: bool,
}

pub enum Hazard {
    Unwritten,
    InFlight(AccessRecord),
    AfterWrite(AccessRecord),
    AfterRead(AccessRecord),
}

impl Cell {
    #[inline(always)]
    pub fn read(&mut self, order: &HappensBefore, read: AccessRecord) -> Result<(), Hazard> {
        match self.write.lanes {
            0 => return Err(Hazard::Unwritten),
            _ if self.in_flight => return Err(Hazard::InFlight(self.write)),
            writers if order.unordered(&self.write, &read) == writers => return Err(Hazard::AfterWrite(self.write)),
            _ => {}
        }
        match order.unordered(&self.read, &read) {
            0 => self.read = read,
            others if self.read.site.warp == read.site.warp => self.read.lanes = others | read.lanes,
            // The other warp has already run to the next barrier, so any write before that barrier races with its read.
            _ => {}
        }
        Ok(())
    }

    /// Threads may race to write a value that is the same for all of them.
    #[inline(always)]
    pub fn write(
        &mut self,
        order: &HappensBefore,
        mut write: AccessRecord,
        is_async: bool,
        is_same: impl Fn() -> bool,
    ) -> Result<(), Hazard> {
        if self.in_flight && !(is_async && is_same()) {
            return Err(Hazard::InFlight(self.write));
        }
        let (readers, writers) = (order.unordered(&self.read, &write), order.unordered(&self.write, &write));
        if readers != 0 {
            return Err(Hazard::AfterRead(AccessRecord { lanes: readers, ..self.read }));
        }
        if writers != 0 && !is_same() {
            return Err(Hazard::AfterWrite(AccessRecord { lanes: writers, ..self.write }));
        }
        if self.write.site.warp == write.site.warp {
            write.lanes |= writers;
        }
        *self = Self { write, read: AccessRecord::default(), in_flight: is_async };
        Ok(())
    }

    /// A `cp.async` counts as a write by its thread, at the moment that the thread waits for it.
    #[inline(always)]
    pub fn land(&mut self, write: AccessRecord) {
        let is_joint = !self.in_flight && (self.write.site.warp, self.write.time) == (write.site.warp, write.time);
        let partners: Mask = if is_joint { self.write.lanes } else { 0 };
        (self.write, self.in_flight) = (AccessRecord { lanes: write.lanes | partners, ..write }, false);
    }
}

/// 16 bytes, the widest access. They are tracked in cells, each as large as the narrowest access to them so far.
#[derive(Clone, Copy)]
struct Chunk {
    first_cell: u32,
    cell_bits: u32,
}

#[derive(Default)]
pub struct History {
    chunks: Vec<Chunk>,
    cells: Vec<Cell>,
}

impl History {
    pub fn reset(&mut self, size: usize) {
        let count = size.div_ceil(MAX_ACCESS);
        self.chunks.clear();
        self.chunks.extend((0..count as u32).map(|first_cell| Chunk { first_cell, cell_bits: MAX_ACCESS.ilog2() }));
        self.cells.clear();
        self.cells.resize(count, Cell::default());
    }

    /// The cells of an aligned access, each with the part of the access that it covers.
    #[inline(always)]
    pub fn cells(&mut self, offset: usize, size: usize) -> impl Iterator<Item = (&mut Cell, Range<usize>)> {
        let index = offset / MAX_ACCESS;
        if size >> self.chunks[index].cell_bits == 0 {
            self.split(index, size.ilog2());
        }
        let Chunk { first_cell, cell_bits } = self.chunks[index];
        let cells = &mut self.cells[first_cell as usize + ((offset % MAX_ACCESS) >> cell_bits)..][..size >> cell_bits];
        cells.iter_mut().enumerate().map(move |(part, cell)| (cell, part << cell_bits..(part + 1) << cell_bits))
    }

    fn split(&mut self, index: usize, cell_bits: u32) {
        let finer = Chunk { first_cell: self.cells.len() as u32, cell_bits };
        let coarse = std::mem::replace(&mut self.chunks[index], finer);
        for offset in (0..MAX_ACCESS).step_by(1 << cell_bits) {
            self.cells.push(self.cells[coarse.first_cell as usize + (offset >> coarse.cell_bits)]);
        }
    }
}
