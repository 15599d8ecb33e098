//! Runs a decoded kernel: one block after another, and within a block one warp at a time, from barrier to barrier.

mod access;
mod cost;
mod kernel;
mod launch;
mod memory;
mod overlap;
mod registers;
mod shared;
mod warp;

pub use access::{Access, Address, MAX_ACCESS, Payload, window};
pub use kernel::{Action, Exchange, Instruction, Kernel, MAX_SHARED, Predicate, Preset};
pub use launch::Launch;
pub use memory::Memory;
pub use registers::{ALL_LANES, LANES, Mask, Register, Registers, Row, each_lane};

use crate::status::Error;

/// What one lane of a warp did wrong.
pub struct Fault {
    pub lane: usize,
    pub error: Error,
}

pub type Outcome<T = ()> = Result<T, Box<Fault>>;

impl Error {
    #[cold]
    pub fn in_lane(self, lane: usize) -> Box<Fault> {
        Box::new(Fault { lane, error: self })
    }
}
