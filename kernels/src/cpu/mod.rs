//! The CPU back end. Weights and the KV cache stay in their narrow formats, and are widened in registers.

mod attention;
mod experts;
mod logits;
mod math;
mod matmul;
mod packed;
mod pool;
mod rowwise;
mod simd;
mod tile;
mod words;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::marker::PhantomData;
use std::rc::Rc;

use half::{bf16, f16};
use memmap2::{MmapMut, MmapOptions};
use shardwright_ops::{Bytes, Dtype, Region};

use self::pool::Pool;
use self::simd::{Fp8, Half, Isa, Portable};
use crate::span_within;
use crate::{Communicator, Device, Element, Error, Op, Precision, Result, Tensor, single_rank};

pub struct Cpu {
    precision: Precision,
    instructions: Instructions,
    pool: Pool,
    /// Anonymous pages cost nothing until they are written, so an unused cache is free.
    arena: MmapMut,
    communicator: Rc<dyn Communicator>,
}

#[derive(Clone, Copy)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
}

impl Instructions {
    /// Those of this processor, best last.
    fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let vectors = [simd::Avx2::detect().map(Self::Avx2), simd::Avx512::detect().map(Self::Avx512)];
        #[cfg(not(target_arch = "x86_64"))]
        let vectors = [None];
        [Self::Portable].into_iter().chain(vectors.into_iter().flatten()).collect()
    }
}

impl Cpu {
    /// A rank that uses the best instructions of this processor.
    pub fn new(precision: impl Into<Precision>, threads: usize, communicator: Box<dyn Communicator>) -> Result<Self> {
        Self::with(
            precision.into(),
            Instructions::available().pop().unwrap_or(Instructions::Portable),
            threads,
            communicator,
        )
    }

    /// One thread and no vector instructions: what every other device is checked against.
    pub fn reference(precision: impl Into<Precision>) -> Result<Self> {
        Self::with(precision.into(), Instructions::Portable, 1, single_rank())
    }

    /// One for each set of instructions that this processor has, so that tests reach them all.
    pub fn of_each_kind(precision: Precision, threads: usize) -> Result<Vec<Self>> {
        let alone = |instructions| Self::with(precision, instructions, threads, single_rank());
        Instructions::available().into_iter().map(alone).collect()
    }

    fn with(
        precision: Precision,
        instructions: Instructions,
        threads: usize,
        communicator: Box<dyn Communicator>,
    ) -> Result<Self> {
        Ok(Self {
            precision,
            instructions,
            pool: Pool::new(threads, &*communicator)?,
            arena: map(Bytes(0))?,
            communicator: communicator.into(),
        })
    }

    pub fn instructions(&self) -> &'static str {
        match self.instructions {
            Instructions::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512(_) => "AVX-512",
        }
    }

    fn run_with(&mut self, isa: impl Isa, op: Op) {
        let (pool, arena) = (&mut self.pool, &mut self.arena[..]);
        match self.precision.dtype {
            Dtype::Bf16 => Kernels { isa, pool, arena, format: PhantomData::<bf16> }.run(op),
            Dtype::F16 => Kernels { isa, pool, arena, format: PhantomData::<f16> }.run(op),
        }
    }
}

fn map(bytes: Bytes) -> Result<MmapMut> {
    let pages =
        MmapOptions::new().len(bytes.0 as usize).no_reserve_swap().map_anon().map_err(|_| Error::OutOfMemory(bytes))?;
    // Decoding streams through all the weights, and small pages would miss the TLB all the way. This is only a hint.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages)
}

impl Device for Cpu {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn activation_dtype(&self) -> Element {
        Element::F32
    }

    fn allocate(&mut self, bytes: Bytes) -> Result<()> {
        self.arena = map(bytes)?;
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let span = span_within(self.arena.len(), offset, data.len())?;
        self.arena[span].copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        data.copy_from_slice(&self.arena[span_within(self.arena.len(), offset, data.len())?]);
        Ok(())
    }

    fn run(&mut self, op: Op) -> Result<()> {
        op.validate(self, self.arena.len())?;
        match self.instructions {
            Instructions::Portable => self.run_with(Portable, op),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2(avx2) => self.run_with(avx2, op),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512(avx512) => self.run_with(avx512, op),
        }
        Ok(())
    }

    fn all_reduce(&mut self, values: Tensor, exchange: Region) -> Result<Tensor> {
        self.communicator.clone().all_reduce(self, values, exchange)?;
        Ok(self.all_reduce_output(values, exchange))
    }

    fn all_reduce_output(&self, values: Tensor, exchange: Region) -> Tensor {
        self.communicator.all_reduce_output(values, exchange)
    }

    fn all_gather(&mut self, rows: Tensor) -> Result<()> {
        self.communicator.clone().all_gather(self, rows)
    }
}

/// The ops, for one instruction set and one weight format. Each file adds its own.
struct Kernels<'a, I, F> {
    isa: I,
    pool: &'a mut Pool,
    arena: &'a mut [u8],
    format: PhantomData<F>,
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    fn run(self, op: Op) {
        match op {
            Op::Pack(weights) => self.pack(weights),
            Op::Embedding(op) => self.embed(op),
            Op::EmbeddingOfSampled(op, draws) => self.embed_drawn(op, draws),
            Op::FusedAddRmsNorm(op) => self.norm(op),
            Op::MatMul(op) => self.matmul(op),
            Op::RopeAndCache(op) if op.cache.blocks.element == Element::Fp8 => self.rotate::<Fp8>(op),
            Op::RopeAndCache(op) => self.rotate::<F>(op),
            Op::PagedAttention(op) if op.cache.blocks.element == Element::Fp8 => self.attend::<Fp8>(op),
            Op::PagedAttention(op) => self.attend::<F>(op),
            Op::ActAndMul(op) => self.activate(op),
            Op::TopkSoftmax(op) => self.route(op),
            Op::ExpertMatMul(op) => self.expert_matmul(op),
            Op::MoeSum(op) => self.combine(op),
            Op::Sum(op) => self.sum(op),
            Op::CopyBlocks(op) => self.copy_blocks(op),
            Op::ApplyPenalties(op) => self.edit(op),
            Op::ApplyTokenBitmask(op) => self.mask(op),
            Op::TopLogits(op) => self.top(op),
            Op::Sample(op) => self.sample(op),
            Op::TopP(op) => self.nucleus(op),
        }
    }
}

/// Borrows the tensors of a validated op as typed slices.
macro_rules! views {
    ($arena:expr; $($name:ident: $element:ty = $tensor:expr),+) => {
        let [$($name),+] = $arena.get_disjoint_mut([$($tensor.span()),+]).expect("the op was validated");
        $(let $name: &mut [$element] = bytemuck::cast_slice_mut($name);)+
    };
}
use views;
