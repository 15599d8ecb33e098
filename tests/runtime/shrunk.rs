//! On the CPU, checkpoints that transformers wrote from shrunk published configs give what it gives.

mod broken;

use serde_json::json;
use shardwright_tests::checkpoint::{Tensor, TinyModel};
use shardwright_tests::checks::shrunk::Reference;
use shardwright_tests::server::{Server, serve};
use shardwright_tests::shrunk::{names, saved_config, shrunk};

use crate::TEXT;

fn start(model: &TinyModel, flags: &str) -> Server {
    serve(model.in_folder().path(), flags).ready()
}

#[test]
fn every_family_matches_whole_and_from_the_prefix_cache() {
    for name in names() {
        let (server, reference) = (start(&shrunk(name), "--max-batch-sequences 256"), Reference::of(name));
        reference.assert_matches(name, &server);
        reference.assert_matches_from_the_prefix_cache(name, &server);
    }
}

#[test]
fn every_family_matches_on_two_and_three_shards_in_chunks() {
    for name in names() {
        for shards in [2, 3] {
            let server = start(&shrunk(name), &format!("--shards {shards} --max-batch-tokens 32"));
            Reference::of(name).assert_matches(&format!("{name} on {shards} shards"), &server);
        }
    }
}

#[test]
fn every_family_matches_despite_preemption() {
    for name in names() {
        let server = start(&shrunk(name), "--max-context 64 --max-batch-sequences 48");
        Reference::of(name).assert_matches_despite_preemption(name, &server, 48);
    }
}

#[test]
fn every_family_matches_with_its_config_as_transformers_5_saves_it() {
    for name in names() {
        let model = TinyModel { config: saved_config(name), ..shrunk(name) };
        Reference::of(name).assert_matches(name, &start(&model, ""));
    }
}

/// That is the default of Mistral 3's config class, which transformers 5 writes out.
#[test]
fn a_head_is_kept_if_only_the_outer_config_ties_it() {
    let mut model = shrunk("mistral3").with("tie_word_embeddings", true);
    for inner in [json!(false), json!(null)] {
        model.config["text_config"]["tie_word_embeddings"] = inner;
        Reference::of("mistral3").assert_matches("mistral3", &start(&model, ""));
    }

    model.config["text_config"]["tie_word_embeddings"] = json!(true);
    crate::assert_mentions(&start(&model, "").log(), &["lm_head.weight differs", "tie_word_embeddings"]);
}

/// transformers reads these checkpoints as they are published, and saves them in another way.
#[test]
fn both_layouts_of_a_checkpoint_match() {
    let changed = |name, change: fn(String, Tensor) -> Vec<(String, Tensor)>| {
        let mut model = shrunk(name);
        let saved = std::mem::take(&mut model.tensors);
        model.tensors = saved.clone().into_iter().flat_map(|(name, tensor)| change(name, tensor)).collect();
        assert!(model.tensors != saved, "{name}");
        model.raw = model.raw.into_iter().map(|(name, tensor)| (kimi_as_published(&name), tensor)).collect();
        Reference::of(name).assert_matches(name, &start(&model, ""));
    };
    changed("kimi-k2.5", |name, tensor| vec![(kimi_as_published(&name), tensor)]);
    changed("mistral3", |name, tensor| {
        vec![(name.replace("language_model.model.", "model.language_model.model."), tensor)]
    });
    changed("qwen3-vl-moe", |name, tensor| {
        let tensor = if name.contains(".experts.") { with_each_expert_transposed(&tensor) } else { tensor };
        vec![(name, tensor)]
    });
    changed("qwen3.5-moe", |name, tensor| match name.split_once(".experts.") {
        Some((layer, "gate_up_proj")) => unstacked(layer, &["gate_proj", "up_proj"], &tensor),
        Some((layer, _)) => unstacked(layer, &["down_proj"], &tensor),
        None => vec![(name, tensor)],
    });
}

fn kimi_as_published(name: &str) -> String {
    name.replace("language_model.model.blocks.", "language_model.model.layers.")
}

/// [experts, rows, columns] to [experts, columns, rows]
fn with_each_expert_transposed(Tensor { shape, values }: &Tensor) -> Tensor {
    let (rows, columns) = (shape[1], shape[2]);
    let experts = values.chunks(rows * columns);
    let values = experts.flat_map(|own| (0..own.len()).map(move |at| own[at % rows * columns + at / rows]));
    Tensor { shape: vec![shape[0], columns, rows], values: values.collect() }
}

/// [experts, parts × rows, columns] to a [rows, columns] for each part of each expert
fn unstacked(layer: &str, parts: &[&str], Tensor { shape, values }: &Tensor) -> Vec<(String, Tensor)> {
    let shape = vec![shape[1] / parts.len(), shape[2]];
    let matrix = |(at, values): (usize, &[f32])| {
        let name = format!("{layer}.experts.{}.{}.weight", at / parts.len(), parts[at % parts.len()]);
        (name, Tensor { shape: shape.clone(), values: values.to_vec() })
    };
    values.chunks(shape[0] * shape[1]).enumerate().map(matrix).collect()
}

/// A beam that forks copies its parent's state. Scoring the beam as a prompt computes that state afresh.
#[test]
fn each_beam_of_a_recurrent_model_has_the_scores_of_its_own_tokens() {
    let name = "qwen3.5";
    let (server, prompt) = (start(&shrunk(name), "--shards 2"), &Reference::of(name).cases[2].prompt_ids);
    let search = json!({
        "prompt": prompt, "use_beam_search": true, "n": 4, "max_tokens": 12, "ignore_eos": true, "logprobs": 0,
        "return_token_ids": true,
    });
    let reply = server.reply(TEXT, search);
    let beams = reply["choices"].as_array().unwrap();
    assert_eq!(beams.len(), 4);
    for beam in beams {
        let ids: Vec<u32> = serde_json::from_value(beam["token_ids"].clone()).unwrap();
        let whole = [&prompt[..], &ids].concat();
        let scored = server.complete(json!({"prompt": whole, "echo": true, "logprobs": 0, "max_tokens": 1}));
        for at in 0..12 {
            let [own, afresh] = [(beam, at), (&scored, prompt.len() + at)]
                .map(|(choice, at)| choice["logprobs"]["token_logprobs"][at].as_f64().unwrap());
            assert!((own - afresh).abs() < 0.05, "token {at} of {ids:?}: {own} and {afresh}");
        }
    }
}
