//! The CPU back end. Weights and the KV cache stay in their stored formats, and are converted to f32 in registers.

mod activation;
mod attention;
mod copy_columns;
mod disjoint;
mod experts;
mod format;
mod instructions;
mod int16;
mod kernels;
mod kv_cache;
mod latent;
mod logits;
mod lora;
mod math;
mod matmul;
mod norm;
mod packed;
mod pool;
mod portable;
mod recurrent;
mod reduce;
mod routing;
mod scratch;
mod shares;
mod simd;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::marker::PhantomData;
use std::rc::Rc;

use half::{bf16, f16};
use memmap2::{MmapMut, MmapOptions};

use self::format::{Fp8, Half};
use self::instructions::Instructions;
use self::kernels::Kernels;
use self::pool::Pool;
use self::portable::Portable;
use self::simd::Isa;
use crate::communicator::Communicator;
use crate::shared_memory::single_rank;
use crate::{Bytes, Device, Dtype, Element, Error, Op, Precision, Region, Result, Tensor, span_within};

pub struct Cpu {
    precision: Precision,
    instructions: Instructions,
    pool: Pool,
    /// Anonymous pages cost nothing until they are written, so an unused cache is free.
    arena: MmapMut,
    communicator: Rc<dyn Communicator>,
}

impl Cpu {
    /// A rank that uses the best instructions of this processor that `SHARDWRIGHT_MAX_CPU_ISA` allows.
    pub fn new(precision: impl Into<Precision>, threads: usize, communicator: Box<dyn Communicator>) -> Result<Self> {
        Self::with(precision.into(), Instructions::best_allowed()?, threads, communicator)
    }

    /// One thread and no vector instructions: what every other device is checked against.
    pub fn reference(precision: impl Into<Precision>) -> Result<Self> {
        Self::with(precision.into(), Instructions::Portable, 1, single_rank())
    }

    /// A device for each instruction set that this processor has, so that tests cover them all.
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
        self.instructions.name()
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
    // Decoding reads all the weights, and with small pages would keep missing the TLB. This is only a hint.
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

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    fn run(self, op: Op) {
        match op {
            Op::Pack(weights) => self.pack(weights),
            Op::Embedding(op) => self.embedding(op),
            Op::EmbeddingOfSampled(op, draws) => self.embedding_of_sampled(op, draws),
            Op::FusedAddRmsNorm(op) => self.fused_add_rms_norm(op),
            Op::FusedAddLayerNorm(op) => self.fused_add_layer_norm(op),
            Op::MatMul(op) => self.matmul(op),
            Op::AddLora(op) => self.add_lora(op),
            Op::RopeAndCache(op) if op.cache.blocks.element == Element::Fp8 => self.rope_and_cache::<Fp8>(op),
            Op::RopeAndCache(op) => self.rope_and_cache::<F>(op),
            Op::PagedAttention(op) if op.cache.blocks.element == Element::Fp8 => self.paged_attention::<Fp8>(op),
            Op::PagedAttention(op) => self.paged_attention::<F>(op),
            Op::QkSquares(op) => self.qk_squares(op),
            Op::LatentRopeAndCache(op) => self.latent_rope_and_cache(op),
            Op::BatchedMatMul(op) => self.batched_matmul(op),
            Op::CausalConv(op) => self.causal_conv(op),
            Op::RecurrentScan(op) => self.recurrent_scan(op),
            Op::GatedRmsNorm(op) => self.gated_rms_norm(op),
            Op::SoftCap(op) => self.soft_cap(op),
            Op::Activate(op) => self.activate(op),
            Op::AddBias(op) => self.add_bias(op),
            Op::CopyColumns(op) => self.copy_columns(op),
            Op::Pool(op) => self.pool(op),
            Op::SelectExperts(op) => self.select_experts(op),
            Op::ExpertMatMul(op) => self.expert_matmul(op),
            Op::MoeSum(op) => self.moe_sum(op),
            Op::Sum(op) => self.sum(op),
            Op::CopyBlocks(op) => self.copy_blocks(op),
            Op::ApplyPenalties(op) => self.apply_penalties(op),
            Op::ApplyTokenBitmask(op) => self.apply_token_bitmask(op),
            Op::TopLogits(op) => self.top_logits(op),
            Op::Sample(op) => self.sample(op),
            Op::SummarizeLogits(op) => self.summarize_logits(op),
            Op::TopP(op) => self.top_p(op),
        }
    }
}
