//! The cost of a warp's memory access: sectors in global memory, and bank conflicts in shared memory.

use super::{Access, LANES, Mask, each_lane};

const SECTOR_BYTES: u64 = 32;
const BANK_BYTES: usize = 4;
/// What the 32 banks of shared memory serve in one wavefront.
const WAVEFRONT_BYTES: usize = 128;

/// The distinct bytes of a global access, and whether they are scattered over more sectors than they need.
#[inline(always)]
pub fn global_request(access: &Access) -> (u64, bool) {
    let mut addresses = access.addresses;
    for (slot, lane) in each_lane(access.lanes).enumerate() {
        addresses[slot] = addresses[lane];
    }
    let addresses = &mut addresses[..access.lanes.count_ones() as usize];
    if !addresses.is_sorted() {
        addresses.sort_unstable();
    }
    // Accesses are aligned, so two either coincide or do not overlap, and none straddles sectors.
    let (mut places, mut sectors) = (1, 1);
    for pair in addresses.windows(2) {
        places += u64::from(pair[0] != pair[1]);
        sectors += u64::from(pair[0] / SECTOR_BYTES != pair[1] / SECTOR_BYTES);
    }
    let bytes = places * access.size as u64;
    (bytes, sectors > bytes.div_ceil(SECTOR_BYTES) + 1)
}

/// The wavefronts that a shared access takes beyond one for each phase.
/// A phase is the whole warp, or for 8 and 16 bytes a half and a quarter of it. Lanes on the same word do not conflict.
#[inline(always)]
pub fn bank_conflicts(access: &Access) -> u64 {
    let unit_bits = access.size.max(BANK_BYTES).ilog2();
    let phase_lanes = WAVEFRONT_BYTES >> unit_bits;
    let unit = |lane: usize| access.addresses[lane] as usize >> unit_bits;
    let bank = |lane: usize| unit(lane) & (phase_lanes - 1);
    let mut conflicts = 0;
    for first in (0..LANES).step_by(phase_lanes) {
        let phase = access.lanes & Mask::MAX >> (LANES - phase_lanes) << first;
        let banks = each_lane(phase).fold(0u32, |banks, lane| banks | 1 << bank(lane));
        if banks.count_ones() == phase.count_ones() {
            continue;
        }
        let (mut lanes_of_bank, mut turns) = ([0 as Mask; LANES], 1);
        for lane in each_lane(phase) {
            let rivals = &mut lanes_of_bank[bank(lane)];
            if each_lane(*rivals).all(|rival| unit(rival) != unit(lane)) {
                *rivals |= 1 << lane;
                turns = turns.max(rivals.count_ones());
            }
        }
        conflicts += u64::from(turns - 1);
    }
    conflicts
}
