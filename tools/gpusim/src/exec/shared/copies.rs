//! A warp's `cp.async` copies that nobody has waited for. Each lane counts its own groups.

use super::Site;
use crate::exec::{Access, LANES, Mask, each_lane};

struct Copy {
    site: Site,
    lanes: Mask,
    size: usize,
    offsets: [u32; LANES],
    groups: [u64; LANES],
}

#[derive(Default)]
pub struct Copies {
    pending: Vec<Copy>,
    committed: [u64; LANES],
}

impl Copies {
    pub fn start(&mut self, site: Site, access: &Access) {
        let offsets = access.addresses.map(|address| address as u32);
        self.pending.push(Copy { site, lanes: access.lanes, size: access.size, offsets, groups: self.committed });
    }

    pub fn commit(&mut self, lanes: Mask) {
        each_lane(lanes).for_each(|lane| self.committed[lane] += 1);
    }

    /// Completes all but the newest `spared` groups, and calls `land` with each copy's site, lane, offset and size.
    #[inline(always)]
    pub fn wait(&mut self, lanes: Mask, spared: u64, mut land: impl FnMut(Site, usize, usize, usize)) {
        self.pending.retain_mut(|copy| {
            for lane in each_lane(copy.lanes & lanes) {
                if self.committed[lane] - copy.groups[lane] > spared {
                    land(copy.site, lane, copy.offsets[lane] as usize, copy.size);
                    copy.lanes &= !(1 << lane);
                }
            }
            copy.lanes != 0
        });
    }
}
