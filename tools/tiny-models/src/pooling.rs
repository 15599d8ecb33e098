//! Small random embedders and rerankers, with the names and files of published ones.

use serde_json::json;

use crate::checkpoint::TinyModel;
use crate::families::family;
pub use crate::layers::MAX_LENGTH;
use crate::layers::{HEADS, HIDDEN, INTERMEDIATE, NARROW, WIDE};
use crate::vocabulary::{BERT, FAIRSEQ, VOCAB, Vocabulary};

pub const EMBEDDERS: [&str; 8] = ["bert", "roberta", "xlm-roberta", "mpnet", "modernbert", "qwen3", "mistral", "qwen2"];
pub const RERANKERS: [&str; 3] = ["bert", "xlm-roberta", "modernbert"];

/// The limit that sentence-transformers' files set for most of the embedders, below the models' own.
pub const MAX_SEQ_LENGTH: usize = 100;
const LAYERS: usize = 2;
const SQUARE: [usize; 2] = [HIDDEN, HIDDEN];

pub fn embedder(name: &str) -> TinyModel {
    match name {
        "bert" => bert("BertModel").with_pooler().pooled("mean_tokens", true, MAX_SEQ_LENGTH),
        "roberta" => roberta("RobertaModel", "roberta").with_pooler().pooled("max_tokens", false, MAX_SEQ_LENGTH),
        "xlm-roberta" => roberta("XLMRobertaModel", "xlm-roberta").with_pooler().pooled("cls_token", true, MAX_LENGTH),
        "mpnet" => mpnet().with_pooler().pooled("mean_tokens", true, MAX_LENGTH),
        "modernbert" => modernbert("ModernBertModel").pooled("mean_tokens", false, MAX_SEQ_LENGTH),
        // As Qwen3-Embedding: only sentence-transformers' files tell that it embeds.
        "qwen3" => decoder("qwen3").with("tie_word_embeddings", true).pooled("lasttoken", true, MAX_SEQ_LENGTH),
        "mistral" => {
            decoder("mistral").with("architectures", json!(["MistralModel"])).pooled("lasttoken", true, MAX_SEQ_LENGTH)
        }
        "qwen2" => decoder("qwen2").with_all(json!({"is_causal": false, "use_sliding_window": false})).pooled(
            "mean_tokens",
            true,
            MAX_SEQ_LENGTH,
        ),
        _ => panic!("there is no embedder {name}"),
    }
}

