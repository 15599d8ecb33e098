//! Running a batch on one rank: by replaying a CUDA graph where there is one, and otherwise op by op.

use std::iter::{once, repeat_n};

use anyhow::{Context, Result};
use shardwright_kernels::Element::F32;
use shardwright_kernels::{Device, SampleRequest, SampleResult, SplitKv, Tensor};
use shardwright_planner::Task;
use shardwright_planner::layout::{Action, BatchShape, Instruction, IntermediateTensors, Pass, RankLayout, Role};

use crate::backend::Backend;
use crate::batch::Batch;
use crate::links::Neighbour;
use crate::model_runner::ModelRunner;
use crate::sampler::Sampler;

/// A graph's key is its batch size, plus this if it has the ops of adapters, or twice this if it is the draft's.
const KEYS_OF_A_KIND: usize = 1 << 30;

fn first_graph_key(layout: &RankLayout, shape: BatchShape) -> usize {
    KEYS_OF_A_KIND * if layout.is_draft() { 2 } else { shape.has_lora.into() }
}

/// A pass that drafts is never asynchronous, since the host waits for its samples. One in which a head only follows the
/// model's step can be.
fn is_async_in(layout: &RankLayout, shape: BatchShape, is_async: bool) -> bool {
    is_async && !(layout.is_draft() && shape.logits > 0)
}

/// The forward pass of a batch of this shape, as `device` must run it.
pub fn lower(
    device: &dyn Device,
    layout: &RankLayout,
    shape: BatchShape,
    split_kv: &[SplitKv],
    is_async: bool,
) -> shardwright_kernels::Result<Vec<Instruction>> {
    let all_reduce_output = &|values, exchange| device.all_reduce_output(values, exchange);
    layout.lower(Pass { shape, split_kv, is_async, all_reduce_output })
}

fn run(device: &mut dyn Device, instruction: &Instruction) -> shardwright_kernels::Result<()> {
    match instruction.action {
        Action::Run(op) => device.run(op),
        Action::AllReduce { values, exchange } => device.all_reduce(values, exchange).map(drop),
        Action::AllGather(rows) => device.all_gather(rows),
    }
}

impl ModelRunner {
    /// Whether a batch is only queued on the device, so that the next can follow before its samples are read.
    pub fn is_async(&self) -> Result<bool> {
        // In a pipeline, the samples are on the last stage, and the first needs them.
        if self.plan.task() != Task::Generate || self.plan.nodes() > 1 {
            return Ok(false);
        }
        let (largest, _) = self.plan.ranks()[self.rank].sampler(self.plan.max_batch_rows() as usize)?;
        Ok(matches!(&self.backend, Backend::Cuda(cuda) if cuda.can_queue(largest.results.bytes())))
    }

    /// For a model that does not generate. The ranks have the same result, so only the first returns it.
    pub fn pool(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.forward(batch)?;
        let (layout, device) = self.layout_and_device();
        if !layout.stage.is_last() {
            return Ok(Vec::new());
        }
        let outputs = device.read_floats(layout.pooled(batch.shape().logits)?)?;
        Ok(if layout.shard.rank == 0 { outputs } else { Vec::new() })
    }

