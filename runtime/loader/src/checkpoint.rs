//! Checks a checkpoint's tensors against the plan, and reads them one rank's slice at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use shardwright_kernels::{Element, Encoding, Packer, Packing};
use shardwright_planner::Dtype;
use shardwright_planner::layout::{Format, TensorSlice, Weights};

use crate::blocks::BlockScaled;
use crate::quantized::Quantized;
use crate::stored_tensor::{MISMATCH, RemainingTensors, StoredTensor};
use crate::weight_file::WeightFile;
use crate::{importance, names};

/// The number of weights that are read at a time. It bounds the host memory that loading needs.
const CHUNK_WEIGHTS: u64 = 2 << 20;
/// Larger, for a matrix that may be stored transposed: a chunk of few rows would take many tiny reads.
const TRANSPOSED_CHUNK_WEIGHTS: u64 = 16 << 20;

type Rectangle = (Range<u64>, Range<u64>);

pub struct Checkpoint {
    tensors: BTreeMap<String, StoredWeights>,
    dtype: Dtype,
    /// The token of each logit, for an EAGLE-3 head that scores only some.
    pub draft_vocabulary: Option<Vec<u32>>,
}

enum StoredWeights {
    Floats(StoredTensor),
    Quantized(Box<Quantized>),
    BlockScaled(Box<BlockScaled>),
}

impl Checkpoint {
    /// Fails unless the files hold exactly the tensors that `all` load, in the right shapes. Those are of every rank,
    /// and the first says how the tensors are named.
    pub(crate) fn open(files: Vec<WeightFile>, all: &[&Weights]) -> Result<Self> {
        let weights = *all.first().context("the plan loads nothing from this checkpoint")?;
        let (model, mut stored) = (weights.model(), RemainingTensors::list(files)?);
        names::use_ours(&mut stored, weights, model)?;
        let absent = weights.optional_name().filter(|name| !stored.0.contains_key(name));
        let (mut tensors, formats) = (BTreeMap::new(), weights.checkpoint_formats());
        // A rank may have only some of the experts.
        let slices = all.iter().flat_map(|weights| weights.slices());
        for slice in slices.filter(|slice| Some(&slice.name) != absent.as_ref()) {
            if let Entry::Vacant(entry) = tensors.entry(slice.name.clone()) {
                entry.insert(StoredWeights::take(&mut stored, &slice, &formats)?);
            }
        }
        let read_ids = |(name, count)| token_ids(stored.take(name)?.with_shape(&[count])?, model.vocab);
        let draft_vocabulary = weights.draft_vocabulary().map(read_ids).transpose()?;
        for (name, tensor) in stored.0 {
            let is_unused = weights.leaves_out(&name) || Quantized::is_unused(&tensor, !formats.is_empty())?;
            ensure!(is_unused, "{MISMATCH}: the model has no place for tensor {}", tensor.name);
        }
        Ok(Self { tensors, dtype: model.dtype, draft_vocabulary })
    }

    /// Reads `slice` in the plan's format, and calls `store` with each chunk's arena offset and bytes. An optional
    /// tensor that is absent gives zeros.
    pub fn read(&self, slice: &TensorSlice, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        if slice.rows.is_empty() || slice.columns.is_empty() {
            return Ok(());
        }
        let Some(source) = self.tensors.get(&slice.name) else {
            return store(slice.offset, &vec![0; slice.bytes().0 as usize]);
        };
        if slice.is_transposed {
            let floats = self.floats(source, (slice.rows.clone(), slice.columns.clone()), slice.element)?;
            let width = (slice.columns.end - slice.columns.start) as usize;
            return store(slice.offset, &transposed(&floats, width, slice.element.bytes()));
        }
        // The chunks of a slice mostly have the same columns.
        let (mut columns, mut importance) = (0..0, Vec::new());
        for chunk in self.chunks(slice.clone()) {
            if let Some(packing) = slice.packing.filter(|_| chunk.columns != columns) {
                columns = chunk.columns.clone();
                importance = self.importance(&slice.name, columns.clone(), packing)?;
            }
            let part = (chunk.rows, chunk.columns);
            match slice.packing {
                Some(packing) => store(chunk.offset, self.packed(source, part, packing, &importance)?.bytes()),
                None => store(chunk.offset, &self.floats(source, part, slice.element)?),
            }?;
        }
        Ok(())
    }

