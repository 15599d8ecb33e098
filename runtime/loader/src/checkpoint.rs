//! Checks a checkpoint's tensors against the plan, and reads them one rank's slice at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use shardwright_kernels::{Element, Packer, Packing};
use shardwright_planner::layout::{TensorSlice, Weights};
use shardwright_planner::{Dtype, ModelConfig, Plan};

use crate::quantized::Quantized;
use crate::stored_tensor::{MISMATCH, RemainingTensors, StoredTensor};

/// The number of weights that are read at a time. It bounds the host memory that loading needs.
const CHUNK_WEIGHTS: u64 = 2 << 20;
/// Larger, because AWQ and GPTQ store matrices transposed: a chunk of few rows would take many tiny reads.
const QUANTIZED_CHUNK_WEIGHTS: u64 = 16 << 20;

type Rectangle = (Range<u64>, Range<u64>);

pub struct Checkpoint {
    tensors: BTreeMap<String, StoredWeights>,
    dtype: Dtype,
}

enum StoredWeights {
    Floats(StoredTensor),
    Quantized(Box<Quantized>),
}

impl Checkpoint {
    /// Fails unless the files hold exactly the tensors that the plan loads, in the right shapes.
    pub fn open(paths: &[PathBuf], plan: &Plan) -> Result<Self> {
        let (model, weights, mut stored) = (plan.model(), &plan.ranks()[0].weights, RemainingTensors::list(paths)?);
        use_our_names(&mut stored, weights);
        tie_embeddings(&mut stored, weights, model)?;
        let absent = weights.optional_name().filter(|name| !stored.0.contains_key(name));
        let mut tensors = BTreeMap::new();
        for slice in weights.slices().filter(|slice| Some(&slice.name) != absent.as_ref()) {
            if let Entry::Vacant(entry) = tensors.entry(slice.name.clone()) {
                entry.insert(StoredWeights::take(&mut stored, &slice, model)?);
            }
        }
        for (name, tensor) in stored.0 {
            let is_unused = weights.leaves_out(&name) || model.scheme.is_some() && Quantized::is_unused(&tensor)?;
            ensure!(is_unused, "{MISMATCH}: the model has no place for tensor {name}");
        }
        Ok(Self { tensors, dtype: model.dtype })
    }

    /// Reads `slice` in the plan's format, and calls `store` with each chunk's arena offset and bytes. An optional
    /// tensor that is absent gives zeros.
    pub fn read(&self, slice: &TensorSlice, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let Some(source) = self.tensors.get(&slice.name) else {
            return store(slice.offset, &vec![0; slice.bytes().0 as usize]);
        };
        let most = if matches!(source, StoredWeights::Floats(_)) { CHUNK_WEIGHTS } else { QUANTIZED_CHUNK_WEIGHTS };
        let rows = most.div_ceil(slice.columns.end - slice.columns.start).next_multiple_of(Packing::PANEL_ROWS);
        let mut offset = slice.offset;
        for first in slice.rows.clone().step_by(rows as usize) {
            let part = (first..slice.rows.end.min(first + rows), slice.columns.clone());
            let mut store = |chunk: &[u8]| store(offset, chunk).map(|()| chunk.len() as u64);
            offset += match slice.packing {
                Some(packing) => store(self.packed(source, part, packing)?.bytes()),
                None => store(&self.halves(source, part)?),
            }?;
        }
        Ok(())
    }

    pub(super) fn quantized(&self, name: &str) -> Result<&Quantized> {
        match self.tensors.get(name) {
            Some(StoredWeights::Quantized(matrix)) => Ok(matrix),
            _ => bail!("tensor {name} is not quantised"),
        }
    }

    fn packed(&self, source: &StoredWeights, part: Rectangle, packing: Packing) -> Result<Packer> {
        let (mut packer, width) = (Packer::new(packing), (part.1.end - part.1.start) as usize);
        match source {
            StoredWeights::Quantized(matrix) => {
                matrix.read(part, packing.group, |codes, scales_and_zeros| packer.push(codes, scales_and_zeros))?
            }
            StoredWeights::Floats(_) => {
                let halves = self.halves(source, part)?;
                let rows = halves.chunks_exact(width * Dtype::BYTES as usize);
                rows.for_each(|row| packer.quantize(&Element::Half(self.dtype).decode(row)));
            }
        }
        Ok(packer)
    }

