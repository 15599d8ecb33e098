//! Lists and reads the tensors of safetensors files, as they are stored.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype as Type;
use shardwright_kernels::Element;
use shardwright_planner::Dtype;

use crate::weight_file::WeightFile;

pub const MISMATCH: &str = "the checkpoint does not match config.json";

pub struct StoredTensor {
    pub name: String,
    pub shape: Vec<u64>,
    kind: Type,
    file: Arc<WeightFile>,
    offset: u64,
}

/// The tensors that have not yet been matched to a weight of the model.
pub struct RemainingTensors(pub BTreeMap<String, StoredTensor>);

impl RemainingTensors {
    pub fn list(paths: &[PathBuf]) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for path in paths {
            let file = Arc::new(WeightFile::open(path)?);
            for (name, info) in file.header.tensors() {
                let (shape, offset) = (info.shape.iter().map(|length| *length as u64).collect(), info.data_offsets.0);
                let tensor = StoredTensor {
                    name: name.clone(),
                    shape,
                    kind: info.dtype,
                    file: file.clone(),
                    offset: offset as u64,
                };
                if let Some(other) = tensors.insert(name, tensor) {
                    bail!("tensor {} is in both {} and {}", other.name, other.file.name, file.name);
                }
            }
        }
        Ok(Self(tensors))
    }

    pub fn take(&mut self, name: &str) -> Result<StoredTensor> {
        self.0.remove(name).with_context(|| format!("{MISMATCH}: it lacks tensor {name}"))
    }
}

impl StoredTensor {
    pub fn with_shape(self, shape: &[u64]) -> Result<Self> {
        ensure!(self.shape == shape, "{MISMATCH}: tensor {} has shape {:?}, not {shape:?}", self.name, self.shape);
        Ok(self)
    }

    pub fn is(&self, kind: Type) -> bool {
        self.kind == kind
    }

    pub fn with_type(self, kind: Type) -> Result<Self> {
        ensure!(self.is(kind), "{MISMATCH}: tensor {} is {:?}, not {kind:?}", self.name, self.kind);
        Ok(self)
    }

    pub fn element(&self) -> Result<Element> {
        match self.kind {
            Type::BF16 => Ok(Element::Half(Dtype::Bf16)),
            Type::F16 => Ok(Element::Half(Dtype::F16)),
            Type::F32 => Ok(Element::F32),
            other => bail!("tensor {} is {other:?}; only BF16, F16 and F32 are supported", self.name),
        }
    }

    /// Reads a rectangle in row-major order. A vector counts as one row.
    pub fn read(&self, rows: Range<u64>, columns: Range<u64>) -> Result<Vec<u8>> {
        let size = self.kind.bitsize() as u64 / 8;
        let stored_row = self.shape.last().unwrap_or(&1) * size;
        let own_row = (columns.end - columns.start) * size;
        let mut bytes = vec![0; ((rows.end - rows.start) * own_row) as usize];
        // Whole rows are contiguous in the file, so they take a single read.
        let run = if own_row == stored_row { bytes.len() } else { own_row as usize };
        for (row, buffer) in rows.zip(bytes.chunks_exact_mut(run.max(1))) {
            self.file.read(self.offset + row * stored_row + columns.start * size, buffer)?;
        }
        Ok(bytes)
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        let (columns, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        self.read(0..outer.iter().product(), 0..*columns)
    }

    /// The tensor's name and file, for error messages.
    pub fn location(&self) -> String {
        format!("tensor {} in {}", self.name, self.file.name)
    }
}
