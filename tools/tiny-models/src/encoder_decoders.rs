//! A small random checkpoint of each encoder-decoder family, with the names and settings of a published one.

use serde_json::{Value, json};

use crate::checkpoint::TinyModel;
pub use crate::layers::MAX_LENGTH;
use crate::layers::{HEADS, HIDDEN, INTERMEDIATE, NARROW, WIDE};
use crate::vocabulary::{FAIRSEQ, T5, VOCAB, Vocabulary};

pub const NAMES: [&str; 10] =
    ["t5", "flan-t5", "bart", "mbart", "mbart-50", "marian", "m2m-100", "nllb", "blenderbot", "blenderbot-small"];

const MBART_LANGUAGES: &[&str] = &["de_DE", "en_XX", "fr_XX"];
/// User turns start with a space, and two more part the turns, as in ParlAI.
const CHAT_TEMPLATE: &str = "{% for m in messages %}{{ ' ' if m.role == 'user' }}{{ m.content }}\
    {{ '  ' if not loop.last }}{% endfor %}{{ eos_token }}";

pub fn encoder_decoder(name: &str) -> TinyModel {
    match name {
        "t5" => t5(),
        "flan-t5" => flan_t5(),
        "bart" => bart(),
        "mbart" => mbart(),
        "mbart-50" => mbart_50(),
        "marian" => marian(),
        "m2m-100" => m2m_100(),
        "nllb" => nllb(),
        "blenderbot" => blenderbot(),
        "blenderbot-small" => blenderbot_small(),
        _ => panic!("there is no encoder-decoder model {name}"),
    }
}

/// A T5 that is cheap to run, but has 320 heads of 256 to cache, in its one decoder layer.
pub fn t5_with_a_wide_cache() -> TinyModel {
    t5_of(Sizes { hidden: 8, heads: 320, head_dim: 256, layers: [1, 1] }, &["wi"], 32)
        // In a large batch, a CPU's encoder multiplies in 16-bit integers, which would blur a sum of so many terms.
        .matrix("encoder.block.0.layer.0.SelfAttention.o", [8, 320 * 256], 0.0)
}

#[derive(Clone, Copy)]
struct Sizes {
    hidden: usize,
    heads: usize,
    head_dim: usize,
    /// Of the encoder and of the decoder.
    layers: [usize; 2],
}

const SIZES: Sizes = Sizes { hidden: HIDDEN, heads: HEADS, head_dim: HIDDEN / HEADS, layers: [2, 2] };

fn t5() -> TinyModel {
    t5_of(Sizes { heads: 4, ..SIZES }, &["wi"], 32)
}

fn flan_t5() -> TinyModel {
    t5_of(Sizes { head_dim: 64, layers: [3, 2], ..SIZES }, &["wi_0", "wi_1"], 16)
        .with_all(json!({
            "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false, "num_decoder_layers": 2,
            "relative_attention_max_distance": 40,
        }))
        .matrix("lm_head", [VOCAB, HIDDEN], 0.0625)
        .ending_often("lm_head.weight", 1)
}

