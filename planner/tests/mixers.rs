//! What holds for every shape of the families with recurrent layers, latent attention, or several kinds of head.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use serde_json::{Value, json};
use shardwright_ops::{Bytes, Device, Element, Op, Precision, Region, Result, Tensor};
use shardwright_planner::layout::{Action, BatchShape};
use shardwright_planner::{Gpu, GpuNode, Hardware, ModelConfig, Plan, Quantization, Request, plan};
use shardwright_tests::fuzz::{graft, seeded, values};

const FAMILIES: [&str; 10] = [
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma4_text",
    "gpt_oss",
    "glm4_moe",
    "minimax_m2",
    "deepseek_v3",
    "nemotron_h",
    "olmo3",
];

prop_compose! {
    fn configs()(
        family in prop::sample::select(&FAMILIES[..]), [kv_heads, group, key_heads, value_group] in [1..5u64, 1..4, 1..6, 1..4],
        sizes in prop::array::uniform8(1..9u64), experts in 2..12u64, options: [bool; 4],
    ) -> Value {
        let [hidden, mlp, expert, shared] = std::array::from_fn(|index| 32 * sizes[index]);
        let [head, other_head, key, value] = std::array::from_fn(|index| 16 * sizes[4 + index]);
        let parts = [
            json!({
                "model_type": family, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": 12,
                "num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads, "head_dim": head,
                "vocab_size": 500, "max_position_embeddings": 20_000, "sliding_window": (family != "nemotron_h").then_some(100),
            }),
            json!({
                "num_local_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": expert, "n_group": 1,
                "topk_group": 1, "shared_expert_intermediate_size": shared, "moe_shared_expert_intermediate_size": shared,
                "moe_latent_size": options[0].then_some(64), "enable_moe_block": options[0],
            }),
            json!({
                "linear_num_key_heads": key_heads, "linear_num_value_heads": key_heads * value_group,
                "linear_key_head_dim": key, "linear_value_head_dim": value, "n_groups": key_heads,
                "mamba_num_heads": key_heads * value_group, "ssm_state_size": key, "mamba_head_dim": value,
                "hybrid_override_pattern": "MEM*-MEM*EME",
            }),
            json!({
                "global_head_dim": other_head, "num_global_key_value_heads": 1, "attention_k_eq_v": options[1],
                "num_kv_shared_layers": if options[2] { 5 } else { 0 }, "vocab_size_per_layer_input": 500,
                "hidden_size_per_layer_input": if options[3] { 32 } else { 0 }, "kv_lora_rank": other_head,
                "q_lora_rank": options[1].then_some(96), "qk_nope_head_dim": key, "v_head_dim": value,
            }),
        ];
        parts.iter().flat_map(|part| part.as_object().unwrap().clone()).collect()
    }
}

prop_compose! {
    fn requests()(
        shards in 1..7u32, max_batch_tokens in prop::option::of(1..3000u64), max_batch_sequences in prop::option::of(1..300u64),
        quantization in prop::option::weighted(0.3, prop::sample::select(&Quantization::ALL[..])),
    ) -> Request {
        Request { shards: Some(shards), max_batch_tokens, max_batch_sequences, quantization, ..Request::default() }
    }
}

fn node(mib: u64) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::labelled("Test", mib), count: 8 })
}

fn planned(config: &Value, request: &Request, hardware: &Hardware) -> Option<Plan> {
    let model = ModelConfig::parse(&config.to_string()).unwrap();
    let shards = request.shards.map(|shards| shards.min(model.max_shards()));
    plan(&model, &Request { shards, ..request.clone() }, hardware).ok()
}

/// Has only the formats of a device, which is all that validating an op asks of it.
struct Formats(Precision, bool);

#[rustfmt::skip]
impl Device for Formats {
    fn precision(&self) -> Precision { self.0 }
    fn activation_dtype(&self) -> Element { if self.1 { Element::Half(self.0.dtype) } else { Element::F32 } }
    fn allocate(&mut self, _: Bytes) -> Result<()> { unreachable!() }
    fn write(&mut self, _: u64, _: &[u8]) -> Result<()> { unreachable!() }
    fn read(&mut self, _: u64, _: &mut [u8]) -> Result<()> { unreachable!() }
    fn run(&mut self, _: Op) -> Result<()> { unreachable!() }
    fn all_reduce(&mut self, _: Tensor, _: Region) -> Result<Tensor> { unreachable!() }
    fn all_reduce_output(&self, _: Tensor, _: Region) -> Tensor { unreachable!() }
    fn all_gather(&mut self, _: Tensor) -> Result<()> { unreachable!() }
}

