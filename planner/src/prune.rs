//! Cuts a `config.json` down to what the planner reads, so that it fits a status or a termination message.

use serde_json::Value;

use crate::family::{MAX_HIDDEN, MAX_LAYERS};
use crate::json::parse_config;
use crate::models::eagle3;
use crate::module_lists;
use crate::spec::Dimensions;
use crate::{ConfigError, ModelConfig, SpeculativeMethod};

const SETTINGS: [&str; 2] = ["/quantization_config", "/text_config/quantization_config"];
/// The items of a longer list of modules are not tried one by one.
const MAX_PRUNED_ITEMS: usize = 64;

type Parse<'a> = &'a dyn Fn(&str) -> Result<ModelConfig, ConfigError>;

/// What a config must go on parsing to.
struct Meaning<'a> {
    parse: Parse<'a>,
    model: ModelConfig,
}

impl ModelConfig {
    /// JSON that parses to the same model as `json`, without the fields that make no difference.
    pub fn prune_json(json: &str) -> Result<String, ConfigError> {
        pruned(json, &Self::parse)
    }

    /// The same for a model that speculates by MTP. That layer may have entries of its own in a `quantization_config`.
    pub fn prune_json_with_mtp(json: &str) -> Result<String, ConfigError> {
        let with_mtp =
            |model: Self| model.clone().with_speculation(SpeculativeMethod::Mtp, None, None).unwrap_or(model);
        pruned(json, &|json| Self::parse(json).map(with_mtp))
    }

    /// The same for a draft model or an EAGLE-3 head. It suits the same models as `json` does.
    pub fn prune_draft_json(json: &str) -> Result<String, ConfigError> {
        if eagle3::is_head(json) { pruned(json, &parse_head) } else { Self::prune_json(json) }
    }
}

/// For a target of the size that the head names. With so many layers, none that the head names equals a default.
fn parse_head(json: &str) -> Result<ModelConfig, ConfigError> {
    ModelConfig::parse_as(&eagle3::as_llama(json)?, |config, llama| {
        let hidden = config.required_count(config.either("target_hidden_size", "hidden_size"), MAX_HIDDEN)?;
        let target = Dimensions { hidden, layers: 2 * MAX_LAYERS, ..llama.dimensions };
        eagle3::read(config, llama, target)
    })
}

fn pruned(json: &str, parse: Parse) -> Result<String, ConfigError> {
    let (meaning, mut config) = (Meaning { parse, model: parse(json)? }, Value::Object(parse_config(json)?));
    for pointer in SETTINGS {
        let mut shortened = config.clone();
        let Some(settings) = shortened.pointer_mut(pointer) else { continue };
        module_lists::shorten(settings);
        if means(&shortened, &meaning) {
            config = shortened;
        }
        prune_within(&mut config, pointer, &meaning);
    }
    match pruned_around_settings(&config, parse).filter(|pruned| means(pruned, &meaning)) {
        Some(pruned) => config = pruned,
        None => prune_within(&mut config, "", &meaning),
    }
    Ok(config.to_string())
}

/// Matching modules is the slow part of parsing, so the other fields are tried as if the model were not quantised.
fn pruned_around_settings(config: &Value, parse: Parse) -> Option<Value> {
    let mut rest = config.clone();
    let (pointer, settings) = SETTINGS.iter().find_map(|pointer| Some((pointer, rest.pointer_mut(pointer)?.take())))?;
    let unquantized = Meaning { parse, model: parse(&rest.to_string()).ok()? };
    prune_within(&mut rest, "", &unquantized);
    let (owner, name) = pointer.rsplit_once('/')?;
    rest.pointer_mut(owner)?.as_object_mut()?.insert(name.to_owned(), settings);
    Some(rest)
}

fn means(config: &Value, Meaning { parse, model }: &Meaning) -> bool {
    parse(&config.to_string()).as_ref() == Ok(model)
}

