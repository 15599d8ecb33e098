//! Random inputs for the cases.

use std::iter::repeat_with;
use std::ops::Range;

use bytemuck::Pod;
use shardwright_ops::{ROUTING_LISTS, Region};

use crate::BLOCK;
use crate::Element::{F32, Half, U32};
use crate::Heads;
use crate::{Device, Element, KvCache, Op, Result, RmsNorm, RopeAndCache, Routing, Tensor, TopkSoftmax};

/// Builds a case's tensors on one device.
pub struct Fixture<'a> {
    pub device: &'a mut dyn Device,
    pub heads: Heads,
    pub random: fastrand::Rng,
    pub used: u64,
}

impl Fixture<'_> {
    /// A random size from 1 to `most`.
    pub fn size(&mut self, most: usize) -> usize {
        self.random.usize(1..=most)
    }

    /// Allocates a tensor, and leaves its contents as they are.
    pub fn place(&mut self, rows: usize, columns: usize, element: Element) -> Result<Tensor> {
        let bytes = (rows * columns * element.bytes()) as u64;
        let region = Region { offset: self.used, bytes };
        self.used = region.end().next_multiple_of(256);
        Tensor::new(region, rows, columns, element)
    }

    /// Random values within `±scale`. Every format holds them exactly, so both devices get the same.
    pub fn scaled(&mut self, rows: usize, columns: usize, element: Element, scale: f32) -> Result<Tensor> {
        let tensor = self.place(rows, columns, element)?;
        let value = || f32::from(self.random.i8(..)) / 128.0 * scale;
        self.device
            .write(tensor.offset, &element.encode(&repeat_with(value).take(tensor.count()).collect::<Vec<_>>()))?;
        Ok(tensor)
    }

    pub fn tensor(&mut self, rows: usize, columns: usize, element: Element) -> Result<Tensor> {
        self.scaled(rows, columns, element, 1.0)
    }

    pub fn activations(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.tensor(rows, columns, self.device.activation_dtype())
    }

    /// A norm's weights, or a bias.
    pub fn vector(&mut self, width: usize) -> Result<Tensor> {
        self.tensor(1, width, Half(self.device.dtype()))
    }

    /// Random 16-bit weights, after [`Op::Pack`].
    pub fn packed(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let weights = self.tensor(rows, columns, Half(self.device.dtype()))?;
        self.device.run(Op::Pack(weights))?;
        Ok(weights)
    }

    pub fn indices(&mut self, values: &[u32]) -> Result<Tensor> {
        self.records(values)?.slice(0..values.len())
    }

    pub fn records<T: Pod>(&mut self, values: &[T]) -> Result<Tensor> {
        let tensor = self.place(values.len(), size_of::<T>() / 4, U32)?;
        self.device.write(tensor.offset, bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    pub fn read_records<T: Pod>(&mut self, tensor: Tensor) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); tensor.bytes() / size_of::<T>()];
        self.device.read(tensor.offset, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// A step with these positions of each sequence, over shuffled blocks that start full of stale values.
    pub fn rope(&mut self, sequences: &[Range<u32>], blocks: usize) -> Result<RopeAndCache> {
        let Heads { kv_heads, group, head_dim } = self.heads;
        let mut free: Vec<u32> = (0..=blocks as u32).collect();
        self.random.shuffle(&mut free);
        let (mut positions, mut table_starts, mut tables) = (Vec::new(), Vec::new(), Vec::new());
        for sequence in sequences {
            positions.extend(sequence.clone());
            table_starts.resize(positions.len(), tables.len() as u32);
            let (first, last) = (sequence.start as usize / BLOCK, (sequence.end as usize - 1) / BLOCK);
            tables.resize(tables.len() + first, 0);
            tables.extend(free.drain(..=last - first));
        }
        let cache = KvCache {
            blocks: self.tensor(
                blocks + 1,
                KvCache::block_elements(kv_heads, head_dim),
                self.device.precision().kv_cache_element(),
            )?,
            kv_heads,
            head_dim,
            positions: self.indices(&positions)?,
            table_starts: self.indices(&table_starts)?,
            tables: self.indices(&tables)?,
        };
        let qkv = self.tensor(positions.len(), kv_heads * (group + 2) * head_dim, F32)?;
        let frequencies = Some(self.tensor(1, head_dim / 2, F32)?);
        Ok(RopeAndCache { qkv, bias: None, qk_norm: None, frequencies, magnitude: 1.0, cache })
    }

    /// The same step with a bias, a QK norm and a magnitude, and with only `pairs` pairs of dimensions rotated.
    pub fn with_every_option(&mut self, plain: RopeAndCache, pairs: usize) -> Result<RopeAndCache> {
        Ok(RopeAndCache {
            bias: Some(self.vector(plain.qkv.columns)?),
            qk_norm: Some(self.rms(2 * plain.cache.head_dim, 0.25)?),
            frequencies: plain.frequencies.map(|all| all.slice(0..pairs)).transpose()?,
            magnitude: 1.125,
            ..plain
        })
    }

    pub fn rms(&mut self, width: usize, offset: f32) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: self.vector(width)?, offset, epsilon: 0.01 })
    }

    /// Runs the router on scores that take few distinct values, so that there are ties.
    pub fn routed(&mut self, tokens: usize, experts: usize, chosen: usize, renormalises: bool) -> Result<Routing> {
        let (scores, topk_weights) = (self.scaled(tokens, experts, F32, 2.0)?, self.tensor(tokens, chosen, F32)?);
        let routing =
            Routing { experts, topk_weights, lists: self.place(ROUTING_LISTS as usize, topk_weights.count(), U32)? };
        self.device.run(Op::TopkSoftmax(TopkSoftmax { scores, renormalises, routing }))?;
        Ok(routing)
    }

    /// Runs `op`, and reads all of `outputs`.
    pub fn result(&mut self, op: Op, outputs: &[Tensor]) -> Result<Vec<f32>> {
        self.device.run(op)?;
        Ok(outputs.iter().map(|output| self.device.read_floats(*output)).collect::<Result<Vec<_>>>()?.concat())
    }
}