fn t5_of(Sizes { hidden, heads, head_dim, layers }: Sizes, up: &[&str], buckets: usize) -> TinyModel {
    let tokens = json!({"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0});
    let mut model = TinyModel::empty("T5ForConditionalGeneration", "t5", &T5)
        .with_all(json!({
            "is_encoder_decoder": true, "vocab_size": VOCAB, "d_model": hidden, "d_kv": head_dim, "d_ff": INTERMEDIATE,
            "num_heads": heads, "num_layers": layers[0], "relative_attention_num_buckets": buckets,
            "layer_norm_epsilon": 1e-6, "n_positions": MAX_LENGTH,
        }))
        .with_settings(json!({"eos_token": "</s>"}))
        .with_all(tokens.clone())
        .with_file("generation_config.json", tokens)
        .matrix("shared", [VOCAB, hidden], 1.0)
        .ending_often("shared.weight", 1);
    let inner = heads * head_dim;
    let stacks = [("encoder", &["SelfAttention"][..]), ("decoder", &["SelfAttention", "EncDecAttention"])];
    for ((stack, attentions), layers) in stacks.into_iter().zip(layers) {
        let bias = format!("{stack}.block.0.layer.0.SelfAttention.relative_attention_bias");
        model = model.matrix(&bias, [buckets, heads], 4.0).norm(&format!("{stack}.final_layer_norm"), hidden);
        for block in 0..layers {
            for (index, attention) in attentions.iter().enumerate() {
                let layer = format!("{stack}.block.{block}.layer.{index}");
                model = model
                    .norm(&format!("{layer}.layer_norm"), hidden)
                    // T5 does not scale the scores, so its queries are small.
                    .matrix(&format!("{layer}.{attention}.q"), [inner, hidden], WIDE / 8.0)
                    .matrix(&format!("{layer}.{attention}.k"), [inner, hidden], WIDE)
                    .matrix(&format!("{layer}.{attention}.v"), [inner, hidden], WIDE)
                    .matrix(&format!("{layer}.{attention}.o"), [hidden, inner], NARROW);
            }
            let layer = format!("{stack}.block.{block}.layer.{}", attentions.len());
            model = up
                .iter()
                .fold(model, |model, up| {
                    model.matrix(&format!("{layer}.DenseReluDense.{up}"), [INTERMEDIATE, hidden], WIDE)
                })
                .matrix(&format!("{layer}.DenseReluDense.wo"), [hidden, INTERMEDIATE], NARROW)
                .norm(&format!("{layer}.layer_norm"), hidden);
        }
    }
    model.with_last_norm("decoder.final_layer_norm", hidden, 8.0)
}

/// As bart-large-cnn.
fn bart() -> TinyModel {
    bart_of("Bart", "bart", &FAIRSEQ, SIZES, "gelu", false)
        .with_positions(MAX_LENGTH + 2, HIDDEN)
        .in_both_stacks("layernorm_embedding", HIDDEN)
        .with_last_norm("model.decoder.layers.1.final_layer_norm", HIDDEN, 2.0)
        .generating(json!({
            "forced_bos_token_id": 0, "forced_eos_token_id": 2, "num_beams": 4, "length_penalty": 2.0,
            "early_stopping": true, "no_repeat_ngram_size": 3, "min_length": 6, "max_length": 15,
        }))
}

/// As mbart-large-cc25: the source language ends the input, and the target language starts the decoder.
fn mbart() -> TinyModel {
    let vocabulary = Vocabulary { languages: MBART_LANGUAGES, single: "$A </s> en_XX", ..FAIRSEQ };
    mbart_of(&vocabulary, "gelu").multilingual("MBartTokenizer", &vocabulary).generating(json!({
        "forced_eos_token_id": 2, "num_beams": 5, "max_length": 12,
    }))
}

fn mbart_50() -> TinyModel {
    let vocabulary = Vocabulary { languages: MBART_LANGUAGES, single: "en_XX $A </s>", ..FAIRSEQ };
    mbart_of(&vocabulary, "relu").multilingual("MBart50Tokenizer", &vocabulary).generating(json!({
        "forced_eos_token_id": 2, "num_beams": 5, "early_stopping": true, "max_length": 12,
    }))
}

fn mbart_of(vocabulary: &Vocabulary, activation: &str) -> TinyModel {
    bart_of("MBart", "mbart", vocabulary, SIZES, activation, true)
        .with_positions(MAX_LENGTH + 2, HIDDEN)
        .in_both_stacks("layernorm_embedding", HIDDEN)
        .in_both_stacks("layer_norm", HIDDEN)
        .with_last_norm("model.decoder.layer_norm", HIDDEN, 8.0)
        .random("final_logits_bias", &[1, VOCAB], 0.0, 0.0)
}

/// As the opus-mt models. The decoder starts with the padding token, which it may not generate.
fn marian() -> TinyModel {
    const PAD: usize = 2;
    let vocabulary = Vocabulary { special: &["</s>", "<unk>", "<pad>"], ..T5 };
    let mut model = bart_of("Marian", "marian", &vocabulary, SIZES, "swish", true)
        .with_all(json!({
            "architectures": ["MarianMTModel"], "decoder_vocab_size": VOCAB, "share_encoder_decoder_embeddings": true,
            "static_position_embeddings": true,
            "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": PAD, "decoder_start_token_id": PAD,
        }))
        .with_last_norm("model.decoder.layers.1.final_layer_norm", HIDDEN, 8.0)
        .random("final_logits_bias", &[1, VOCAB], 0.0, 2.0)
        .generating(json!({
            "bad_words_ids": [[PAD]], "renormalize_logits": true, "forced_eos_token_id": 0, "num_beams": 4,
            "max_length": 14,
        }));
    model.values("model.shared.weight")[PAD * HIDDEN..][..HIDDEN].fill(0.0);
    // Likely enough for its ban, and for renormalising, to matter.
    model.values("final_logits_bias")[PAD] = 8.0;
    model.values("final_logits_bias")[0] = 4.0;
    model
}

fn m2m_100() -> TinyModel {
    let vocabulary = Vocabulary { languages: &["__de__", "__en__", "__fr__"], single: "__en__ $A </s>", ..FAIRSEQ };
    m2m_100_of(&vocabulary, SIZES)
        .multilingual("M2M100Tokenizer", &vocabulary)
        .generating(json!({"num_beams": 5, "early_stopping": true, "max_length": 14}))
}

fn nllb() -> TinyModel {
    let languages = &["deu_Latn", "eng_Latn", "fra_Latn"];
    let vocabulary = Vocabulary { languages, single: "eng_Latn $A </s>", ..FAIRSEQ };
    m2m_100_of(&vocabulary, Sizes { layers: [3, 2], ..SIZES })
        .multilingual("NllbTokenizer", &vocabulary)
        .generating(json!({"max_length": 14}))
}

fn m2m_100_of(vocabulary: &Vocabulary, sizes: Sizes) -> TinyModel {
    bart_of("M2M100", "m2m_100", vocabulary, sizes, "relu", true).in_both_stacks("layer_norm", HIDDEN).with_last_norm(
        "model.decoder.layer_norm",
        HIDDEN,
        8.0,
    )
}

/// As blenderbot-400M-distill, whose heads are 40 wide.
fn blenderbot() -> TinyModel {
    let vocabulary = Vocabulary { special: &["<pad>", "<s>", "</s>", "<unk>"], ..T5 };
    let sizes = Sizes { hidden: 160, heads: 4, head_dim: 40, layers: [1, 3] };
    bart_of("Blenderbot", "blenderbot", &vocabulary, sizes, "gelu", true)
        .in_both_stacks("layer_norm", sizes.hidden)
        .with_last_norm("model.decoder.layer_norm", sizes.hidden, 8.0)
        .with_settings(json!({"chat_template": CHAT_TEMPLATE}))
        .conversing(sizes.hidden)
}

fn blenderbot_small() -> TinyModel {
    let vocabulary = Vocabulary { special: &["<pad>", "<s>", "</s>", "<unk>"], single: "$A", ..T5 };
    bart_of("BlenderbotSmall", "blenderbot-small", &vocabulary, SIZES, "gelu", true)
        .in_both_stacks("layernorm_embedding", HIDDEN)
        .with_last_norm("model.decoder.layers.1.final_layer_norm", HIDDEN, 8.0)
        .conversing(HIDDEN)
}

/// What BART's relatives share. They differ in their positions, and in the norms outside the layers.
fn bart_of(
    class: &str,
    model_type: &str,
    vocabulary: &Vocabulary,
    Sizes { hidden, heads, layers, .. }: Sizes,
    activation: &str,
    scales_embedding: bool,
) -> TinyModel {
    let mut model = TinyModel::empty(&format!("{class}ForConditionalGeneration"), model_type, vocabulary)
        .with_all(json!({
            "is_encoder_decoder": true, "vocab_size": VOCAB, "d_model": hidden, "max_position_embeddings": MAX_LENGTH,
            "activation_function": activation, "scale_embedding": scales_embedding,
            "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2,
        }))
        .with_settings(json!({"eos_token": "</s>"}))
        .matrix("model.shared", [VOCAB, hidden], if scales_embedding { 0.125 } else { 0.5 })
        .ending_often("model.shared.weight", 2);
    let stacks = [("encoder", &["self_attn"][..]), ("decoder", &["self_attn", "encoder_attn"])];
    for ((stack, attentions), layers) in stacks.into_iter().zip(layers) {
        model = model
            .with(&format!("{stack}_layers"), layers)
            .with(&format!("{stack}_attention_heads"), heads)
            .with(&format!("{stack}_ffn_dim"), INTERMEDIATE);
        for layer in (0..layers).map(|layer| format!("model.{stack}.layers.{layer}")) {
            for attention in attentions {
                for (matrix, spread) in [("q", WIDE), ("k", WIDE), ("v", WIDE), ("out", NARROW)] {
                    model = model.linear(&format!("{layer}.{attention}.{matrix}_proj"), [hidden, hidden], spread);
                }
                model = model.layer_norm(&format!("{layer}.{attention}_layer_norm"), hidden);
            }
            model = model
                .linear(&format!("{layer}.fc1"), [INTERMEDIATE, hidden], WIDE)
                .linear(&format!("{layer}.fc2"), [hidden, INTERMEDIATE], NARROW)
                .layer_norm(&format!("{layer}.final_layer_norm"), hidden);
        }
    }
    model
}

impl TinyModel {
    /// Doubles the end token's row of the head, so that sequences end at various lengths.
    fn ending_often(mut self, head: &str, end: usize) -> Self {
        let hidden = self.tensors[head].shape[1];
        self.values(head)[end * hidden..][..hidden].iter_mut().for_each(|value| *value *= 2.0);
        self
    }

    /// Of either sign, or the tied head would only repeat the last token.
    fn with_last_norm(self, name: &str, hidden: usize, spread: f32) -> Self {
        self.random(&format!("{name}.weight"), &[hidden], 0.0, spread)
    }

    fn with_positions(self, rows: usize, hidden: usize) -> Self {
        let draw = |model: Self, stack| model.matrix(&format!("model.{stack}.embed_positions"), [rows, hidden], 0.5);
        ["encoder", "decoder"].into_iter().fold(self, draw)
    }

    fn in_both_stacks(self, norm: &str, hidden: usize) -> Self {
        self.layer_norm(&format!("model.encoder.{norm}"), hidden).layer_norm(&format!("model.decoder.{norm}"), hidden)
    }

    fn multilingual(self, tokenizer_class: &str, vocabulary: &Vocabulary) -> Self {
        self.with_settings(
            json!({"tokenizer_class": tokenizer_class, "additional_special_tokens": vocabulary.languages}),
        )
    }

    /// What both BlenderBots have.
    fn conversing(self, hidden: usize) -> Self {
        self.with_positions(MAX_LENGTH, hidden)
            .with_all(json!({"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1}))
            .random("final_logits_bias", &[1, VOCAB], 0.0, 0.0)
            .generating(json!({
                "forced_eos_token_id": 2, "num_beams": 4, "length_penalty": 0.65, "no_repeat_ngram_size": 3,
                "encoder_no_repeat_ngram_size": 2, "min_length": 8, "max_length": 14,
            }))
    }

    /// Writes `generation_config.json`: these defaults, and the config's special tokens.
    fn generating(self, mut defaults: Value) -> Self {
        for token in ["bos_token_id", "pad_token_id", "eos_token_id", "decoder_start_token_id"] {
            defaults[token] = self.config[token].clone();
        }
        self.with_file("generation_config.json", defaults)
    }
}
