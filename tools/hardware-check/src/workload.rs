//! What is served and timed, at each size.

use clap::ValueEnum;

use crate::figures::Key;
use crate::model::{Format, LLAMA_8B, Model, QWEN_EXPERTS, Shape, TINY, TINY_EXPERTS};
use crate::step::Step;

/// In tokens a second, for one stream of Llama-3.1-8B on an H100.
pub const GOAL: f64 = 190.0;
pub const TOP_P: f32 = 0.9;
const TINY_SIZING: &str = "--max-context 64 --max-batch-tokens 16 --max-batch-sequences 2";

// The ops, or runs of ops, that both the parts and the report name.
pub const ATTENTION: &str = "attention";
pub const PRODUCTS: &str = "products";
pub const MLP: &str = "MLP";
pub const LAYER: &str = "whole layer";
pub const GREEDY: &str = "greedy";
pub const NUCLEUS: &str = "top-p";
pub const COLLECTIVES: [&str; 3] = ["all-reduce in f32", "all-reduce in bf16", "all-gather"];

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
    /// The steps whose ops are timed one by one. The first is one stream's, and the second a fresh prompt's.
    pub steps: Vec<Step>,
    /// The layers over which an op is timed. At the full size, their weights overflow any L2 cache.
    pub timed_layers: u64,
    pub cliffs: Vec<Cliff>,
    /// The tokens whose hidden states a collective moves, in a decode step and in a prefill.
    pub collective_tokens: [usize; 2],
    pub comparison: Comparison,
}

/// What is served beside transformers, which holds it in float32 on the same GPU.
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

/// A load that is easy to serve slowly, and an ordinary one to hold it against.
pub struct Cliff {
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
            steps: [&others[..], &turn, &mixed].concat(),
            timed_layers: 4,
            cliffs: vec![
                turn_cliff(LLAMA_8B, turn),
                mixed_cliff(LLAMA_8B, mixed),
                fp8_cliff(LLAMA_8B, Format::Fp8ByRow, 256),
                fp8_cliff(LLAMA_8B, Format::Fp8ByRow, 2048),
                fp8_cliff(LLAMA_8B, Format::Fp8ByBlock, 2048),
                expert_cliff(QWEN_EXPERTS, Format::Bf16, 2048),
                expert_cliff(QWEN_EXPERTS, Format::Bf16, 8192),
                expert_cliff(QWEN_EXPERTS, Format::Int4, 8192),
                top_p_cliff(LLAMA_8B, 64),
            ],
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
            steps: vec![Step::even(1, 1, 20), Step::even(1, 3, 3)],
            timed_layers: 1,
            cliffs: vec![
                turn_cliff(TINY, [Step::even(1, 3, 520), Step::even(1, 1, 520)]),
                mixed_cliff(TINY, Step::mixed_and_even(3, 200, 8)),
                fp8_cliff(TINY, Format::Fp8ByRow, 36),
                fp8_cliff(TINY, Format::Fp8ByBlock, 36),
                expert_cliff(TINY_EXPERTS, Format::Bf16, 12),
                expert_cliff(TINY_EXPERTS, Format::Int4, 12),
                top_p_cliff(TINY, 2),
            ],
            collective_tokens: [1, 16],
            comparison: Comparison { shape: TINY, sizing: TINY_SIZING, longest_prompt: 20 },
        }
    }
}

fn turn_cliff(shape: Shape, steps: [Step; 2]) -> Cliff {
    attention_cliff("a turn on a cached prefix / one token", shape, steps)
}

fn mixed_cliff(shape: Shape, steps: [Step; 2]) -> Cliff {
    attention_cliff("a mixed batch / an even one", shape, steps)
}

fn attention_cliff(title: &str, shape: Shape, steps: [Step; 2]) -> Cliff {
    let [hard, easy] = steps.map(|step| Case { model: shape.held_in(Format::Bf16), step, op: ATTENTION });
    Cliff { title: format!("Attention of {title}, {}", hard.step), hard, easy }
}

fn fp8_cliff(shape: Shape, format: Format, tokens: u64) -> Cliff {
    let case = |format| Case { model: shape.held_in(format), step: Step::even(1, tokens, tokens), op: PRODUCTS };
    Cliff {
        title: format!("Products in {format} / bf16, {tokens} tokens"),
        hard: case(format),
        easy: case(Format::Bf16),
    }
}

fn expert_cliff(shape: Shape, format: Format, tokens: u64) -> Cliff {
    let case = |model| Case { model, step: Step::even(1, tokens, tokens), op: MLP };
    let (hard, easy) = (case(shape.held_in(format)), case(shape.dense_twin().held_in(Format::Bf16)));
    Cliff { title: format!("Experts in {format} / a dense MLP, {tokens} tokens"), hard, easy }
}

fn top_p_cliff(shape: Shape, sequences: u64) -> Cliff {
    let case = |op| Case { model: shape.held_in(Format::Bf16), step: Step::even(sequences, 1, 1), op };
    Cliff { title: format!("Drawing with top-p / greedily, {sequences} rows"), hard: case(NUCLEUS), easy: case(GREEDY) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_of_an_attention_cliff_read_as_many_keys() {
        for size in [Size::Full, Size::Small] {
            let cliffs = Workload::of(size).cliffs.into_iter().filter(|cliff| cliff.hard.op == ATTENTION);
            let is_even = cliffs.map(|cliff| cliff.hard.step.keys() == cliff.easy.step.keys());
            assert_eq!(Vec::from_iter(is_even), [true; 2]);
        }
    }
}
