//! Cuts a `config.json` down to what the planner reads, so that it fits a status or a termination message.

use serde_json::Value;

use crate::json::parse_config;
use crate::module_lists;
use crate::{ConfigError, ModelConfig};

const SETTINGS: [&str; 2] = ["/quantization_config", "/text_config/quantization_config"];
/// The items of a longer list of modules are not tried one by one.
const MAX_PRUNED_ITEMS: usize = 64;

impl ModelConfig {
    /// JSON that parses to the same model as `json`, without the fields that make no difference.
    pub fn prune_json(json: &str) -> Result<String, ConfigError> {
        let (model, mut config) = (Self::parse(json)?, Value::Object(parse_config(json)?));
        for pointer in SETTINGS {
            let mut shortened = config.clone();
            let Some(settings) = shortened.pointer_mut(pointer) else { continue };
            module_lists::shorten(settings);
            if means(&shortened, &model) {
                config = shortened;
            }
            prune_within(&mut config, pointer, &model);
        }
        match pruned_around_settings(&config).filter(|pruned| means(pruned, &model)) {
            Some(pruned) => config = pruned,
            None => prune_within(&mut config, "", &model),
        }
        Ok(config.to_string())
    }
}

/// Matching modules is the slow part of parsing, so the other fields are tried as if the model were not quantised.
fn pruned_around_settings(config: &Value) -> Option<Value> {
    let mut rest = config.clone();
    let (pointer, settings) = SETTINGS.iter().find_map(|pointer| Some((pointer, rest.pointer_mut(pointer)?.take())))?;
    let unquantized = ModelConfig::parse(&rest.to_string()).ok()?;
    prune_within(&mut rest, "", &unquantized);
    let (owner, name) = pointer.rsplit_once('/')?;
    rest.pointer_mut(owner)?.as_object_mut()?.insert(name.to_owned(), settings);
    Some(rest)
}

fn means(config: &Value, model: &ModelConfig) -> bool {
    ModelConfig::parse(&config.to_string()).as_ref() == Ok(model)
}

/// Also within the objects that stay, and within the lists of a `quantization_config`.
fn prune_within(config: &mut Value, pointer: &str, model: &ModelConfig) {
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
    prune(config, pointer, &names(config), model);
    for name in names(config) {
        prune_within(config, &format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")), model);
    }
}

/// Tries all of `names` at once and then each half, so that thousands of fields cost few parses.
fn prune(config: &mut Value, pointer: &str, names: &[String], model: &ModelConfig) {
    if names.is_empty() {
        return;
    }
    let mut rest = config.clone();
    match rest.pointer_mut(pointer) {
        Some(Value::Object(fields)) => names.iter().for_each(|name| _ = fields.remove(name)),
        Some(Value::Array(items)) => items.retain(|item| !names.iter().any(|name| item == name)),
        _ => return,
    }
    if means(&rest, model) {
        *config = rest;
    } else if names.len() > 1 {
        // Or each level of the halving would hold a copy.
        drop(rest);
        let (first, second) = names.split_at(names.len() / 2);
        prune(config, pointer, first, model);
        prune(config, pointer, second, model);
    }
}
