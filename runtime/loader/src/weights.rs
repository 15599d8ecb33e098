//! Reads weights from a checkpoint, or makes random ones.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use shardwright_kernels::{Element, Encoding, Packer, Packing, ScaleAndZero, fp8};
use shardwright_planner::layout::{Origin, TensorSlice, Weights};
use shardwright_planner::{Dtype, Plan};

use crate::checkpoint::Checkpoint;
use crate::weight_downloads::WeightDownloads;
use crate::weight_file::WeightFile;

/// A prime, so that rows do not repeat.
const RANDOM_VALUES: usize = 1_000_003;
const RANDOM_GROUPS: usize = 251;
const RANDOM_SPREAD: f32 = 0.03;

#[derive(Clone)]
pub enum WeightSource {
    /// Safetensors files.
    Files(Vec<PathBuf>),
    Random,
    Downloading(Arc<WeightDownloads>),
}

impl WeightSource {
    /// As the checkpoint of the plan's model.
    pub fn open(&self, plan: &Plan) -> Result<WeightReader> {
        self.open_as(plan, Origin::Model)
    }

    pub fn open_as(&self, plan: &Plan, origin: Origin) -> Result<WeightReader> {
        let weights = Vec::from_iter(plan.ranks().iter().flat_map(|rank| rank.weights_from(origin)));
        weights.iter().try_for_each(|weights| check_panels(weights))?;
        let files = match self {
            Self::Files(paths) => paths.iter().map(|path| WeightFile::open(path)).collect::<Result<_>>()?,
            Self::Downloading(downloads) => downloads.open()?,
            Self::Random => return Ok(WeightReader::random(plan.model().dtype)),
        };
        Checkpoint::open(files, &weights).map(WeightReader::Files)
    }
}

/// Each slice is packed by itself, so only the last of a matrix may end within a panel.
fn check_panels(weights: &Weights) -> Result<()> {
    let ends = BTreeSet::from_iter(weights.matrices().map(|matrix| matrix.region().end()));
    for slice in weights.slices().filter(|slice| slice.packing.is_some()) {
        let rows = slice.rows.end - slice.rows.start;
        ensure!(
            rows.is_multiple_of(Packing::PANEL_ROWS) || ends.contains(&(slice.offset + slice.bytes().0)),
            "tensor {} is split into runs of {rows} rows, and quantised weights need multiples of {}",
            slice.name,
            Packing::PANEL_ROWS
        );
    }
    Ok(())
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

    /// The slices of `weights`, split and sorted so that reading them follows the files, and any download.
    pub fn slices(&self, weights: &[&Weights]) -> Vec<TensorSlice> {
        let slices = weights.iter().flat_map(|weights| weights.slices());
        match self {
            Self::Files(checkpoint) => checkpoint.in_file_order(slices),
            Self::Random { .. } => slices.collect(),
        }
    }

    /// Reads `slice`, and calls `store` with each chunk's arena offset and bytes.
    pub fn read(&self, slice: &TensorSlice, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Files(checkpoint) => checkpoint.read(slice, store),
            Self::Random { values, halves } => {
                let panel =
                    slice.packing.map(|packing| random_panel(values, packing, slice.columns.end - slice.columns.start));
                let (run, bytes) = (panel.as_ref().map_or(&halves[..], Packer::bytes), slice.bytes().0 as usize);
                let mut starts = (0..bytes).step_by(run.len());
                starts.try_for_each(|start| store(slice.offset + start as u64, &run[..run.len().min(bytes - start)]))
            }
        }
    }
}

/// Random quantised weights. Without blocks, the packed format is a sequence of groups, so repeating this buffer and
/// cutting it between two groups gives a valid matrix of any size. With blocks, it is a panel of `columns`.
fn random_panel(values: &[f32], packing: Packing, columns: u64) -> Packer {
    let mut packer = Packer::new(packing);
    let width = if packing.encoding.blocks().is_some() { columns } else { RANDOM_GROUPS as u64 * packing.group };
    let mut values = values.iter().copied().cycle();
    for _ in 0..Packing::PANEL_ROWS {
        let row = &Vec::from_iter(values.by_ref().take(width as usize));
        if packing.encoding == Encoding::Fp8 {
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
