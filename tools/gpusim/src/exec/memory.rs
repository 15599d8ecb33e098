//! What a warp can address. Every access of a kernel passes through here, and is checked and counted.

use super::overlap::Overlap;
use super::shared::{Shared, Site};
use super::{ALL_LANES, Access, Outcome, Payload, cost};
use crate::heap::Heap;
use crate::machine::Traffic;
use crate::ptx::Space;
use crate::status::{Error, Status};

pub struct Memory<'a> {
    pub heap: &'a mut Heap,
    pub parameters: &'a [u8],
    pub shared: Shared,
    /// `local_size` bytes for each thread of the block.
    pub local: Vec<u8>,
    pub local_size: usize,
    pub corrupt_stores: bool,
    pub overlap: Overlap,
    /// The instruction that is running.
    pub site: Site,
    /// The warp instructions that the block has executed.
    pub executed: u64,
    pub traffic: Traffic,
}

impl Memory<'_> {
    pub fn load(&mut self, access: &Access, payload: &mut Payload) -> Outcome {
        match access.space {
            Space::Generic => return access.by_space().try_for_each(|part| self.load(&part, payload)),
            Space::Global => {
                self.overlap.check(self.site, access.lanes)?;
                self.load_global(access, payload)?;
            }
            Space::Shared => {
                self.shared.load(self.site, access, |lane| 1 << lane, payload)?;
                self.traffic.bank_conflicts += cost::bank_conflicts(access);
            }
            Space::Local => {
                access.check_within(self.local_size)?;
                access.places().for_each(|(lane, at)| access.copy(&mut payload[lane], &self.frame(lane)[at..]));
            }
            Space::Param => {
                access.check_within(self.parameters.len())?;
                access.places().for_each(|(lane, at)| access.copy(&mut payload[lane], &self.parameters[at..]));
            }
        }
        Ok(())
    }

    /// Loads the rows of `ldmatrix`, each of which the whole warp reads.
    pub fn load_rows(&mut self, access: &Access, payload: &mut Payload) -> Outcome {
        match access.space {
            Space::Generic => access.by_space().try_for_each(|part| self.load_rows(&part, payload)),
            Space::Shared => {
                self.shared.load(self.site, access, |_| ALL_LANES, payload)?;
                self.traffic.bank_conflicts += cost::bank_conflicts(access);
                Ok(())
            }
            _ => refuse(access, "the row is not in shared memory"),
        }
    }

    pub fn store(&mut self, access: &Access, element_size: usize, payload: &Payload) -> Outcome {
        match access.space {
            Space::Generic => return access.by_space().try_for_each(|part| self.store(&part, element_size, payload)),
            Space::Global if self.corrupt_stores => self.store_global(access, &corrupt(*payload, element_size))?,
            Space::Global => self.store_global(access, payload)?,
            Space::Shared => {
                self.shared.store(self.site, access, payload)?;
                self.traffic.bank_conflicts += cost::bank_conflicts(access);
            }
            Space::Local => {
                access.check_within(self.local_size)?;
                access.places().for_each(|(lane, at)| access.copy(&mut self.frame(lane)[at..], &payload[lane]));
            }
            Space::Param => return refuse(access, "parameters are read-only"),
        }
        Ok(())
    }

    /// The shared side of `cp.async`.
    pub fn store_async(&mut self, access: &Access, payload: &Payload) -> Outcome {
        self.shared.start_copy(self.site, access, payload)?;
        self.traffic.bank_conflicts += cost::bank_conflicts(access);
        Ok(())
    }

    /// A load that skips the check for launch overlap, as `ld.global.nc` may: it is for data that no kernel writes.
    pub fn load_global(&mut self, access: &Access, payload: &mut Payload) -> Outcome {
        // One look-up usually serves the whole warp.
        let (start, length) = access.hull();
        if let Some(hull) = self.heap.written(start, length) {
            access.places().for_each(|(lane, at)| access.copy(&mut payload[lane], &hull[at - start as usize..]));
        } else {
            for (lane, at) in access.places() {
                let bytes = self.heap.read(at as u64, access.size).map_err(|error| illegal(error).in_lane(lane))?;
                access.copy(&mut payload[lane], bytes);
            }
        }
        self.traffic.read_bytes += self.request(access);
        Ok(())
    }

    fn store_global(&mut self, access: &Access, payload: &Payload) -> Outcome {
        self.overlap.check(self.site, access.lanes)?;
        let (start, length) = access.hull();
        if self.heap.written(start, length).is_some()
            && let Ok(hull) = self.heap.write(start, length)
        {
            access.places().for_each(|(lane, at)| access.copy(&mut hull[at - start as usize..], &payload[lane]));
        } else {
            for (lane, at) in access.places() {
                let bytes = self.heap.write(at as u64, access.size).map_err(|error| illegal(error).in_lane(lane))?;
                access.copy(bytes, &payload[lane]);
            }
        }
        self.traffic.write_bytes += self.request(access);
        Ok(())
    }

    /// Counts a global access if it is uncoalesced, and gives its bytes.
    fn request(&mut self, access: &Access) -> u64 {
        let (bytes, is_scattered) = cost::global_request(access);
        self.traffic.uncoalesced_accesses += u64::from(is_scattered);
        bytes
    }

    fn frame(&mut self, lane: usize) -> &mut [u8] {
        &mut self.local[self.site.thread(lane) * self.local_size..][..self.local_size]
    }
}

/// Flips a bit of each element. It is high in a float's fraction or low in its exponent, so values stay plausible.
fn corrupt(mut payload: Payload, element_size: usize) -> Payload {
    let bit = match element_size {
        1 => 0,
        2 => 9,
        _ => 22,
    };
    payload.as_flattened_mut().chunks_mut(element_size).for_each(|element| element[bit / 8] ^= 1 << (bit % 8));
    payload
}

fn refuse(access: &Access, cause: &str) -> Outcome {
    Err(Status::IllegalAddress.because(cause).in_lane(access.lanes.trailing_zeros() as usize))
}

fn illegal(error: Error) -> Error {
    Error { status: Status::IllegalAddress, ..error }
}
