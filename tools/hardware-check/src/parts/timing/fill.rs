//! Fills tensors with random values. Zeros would time too fast: they draw less power, so the GPU clocks higher.

use anyhow::Result;
use shardwright_kernels::cuda::{Cuda, FP8_BLOCK};
use shardwright_kernels::{Device, Element, Encoding, Packer, Packing, Region, ScaleAndZero, fp8};
use shardwright_planner::layout::Matrix;

use crate::model::Format;
use crate::workload::Size;

const LARGEST: f32 = 1.0 / 32.0;
/// Quantised rows repeat after this many. It is a multiple of both the panel's and the FP8 block's rows.
const PACKED_ROWS: usize = 3 * FP8_BLOCK;

pub struct Filler {
    values: Vec<f32>,
    /// A cache of the results of `packed`, by number of columns and packing.
    panels: Vec<((usize, Packing), Vec<u8>)>,
}

impl Filler {
    pub fn new(size: Size) -> Self {
        // Primes, so that no two rows are equal.
        let (count, mut random) = (if size == Size::Full { 1_000_003 } else { 20_011 }, fastrand::Rng::with_seed(1));
        Self { values: (0..count).map(|_| (2.0 * random.f32() - 1.0) * LARGEST).collect(), panels: Vec::new() }
    }

    pub fn floats(&self, cuda: &mut Cuda, region: Region, element: Element) -> Result<()> {
        let count = self.values.len().min(region.bytes as usize / element.bytes());
        repeat(cuda, region, &element.encode(&self.values[..count]))
    }

    pub fn weights(&mut self, cuda: &mut Cuda, matrix: Matrix, format: Format) -> Result<()> {
        let Some(packing) = matrix.tensor.packing else {
            return self.floats(cuda, matrix.region(), matrix.tensor.element);
        };
        let kind = (matrix.tensor.columns, packing);
        if !self.panels.iter().any(|(made, _)| *made == kind) {
            self.panels.push((kind, self.packed(matrix.tensor.columns, packing, format)));
        }
        let mut panels = self.panels.iter().filter(|(made, _)| *made == kind);
        panels.try_for_each(|(_, bytes)| repeat(cuda, matrix.region(), bytes))
    }

    /// FP8 scales vary wherever the format allows, so that tuning an FP8 product detects a misplaced scale.
    fn packed(&self, columns: usize, packing: Packing, format: Format) -> Vec<u8> {
        let (mut packer, mut values) = (Packer::new(packing), self.values.iter().copied().cycle());
        for row in 0..PACKED_ROWS {
            let values = Vec::from_iter(values.by_ref().take(columns));
            if packing.encoding != Encoding::Fp8 {
                packer.quantize(&values);
                continue;
            }
            let scale = |group: usize| {
                let which = if format == Format::Fp8ByBlock { row / FP8_BLOCK + group } else { row };
                ScaleAndZero::new(LARGEST / fp8::LARGEST * (1 + which % 3) as f32, 0)
            };
            let codes = Vec::from_iter(values.iter().map(|value| fp8::narrow(value / LARGEST * fp8::LARGEST)));
            packer.push(&codes, &Vec::from_iter((0..columns / packing.group as usize).map(scale)));
        }
        packer.bytes().to_vec()
    }
}

fn repeat(cuda: &mut Cuda, region: Region, bytes: &[u8]) -> Result<()> {
    for offset in (region.offset..region.end()).step_by(bytes.len().max(1)) {
        cuda.write(offset, &bytes[..bytes.len().min((region.end() - offset) as usize)])?;
    }
    Ok(())
}