    /// Splits `slices` into chunks, in the order in which a download brings their bytes.
    pub(crate) fn in_file_order(&self, slices: impl Iterator<Item = TensorSlice>) -> Vec<TensorSlice> {
        let position = |chunk: &TensorSlice| {
            let tensor = match self.tensors.get(&chunk.name)? {
                StoredWeights::Floats(tensor) => tensor,
                StoredWeights::Quantized(matrix) => matrix.codes(),
                StoredWeights::BlockScaled(matrix) => matrix.codes(),
            };
            let rows = if let [rows, _] = chunk.shape[..] { rows } else { 1 };
            Some(tensor.position(chunk.rows.end as f64 / rows as f64))
        };
        let mut chunks = Vec::from_iter(slices.flat_map(|slice| self.chunks(slice)));
        // The bits of floats that are not negative sort as the floats do.
        chunks.sort_by_cached_key(|chunk| position(chunk).map(f64::to_bits));
        chunks
    }

    /// The runs of `slice`'s rows that are read at a time.
    fn chunks(&self, slice: TensorSlice) -> Vec<TensorSlice> {
        let most = match self.tensors.get(&slice.name) {
            _ if slice.is_transposed || slice.rows.is_empty() || slice.columns.is_empty() => return vec![slice],
            Some(StoredWeights::Floats(tensor)) if tensor.is_contiguous() => CHUNK_WEIGHTS,
            _ => TRANSPOSED_CHUNK_WEIGHTS,
        };
        let rows = most.div_ceil(slice.columns.end - slice.columns.start).next_multiple_of(Packing::PANEL_ROWS);
        let mut offset = slice.offset;
        let chunk = |first: u64| {
            let mut chunk = slice.clone();
            (chunk.rows, chunk.offset) = (first..slice.rows.end.min(first + rows), offset);
            offset += chunk.bytes().0;
            chunk
        };
        slice.rows.clone().step_by(rows as usize).map(chunk).collect()
    }

    pub(super) fn quantized(&self, name: &str) -> Result<&Quantized> {
        match self.tensors.get(name) {
            Some(StoredWeights::Quantized(matrix)) => Ok(matrix),
            _ => bail!("tensor {name} is not quantised"),
        }
    }

    fn packed(&self, source: &StoredWeights, part: Rectangle, packing: Packing, importance: &[f32]) -> Result<Packer> {
        let (mut packer, width) = (Packer::new(packing), (part.1.end - part.1.start) as usize);
        match source {
            StoredWeights::Quantized(matrix) => {
                matrix.read(part, packing.group, |codes, scales_and_zeros| packer.push(codes, scales_and_zeros))?
            }
            StoredWeights::BlockScaled(matrix) => return matrix.read(part),
            StoredWeights::Floats(_) => {
                let halves = self.floats(source, part, Element::Half(self.dtype))?;
                let rows = halves.chunks_exact(width * Dtype::BYTES as usize);
                rows.for_each(|row| packer.quantize_by_importance(&Element::Half(self.dtype).decode(row), importance));
            }
        }
        Ok(packer)
    }

    /// How much an error counts in each of these columns of the tensor `name`.
    fn importance(&self, name: &str, columns: Range<u64>, packing: Packing) -> Result<Vec<f32>> {
        let (width, half) = ((columns.end - columns.start) as usize, Element::Half(self.dtype));
        if packing.encoding == Encoding::Int4
            && let Some(StoredWeights::Floats(_)) = self.tensors.get(name)
            && let Some(source) = importance::source_of(name).and_then(|name| self.tensors.get(&name))
            && let StoredWeights::Floats(tensor) = source
            && let [rows, all_columns] = tensor.shape[..]
            && columns.end <= all_columns
        {
            let sample = self.floats(source, (importance::sample_of(rows), columns), half)?;
            return Ok(importance::of_columns(&half.decode(&sample), width));
        }
        Ok(vec![1.0; width])
    }

