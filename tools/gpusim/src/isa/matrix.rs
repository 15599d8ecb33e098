//! Tensor-core instructions.
//!
//! A fragment is made of 8 × 8 tiles, spread over the warp: lane `l` holds row `l / 4` of a tile,
//! columns `2 * (l % 4)` and the next. So the lanes, in order, hold the tile row by row.

use super::error::unsupported;
use super::{Decoded, Decoder};
use crate::exec::{ALL_LANES, Action, LANES, Payload, Register, Registers, Row};
use crate::gemm::Element;
use crate::ptx::{Space, Type};
use crate::simd::vectorised;

type Tile<T> = [[T; 8]; 8];

/// `ldmatrix`. Lanes `8 t` to `8 t + 7` give the addresses of the rows of tile `t`.
pub fn load(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["sync", "aligned", "m8n8", "b16"])?;
    let (count, transpose) = (d.choice(&[("x1", 1), ("x2", 2), ("x4", 4)]), d.flag("trans"));
    let (Some(count), space @ (Space::Shared | Space::Generic)) = (count, d.space()) else { return unsupported() };
    let (destinations, address) = (d.destinations(count)?, d.address(space)?);
    Ok(Action::WholeWarp(Box::new(move |registers, memory, lanes| {
        let mut rows = Payload::default();
        memory.load_rows(&address.resolve(registers, ALL_LANES >> (LANES - 8 * count), 16)?, &mut rows)?;
        vectorised(
            #[inline(always)]
            || {
                for (&destination, &tile) in destinations.iter().zip(rows.as_chunks::<8>().0) {
                    let tile: Tile<u16> = bytemuck::cast(tile);
                    let tile = if transpose { transposed(&tile) } else { tile };
                    registers.write(destination, lanes, &to_row(bytemuck::cast(tile)));
                }
            },
        );
        Ok(())
    })))
}

/// `mma`: D (16 × 8) = A (16 × 16) · B (16 × 8) + C.
pub fn multiply(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["sync", "aligned", "m16n8k16"])?;
    let (Some("row"), Some("col")) = (d.one_of(&["row", "col"]), d.one_of(&["row", "col"])) else {
        return unsupported();
    };
    match [d.ty()?, d.ty()?, d.ty()?, d.ty()?] {
        [Type::F32, Type::F16, Type::F16, Type::F32] => product(d, Element::F16),
        [Type::F32, Type::Bf16, Type::Bf16, Type::F32] => product(d, Element::Bf16),
        _ => unsupported(),
    }
}

fn product(d: &mut Decoder, element: Element) -> Decoded<Action> {
    let (results, a, b, c) = (d.destinations(4)?, d.sources(4)?, d.sources(2)?, d.sources(4)?);
    Ok(Action::WholeWarp(Box::new(move |registers, memory, _| {
        memory.traffic.mma_instructions += 1;
        vectorised(
            #[inline(always)]
            || {
                // A's tiles go down, then across. B's tiles are held transposed.
                let mut sums = [read_sums(registers, &c[..2]), read_sums(registers, &c[2..])];
                for (a, &b) in a.chunks(2).zip(&b) {
                    let right = transposed(&widen(element, &registers[b]));
                    for (sums, &a) in sums.iter_mut().zip(a) {
                        accumulate(sums, &widen(element, &registers[a]), &right);
                    }
                }
                for (sums, pair) in sums.iter().zip(results.chunks(2)) {
                    write_sums(registers, pair, sums);
                }
            },
        );
        Ok(())
    })))
}

#[inline(always)]
fn accumulate(sums: &mut Tile<f32>, left: &Tile<f32>, right: &Tile<f32>) {
    for (sums, left) in sums.iter_mut().zip(left) {
        // Hidden from the optimiser, which would otherwise vectorise across rows, with a shuffle for each value.
        let mut row = *std::hint::black_box(&*sums);
        for (a, right) in left.iter().zip(right) {
            for column in 0..8 {
                row[column] = a.mul_add(right[column], row[column]);
            }
        }
        *sums = row;
    }
}

#[inline(always)]
fn widen(element: Element, row: &Row) -> Tile<f32> {
    let (mut pairs, mut tile) = ([0u32; LANES], Tile::default());
    for (pair, &bits) in pairs.iter_mut().zip(row) {
        *pair = bits as u32;
    }
    element.widen(bytemuck::cast_slice(&pairs), tile.as_flattened_mut());
    tile
}

/// A register holds one f32, so a tile of C or D takes two: one for its even columns, and one for its odd ones.
#[inline(always)]
fn read_sums(registers: &Registers, pair: &[Register]) -> Tile<f32> {
    let (mut both, odd) = (registers[pair[0]], &registers[pair[1]]);
    for (both, odd) in both.iter_mut().zip(odd) {
        *both = odd << 32 | *both & u64::from(u32::MAX);
    }
    bytemuck::cast(both)
}

#[inline(always)]
fn write_sums(registers: &mut Registers, pair: &[Register], sums: &Tile<f32>) {
    let mut both: Row = bytemuck::cast(*sums);
    registers.write(pair[0], ALL_LANES, &both);
    both.iter_mut().for_each(|both| *both >>= 32);
    registers.write(pair[1], ALL_LANES, &both);
}

#[inline(always)]
fn to_row(words: [u32; LANES]) -> Row {
    let mut row = [0; LANES];
    for (value, word) in row.iter_mut().zip(words) {
        *value = word.into();
    }
    row
}

#[inline(always)]
fn transposed<T: Copy>(tile: &Tile<T>) -> Tile<T> {
    let mut result = *tile;
    for (row, values) in tile.iter().enumerate() {
        for (column, &value) in values.iter().enumerate() {
            result[column][row] = value;
        }
    }
    result
}
