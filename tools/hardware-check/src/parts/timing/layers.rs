//! A few layers of random weights and cache on the GPU, laid out by the planner.

use anyhow::{Result, ensure};
use shardwright_kernels::Element::F32;
use shardwright_kernels::cuda::{Cuda, Fp8Scales, InputScale, WeightScales};
use shardwright_kernels::{Device, MatMul, Op, Region, SampleRequest};
use shardwright_planner::layout::{Buffer, Instruction, RankLayout};
use shardwright_planner::{BLOCK_TOKENS, Plan, Request};
use shardwright_worker::{Batch, Sampler, allocate_arena, lower};

use super::fill::Filler;
use super::{ops, timer, work};
use crate::figures::{self, Key};
use crate::model::{Format, Sample};
use crate::parts::harness::{Harness, single_rank};
use crate::step::Step;

/// The server's default `max_batch_tokens`. The workspace for split-KV attention grows with it.
const LEAST_BATCH_TOKENS: u64 = 2048;

pub struct Layers<'a> {
    pub cuda: Cuda,
    harness: Harness<'a>,
    name: String,
    plan: Plan,
    step: Step,
    /// The forward pass of `step`.
    pass: Vec<Instruction>,
}

impl<'a> Layers<'a> {
    /// Allocates enough for any of `steps`, and fills all that they read with random values.
    pub fn new(harness: Harness<'a>, sample: Sample, steps: &[Step]) -> Result<Self> {
        let format = sample.format;
        let mut layers = Self::zeroed(harness, sample, steps)?;
        let Self { cuda, plan, .. } = &mut layers;
        let (layout, mut filler) = (&plan.ranks()[0], Filler::new(harness.size));
        layout.weights.matrices().try_for_each(|matrix| filler.weights(cuda, matrix, format))?;

        let first = |used: u64, all: u64, region: Region| Region { bytes: region.bytes / all * used, ..region };
        let blocks = most(steps, |step| step.sequences().map(|(_, context)| context.div_ceil(BLOCK_TOKENS)).sum());
        let blocks = plan.kv_blocks().min(blocks * layout.kv_cache_groups().len() as u64);
        let (workspace, operand, cached) =
            (&layout.workspace, cuda.activation_dtype(), cuda.precision().kv_cache_element());
        for cache in layout.kv_cache_tensors() {
            let region = Region { offset: cache.offset, bytes: cache.bytes() as u64 };
            filler.floats(cuda, first(blocks, plan.kv_blocks(), region), cached)?;
        }
        // Fill every input buffer, because any op may be timed without the ops before it.
        let inputs = [
            (Buffer::Partial, F32),
            (Buffer::Projected, F32),
            (Buffer::Normed, operand),
            (Buffer::RowParallelInput, operand),
        ];
        for (buffer, element) in inputs {
            let region = workspace.region(buffer);
            filler.floats(cuda, first(most(steps, Step::tokens), plan.max_batch_tokens(), region), element)?;
        }
        Ok(layers)
    }

    fn zeroed(harness: Harness<'a>, Sample { name, config, request, format }: Sample, steps: &[Step]) -> Result<Self> {
        let context = most(steps, |step| step.sequences().map(|(_, context)| context).fold(1, u64::max));
        let max_batch_tokens = Some(most(steps, Step::tokens).max(LEAST_BATCH_TOKENS));
        let plan =
            harness.plan(&config, &Request { max_context_tokens: Some(context), max_batch_tokens, ..request })?;
        let layout = &plan.ranks()[0];

        let mut cuda = harness.open(layout.precision(), layout.mixers(), single_rank())?;
        allocate_arena(&mut cuda, layout)?;
        cuda.set_cublas_workspace(layout.workspace.region(Buffer::Cublas))?;
        if let Some(scales) = fp8_scales(format) {
            let packed = layout.weights.matrices().filter(|matrix| matrix.tensor.packing.is_some());
            let offers = packed.map(|matrix| (matrix.tensor, scales.clone()));
            cuda.offer_fp8(offers.collect())?;
        }
        Ok(Self { cuda, harness, name, plan, step: Step(Vec::new()), pass: Vec::new() })
    }

