//! The rules for a kernel that may start before those ahead of it have ended.
//!
//! Kernels never overlap here, so what would be a race on a GPU is refused outright.

use super::shared::Site;
use super::{ALL_LANES, Mask, Outcome};
use crate::status::{Result, Status, require};

pub struct Overlap {
    starts_early: bool,
    /// For each warp of the block, the lanes that have yet to pass `griddepcontrol.wait`.
    early: Vec<Mask>,
    any_has_waited: bool,
}

impl Overlap {
    pub fn new(starts_early: bool, warps: usize) -> Self {
        Self { starts_early, early: vec![0; warps], any_has_waited: false }
    }

    pub fn start_block(&mut self) {
        self.early.fill(if self.starts_early { ALL_LANES } else { 0 });
    }

    pub fn wait(&mut self, site: Site, lanes: Mask) {
        self.early[site.warp as usize] &= !lanes;
        self.any_has_waited = true;
    }

    /// For an access to global memory that other kernels may be using.
    pub fn check(&self, site: Site, lanes: Mask) -> Outcome {
        match self.early[site.warp as usize] & lanes {
            0 => Ok(()),
            early => Err(Status::LaunchFailed
                .because("it touches global memory before `griddepcontrol.wait`, in a race with earlier kernels")
                .in_lane(early.trailing_zeros() as usize)),
        }
    }

    pub fn finish(&self, kernel: &str) -> Result {
        let is_ordered = self.any_has_waited || !self.starts_early;
        require!(is_ordered, LaunchFailed, "`{kernel}` never waits, so later kernels may overtake earlier ones");
        Ok(())
    }
}
