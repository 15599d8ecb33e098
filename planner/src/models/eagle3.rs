//! An EAGLE-3 head, as its authors, SpecForge, ModelOpt and Speculators save it. It is a draft, and cannot be served alone.

use serde_json::{Value, json};

use super::llama;
use crate::family::{MAX_HIDDEN, MAX_LAYERS};
use crate::fields::{Fields, Parsed};
use crate::json::parse_config;
use crate::parameter::Axis::{DraftVocab, Hidden, Whole};
use crate::parameter::Parameter;
use crate::spec::{Dimensions, DraftHead, Eagle3, HeadKind, Layers, Mixer, ModelSpec, SublayerNorm, TensorNames};

const LAYER_IDS: &str = "eagle_aux_hidden_state_layer_ids";
/// A row of logits is sampled in up to so many parts.
const LEAST_VOCAB: u64 = shardwright_ops::SAMPLE_PARTS;

pub fn is_head(json: &str) -> bool {
    let names_it = |classes: &Value| classes.to_string().to_lowercase().contains("eagle3");
    parse_config(json).is_ok_and(|config| {
        ["draft_vocab_size", "eagle_config"].iter().any(|field| config.contains_key(*field))
            || config.get("architectures").is_some_and(names_it)
    })
}

/// The config as Llama's reader takes it. Speculators keeps Llama's fields in an object of their own.
pub fn as_llama(json: &str) -> Parsed<String> {
    let mut config = parse_config(json)?;
    if !is_head(json) {
        return Err(Fields::new(&config).invalid("draft_vocab_size", "is missing, so this is no EAGLE-3 head"));
    }
    if let Some(Value::Object(of_layer)) = config.remove("transformer_layer_config") {
        config.extend(of_layer);
    }
    config.insert("architectures".to_owned(), json!(["LlamaForCausalLM"]));
    config.remove("model_type");
    Ok(Value::Object(config).to_string())
}

pub fn read(config: &Fields, mut model: ModelSpec, target: Dimensions) -> Parsed<ModelSpec> {
    // Publishers have the same options at the top, or in `eagle_config`.
    let mut norms_residual = false;
    for options in [config.clone()].into_iter().chain(config.nested("eagle_config")?) {
        refuse_variants(&options)?;
        norms_residual |= options.flag("norm_before_residual")? == Some(true);
    }
    let Dimensions { hidden, vocab, .. } = model.dimensions;
    let field = config.either("target_hidden_size", "hidden_size");
    if config.required_count(field, MAX_HIDDEN)? != target.hidden {
        return Err(config.unsupported(field, format!("{}, the hidden size of the model", target.hidden)));
    }
    let eagle3 = Eagle3 {
        target_layers: target_layers(config, target.layers)?,
        norms_residual,
        has_embedding: hidden != target.hidden || config.flag("embed_requires_grad")? == Some(true),
        vocab: config.whole("draft_vocab_size", LEAST_VOCAB..=vocab)?.unwrap_or(vocab),
    };

    let stack = &mut model.stacks[0];
    let mut layer = stack.layers.kinds[0].clone();
    layer.mixer_norm = SublayerNorm::None;
    if let Mixer::Attention(attention) = &mut layer.mixer {
        attention.qkv_proj.0.iter_mut().for_each(|tensor| tensor.columns = Whole(2 * hidden));
    }
    stack.layers = Layers::repeat(layer, 1);
    stack.draft_head = Some(DraftHead {
        module: String::new(),
        layer_modules: vec!["layers.0.".to_owned()],
        embedding_norm: llama::norm(config, &[("layers.0.input_layernorm.weight", Hidden)])?,
        hidden_norm: llama::norm(config, &[("layers.0.hidden_norm.weight", Hidden)])?,
        fc: Parameter::matrix("fc.weight", &[Hidden], Whole(3 * target.hidden)),
        kind: HeadKind::Eagle3(eagle3),
    });
    model.lm_head.iter_mut().for_each(|head| head.weight = Parameter::linear("lm_head.weight", DraftVocab, Hidden));
    // An embedding that was not trained is a copy of the target's.
    Ok(ModelSpec { names: TensorNames { unused: &["embed_tokens.", "d2t", "t2d"], ..TensorNames::default() }, ..model })
}

/// A head that ignored one of these would run, and its drafts would be poor for no visible reason.
fn refuse_variants(options: &Fields) -> Parsed<()> {
    let off = ["norm_before_fc", "fc_norm", "use_aux_norm", "norm_output", "use_mtp_layernorm", "use_sliding_window"];
    let on = ["use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm", "is_causal"];
    let others = [
        ("speculators_model_type", json!("eagle3")),
        ("num_hidden_layers", json!(1)),
        ("num_aux_hidden_states", json!(3)),
        ("parallel_draft_step", json!(1)),
        ("layer_types", json!(["full_attention"])),
        ("kv_lora_rank", Value::Null),
    ];
    let flags = off.map(|name| (name, json!(false))).into_iter().chain(on.map(|name| (name, json!(true))));
    others.into_iter().chain(flags).try_for_each(|(name, usual)| options.refuse_unless(name, usual))?;
    // Qwen's configs state a window that they do not use.
    let is_switched_off = options.flag("use_sliding_window")?.is_some() || options.get("layer_types").is_some();
    if is_switched_off { Ok(()) } else { options.refuse_unless("sliding_window", Value::Null) }
}

/// The layers whose inputs the head reads. In `eagle_config`, SpecForge and ModelOpt name those before them.
fn target_layers(config: &Fields, layers: u64) -> Parsed<[usize; 3]> {
    let numbers = |fields: &Fields| fields.list(LAYER_IDS, "layers", |id| id.as_u64().filter(|id| *id < MAX_LAYERS));
    let before = config.nested("eagle_config")?.as_ref().map(numbers).transpose()?.flatten();
    let stated = numbers(config)?.or(before.map(|before| before.iter().map(|id| id + 1).collect()));
    let mut ids = stated.unwrap_or_else(|| vec![2, layers / 2, layers.saturating_sub(3)]);
    ids.sort_unstable();
    match ids[..] {
        [low, middle, high] if low < middle && middle < high && high < layers => {
            Ok([low, middle, high].map(|id| id as usize))
        }
        _ => Err(config.invalid(LAYER_IDS, format!("must be three of the model's {layers} layers, not {ids:?}"))),
    }
}
