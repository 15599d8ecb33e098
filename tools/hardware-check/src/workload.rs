//! What is served and timed, at each size.

use clap::ValueEnum;

use crate::family::{self, Family};
use crate::figures::Key;
use crate::model::{Format, LLAMA_1B, LLAMA_8B, Model, QWEN_EXPERTS, Shape, TINY, TINY_EXPERTS};
use crate::step::Step;

/// In tokens a second, for one stream of Llama-3.1-8B on an H100.
pub const GOAL: f64 = 190.0;
pub const TOP_P: f32 = 0.9;
const TINY_SIZING: &str = "--max-context 64 --max-batch-tokens 16 --max-batch-sequences 2";

// Names of ops, or of sequences of ops, that the checks and the report share.
pub const ATTENTION: &str = "attention";
pub const PRODUCTS: &str = "products";
pub const MLP: &str = "MLP";
pub const LAYER: &str = "whole layer";
pub const GREEDY: &str = "greedy";
pub const NUCLEUS: &str = "top-p";
pub const COLLECTIVES: [&str; 3] = ["all-reduce in f32", "all-reduce in bf16", "all-gather"];
pub const SEND: &str = "send";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Size {
    Full,
    /// Few cases and a tiny model, which the simulated driver can manage
    Small,
}

pub struct Workload {
    pub shape: Shape,
    /// Flags for `shardwright serve`.
    pub sizing: &'static str,
    pub decode: Load,
    pub prefill: Load,
    pub batch: Load,
    /// Of the draft model that is timed.
    pub draft_shape: Shape,
    /// The draft tokens of a step whose results are checked.
    pub drafts: u64,
    /// The steps whose ops are profiled. The first decodes one sequence, and the second prefills a new prompt.
    pub steps: Vec<Step>,
    /// The layers over which an op is timed. At the full size, their weights overflow any L2 cache.
    pub timed_layers: u64,
    pub hard_loads: Vec<HardLoad>,
    pub families: &'static [Family],
    pub family_steps: Vec<Step>,
    /// The token counts at which collectives are timed: for a decode step, and for a prefill.
    pub collective_tokens: [usize; 2],
    pub comparison: Comparison,
}

/// The model whose output is compared with transformers, which runs it in float32 on the same GPU.
pub struct Comparison {
    pub shape: Shape,
    pub sizing: &'static str,
    pub longest_prompt: u64,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub concurrency: u64,
    pub requests: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

/// A load that a naive implementation serves slowly, and an easy one to compare it with.
pub struct HardLoad {
    pub title: String,
    pub hard: Case,
    pub easy: Case,
}

#[derive(Clone)]
pub struct Case {
    pub model: Model,
    pub step: Step,
    pub op: &'static str,
}

impl Case {
    pub fn key(&self) -> Key {
        Key::new(self.model, &self.step, self.op)
    }
}

impl Workload {
    pub fn of(size: Size) -> Self {
        match size {
            Size::Full => Self::full(),
            Size::Small => Self::small(),
        }
    }

    fn full() -> Self {
        let turn = [Step::even(1, 24, 32768), Step::even(1, 1, 32768)];
        let mixed = Step::mixed_and_even(64, 32768, 512);
        let others = [(1, 1, 256), (1, 2048, 2048), (1, 2048, 32768), (16, 1, 1024), (256, 1, 1024)];
        let others = others.map(|(sequences, tokens, context)| Step::even(sequences, tokens, context));
        Self {
            shape: LLAMA_8B,
            sizing: "--max-context 4096",
            decode: Load { concurrency: 1, requests: 2, prompt_tokens: 8, output_tokens: 256 },
            prefill: Load { concurrency: 1, requests: 4, prompt_tokens: 2048, output_tokens: 1 },
            batch: Load { concurrency: 32, requests: 32, prompt_tokens: 128, output_tokens: 128 },
            draft_shape: LLAMA_1B,
            drafts: 15,
            steps: [&others[..], &turn, &mixed].concat(),
            timed_layers: 4,
            hard_loads: vec![
                cached_prefix_load(LLAMA_8B, turn),
                mixed_batch_load(LLAMA_8B, mixed),
                fp8_load(LLAMA_8B, Format::Fp8ByRow, 256),
                fp8_load(LLAMA_8B, Format::Fp8ByRow, 2048),
                fp8_load(LLAMA_8B, Format::Fp8ByBlock, 2048),
                expert_load(QWEN_EXPERTS, Format::Bf16, 2048),
                expert_load(QWEN_EXPERTS, Format::Bf16, 8192),
                expert_load(QWEN_EXPERTS, Format::Int4, 8192),
                top_p_load(LLAMA_8B, 64),
            ],
            families: family::FULL,
            family_steps: vec![Step::even(1, 1, 4096), Step::even(32, 1, 4096), Step::even(1, 2048, 4096)],
            collective_tokens: [1, 2048],
            comparison: Comparison {
                shape: Shape { layers: 4, vocab: 32_000, ..LLAMA_8B },
                sizing: "--max-context 8192 --memory-fraction 0.3",
                longest_prompt: 5000,
            },
        }
    }

