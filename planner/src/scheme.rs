//! How a checkpoint was quantised, read from its `quantization_config`.

use serde_json::Value;
use shardwright_ops::{Code, Packing};

use crate::fields::{Fields, Parsed};

const MAX_GROUP: u64 = 1 << 20;

/// Whose way of naming and packing the tensors a checkpoint follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Awq,
    /// The first version of the format stores each zero point less one.
    Gptq {
        zeros_less_one: bool,
    },
    /// The integers of compressed-tensors.
    PackQuantized {
        symmetric: bool,
    },
    Fp8,
}

/// What shares a scale when an FP8 checkpoint rounds the inputs of its products to FP8 too.
///
/// It changes no size, and no value of it is refused: the inputs can always keep 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activations {
    Unquantized,
    /// The checkpoint has an `input_scale` for each matrix.
    Static,
    PerTensor,
    PerToken,
    /// 128 values of one token.
    PerGroup,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scheme {
    pub method: Method,
    pub code: Code,
    /// The rows and columns that share a scale. Without it, a whole row or the whole tensor does.
    pub block: Option<(u64, u64)>,
    /// The config says that FP8 weights have a scale for each row.
    pub per_channel: bool,
    pub activations: Activations,
    /// GPTQ's `sym`: every zero point is the middle code.
    #[doc(hidden)]
    pub is_symmetric: bool,
}

impl Scheme {
    fn new(method: Method, code: Code, block: Option<(u64, u64)>) -> Self {
        Self { method, code, block, per_channel: false, activations: Activations::Unquantized, is_symmetric: false }
    }

    pub(crate) fn fp8(block: Option<(u64, u64)>, activations: Activations) -> Self {
        Self { activations, ..Self::new(Method::Fp8, Code::Fp8, block) }
    }

    /// For the layers' matrices, where their widths allow so large a group.
    pub(crate) fn packing(self) -> Packing {
        let columns = self.block.map(|(_, columns)| columns);
        Packing::dividing(self.code.into(), columns.as_slice()).expect("the block was checked when it was read")
    }
}

pub(crate) fn awq(fields: &Fields) -> Parsed<Scheme> {
    fields.only("bits", &[4.into()], "4")?;
    fields.only("zero_point", &[true.into()], "true")?;
    fields.only("backend", &["auto".into(), "autoawq".into()], "autoawq")?;
    for name in ["version", "format"] {
        fields.only(name, &["gemm".into(), "GEMM".into()], "gemm")?;
    }
    Ok(Scheme::new(Method::Awq, Code::Int4, group(fields, Some(128))?))
}

pub(crate) fn gptq(fields: &Fields) -> Parsed<Scheme> {
    let block = group(fields, Some(128))?;
    // With one group to a row, or with static groups, the order of quantising leaves no trace.
    if block.is_some() && fields.flag("static_groups")? != Some(true) {
        fields.only("desc_act", &[false.into()], "false, as reordered groups do not split into shards")?;
    }
    fields.only("is_marlin_format", &[false.into()], "false")?;
    fields.only("pack_dtype", &["int32".into()], "int32")?;
    fields.only("modules_in_block_to_quantize", &[], "all of them")?;
    let format = if fields.get("checkpoint_format").is_some() { "checkpoint_format" } else { "format" };
    fields.only(format, &["gptq".into(), "gptq_v2".into()], "gptq, gptq_v2")?;
    let method = Method::Gptq { zeros_less_one: fields.text(format)? != Some("gptq_v2") };
    Ok(Scheme {
        is_symmetric: fields.flag("sym")? == Some(true),
        ..Scheme::new(method, integers(fields, "bits")?, block)
    })
}

/// The regular expressions in GPTQModel's `dynamic` that leave modules unquantised. It puts them first, wherever they
/// stand. The other entries give modules settings of their own, and must be empty.
pub(crate) fn left_out_by_gptq<'a>(fields: &Fields<'a>) -> Parsed<Vec<&'a str>> {
    let refuse = || fields.unsupported("dynamic", "entries that start with `-:`, or are empty");
    let Some(entries) = fields.get("dynamic") else { return Ok(Vec::new()) };
    let mut patterns = Vec::new();
    for (pattern, settings) in entries.as_object().ok_or_else(refuse)? {
        match pattern.strip_prefix("-:") {
            Some(pattern) => patterns.push(pattern),
            None if settings.as_object().is_some_and(|settings| settings.is_empty()) => {}
            None => return Err(refuse()),
        }
    }
    Ok(patterns)
}

