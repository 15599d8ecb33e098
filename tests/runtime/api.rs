//! OpenAI's routes.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve;

use crate::{TEXT, assert_mentions, with};

#[test]
fn prompts_get_one_start_token_and_are_never_truncated() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let text = server.complete(json!({"prompt": "a b c d e f g h i j", "return_token_ids": true}));
    let chat =
        server.chat(json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "return_token_ids": true}));
    for choice in [text, chat] {
        let ids = choice["prompt_token_ids"].as_array().unwrap();
        assert!(ids[0] == 1 && ids[1] != 1 && ids.len() > 10, "{ids:?}");
    }
}

#[test]
fn a_leading_space_survives_and_any_config_can_name_an_end_token() {
    // With no layer adding anything and the head equal to the embedding, the model repeats its last token.
    let mut model = TinyModel::llama3();
    model.tensors.iter_mut().filter(|(name, _)| name.contains("proj")).for_each(|(_, tensor)| tensor.values.fill(0.0));
    let folder = model.in_folder();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [2, 311]}"#).unwrap();
    let server = serve(folder.path(), "").ready();

    assert_eq!(server.streamed_texts(json!({"prompt": "x a", "temperature": 0, "max_tokens": 3})), [" a"; 3]);
    let ended = server.complete(json!({"prompt": "x z", "temperature": 0}));
    assert_eq!([&ended["text"], &ended["finish_reason"]], ["", "stop"]);
}

#[test]
fn the_model_s_generation_config_gives_the_sampling_defaults() {
    let folder = TinyModel::default().in_folder();
    let write = |config: &str| std::fs::write(folder.path().join("generation_config.json"), config).unwrap();
    write(r#"{"temperature": 0.7, "top_k": 1, "max_new_tokens": 5, "do_sample": true}"#);
    let server = serve(folder.path(), "").ready();
    assert_eq!(server.get("/info").1["samplingDefaults"], json!({"temperature": 0.7, "top_k": 1, "max_new_tokens": 5}));

    let ask = |more| {
        with(
            json!({"messages": [{"role": "user", "content": "a"}], "ignore_eos": true, "return_token_ids": true}),
            more,
        )
    };
    let tokens = |more| server.chat(ask(more))["token_ids"].take();
    assert_eq!(tokens(json!({"seed": 1})), tokens(json!({"temperature": 0, "max_tokens": 5})));
    assert_ne!(tokens(json!({"seed": 1})), tokens(json!({"seed": 1, "top_k": -1, "temperature": 2})));
    assert_eq!(tokens(json!({"num_beams": 2})).as_array().unwrap().len(), 5);

    write(r#"{"top_p": 7, "top_k": 50.0, "min_p": "0.1", "temperature": 0.7}"#);
    let server = serve(folder.path(), r#"--override-generation-config {"temperature":0.5}"#).ready();
    assert_eq!(server.get("/info").1["samplingDefaults"], json!({"temperature": 0.5, "top_k": 50.0}));
    assert_mentions(&server.log(), &["`top_p` must be a number from 0 to 1", "`min_p` must be"]);
    assert_eq!(serve(folder.path(), "--generation-config vllm").ready().get("/info").1["samplingDefaults"], json!({}));
    let refusal = serve(folder.path(), r#"--override-generation-config {"top_p":7}"#).refusal();
    assert_mentions(&refusal, &["--override-generation-config", "`top_p` must be"]);
}

#[test]
fn a_choice_says_what_stopped_it_and_can_keep_that_in_its_text() {
    let server =
        serve(TinyModel::reciting(&["One", "<sep>", " two.", "<halt>"], &["<sep>"]).in_folder().path(), "").ready();
    let halt = server.reply("/tokenize", json!({"prompt": "<halt>", "add_special_tokens": false}))["tokens"][0].take();
    let cases = [
        (json!({}), "One two.<halt>", json!(null)),
        (json!({"skip_special_tokens": false}), "One<sep> two.<halt>", json!(null)),
        (json!({"stop": ["x", "wo"]}), "One t", json!("wo")),
        (json!({"stop": "wo", "include_stop_str_in_output": true}), "One two", json!("wo")),
        (json!({"stop_token_ids": [halt]}), "One two.", halt.clone()),
        (json!({"stop_token_ids": [halt], "include_stop_str_in_output": true}), "One two.<halt>", halt.clone()),
    ];
    for (more, text, stop_reason) in cases {
        let choice = server.complete(with(json!({"prompt": ":", "temperature": 0}), more));
        assert_eq!((choice["text"].as_str(), &choice["stop_reason"]), (Some(text), &stop_reason));
    }
}

#[test]
fn vllm_s_small_routes_and_options_are_there() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--max-context 32").ready();
    assert_eq!(server.get("/version").1, json!({"version": env!("CARGO_PKG_VERSION")}));
    assert_eq!(server.post("/ping", "").0, 200);
    let request = json!({
        "prompt": vec![5; 99], "truncate_prompt_tokens": -1, "max_tokens": 2, "ignore_eos": true, "request_id": "mine",
        "logprobs": 0, "return_tokens_as_token_ids": true, "return_token_ids": true,
    });
    let reply = server.reply(TEXT, request);
    let choice = &reply["choices"][0];
    assert_eq!((reply["id"].as_str(), reply["usage"]["prompt_tokens"].as_u64()), (Some("cmpl-mine"), Some(30)));
    assert_eq!(choice["logprobs"]["tokens"][1], format!("token_id:{}", choice["token_ids"][1]));
}

#[test]
fn the_gateway_knows_every_route_that_takes_a_post() {
    let folder = TinyModel::default().in_folder();
    let paths = serve(folder.path(), "").ready().get("/openapi.json").1["paths"].take();
    let posts =
        paths.as_object().unwrap().iter().filter(|(path, methods)| methods["post"].is_object() && *path != "/ping");
    let (mut posts, mut known) =
        (Vec::from_iter(posts.map(|(path, _)| path)), shardwright_gateway::MODEL_ROUTES.map(|(path, _)| path));
    posts.sort();
    known.sort();
    assert_eq!(posts, known);
}
