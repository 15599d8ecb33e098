//! The happens-before order of the accesses of a block's threads.
//!
//! Time ticks at each barrier and `bar.warp.sync`. Shuffles and votes order no memory.

use super::Site;
use crate::exec::{ALL_LANES, LANES, Mask, each_lane};

/// An access to shared memory by some lanes of one warp.
#[derive(Clone, Copy, Default)]
pub struct AccessRecord {
    pub site: Site,
    pub lanes: Mask,
    pub time: u32,
}

/// A vector clock for each lane: `[a][b]` is the time before which the accesses of lane `b` precede those of lane `a`.
type VectorClocks = [[u32; LANES]; LANES];

#[derive(Clone, Default)]
struct WarpClocks {
    last_sync: u32,
    /// Kept only after some lanes have synchronised without the rest of the warp.
    clocks: Option<Box<VectorClocks>>,
}

pub struct HappensBefore {
    now: u32,
    last_barrier: u32,
    warps: Vec<WarpClocks>,
}

impl HappensBefore {
    pub fn new(warps: usize) -> Self {
        Self { now: 1, last_barrier: 1, warps: vec![WarpClocks::default(); warps] }
    }

    pub fn touch(&self, site: Site, lanes: Mask) -> AccessRecord {
        AccessRecord { site, lanes, time: self.now }
    }

    pub fn barrier(&mut self) {
        self.last_barrier = self.tick();
    }

    pub fn sync_warp(&mut self, warp: usize, members: Mask) {
        let now = self.tick();
        let warp = &mut self.warps[warp];
        if members == ALL_LANES {
            *warp = WarpClocks { last_sync: now, clocks: None };
            return;
        }
        let clocks = warp.clocks.get_or_insert_default();
        let latest = |lane: usize| each_lane(members).map(|member| clocks[member][lane]).max().unwrap_or(0);
        let merged = std::array::from_fn(|lane| if members >> lane & 1 == 1 { now } else { latest(lane) });
        each_lane(members).for_each(|member| clocks[member] = merged);
    }

    /// The lanes of `earlier` whose access does not happen before that of every lane of `later`.
    #[inline(always)]
    pub fn unordered(&self, earlier: &AccessRecord, later: &AccessRecord) -> Mask {
        if earlier.time < self.last_barrier {
            return 0;
        }
        if earlier.site.warp != later.site.warp {
            return earlier.lanes;
        }
        let warp = &self.warps[later.site.warp as usize];
        if earlier.time < warp.last_sync {
            return 0;
        }
        let others = if later.lanes.is_power_of_two() { earlier.lanes & !later.lanes } else { earlier.lanes };
        warp.clocks.as_deref().map_or(others, |clocks| unordered_by_clocks(clocks, others, earlier.time, later.lanes))
    }

    fn tick(&mut self) -> u32 {
        self.now = self.now.saturating_add(1);
        self.now
    }
}

#[cold]
fn unordered_by_clocks(clocks: &VectorClocks, earlier: Mask, time: u32, later: Mask) -> Mask {
    let missed = |&earlier_lane: &usize| each_lane(later).any(|later_lane| clocks[later_lane][earlier_lane] <= time);
    each_lane(earlier).filter(missed).fold(0, |lanes, lane| lanes | 1 << lane)
}
