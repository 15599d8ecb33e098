//! The minimum bytes and FLOPs of an op, with each input read once and each output written once.

use shardwright_kernels::{BLOCK, Op, Recurrence, Routing, Tensor};

use crate::figures::Work;
use crate::step::Step;

pub fn of(ops: &[Op], step: &Step) -> Work {
    ops.iter().map(|op| of_one(*op, step)).sum()
}

/// If tokens choose evenly: the share of the experts that some token chooses, and this rank's share of the choices.
fn shares(routing: Routing) -> (f64, f64) {
    let (tokens, top_k, experts) = (routing.topk_weights.rows, routing.topk_weights.columns, routing.experts as f64);
    (1.0 - (1.0 - top_k as f64 / experts).powi(tokens as i32), routing.local_experts as f64 / experts)
}

fn of_one(op: Op, step: &Step) -> Work {
    let moving = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.bytes()).sum::<usize>();
    let floats = |count: usize| count * size_of::<f32>();
    // A state is written by every sequence, and read by those that do not start in this step.
    let state_passes: usize = step.sequences().map(|(tokens, context)| 1 + usize::from(context > tokens)).sum();
    let (bytes, flops) = match op {
        Op::MatMul(op) => (moving(&[op.input, op.weights, op.output]), 2 * op.output.count() * op.input.columns),
        Op::ExpertMatMul(op) => {
            let ((chosen, own), flops) = (shares(op.routing), 2 * op.output.count() * op.input.columns);
            let bytes = chosen * op.weights.bytes() as f64 + own * moving(&[op.input, op.output]) as f64;
            return Work { bytes, flops: own * flops as f64 };
        }
        Op::BatchedMatMul(op) => {
            let outputs = op.input.rows * op.weights.rows;
            (moving(&[op.input, op.weights]) + outputs * op.output.element.bytes(), 2 * outputs * op.weights.columns)
        }
        Op::PagedAttention(op) => {
            let (shape, (keys, pairs)) = (op.shape(), step.keys_and_pairs(op.window));
            let each_key = shape.page_elements() / BLOCK * op.cache.blocks.element.bytes();
            let inputs = op.output.rows * op.heads() * shape.head_dim + usize::from(op.is_gated) * op.output.count();
            let bytes = floats(inputs) + keys as usize * each_key + op.output.bytes();
            (bytes, 2 * pairs as usize * op.heads() * (shape.head_dim + shape.value_dim()))
        }
        Op::RopeAndCache(op) => {
            let [read, queries, cached] =
                [op.all_heads(), op.heads, 2 * op.cache.kv_heads].map(|heads| op.qkv.rows * heads * op.cache.head_dim);
            (floats(read + queries) + cached * op.cache.blocks.element.bytes(), 0)
        }
        Op::LatentRopeAndCache(op) => {
            let rotated = floats(op.queries.rows * op.heads() * op.rope_dim());
            let cached = op.keys.count() * op.cache.blocks.element.bytes();
            (moving(&[op.queries, op.keys, op.unrotated]) + rotated + cached, 0)
        }
        Op::QkSquares(op) => (floats(op.qkv.rows * (op.widths[0] + op.widths[1])) + op.output.bytes(), 0),
        Op::CausalConv(op) => {
            let states = floats(state_passes * op.states.columns);
            (moving(&[op.weights, op.output, op.output]) + states, 2 * op.output.count() * op.width())
        }
        Op::RecurrentScan(op) => {
            // Token by token, these are `k ⊗ v` and `Sᵀ q`, and for the delta rule `Sᵀ k`.
            let products = if op.heads.recurrence == Recurrence::GatedDeltaNet { 3 } else { 2 };
            let states = floats(state_passes * op.heads.scan_state());
            (moving(&[op.qkv, op.output]) + states, 2 * products * op.output.rows * op.heads.scan_state())
        }
        Op::GatedRmsNorm(op) => (moving(&[op.input, op.input, op.output]), 0),
        Op::FusedAddRmsNorm(op) => {
            let written = op.update.into_iter().flat_map(|update| [update, op.residual]).chain(op.output);
            (op.residual.bytes() + moving(&Vec::from_iter(written)), 0)
        }
        Op::Activate(op) => (floats(op.output.count() << usize::from(op.is_gated())) + op.output.bytes(), 0),
        Op::SoftCap(op) => (2 * op.values.bytes(), 0),
        Op::SelectExperts(op) => (op.scores.bytes(), 0),
        Op::MoeSum(op) => {
            let own_rows = op.rows.bytes() * op.routing.local_experts / op.routing.experts;
            (own_rows + op.shared.map_or(0, Tensor::bytes) + op.output.bytes(), 0)
        }
        Op::Sample(op) => (op.logits.bytes(), 0),
        Op::TopLogits(op) => (op.logits.bytes(), 0),
        _ => (0, 0),
    };
    Work { bytes: bytes as f64, flops: flops as f64 }
}

