//! Shortens the lists of modules in a `quantization_config`, which may name each matrix of each layer and expert.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::module_names::{is_regex, our_name};
use crate::quantization_config::IGNORE_LISTS;

/// The settings mean the same afterwards in all but odd cases, so the caller must compare the two.
pub fn shorten(settings: &mut Value) {
    // A name in compressed-tensors does not stand for the modules within it.
    let end = if settings["quant_method"] == "compressed-tensors" { "$" } else { "([.]|$)" };
    let Some(settings) = settings.as_object_mut() else { return };
    for (name, value) in settings {
        match (name.as_str(), value) {
            ("quantization", nested) => shorten(nested),
            ("config_groups", Value::Object(groups)) => {
                groups
                    .values_mut()
                    .filter_map(|group| group.get_mut("targets"))
                    .for_each(|list| shorten_list(list, end));
            }
            ("quantized_layers", Value::Object(layers)) => shorten_keys(layers, end),
            (name, list) if IGNORE_LISTS.contains(&name) => shorten_list(list, end),
            _ => {}
        }
    }
}

fn shorten_list(list: &mut Value, end: &str) {
    if let Some(names) = list.as_array().and_then(|names| names.iter().map(Value::as_str).collect::<Option<Vec<_>>>()) {
        *list = patterns(&names, end).into();
    }
}

fn shorten_keys(layers: &mut Map<String, Value>, end: &str) {
    let mut by_settings = BTreeMap::<String, (&Value, Vec<&str>)>::new();
    for (name, settings) in &*layers {
        by_settings.entry(settings.to_string()).or_insert((settings, Vec::new())).1.push(name);
    }
    let entries = by_settings.into_values().flat_map(|(settings, names)| {
        patterns(&names, end).into_iter().map(move |pattern| (pattern, settings.clone()))
    });
    *layers = entries.collect();
}

/// One regular expression for all modules that are listed for the same layers. Other names stay as they are.
fn patterns(names: &[&str], end: &str) -> Vec<String> {
    let (mut patterns, mut layers_of) = (Vec::new(), BTreeMap::<_, BTreeSet<u32>>::new());
    for name in names {
        match split_at_layer(name) {
            Some((stack, layer, module)) => _ = layers_of.entry((stack, module)).or_default().insert(layer),
            None => patterns.push((*name).to_owned()),
        }
    }
    let mut modules_of = BTreeMap::<_, Vec<String>>::new();
    for ((stack, module), layers) in layers_of {
        modules_of.entry((stack, layers)).or_default().push(module);
    }
    patterns.extend(modules_of.into_iter().map(|((stack, layers), modules)| {
        let layers = Vec::from_iter(layers.iter().map(u32::to_string));
        format!("re:{stack}[.]({})({}){end}", layers.join("|"), modules.join("|"))
    }));
    patterns
}

/// What comes before a name's first number, that number, and a regular expression for the rest.
/// Any later number is an expert's.
fn split_at_layer(name: &str) -> Option<(String, u32, String)> {
    let name = (!is_regex(name)).then(|| our_name(name.strip_suffix(".weight").unwrap_or(name).trim_matches('.')))?;
    let words = Vec::from_iter(name.split('.').map(|word| word.replace('*', ".*")));
    let (index, layer) =
        words.iter().enumerate().skip(1).find_map(|(index, word)| Some((index, word.parse().ok()?)))?;
    let rest = words[index + 1..].iter().map(|word| if word.parse::<u32>().is_ok() { "[0-9]+" } else { word });
    Some((words[..index].join("."), layer, rest.map(|word| format!("[.]{word}")).collect()))
}
