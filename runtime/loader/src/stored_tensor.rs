//! Lists and reads the tensors of weight files, as they are stored.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype as Type;
use shardwright_download::part_bytes;
use shardwright_kernels::Element;
use shardwright_planner::Dtype;

use crate::tensor_info::TensorInfo;
use crate::weight_file::WeightFile;

pub const MISMATCH: &str = "the checkpoint does not match config.json";
/// On a network volume, reading so many unwanted bytes costs less than another read. It is more than a row of any
/// model, so a rank reads through the other ranks' columns.
const MAX_SKIPPED_BYTES: u64 = 256 << 10;
/// The most that is read at a time of bytes that are not all wanted.
const MAX_SPAN_BYTES: u64 = 4 << 20;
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
#[derive(Clone)]
pub struct RemainingTensors(pub BTreeMap<String, StoredTensor>);

impl RemainingTensors {
    pub fn list(files: Vec<WeightFile>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for file in files.into_iter().map(Arc::new) {
            for TensorInfo { name, kind, shape, strides, offset } in file.tensors()? {
                let tensor = StoredTensor { name: name.clone(), shape, kind, file: file.clone(), offset, strides };
                if let Some(other) = tensors.insert(name, tensor) {
                    bail!("tensor {} is in both {} and {}", other.name, other.file.name, file.name);
                }
            }
        }
        Ok(Self(tensors))
    }

    /// Removes those whose names start with `prefix`.
    pub fn take_all(&mut self, prefix: &str) -> Self {
        Self(self.0.extract_if(prefix.to_owned()..format!("{prefix}{}", char::MAX), |_, _| true).collect())
    }

    pub fn take(&mut self, name: &str) -> Result<StoredTensor> {
        self.0.remove(name).with_context(|| format!("{MISMATCH}: it lacks tensor {name}"))
    }
}

impl StoredTensor {
    /// Axes of length 1 do not count: a convolution's weights have one, and a scalar may.
    pub fn with_shape(self, shape: &[u64]) -> Result<Self> {
        let long = |shape: &[u64]| Vec::from_iter(shape.iter().copied().filter(|length| *length != 1));
        let is_same = long(&self.shape) == long(shape);
        ensure!(is_same, "{MISMATCH}: tensor {} has shape {:?}, not {shape:?}", self.name, self.shape);
        let own = self.shape.iter().zip(self.strides()).filter(|(length, _)| **length != 1);
        let mut own = own.map(|(_, stride)| stride);
        let strides = shape.iter().map(|length| if *length == 1 { 1 } else { own.next().unwrap_or(1) }).collect();
        Ok(self.view(0, shape.to_vec(), strides))
    }

    /// One entry of the first axis.
    pub fn at(&self, index: u64) -> Self {
        let strides = self.strides();
        self.view(index * strides[0], self.shape[1..].to_vec(), strides[1..].to_vec())
    }

