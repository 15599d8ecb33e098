//! Tensor-core instructions.
//!
//! A fragment is made of 8 × 8 tiles, spread over the warp: lane `l` holds row `l / 4` of a tile,
//! columns `2 * (l % 4)` and the next.

use half::{bf16, f16};

use super::decoder::unsupported;
use super::{Decoded, Decoder};
use crate::exec::{Action, LANES, Register, Registers};
use crate::ptx::{Space, Type};
use crate::simd::vectorised;

/// The row and the first column that a lane holds of a tile.
fn held_by(lane: usize) -> (usize, usize) {
    (lane / 4, 2 * (lane % 4))
}

/// `ldmatrix`. Lanes `8 t` to `8 t + 7` give the addresses of the rows of tile `t`.
pub fn load(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["sync", "aligned", "m8n8", "b16"])?;
    let (count, transpose) = (d.choice(&[("x1", 1), ("x2", 2), ("x4", 4)]), d.flag("trans"));
    let (Some(count), space @ (Space::Shared | Space::Generic)) = (count, d.space()) else { return unsupported() };
    let (destinations, address) = (d.destinations(count)?, d.address(space)?);
    Ok(Action::WholeWarp(Box::new(move |registers, memory, lanes| {
        let mut rows = [[0u16; 8]; LANES];
        for (lane, row) in rows[..8 * count].iter_mut().enumerate() {
            *row = bytemuck::pod_read_unaligned(memory.read(address.of_lane(registers, lane, 16)?, 16)?);
        }
        for (&destination, tile) in destinations.iter().zip(rows.as_chunks::<8>().0) {
            let element = |row: usize, column: usize| if transpose { tile[column][row] } else { tile[row][column] };
            let pairs = std::array::from_fn(|lane| {
                let (row, column) = held_by(lane);
                u64::from(element(row, column + 1)) << 16 | u64::from(element(row, column))
            });
            registers.write(destination, lanes, &pairs);
        }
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
        [Type::F32, Type::F16, Type::F16, Type::F32] => product(d, |bits| f16::from_bits(bits).to_f32_const()),
        [Type::F32, Type::Bf16, Type::Bf16, Type::F32] => product(d, |bits| bf16::from_bits(bits).to_f32()),
        _ => unsupported(),
    }
}

fn product(d: &mut Decoder, widen: impl Fn(u16) -> f32 + Send + Sync + 'static) -> Decoded<Action> {
    let (results, a, b, c) = (d.destinations(4)?, d.sources(4)?, d.sources(2)?, d.sources(4)?);
    Ok(Action::WholeWarp(Box::new(move |registers, _, lanes| {
        // A's tiles go down, then across. B's tiles are held transposed.
        let (mut left, mut right) = ([[0.0; 16]; 16], [[0.0; 8]; 16]);
        unpack(registers, &a, &widen, |tile, row, column, value| {
            left[8 * (tile % 2) + row][8 * (tile / 2) + column] = value
        });
        unpack(registers, &b, &widen, |tile, row, column, value| right[8 * tile + column][row] = value);
        let mut sums = [[0.0; 8]; 16];
        for (index, &register) in c.iter().enumerate() {
            for (lane, &bits) in registers[register].iter().enumerate() {
                let (row, column) = accumulator(index, lane);
                sums[row][column] = f32::from_bits(bits as u32);
            }
        }
        accumulate(&mut sums, &left, &right);
        for (index, &register) in results.iter().enumerate() {
            let places: [_; LANES] = std::array::from_fn(|lane| accumulator(index, lane));
            registers.write(register, lanes, &places.map(|(row, column)| sums[row][column].to_bits().into()));
        }
        Ok(())
    })))
}

/// Calls `put` with the tile, row, column and value of every element of a fragment.
fn unpack(
    registers: &Registers,
    tiles: &[Register],
    widen: impl Fn(u16) -> f32,
    mut put: impl FnMut(usize, usize, usize, f32),
) {
    for (tile, &register) in tiles.iter().enumerate() {
        for (lane, &pair) in registers[register].iter().enumerate() {
            let (row, column) = held_by(lane);
            put(tile, row, column, widen(pair as u16));
            put(tile, row, column + 1, widen((pair >> 16) as u16));
        }
    }
}

/// The element of C or D that is in a lane's register `index`. Each holds one f32, so a tile takes two.
fn accumulator(index: usize, lane: usize) -> (usize, usize) {
    let (row, column) = held_by(lane);
    (8 * (index / 2) + row, column + index % 2)
}

fn accumulate(sums: &mut [[f32; 8]; 16], left: &[[f32; 16]; 16], right: &[[f32; 8]; 16]) {
    vectorised(
        #[inline(always)]
        || {
            for (sums, left) in sums.iter_mut().zip(left) {
                for (a, right) in left.iter().zip(right) {
                    *sums = std::array::from_fn(|column| a.mul_add(right[column], sums[column]));
                }
            }
        },
    );
}
