//! Lists and reads the tensors of weight files, as they are stored.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype as Type;
use shardwright_kernels::Element;
use shardwright_planner::Dtype;

use crate::tensor_info::TensorInfo;
use crate::weight_file::WeightFile;

pub const MISMATCH: &str = "the checkpoint does not match config.json";
/// Elements that are further apart are read one at a time, and not with what lies between them.
const MAX_SPANNED_STRIDE: u64 = 16;

#[derive(Clone)]
pub struct StoredTensor {
    pub name: String,
    pub shape: Vec<u64>,
    kind: Type,
    file: Arc<WeightFile>,
    offset: u64,
    /// `None` if it is contiguous.
    strides: Option<Vec<u64>>,
}

/// The tensors that have not yet been matched to a weight of the model.
pub struct RemainingTensors(pub BTreeMap<String, StoredTensor>);

impl RemainingTensors {
    pub fn list(paths: &[PathBuf]) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for path in paths {
            let (file, listed) = WeightFile::open(path)?;
            let file = Arc::new(file);
            for TensorInfo { name, kind, shape, strides, offset } in listed {
                let tensor = StoredTensor { name: name.clone(), shape, kind, file: file.clone(), offset, strides };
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
        if let Some(strides) = &self.strides {
            return self.read_strided(strides, rows, columns);
        }
        let size = self.element_bytes();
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

    fn element_bytes(&self) -> u64 {
        self.kind.bitsize() as u64 / 8
    }

    /// A tensor that is not contiguous has at least one dimension.
    fn read_strided(&self, strides: &[u64], rows: Range<u64>, columns: Range<u64>) -> Result<Vec<u8>> {
        let (size, last) = (self.element_bytes() as usize, strides.len() - 1);
        let (height, width) = (rows.end - rows.start, columns.end - columns.start);
        let mut bytes = vec![0; (height * width) as usize * size];
        let position = |mut row: u64, column: u64| {
            let mut position = column * strides[last];
            for (length, stride) in self.shape[..last].iter().zip(strides).rev() {
                (position, row) = (position + row % length * stride, row / length);
            }
            position
        };
        // A transposed matrix is read a column at a time, since that is what lies together in the file.
        if last == 1 && strides[0] < strides[1] {
            for (index, column) in columns.enumerate() {
                let targets = bytes.chunks_exact_mut(size).skip(index).step_by(width as usize);
                self.read_line(position(rows.start, column), strides[0], targets)?;
            }
        } else {
            for (row, target) in rows.zip(bytes.chunks_exact_mut((width as usize * size).max(1))) {
                self.read_line(position(row, columns.start), strides[last], target.chunks_exact_mut(size))?;
            }
        }
        Ok(bytes)
    }

    /// Reads one element into each target. `first` and `stride` count elements.
    fn read_line<'a>(
        &self,
        first: u64,
        stride: u64,
        targets: impl ExactSizeIterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let (size, Some(steps)) = (self.element_bytes(), (targets.len() as u64).checked_sub(1)) else { return Ok(()) };
        let (start, mut targets) = (self.offset + first * size, targets.zip(0..));
        if stride > MAX_SPANNED_STRIDE {
            return targets.try_for_each(|(target, index)| self.file.read(start + index * stride * size, target));
        }
        let mut span = vec![0; ((steps * stride + 1) * size) as usize];
        self.file.read(start, &mut span)?;
        for (target, index) in targets {
            target.copy_from_slice(&span[(index * stride * size) as usize..][..size as usize]);
        }
        Ok(())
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