    /// Uploads the step's batch as the server would, with temperature 1, and lowers its forward pass.
    pub fn begin(&mut self, step: &Step) -> Result<()> {
        self.step = step.clone();
        let (mut batch, mut blocks) = (Batch::default(), 0..self.plan.kv_blocks() as u32);
        let groups = self.layout().kv_cache_groups();
        for (((tokens, context), request), slot) in step.sequences().zip(self.requests(1.0, 1.0)).zip(0..) {
            let (start, needed, mut tables) = ((context - tokens) as usize, context.div_ceil(BLOCK_TOKENS), Vec::new());
            for left_out in groups.iter().map(|group| group.first_block(start)) {
                let table = Vec::from_iter(blocks.by_ref().take(needed as usize - left_out));
                ensure!(left_out + table.len() == needed as usize, "this GPU has no room for the cache of {step}");
                tables.push((left_out, table));
            }
            let tables = tables.iter().map(|(left_out, table)| (*left_out, &table[..]));
            batch.push(&vec![0; tokens as usize], start, tables, [request].into_iter());
            if self.layout().is_recurrent() {
                ensure!(u64::from(slot) < self.plan.state_slots(), "this GPU has no room for the states of {step}");
                batch.keep_state_in(slot);
            }
        }
        let (layout, shape) = (&self.plan.ranks()[0], batch.shape());
        let split_kv = batch.upload(&mut self.cuda, layout, shape)?;
        self.pass = lower(&self.cuda, layout, shape, &split_kv, false)?;
        Ok(())
    }

    pub fn pass(&self) -> &[Instruction] {
        &self.pass
    }

    /// The ops grouped by name, with one op for each layer in a group.
    pub fn by_name(&self) -> Vec<(&'static str, Vec<Op>)> {
        ops::by_name(&self.pass)
    }

    pub fn head(&self) -> Vec<Op> {
        ops::head(&self.pass)
    }

    pub fn top(&self) -> Result<Op> {
        ops::top(self.layout(), self.step.sequences().count())
    }

    /// Tunes the products as the server's warmup does. Returns whether our own kernel was a candidate.
    pub fn tune(&mut self, per_layer: &[Op]) -> Result<bool> {
        let product = |op: &Op| if let Op::MatMul(product) = op { Some(*product) } else { None };
        let products: Vec<MatMul> = per_layer.iter().filter_map(product).collect();
        products.iter().try_for_each(|product| self.cuda.preload(*product))?;
        let has_choice = self.cuda.tune(&products)?.is_some();
        if let Some(trial) = self.cuda.tune_fp8(&products)? {
            println!("  in FP8 {:.1?}, and with 16-bit inputs {:.1?}", trial.fp8, trial.sixteen_bits);
        }
        Ok(has_choice)
    }

    /// Runs the groups of ops in `kinds` layer by layer, and records the time for one layer.
    pub fn time(&mut self, name: &str, by: &str, kinds: &[&[Op]]) -> Result<()> {
        let layers = kinds.first().map_or(0, |per_layer| per_layer.len());
        let ops = Vec::from_iter((0..layers).flat_map(|layer| kinds.iter().map(move |per_layer| per_layer[layer])));
        let seconds = timer::time(self.harness, &mut self.cuda, &ops)? / layers as f64;
        figures::record(&self.key(name), by, seconds, work::of(&ops, &self.step).per(layers as u64))
    }

    /// Top-p sampling overwrites its requests, so they are uploaded before each run, as in a real step.
    pub fn time_sampling(&mut self, name: &str, temperature: f32, top_p: f32) -> Result<()> {
        let requests = self.requests(temperature, top_p);
        let ops = ops::sampling(self.layout(), requests.len(), top_p)?;
        let offset = Sampler::new(self.layout(), requests.len())?.op.requests.offset;
        let reset = |cuda: &mut Cuda| cuda.write(offset, bytemuck::cast_slice(&requests));
        self.head().into_iter().try_for_each(|head| self.cuda.run(head))?;
        let seconds = timer::time_after(self.harness, &mut self.cuda, &reset, &ops)?;
        figures::record(&self.key(name), figures::SHARDWRIGHT, seconds, work::of(&ops[..1], &self.step))
    }

