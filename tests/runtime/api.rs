//! OpenAI's routes.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve;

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
