//! Draft heads, against their makers' code.

use serde_json::{Value, json};
use shardwright_tests::adapters::TinyAdapter;
use shardwright_tests::checkpoint::{Dtype, Tensor, TinyModel};
use shardwright_tests::checks::heads::{FOUR_ROWS, Folders, Reference};
use shardwright_tests::checks::speculation::{Counts, assert_same_reply, request};
use shardwright_tests::concurrently;
use shardwright_tests::heads::{EAGLE3, MTP, WithHead, with_head};
use shardwright_tests::server::Server;
use shardwright_tests::twins::model_in_fp8_blocks;
use tempfile::TempDir;

use super::TOLERANCE;
use crate::{assert_mentions, with};

/// The longest prompt takes two steps.
const SMALL: &str = "--max-batch-tokens 24 --max-batch-sequences 4";

#[test]
fn every_head_drafts_what_its_makers_code_does_alone_and_in_a_batch() {
    for (name, shards) in MTP.into_iter().chain(EAGLE3).zip([1, 2, 3].into_iter().cycle()) {
        let (folders, reference) = (Folders::named(name), Reference::of(name));
        let server = folders.speculating(&format!("{SMALL} --shards {shards}")).ready();
        reference.assert_batched(&server);
        reference.assert_alone(&server);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_draft_of_every_head_matches_in_any_number_of_shards() {
    for name in MTP.into_iter().chain(EAGLE3) {
        let (folders, reference) = (Folders::named(name), Reference::of(name));
        for shards in 1..=3 {
            let server = folders.speculating(&format!("{SMALL} --shards {shards}")).ready();
            reference.assert_alone(&server);
            reference.assert_every_draft(&server);
        }
    }
}

#[test]
fn a_head_follows_steps_without_drafts_and_its_keys_are_in_the_prefix_cache() {
    for name in ["eagle3", "deepseek-v3"] {
        let folders = Folders::named(name);
        Reference::of(name).assert_after_a_full_batch(&folders.speculating(FOUR_ROWS).ready());
    }
}

/// In a batch, and then alone. Only the lone requests are counted: a batch's drafts depend on the order of arrival.
fn assert_same_replies(plain: &Server, server: &Server, more: &[Value]) -> Counts {
    let check = |more: &Value| assert_same_reply(plain, server, &request(24, more.clone()), TOLERANCE);
    concurrently(more, check);
    Counts::during(server, || more.iter().for_each(check))
}

/// Only the three winners are likely at this temperature.
fn sampled() -> Value {
    json!({"temperature": 0.2, "n": 2})
}

#[test]
fn a_quantised_layer_for_multi_token_prediction_drafts_as_its_twin_at_16_bits_does() {
    let [packed, twin] = model_in_fp8_blocks(with_head("deepseek-v3").model).map(|model| {
        let folders = Folders::of(&WithHead { model, eagle3: None });
        let server = folders.speculating("").ready();
        let of_prompt = |token| drop(server.complete(request(16, json!({"prompt": [token, 9]}))));
        Vec::from_iter((3..9).map(|token| Counts::during(&server, || of_prompt(token))))
    });
    assert_eq!(packed, twin);
    assert!(packed.iter().any(|counts| counts.accepted > 0));
}

/// It changes the output of the first layer's attention.
fn adapter_in_folder(model: &TinyModel) -> TempDir {
    let module = "model.layers.0.self_attn.o_proj";
    let Tensor { shape, values } = &model.tensors[&format!("{module}.weight")];
    let matrix = |(name, shape): (&str, [usize; 2])| {
        let values = values[..shape[0] * shape[1]].to_vec();
        (format!("base_model.model.{module}.lora_{name}.weight"), Tensor { shape: shape.into(), values })
    };
    let tensors = [("A", [4, shape[1]]), ("B", [shape[0], 4])].map(matrix).into();
    let config = json!({"peft_type": "LORA", "r": 4, "lora_alpha": 16, "target_modules": ["o_proj"]});
    let folder = TempDir::new().unwrap();
    TinyAdapter { base: String::new(), config, tensors, dtype: Dtype::BF16 }.write(folder.path());
    folder
}

#[test]
fn int8_adapters_beams_and_sampling_give_the_same_output_beside_a_head() {
    for name in ["eagle3", "glm4-moe"] {
        let both = with_head(name);
        let (folders, adapter) = (Folders::of(&both), adapter_in_folder(&both.model));
        let flags =
            format!("{SMALL} --quantization int8 --enable-lora --lora-modules own={}", adapter.path().display());
        let (plain, server) = (folders.plain(&flags).ready(), folders.speculating(&flags).ready());
        let more = [
            json!({}),
            json!({"model": "own"}),
            json!({"model": "own", "temperature": 2}),
            json!({"num_beams": 2}),
            sampled(),
            json!({"prompt_logprobs": 0}),
        ];
        assert_same_replies(&plain, &server, &more).assert_some_accepted_and_some_rejected(name);
    }
}

/// With one row of logits for each step, every token of the prompt looks like a decode.
#[test]
fn a_prompt_that_is_scored_gets_no_drafts_before_its_end() {
    let (folders, flags) = (Folders::named("eagle3"), "--max-batch-sequences 1");
    let (plain, server) = (folders.plain(flags).ready(), folders.speculating(flags).ready());
    assert!(assert_same_replies(&plain, &server, &[json!({"prompt_logprobs": 0})]).drafts > 0);
}

#[test]
fn a_head_scores_with_the_embedding_of_a_model_that_ties_it() {
    let mut tied = with_head("qwen3.5").model.with("tie_word_embeddings", true);
    tied.tensors.remove("lm_head.weight");
    let mut untied = tied.clone().with("tie_word_embeddings", false);
    untied.tensors.insert("lm_head.weight".into(), tied.tensors["model.language_model.embed_tokens.weight"].clone());
    let [tied, untied] = [tied, untied].map(|model| {
        let folders = Folders::of(&WithHead { model, eagle3: None });
        let server = folders.speculating("").ready();
        // The head shares the model's noise, so the two often agree when that outweighs the logits.
        Counts::during(&server, || drop(server.complete(request(100, json!({"temperature": 2})))))
    });
    assert_eq!(tied, untied);
    tied.assert_some_accepted_and_some_rejected("tied");
}

#[test]
fn a_head_that_is_incomplete_or_computes_something_else_is_refused_by_name() {
    let refusal = |name, edit: &dyn Fn(&mut TinyModel)| {
        let mut both = with_head(name);
        edit(both.eagle3.as_mut().unwrap_or(&mut both.model));
        Folders::of(&both).speculating("").refusal()
    };
    for (option, field) in [
        (json!({"norm_output": true}), "`norm_output`"),
        (json!({"fc_norm": true}), "`fc_norm`"),
        (json!({"eagle_config": {"norm_before_fc": true}}), "`eagle_config.norm_before_fc`"),
        (json!({"eagle_config": {"use_last_layernorm": false}}), "`eagle_config.use_last_layernorm`"),
        (json!({"sliding_window": 8}), "`sliding_window`"),
        (json!({"layer_types": ["sliding_attention"]}), "`layer_types`"),
        (json!({"speculators_model_type": "dflash"}), "`speculators_model_type`"),
    ] {
        let message = refusal("eagle3", &|head| head.config = with(head.config.take(), option.clone()));
        assert_mentions(&message, &["the draft model's", field]);
    }
    assert_mentions(&refusal("eagle3", &|head| drop(head.raw.remove("d2t"))), &["d2t"]);
    let past_the_end = |head: &mut TinyModel| head.raw.get_mut("d2t").unwrap().bytes[1] = 2;
    assert_mentions(&refusal("eagle3", &past_the_end), &["d2t", "outside the vocabulary"]);
    // Many fine-tuned checkpoints keep the config's field, and drop the layer.
    let without_layer = |model: &mut TinyModel| model.tensors.retain(|name, _| !name.starts_with("mtp."));
    assert_mentions(&refusal("qwen3.5", &without_layer), &["mtp."]);
}
