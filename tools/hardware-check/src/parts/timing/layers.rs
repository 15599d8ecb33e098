//! A few layers of random weights and cache on the GPU, laid out by the planner.

use anyhow::{Result, ensure};
use shardwright_kernels::Element::F32;
use shardwright_kernels::cuda::{Cuda, Fp8Scales, InputScale, WeightScales};
use shardwright_kernels::{Device, Heads, MatMul, Op, Queries, SampleRequest, SplitKv, Tensor};
use shardwright_planner::{BLOCK_TOKENS, Plan, Region, Request};

use super::fill::Filler;
use super::ops::Ops;
use super::{timer, work};
use crate::figures::{self, Key};
use crate::model::{Format, Model};
use crate::parts::rig::{Rig, alone};
use crate::step::Step;

/// The server's default step. Attention's partial results go into room that grows with it.
const LEAST_BATCH_TOKENS: u64 = 2048;

pub struct Layers<'a> {
    pub cuda: Cuda,
    rig: Rig<'a>,
    model: Model,
    plan: Plan,
    step: Step,
    split: Option<SplitKv>,
}

impl<'a> Layers<'a> {
    /// With room for each of `steps`, and random values in all that they read.
    pub fn new(rig: Rig<'a>, model: Model, steps: &[Step]) -> Result<Self> {
        let mut layers = Self::zeroed(rig, model, steps)?;
        let Self { cuda, plan, .. } = &mut layers;
        let (layout, mut filler) = (&plan.ranks()[0], Filler::new(rig.size));
        layout.weights.matrices().try_for_each(|matrix| filler.weights(cuda, matrix, model.format))?;

        let first = |used: u64, all: u64, region: Region| Region { bytes: region.bytes / all * used, ..region };
        let blocks = most(steps, |step| step.sequences().map(|(_, context)| context.div_ceil(BLOCK_TOKENS)).sum());
        let (workspace, operand, cached) =
            (&layout.workspace, cuda.activation_dtype(), cuda.precision().kv_cache_element());
        for layer in 0..plan.model().layers {
            filler.floats(cuda, first(blocks, plan.kv_blocks(), layout.kv_cache(layer)), cached)?;
        }
        // Any op may be timed by itself, so each has an input from the start.
        let inputs = [
            (workspace.partial, F32),
            (workspace.projected, F32),
            (workspace.normed, operand),
            (workspace.mixed, operand),
        ];
        for (region, element) in inputs {
            filler.floats(cuda, first(most(steps, Step::tokens), plan.max_batch_tokens(), region), element)?;
        }
        Ok(layers)
    }

    fn zeroed(rig: Rig<'a>, model: Model, steps: &[Step]) -> Result<Self> {
        let context = most(steps, |step| step.sequences().map(|(_, context)| context).fold(1, u64::max));
        let (config, request) = model.config_and_request(rig.workload().timed_layers)?;
        let max_batch_tokens = Some(most(steps, Step::tokens).max(LEAST_BATCH_TOKENS));
        let plan = rig.plan(&config, &Request { max_context_tokens: Some(context), max_batch_tokens, ..request })?;
        let layout = &plan.ranks()[0];

        let mut cuda = rig.open(plan.model().precision(), config.head_dim as usize, alone())?;
        cuda.allocate(layout.arena_bytes())?;
        cuda.set_cublas_workspace(layout.workspace.blas)?;
        cuda.write(layout.workspace.frequencies.offset, &F32.encode(config.rope.frequencies(context)))?;
        if let Some(scales) = fp8_scales(model.format) {
            let packed = layout.weights.matrices().filter(|matrix| matrix.packing.is_some());
            let offers = packed.map(|matrix| Ok((matrix.tensor(config.dtype)?, scales.clone())));
            cuda.offer_fp8(offers.collect::<Result<_>>()?)?;
        }
        Ok(Self { cuda, rig, model, plan, step: Step(Vec::new()), split: None })
    }

    /// Writes the step's positions, block tables and splits, and asks for draws at temperature 1.
    pub fn begin(&mut self, step: &Step) -> Result<()> {
        let (mut positions, mut table_starts, mut blocks) = (Vec::new(), Vec::new(), 0);
        for (tokens, context) in step.sequences() {
            positions.extend((context - tokens) as u32..context as u32);
            table_starts.resize(positions.len(), blocks);
            blocks += context.div_ceil(BLOCK_TOKENS) as u32;
        }
        let (model, workspace) = (self.plan.model(), &self.plan.ranks()[0].workspace);
        ensure!(u64::from(blocks) <= self.plan.kv_blocks(), "this GPU has no room for the cache of {step}");
        let words = [&positions[..], &table_starts, &Vec::from_iter(0..blocks)].concat();
        self.cuda.write(workspace.inputs.offset, bytemuck::cast_slice(&words))?;
        let (kv_heads, head_dim) = (model.kv_heads as usize, model.head_dim as usize);
        let queries = Queries {
            heads: Heads { kv_heads, group: model.heads as usize / kv_heads, head_dim },
            positions: &positions,
            table_starts: &table_starts,
            decoding: step.sequences().take_while(|(tokens, _)| *tokens == 1).count(),
        };
        self.split = queries.split(&mut self.cuda, &[None], workspace.attention, workspace.partial)?.pop();
        self.step = step.clone();
        Ok(self.cuda.write(workspace.sample_requests.offset, bytemuck::cast_slice(&self.requests(1.0, 1.0)))?)
    }

