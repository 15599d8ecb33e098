//! The model runner: one rank's device with the model on it. This file fills its arena; `forward.rs` runs batches.

use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use shardwright_kernels::{Device, Element, Encoding, Op, SampleRequest};
use shardwright_loader::{Checkpoint, WeightSource, fp8_scales};
use shardwright_planner::Plan;
use shardwright_planner::layout::{Buffer, LoraSlice, Matrix, Origin, RankLayout, TensorSlice};

use crate::backend::Backend;
use crate::links::Links;
use crate::progress::Progress;

pub struct ModelRunner {
    /// Within its stage.
    pub rank: usize,
    pub backend: Backend,
    /// Of its own stage.
    pub plan: Arc<Plan>,
    /// Only in a pipeline.
    pub links: Option<Links>,
    pub progress: Arc<Progress>,
    /// How each batch that has been launched is sampled, until its samples are read. Oldest first.
    pub unread: VecDeque<Vec<SampleRequest>>,
    /// Those of `plan`, once an adapter has been loaded.
    pub lora_slices: OnceCell<Vec<LoraSlice>>,
    /// The token of each of the draft's logits, if it scores only some.
    pub draft_vocabulary: Option<Vec<u32>>,
}

impl ModelRunner {
    pub fn new(rank: usize, backend: Backend, plan: Arc<Plan>, progress: Arc<Progress>) -> Self {
        let (links, unread, lora_slices, draft_vocabulary) = Default::default();
        Self { rank, backend, plan, links, progress, unread, lora_slices, draft_vocabulary }
    }

    pub fn layout_and_device(&mut self) -> (&RankLayout, &mut dyn Device) {
        (&self.plan.ranks()[self.rank], self.backend.device())
    }

    pub fn allocate(&mut self, plan: Arc<Plan>) -> Result<()> {
        let layout = &plan.ranks()[self.rank];
        allocate_arena(self.backend.device(), layout)?;
        if let Some(cuda) = self.backend.cuda() {
            cuda.set_cublas_workspace(layout.workspace.region(Buffer::Cublas))?;
        }
        (self.plan, self.lora_slices) = (plan, OnceCell::new());
        self.offer_fp8(None)
    }

    /// Keeps this rank's slices, and no others.
    pub fn load_weights(&mut self, source: &WeightSource, origin: Origin) -> Result<()> {
        let (reader, progress) = (source.open_as(&self.plan, origin)?, self.progress.clone());
        let (layout, device) = self.layout_and_device();
        let weights = layout.weights_from(origin);
        let slices = reader.slices(&weights);
        // A matrix is packed once its last slice is in, so that this too overlaps a download.
        let matrices = weights.iter().flat_map(|weights| weights.matrices());
        let to_pack = matrices.filter(|each| each.tensor.element != Element::F32 && each.region().bytes > 0);
        let by_offset = BTreeMap::from_iter(to_pack.map(|matrix| (matrix.region().offset, matrix)));
        let matrix_of = |slice: &TensorSlice| {
            let (_, matrix) = by_offset.range(..=slice.offset).next_back()?;
            (slice.offset < matrix.region().end()).then_some(*matrix)
        };
        let last_slices =
            slices.iter().enumerate().filter_map(|(index, slice)| Some((matrix_of(slice)?.tensor.offset, index)));
        let last_slices = BTreeMap::from_iter(last_slices);
        for (index, slice) in slices.iter().enumerate() {
            reader.read(slice, |offset, chunk| {
                device.write(offset, chunk)?;
                progress.add_loaded_bytes(chunk.len() as u64);
                Ok(())
            })?;
            if let Some(Matrix { tensor, experts }) =
                matrix_of(slice).filter(|each| last_slices[&each.tensor.offset] == index)
            {
                (0..experts).try_for_each(|expert| device.run(Op::Pack(tensor.expert(expert, experts))))?;
                progress.heartbeat();
            }
        }
        match origin {
            Origin::Model => self.offer_fp8(reader.checkpoint())?,
            Origin::DraftModel => {
                self.draft_vocabulary = reader.checkpoint().and_then(|it| it.draft_vocabulary.clone())
            }
        }
        Ok(())
    }

    /// Tells a GPU how an FP8 checkpoint scales its products. Without the checkpoint, that is enough to rehearse them.
    fn offer_fp8(&mut self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let layout = &self.plan.ranks()[self.rank];
        let has_fp8 = layout.precision().packed_weights.contains(Encoding::Fp8);
        let Some(cuda) = self.backend.cuda().filter(|_| has_fp8) else { return Ok(()) };
        match fp8_scales(layout, checkpoint) {
            Ok(matrices) => cuda.offer_fp8(matrices)?,
            Err(reason) => cuda.refuse_fp8(format!("{reason:#}")),
        }
        Ok(())
    }
}

/// Gives `device` the arena of `layout`, in place of any other, with its constants in it.
pub fn allocate_arena(device: &mut dyn Device, layout: &RankLayout) -> Result<()> {
    device.allocate(layout.arena_bytes())?;
    for (tensor, values) in layout.constants() {
        device.write(tensor.offset, &tensor.element.encode(&values))?;
        if matches!(tensor.element, Element::Half(_)) {
            device.run(Op::Pack(tensor))?;
        }
    }
    Ok(())
}
