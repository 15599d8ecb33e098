//! Plans of encoder-decoder models, embedders and rerankers.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use shardwright_planner::layout::{BatchShape, Pooling};
use shardwright_planner::{
    Bytes, Dtype, Gpu, GpuNode, Hardware, KvCacheDtype, ModelConfig, Plan, Quantization, Request, Task, plan,
};
use shardwright_tests::fuzz::{graft, seeded, values};

const CLASSES: [(&str, &str); 14] = [
    ("t5", "T5ForConditionalGeneration"),
    ("bart", "BartForConditionalGeneration"),
    ("mbart", "MBartForConditionalGeneration"),
    ("marian", "MarianMTModel"),
    ("m2m_100", "M2M100ForConditionalGeneration"),
    ("blenderbot", "BlenderbotForConditionalGeneration"),
    ("blenderbot-small", "BlenderbotSmallForConditionalGeneration"),
    ("bert", "BertModel"),
    ("bert", "BertForSequenceClassification"),
    ("xlm-roberta", "XLMRobertaForSequenceClassification"),
    ("mpnet", "MPNetForMaskedLM"),
    ("modernbert", "ModernBertModel"),
    ("modernbert", "ModernBertForSequenceClassification"),
    ("mistral", "MistralModel"),
];

/// Has the fields of every family.
fn config((model_type, class): (&str, &str), heads: u64, layers: u64, positions: u64) -> Value {
    let (hidden, width) = (64 * heads, 256 * heads);
    json!({
        "model_type": model_type, "architectures": [class], "vocab_size": 30_522, "id2label": {"0": "score"},
        "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": heads, "max_position_embeddings": positions, "n_positions": positions,
        "d_model": hidden, "d_ff": width, "num_layers": layers, "num_heads": heads,
        "encoder_layers": layers, "encoder_ffn_dim": width, "encoder_attention_heads": heads,
        "decoder_layers": layers, "decoder_ffn_dim": width, "decoder_attention_heads": heads,
    })
}

fn model_with(class: (&str, &str), changes: Value) -> Result<ModelConfig, String> {
    let mut config = config(class, 12, 12, 512);
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config.to_string()).map_err(|error| error.to_string())
}

fn on_gpus(mib: u64) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::labelled("Test", mib), count: 4 })
}

fn planned(model: &ModelConfig) -> Plan {
    plan(model, &Request::default(), &on_gpus(24_000)).unwrap()
}

const QWEN3: (&str, &str) = ("qwen3", "Qwen3ForCausalLM");

#[test]
fn published_sizes_have_their_published_parameter_counts() {
    let t5_small = json!({"d_model": 512, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "vocab_size": 32_128});
    assert_eq!(model_with(CLASSES[0], t5_small).unwrap().parameters(), 60_506_624);
    // bert-base, with its pooler and one label.
    assert_eq!(model_with(CLASSES[8], json!({})).unwrap().parameters(), 109_482_240 + 769);
}

#[test]
fn the_task_follows_from_the_checkpoint() {
    let task = |class, changes| model_with(class, changes).unwrap().task;
    let tasks = CLASSES.map(|class| task(class, json!({})));
    assert_eq!(tasks[..7], [Task::Generate; 7]);
    assert_eq!(
        tasks[7..],
        [Task::Embed, Task::Rerank, Task::Rerank, Task::Embed, Task::Embed, Task::Rerank, Task::Embed]
    );
    assert_eq!(task(QWEN3, json!({})), Task::Generate);
    assert_eq!(task(QWEN3, json!({"pooler_config": {"pooling_type": "LAST"}})), Task::Embed);
    assert_eq!(task(QWEN3, json!({"is_causal": false})), Task::Embed);
}

#[test]
fn without_its_files_an_embedder_pools_as_sentence_transformers_does() {
    for (class, pooling) in
        [(CLASSES[7], Pooling::Mean), (("qwen3", "Qwen3Model"), Pooling::Mean), (QWEN3, Pooling::Last)]
    {
        let mut model = model_with(class, json!({})).unwrap();
        model.task = Task::Embed;
        assert_eq!((planned(&model).ranks()[0].pooling(), model.normalizes_embeddings()), (Some(pooling), false));
    }
}