    pub fn ops(&self) -> Ops<'_> {
        let (tokens, sequences) = (self.step.tokens() as usize, self.step.sequences().count());
        Ops { plan: &self.plan, tokens, sequences, split: self.split }
    }

    /// Each op of a layer by its name, with its like in the other layers.
    pub fn by_kind(&self) -> Result<Vec<(&'static str, Vec<Op>)>> {
        let layers = (0..self.plan.model().layers).map(|layer| self.ops().layer(layer)).collect::<Result<Vec<_>>>()?;
        let kinds = layers.first().into_iter().flatten().enumerate();
        Ok(kinds.map(|(at, (name, _))| (*name, layers.iter().map(|ops| ops[at].1).collect())).collect())
    }

    /// Chooses how to multiply, as the server's warmup does. Says whether our own kernel was a candidate.
    pub fn tune(&mut self, alike: &[Op]) -> Result<bool> {
        let product = |op: &Op| if let Op::MatMul(product) = op { Some(*product) } else { None };
        let products: Vec<MatMul> = alike.iter().filter_map(product).collect();
        products.iter().try_for_each(|product| self.cuda.preload(*product))?;
        let has_choice = self.cuda.tune(&products)?.is_some();
        if let Some(trial) = self.cuda.tune_fp8(&products)? {
            println!("  in FP8 {:.1?}, and with 16-bit inputs {:.1?}", trial.fp8, trial.sixteen_bits);
        }
        Ok(has_choice)
    }

    /// Records the time of one layer's share of `kinds`, which run layer by layer.
    pub fn time(&mut self, name: &str, by: &str, kinds: &[&[Op]]) -> Result<()> {
        let layers = kinds.first().map_or(0, |alike| alike.len());
        let ops = Vec::from_iter((0..layers).flat_map(|layer| kinds.iter().map(move |alike| alike[layer])));
        let seconds = timer::time(self.rig, &mut self.cuda, &ops)? / layers as f64;
        figures::record(&self.key(name), by, seconds, work::of(&ops, &self.step).per(layers as u64))
    }

    /// Top-p uses its requests up, so they are written before each draw, as they are in a step.
    pub fn time_drawing(&mut self, name: &str, temperature: f32, top_p: f32) -> Result<()> {
        let (requests, ops) = (self.requests(temperature, top_p), self.ops().drawing(top_p)?);
        let offset = self.plan.ranks()[0].workspace.sample_requests.offset;
        let reset = |cuda: &mut Cuda| cuda.write(offset, bytemuck::cast_slice(&requests));
        let head = self.ops().head()?;
        self.cuda.run(Op::MatMul(head))?;
        let seconds = timer::time_after(self.rig, &mut self.cuda, &reset, &ops)?;
        figures::record(&self.key(name), figures::SHARDWRIGHT, seconds, work::of(&ops[..1], &self.step))
    }

    fn key(&self, op: &str) -> Key {
        Key::new(self.model, &self.step, op)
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
        Format::Bf16 | Format::Int8 | Format::Int4 => None,
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use shardwright_kernels::cuda::gpus;

    use super::*;
    use crate::arguments::Arguments;
    use crate::workload::{Size, TOP_P};

    /// The simulator cannot run the full size. Recording a step still checks its shapes and its launches.
    #[test]
    #[ignore = "compiles the kernels once more"]
    fn every_step_of_the_full_size_can_be_launched() {
        let (gpus, arguments) = (gpus().unwrap(), Arguments::parse_from(["hardware-check"]));
        let rig = Rig { gpu: &gpus[0], size: Size::Full, switches: &arguments.switches };
        let workload = rig.workload();
        let profiled = Format::PROFILED.map(|format| (workload.shape.held_in(format), workload.steps.clone()));
        let cases = workload.cliffs.into_iter().flat_map(|cliff| [cliff.hard, cliff.easy]);
        for (model, steps) in profiled.into_iter().chain(cases.map(|case| (case.model, vec![case.step]))) {
            let mut layers = Layers::zeroed(rig, model, &steps).unwrap();
            // cuBLAS allocates at its first product, which it cannot do in a recording.
            let workspace = &layers.plan.ranks()[0].workspace;
            let [input, weights, output] = [workspace.normed, workspace.mixed, workspace.projected]
                .map(|region| Tensor::new(region, 8, 8, layers.cuda.activation_dtype()).unwrap());
            layers.cuda.run(Op::MatMul(MatMul::new(input, weights, output))).unwrap();
            for step in &steps {
                layers.begin(step).unwrap();
                let ops = layers.ops();
                let mut all = Vec::from_iter(layers.by_kind().unwrap().into_iter().flat_map(|(_, alike)| alike));
                all.extend([Op::MatMul(ops.head().unwrap()), ops.top().unwrap()]);
                all.extend(ops.drawing(TOP_P).unwrap());
                let recorded = layers.cuda.capture(0, |device| all.iter().try_for_each(|op| device.run(*op)));
                assert!(recorded.is_ok() && layers.split.is_some(), "{model}, {step}: {recorded:?}");
            }
        }
    }
}