    fn halves(&self, source: &StoredWeights, (rows, columns): Rectangle) -> Result<Vec<u8>> {
        let target = Element::Half(self.dtype);
        match source {
            StoredWeights::Floats(tensor) => {
                let (element, stored) = (tensor.element()?, tensor.read(rows, columns)?);
                let halves = if element == target { stored } else { target.encode(&element.decode(&stored)) };
                // Check every value here, because the warmup reads only a few rows of the embedding.
                let (location, dtype) = (tensor.location(), self.dtype.name());
                ensure!(target.all_finite(&halves), "{location} has values that are NaN or infinite as {dtype}");
                Ok(halves)
            }
            // Dequantise: some checkpoints quantise the head or a router, which the plan keeps in 16 bits.
            StoredWeights::Quantized(matrix) => {
                let mut halves = Vec::new();
                matrix.read((rows, columns), Packing::LEAST_GROUP, |codes, scales_and_zeros| {
                    let groups = codes.chunks(Packing::LEAST_GROUP as usize).zip(scales_and_zeros);
                    let values = groups.flat_map(|(codes, scale_and_zero)| {
                        codes.iter().map(|code| scale_and_zero.value(matrix.code(), *code))
                    });
                    halves.extend(target.encode(&values.collect::<Vec<_>>()));
                })?;
                Ok(halves)
            }
        }
    }
}

/// Renames tensors as transformers does when it loads them.
fn use_our_names(RemainingTensors(stored): &mut RemainingTensors, weights: &Weights) {
    let base = weights.base_prefix();
    let missing = if stored.keys().any(|name| name.starts_with(&base)) { "" } else { &base };
    let rename = |name: String| {
        missing.to_owned()
            + &name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    };
    *stored = std::mem::take(stored).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
}

/// Keeps one of the embedding's copies. A checkpoint may have it under any of its names, or under all.
fn tie_embeddings(
    RemainingTensors(stored): &mut RemainingTensors,
    weights: &Weights,
    model: &ModelConfig,
) -> Result<()> {
    let names = weights.embedding_names();
    let copies = Vec::from_iter(names.iter().filter_map(|name| stored.remove(name)));
    let Some((embedding, others)) = copies.split_first() else { return Ok(()) };
    // Untied, an encoder and a decoder may have been trained apart, which would show in their first rows too.
    let start = |tensor: &StoredTensor| {
        tensor.clone().with_shape(&[model.vocab, model.hidden])?.read(0..model.vocab.min(256), 0..model.hidden)
    };
    for other in others.iter().filter(|_| !model.tied_embeddings) {
        let (first, second) = (&embedding.name, &other.name);
        ensure!(
            start(embedding)? == start(other)?,
            "tensors {first} and {second} differ, and only a shared embedding is supported"
        );
    }
    // A quantised head has other tensors than `weight`.
    let is_absent = |head: &String| !stored.keys().any(|name| name.starts_with(head.trim_end_matches("weight")));
    if let Some(head) = weights.possibly_tied_name().filter(is_absent) {
        stored.insert(head, embedding.clone());
    }
    stored.insert(names[0].clone(), embedding.clone());
    Ok(())
}

impl StoredWeights {
    fn take(stored: &mut RemainingTensors, slice: &TensorSlice, model: &ModelConfig) -> Result<Self> {
        let TensorSlice { name, shape, packing, .. } = slice;
        if let Some(scheme) = model.scheme {
            match Quantized::take(stored, name, shape, scheme)? {
                Some(matrix) => return Ok(Self::Quantized(Box::new(matrix))),
                None if packing.is_some() => bail!("{MISMATCH}: tensor {name} is not quantised"),
                None => {}
            }
        }
        let tensor = stored.take(name)?.with_shape(shape)?;
        tensor.element().map(|_| Self::Floats(tensor))
    }
}