#[test]
fn a_decoder_that_embeds_has_no_head_and_no_cache_and_takes_the_length_of_its_files() {
    let mut model =
        model_with(QWEN3, json!({"pooler_config": {"pooling_type": "MEAN", "max_seq_length": 300}})).unwrap();
    let embedder = planned(&model);
    assert_eq!((embedder.kv_cache_tokens(), embedder.tightest_rank().kv_cache), (0, Bytes(0)));
    assert_eq!((embedder.max_context_tokens(), embedder.ranks()[0].pooling()), (300, Some(Pooling::Mean)));
    model.task = Task::Generate;
    let generator = planned(&model);
    assert_eq!(generator.max_context_tokens(), 512);
    assert_eq!(generator.tightest_rank().weights - embedder.tightest_rank().weights, Bytes(2 * 30_522 * 768));
}

#[test]
fn encoders_in_f32_are_held_as_f16_and_decoders_still_as_bf16() {
    let dtype = |class| model_with(class, json!({"torch_dtype": "float32"})).unwrap().dtype;
    assert_eq!(
        [CLASSES[0], CLASSES[7], CLASSES[11], QWEN3].map(dtype),
        [Dtype::F16, Dtype::F16, Dtype::F16, Dtype::Bf16]
    );
}

#[test]
fn a_download_has_the_head_that_embedding_leaves_out() {
    let mut model = model_with(QWEN3, json!({})).unwrap();
    let whole = model.checkpoint_bytes();
    model.task = Task::Embed;
    assert_eq!(model.checkpoint_bytes(), whole);
}

#[test]
fn a_step_that_grows_to_the_context_may_have_as_many_sequences() {
    let request = Request { max_batch_sequences: Some(600), ..Request::default() };
    let plan = plan(&model_with(CLASSES[1], json!({})).unwrap(), &request, &Hardware::Cpu).unwrap();
    assert_eq!((plan.max_batch_tokens(), plan.max_batch_sequences()), (512, 512));
}

#[test]
fn quantised_heads_are_split_in_sets_that_fill_groups() {
    let model =
        model_with(QWEN3, json!({"head_dim": 80, "num_attention_heads": 24, "num_key_value_heads": 6})).unwrap();
    let request = Request { shards: Some(2), quantization: Some(Quantization::Int8), ..Request::default() };
    let plan = plan(&model, &request, &Hardware::Cpu).unwrap();
    assert_eq!(Vec::from_iter(plan.ranks().iter().map(|rank| rank.shard.kv_heads.clone())), [0..2, 2..6]);
    assert!(plan.describe(&Hardware::Cpu).contains("unevenly"));
}

