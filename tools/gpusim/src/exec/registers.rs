//! A warp's registers.

use std::ops::Index;

pub const LANES: usize = 32;

/// A set of lanes.
pub type Mask = u32;
pub const ALL_LANES: Mask = Mask::MAX;

/// One register in every lane. Bits above the register's width are arbitrary: whoever reads it cuts them off.
pub type Row = [u64; LANES];

/// Constants and special registers have rows too, so that every operand is read in the same way.
#[derive(Clone, Copy, PartialEq)]
pub struct Register(pub usize);

pub struct Registers<'a>(pub &'a mut [Row]);

impl Index<Register> for Registers<'_> {
    type Output = Row;

    #[inline(always)]
    fn index(&self, register: Register) -> &Row {
        &self.0[register.0]
    }
}

impl Registers<'_> {
    #[inline(always)]
    pub fn write(&mut self, register: Register, lanes: Mask, values: &Row) {
        let row = &mut self.0[register.0];
        if lanes == ALL_LANES { *row = *values } else { blend(row, lanes, values) }
    }
}

#[inline(never)]
fn blend(row: &mut Row, lanes: Mask, values: &Row) {
    for lane in each_lane(lanes) {
        row[lane] = values[lane];
    }
}

#[inline(always)]
pub fn each_lane(mut lanes: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then_some(lanes.trailing_zeros() as usize % LANES);
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}
