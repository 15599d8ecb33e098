//! What a draft adds to a plan, and which drafts are refused.

use serde_json::{Value, json};
use shardwright_planner::SpeculativeMethod::{self, Draft, Eagle3, Mtp, Ngram};
use shardwright_planner::layout::Origin;
use shardwright_planner::{Bytes, Gpu, GpuNode, Hardware, ModelConfig, Plan, Refusal, Request, plan, plan_over_nodes};

fn config(name: &str) -> Value {
    let path = format!("{}/tests/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

fn edited(mut config: Value, fields: Value) -> Value {
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

fn llama_3_2_1b() -> Value {
    let sizes = json!({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64});
    edited(edited(config("llama-3.1-8b"), sizes), json!({"tie_word_embeddings": true}))
}

fn eagle3() -> Value {
    edited(config("llama-3.1-8b"), json!({"num_hidden_layers": 1, "draft_vocab_size": 32_000}))
}

fn model(name: &str) -> ModelConfig {
    ModelConfig::parse(&config(name).to_string()).unwrap()
}

fn speculating(name: &str, method: SpeculativeMethod, draft: Option<Value>) -> Result<ModelConfig, String> {
    model(name).with_speculation(method, None, draft.map(|draft| draft.to_string()).as_deref())
}

fn node(count: u32, name: &str) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::known(name).unwrap(), count })
}

fn planned(model: &ModelConfig, hardware: &Hardware) -> Plan {
    plan(model, &Request { max_context_tokens: Some(8192), ..Request::default() }, hardware).unwrap()
}

#[test]
fn a_draft_model_s_weights_and_cache_come_out_of_the_same_budget() {
    let with_draft = speculating("llama-3.1-8b", Draft, Some(llama_3_2_1b())).unwrap();
    let [plain, plan] = [&model("llama-3.1-8b"), &with_draft].map(|model| planned(model, &node(1, "H100")));
    let (before, rank) = (plain.tightest_rank(), plan.tightest_rank());
    // Llama-3.2-1B has 1,235,814,400 parameters, and 16 layers of 8 KV heads of 64.
    assert_eq!((rank.draft_weights, rank.weights - rank.draft_weights), (Bytes(2 * 1_235_814_400), before.weights));
    assert_eq!(rank.draft_kv_cache, Bytes(plan.kv_cache_tokens() * 16 * 8 * 64 * 2 * 2));
    assert!(rank.reserve > before.reserve && rank.workspace >= before.workspace);
    assert!(rank.total() <= rank.budget && rank.budget - rank.total() < Bytes::mib(3));
    assert_eq!(rank.total() - rank.reserve, plan.ranks()[0].arena_bytes());
    assert_eq!(with_draft.checkpoint_bytes(), model("llama-3.1-8b").checkpoint_bytes() + rank.draft_weights);
    assert!(plan.describe(&node(1, "H100")).contains("draft weights 2.30, draft KV cache"));
}

#[test]
fn a_model_that_fits_alone_is_refused_if_its_draft_does_not() {
    let request = Request { max_context_tokens: Some(24_000), ..Request::default() };
    assert!(plan(&model("llama-3.1-8b"), &request, &node(1, "A10G")).is_ok());
    let with_draft = speculating("llama-3.1-8b", Draft, Some(llama_3_2_1b())).unwrap();
    let Err(Refusal::DoesNotFit(rejection)) = plan(&with_draft, &request, &node(1, "A10G")) else { panic!() };
    assert!(rejection.to_string().contains("draft weights 2.30"), "{rejection}");
}

#[test]
fn a_lookup_takes_only_rows_of_logits_and_in_a_hybrid_their_states() {
    let [plain, lookup] = [model("llama-3.1-8b"), speculating("llama-3.1-8b", Ngram, None).unwrap()];
    assert_eq!(planned(&plain, &node(1, "H100")).tightest_rank(), planned(&lookup, &node(1, "H100")).tightest_rank());
    let one = Request { max_batch_sequences: Some(1), ..Request::default() };
    assert_eq!(plan(&lookup, &one, &node(1, "H100")).unwrap().graph_sizes(), [1, 2, 4, 8, 16]);
    let slots = |model| plan(&model, &one, &Hardware::Cpu).unwrap().state_slots();
    assert_eq!(slots(speculating("qwen3.5-27b", Ngram, None).unwrap()), slots(model("qwen3.5-27b")) + 7);
}