pub(crate) fn fp8(fields: &Fields) -> Parsed<Scheme> {
    fields.only("fmt", &["e4m3".into(), "float8_e4m3fn".into()], "e4m3")?;
    let block = block(fields, "weight_block_size")?;
    let activations = match (fields.get("activation_scheme").map_or(Some("dynamic"), Value::as_str), block) {
        (Some("static"), _) => Activations::Static,
        (Some("dynamic"), None) => Activations::PerTensor,
        (Some("dynamic"), Some((_, 128))) => Activations::PerGroup,
        _ => Activations::Unknown,
    };
    Ok(Scheme::fp8(block, activations))
}

/// FBGEMM bounds each token's scale by `activation_scale_ub`. Our FP8 products do not, so the inputs keep 16 bits.
pub(crate) fn fbgemm_fp8() -> Scheme {
    Scheme { per_channel: true, ..Scheme::fp8(None, Activations::Unknown) }
}

/// From the `weights` of a group of compressed-tensors.
pub(crate) fn pack_quantized(weights: &Fields) -> Parsed<Scheme> {
    weights.only("strategy", &["channel".into(), "group".into()], "channel, group")?;
    let method = Method::PackQuantized { symmetric: weights.flag("symmetric")?.unwrap_or(true) };
    Ok(Scheme::new(method, integers(weights, "num_bits")?, block_of_strategy(weights)?))
}

/// From the `weights` and the `input_activations` of a group of compressed-tensors.
pub(crate) fn float_quantized(weights: &Fields, inputs: Option<&Value>) -> Parsed<Scheme> {
    weights.only("num_bits", &[8.into()], "8")?;
    weights.only("symmetric", &[true.into()], "true")?;
    let block = block_of_strategy(weights)?;
    let per_channel = block.is_none() && weights.text("strategy")? != Some("tensor");
    Ok(Scheme { per_channel, ..Scheme::fp8(block, inputs.map_or(Activations::Unquantized, input_activations)) })
}

fn block_of_strategy(weights: &Fields) -> Parsed<Option<(u64, u64)>> {
    match weights.text("strategy")? {
        Some("tensor" | "channel") => Ok(None),
        Some("group") | None => group(weights, None),
        Some("block") => block(weights, "block_structure")?.ok_or_else(|| weights.missing("block_structure")).map(Some),
        Some(_) => Err(weights.unsupported("strategy", "tensor, channel, group, block")),
    }
}

fn input_activations(settings: &Value) -> Activations {
    let is_e4m3 = settings["type"] == "float"
        && (settings["num_bits"].is_null() || settings["num_bits"] == 8)
        && settings["symmetric"] != false;
    match (settings["strategy"].as_str().unwrap_or("tensor"), settings["dynamic"] == true) {
        _ if !is_e4m3 => Activations::Unknown,
        ("tensor", false) => Activations::Static,
        ("tensor", true) => Activations::PerTensor,
        ("token", true) => Activations::PerToken,
        ("group", true) if settings["group_size"] == 128 => Activations::PerGroup,
        _ => Activations::Unknown,
    }
}

fn integers(fields: &Fields, name: &str) -> Parsed<Code> {
    match fields.required_count(name, 64)? {
        4 => Ok(Code::Int4),
        8 => Ok(Code::Int8),
        _ => Err(fields.unsupported(name, "4, 8")),
    }
}

/// A group is a block of one row. A size of -1 stands for the whole row.
pub(crate) fn group(fields: &Fields, default: Option<u64>) -> Parsed<Option<(u64, u64)>> {
    if fields.get("group_size") == Some(&Value::from(-1)) {
        return Ok(None);
    }
    match fields.count("group_size", MAX_GROUP)?.or(default) {
        Some(size) if !size.is_multiple_of(Packing::LEAST_GROUP) => {
            Err(fields.unsupported("group_size", "multiples of 32, -1"))
        }
        size => Ok(size.map(|size| (1, size))),
    }
}

fn block(fields: &Fields, name: &str) -> Parsed<Option<(u64, u64)>> {
    let Some(value) = fields.get(name) else { return Ok(None) };
    match serde_json::from_value(value.clone()) {
        Ok(block @ (1..=MAX_GROUP, columns @ 1..=MAX_GROUP)) if columns.is_multiple_of(Packing::LEAST_GROUP) => {
            Ok(Some(block))
        }
        _ => Err(fields.unsupported(name, "rows and columns, the latter a multiple of 32")),
    }
}