/// Also within the objects that stay, and within the lists of a `quantization_config`.
fn prune_within(config: &mut Value, pointer: &str, meaning: &Meaning) {
    let is_of_settings = SETTINGS.iter().any(|settings| pointer.starts_with(settings));
    let names = |config: &Value| -> Vec<String> {
        match config.pointer(pointer) {
            Some(Value::Object(fields)) => fields.keys().cloned().collect(),
            Some(Value::Array(items)) if is_of_settings && items.len() <= MAX_PRUNED_ITEMS => {
                items.iter().filter_map(Value::as_str).map(str::to_owned).collect()
            }
            _ => Vec::new(),
        }
    };
    prune(config, pointer, &names(config), meaning);
    for name in names(config) {
        prune_within(config, &format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")), meaning);
    }
}

/// Tries all of `names` at once and then each half, so that thousands of fields cost few parses.
fn prune(config: &mut Value, pointer: &str, names: &[String], meaning: &Meaning) {
    if names.is_empty() {
        return;
    }
    let mut rest = config.clone();
    match rest.pointer_mut(pointer) {
        Some(Value::Object(fields)) => names.iter().for_each(|name| _ = fields.remove(name)),
        Some(Value::Array(items)) => items.retain(|item| !names.iter().any(|name| item == name)),
        _ => return,
    }
    if means(&rest, meaning) {
        *config = rest;
    } else if names.len() > 1 {
        // Or each level of the halving would hold a copy.
        drop(rest);
        let (first, second) = names.split_at(names.len() / 2);
        prune(config, pointer, first, meaning);
        prune(config, pointer, second, meaning);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const LLAMA: &str = include_str!("../tests/configs/llama-3.1-8b.json");

    fn edited(json: &str, fields: Value) -> Value {
        let mut config = parse_config(json).unwrap();
        config.extend(fields.as_object().unwrap().clone());
        config.into()
    }

    #[test]
    fn a_pruned_head_is_the_same_head_in_each_layout() {
        let layer = edited(LLAMA, json!({"num_hidden_layers": 1, "notes": "long"}));
        let with = |fields| edited(&layer.to_string(), fields);
        let speculators = json!({
            "architectures": ["Eagle3Speculator"], "draft_vocab_size": 32_000, "norm_before_residual": true,
            "eagle_aux_hidden_state_layer_ids": [3, 9, 20], "transformer_layer_config": layer,
        });
        for head in [
            with(json!({"draft_vocab_size": 32_000})),
            with(json!({"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": 2048, "target_hidden_size": 4096})),
            with(json!({"draft_vocab_size": 128_256, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 7]}})),
            speculators,
        ] {
            let (whole, model) = (head.to_string(), ModelConfig::parse(LLAMA).unwrap());
            let pruned = ModelConfig::prune_draft_json(&whole).unwrap();
            let speculating =
                |json| model.clone().with_speculation(SpeculativeMethod::Eagle3, None, Some(json)).unwrap();
            assert!(speculating(&pruned) == speculating(&whole) && !pruned.contains("notes"), "{pruned}");
        }
        assert_eq!(ModelConfig::prune_draft_json(LLAMA), ModelConfig::prune_json(LLAMA));
    }

    #[test]
    fn an_mtp_layer_that_is_not_quantised_stays_so() {
        let settings = json!({
            "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.layers.46"],
        });
        let glm = include_str!("../tests/configs/glm-4.5-air.json");
        let whole = edited(glm, json!({"quantization_config": settings})).to_string();
        let speculating = |json: &str| {
            ModelConfig::parse(json).unwrap().with_speculation(SpeculativeMethod::Mtp, None, None).unwrap()
        };
        assert!(speculating(&ModelConfig::prune_json_with_mtp(&whole).unwrap()) == speculating(&whole));
        assert!(speculating(&ModelConfig::prune_json(&whole).unwrap()) != speculating(&whole));
    }
}