    fn forward(&mut self, batch: &Batch) -> Result<()> {
        let (plan, shape) = (self.plan.clone(), batch.shape());
        let layout = batch.layout(&plan.ranks()[self.rank])?;
        let is_async = is_async_in(layout, shape, self.is_async()?);
        if shape.tokens == 0 || !layout.takes_part_in(shape) {
            return Ok(());
        }
        let graph = self.backend.cuda().filter(|_| shape.is_decode());
        let first_key = first_graph_key(layout, shape);
        let graph = graph.and_then(|cuda| cuda.captured_at_least(first_key + shape.tokens));
        let graph = graph.map(|key| key - first_key).filter(|size| *size < KEYS_OF_A_KIND);
        let links_by_nccl = self.links.as_ref().is_some_and(|links| links.sockets.is_none());
        if graph.is_none() && self.backend.cuda().is_some_and(|cuda| cuda.uses_nccl() || links_by_nccl) {
            self.load_libraries(layout, shape)?;
        }
        self.copy_blocks_and_states(batch)?;
        let padded = |size| BatchShape { has_lora: shape.has_lora, ..BatchShape::decode(size) };
        let shape = graph.map_or(shape, padded);
        let split_kv = batch.upload(self.backend.device(), layout, shape)?;
        let IntermediateTensors { received, sent } = layout.intermediate_tensors(shape)?;
        received.into_iter().try_for_each(|rows| self.receive(rows))?;
        if let Some((cuda, size)) = self.backend.cuda().zip(graph) {
            cuda.replay(first_key + size)?;
        } else {
            for instruction in &lower(self.backend.device(), layout, shape, &split_kv, is_async)? {
                run(self.backend.device(), instruction)?;
                self.progress.heartbeat();
            }
        }
        sent.into_iter().try_for_each(|rows| self.send(rows))?;
        // Only the last stage reads anything back. Without this, a fault of an earlier one's GPU would pass for a hang there.
        let sender = self.backend.cuda().filter(|_| links_by_nccl && !layout.stage.is_last());
        Ok(sender.map_or(Ok(()), |cuda| cuda.await_sends())?)
    }

    /// `rows` has one for each rank. This rank's comes from the stage before, and the others from their ranks.
    fn receive(&mut self, rows: Tensor) -> Result<()> {
        let links = self.links.as_ref().context("it has no links")?;
        links.receive(&mut self.backend, rows.part(self.rank..self.rank + 1), Neighbour::Previous)?;
        Ok(self.backend.device().all_gather(rows)?)
    }

    fn send(&mut self, rows: Tensor) -> Result<()> {
        let links = self.links.as_ref().context("it has no links")?;
        links.send(&mut self.backend, rows.part(self.rank..self.rank + 1), Neighbour::Next)
    }

    pub fn execute_model(&mut self, batch: &Batch) -> Result<()> {
        batch.passes().try_for_each(|pass| self.forward(pass))?;
        let (layout, is_async) = (&self.plan.ranks()[self.rank], self.is_async()?);
        if !layout.stage.is_last() {
            return Ok(());
        }
        let sampler = Sampler::new(layout, batch.samples.len())?;
        sampler.apply_top_p(self.backend.device(), &batch.samples, is_async)?;
        self.unread.push_back(batch.samples.clone());
        Ok(self.backend.cuda().filter(|_| is_async).map_or(Ok(()), |cuda| cuda.begin_read(sampler.op.results))?)
    }

    pub fn draft(&mut self, batch: &Batch) -> Result<Vec<SampleResult>> {
        self.forward(batch)?;
        if batch.samples.is_empty() {
            return Ok(Vec::new());
        }
        let (model, device) = self.layout_and_device();
        let sampler = Sampler::new(batch.layout(model)?, batch.samples.len())?;
        sampler.apply_top_p(device, &batch.samples, false)?;
        let mut results = sampler.results(&batch.samples, |bytes| device.read(sampler.op.results.offset, bytes))?;
        if let Some(tokens) = &self.draft_vocabulary {
            results.iter_mut().for_each(|it| it.token = tokens.get(it.token as usize).copied().unwrap_or(u32::MAX));
        }
        Ok(results)
    }

    pub fn read_samples(&mut self) -> Result<Vec<SampleResult>> {
        let (requests, is_async) = (self.unread.pop_front().context("it has run no batch")?, self.is_async()?);
        let sampler = Sampler::new(&self.plan.ranks()[self.rank], requests.len())?;
        Ok(sampler.results(&requests, |bytes| match &mut self.backend {
            Backend::Cuda(cuda) if is_async => cuda.finish_read(bytes),
            backend => backend.device().read(sampler.op.results.offset, bytes),
        })?)
    }

    pub fn sample_again(&mut self, requests: &[SampleRequest]) -> Result<Vec<SampleResult>> {
        let (layout, device) = self.layout_and_device();
        let sampler = Sampler::new(layout, requests.len())?;
        device.write(sampler.op.requests.offset, bytemuck::cast_slice(requests))?;
        sampler.sample(device, false)?;
        sampler.apply_top_p(device, requests, false)?;
        Ok(sampler.results(requests, |bytes| device.read(sampler.op.results.offset, bytes))?)
    }

