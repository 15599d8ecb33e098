//! Small checkpoints in each quantised format.
//!
//! Their codes and zero points are random bits. Nothing here knows how those are packed: `tests/reference/quantized.py`
//! has each format's own library say what they mean.

use std::iter::repeat_with;

use half::f16;
use serde_json::{Value, json};

use crate::checkpoint::{Dtype, RawTensor, Tensor, TinyModel};
use crate::families::family;
use crate::shrunk::shrunk;
use crate::tokenizer::VOCAB;

const HIDDEN: usize = 128;
/// Three groups of 128, so that two shards are uneven.
const INTERMEDIATE: usize = 384;
const HEADS: usize = 8;
const KV_HEADS: usize = 4;
const HEAD_DIM: usize = 32;
/// Every token takes them all, so that no rounding can change the routing.
const EXPERTS: usize = 3;
/// That of random E2M1 codes.
const FP4_DEVIATION: f32 = 2.9;

#[rustfmt::skip]
pub const NAMES: [&str; 24] = [
    "awq", "awq-fused", "awq-experts", "gptq", "gptq-8bit", "gptq-v2", "fp8-blocks", "fp8-tensor",
    "ct-w4a16", "ct-w4a16-asymmetric", "ct-w8a16", "ct-fp8",
    "ct-experts", "ct-nvfp4", "ct-mxfp4", "ct-mixed", "fp8-static", "fbgemm-fp8",
    "modelopt-fp8", "modelopt-fp8-rows", "modelopt-fp8-blocks", "modelopt-nvfp4", "modelopt-mixed", "mxfp4",
];

