//! How a checkpoint was quantised, read from its `quantization_config`.

use serde_json::Value;
use shardwright_ops::{Code, Packing};

use crate::fields::{Fields, Parsed};

const MAX_GROUP: u64 = 1 << 20;
/// The last part of the name of each matrix that a quantised checkpoint must have packed.
const PACKED_MODULES: [&str; 9] =
    ["proj", "self_attn", "mlp", "experts", "block_sparse_moe", "w1", "w2", "w3", "Linear"];
/// Parts of a checkpoint that we never load.
const UNUSED_MODULES: [&str; 3] = ["vision", "visual", "multi_modal"];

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
}

impl Scheme {
    fn new(method: Method, code: Code, block: Option<(u64, u64)>) -> Self {
        Self { method, code, block, per_channel: false, activations: Activations::Unquantized }
    }

    pub(crate) fn parse(config: &Fields) -> Parsed<Option<Self>> {
        let Some(fields) = config.nested("quantization_config")? else { return Ok(None) };
        let scheme = match fields.text("quant_method")? {
            Some("awq") => awq(&fields),
            Some("gptq") => gptq(&fields),
            Some("fp8") => fp8(&fields),
            Some("compressed-tensors") => compressed_tensors(&fields),
            _ => Err(fields.unsupported("quant_method", "awq, gptq, fp8, compressed-tensors")),
        }?;
        for list in ["modules_to_not_convert", "ignored_layers", "ignore"] {
            if fields.list(list, "names", Value::as_str)?.into_iter().flatten().any(names_packed_matrices) {
                return Err(fields.unsupported(list, "the head, the embedding, norms and routers"));
            }
        }
        Ok(Some(scheme))
    }

    /// For the layers' matrices, where their widths allow so large a group.
    pub(crate) fn packing(self) -> Packing {
        let columns = self.block.map(|(_, columns)| columns);
        Packing::dividing(self.code, columns.as_slice()).expect("the block was checked when it was read")
    }
}

fn awq(fields: &Fields) -> Parsed<Scheme> {
    fields.only("bits", &[4.into()], "4")?;
    fields.only("zero_point", &[true.into()], "true")?;
    fields.only("backend", &["auto".into(), "autoawq".into()], "autoawq")?;
    for name in ["version", "format"] {
        fields.only(name, &["gemm".into(), "GEMM".into()], "gemm")?;
    }
    Ok(Scheme::new(Method::Awq, Code::Int4, group(fields, Some(128))?))
}

fn gptq(fields: &Fields) -> Parsed<Scheme> {
    let block = group(fields, Some(128))?;
    // With one group to a row, or with static groups, the order of quantising leaves no trace.
    if block.is_some() && fields.flag("static_groups")? != Some(true) {
        fields.only("desc_act", &[false.into()], "false, as reordered groups do not split into shards")?;
    }
    fields.only("is_marlin_format", &[false.into()], "false")?;
    fields.only("pack_dtype", &["int32".into()], "int32")?;
    fields.only("dynamic", &[Value::Object(Default::default())], "one setting for all layers")?;
    fields.only("modules_in_block_to_quantize", &[], "all of them")?;
    let format = if fields.get("checkpoint_format").is_some() { "checkpoint_format" } else { "format" };
    fields.only(format, &["gptq".into(), "gptq_v2".into()], "gptq, gptq_v2")?;
    let method = Method::Gptq { zeros_less_one: fields.text(format)? != Some("gptq_v2") };
    Ok(Scheme::new(method, integers(fields, "bits")?, block))
}

fn fp8(fields: &Fields) -> Parsed<Scheme> {
    fields.only("fmt", &["e4m3".into()], "e4m3")?;
    let block = block(fields, "weight_block_size")?;
    let activations = match (fields.get("activation_scheme").map_or(Some("dynamic"), Value::as_str), block) {
        (Some("static"), _) => Activations::Static,
        (Some("dynamic"), None) => Activations::PerTensor,
        (Some("dynamic"), Some((_, 128))) => Activations::PerGroup,
        _ => Activations::Unknown,
    };
    Ok(Scheme { activations, ..Scheme::new(Method::Fp8, Code::Fp8, block) })
}

fn compressed_tensors(fields: &Fields) -> Parsed<Scheme> {
    let nothing = Value::Object(Default::default());
    fields.only("transform_config", std::slice::from_ref(&nothing), "no transforms")?;
    if let Some(sparsity) = fields.nested("sparsity_config")? {
        sparsity.only("format", &["dense".into()], "dense")?;
    }
    fields.only("quantization_status", &["compressed".into(), "frozen".into()], "compressed")?;
    let groups = fields.nested("config_groups")?.ok_or_else(|| fields.missing("config_groups"))?;
    let only_group = match groups.names()[..] {
        [name] => groups.nested(name)?,
        _ => None,
    };
    let layers = only_group.ok_or_else(|| fields.unsupported("config_groups", "one group for all layers"))?;
    layers.only("targets", &[["Linear"].into()], "[\"Linear\"]")?;

    let weights = layers.nested("weights")?.ok_or_else(|| layers.missing("weights"))?;
    weights.only("actorder", &["weight".into(), "static".into(), false.into()], "weight, static")?;
    let block = match weights.text("strategy")? {
        Some("tensor" | "channel") => None,
        Some("group") | None => group(&weights, None)?,
        Some("block") => Some(block(&weights, "block_structure")?.ok_or_else(|| weights.missing("block_structure"))?),
        Some(_) => return Err(weights.unsupported("strategy", "tensor, channel, group, block")),
    };
    match (fields.text("format")?, weights.text("type")?) {
        (Some("pack-quantized"), Some("int") | None) => {
            weights.only("strategy", &["channel".into(), "group".into()], "channel, group")?;
            let method = Method::PackQuantized { symmetric: weights.flag("symmetric")?.unwrap_or(true) };
            Ok(Scheme::new(method, integers(&weights, "num_bits")?, block))
        }
        (Some("float-quantized" | "naive-quantized"), Some("float")) => {
            weights.only("num_bits", &[8.into()], "8")?;
            weights.only("symmetric", &[true.into()], "true")?;
            let per_channel = block.is_none() && weights.text("strategy")? != Some("tensor");
            let activations = layers.get("input_activations").map_or(Activations::Unquantized, input_activations);
            Ok(Scheme { per_channel, activations, ..Scheme::new(Method::Fp8, Code::Fp8, block) })
        }
        _ => Err(fields.unsupported("format", "pack-quantized integers, float-quantized FP8")),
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
fn group(fields: &Fields, default: Option<u64>) -> Parsed<Option<(u64, u64)>> {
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

/// Whether a module's name, or a pattern for one, ends in a matrix of a layer or in something that holds them.
fn names_packed_matrices(name: &str) -> bool {
    let mut words = name.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let last = words.rfind(|word| !word.is_empty()).unwrap_or_default();
    let is_whole_layer = last.bytes().all(|byte| byte.is_ascii_digit()) || last == "layers";
    (is_whole_layer || PACKED_MODULES.iter().any(|module| last.ends_with(module)))
        && !UNUSED_MODULES.iter().any(|module| name.contains(module))
}
