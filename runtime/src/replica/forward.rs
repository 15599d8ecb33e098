//! Running steps on one rank: by replaying a graph where there is one, and otherwise op by op.

use anyhow::Result;
use shardwright_kernels::Element::U32;
use shardwright_kernels::{CopyBlocks, Device, KvCache, Op, SampleRequest, SampleResult, Tensor};

use super::inputs::{Inputs, Shape};
use super::linear::Linear;
use super::pass::Pass;
use super::sampler::Sampler;
use super::{Backend, Rank, Step};

impl Rank {
    /// Whether [`launch`](Self::launch) only queues a step, so that the next can follow before its tokens are read.
    pub fn queues_steps(&self) -> Result<bool> {
        let most = Sampler::new(&self.plan, self.index, self.plan.max_batch_sequences() as usize)?.op.results;
        Ok(matches!(&self.backend, Backend::Cuda(cuda) if cuda.can_queue(most.bytes())))
    }

    /// Starts the pass, and the draw from each of its sampled rows.
    pub fn launch(&mut self, step: &Step) -> Result<()> {
        let (shape, is_queued) = (Shape::of(step), self.queues_steps()?);
        let graph = self.backend.cuda().filter(|_| shape.is_decode());
        let graph = graph.and_then(|cuda| cuda.captured_at_least(shape.tokens));
        if graph.is_none() && self.backend.cuda().is_some_and(|cuda| cuda.uses_nccl()) {
            self.load_libraries_for(shape)?;
        }
        if !step.copies.is_empty() {
            self.copy_blocks(&step.copies)?;
        }
        let inputs =
            Inputs::upload(self.backend.device(), &self.plan, self.index, step, graph.map_or(shape, Shape::decode))?;
        match self.backend.cuda().zip(graph) {
            Some((cuda, size)) => cuda.replay(size)?,
            None => Pass::new(self.backend.device(), &self.plan, self.index, inputs, is_queued)?
                .run(|| self.pulse.beat())?,
        }
        let sampler = Sampler::new(&self.plan, self.index, shape.draws)?;
        sampler.apply_top_p(self.backend.device(), &step.draws, is_queued)?;
        Ok(self.backend.cuda().filter(|_| is_queued).map_or(Ok(()), |cuda| cuda.begin_read(sampler.op.results))?)
    }

    /// This rank's draw for each sampled row of the oldest step that has been launched.
    pub fn collect(&mut self, step: &Step) -> Result<Vec<SampleResult>> {
        let (sampler, is_queued) = (Sampler::new(&self.plan, self.index, step.draws.len())?, self.queues_steps()?);
        Ok(sampler.results(&step.draws, |bytes| match &mut self.backend {
            Backend::Cuda(cuda) if is_queued => cuda.finish_read(bytes),
            backend => backend.device().read(sampler.op.results.offset, bytes),
        })?)
    }

    /// Draws again from the logits that the last pass left.
    pub fn draw(&mut self, requests: &[SampleRequest]) -> Result<Vec<SampleResult>> {
        let (sampler, device) = (Sampler::new(&self.plan, self.index, requests.len())?, self.backend.device());
        device.write(sampler.op.requests.offset, bytemuck::cast_slice(requests))?;
        sampler.draw(device, false)?;
        sampler.apply_top_p(device, requests, false)?;
        Ok(sampler.results(requests, |bytes| device.read(sampler.op.results.offset, bytes))?)
    }

    pub fn capture_decode_graphs(&mut self) -> Result<()> {
        let (is_queued, mut step) = (self.queues_steps()?, Step::default());
        step.push(&[0], 0, &[0], std::iter::once(SampleRequest::new(0, 0.0, 0.0)));
        for size in self.plan.graph_sizes().into_iter().map(|size| size as usize) {
            self.load_libraries_for(Shape::decode(size))?;
            let Some(cuda) = self.backend.cuda() else { break };
            let inputs = Inputs::upload(cuda, &self.plan, self.index, &step, Shape::decode(size))?;
            let pass =
                |device: &mut dyn Device| Pass::new(device, &self.plan, self.index, inputs, is_queued)?.run(|| ());
            cuda.between_barriers(|cuda| cuda.capture(size, pass))?;
            self.pulse.beat();
        }
        Ok(())
    }

    /// Has cuBLAS and NCCL load what a step of this shape needs, while no rank is in a collective. The workspace is
    /// overwritten, but for the last step's draws.
    pub fn load_libraries_for(&mut self, shape: Shape) -> Result<()> {
        let Some(cuda) = self.backend.cuda() else { return Ok(()) };
        let (layout, linear) = (&self.plan.ranks()[self.index], Linear::new(cuda, &self.plan, self.index, shape)?);
        cuda.at_first_use("layers", shape.tokens, |cuda| {
            let router = layout.weights.layer(0).router.map(|router| linear.column_parallel(router, shape.tokens));
            let others = linear.by_kind(1)?.into_iter().flat_map(|(_, products)| products);
            others.chain(router.transpose()?).try_for_each(|product| cuda.preload(product))
        })?;
        cuda.at_first_use("head", shape.draws, |cuda| linear.head()?.map_or(Ok(()), |head| cuda.preload(head)))?;
        if cuda.uses_nccl() {
            let (exchange, draws) = (layout.workspace.exchange, Sampler::new(&self.plan, self.index, 0)?.draws);
            cuda.at_first_use("all-reduce", shape.tokens, |cuda| cuda.all_reduce(linear.partial, exchange).map(drop))?;
            cuda.at_first_use("all-gather", draws.results.columns, |cuda| cuda.all_gather(draws.results))?;
        }
        Ok(())
    }

    fn copy_blocks(&mut self, copies: &[[u32; 2]]) -> Result<()> {
        let (model, layout, device) = (self.plan.model(), &self.plan.ranks()[self.index], self.backend.device());
        let pairs = Tensor::new(layout.workspace.partial, copies.len(), 2, U32)?;
        device.write(pairs.offset, bytemuck::cast_slice(copies))?;
        let block = KvCache::block_elements(layout.shard.kv_heads.clone().count(), model.head_dim as usize);
        for layer in 0..model.layers {
            let blocks = Tensor::new(
                layout.kv_cache(layer),
                self.plan.kv_blocks() as usize,
                block,
                device.precision().kv_cache_element(),
            )?;
            device.run(Op::CopyBlocks(CopyBlocks { blocks, pairs }))?;
        }
        Ok(())
    }
}