    /// One for each of the plan's decode batch sizes, a second if the plan has room for adapters, and one for any draft.
    pub fn capture_graphs(&mut self) -> Result<()> {
        let (is_async, plan, mut batch) = (self.is_async()?, self.plan.clone(), Batch::default());
        let layout = &plan.ranks()[self.rank];
        let tables = repeat_n((0, &[0][..]), layout.kv_cache_groups().len());
        batch.push(&[0], 0, tables, once(SampleRequest::new(0, 0.0, 0.0)));
        if layout.has_cross_attention() {
            batch.attend_to(&[0], 1);
        }
        let of_draft = layout.draft().map(|draft| (draft, batch.for_draft()));
        let graphs = plan.graph_sizes().into_iter().flat_map(|size| {
            let shape = BatchShape::decode(size as usize);
            let with_lora = plan.lora().map(|_| (layout, &batch, BatchShape { has_lora: true, ..shape }));
            once((layout, &batch, shape))
                .chain(with_lora)
                .chain(of_draft.iter().map(move |(draft, batch)| (*draft, batch, shape)))
        });
        for (layout, batch, shape) in graphs.filter(|(layout, _, shape)| layout.takes_part_in(*shape)) {
            self.load_libraries(layout, shape)?;
            let Some(cuda) = self.backend.cuda() else { break };
            let split_kv = batch.upload(cuda, layout, shape)?;
            let pass = lower(cuda, layout, shape, &split_kv, is_async_in(layout, shape, is_async))?;
            let record = |device: &mut dyn Device| pass.iter().try_for_each(|instruction| run(device, instruction));
            cuda.between_barriers(|cuda| cuda.capture(first_graph_key(layout, shape) + shape.tokens, record))?;
            self.progress.heartbeat();
        }
        Ok(())
    }

    pub fn load_all_libraries(&mut self, shape: BatchShape) -> Result<()> {
        let plan = self.plan.clone();
        plan.ranks()[self.rank].with_draft().try_for_each(|layout| self.load_libraries(layout, shape))
    }

    /// Has cuBLAS and NCCL load what a batch of this shape needs, while no rank is in a collective. The workspace is
    /// overwritten, but for the last batch's samples, and the hidden states that a draft head is about to read.
    fn load_libraries(&mut self, layout: &RankLayout, shape: BatchShape) -> Result<()> {
        let Some(cuda) = self.backend.cuda() else { return Ok(()) };
        let pass = layout.lower_each_kind_of_layer(shape)?;
        let matmuls = |is_head: bool| {
            let own = move |each: &&Instruction| matches!(each.role, Role::LmHead | Role::Pooler) == is_head;
            pass.iter().filter(own).filter_map(Instruction::matmul)
        };
        let (layers, head) = match shape.is_encoder {
            _ if layout.is_draft() => ("draft layers", "draft head"),
            true => ("encoder", "head"),
            false => ("layers", "head"),
        };
        cuda.at_first_use(layers, shape.tokens, |cuda| matmuls(false).try_for_each(|each| cuda.preload(each)))?;
        cuda.at_first_use(head, shape.logits, |cuda| matmuls(true).try_for_each(|each| cuda.preload(each)))?;
        if cuda.uses_nccl() {
            for instruction in &pass {
                let Action::AllReduce { values, .. } = instruction.action else { continue };
                let kind = if values.element == F32 { "f32 all-reduce" } else { "16-bit all-reduce" };
                cuda.at_first_use(kind, values.count(), |cuda| run(cuda, instruction))?;
            }
            for rows in layout.intermediate_tensors(shape)?.received {
                cuda.at_first_use("all-gather", rows.columns, |cuda| cuda.all_gather(rows))?;
            }
        }
        if cuda.uses_nccl() && !shape.is_encoder && layout.stage.is_last() {
            let (_, gathered) = layout.sampler(0)?;
            cuda.at_first_use("all-gather", gathered.results.columns, |cuda| cuda.all_gather(gathered.results))?;
        }
        Ok(())
    }
}
