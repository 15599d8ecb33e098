//! The case for LoRA.

use crate::Element::{F32, Half};
use crate::check::fixture::Fixture;
use crate::{AddLora, Element, LORA_TILE, LoraHeader, LoraShape, LoraTile, LoraWeights, Op, PANEL, Result};

/// The rank of each slice in each slot, in panels.
const RANKS: [[usize; 3]; 2] = [[1, 0, 2], [2, 1, 1]];

/// A deep layer with few rows, one of odd sizes that fills a tile, and one whose 16-bit output allows vector loads.
pub fn add_lora(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (few, deep, wide) = (2 + fixture.size(3), 1024 + 8 * fixture.size(20), 256 + 4 * fixture.size(8));
    let decode = add(fixture, few, deep, [wide, 0, 0, 0], F32)?;
    let (many, shallow) = (2 * LORA_TILE + fixture.size(6), fixture.size(70) | 1);
    let widths = [4 * fixture.size(20), fixture.size(20), fixture.size(20), 0];
    let half = fixture.device.activation_dtype();
    Ok([decode, add(fixture, many, shallow, widths, half)?, add(fixture, few, 32, [8, 68, 0, 0], half)?].concat())
}

fn add(fixture: &mut Fixture, rows: usize, depth: usize, widths: [usize; 4], element: Element) -> Result<Vec<f32>> {
    let shape = LoraShape { max_rank: 2 * PANEL, in_features: depth, widths };
    let slots = fixture.place(RANKS.len(), shape.slot_elements(), Half(fixture.device.dtype()))?;
    let weights = LoraWeights { slots, shape };
    for (slot, slice) in (0..RANKS.len()).flat_map(|slot| (0..shape.slices()).map(move |slice| (slot, slice))) {
        // This keeps the outputs near one, where the tolerance is meant to apply.
        let (rank, scaling) = (RANKS[slot][slice] * PANEL, (1 + slot) as f32 / (4.0 * depth as f32).sqrt());
        let header = LoraHeader { rank: rank as u32, scaling };
        fixture.device.write(weights.header(slot, slice), bytemuck::bytes_of(&header))?;
        for matrix in weights.matrices(slot, slice, rank).into_iter().filter(|_| rank > 0) {
            fixture.fill(matrix, 1.0)?;
            fixture.device.run(Op::Pack(matrix))?;
        }
    }
    // The first row has no adapter, and most have the first.
    let slot_of = |row: usize| (row > 0).then_some(u32::from(row % 3 == 2));
    let tiles = fixture.records(&LoraTile::list((0..rows).map(slot_of), LoraTile::most(rows, RANKS.len())))?;
    let (input, shrunk) =
        (fixture.activations(rows, depth)?, fixture.tensor(2 * rows, shape.slices() * 2 * PANEL, F32)?);
    let output = fixture.tensor(rows, widths.iter().sum(), element)?;
    fixture.result(Op::AddLora(AddLora { input, weights, tiles, shrunk, output }), &[output])
}