fn assert_valid_ops(plan: &Plan) {
    let (tokens, sequences) = (plan.max_batch_tokens() as usize, plan.max_batch_sequences() as usize);
    for rank in plan.ranks() {
        let device = Formats(rank.precision(), plan.is_on_gpus());
        for shape in [
            BatchShape::prefill(tokens, sequences),
            BatchShape::prefill(tokens.div_ceil(3), 0),
            BatchShape::decode(sequences),
        ] {
            for instruction in rank.lower_to_inspect(shape).unwrap() {
                if let Action::Run(op) = instruction.action {
                    op.validate(&device, rank.arena_bytes().0 as usize).unwrap();
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..seeded() })]

    #[test]
    fn every_op_of_every_step_is_valid(config in configs(), request in requests(), on_gpu: bool) {
        planned(&config, &request, &if on_gpu { node(9000) } else { Hardware::Cpu }).iter().for_each(assert_valid_ops);
    }

    #[test]
    fn the_ranks_read_every_weight_and_their_arenas_hold_everything_once(config in configs(), request in requests()) {
        let Some(plan) = planned(&config, &request, &node(9000)) else { return Ok(()) };
        let mut rectangles: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (rank, memory) in plan.ranks().iter().zip(plan.memory()) {
            let mut regions = Vec::new();
            for slice in rank.weights.slices() {
                regions.push(Region { offset: slice.offset, bytes: slice.bytes().0 });
                let corners = [slice.rows.start, slice.rows.end, slice.columns.start, slice.columns.end];
                rectangles.entry((slice.name, slice.shape)).or_default().insert(corners);
            }
            let caches = rank.state_tensors().into_iter().chain(rank.kv_cache_tensors());
            regions.extend(rank.workspace.regions());
            regions.extend(caches.map(|each| Region { offset: each.offset, bytes: each.bytes() as u64 }));
            prop_assert!(regions.is_sorted_by(|a, b| a.end() <= b.offset), "regions overlap");
            prop_assert_eq!(regions[regions.len() - 1].end(), rank.arena_bytes().0);
            prop_assert!(rank.arena_bytes() + memory.reserve == memory.total() && memory.total() <= memory.budget);
        }
        let mut parameters = 0;
        for ((name, shape), rectangles) in rectangles {
            let area: u64 = rectangles.iter().map(|[top, bottom, left, right]| (bottom - top) * (right - left)).sum();
            prop_assert_eq!(area, shape.iter().product::<u64>(), "{}", name);
            parameters += area;
        }
        prop_assert_eq!(parameters, plan.model().parameters());
    }

    #[test]
    fn a_pod_that_is_given_the_plan_has_as_much_cache(config in configs(), request in requests(), mib in 3200..5000u64) {
        let Some(first) = planned(&config, &request, &node(mib)) else { return Ok(()) };
        let pinned = Request {
            max_context_tokens: Some(first.max_context_tokens()),
            max_batch_tokens: Some(first.max_batch_tokens()),
            max_batch_sequences: Some(first.max_batch_sequences()),
            ..request
        };
        let in_pod = planned(&config, &pinned, &node(mib)).unwrap();
        // The pod may need fewer graphs than the default batch does, which leaves it a little more room.
        prop_assert!(in_pod.state_slots() >= first.state_slots());
        prop_assert!(in_pod.kv_cache_tokens() >= first.kv_cache_tokens());
    }

    #[test]
    fn a_damaged_config_is_refused_or_gives_valid_ops(
        mut config in configs(),
        damage in prop::collection::vec((prop::collection::vec(any::<prop::sample::Index>(), 1..2), values("M * E")), 1..4),
    ) {
        damage.into_iter().for_each(|(path, value)| graft(&mut config, &path, value));
        if let Ok(model) = ModelConfig::parse(&config.to_string()) {
            plan(&model, &Request::default(), &node(9000)).iter().for_each(assert_valid_ops);
        }
    }
}
