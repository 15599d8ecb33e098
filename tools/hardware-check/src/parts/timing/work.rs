//! The minimum bytes and FLOPs of an op, with each input read once and each output written once.

use shardwright_kernels::{Op, Tensor};

use crate::figures::Work;
use crate::step::Step;

pub fn of(ops: &[Op], step: &Step) -> Work {
    ops.iter().map(|op| of_one(*op, step)).sum()
}

fn of_one(op: Op, step: &Step) -> Work {
    let moving = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.bytes()).sum::<usize>();
    let (bytes, flops) = match op {
        Op::MatMul(op) => (moving(&[op.input, op.weights, op.output]), 2 * op.output.count() * op.input.columns),
        // At the timed sizes every expert gets tokens, so all of the weights are read.
        Op::ExpertMatMul(op) => (moving(&[op.input, op.weights, op.output]), 2 * op.output.count() * op.input.columns),
        Op::PagedAttention(op) => {
            let each_key = 2 * op.cache.kv_heads * op.cache.head_dim * op.cache.blocks.element.bytes();
            let queries = op.output.count() * op.qkv.element.bytes();
            let bytes = queries + step.keys() as usize * each_key + op.output.bytes();
            (bytes, 4 * step.causal_pairs() as usize * op.output.columns)
        }
        Op::RopeAndCache(op) => {
            let cached = op.qkv.rows * 2 * op.cache.kv_heads * op.cache.head_dim;
            let queries = (op.qkv.count() - cached) * op.qkv.element.bytes();
            (op.qkv.bytes() + queries + cached * op.cache.blocks.element.bytes(), 0)
        }
        Op::FusedAddRmsNorm(op) => (moving(&[op.residual, op.update, op.residual, op.output]), 0),
        Op::Activate(op) => (moving(&[op.input, op.output]), 0),
        Op::TopkSoftmax(op) => (op.scores.bytes(), 0),
        Op::MoeSum(op) => (moving(&[op.rows, op.output]), 0),
        Op::Sample(op) => (op.logits.bytes(), 0),
        Op::TopLogits(op) => (op.logits.bytes(), 0),
        _ => (0, 0),
    };
    Work { bytes: bytes as f64, flops: flops as f64 }
}

#[cfg(test)]
mod tests {
    use shardwright_kernels::Element::{F32, Half, U32};
    use shardwright_kernels::{Dtype, KvCache, PagedAttention, Region};

    use super::*;

    #[test]
    fn attention_reads_each_key_once_and_computes_only_what_a_query_may_see() {
        let tensor = |rows, columns, element| Tensor::new(Region { offset: 0, bytes: 1 << 30 }, rows, columns, element);
        let (list, half) = (tensor(1, 3, U32).unwrap(), Half(Dtype::Bf16));
        let blocks = tensor(100, KvCache::block_elements(8, 128), half).unwrap();
        let attend = PagedAttention {
            qkv: tensor(3, 48 * 128, F32).unwrap(),
            cache: KvCache { blocks, kv_heads: 8, head_dim: 128, positions: list, table_starts: list, tables: list },
            scale: 1.0,
            window: None,
            key_counts: None,
            position_bias: None,
            split: None,
            output_scale: 1.0,
            output: tensor(3, 32 * 128, half).unwrap(),
        };
        let work = of(&[Op::PagedAttention(attend)], &Step::even(1, 3, 1000));
        assert_eq!(work.bytes, f64::from(1000 * 4096 + 3 * 4096 * (4 + 2)));
        assert_eq!(work.flops, f64::from((998 + 999 + 1000) * 4 * 4096));
    }
}