#[cfg(test)]
mod tests {
    use shardwright_kernels::Element::{F32, Half, U32};
    use shardwright_kernels::{
        Dtype, Element, ExpertMatMul, KvCache, PagedAttention, RecurrentHeads, RecurrentScan, Region, StateSlots,
    };

    use super::*;

    fn tensor(rows: usize, columns: usize, element: Element) -> Tensor {
        Tensor::new(Region { offset: 0, bytes: 1 << 30 }, rows, columns, element).unwrap()
    }

    #[test]
    fn attention_reads_each_key_once_and_computes_only_what_a_query_may_see() {
        let (list, half) = (tensor(1, 3, U32), Half(Dtype::Bf16));
        let blocks = tensor(100, KvCache::block_elements(8, 128), half);
        let attend = PagedAttention {
            soft_cap: None,
            sinks: None,
            is_gated: false,
            qkv: tensor(3, 48 * 128, F32),
            cache: KvCache {
                page_start: 0,
                latent_dim: None,
                blocks,
                kv_heads: 8,
                head_dim: 128,
                positions: list,
                table_starts: list,
                tables: list,
            },
            scale: 1.0,
            window: None,
            key_counts: None,
            position_bias: None,
            split: None,
            output_scale: 1.0,
            output: tensor(3, 32 * 128, half),
        };
        let work = of(&[Op::PagedAttention(attend)], &Step::even(1, 3, 1000));
        assert_eq!(work.bytes, f64::from(1000 * 4096 + 3 * 4096 * (4 + 2)));
        assert_eq!(work.flops, f64::from((998 + 999 + 1000) * 4 * 4096));

        let sliding = PagedAttention { window: 100.try_into().ok(), ..attend };
        let work = of(&[Op::PagedAttention(sliding)], &Step::even(1, 3, 1000));
        assert_eq!([work.bytes, work.flops], [102 * 4096 + 3 * 4096 * (4 + 2), 300 * 4 * 4096].map(f64::from));

        let cache = KvCache { kv_heads: 1, head_dim: 576, latent_dim: Some(512), ..attend.cache };
        let work = of(&[Op::PagedAttention(PagedAttention { cache, ..attend })], &Step::even(1, 3, 1000));
        assert_eq!(work.bytes, f64::from(1000 * 576 * 2 + 3 * 8 * (576 * 4 + 512 * 2)));
        assert_eq!(work.flops, f64::from((998 + 999 + 1000) * 2 * 8 * (576 + 512)));
    }

    #[test]
    fn one_token_reads_only_its_own_experts_and_many_read_all() {
        let weights_read = |tokens: usize| {
            let (topk_weights, lists) = (tensor(tokens, 2, F32), tensor(1, 1, U32));
            let routing = Routing { experts: 16, first_local: 0, local_experts: 16, topk_weights, lists };
            let (input, output) = (tensor(2 * tokens, 8, F32), tensor(2 * tokens, 8, F32));
            let op = ExpertMatMul { input, gathers: false, weights: tensor(128, 8, F32), bias: None, routing, output };
            (of(&[Op::ExpertMatMul(op)], &Step::even(1, 1, 1)).bytes - 2.0 * input.bytes() as f64).round()
        };
        assert_eq!([weights_read(1), weights_read(500)], [2.0 * 256.0, 16.0 * 256.0]);
    }

    #[test]
    fn a_scan_writes_each_state_and_reads_those_that_go_on() {
        let (recurrence, any) = (Recurrence::GatedDeltaNet, tensor(1, 1, F32));
        let scan = Op::RecurrentScan(RecurrentScan {
            heads: RecurrentHeads { recurrence, key_heads: 1, group: 2, key_dim: 16, value_dim: 32, conv_width: 4 },
            qkv: tensor(6, 96, F32),
            rates: any,
            a_log: any,
            dt_bias: any,
            skip: None,
            dt_limits: [0.0, 1.0],
            states: tensor(100, 1024, F32),
            batch: StateSlots { positions: any, sequence_starts: any, slots: any, decodes: 0 },
            scratch: None,
            output: tensor(6, 64, F32),
        });
        let [prefill, decode] = [Step::even(1, 6, 6), Step::even(6, 1, 9)].map(|step| of(&[scan], &step));
        assert_eq!([prefill.bytes, decode.bytes], [1, 12].map(|states| f64::from(4 * (6 * 160 + states * 1024))));
        assert_eq!(decode.flops, f64::from(6 * 6 * 1024));
    }
}
