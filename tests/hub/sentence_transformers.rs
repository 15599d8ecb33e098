//! The `pooler_config` that is read from sentence-transformers' files.

use serde_json::{Value, json};
use shardwright_hub::sentence_transformers::with_pooler_config;

use crate::fixture::*;

const BERT: &str = r#"{"model_type": "bert", "max_position_embeddings": 512}"#;
const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const TOKENIZER: &str = "tokenizer_config.json";

fn modules(classes: &[&str]) -> Value {
    let module = |(index, class): (usize, &&str)| {
        let path = if index == 0 { String::new() } else { format!("{index}_{class}") };
        json!({"idx": index, "path": path, "type": format!("sentence_transformers.models.{class}")})
    };
    classes.iter().enumerate().map(module).collect()
}

/// A model with mean pooling, but for `changes`. A file that is changed to null is absent.
async fn read(config: &str, changes: &[(&str, Value)]) -> anyhow::Result<String> {
    let usual = [(MODULES, modules(&["Transformer", "Pooling"])), (POOLING, json!({"pooling_mode": "mean"}))];
    let text_of = |file: &str| {
        let (_, content) = changes.iter().chain(&usual).find(|(name, _)| *name == file)?;
        (!content.is_null()).then(|| format!("\u{feff}{content}\r\n"))
    };
    with_pooler_config(config.to_owned(), |file| std::future::ready(Ok(text_of(&file)))).await
}

async fn pooler_config(changes: &[(&str, Value)]) -> Value {
    serde_json::from_str::<Value>(&read(BERT, changes).await.unwrap()).unwrap()["pooler_config"].take()
}

#[tokio::test]
async fn the_files_are_read_at_the_commit_of_the_config() {
    let f = Fixture::new();
    let modules = modules(&["Transformer", "Pooling", "Normalize"]).to_string();
    let files: [(&str, &[u8]); 4] = [
        (CONFIG, BERT.as_bytes()),
        (MODULES, modules.as_bytes()),
        (POOLING, br#"{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}"#),
        (TRANSFORMER, br#"{"max_seq_length": 256, "do_lower_case": false}"#),
    ];
    f.publish(REPO, &files);
    let pinned = f.hub.config(REPO, "main").await.unwrap();
    f.publish(REPO, &[(CONFIG, b"{}")]);

    let (hub, commit) = (&f.hub, &pinned.commit);
    let read = |file: String| async move { anyhow::Ok(hub.text(REPO, commit, &file).await?) };
    let config: Value = serde_json::from_str(&with_pooler_config(pinned.json, read).await.unwrap()).unwrap();
    let pooler = json!({"pooling_type": "CLS", "normalize": true, "max_seq_length": 256});
    assert_eq!(config, json!({"model_type": "bert", "max_position_embeddings": 512, "pooler_config": pooler}));
}

#[tokio::test]
async fn the_length_may_be_in_a_file_that_is_named_after_the_family() {
    let old = ("sentence_xlm-roberta_config.json", json!({"max_seq_length": 128}));
    assert_eq!(pooler_config(std::slice::from_ref(&old)).await["max_seq_length"], 128);
    assert_eq!(pooler_config(&[old, (TRANSFORMER, json!({"max_seq_length": 64}))]).await["max_seq_length"], 64);
}

#[tokio::test]
async fn the_text_of_other_models_is_unchanged() {
    assert_eq!(read(BERT, &[(MODULES, Value::Null)]).await.unwrap(), BERT);
    let language_model = [
        (MODULES, modules(&["Transformer", "LogitScore"])),
        (TRANSFORMER, json!({"transformer_task": "text-generation"})),
    ];
    assert_eq!(read(BERT, &language_model).await.unwrap(), BERT);
    for config in [r#"{"pooler_config": {"pooling_type": "MAX"}}"#, "[]", "{"] {
        assert_eq!(read(config, &[]).await.unwrap(), config);
    }
}

#[tokio::test]
async fn both_formats_name_the_mode() {
    for (pooling, expected) in [
        (json!({}), "MEAN"),
        (json!({"pooling_mode_lasttoken": true}), "LAST"),
        (json!({"pooling_mode": "CLS", "pooling_mode_mean_tokens": true}), "CLS"),
        (json!({"pooling_mode": ["max"]}), "MAX"),
        (json!({"pooling_mode": "weightedmean"}), "weightedmean pooling"),
        (json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": true}), "cls and mean pooling"),
    ] {
        assert_eq!(pooler_config(&[(POOLING, pooling)]).await, json!({"pooling_type": expected, "normalize": false}));
    }
}

#[tokio::test]
async fn the_new_format_takes_its_limit_from_the_tokenizer() {
    for (limit, expected) in [(json!(128), json!(128)), (json!(8192), Value::Null), (json!(1e30), Value::Null)] {
        let tokenizer = (TOKENIZER, json!({"model_max_length": limit}));
        assert_eq!(pooler_config(&[tokenizer]).await["max_seq_length"], expected);
    }
    let reranker = [
        (MODULES, json!([{"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}])),
        (TRANSFORMER, json!({"transformer_task": "sequence-classification"})),
        (TOKENIZER, json!({"model_max_length": 128})),
    ];
    assert_eq!(pooler_config(&reranker).await, json!({"max_seq_length": 128}));
}

#[tokio::test]
async fn what_we_lack_is_recorded() {
    let prompt = json!({"default_prompt_name": "query", "prompts": {"query": "query: "}});
    for (file, content, expected) in [
        (MODULES, modules(&["Transformer", "Pooling", "Dense", "Normalize"]), "a Dense module"),
        (MODULES, modules(&["Transformer"]), "no Pooling module"),
        (MODULES, json!([{"path": "", "type": "custom.Transformer"}]), "a custom.Transformer module"),
        (MODULES, json!([{"path": "0", "type": "sentence_transformers.models.Transformer"}]), "in a subfolder"),
        (TRANSFORMER, json!({"config_args": {"is_causal": false}}), "config_args"),
        (TRANSFORMER, json!({"modality_config": {"text": {}, "message": {}}}), "a chat template"),
    ] {
        assert_says(&pooler_config(&[(file, content)]).await["pooling_type"], expected);
    }
    let with_prompt = |is_pooled| {
        [("config_sentence_transformers.json", prompt.clone()), (POOLING, json!({"include_prompt": is_pooled}))]
    };
    assert_says(&pooler_config(&with_prompt(false)).await["pooling_type"], "leaves out a default prompt");
    assert_eq!(pooler_config(&with_prompt(true)).await["pooling_type"], "MEAN");
}

#[tokio::test]
async fn a_bad_file_is_named() {
    for (file, content, expected) in [
        (MODULES, json!({}), "modules.json cannot be used: it is not a list"),
        (POOLING, Value::Null, "there is no 1_Pooling/config.json"),
        (POOLING, json!([]), "1_Pooling/config.json cannot be used: it is not a JSON object"),
        (POOLING, json!({"pooling_mode": 1}), "pooling_mode is neither"),
        (POOLING, json!({"pooling_mode_cls_token": "yes"}), "pooling_mode_cls_token is neither"),
        (TRANSFORMER, json!({"max_seq_length": 0}), "max_seq_length is not"),
    ] {
        assert_says(read(BERT, &[(file, content)]).await.unwrap_err(), expected);
    }
    for path in ["..", "a/../../b", "/models", "a\\b", ""] {
        let mut listed = modules(&["Transformer", "Pooling"]);
        listed[1]["path"] = path.into();
        assert_says(read(BERT, &[(MODULES, listed)]).await.unwrap_err(), "is not a folder of the model");
    }
}