#[test]
fn what_cannot_be_served_is_named() {
    for (class, changes, cause) in [
        (CLASSES[8], json!({"id2label": {"0": "no", "1": "yes"}}), "one label"),
        (CLASSES[7], json!({"position_embedding_type": "relative_key"}), "`position_embedding_type`"),
        (CLASSES[7], json!({"pooler_config": {"pooling_type": "a Dense module"}}), "a Dense module"),
        (CLASSES[1], json!({"encoder_attention_heads": 6}), "`encoder_attention_heads`"),
        (CLASSES[3], json!({"share_encoder_decoder_embeddings": false}), "`share_encoder_decoder_embeddings`"),
        (CLASSES[0], json!({"feed_forward_proj": "gated-mish"}), "`feed_forward_proj`"),
    ] {
        let error = model_with(class, changes).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    for (class, task, request, cause) in [
        (CLASSES[7], Task::Generate, Request::default(), "Its own task is embed"),
        (CLASSES[7], Task::Rerank, Request::default(), "one label"),
        (CLASSES[0], Task::Embed, Request::default(), "encoder-decoder"),
        (CLASSES[7], Task::Embed, Request { kv_cache_dtype: KvCacheDtype::Fp8, ..Request::default() }, "no KV cache"),
        (CLASSES[1], Task::Generate, Request { max_batch_tokens: Some(511), ..Request::default() }, "(511) must be"),
    ] {
        let mut model = model_with(class, json!({})).unwrap();
        model.task = task;
        let error = plan(&model, &request, &Hardware::Cpu).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_decoder_s_products_allow_int16_in_a_prompt_or_where_8_bits_are_too_few() {
    let (int8, prompt, decode) = (Some(Quantization::Int8), BatchShape::prefill(4, 4), BatchShape::decode(4));
    for (class, quantization, shape, expected) in [
        (CLASSES[0], int8, prompt, [true, true]),
        (QWEN3, int8, prompt, [false, true]),
        (QWEN3, None, prompt, [true, true]),
        (QWEN3, None, decode, [false, false]),
    ] {
        let request = Request { quantization, ..Request::default() };
        let plan = plan(&model_with(class, json!({})).unwrap(), &request, &Hardware::Cpu).unwrap();
        let step = plan.ranks()[0].lower_to_inspect(shape).unwrap();
        let all = Vec::from_iter(step.iter().filter_map(|instruction| Some(instruction.matmul()?.allows_int16)));
        assert_eq!([all[0], all[all.len() - 1]], expected, "{class:?} with {quantization:?}");
    }
}

prop_compose! {
    fn configs()(class in select(&CLASSES[..]), heads in 1..17u64, layers in 1..13u64, positions in 3..20_000u64) -> Value {
        config(class, heads, layers, positions)
    }
}

prop_compose! {
    fn requests()(
        shards in prop::option::of(1..4u32),
        max_context_tokens in prop::option::weighted(0.3, 1..2000u64),
        max_batch_tokens in prop::option::weighted(0.3, 1..30_000u64),
        max_batch_sequences in prop::option::of(1..600u64),
        is_quantized: bool,
    ) -> Request {
        let quantization = is_quantized.then_some(Quantization::Int8);
        Request { shards, max_context_tokens, max_batch_tokens, max_batch_sequences, quantization, ..Request::default() }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_step_of_either_stack_fits_the_workspace(
        config in configs(), request in requests(), on_gpu: bool, tokens: Index, sequences: Index,
    ) {
        let (model, hardware) = (ModelConfig::parse(&config.to_string()).unwrap(), if on_gpu { on_gpus(24_000) } else { Hardware::Cpu });
        let Ok(plan) = plan(&model, &request, &hardware) else { return Ok(()) };
        prop_assert!(plan.max_batch_tokens() >= plan.max_context_tokens());
        prop_assert_eq!(plan.full_sequences() > 0, model.task == Task::Generate);
        let tokens = 1 + tokens.index(plan.max_batch_tokens() as usize);
        let shape = BatchShape::prefill(tokens, 1 + sequences.index(tokens.min(plan.max_batch_sequences() as usize)));
        let of_encoder = BatchShape { is_encoder: true, logits: if model.is_encoder_decoder() { 0 } else { shape.logits }, ..shape };
        for (rank, memory) in plan.ranks().iter().zip(plan.memory()) {
            prop_assert!(rank.lower_to_inspect(shape).is_ok() && rank.lower_to_inspect(of_encoder).is_ok());
            prop_assert!(rank.arena_bytes() + memory.reserve == memory.total() && memory.total() <= memory.budget);
        }
    }

    #[test]
    fn a_pod_gets_the_operators_layout_from_its_plan_and_its_pruned_config(
        config in configs(), request in requests(), mib in 2000..30_000u64,
    ) {
        let pruned = ModelConfig::parse(&ModelConfig::prune_json(&config.to_string()).unwrap()).unwrap();
        let Ok(first) = plan(&pruned, &request, &on_gpus(mib)) else { return Ok(()) };
        let given = Request {
            shards: Some(first.shards()),
            max_context_tokens: Some(first.max_context_tokens()),
            max_batch_tokens: Some(first.max_batch_tokens()),
            max_batch_sequences: Some(first.max_batch_sequences()),
            ..request
        };
        let second = plan(&ModelConfig::parse(&config.to_string()).unwrap(), &given, &on_gpus(mib)).unwrap();
        prop_assert_eq!(first.ranks(), second.ranks());
        let roomier = first.refit(|_| (Bytes::mib(90_000), Bytes(0))).unwrap();
        prop_assert!(roomier.max_batch_tokens() <= first.rehearsal().max_batch_tokens());
    }

    #[test]
    fn a_damaged_config_is_refused_or_planned(
        mut config in configs(),
        damage in prop::collection::vec((prop::collection::vec(any::<Index>(), 1..3), values("gelu relu MEAN")), 1..3),
    ) {
        damage.into_iter().for_each(|(path, value)| graft(&mut config, &path, value));
        if let Ok(model) = ModelConfig::parse(&config.to_string()) {
            let plan = plan(&model, &Request::default(), &Hardware::Cpu).unwrap();
            prop_assert!(plan.max_context_tokens() >= 1 && !plan.describe(&Hardware::Cpu).is_empty());
        }
    }
}