    fn floats(&self, source: &StoredWeights, (rows, columns): Rectangle, target: Element) -> Result<Vec<u8>> {
        // Some checkpoints quantise a matrix that the plan keeps in 16 bits, and so may split within a group.
        let group = Packing::LEAST_GROUP;
        let start = columns.start / group * group;
        let wanted = (columns.start - start) as usize..(columns.end - start) as usize;
        match source {
            StoredWeights::Floats(tensor) => {
                let (element, stored) = (tensor.element()?, tensor.read(rows, columns)?);
                let halves = if element == target { stored } else { target.encode(&element.decode(&stored)) };
                // Check every value here, because the warmup reads only a few rows of the embedding.
                let (location, dtype) = (tensor.location(), self.dtype.name());
                ensure!(target.all_finite(&halves), "{location} has values that are NaN or infinite as {dtype}");
                Ok(halves)
            }
            StoredWeights::BlockScaled(matrix) => {
                let width = wanted.end.next_multiple_of(group as usize);
                let values = matrix.read((rows, start..start + width as u64))?.values(width);
                Ok(values.chunks_exact(width).flat_map(|row| target.encode(&row[wanted.clone()])).collect())
            }
            StoredWeights::Quantized(matrix) => {
                let mut halves = Vec::new();
                matrix.read((rows, start..columns.end), group, |codes, scales_and_zeros| {
                    let groups = codes.chunks(group as usize).zip(scales_and_zeros);
                    let values = groups.flat_map(|(codes, scale_and_zero)| {
                        codes.iter().map(|code| scale_and_zero.value(matrix.code().into(), *code))
                    });
                    halves.extend(target.encode(&values.collect::<Vec<_>>()[wanted.clone()]));
                })?;
                Ok(halves)
            }
        }
    }
}

/// `offsets` has, for each token of a draft's vocabulary, its id in the model's less its own.
fn token_ids(offsets: StoredTensor, vocab: u64) -> Result<Vec<u32>> {
    let offsets = offsets.with_type(safetensors::Dtype::I64)?;
    let id = |(own, offset): (i64, &[u8; 8])| {
        let id = own.checked_add(i64::from_le_bytes(*offset)).filter(|id| (0..vocab as i64).contains(id));
        id.map(|id| id as u32).with_context(|| format!("{} has a token outside the vocabulary", offsets.location()))
    };
    (0..).zip(offsets.read_all()?.as_chunks().0).map(id).collect()
}

/// `bytes` has rows of `width` elements, each of `size` bytes.
fn transposed(bytes: &[u8], width: usize, size: usize) -> Vec<u8> {
    (0..width).flat_map(|column| bytes.chunks_exact(size).skip(column).step_by(width)).flatten().copied().collect()
}

impl StoredWeights {
    /// `formats` are all that the checkpoint has. A matrix that is loaded at 16 bits may be stored in any of them.
    fn take(stored: &mut RemainingTensors, slice: &TensorSlice, formats: &[Format]) -> Result<Self> {
        let TensorSlice { name, shape, format, packing, .. } = slice;
        let has_floats = stored.0.get(name).is_some_and(|tensor| tensor.element().is_ok());
        ensure!(!has_floats || format.is_none(), "{MISMATCH}: tensor {name} is not quantised");
        if let (false, Some(module), &[rows, columns]) = (has_floats, name.strip_suffix("weight"), &shape[..]) {
            let (own, mut first_error) = (stored.take_all(module), None);
            for format in if format.is_some() { format.as_slice() } else { formats } {
                let mut rest = own.clone();
                let encoding = packing.unwrap_or(format.packing()).encoding;
                match Self::take_as(&mut rest, module, [rows, columns], *format, encoding) {
                    Ok(matrix) => {
                        stored.0.extend(rest.0);
                        return Ok(matrix);
                    }
                    Err(error) => first_error = first_error.or(Some(error)),
                }
            }
            if let Some(error) = first_error.filter(|_| !own.0.is_empty()) {
                return Err(error);
            }
            stored.0.extend(own.0);
        }
        let tensor = stored.take(name)?;
        tensor.element()?;
        tensor.with_shape(shape).map(Self::Floats)
    }

    fn take_as(
        stored: &mut RemainingTensors,
        module: &str,
        shape: [u64; 2],
        format: Format,
        encoding: Encoding,
    ) -> Result<Self> {
        Ok(match format.scheme().filter(|_| encoding.blocks().is_none()) {
            Some(scheme) => Self::Quantized(Box::new(Quantized::take(stored, module, shape, scheme)?)),
            None => Self::BlockScaled(Box::new(BlockScaled::take(stored, module, shape, encoding)?)),
        })
    }
}