pub fn reranker(name: &str) -> TinyModel {
    let model = match name {
        "bert" => bert("BertForSequenceClassification").with_pooler().renamed(|name| format!("bert.{name}")).linear(
            "classifier",
            [1, HIDDEN],
            WIDE,
        ),
        "xlm-roberta" => roberta("XLMRobertaForSequenceClassification", "xlm-roberta")
            .renamed(|name| format!("roberta.{name}"))
            .linear("classifier.dense", SQUARE, WIDE)
            .linear("classifier.out_proj", [1, HIDDEN], WIDE),
        "modernbert" => modernbert("ModernBertForSequenceClassification")
            .with_all(json!({"classifier_pooling": "mean", "classifier_activation": "gelu", "classifier_bias": false}))
            .renamed(|name| format!("model.{name}"))
            .matrix("head.dense", SQUARE, WIDE)
            .norm("head.norm", HIDDEN)
            .linear("classifier", [1, HIDDEN], WIDE),
        _ => panic!("there is no reranker {name}"),
    };
    model.with_all(json!({"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}))
}

fn bert(architecture: &str) -> TinyModel {
    let attention = ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"];
    post_norm(encoder(architecture, "bert", &BERT), MAX_LENGTH, attention)
        .with_all(json!({"pad_token_id": 0, "layer_norm_eps": 1e-12}))
        .with_settings(json!({"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}))
        .with_token_types(2)
}

/// Its positions start after the padding token's id.
fn roberta(architecture: &str, model_type: &str) -> TinyModel {
    let attention = ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"];
    post_norm(encoder(architecture, model_type, &FAIRSEQ), MAX_LENGTH + 2, attention).with_token_types(1)
}

fn mpnet() -> TinyModel {
    let attention = ["attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"];
    post_norm(encoder("MPNetForMaskedLM", "mpnet", &FAIRSEQ), MAX_LENGTH + 2, attention)
        .with("relative_attention_num_buckets", 32)
        .matrix("encoder.relative_attention_bias", [32, HEADS], 4.0)
}

fn encoder(architecture: &str, model_type: &str, vocabulary: &Vocabulary) -> TinyModel {
    TinyModel::empty(architecture, model_type, vocabulary).with_all(json!({
        "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_attention_heads": HEADS,
    }))
}

/// BERT's layers, with the given names for the parts of their attention.
fn post_norm(model: TinyModel, positions: usize, [query, key, value, output, norm]: [&str; 5]) -> TinyModel {
    let model = model
        .with_all(json!({
            "num_hidden_layers": LAYERS, "max_position_embeddings": positions, "hidden_act": "gelu",
            "layer_norm_eps": 1e-5, "pad_token_id": 1,
        }))
        .matrix("embeddings.word_embeddings", [VOCAB, HIDDEN], 0.5)
        .matrix("embeddings.position_embeddings", [positions, HIDDEN], 0.5)
        .layer_norm("embeddings.LayerNorm", HIDDEN);
    (0..LAYERS).map(|layer| format!("encoder.layer.{layer}")).fold(model, |model, layer| {
        [(query, WIDE), (key, WIDE), (value, WIDE), (output, 2.0 * NARROW)]
            .into_iter()
            .fold(model, |model, (name, spread)| model.linear(&format!("{layer}.attention.{name}"), SQUARE, spread))
            .layer_norm(&format!("{layer}.attention.{norm}"), HIDDEN)
            .linear(&format!("{layer}.intermediate.dense"), [INTERMEDIATE, HIDDEN], WIDE)
            .linear(&format!("{layer}.output.dense"), [HIDDEN, INTERMEDIATE], NARROW)
            .layer_norm(&format!("{layer}.output.LayerNorm"), HIDDEN)
    })
}

/// A global layer, which has no first norm, two local ones, and a global one.
fn modernbert(architecture: &str) -> TinyModel {
    let vocabulary = Vocabulary { pair: "[CLS] $A [SEP] $B [SEP]", ..BERT };
    let model = encoder(architecture, "modernbert", &vocabulary)
        .with_all(json!({
            "num_hidden_layers": 4, "max_position_embeddings": MAX_LENGTH, "hidden_activation": "gelu",
            "norm_eps": 1e-5, "norm_bias": false, "attention_bias": false, "mlp_bias": false,
            "global_attn_every_n_layers": 3, "local_attention": 12,
            "global_rope_theta": 16_000.0, "local_rope_theta": 100.0, "position_embedding_type": "absolute",
            "pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3,
        }))
        .with_settings(json!({"model_input_names": ["input_ids", "attention_mask"]}))
        .matrix("embeddings.tok_embeddings", [VOCAB, HIDDEN], 0.5)
        .norm("embeddings.norm", HIDDEN)
        .norm("final_norm", HIDDEN);
    let add_layer = |model: TinyModel, layer: String| {
        model
            .norm(&format!("{layer}.attn_norm"), HIDDEN)
            .matrix(&format!("{layer}.attn.Wqkv"), [3 * HIDDEN, HIDDEN], WIDE)
            .matrix(&format!("{layer}.attn.Wo"), SQUARE, NARROW)
            .norm(&format!("{layer}.mlp_norm"), HIDDEN)
            .matrix(&format!("{layer}.mlp.Wi"), [2 * INTERMEDIATE, HIDDEN], WIDE)
            .matrix(&format!("{layer}.mlp.Wo"), [HIDDEN, INTERMEDIATE], NARROW)
    };
    (0..4).map(|layer| format!("layers.{layer}")).fold(model, add_layer).without(&["layers.0.attn_norm"])
}

/// A causal family without its head and its `model.` prefix. Its tokenizer ends each input with a token to pool.
fn decoder(name: &str) -> TinyModel {
    let vocabulary = Vocabulary { single: "$A </s>", ..FAIRSEQ };
    let TinyModel { tokenizer, settings, .. } = TinyModel::empty("", "", &vocabulary);
    TinyModel { tokenizer, settings, ..family(name) }
        .with_all(json!({"intermediate_size": INTERMEDIATE, "rope_scaling": null}))
        .in_layers("mlp.gate_proj.weight", &[INTERMEDIATE, HIDDEN], 0.0, WIDE)
        .in_layers("mlp.up_proj.weight", &[INTERMEDIATE, HIDDEN], 0.0, WIDE)
        .in_layers("mlp.down_proj.weight", &[HIDDEN, INTERMEDIATE], 0.0, NARROW)
        .without(&["lm_head"])
        .renamed(|name| name.trim_start_matches("model.").to_owned())
}

impl TinyModel {
    fn with_token_types(self, types: usize) -> Self {
        self.with_all(json!({"type_vocab_size": types, "position_embedding_type": "absolute"})).matrix(
            "embeddings.token_type_embeddings",
            [types, HIDDEN],
            0.5,
        )
    }

    /// Embedders carry it too, and leave it unused.
    fn with_pooler(self) -> Self {
        self.linear("pooler.dense", SQUARE, WIDE)
    }

    /// Adds sentence-transformers' files.
    fn pooled(self, mode: &str, normalizes: bool, max_seq_length: usize) -> Self {
        let steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
        let modules = steps[..2 + usize::from(normalizes)].iter().enumerate().map(|(index, (class, path))| {
            let class = format!("sentence_transformers.models.{class}");
            json!({"idx": index, "name": index.to_string(), "path": path, "type": class})
        });
        let mut pooling = json!({"word_embedding_dimension": HIDDEN});
        for each in ["cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "lasttoken"] {
            pooling[format!("pooling_mode_{each}")] = json!(each == mode);
        }
        self.with_file("modules.json", modules.collect())
            .with_file("1_Pooling/config.json", pooling)
            .with_file("sentence_bert_config.json", json!({"max_seq_length": max_seq_length, "do_lower_case": false}))
    }
}