    fn small() -> Self {
        Self {
            shape: TINY,
            sizing: TINY_SIZING,
            decode: Load { concurrency: 1, requests: 1, prompt_tokens: 2, output_tokens: 4 },
            prefill: Load { concurrency: 1, requests: 1, prompt_tokens: 16, output_tokens: 1 },
            batch: Load { concurrency: 2, requests: 2, prompt_tokens: 2, output_tokens: 3 },
            draft_shape: Shape { layers: 1, ..TINY },
            drafts: 2,
            steps: vec![Step::even(1, 1, 20), Step::even(1, 3, 3)],
            timed_layers: 1,
            hard_loads: vec![
                cached_prefix_load(TINY, [Step::even(1, 3, 520), Step::even(1, 1, 520)]),
                mixed_batch_load(TINY, Step::mixed_and_even(3, 200, 8)),
                fp8_load(TINY, Format::Fp8ByRow, 36),
                fp8_load(TINY, Format::Fp8ByBlock, 36),
                expert_load(TINY_EXPERTS, Format::Bf16, 12),
                expert_load(TINY_EXPERTS, Format::Int4, 12),
                top_p_load(TINY, 2),
            ],
            families: family::SMALL,
            family_steps: vec![Step::even(2, 1, 20), Step::even(1, 3, 3)],
            collective_tokens: [1, 16],
            comparison: Comparison { shape: TINY, sizing: TINY_SIZING, longest_prompt: 20 },
        }
    }
}

fn cached_prefix_load(shape: Shape, steps: [Step; 2]) -> HardLoad {
    attention_load("a turn on a cached prefix / one token", shape, steps)
}

fn mixed_batch_load(shape: Shape, steps: [Step; 2]) -> HardLoad {
    attention_load("a mixed batch / an even one", shape, steps)
}

fn attention_load(title: &str, shape: Shape, steps: [Step; 2]) -> HardLoad {
    let [hard, easy] = steps.map(|step| Case { model: shape.with_format(Format::Bf16), step, op: ATTENTION });
    HardLoad { title: format!("Attention of {title}, {}", hard.step), hard, easy }
}

fn fp8_load(shape: Shape, format: Format, tokens: u64) -> HardLoad {
    let case = |format| Case { model: shape.with_format(format), step: Step::even(1, tokens, tokens), op: PRODUCTS };
    HardLoad {
        title: format!("Products in {format} / bf16, {tokens} tokens"),
        hard: case(format),
        easy: case(Format::Bf16),
    }
}

fn expert_load(shape: Shape, format: Format, tokens: u64) -> HardLoad {
    let case = |model| Case { model, step: Step::even(1, tokens, tokens), op: MLP };
    let (hard, easy) = (case(shape.with_format(format)), case(shape.dense_equivalent().with_format(Format::Bf16)));
    HardLoad { title: format!("Experts in {format} / a dense MLP, {tokens} tokens"), hard, easy }
}

fn top_p_load(shape: Shape, sequences: u64) -> HardLoad {
    let case = |op| Case { model: shape.with_format(Format::Bf16), step: Step::even(sequences, 1, 1), op };
    HardLoad {
        title: format!("Drawing with top-p / greedily, {sequences} rows"),
        hard: case(NUCLEUS),
        easy: case(GREEDY),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hard_and_easy_attention_loads_read_as_many_keys() {
        for size in [Size::Full, Size::Small] {
            let hard_loads =
                Workload::of(size).hard_loads.into_iter().filter(|hard_load| hard_load.hard.op == ATTENTION);
            let is_even = hard_loads.map(|hard_load| hard_load.hard.step.keys() == hard_load.easy.step.keys());
            assert_eq!(Vec::from_iter(is_even), [true; 2]);
        }
    }
}
