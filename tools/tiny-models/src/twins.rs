//! A shrunk checkpoint with quantised layers, and its twin: the same weights at 16 bits.

use std::iter::repeat_with;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::checkpoint::{Dtype, RawTensor, Tensor, TinyModel};
use crate::quantized::{number, raw};
use crate::shrunk::shrunk;

pub fn in_fp8_blocks(name: &str) -> [TinyModel; 2] {
    model_in_fp8_blocks(shrunk(name))
}

pub fn model_in_fp8_blocks(model: TinyModel) -> [TinyModel; 2] {
    with_twin(model, json!({"quant_method": "fp8", "weight_block_size": [32, 32]}), fp8_blocks)
}

pub fn in_nvfp4(name: &str) -> [TinyModel; 2] {
    with_twin(shrunk(name), json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), nvfp4)
}

fn with_twin(mut twin: TinyModel, settings: Value, quantize: Quantize) -> [TinyModel; 2] {
    let mut random = Rng::with_seed(1);
    let mut model = twin.clone().with("quantization_config", settings);
    let is_matrix = |name: &str, shape: &[usize]| {
        name.contains(".layers.") && matches!(shape, [_, columns] if columns.is_multiple_of(32))
    };
    for (name, tensor) in twin.tensors.iter_mut().filter(|(name, tensor)| is_matrix(name, &tensor.shape)) {
        let size = tensor.values.iter().copied().fold(0.0, f32::max).log2().round().exp2();
        let parts = quantize(&mut random, tensor, size).into_iter();
        model.raw.extend(parts.map(|(part, raw)| (name.replace(".weight", &format!(".{part}")), raw)));
        model.tensors.remove(name);
    }
    [model, twin]
}

/// Replaces a matrix's values with random ones of about this size, which bf16 holds exactly, and gives their tensors.
type Quantize = fn(&mut Rng, &mut Tensor, f32) -> Vec<(&'static str, RawTensor)>;

/// An E4M3 code from a half up to two.
fn near_one(random: &mut Rng) -> u8 {
    random.u8(0x30..0x40)
}

/// The value of such a code, with either sign.
fn e4m3(code: u8) -> f32 {
    f32::from((8 + code % 8) << (code >> 3 & 1)) / if code < 0x80 { 16.0 } else { -16.0 }
}

fn fp8_blocks(random: &mut Rng, Tensor { shape, values }: &mut Tensor, size: f32) -> Vec<(&'static str, RawTensor)> {
    let (columns, blocks) = (shape[1], [shape[0].div_ceil(32), shape[1] / 32]);
    let scales = Vec::from_iter(repeat_with(|| size / f32::from(1u8 << random.u8(..3))).take(blocks[0] * blocks[1]));
    let bytes = Vec::from_iter(repeat_with(|| near_one(random) | random.u8(..2) << 7).take(values.len()));
    for (at, value) in values.iter_mut().enumerate() {
        *value = e4m3(bytes[at]) * scales[at / columns / 32 * blocks[1] + at % columns / 32];
    }
    let scales = raw(Dtype::F32, &blocks, scales.into_iter().flat_map(f32::to_le_bytes));
    vec![("weight", raw(Dtype::F8_E4M3, shape, bytes.into_iter())), ("weight_scale_inv", scales)]
}

fn nvfp4(random: &mut Rng, Tensor { shape, values }: &mut Tensor, size: f32) -> Vec<(&'static str, RawTensor)> {
    const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
    let global_scale = size / f32::from(4u8 << random.u8(..2));
    let scales = Vec::from_iter(repeat_with(|| near_one(random)).take(values.len() / 16));
    let codes = Vec::from_iter(repeat_with(|| random.u8(..)).take(values.len() / 2));
    for (at, value) in values.iter_mut().enumerate() {
        *value = E2M1[usize::from(codes[at / 2] >> (at % 2 * 4) & 0xf)] * e4m3(scales[at / 16]) * global_scale;
    }
    vec![
        ("weight", raw(Dtype::U8, &[shape[0], shape[1] / 2], codes.into_iter())),
        ("weight_scale", raw(Dtype::F8_E4M3, &[shape[0], shape[1] / 16], scales.into_iter())),
        ("weight_scale_2", number(&[], global_scale)),
    ]
}
