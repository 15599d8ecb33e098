//! One rank: its device, and filling its arena.

use std::sync::Arc;

use anyhow::Result;
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::cuda::Cuda;
use shardwright_kernels::{Device, Element, Op};
use shardwright_planner::{Code, Plan};

use super::Pulse;
use crate::model::{Checkpoint, Weights, fp8_scales};

pub enum Backend {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
}

impl Backend {
    pub fn device(&mut self) -> &mut dyn Device {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::Cuda(cuda) => &mut **cuda,
        }
    }

    pub fn cuda(&mut self) -> Option<&mut Cuda> {
        match self {
            Self::Cpu(_) => None,
            Self::Cuda(cuda) => Some(cuda),
        }
    }
}

pub struct Rank {
    pub index: usize,
    pub backend: Backend,
    pub plan: Arc<Plan>,
    pub(super) pulse: Pulse,
}

impl Rank {
    /// Takes the arena that `plan` lays out, in place of any other. The weights start as zeros.
    pub fn adopt(&mut self, plan: Arc<Plan>) -> Result<()> {
        let (model, layout) = (plan.model(), &plan.ranks()[self.index]);
        let device = self.backend.device();
        device.allocate(layout.arena_bytes())?;
        let sliding = model.sliding.as_ref().map(|sliding| (&sliding.rope, layout.workspace.sliding_frequencies));
        for (rope, region) in [(&model.rope, layout.workspace.frequencies)].into_iter().chain(sliding) {
            device.write(region.offset, &Element::F32.encode(rope.frequencies(plan.max_context_tokens())))?;
        }
        if let Some(cuda) = self.backend.cuda() {
            cuda.set_cublas_workspace(layout.workspace.blas)?;
        }
        self.plan = plan;
        self.offer_fp8(None)
    }

    /// Reads this rank's slices, and no others. `loaded` is told the size of each chunk.
    pub fn load(&mut self, source: &Weights, loaded: impl Fn(u64)) -> Result<()> {
        let (weights, device) = (&self.plan.ranks()[self.index].weights, self.backend.device());
        for slice in weights.slices() {
            source.read(&slice, |offset, chunk| {
                device.write(offset, chunk)?;
                self.pulse.beat();
                loaded(chunk.len() as u64);
                Ok(())
            })?;
        }
        for matrix in weights.matrices() {
            let (stacked, experts) = (matrix.tensor(device.dtype())?, matrix.experts as usize);
            (0..experts).try_for_each(|expert| device.run(Op::Pack(stacked.expert(expert, experts))))?;
            self.pulse.beat();
        }
        self.offer_fp8(source.checkpoint())
    }

    /// Tells a GPU how an FP8 checkpoint scales its products. Without the checkpoint, that is enough to rehearse them.
    fn offer_fp8(&mut self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let scheme = self.plan.model().scheme.filter(|scheme| scheme.code == Code::Fp8);
        let (Some(cuda), Some(scheme)) = (self.backend.cuda(), scheme) else { return Ok(()) };
        match fp8_scales(&self.plan, self.index, scheme, checkpoint) {
            Ok(matrices) => cuda.offer_fp8(matrices)?,
            Err(reason) => cuda.refuse_fp8(format!("{reason:#}")),
        }
        Ok(())
    }
}
