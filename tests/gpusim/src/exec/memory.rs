//! What a warp can address. Every access of a kernel passes through here, and is checked.

use std::ops::Range;

use super::{Outcome, Register, Registers};
use crate::heap::Heap;
use crate::ptx::Space;
use crate::status::{Error, Status};

const WINDOW_BITS: u32 = 32;
const SHARED_WINDOW: u64 = 0x1000;
const LOCAL_WINDOW: u64 = 0x1100;
const PARAM_WINDOW: u64 = 0x1200;

/// The generic address at which a state space begins.
pub fn window(space: Space) -> u64 {
    match space {
        Space::Generic | Space::Global => 0,
        Space::Shared => SHARED_WINDOW << WINDOW_BITS,
        Space::Local => LOCAL_WINDOW << WINDOW_BITS,
        Space::Param => PARAM_WINDOW << WINDOW_BITS,
    }
}

/// An operand such as `[%rd1+16]`.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
    /// The sum wraps at the width of the base register.
    pub width_mask: u64,
}

/// The memory that one lane is about to touch.
#[derive(Clone, Copy)]
pub struct Place {
    space: Space,
    address: u64,
    lane: usize,
}

impl Address {
    /// Resolves a generic address, and checks the alignment.
    #[inline(always)]
    pub fn of_lane(&self, registers: &Registers, lane: usize, align: usize) -> Outcome<Place> {
        let address = registers[self.base][lane].wrapping_add(self.offset) & self.width_mask;
        let place = match (self.space, address >> WINDOW_BITS) {
            (Space::Generic, SHARED_WINDOW) => Place { space: Space::Shared, address: address as u32 as u64, lane },
            (Space::Generic, LOCAL_WINDOW) => Place { space: Space::Local, address: address as u32 as u64, lane },
            (Space::Generic, PARAM_WINDOW) => Place { space: Space::Param, address: address as u32 as u64, lane },
            (space, _) => Place { space, address, lane },
        };
        if address & (align as u64).wrapping_sub(1) != 0 {
            let cause = format_args!("address {address:#x} is not aligned to {align} bytes");
            return Err(Status::MisalignedAddress.because(cause).in_lane(lane));
        }
        Ok(place)
    }
}

impl Place {
    /// The bytes to touch within a space of `limit` bytes.
    #[inline(always)]
    fn within(self, limit: usize, size: usize) -> Outcome<Range<usize>> {
        let start = self.address as usize;
        let end = start.saturating_add(size);
        if end <= limit { Ok(start..end) } else { Err(self.outside(limit, size).in_lane(self.lane)) }
    }

    #[cold]
    fn outside(self, limit: usize, size: usize) -> Error {
        let space = format!("{:?}", self.space).to_lowercase();
        let cause = format_args!("{size} bytes at {:#x} are outside the {limit} bytes of {space} memory", self.address);
        Status::IllegalAddress.because(cause)
    }
}

pub struct Memory<'a> {
    pub heap: &'a mut Heap,
    pub parameters: &'a [u8],
    pub shared: &'a mut [u8],
    /// `local_size` bytes for each lane.
    pub local: &'a mut [u8],
    pub local_size: usize,
    pub corrupt_stores: bool,
}

impl Memory<'_> {
    #[inline(always)]
    pub fn read(&self, place: Place, size: usize) -> Outcome<&[u8]> {
        let space: &[u8] = match place.space {
            Space::Generic | Space::Global => {
                return self.heap.read(place.address, size).map_err(|error| illegal(error).in_lane(place.lane));
            }
            Space::Shared => self.shared,
            Space::Local => &self.local[place.lane * self.local_size..][..self.local_size],
            Space::Param => self.parameters,
        };
        Ok(&space[place.within(space.len(), size)?])
    }

    #[inline(always)]
    pub fn write(&mut self, place: Place, size: usize) -> Outcome<&mut [u8]> {
        let space: &mut [u8] = match place.space {
            Space::Generic | Space::Global => {
                return self.heap.write(place.address, size).map_err(|error| illegal(error).in_lane(place.lane));
            }
            Space::Shared => self.shared,
            Space::Local => &mut self.local[place.lane * self.local_size..][..self.local_size],
            Space::Param => return Err(Status::IllegalAddress.because("parameters are read-only").in_lane(place.lane)),
        };
        let range = place.within(space.len(), size)?;
        Ok(&mut space[range])
    }

    /// The bits to flip in a stored element: none, unless the GPU is to give wrong results.
    /// They are high in a float's fraction or low in its exponent, so values stay plausible.
    #[inline(always)]
    pub fn corruption(&self, place: Place, element_size: usize) -> u64 {
        match (self.corrupt_stores, place.space, element_size) {
            (true, Space::Generic | Space::Global, 1) => 1,
            (true, Space::Generic | Space::Global, 2) => 1 << 9,
            (true, Space::Generic | Space::Global, _) => 1 << 22,
            _ => 0,
        }
    }
}

fn illegal(error: Error) -> Error {
    Error { status: Status::IllegalAddress, ..error }
}
