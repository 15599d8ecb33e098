//! From an address operand to the bytes that each lane of a warp touches.

use super::{LANES, Mask, Outcome, Register, Registers, Row, each_lane};
use crate::ptx::Space;
use crate::status::Status;

/// The widest access, in bytes.
pub const MAX_ACCESS: usize = 16;

/// What each lane loads or stores. A narrow value takes the first bytes of its lane's array.
pub type Payload = [[u8; MAX_ACCESS]; LANES];

const WINDOW_BITS: u32 = 32;

/// The generic address at which a state space begins.
pub fn window(space: Space) -> u64 {
    match space {
        Space::Generic | Space::Global => 0,
        Space::Shared => 0x1000 << WINDOW_BITS,
        Space::Local => 0x1100 << WINDOW_BITS,
        Space::Param => 0x1200 << WINDOW_BITS,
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

/// One instruction's access: `size` bytes in each of some lanes.
pub struct Access {
    pub space: Space,
    pub lanes: Mask,
    pub addresses: Row,
    pub size: usize,
}

impl Address {
    /// Checks the alignment. `size` is a power of two.
    #[inline(always)]
    pub fn resolve(&self, registers: &Registers, lanes: Mask, size: usize) -> Outcome<Access> {
        let mut addresses = registers[self.base];
        let mut low_bits = 0;
        for address in &mut addresses {
            *address = address.wrapping_add(self.offset) & self.width_mask;
            low_bits |= *address;
        }
        let is_misaligned = |address: u64| address & (size as u64 - 1) != 0;
        if is_misaligned(low_bits)
            && let Some(lane) = each_lane(lanes).find(|&lane| is_misaligned(addresses[lane]))
        {
            let cause = format_args!("address {:#x} is not aligned to {size} bytes", addresses[lane]);
            return Err(Status::MisalignedAddress.because(cause).in_lane(lane));
        }
        Ok(Access { space: self.space, lanes, addresses, size })
    }
}

impl Access {
    /// Splits a generic access by the state space that each lane's address is in.
    pub fn by_space(&self) -> impl Iterator<Item = Self> {
        let mut rest = self.lanes;
        [Space::Shared, Space::Local, Space::Param, Space::Global].into_iter().filter_map(move |space| {
            let start = window(space);
            let inside = |&lane: &usize| space == Space::Global || (self.addresses[lane] ^ start) >> WINDOW_BITS == 0;
            let lanes = each_lane(rest).filter(inside).fold(0, |lanes, lane| lanes | 1 << lane);
            rest &= !lanes;
            let addresses = || self.addresses.map(|address| address.wrapping_sub(start));
            (lanes != 0).then(|| Self { space, lanes, addresses: addresses(), size: self.size })
        })
    }

    /// Each lane, with its address as an index.
    #[inline(always)]
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        each_lane(self.lanes).map(|lane| (lane, self.addresses[lane] as usize))
    }

    /// The lowest address, and the bytes from there to the end of the highest.
    #[inline(always)]
    pub fn hull(&self) -> (u64, usize) {
        let widen = |(low, high): (usize, usize), (_, address)| (low.min(address), high.max(address));
        let (low, high) = self.places().fold((usize::MAX, 0), widen);
        (low as u64, high.saturating_sub(low).saturating_add(self.size))
    }

    /// Checks the access against a space of `limit` bytes.
    #[inline(always)]
    pub fn check_within(&self, limit: usize) -> Outcome {
        let size = self.size;
        let Some((lane, address)) = self.places().find(|(_, address)| address.saturating_add(size) > limit) else {
            return Ok(());
        };
        let space = format!("{:?}", self.space).to_lowercase();
        let cause = format_args!("{size} bytes at {address:#x} are outside the {limit} bytes of {space} memory");
        Err(Status::IllegalAddress.because(cause).in_lane(lane))
    }

    /// Copies one lane's bytes. The usual sizes are spelled out, so that each becomes a single move.
    #[inline(always)]
    pub fn copy(&self, to: &mut [u8], from: &[u8]) {
        match self.size {
            16 => to[..16].copy_from_slice(&from[..16]),
            8 => to[..8].copy_from_slice(&from[..8]),
            4 => to[..4].copy_from_slice(&from[..4]),
            2 => to[..2].copy_from_slice(&from[..2]),
            size => to[..size].copy_from_slice(&from[..size]),
        }
    }
}