pub fn quantized(name: &str) -> TinyModel {
    let awq =
        |group| json!({"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": true, "version": "gemm"});
    let gptq = |bits, group| json!({"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": false});
    let (base, config) = match name {
        "mxfp4" => return gpt_oss(),
        "awq" => ("qwen2", awq(128)),
        "awq-fused" => ("phi3", awq(64)),
        "awq-experts" => ("qwen3-moe", awq(32)),
        "gptq" => ("mistral", gptq(4, 128)),
        "gptq-8bit" => ("mixtral", gptq(8, -1)),
        "gptq-v2" => ("qwen3", with(gptq(4, 32), json!({"checkpoint_format": "gptq_v2"}))),
        "fp8-blocks" => ("qwen3-moe", json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 128]})),
        // It has no reference, so it is not among `NAMES`.
        "fp8-square-blocks" => ("mistral", json!({"quant_method": "fp8", "weight_block_size": [128, 128]})),
        "fp8-tensor" => {
            ("mistral", json!({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}))
        }
        "ct-w4a16" => ("gemma3", compressed_tensors("int", 4, json!({"strategy": "group", "group_size": 128}))),
        "ct-w4a16-asymmetric" => {
            ("phi3", compressed_tensors("int", 4, json!({"strategy": "group", "group_size": 64, "symmetric": false})))
        }
        // With the head quantised too.
        "ct-w8a16" => {
            ("qwen2", with(compressed_tensors("int", 8, json!({"strategy": "channel"})), json!({"ignore": []})))
        }
        "ct-fp8" => ("mistral", compressed_tensors("float", 8, json!({"strategy": "channel"}))),
        // As Kimi-K2.5 is.
        "ct-experts" => {
            let config = compressed_tensors("int", 4, json!({"strategy": "group", "group_size": 32}));
            ("qwen3-moe", with(config, json!({"ignore": ["lm_head", "re:.*self_attn.*"]})))
        }
        "ct-nvfp4" => ("mistral", compressed_fp4("nvfp4")),
        "ct-mxfp4" => ("qwen3-moe", compressed_fp4("mxfp4")),
        "ct-mixed" => {
            let group = |mut config: Value, target: &str| {
                let own = json!({"targets": [target], "format": config["format"]});
                with(config["config_groups"]["group_0"].take(), own)
            };
            let fp8 = compressed_tensors("float", 8, json!({"strategy": "channel"}));
            let groups = json!({
                "group_0": group(fp8.clone(), "re:.*self_attn"), "group_1": group(compressed_fp4("nvfp4"), "re:.*mlp"),
            });
            ("qwen3", with(fp8, json!({"format": "mixed-precision", "config_groups": groups})))
        }
        // As Devstral is.
        "fp8-static" => {
            ("qwen3", json!({"quant_method": "fp8", "activation_scheme": "static", "fmt": "float8_e4m3fn"}))
        }
        // As Llama 3.1 405B is.
        "fbgemm-fp8" => {
            let floats = ["self_attn", "model.layers.0.mlp", "lm_head"];
            ("mistral", json!({"quant_method": "fbgemm_fp8", "modules_to_not_convert": floats}))
        }
        "modelopt-fp8" => ("mistral", modelopt("FP8")),
        "modelopt-fp8-rows" => ("qwen2", modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
        "modelopt-fp8-blocks" => ("qwen3", modelopt("FP8_PB_WO")),
        "modelopt-nvfp4" => ("qwen3-moe", modelopt("NVFP4")),
        // As Qwen3.6-27B-NVFP4 is, but the second layer's MLP is left out.
        "modelopt-mixed" => {
            let attention = (0..2).flat_map(|layer| {
                ["q", "k", "v", "o"].map(|name| (format!("model.layers.{layer}.self_attn.{name}_proj"), "FP8"))
            });
            let mlp = ["gate", "up", "down"].map(|name| format!("model.language_model.layers.0.mlp.{name}_proj"));
            let fp4 = mlp.into_iter().chain(["lm_head".to_owned()]).map(|name| (name, "W4A16_NVFP4"));
            let layers = attention.chain(fp4).map(|(name, algorithm)| (name, json!({"quant_algo": algorithm})));
            let layers = Value::from_iter(layers);
            (
                "mistral",
                json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}),
            )
        }
        _ => panic!("there is no quantised checkpoint {name}"),
    };
    let mut model = match config.get("quant_method") {
        Some(_) => quantizable(base).with("quantization_config", config.clone()),
        None => quantizable(base).with_file("hf_quant_config.json", json!({"quantization": config})),
    };
    if config["quant_method"] == "awq" {
        model = model.with("torch_dtype", "float16");
    }
    let is_packed = |name: &String| settings_of(&config, name).is_some();
    let mut random = fastrand::Rng::with_seed(3);
    for (name, tensor) in model.tensors.extract_if(.., |name, _| is_packed(name)) {
        let deviation = deviation(&tensor);
        let matrix = Matrix { rows: tensor.shape[0], columns: tensor.shape[1], deviation, random: &mut random };
        let parts = matrix.tensors(&settings_of(&config, &name).unwrap()).into_iter();
        model.raw.extend(parts.map(|(part, raw)| (name.replace(".weight", &format!(".{part}")), raw)));
    }
    model
}

