//! Cuts a `config.json` down to what the planner reads, so that it fits a status or a termination message.

use serde_json::{Map, Value};

use crate::{ConfigError, ModelConfig};

impl ModelConfig {
    /// JSON that parses to the same model as `json`, without the fields that make no difference.
    pub fn prune_json(json: &str) -> Result<String, ConfigError> {
        let model = Self::parse(json)?;
        let mut config: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| ConfigError::Syntax(error.to_string()))?;
        prune_within(&mut config, "", &model);
        Ok(config.to_string())
    }
}

/// Also within the objects that stay: a `quantization_config` may list hundreds of modules.
fn prune_within(config: &mut Value, pointer: &str, model: &ModelConfig) {
    let names = |config: &Value| -> Vec<String> {
        config.pointer(pointer).and_then(Value::as_object).into_iter().flat_map(Map::keys).cloned().collect()
    };
    prune(config, pointer, &names(config), model);
    for name in names(config) {
        prune_within(config, &format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")), model);
    }
}

/// Tries all of `names` at once and then each half, so that thousands of fields cost few parses.
fn prune(config: &mut Value, pointer: &str, names: &[String], model: &ModelConfig) {
    let mut rest = config.clone();
    let Some(fields) = rest.pointer_mut(pointer).and_then(Value::as_object_mut) else { return };
    for name in names {
        fields.remove(name);
    }
    if ModelConfig::parse(&rest.to_string()).as_ref() == Ok(model) {
        *config = rest;
    } else if names.len() > 1 {
        let (first, second) = names.split_at(names.len() / 2);
        prune(config, pointer, first, model);
        prune(config, pointer, second, model);
    }
}
