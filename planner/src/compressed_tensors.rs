//! Reads the `config_groups` of compressed-tensors, which llm-compressor writes.

use serde_json::Value;

use crate::fields::{Fields, Parsed};
use crate::format::{ANY_LINEAR, Format};
use crate::scheme;

const FORMATS: &str = "pack-quantized integers, float-quantized FP8, nvfp4-pack-quantized, mxfp4-pack-quantized";

/// Each name or pattern that a group targets, with the group's format.
pub fn targets<'a>(fields: &Fields<'a>) -> Parsed<Vec<(&'a str, Format)>> {
    fields.only("transform_config", &[Value::Object(Default::default())], "no transforms")?;
    if let Some(sparsity) = fields.nested("sparsity_config")? {
        sparsity.only("format", &["dense".into()], "dense")?;
    }
    fields.only("quantization_status", &["compressed".into(), "frozen".into()], "compressed")?;
    let groups = fields.nested("config_groups")?.ok_or_else(|| fields.missing("config_groups"))?;
    let mut targets = Vec::new();
    for name in groups.names() {
        let group = groups.nested(name)?.ok_or_else(|| groups.missing(name))?;
        let names = group.list("targets", "names", Value::as_str)?.unwrap_or(vec![ANY_LINEAR]);
        let is_class = |name: &&str| name.starts_with(char::is_uppercase) && *name != ANY_LINEAR;
        if names.iter().any(is_class) {
            return Err(group.unsupported("targets", "Linear, and the names or patterns of modules"));
        }
        let format = format(if group.get("format").is_some() { &group } else { fields }, &group)?;
        targets.extend(names.into_iter().map(|name| (name, format)));
    }
    if targets.is_empty() {
        return Err(fields.unsupported("config_groups", "at least one group with targets"));
    }
    Ok(targets)
}

/// `owner` is the object whose `format` counts for the group.
fn format(owner: &Fields, group: &Fields) -> Parsed<Format> {
    let weights = group.nested("weights")?.ok_or_else(|| group.missing("weights"))?;
    weights.only("actorder", &["weight".into(), "static".into(), false.into()], "weight, static")?;
    let fp4 = |format, strategy: &str, size: u64| {
        weights.only("num_bits", &[4.into()], "4")?;
        weights.only("symmetric", &[true.into()], "true")?;
        weights.only("strategy", &[strategy.into()], strategy)?;
        weights.only("group_size", &[size.into()], &size.to_string()).map(|()| format)
    };
    match (owner.text("format")?, weights.text("type")?) {
        (Some("pack-quantized"), Some("int") | None) => scheme::pack_quantized(&weights).map(Format::Scheme),
        (Some("float-quantized" | "naive-quantized"), Some("float")) => {
            scheme::float_quantized(&weights, group.get("input_activations")).map(Format::Scheme)
        }
        (Some("nvfp4-pack-quantized"), Some("float")) => fp4(Format::Nvfp4, "tensor_group", 16),
        (Some("mxfp4-pack-quantized"), Some("float")) => fp4(Format::Mxfp4, "group", 32),
        _ => Err(owner.unsupported("format", FORMATS)),
    }
}
