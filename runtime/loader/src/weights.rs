//! Reads weights from a checkpoint, or makes random ones.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shardwright_kernels::{Element, Packer, Packing, ScaleAndZero, fp8};
use shardwright_planner::layout::TensorSlice;
use shardwright_planner::{Code, Dtype, Plan};

use crate::Checkpoint;

/// A prime, so that rows do not repeat.
const RANDOM_VALUES: usize = 1_000_003;
const RANDOM_GROUPS: usize = 251;
const RANDOM_SPREAD: f32 = 0.03;

#[derive(Serialize, Deserialize)]
pub enum WeightSource {
    /// Safetensors files.
    Files(Vec<PathBuf>),
    Random,
}

impl WeightSource {
    pub fn open(&self, plan: &Plan) -> Result<WeightReader> {
        match self {
            Self::Files(paths) => Checkpoint::open(paths, plan).map(WeightReader::Files),
            Self::Random => Ok(WeightReader::random(plan.model().dtype)),
        }
    }
}

pub enum WeightReader {
    Files(Checkpoint),
    /// One buffer of random values, repeated. It serves to measure speed without a download.
    Random {
        values: Vec<f32>,
        halves: Vec<u8>,
    },
}

impl WeightReader {
    fn random(dtype: Dtype) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let values: Vec<f32> = (0..RANDOM_VALUES).map(|_| (2.0 * random.f32() - 1.0) * RANDOM_SPREAD).collect();
        Self::Random { halves: Element::Half(dtype).encode(&values), values }
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        if let Self::Files(checkpoint) = self { Some(checkpoint) } else { None }
    }

    /// Reads `slice`, and calls `store` with each chunk's arena offset and bytes.
    pub fn read(&self, slice: &TensorSlice, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Files(checkpoint) => checkpoint.read(slice, store),
            Self::Random { values, halves } => {
                let panel = slice.packing.map(|packing| random_panel(values, packing));
                let (run, bytes) = (panel.as_ref().map_or(&halves[..], Packer::bytes), slice.bytes().0 as usize);
                let mut starts = (0..bytes).step_by(run.len());
                starts.try_for_each(|start| store(slice.offset + start as u64, &run[..run.len().min(bytes - start)]))
            }
        }
    }
}

/// Random quantised weights. The packed format is a sequence of groups, so repeating this buffer and cutting it between
/// two groups gives a valid matrix of any size.
fn random_panel(values: &[f32], packing: Packing) -> Packer {
    let mut packer = Packer::new(packing);
    let width = RANDOM_GROUPS * packing.group as usize;
    for row in values.chunks_exact(width).take(Packing::PANEL_ROWS as usize) {
        if packing.code == Code::Fp8 {
            // Equal scales are valid whether the config has them per tensor, per row or per block.
            let scale = RANDOM_SPREAD / fp8::LARGEST;
            let codes: Vec<u8> = row.iter().map(|value| fp8::narrow(value / scale)).collect();
            packer.push(&codes, &[ScaleAndZero::new(scale, 0); RANDOM_GROUPS]);
        } else {
            packer.quantize(row);
        }
    }
    packer
}
