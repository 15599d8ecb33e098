//! A block's shared memory. It refuses any access whose result would depend on timing.

mod copies;
mod history;
mod order;

use copies::Copies;
use history::{Hazard, History};
use order::{AccessRecord, HappensBefore};

use super::{Access, Fault, LANES, Mask, Outcome, Payload};
use crate::status::Status;

/// Where an access comes from: a warp, and an instruction.
#[derive(Clone, Copy, Default)]
pub struct Site {
    pub warp: u32,
    pub line: u32,
}

impl Site {
    pub fn thread(self, lane: usize) -> usize {
        self.warp as usize * LANES + lane
    }
}

pub struct Shared {
    bytes: Vec<u8>,
    history: History,
    order: HappensBefore,
    /// By warp.
    copies: Vec<Copies>,
}

impl Shared {
    pub fn new(size: usize, warps: usize) -> Self {
        let copies = (0..warps).map(|_| Copies::default()).collect();
        Self { bytes: vec![0; size], history: History::default(), order: HappensBefore::new(warps), copies }
    }

    pub fn start_block(&mut self) {
        self.history.reset(self.bytes.len());
        self.order = HappensBefore::new(self.copies.len());
        self.copies.fill_with(Copies::default);
    }

    pub fn barrier(&mut self) {
        self.order.barrier();
    }

    pub fn sync_warp(&mut self, site: Site, members: Mask) {
        self.order.sync_warp(site.warp as usize, members);
    }

    /// `readers` gives the lanes that receive what a lane addresses.
    #[inline(always)]
    pub fn load(&mut self, site: Site, access: &Access, readers: fn(usize) -> Mask, payload: &mut Payload) -> Outcome {
        access.check_within(self.bytes.len())?;
        for (lane, offset) in access.places() {
            let touch = self.order.touch(site, readers(lane));
            for (cell, part) in self.history.cells(offset, access.size) {
                cell.read(&self.order, touch).map_err(|hazard| explain(hazard, "reads", offset + part.start, lane))?;
            }
            access.copy(&mut payload[lane], &self.bytes[offset..]);
        }
        Ok(())
    }

    pub fn store(&mut self, site: Site, access: &Access, payload: &Payload) -> Outcome {
        self.write(site, access, payload, false)
    }

    /// The bytes are in place at once, but nothing may touch them before `wait`.
    pub fn start_copy(&mut self, site: Site, access: &Access, payload: &Payload) -> Outcome {
        self.write(site, access, payload, true)?;
        self.copies[site.warp as usize].start(site, access);
        Ok(())
    }

    pub fn commit(&mut self, site: Site, lanes: Mask) {
        self.copies[site.warp as usize].commit(lanes);
    }

    pub fn wait(&mut self, site: Site, lanes: Mask, spared_groups: u64) {
        self.copies[site.warp as usize].wait(lanes, spared_groups, |origin, lane, offset, size| {
            let touch = self.order.touch(origin, 1 << lane);
            self.history.cells(offset, size).for_each(|(cell, _)| cell.land(touch));
        });
    }

    #[inline(always)]
    fn write(&mut self, site: Site, access: &Access, payload: &Payload, is_async: bool) -> Outcome {
        access.check_within(self.bytes.len())?;
        for (lane, offset) in access.places() {
            let (touch, old, new) = (self.order.touch(site, 1 << lane), &mut self.bytes[offset..], &payload[lane]);
            for (cell, part) in self.history.cells(offset, access.size) {
                cell.write(&self.order, touch, is_async, || old[part.clone()] == new[part.clone()])
                    .map_err(|hazard| explain(hazard, "writes", offset + part.start, lane))?;
            }
            access.copy(old, new);
        }
        Ok(())
    }
}

#[cold]
fn explain(hazard: Hazard, verb: &str, offset: usize, lane: usize) -> Box<Fault> {
    let origin = |AccessRecord { site, lanes, .. }| {
        format!("thread {} at PTX line {}", site.thread(lanes.trailing_zeros() as usize), site.line)
    };
    let reason = match hazard {
        Hazard::Unwritten => "which was never written".into(),
        Hazard::InFlight(copy) => format!("before the wait for the `cp.async` of {}", origin(copy)),
        Hazard::AfterWrite(write) => format!("in a race with the write of {}", origin(write)),
        Hazard::AfterRead(read) => format!("in a race with the read of {}", origin(read)),
    };
    Status::LaunchFailed.because(format_args!("it {verb} shared memory at {offset:#x}, {reason}")).in_lane(lane)
}