#[test]
fn a_head_has_its_own_tensors_by_their_published_names_and_shares_the_rest() {
    let names = |model: ModelConfig, origin| {
        let plan = planned(&model, &Hardware::Cpu);
        let weights = plan.ranks()[0].weights_from(origin);
        Vec::from_iter(weights.last().unwrap().slices().map(|slice| format!("{} {:?}", slice.name, slice.shape)))
    };
    for (all, expected) in [
        (
            names(speculating("deepseek-r1", Mtp, None).unwrap(), Origin::Model),
            [
                "model.layers.61.eh_proj.weight [7168, 14336]",
                "model.layers.61.mlp.experts.255.up_proj.weight [2048, 7168]",
            ],
        ),
        (
            names(speculating("qwen3-next-80b", Mtp, None).unwrap(), Origin::Model),
            ["mtp.fc.weight [2048, 4096]", "mtp.layers.0.self_attn.o_proj.weight [2048, 4096]"],
        ),
        (
            names(speculating("llama-3.1-8b", Eagle3, Some(eagle3())).unwrap(), Origin::DraftModel),
            ["lm_head.weight [32000, 4096]", "layers.0.self_attn.k_proj.weight [1024, 8192]"],
        ),
    ] {
        assert!(expected.iter().all(|name| all.contains(&name.to_string())), "{expected:?}");
        assert!(!all.iter().any(|name| name.contains("embed_tokens")));
    }
}

#[test]
fn pipeline_stages_get_no_draft_and_the_plan_says_so() {
    let with_draft = speculating("llama-3.3-70b", Draft, Some(llama_3_2_1b())).unwrap();
    let over_nodes = |model| plan_over_nodes(model, &Request::default(), &node(4, "A10G"), 1..=4).unwrap();
    let plain = model("llama-3.3-70b");
    let (plan, plain) = (over_nodes(&with_draft), over_nodes(&plain));
    assert!(plan.nodes() > 1 && plan.speculation().is_none() && plan.memory().eq(plain.memory()));
    assert!(plan.describe(&node(4, "A10G")).contains("It does not speculate, since pipeline stages cannot."));
}

#[test]
fn a_draft_that_overflows_one_node_is_refused_and_not_dropped_for_two() {
    let rejection = |name, draft, gpus, nodes| {
        let with_draft = speculating(name, Draft, Some(draft)).unwrap();
        plan_over_nodes(&with_draft, &Request::default(), &node(gpus, "A10G"), nodes).unwrap_err().to_string()
    };
    for nodes in [1..=1, 1..=2] {
        let text = rejection("llama-3.1-8b", config("llama-3.1-8b"), 1, nodes);
        assert!(text.contains(" on 1 GPU ") && text.contains("with no speculation"), "{text}");
        assert!(!text.contains("maxNodes"), "{text}");
    }
    let text = rejection("llama-3.3-70b", llama_3_2_1b(), 4, 1..=1);
    assert!(text.contains("each node), but would not speculate.") && !text.contains("no speculation"), "{text}");
}

#[test]
fn what_does_not_match_is_named() {
    for (name, method, draft, cause) in [
        ("llama-3.1-8b", Draft, Some(config("llama-2-13b")), "its `vocab_size` is 32000, and the model's is 128256"),
        ("llama-3.1-8b", Draft, Some(json!({})), "the draft model's config.json: `architectures` is missing"),
        ("llama-3.1-8b", Draft, Some(eagle3()), "is an EAGLE-3 head: speculate by eagle3"),
        ("llama-3.1-8b", Eagle3, Some(llama_3_2_1b()), "this is no EAGLE-3 head"),
        ("llama-3.3-70b", Eagle3, Some(eagle3()), "8192, the hidden size of the model"),
        ("llama-3.1-8b", Eagle3, Some(edited(eagle3(), json!({"vocab_size": 128_000}))), "another vocabulary"),
        (
            "llama-3.1-8b",
            Eagle3,
            Some(edited(eagle3(), json!({"eagle_aux_hidden_state_layer_ids": [2, 9, 40]}))),
            "32 layers",
        ),
        ("llama-3.1-8b", Mtp, None, "needs a layer for multi-token prediction"),
        ("minimax-m2", Mtp, None, "needs a layer for multi-token prediction"),
        ("llama-3.1-8b", Draft, None, "needs a draft model"),
    ] {
        let error = speculating(name, method, draft).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    // Qwen2.5 pads its vocabulary to 152,064 in its large models, and to 151,936 in its small ones.
    let small = edited(
        config("qwen2.5-72b"),
        json!({"vocab_size": 151_936, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}),
    );
    let with_small = speculating("qwen2.5-72b", Draft, Some(small)).unwrap();
    let error = plan(&with_small, &Request { shards: Some(4), ..Request::default() }, &node(8, "H100")).unwrap_err();
    assert_eq!(error.to_string(), "shards must be from 1 to 2 (all that the draft model splits into), not 4");
}