    fn layout(&self) -> &RankLayout {
        &self.plan.ranks()[0]
    }

    fn key(&self, op: &str) -> Key {
        Key::new(&self.name, &self.step, op)
    }

    fn requests(&self, temperature: f32, top_p: f32) -> Vec<SampleRequest> {
        let mut random = fastrand::Rng::with_seed(1);
        let request = |_| {
            let mut request = SampleRequest::new(random.u64(..), temperature, f32::NEG_INFINITY);
            request.top_p = top_p;
            request
        };
        self.step.sequences().map(request).collect()
    }
}

fn most(steps: &[Step], measure: fn(&Step) -> u64) -> u64 {
    steps.iter().map(measure).fold(1, u64::max)
}

fn fp8_scales(format: Format) -> Option<Fp8Scales> {
    match format {
        Format::Fp8ByRow => Some(Fp8Scales { input: InputScale::Token, weights: WeightScales::Rows }),
        Format::Fp8ByBlock => Some(Fp8Scales { input: InputScale::Group, weights: WeightScales::Blocks }),
        Format::Bf16 | Format::Int8 | Format::Int4 | Format::Nvfp4 | Format::Mxfp4 => None,
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use shardwright_kernels::Tensor;
    use shardwright_kernels::cuda::gpus;

    use super::*;
    use crate::arguments::Arguments;
    use crate::workload::{Size, TOP_P};

    /// The full size is too slow to simulate, but capturing a step still validates its shapes and launches.
    #[test]
    #[ignore = "needs the simulated driver: `make test-full` runs it"]
    fn every_step_of_the_full_size_can_be_launched() {
        let (gpus, arguments) = (gpus().unwrap(), Arguments::parse_from(["hardware-check"]));
        let harness = Harness { gpu: &gpus[0], size: Size::Full, overrides: &arguments.overrides };
        let workload = harness.workload();
        let profiled = Format::PROFILED.map(|format| (workload.shape.with_format(format), workload.steps.clone()));
        let cases = workload.hard_loads.into_iter().flat_map(|hard_load| [hard_load.hard, hard_load.easy]);
        let models = profiled.into_iter().chain(cases.map(|case| (case.model, vec![case.step])));
        let families = workload.families.iter().map(|family| (family.sample(), workload.family_steps.clone()));
        for (sample, steps) in families.chain(models.map(|(model, steps)| (model.sample(workload.timed_layers), steps)))
        {
            let mut layers = Layers::zeroed(harness, sample.unwrap(), &steps).unwrap();
            // Run one product first: cuBLAS allocates at first use, which a capture does not allow.
            let workspace = &layers.plan.ranks()[0].workspace;
            let [input, weights, output] = [Buffer::Normed, Buffer::RowParallelInput, Buffer::Projected]
                .map(|buffer| Tensor::new(workspace.region(buffer), 8, 8, layers.cuda.activation_dtype()).unwrap());
            layers.cuda.run(Op::MatMul(MatMul::new(input, weights, output))).unwrap();
            for step in &steps {
                layers.begin(step).unwrap();
                let mut all = Vec::from_iter(ops::described(layers.pass()).into_iter().map(|(_, op)| op));
                all.push(layers.top().unwrap());
                all.extend(ops::sampling(layers.layout(), step.sequences().count(), TOP_P).unwrap());
                let is_split = all.iter().any(|op| matches!(op, Op::PagedAttention(op) if op.split.is_some()));
                let recorded = layers.cuda.capture(0, |device| all.iter().try_for_each(|op| device.run(*op)));
                assert!(recorded.is_ok() && is_split, "{}, {step}: {recorded:?}", layers.name);
            }
        }
    }
}
