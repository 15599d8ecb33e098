//! Every encoder-decoder family gives on the CPU what transformers gives.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::encoder_decoders::{
    Agreement, Bounds, Case, RANDOM_F16, RANDOM_INT8, cases, generate, greedy_cases,
};
use shardwright_tests::encoder_decoders::{NAMES, encoder_decoder};
use shardwright_tests::reference::saved_config;
use shardwright_tests::server::{Server, eventually, serve};

use crate::{TEXT, assert_mentions, with};

fn start(model: &TinyModel, flags: &str) -> Server {
    serve(model.in_folder().path(), flags).ready()
}

/// Most families have three heads, so two shards are uneven.
fn every_family_matches_in_a_mixed_batch(first_shards: usize) {
    for (name, shards) in NAMES.into_iter().zip((1..=3).cycle().skip(first_shards - 1)) {
        let server = start(&encoder_decoder(name), &format!("--shards {shards}"));
        Agreement::batched(&server, &cases(name)).assert_within(&format!("{name} on {shards}"), RANDOM_F16);
        server.await_metric("kv_cache_usage_ratio", 0.0);
    }
}

#[test]
fn every_family_matches_at_one_two_or_three_shards() {
    every_family_matches_in_a_mixed_batch(1);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_family_matches_at_the_other_shard_counts() {
    [2, 3].into_iter().for_each(every_family_matches_in_a_mixed_batch);
}

#[test]
fn every_family_matches_with_its_config_as_transformers_5_saves_it() {
    for name in NAMES {
        let model = TinyModel { config: saved_config("encoder-decoders", name), ..encoder_decoder(name) };
        Agreement::batched(&start(&model, ""), &cases(name)[1..4]).assert_within(name, RANDOM_F16);
    }
}

#[test]
fn pytorch_model_bin_serves_the_same_as_safetensors() {
    let tied = ["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"];
    let folder = encoder_decoder("marian").pickled_in_folder("model.shared.weight", &tied);
    let server = serve(folder.path(), "--shards 2").ready();
    Agreement::batched(&server, &cases("marian")).assert_within("pickled", RANDOM_F16);
}

#[test]
fn an_encoder_with_an_embedding_of_its_own_is_refused() {
    let (mut model, own) =
        (encoder_decoder("bart").with("tie_word_embeddings", false), "model.encoder.embed_tokens.weight");
    for copy in [own, "lm_head.weight"] {
        model.tensors.insert(copy.into(), model.tensors["model.shared.weight"].clone());
    }
    Agreement::batched(&start(&model, ""), &cases("bart")[..2]).assert_within("equal copies", RANDOM_F16);
    model.values(own)[0] += 1.0;
    assert_mentions(&serve(model.in_folder().path(), "").refusal(), &[own, "differ"]);
}

#[test]
fn a_t5_without_a_head_uses_its_embedding() {
    let mut model = encoder_decoder("flan-t5");
    model.tensors.insert("lm_head.weight".into(), model.tensors["shared.weight"].clone());
    let output =
        |model: &TinyModel| start(model, "").complete(json!({"prompt": "a", "logprobs": 0}))["logprobs"].take();
    let expected = output(&model);
    model.tensors.remove("lm_head.weight");
    assert!(expected.is_object() && output(&model) == expected);
}

#[test]
fn each_request_gives_the_same_alone_and_from_the_prefix_cache() {
    for name in ["flan-t5", "mbart"] {
        let (server, cases) = (start(&encoder_decoder(name), ""), cases(name));
        Agreement::alone(&server, &cases).assert_within(name, RANDOM_F16);
        let hits = server.metric("prefix_cache_hit_tokens_total");
        Agreement::alone(&server, &cases[cases.len() - 1..]).assert_within(name, RANDOM_F16);
        assert!(server.metric("prefix_cache_hit_tokens_total") > hits);
    }
}

#[test]
fn the_most_unlike_families_are_close_in_int8() {
    // BlenderBot's heads of 40 are whole groups only all together. It is wider, and in any format its errors are
    // three times the others'.
    let wider = Bounds { worst_error: 1.0, mean_error: 0.15, near_tie: Some(0.8) };
    for (name, shards, bounds) in [("flan-t5", 3, RANDOM_INT8), ("marian", 2, RANDOM_INT8), ("blenderbot", 1, wider)] {
        let server = start(&encoder_decoder(name), &format!("--quantization int8 --shards {shards}"));
        Agreement::batched(&server, &greedy_cases(name)).assert_within(name, bounds);
    }
}

/// The references' outputs fit in a block, so these are longer, and compared with what each request gives alone.
#[test]
fn preemption_changes_no_result() {
    let (server, mut cases) = (start(&encoder_decoder("t5"), "--max-context 64"), cases("t5"));
    cases.retain(|case| case.expected.input_tokens <= 48 && case.beams <= 2);
    for case in &mut cases {
        case.request = with(case.request.take(), json!({"min_tokens": 36, "max_tokens": 36}));
        case.expected = generate(&server, &case.request);
    }
    assert_eq!(server.metric("preemptions_total"), 0.0);
    // With salts of their own they share no blocks, and need about three times the cache.
    let mut cases = [&cases[..]; 3].concat();
    cases.iter_mut().enumerate().for_each(|(index, case)| case.request["cache_salt"] = json!(index.to_string()));
    eventually("preemptions", || {
        Agreement::batched(&server, &cases).assert_within("preempted", RANDOM_F16);
        (server.metric("preemptions_total") >= 5.0).then_some(())
    });
    server.await_metric("kv_cache_usage_ratio", 0.0);
}

/// The decoder's blocks depend on the input too, so the outputs are long enough to fill some.
#[test]
fn only_the_same_input_with_the_same_salt_hits_the_prefix_cache() {
    let model = encoder_decoder("t5");
    let (server, input) = (start(&model, "--min-concurrent-sequences 8"), Vec::from_iter(10..50));
    let ask = |server: &Server, input: &[u32], salt: &str| {
        let request = json!({"prompt": input, "min_tokens": 40, "max_tokens": 40, "return_token_ids": true});
        let mut reply = server.reply(TEXT, with(request, json!({"cache_salt": salt})));
        (reply["usage"]["prompt_tokens_details"]["cached_tokens"].take(), reply["choices"][0]["token_ids"].take())
    };
    let (cached, output) = ask(&server, &input, "ours");
    assert_eq!(cached, 0);
    assert_eq!(ask(&server, &input, "ours"), (json!(40), output.clone()));
    assert_eq!(ask(&server, &input, "theirs"), (json!(0), output.clone()));

    // An encoder's first tokens see its last, so an equal prefix is of no use.
    let fresh = start(&model, "");
    for other in [&input[..32], &[&input[..39], &[7]].concat(), &[&input[..], &[7; 20]].concat()] {
        assert_eq!(ask(&server, other, "ours"), (json!(0), ask(&fresh, other, &format!("{other:?}")).1));
    }
}

#[test]
fn the_comparison_notices_each_setting_of_a_request() {
    let servers = ["t5", "nllb", "marian"].map(|name| (start(&encoder_decoder(name), ""), cases(name)));
    for (setting, other) in [
        ("num_beams", json!(4)),
        ("length_penalty", json!(1)),
        ("early_stopping", json!(false)),
        ("no_repeat_ngram_size", json!(0)),
        ("min_tokens", json!(0)),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("renormalize_logits", json!(false)),
        ("src_lang", Value::Null),
        ("tgt_lang", json!("eng_Latn")),
    ] {
        let differs = |(server, cases): &(Server, Vec<Case>)| {
            let mut cases = Vec::from_iter(cases.iter().filter(|case| case.request.get(setting).is_some()).cloned());
            cases.iter_mut().for_each(|case| case.request[setting] = other.clone());
            !Agreement::batched(server, &cases).gaps.is_empty()
        };
        assert!(servers.iter().any(differs), "{setting}");
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_comparison_notices_each_broken_feature() {
    let changed =
        |name: &'static str, field: &'static str, value: Value| (name, field, encoder_decoder(name).with(field, value));
    let without_default = |name: &'static str, field: &'static str| {
        let mut model = encoder_decoder(name);
        model.other_files.get_mut("generation_config.json").unwrap().as_object_mut().unwrap().remove(field).unwrap();
        (name, field, model)
    };
    let zeroed = |name: &'static str, tensor: &'static str| {
        let mut model = encoder_decoder(name);
        model.values(tensor).fill(0.0);
        (name, tensor, model)
    };
    for (name, what, model) in [
        changed("t5", "relative_attention_max_distance", json!(64)),
        zeroed("t5", "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        changed("flan-t5", "feed_forward_proj", json!("gated-silu")),
        changed("bart", "activation_function", json!("relu")),
        zeroed("bart", "model.encoder.layernorm_embedding.bias"),
        zeroed("bart", "model.decoder.layers.0.encoder_attn.v_proj.bias"),
        zeroed("mbart", "model.encoder.layer_norm.bias"),
        changed("nllb", "scale_embedding", json!(false)),
        zeroed("marian", "final_logits_bias"),
        without_default("marian", "bad_words_ids"),
        without_default("blenderbot", "encoder_no_repeat_ngram_size"),
        without_default("blenderbot", "min_length"),
    ] {
        let agreement = Agreement::batched(&start(&model, ""), &cases(name));
        assert!(!agreement.is_within(RANDOM_F16), "{name} with another {what}: {agreement:?}");
    }
}
