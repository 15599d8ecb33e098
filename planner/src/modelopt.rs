//! Reads the settings of NVIDIA's Model Optimizer, which older checkpoints have in a file of their own.

use serde_json::{Map, Value};

use crate::fields::{ConfigError, Fields, Parsed};
use crate::format::{ANY_LINEAR, Format};
use crate::json::{parse_config, quantization_config, standard};
use crate::scheme::{self, Activations, Scheme};

pub const FILE: &str = "hf_quant_config.json";
const ALGORITHMS: &str = "FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4, W4A16_NVFP4, MIXED_PRECISION";

/// Whether [`FILE`] counts for this config.json, which it does if that has no `quantization_config`.
pub fn may_apply(config: &str) -> bool {
    parse_config(config).is_ok_and(|fields| quantization_config(&fields).is_none())
}

/// The text of config.json in standard JSON. If there is a [`FILE`], its settings become the `quantization_config`.
pub fn merge(config: &str, file: Option<&str>) -> Result<String, ConfigError> {
    let Some(file) = file else { return Ok(standard(config).into_owned()) };
    let invalid = |cause| ConfigError::Invalid {
        field: "quantization_config".to_owned(),
        problem: format!("is taken from {FILE}, which {cause}"),
    };
    let mut file: Map<String, Value> = serde_json::from_str(file.trim_start_matches('\u{feff}'))
        .map_err(|error| invalid(format!("is not a valid JSON object: {error}")))?;
    let mut settings = match file.remove("quantization") {
        Some(Value::Object(settings)) => settings,
        None if file.contains_key("quant_algo") => file,
        _ => return Err(invalid("has no object `quantization`".to_owned())),
    };
    settings.insert("quant_method".to_owned(), "modelopt".into());
    let mut fields = parse_config(config)?;
    fields.insert("quantization_config".to_owned(), settings.into());
    Ok(Value::Object(fields).to_string())
}

/// Each quantised module's name or pattern, with its format.
pub(crate) fn targets<'a>(fields: &Fields<'a>) -> Parsed<Vec<(&'a str, Format)>> {
    match fields.text("quant_algo")? {
        // Only the KV cache was calibrated.
        None if fields.get("config_groups").is_none() => Ok(Vec::new()),
        Some("MIXED_PRECISION") => {
            let layers = fields.nested("quantized_layers")?.ok_or_else(|| fields.missing("quantized_layers"))?;
            let target = |name| Ok((name, format(&layers.nested(name)?.ok_or_else(|| layers.missing(name))?)?));
            layers.names().into_iter().map(target).collect()
        }
        _ => Ok(vec![(ANY_LINEAR, format(fields)?)]),
    }
}

fn format(fields: &Fields) -> Parsed<Format> {
    let scheme = match fields.text("quant_algo")? {
        Some("NVFP4" | "W4A16_NVFP4") => return fields.only("group_size", &[16.into()], "16").map(|()| Format::Nvfp4),
        Some("FP8") => Scheme::fp8(None, Activations::Static),
        Some("FP8_PER_CHANNEL_PER_TOKEN") => Scheme { per_channel: true, ..Scheme::fp8(None, Activations::PerToken) },
        Some("FP8_PB_WO") => {
            let square = scheme::group(fields, Some(128))?.map(|(_, size)| (size, size));
            Scheme::fp8(square, Activations::Unquantized)
        }
        _ => return Err(fields.unsupported("quant_algo", ALGORITHMS)),
    };
    Ok(Format::Scheme(scheme))
}