/// As it is published: the experts are stacked, and each block of 32 columns is 16 bytes along an axis of its own.
fn gpt_oss() -> TinyModel {
    let floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
    let config = json!({"quant_method": "mxfp4", "modules_to_not_convert": floats});
    let (mut model, mut random) = (shrunk("gpt-oss").with("quantization_config", config), fastrand::Rng::with_seed(3));
    // Heads of 16 could be split only in pairs, so these are half as many and twice as wide.
    model = model.with_all(json!({"head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 1}));
    for (_, sinks) in model.tensors.iter_mut().filter(|(name, _)| name.ends_with("sinks")) {
        *sinks = Tensor { shape: vec![4], values: sinks.values[..4].to_vec() };
    }
    // As in the others, every token takes all experts.
    let experts = model.config["num_local_experts"].clone();
    model = model.with("num_experts_per_tok", experts.clone()).with("experts_per_token", experts);
    for (name, tensor) in model.tensors.extract_if(.., |name, _| name.ends_with("_proj")) {
        let (experts, columns, rows) = (tensor.shape[0], tensor.shape[1], tensor.shape[2]);
        let mut matrix =
            Matrix { rows: experts * rows, columns, deviation: deviation(&tensor) / 2.0, random: &mut random };
        let blocks = RawTensor { shape: vec![experts, rows, columns / 32, 16], ..matrix.fp4() };
        let scales = RawTensor { shape: vec![experts, rows, columns / 32], ..matrix.exponents() };
        model.raw.extend([(format!("{name}_blocks"), blocks), (format!("{name}_scales"), scales)]);
    }
    model
}

fn deviation(tensor: &Tensor) -> f32 {
    (tensor.values.iter().map(|value| value * value).sum::<f32>() / tensor.values.len() as f32).sqrt()
}

/// The config as it would be if every matrix were packed as `tensor` is. None if that is not packed.
fn settings_of(config: &Value, tensor: &str) -> Option<Value> {
    let module = tensor.strip_suffix(".weight")?;
    if let Some(layers) = config["quantized_layers"].as_object() {
        return layers
            .iter()
            .find(|(name, _)| name.replace(".language_model", "") == module)
            .map(|(_, own)| own.clone());
    }
    // The patterns here are no more than parts of names.
    let names = |list: &Value| {
        let mut patterns = list.as_array().into_iter().flatten().filter_map(Value::as_str);
        patterns.any(|pattern| module.contains(pattern.trim_start_matches("re:").trim_matches(['.', '*'])))
    };
    let in_layer = ["proj", "w1", "w2", "w3"].iter().any(|end| module.ends_with(end));
    let is_linear = in_layer || module == "lm_head" && config["ignore"] == json!([]);
    if !is_linear || names(&config["ignore"]) || names(&config["modules_to_not_convert"]) {
        return None;
    }
    let group = config["config_groups"].as_object().into_iter().flatten().find(|(_, group)| names(&group["targets"]));
    Some(group.map_or(config.clone(), |(_, group)| with(config.clone(), json!({"config_groups": {"group_0": group}}))))
}

/// A family's checkpoint, with widths that quantisation can take. Its logits are less peaked, as rounding is coarser.
pub fn quantizable(base: &str) -> TinyModel {
    let mut model = family(base).with_all(json!({
        "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM, "rope_scaling": null,
    }));
    for (field, value) in [
        ("moe_intermediate_size", INTERMEDIATE),
        ("num_experts", EXPERTS),
        ("num_local_experts", EXPERTS),
        ("num_experts_per_tok", EXPERTS),
    ] {
        model.config.get_mut(field).into_iter().for_each(|old| *old = value.into());
    }
    let expert = |name: &str| name.split_once("experts.")?.1.split('.').next()?.parse::<usize>().ok();
    model.tensors.retain(|name, _| expert(name).is_none_or(|index| index < EXPERTS));
    let mut random = fastrand::Rng::with_seed(5);
    for (name, tensor) in &mut model.tensors {
        tensor.shape = shape(name);
        let gain = if tensor.shape.len() == 2 { 0.5 } else { 1.0 };
        let draw = || tensor.values[random.usize(..tensor.values.len())] * gain;
        tensor.values = repeat_with(draw).take(tensor.shape.iter().product()).collect();
    }
    model
}

fn shape(name: &str) -> Vec<usize> {
    let (queries, keys) = (HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM);
    let shape = match name.rsplit('.').nth(1).unwrap() {
        "embed_tokens" | "lm_head" => vec![VOCAB, HIDDEN],
        "q_proj" => vec![queries, HIDDEN],
        "k_proj" | "v_proj" => vec![keys, HIDDEN],
        "qkv_proj" => vec![queries + 2 * keys, HIDDEN],
        "o_proj" => vec![HIDDEN, queries],
        "gate_proj" | "up_proj" | "w1" | "w3" => vec![INTERMEDIATE, HIDDEN],
        "gate_up_proj" => vec![2 * INTERMEDIATE, HIDDEN],
        "down_proj" | "w2" => vec![HIDDEN, INTERMEDIATE],
        "gate" => vec![EXPERTS, HIDDEN],
        "q_norm" | "k_norm" => vec![HEAD_DIM],
        _ => vec![HIDDEN],
    };
    if name.ends_with("bias") { shape[..1].to_vec() } else { shape }
}

fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

fn compressed_tensors(kind: &str, bits: u32, weights: Value) -> Value {
    let weights = with(json!({"type": kind, "num_bits": bits, "symmetric": true}), weights);
    let format = if kind == "int" { "pack-quantized" } else { "float-quantized" };
    json!({
        "quant_method": "compressed-tensors", "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"], "quantization_status": "compressed",
    })
}

fn compressed_fp4(format: &str) -> Value {
    let (strategy, size) = if format == "nvfp4" { ("tensor_group", 16) } else { ("group", 32) };
    let config = compressed_tensors("float", 4, json!({"strategy": strategy, "group_size": size}));
    with(config, json!({"format": format!("{format}-pack-quantized")}))
}

/// What hf_quant_config.json has under `quantization`.
fn modelopt(algorithm: &str) -> Value {
    json!({"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]})
}

struct Matrix<'a> {
    rows: usize,
    columns: usize,
    /// Of the weights, roughly.
    deviation: f32,
    random: &'a mut fastrand::Rng,
}

impl Matrix<'_> {
    fn tensors(mut self, config: &Value) -> Vec<(&'static str, RawTensor)> {
        let Self { rows, columns, .. } = self;
        if let Some(algorithm) = config["quant_algo"].as_str() {
            return self.of_modelopt(algorithm);
        }
        let settings = config.pointer("/config_groups/group_0/weights").unwrap_or(config);
        let bits = settings["bits"].as_u64().or(settings["num_bits"].as_u64()).unwrap_or(8) as usize;
        let (per_word, group) = (32 / bits, settings["group_size"].as_u64().map_or(columns, |size| size as usize));
        let (groups, spread) = (columns / group, (1 << bits) as f32 / 3.5);
        match (config["quant_method"].as_str().unwrap(), settings["type"].as_str()) {
            ("awq", _) => vec![
                ("qweight", self.codes([columns, rows / per_word])),
                ("qzeros", self.zeros([groups, rows / per_word], bits)),
                ("scales", self.scales(&[groups, rows], spread)),
            ],
            ("gptq", _) => vec![
                ("qweight", self.codes([columns / per_word, rows])),
                ("qzeros", self.zeros([groups, rows / per_word], bits)),
                ("scales", self.scales(&[groups, rows], spread)),
                ("g_idx", raw(Dtype::I32, &[columns], (0..columns).flat_map(|at| ((at / group) as i32).to_le_bytes()))),
                ("bias", raw(Dtype::F16, &[rows], std::iter::repeat(0))),
            ],
            ("fp8", _) if config.get("weight_block_size").is_some() => {
                let blocks = [rows / config["weight_block_size"][0].as_u64().unwrap() as usize, columns / 128];
                vec![("weight", self.fp8()), ("weight_scale_inv", self.scales(&blocks, 100.0))]
            }
            ("fp8", _) if config["fmt"] == "float8_e4m3fn" => vec![
                ("weight", self.fp8()),
                ("weight_scale_inv", self.scales(&[], 100.0)),
                ("activation_scale", self.scales(&[], 1.0)),
            ],
            ("fp8", _) => {
                vec![
                    ("weight", self.fp8()),
                    ("weight_scale", self.scales(&[], 100.0)),
                    ("input_scale", self.scales(&[], 1.0)),
                ]
            }
            (_, Some("float")) if group == 16 => vec![
                ("weight_packed", self.fp4()),
                ("weight_scale", self.e4m3_scales()),
                ("weight_global_scale", number(&[1], self.global_scale().recip())),
                ("input_global_scale", number(&[1], 100.0)),
            ],
            (_, Some("float")) if bits == 4 => vec![("weight_packed", self.fp4()), ("weight_scale", self.exponents())],
            (_, Some("float")) | ("fbgemm_fp8", _) => {
                vec![("weight", self.fp8()), ("weight_scale", self.scales(&[rows, 1], 100.0))]
            }
            _ => {
                let shape =
                    raw(Dtype::I64, &[2], [rows, columns].into_iter().flat_map(|size| (size as i64).to_le_bytes()));
                let zeros = ("weight_zero_point", self.zeros([rows / per_word, groups], bits));
                let always = [
                    ("weight_packed", self.codes([rows, columns / per_word])),
                    ("weight_scale", self.scales(&[rows, groups], spread)),
                    ("weight_shape", shape),
                ];
                always.into_iter().chain((settings["symmetric"] == false).then_some(zeros)).collect()
            }
        }
    }

    fn of_modelopt(mut self, algorithm: &str) -> Vec<(&'static str, RawTensor)> {
        let Self { rows, columns, .. } = self;
        let mut fp8 = |scales: &[usize]| vec![("weight", self.fp8()), ("weight_scale", self.scales(scales, 100.0))];
        match algorithm {
            "FP8" => [fp8(&[]), vec![("input_scale", self.scales(&[], 1.0))]].concat(),
            "FP8_PER_CHANNEL_PER_TOKEN" => fp8(&[rows]),
            "FP8_PB_WO" => fp8(&[rows / 128, 1, columns / 128, 1]),
            _ => vec![
                ("weight", self.fp4()),
                ("weight_scale", self.e4m3_scales()),
                ("weight_scale_2", number(&[], self.global_scale())),
                ("input_scale", number(&[], 0.01)),
            ],
        }
    }

    fn fp4(&mut self) -> RawTensor {
        raw(Dtype::U8, &[self.rows, self.columns / 2], repeat_with(|| self.random.u8(..)))
    }

    /// From 32 to 448.
    fn e4m3_scales(&mut self) -> RawTensor {
        raw(Dtype::F8_E4M3, &[self.rows, self.columns / 16], repeat_with(|| self.random.u8(0x60..0x7f)))
    }

    fn global_scale(&mut self) -> f32 {
        self.deviation / FP4_DEVIATION / 200.0 * (0.5 + self.random.f32())
    }

    fn exponents(&mut self) -> RawTensor {
        let middle = (127.0 + (self.deviation / FP4_DEVIATION).log2()) as u8;
        raw(Dtype::U8, &[self.rows, self.columns / 32], repeat_with(|| self.random.u8(middle - 1..=middle + 1)))
    }

    fn codes(&mut self, shape: [usize; 2]) -> RawTensor {
        raw(Dtype::I32, &shape, repeat_with(|| self.random.u8(..)))
    }

    /// Near the middle, as real ones are.
    fn zeros(&mut self, shape: [usize; 2], bits: usize) -> RawTensor {
        let byte =
            || if bits == 8 { self.random.u8(100..156) } else { self.random.u8(6..10) << 4 | self.random.u8(6..10) };
        raw(Dtype::I32, &shape, repeat_with(byte))
    }

    /// Any but NaN.
    fn fp8(&mut self) -> RawTensor {
        let bytes = repeat_with(|| self.random.u8(..)).filter(|code| code & 0x7f != 0x7f);
        raw(Dtype::F8_E4M3, &[self.rows, self.columns], bytes)
    }

    /// For codes whose deviation is `spread`.
    fn scales(&mut self, shape: &[usize], spread: f32) -> RawTensor {
        let scales = repeat_with(|| self.deviation / spread * (0.5 + self.random.f32()));
        raw(Dtype::F16, shape, scales.flat_map(|scale| f16::from_f32(scale).to_le_bytes()))
    }
}

pub(crate) fn number(shape: &[usize], value: f32) -> RawTensor {
    raw(Dtype::F32, shape, value.to_le_bytes().into_iter())
}

pub(crate) fn raw(dtype: Dtype, shape: &[usize], bytes: impl Iterator<Item = u8>) -> RawTensor {
    let count = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    RawTensor { dtype, shape: shape.to_vec(), bytes: bytes.take(count).collect() }
}
