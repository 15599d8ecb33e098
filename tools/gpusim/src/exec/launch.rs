//! One launch: its limits, its grid and its barriers.

use std::array;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::overlap::Overlap;
use super::shared::{Shared, Site};
use super::warp::{Stop, Warp};
use super::{ALL_LANES, Kernel, LANES, Memory, Preset, Registers, Row};
use crate::heap::Heap;
use crate::machine::Traffic;
use crate::status::{Error, Result, Status, require};

const MAX_THREADS: u64 = 1024;
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

/// Fills the local memory that a kernel has not written. It reads as NaN, or as an index that is out of bounds.
const POISON: u8 = 0xff;

thread_local! {
    /// Kept between launches, since allocating it would take longer than a small kernel does.
    static REGISTER_FILE: RefCell<Vec<Row>> = const { RefCell::new(Vec::new()) };
}

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub parameters: Vec<u8>,
    pub corrupt_stores: bool,
    /// A programmatic dependent launch: a GPU may start it before earlier kernels end.
    pub starts_early: bool,
}

impl Launch {
    pub fn check_limits(&self) -> Result {
        let Self { ref kernel, grid, block, .. } = *self;
        let name = &kernel.name;
        let within = |size: [u32; 3], limit: [u32; 3]| (0..3).all(|axis| (1..=limit[axis]).contains(&size[axis]));
        require!(within(grid, MAX_GRID), InvalidValue, "`{name}`: grid {grid:?} is not within 1 and {MAX_GRID:?}");
        require!(within(block, MAX_BLOCK), InvalidValue, "`{name}`: block {block:?} is not within 1 and {MAX_BLOCK:?}");
        let most = kernel.max_block.map_or(MAX_THREADS, volume).min(MAX_THREADS);
        require!(volume(block) <= most, InvalidValue, "`{name}`: block {block:?} has more than {most} threads");
        let required = kernel.required_block.unwrap_or(block);
        require!(block == required, InvalidValue, "`{name}`: block {block:?} is not the required {required:?}");
        let (asked, most) = (self.dynamic_shared, kernel.max_dynamic_shared.load(Ordering::Relaxed));
        require!(asked <= most, InvalidValue, "`{name}`: {asked} bytes of dynamic shared memory exceed its {most}");
        Ok(())
    }

    pub fn run(&self, heap: &mut Heap) -> Result<Traffic> {
        REGISTER_FILE.with_borrow_mut(|file| {
            let rows = self.kernel.register_count;
            let warp_count = self.threads().div_ceil(LANES);
            file.resize(file.len().max(rows * warp_count), [u64::MAX; LANES]);
            let files = file.chunks_mut(rows).take(warp_count);
            let mut warps: Vec<_> = files.map(|rows| Warp::new(&self.kernel.instructions, Registers(rows))).collect();
            for (index, warp) in warps.iter_mut().enumerate() {
                self.preset(warp, index);
            }
            let mut memory = Memory {
                heap,
                parameters: &self.parameters,
                shared: Shared::new(self.kernel.static_shared + self.dynamic_shared, warp_count),
                local: vec![0; self.kernel.local_size * LANES * warp_count],
                local_size: self.kernel.local_size,
                corrupt_stores: self.corrupt_stores,
                overlap: Overlap::new(self.starts_early, warp_count),
                site: Site::default(),
                executed: 0,
                traffic: Traffic::default(),
            };
            for index in 0..volume(self.grid) {
                self.run_block(coordinates(index, self.grid), &mut warps, &mut memory)?;
                memory.traffic.critical_path = memory.traffic.critical_path.max(std::mem::take(&mut memory.executed));
            }
            memory.overlap.finish(&self.kernel.name)?;
            Ok(memory.traffic)
        })
    }

    fn run_block(&self, block: [u32; 3], warps: &mut [Warp], memory: &mut Memory) -> Result {
        memory.shared.start_block();
        memory.overlap.start_block();
        memory.local.fill(POISON);
        for (index, warp) in warps.iter_mut().enumerate() {
            for &(register, preset) in &self.kernel.presets {
                if let Preset::Block(axis) = preset {
                    warp.registers.write(register, ALL_LANES, &[block[axis].into(); LANES]);
                }
            }
            warp.start(ALL_LANES >> LANES.saturating_sub(self.threads() - index * LANES));
        }
        loop {
            let mut barrier = None;
            for (index, warp) in warps.iter_mut().enumerate() {
                memory.site.warp = index as u32;
                warp.run(memory).map_err(|stop| self.explain(stop, block, index))?;
                if let Some((id, at)) = warp.barrier()
                    && *barrier.get_or_insert(id) != id
                {
                    let error = Status::LaunchFailed.because("deadlock: warps wait at barriers with different ids");
                    return Err(self.explain((at, error.in_lane(0)), block, index));
                }
            }
            if barrier.is_none() {
                return Ok(());
            }
            memory.shared.barrier();
            warps.iter_mut().for_each(Warp::pass_barrier);
        }
    }

    /// Fills the read-only registers that are the same in every block.
    fn preset(&self, warp: &mut Warp, index: usize) {
        for &(register, preset) in &self.kernel.presets {
            let row = match preset {
                Preset::Constant(value) => [value; LANES],
                Preset::Thread(axis) => array::from_fn(|lane| self.thread(index, lane)[axis].into()),
                Preset::BlockSize(axis) => [self.block[axis].into(); LANES],
                Preset::GridSize(axis) => [self.grid[axis].into(); LANES],
                Preset::Lane => array::from_fn(|lane| lane as u64),
                Preset::DynamicSharedStart => [self.kernel.static_shared as u64; LANES],
                Preset::Block(_) => continue,
            };
            warp.registers.write(register, ALL_LANES, &row);
        }
    }

    fn explain(&self, (at, fault): Stop, block: [u32; 3], warp: usize) -> Error {
        let (name, instruction, thread) =
            (&self.kernel.name, &self.kernel.instructions[at], self.thread(warp, fault.lane));
        fault.error.status.because(format_args!(
            "kernel `{name}`, block {block:?}, thread {thread:?}, PTX line {} (`{}`): {}",
            instruction.line, instruction.opcode, fault.error.cause
        ))
    }

    fn thread(&self, warp: usize, lane: usize) -> [u32; 3] {
        coordinates((warp * LANES + lane) as u64, self.block)
    }

    fn threads(&self) -> usize {
        volume(self.block) as usize
    }
}

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [width, height, _] = size.map(u64::from);
    [index % width, index / width % height, index / width / height].map(|coordinate| coordinate as u32)
}
