//! Small checkpoints in each quantised format.
//!
//! Their codes and zero points are random bits. Nothing here knows how those are packed: `tests/reference/quantized.py`
//! has each format's own library say what they mean.

use std::iter::repeat_with;

use half::f16;
use serde_json::{Value, json};

use crate::checkpoint::{Dtype, RawTensor, TinyModel};
use crate::families::family;
use crate::tokenizer::VOCAB;

const HIDDEN: usize = 128;
/// Three groups of 128, so that two shards are uneven.
const INTERMEDIATE: usize = 384;
const HEADS: usize = 8;
const KV_HEADS: usize = 4;
const HEAD_DIM: usize = 32;
/// Every token takes them all, so that no rounding can change the routing.
const EXPERTS: usize = 3;

#[rustfmt::skip]
pub const NAMES: [&str; 12] = [
    "awq", "awq-fused", "awq-experts", "gptq", "gptq-8bit", "gptq-v2", "fp8-blocks", "fp8-tensor",
    "ct-w4a16", "ct-w4a16-asymmetric", "ct-w8a16", "ct-fp8",
];

pub fn quantized(name: &str) -> TinyModel {
    let awq =
        |group| json!({"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": true, "version": "gemm"});
    let gptq = |bits, group| json!({"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": false});
    let (base, config) = match name {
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
        _ => panic!("there is no quantised checkpoint {name}"),
    };
    let mut model = quantizable(base).with("quantization_config", config.clone());
    if config["quant_method"] == "awq" {
        model = model.with("torch_dtype", "float16");
    }
    let is_packed = |name: &String| {
        let in_layer = ["proj.weight", "w1.weight", "w2.weight", "w3.weight"].iter().any(|end| name.ends_with(end));
        in_layer || name == "lm_head.weight" && config["ignore"] == json!([])
    };
    let mut random = fastrand::Rng::with_seed(3);
    for (name, tensor) in model.tensors.extract_if(.., |name, _| is_packed(name)) {
        let deviation =
            (tensor.values.iter().map(|value| value * value).sum::<f32>() / tensor.values.len() as f32).sqrt();
        let matrix = Matrix { rows: tensor.shape[0], columns: tensor.shape[1], deviation, random: &mut random };
        let parts = matrix.tensors(&config).into_iter();
        model.raw.extend(parts.map(|(part, raw)| (name.replace(".weight", &format!(".{part}")), raw)));
    }
    model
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
            ("fp8", _) => {
                vec![
                    ("weight", self.fp8()),
                    ("weight_scale", self.scales(&[], 100.0)),
                    ("input_scale", self.scales(&[], 1.0)),
                ]
            }
            (_, Some("float")) => vec![("weight", self.fp8()), ("weight_scale", self.scales(&[rows, 1], 100.0))],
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

fn raw(dtype: Dtype, shape: &[usize], bytes: impl Iterator<Item = u8>) -> RawTensor {
    let count = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    RawTensor { dtype, shape: shape.to_vec(), bytes: bytes.take(count).collect() }
}
