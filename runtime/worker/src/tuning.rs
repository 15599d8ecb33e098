//! Times the ways to multiply against each other, on this GPU and this model's shapes.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shardwright_kernels::cuda::{Cuda, LEAST_FP8_TOKENS, Timing};
use shardwright_kernels::{Encoding, MatMul};
use shardwright_planner::layout::{BatchShape, RankLayout, Role};

use crate::batch::doubling_sizes;
use crate::model_runner::ModelRunner;

/// Enough layers' weights to overflow any L2 cache.
const TIMED_LAYERS: usize = 8;

/// What was measured and chosen for one matrix at one batch size.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MatmulTiming {
    matrix: Cow<'static, str>,
    /// Its outputs and inputs on this rank, which tell apart the matrices of one name.
    shape: [usize; 2],
    /// The bits of a weight.
    bits: u64,
    tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    own_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cublas_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fp8_seconds: Option<f64>,
    /// What FP8 was timed against: the choice without it.
    #[serde(skip_serializing_if = "Option::is_none")]
    without_fp8_seconds: Option<f64>,
    chosen: Cow<'static, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    why_not_fp8: Option<String>,
}

impl MatmulTiming {
    /// With nothing measured yet.
    fn new(cuda: &Cuda, matrix: &'static str, tokens: u64, product: MatMul) -> Self {
        let chosen = if cuda.prefers_own(product) { "own" } else { "cublas" }.into();
        Self { matrix: matrix.into(), shape: shape(product), bits: bits(product), tokens, chosen, ..Self::default() }
    }

    fn is_of(&self, matrix: &str, product: MatMul) -> bool {
        (&*self.matrix, self.shape, self.bits) == (matrix, shape(product), bits(product))
    }
}

impl ModelRunner {
    /// The GPU keeps the fastest for each shape. Nothing is timed on the CPU, or if the choice is pinned.
    pub fn tune_matmuls(&mut self) -> Result<Vec<MatmulTiming>> {
        let Some(cuda) = self.backend.cuda() else { return Ok(Vec::new()) };
        let mut choices = Vec::new();
        for tokens in self.plan.graph_sizes() {
            let layouts = self.plan.ranks()[self.rank].with_draft();
            let sets = layouts.map(|layout| like_matmuls(layout, tokens as usize, tokens as usize));
            for (matrix, products) in sets.collect::<Result<Vec<_>>>()?.concat() {
                if let Some(Timing { own, cublas }) = cuda.tune(&products)? {
                    let (own_seconds, cublas_seconds) = (Some(own.as_secs_f64()), Some(cublas.as_secs_f64()));
                    let choice = MatmulTiming::new(cuda, matrix, tokens, products[0]);
                    choices.push(MatmulTiming { own_seconds, cublas_seconds, ..choice });
                }
                self.progress.heartbeat();
            }
        }
        if self.plan.ranks()[self.rank].precision().packed_weights.contains(Encoding::Fp8) {
            self.tune_fp8_matmuls(&mut choices)?;
        }
        Ok(choices)
    }

    /// At each power of two and at the largest step. A trial stands for the sizes down to the one before it.
    fn tune_fp8_matmuls(&mut self, choices: &mut Vec<MatmulTiming>) -> Result<()> {
        let Some(cuda) = self.backend.cuda() else { return Ok(()) };
        let mut trials = Vec::new();
        for tokens in doubling_sizes(&self.plan).filter(|tokens| *tokens >= LEAST_FP8_TOKENS as u64) {
            for (matrix, products) in like_matmuls(&self.plan.ranks()[self.rank], tokens as usize, 0)? {
                trials.push((matrix, tokens, products[0], cuda.tune_fp8(&products)?));
                self.progress.heartbeat();
            }
        }

        // Only now is each verdict final, as one wrong result rules FP8 out for all shapes.
        let (all, mut taken, mut reasons) = (trials.len(), 0, BTreeSet::new());
        for (matrix, tokens, product, timing) in trials {
            if !choices.iter().any(|choice| choice.is_of(matrix, product) && choice.tokens == tokens) {
                choices.push(MatmulTiming::new(cuda, matrix, tokens, product));
            }
            let why_not = cuda.why_not_fp8(product);
            let covered = tokens.next_power_of_two() / 2 + 1..=tokens;
            let own = choices.iter_mut().filter(|choice| choice.is_of(matrix, product));
            for choice in own.filter(|choice| covered.contains(&choice.tokens)) {
                if let Some(timing) = timing.filter(|_| choice.tokens == tokens) {
                    choice.fp8_seconds = Some(timing.fp8.as_secs_f64());
                    choice.without_fp8_seconds = Some(timing.sixteen_bits.as_secs_f64());
                }
                if why_not.is_none() {
                    choice.chosen = "fp8".into();
                }
                choice.why_not_fp8 = why_not.map(str::to_owned);
            }
            taken += usize::from(why_not.is_none());
            reasons.extend(why_not);
        }
        let why = if reasons.is_empty() { "" } else { ". Why not the others: " };
        let reasons = Vec::from_iter(reasons).join("; ");
        tracing::info!("rank {} multiplies {taken} of {all} large shapes in FP8{why}{reasons}", self.rank);
        Ok(())
    }
}

/// The dense products of a pass, in sets of one role, shape and format, by the names that `/info` gives them.
///
/// Each rank makes its own choices, and keeps them by shape and format. So those are left out that all ranks must
/// compute alike: a router's, or they might choose different experts, and those that reach the residual unsummed.
fn like_matmuls(layout: &RankLayout, tokens: usize, logits: usize) -> Result<Vec<(&'static str, Vec<MatMul>)>> {
    let pass = layout.lower_to_inspect(BatchShape::prefill(tokens, logits))?;
    let products = || pass.iter().filter_map(|instruction| Some((instruction.role, instruction.matmul()?)));
    let kind = |product: MatMul| (shape(product), product.weights.packing);
    let is_unsummed = |role| matches!(role, Role::PerLayerProj | Role::DraftHead) && layout.shard.world_size > 1;
    let must_agree = |role| role == Role::Router || is_unsummed(role);
    let untuned = HashSet::<_>::from_iter(products().filter(|(role, _)| must_agree(*role)).map(|(_, op)| kind(op)));
    let mut sets: Vec<(&'static str, Vec<MatMul>)> = Vec::new();
    for (role, product) in products().filter(|(_, product)| !untuned.contains(&kind(*product))) {
        let name = match role {
            _ if layout.is_draft() => "draft",
            Role::QkvProj => "qkv",
            Role::OProj => "attentionOutput",
            Role::GateUpProj => "gateUp",
            Role::DownProj => "down",
            Role::SharedExpert => "sharedGateUp",
            Role::SharedDownProj => "sharedDown",
            Role::LmHead => "head",
            Role::Pooler => continue,
            _ => "other",
        };
        match sets.iter_mut().find(|(each, set)| *each == name && kind(set[0]) == kind(product)) {
            Some((_, set)) => set.extend((set.len() < TIMED_LAYERS).then_some(product)),
            None => sets.push((name, vec![product])),
        }
    }
    Ok(sets)
}

fn shape(product: MatMul) -> [usize; 2] {
    [product.weights.rows, product.weights.columns]
}

fn bits(product: MatMul) -> u64 {
    product.weights.packing.map_or(16, |packing| packing.encoding.bits())
}