    /// `count` entries of the first axis, `step` apart.
    pub fn every(&self, step: u64, first: u64, count: u64) -> Self {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides());
        let skipped = first * strides[0];
        (shape[0], strides[0]) = (count, strides[0].saturating_mul(step));
        self.view(skipped, shape, strides)
    }

    /// With the last two axes swapped.
    pub fn transposed(&self) -> Self {
        let (mut shape, mut strides, last) = (self.shape.clone(), self.strides(), self.shape.len() - 1);
        shape.swap(last - 1, last);
        strides.swap(last - 1, last);
        self.view(0, shape, strides)
    }

    pub fn with_last_axes_merged(&self) -> Result<Self> {
        ensure!(self.is_contiguous(), "{} is not contiguous", self.location());
        let (outer, merged) = self.shape.split_at(self.shape.len() - 2);
        Ok(Self { shape: [outer, &[merged[0].saturating_mul(merged[1])]].concat(), ..self.clone() })
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides.is_none()
    }

    /// Starts `skipped` elements further on.
    fn view(&self, skipped: u64, shape: Vec<u64>, strides: Vec<u64>) -> Self {
        let mut axes = shape.iter().zip(&strides).zip(contiguous_strides(&shape));
        let is_contiguous = axes.all(|((length, stride), expected)| *length == 1 || *stride == expected);
        let (offset, strides) = (self.offset + skipped * self.element_bytes(), (!is_contiguous).then_some(strides));
        Self { name: self.name.clone(), shape, kind: self.kind, file: self.file.clone(), offset, strides }
    }

    fn strides(&self) -> Vec<u64> {
        self.strides.clone().unwrap_or_else(|| contiguous_strides(&self.shape))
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
        let (size, width) = (self.element_bytes(), *self.shape.last().unwrap_or(&1));
        if rows.is_empty() || columns.is_empty() {
            return Ok(Vec::new());
        }
        if !self.is_contiguous() || columns != (0..width) {
            return self.read_strided(&self.strides(), rows, columns);
        }
        let mut bytes = vec![0; ((rows.end - rows.start) * width * size) as usize];
        self.file.read(self.offset + rows.start * width * size, &mut bytes)?;
        Ok(bytes)
    }

    fn element_bytes(&self) -> u64 {
        self.kind.bitsize() as u64 / 8
    }

    /// The tensor must have at least one dimension.
    fn read_strided(&self, strides: &[u64], rows: Range<u64>, columns: Range<u64>) -> Result<Vec<u8>> {
        let (size, last) = (self.element_bytes() as usize, strides.len() - 1);
        let (height, width) = ((rows.end - rows.start) as usize, (columns.end - columns.start) as usize);
        let mut bytes = vec![0; height * width * size];
        let position = |mut row: u64, column: u64| {
            let mut position = column * strides[last];
            for (length, stride) in self.shape[..last].iter().zip(strides).rev() {
                (position, row) = (position + row % length * stride, row / length);
            }
            position
        };
        // A transposed matrix is read by columns, since that is what lies together in the file.
        if last == 1 && strides[0] < strides[1] {
            let starts = Vec::from_iter(columns.map(|column| position(rows.start, column)));
            self.read_lines(&starts, height, strides[0], |column, first, elements| {
                let targets = bytes.chunks_exact_mut(size).skip(first * width + column).step_by(width);
                gather(targets, elements, strides[0], size);
            })?;
        } else {
            let starts = Vec::from_iter(rows.map(|row| position(row, columns.start)));
            self.read_lines(&starts, width, strides[last], |row, first, elements| {
                let target = &mut bytes[(row * width + first) * size..(row + 1) * width * size];
                match strides[last] {
                    1 => target.copy_from_slice(elements),
                    stride => gather(target.chunks_exact_mut(size), elements, stride, size),
                }
            })?;
        }
        Ok(bytes)
    }

    /// Reads lines of `length` elements that are `stride` apart, several at a time if little lies between them. `take`
    /// gets a line's index, that of an element, and the bytes from that element to the last that was read of the line.
    fn read_lines(
        &self,
        starts: &[u64],
        length: usize,
        stride: u64,
        mut take: impl FnMut(usize, usize, &[u8]),
    ) -> Result<()> {
        let size = self.element_bytes();
        let run = if stride > MAX_SPANNED_STRIDE { 1 } else { length.max(1) };
        let (run_bytes, mut span) = (((run as u64 - 1) * stride + 1) * size, Vec::new());
        for first in (0..length).step_by(run) {
            let offset = |line: usize| (starts[line] + first as u64 * stride) * size;
            let mut next = 0;
            while next < starts.len() {
                let is_near = |line: &usize| {
                    let step = offset(*line).checked_sub(offset(line - 1));
                    step.is_some_and(|step| step <= run_bytes + MAX_SKIPPED_BYTES)
                        && offset(*line) - offset(next) <= MAX_SPAN_BYTES
                };
                let lines = next..next + 1 + (next + 1..starts.len()).take_while(is_near).count();
                span.resize((offset(lines.end - 1) - offset(next) + run_bytes) as usize, 0);
                self.file.read(self.offset + offset(next), &mut span)?;
                for line in lines.clone() {
                    take(line, first, &span[(offset(line) - offset(next)) as usize..][..run_bytes as usize]);
                }
                next = lines.end;
            }
        }
        Ok(())
    }

    /// Where in its file `fraction` of its bytes end, counted in the parts of a download.
    pub fn position(&self, fraction: f64) -> f64 {
        let bytes = self.shape.iter().map(|length| *length as f64).product::<f64>() * self.element_bytes() as f64;
        (self.offset as f64 + fraction * bytes) / part_bytes(self.file.size) as f64
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        let (columns, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        self.read(0..outer.iter().product(), 0..*columns)
    }

    /// The value of a scalar.
    pub fn number(&self) -> Result<f32> {
        ensure!(self.shape.iter().all(|length| *length == 1), "{} is not a single number", self.name);
        Ok(self.element()?.decode(&self.read_all()?)[0])
    }

    /// The tensor's name and file, for error messages.
    pub fn location(&self) -> String {
        format!("tensor {} in {}", self.name, self.file.name)
    }
}

fn contiguous_strides(shape: &[u64]) -> Vec<u64> {
    let after = |axis: usize| shape[axis + 1..].iter().fold(1, |count: u64, length| count.saturating_mul(*length));
    (0..shape.len()).map(after).collect()
}

/// Copies every `stride`th element of `elements`, which have `size` bytes each. A stride of 0 repeats the first.
fn gather<'a>(targets: impl Iterator<Item = &'a mut [u8]>, elements: &[u8], stride: u64, size: usize) {
    let sources = (0..).map_while(|index| elements.get(index * stride as usize * size..)?.get(..size));
    targets.zip(sources).for_each(|(target, source)| target.copy_from_slice(source));
}
