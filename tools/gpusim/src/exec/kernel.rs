//! A kernel, decoded and ready to run.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use super::{Mask, Memory, Outcome, Register, Registers, Row};
use crate::simd::vectorised;

/// The shared memory that a block may have without opting in to more.
pub const MAX_SHARED: usize = 48 * 1024;

pub struct Kernel {
    pub name: String,
    /// Where each argument lies in the parameter space.
    pub parameters: Vec<Range<usize>>,
    pub max_block: Option<[u32; 3]>,
    pub required_block: Option<[u32; 3]>,
    /// Where the dynamic shared memory begins.
    pub static_shared: usize,
    /// What a launch may ask for. `cuFuncSetAttribute` changes it.
    pub max_dynamic_shared: AtomicUsize,
    pub local_size: usize,
    pub register_count: usize,
    pub presets: Vec<(Register, Preset)>,
    pub instructions: Vec<Instruction>,
}

/// What a read-only register holds. The numbers are axes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    DynamicSharedStart,
}

pub struct Instruction {
    pub guard: Option<Predicate>,
    pub action: Action,
    pub line: usize,
    pub opcode: String,
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub register: Register,
    pub negated: bool,
}

impl Predicate {
    pub fn holds_in(self, row: &Row) -> Mask {
        let set = vectorised(
            #[inline(always)]
            || row.iter().zip(0..32).fold(0, |set, (value, lane)| set | (value & 1) << lane) as Mask,
        );
        if self.negated { !set } else { set }
    }
}

type Compute = dyn Fn(&mut Registers, Mask) + Send + Sync;
type AccessRecord = dyn Fn(&mut Registers, &mut Memory, Mask) -> Outcome + Send + Sync;
type Receive = dyn Fn(&mut Registers, Mask, &Row, Mask) + Send + Sync;

pub enum Action {
    /// Works on registers alone, and cannot fail.
    Compute(Box<Compute>),
    Access(Box<AccessRecord>),
    /// Needs all 32 lanes at this very instruction.
    WholeWarp(Box<AccessRecord>),
    Exchange(Exchange),
    /// With `aligned`, a warp's lanes must all wait at the same instruction.
    Barrier {
        id: u64,
        aligned: bool,
    },
    Branch(usize),
    Exit,
}

/// A shuffle, a vote or a warp barrier. Each lane waits for those in its member mask, which may be at another
/// instruction with the same opcode.
pub struct Exchange {
    pub members: Register,
    /// The value that each lane offers to the others.
    pub offer: Register,
    /// Completes it for some lanes, given the offers and the lanes that made one.
    pub receive: Box<Receive>,
    /// Whether the members then see each other's earlier accesses to memory.
    pub orders_memory: bool,
}

impl Action {
    pub fn compute(work: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Self {
        Self::Compute(Box::new(work))
    }

    pub fn access(work: impl Fn(&mut Registers, &mut Memory, Mask) -> Outcome + Send + Sync + 'static) -> Self {
        Self::Access(Box::new(work))
    }
}

impl Exchange {
    pub fn new(
        members: Register,
        offer: Register,
        receive: impl Fn(&mut Registers, Mask, &Row, Mask) + Send + Sync + 'static,
    ) -> Self {
        Self { members, offer, receive: Box::new(receive), orders_memory: false }
    }
}
