//! Which accesses of a block's threads are known to precede which.
//!
//! Time ticks at each barrier and `bar.warp.sync`. Shuffles and votes order no memory.

use super::Site;
use crate::exec::{ALL_LANES, LANES, Mask, each_lane};

/// Some lanes of one warp touched a place.
#[derive(Clone, Copy, Default)]
pub struct Touch {
    pub site: Site,
    pub lanes: Mask,
    pub time: u32,
}

/// For each lane, the time up to which it has heard from each other lane.
type Heard = [[u32; LANES]; LANES];

#[derive(Clone, Default)]
struct WarpOrder {
    last_sync: u32,
    /// Only once a part of the warp has synchronised without the rest.
    heard: Option<Box<Heard>>,
}

pub struct Order {
    now: u32,
    last_barrier: u32,
    warps: Vec<WarpOrder>,
}

impl Order {
    pub fn new(warps: usize) -> Self {
        Self { now: 1, last_barrier: 1, warps: vec![WarpOrder::default(); warps] }
    }

    pub fn touch(&self, site: Site, lanes: Mask) -> Touch {
        Touch { site, lanes, time: self.now }
    }

    pub fn barrier(&mut self) {
        self.last_barrier = self.tick();
    }

    pub fn sync_warp(&mut self, warp: usize, members: Mask) {
        let now = self.tick();
        let warp = &mut self.warps[warp];
        if members == ALL_LANES {
            *warp = WarpOrder { last_sync: now, heard: None };
            return;
        }
        let heard = warp.heard.get_or_insert_default();
        let latest = |lane: usize| each_lane(members).map(|member| heard[member][lane]).max().unwrap_or(0);
        let pooled = std::array::from_fn(|lane| if members >> lane & 1 == 1 { now } else { latest(lane) });
        each_lane(members).for_each(|member| heard[member] = pooled);
    }

    /// The lanes of `earlier` that some lane of `later` is not known to follow.
    #[inline(always)]
    pub fn unordered(&self, earlier: &Touch, later: &Touch) -> Mask {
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
        let strangers = if later.lanes.is_power_of_two() { earlier.lanes & !later.lanes } else { earlier.lanes };
        warp.heard.as_deref().map_or(strangers, |heard| unheard(heard, strangers, earlier.time, later.lanes))
    }

    fn tick(&mut self) -> u32 {
        self.now = self.now.saturating_add(1);
        self.now
    }
}

#[cold]
fn unheard(heard: &Heard, speakers: Mask, time: u32, listeners: Mask) -> Mask {
    let missed = |&speaker: &usize| each_lane(listeners).any(|listener| heard[listener][speaker] <= time);
    each_lane(speakers).filter(missed).fold(0, |lanes, lane| lanes | 1 << lane)
}
