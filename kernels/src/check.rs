//! Runs each op on a device and on the reference CPU, with the same random inputs, and compares.
//!
//! The warmup runs this on the very GPU that will serve; the tests run it with many seeds.

use std::iter::repeat_with;

use shardwright_planner::{Bytes, Region};

use crate::Element::{F32, Half, U32};
use crate::cpu::Cpu;
use crate::op::BLOCK;
use crate::sample::RECORD_WORDS;
use crate::{
    Activate, Attend, Device, Element, Embed, Error, KvCache, MatMul, Norm, Op, Result, Rotate, Sample, SampleRequest,
    SampleResult, Sum, Tensor,
};

const SCRATCH: Bytes = Bytes::mib(16);
/// Two orders of summation in f32.
const EXACT: f32 = 1e-4;
/// A rounding or two to bf16, which keeps 8 bits.
const ROUNDED: f32 = 1.5e-2;

type Case = fn(&mut Bench) -> Result<Vec<f32>>;

const CASES: [(&str, Case, f32); 8] = [
    ("embedding", embed, 0.0),
    ("RMSNorm", norm, ROUNDED),
    ("matrix product", matmul, EXACT),
    ("RoPE", rotate, EXACT),
    ("paged attention", attend, ROUNDED),
    ("activation", activate, ROUNDED),
    ("reduce", sum, 0.0),
    ("sampling", sample, EXACT),
];

/// The shape of attention on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub kv_heads: usize,
    pub group: usize,
    pub head_dim: usize,
}

/// Checks every op, on shapes that `seed` picks. This replaces the device's arena.
pub fn against_cpu(device: &mut dyn Device, heads: Heads, seed: u64) -> Result<()> {
    let mut reference = Cpu::reference(device.dtype())?;
    let scratch = SCRATCH + Bytes(512) * (heads.kv_heads * (heads.group + 4) * heads.head_dim) as u64;
    reference.allocate(scratch)?;
    device.allocate(scratch)?;
    for (kernel, case, tolerance) in CASES {
        let run = |device: &mut dyn Device| {
            case(&mut Bench { device, heads, random: fastrand::Rng::with_seed(seed), used: 0 })
        };
        let pairs = run(device)?.into_iter().zip(run(&mut reference)?);
        let is_close =
            |got: f32, expected: f32| got == expected || (got - expected).abs() <= tolerance * (1.0 + expected.abs());
        if let Some((index, (got, expected))) =
            pairs.enumerate().find(|(_, (got, expected))| !is_close(*got, *expected))
        {
            return Err(Error::WrongResult { kernel, seed, index, got, expected });
        }
    }
    Ok(())
}

fn embed(bench: &mut Bench) -> Result<Vec<f32>> {
    let (count, rows, width) = (bench.size(20), bench.size(70), bench.size(300));
    let first_token = 7;
    // Some tokens lie on either side of this rank's rows.
    let mut tokens: Vec<u32> = repeat_with(|| bench.random.u32(..rows as u32 + 2 * first_token)).take(count).collect();
    tokens[0] = first_token + rows as u32 - 1;
    let (tokens, table) = (bench.indices(&tokens)?, bench.packed(rows, width)?);
    let output = bench.tensor(count, width, F32)?;
    bench.result(Op::Embed(Embed { tokens, table, first_token, output }), &[output])
}

fn norm(bench: &mut Bench) -> Result<Vec<f32>> {
    let (count, width) = (bench.size(5) + 1, bench.size(700));
    let (residual, update) = (bench.tensor(count, width, F32)?, bench.tensor(count, width, F32)?);
    let weight = bench.tensor(1, width, Half(bench.device.dtype()))?;
    let picked = bench.indices(&[count as u32 - 1, 0])?;
    let mut results = Vec::new();
    for (update, rows) in [(None, None), (Some(update), None), (Some(update), Some(picked))] {
        let output = bench.operand(rows.map_or(count, Tensor::count), width)?;
        let op = Norm { residual, update, rows, weight, epsilon: 0.01, output };
        results.extend(bench.result(Op::Norm(op), &[residual, output])?);
    }
    Ok(results)
}

fn matmul(bench: &mut Bench) -> Result<Vec<f32>> {
    let (count, width, depth) = (bench.size(20), bench.size(150), bench.size(200));
    let (input, weights) = (bench.operand(count, depth)?, bench.packed(width, depth)?);
    let output = bench.tensor(count, width, F32)?;
    bench.result(Op::MatMul(MatMul { input, weights, output }), &[output])
}

fn rotate(bench: &mut Bench) -> Result<Vec<f32>> {
    // Far positions, where a careless range reduction would show.
    let far = bench.random.u32(..131_072);
    let op = bench.rotation(&[0..2, far..far + 3], 2)?;
    let rows = bench.result(Op::Rotate(op), &[op.qkv])?;
    let queries = op.cache.heads(op.qkv) * op.cache.head_dim;
    Ok(rows.chunks(op.qkv.columns).flat_map(|row| &row[..queries]).copied().collect())
}

/// The cache's order is each device's own, so what `Rotate` wrote is checked by attending to it.
fn attend(bench: &mut Bench) -> Result<Vec<f32>> {
    let sequences = [0..bench.size(40) as u32, 0..1, 0..bench.size(20) as u32];
    let blocks = sequences.iter().map(|positions| positions.len().div_ceil(BLOCK)).sum();
    let rotation @ Rotate { qkv, cache, .. } = bench.rotation(&sequences, blocks)?;
    bench.device.run(Op::Rotate(rotation))?;
    let output = bench.operand(qkv.rows, cache.heads(qkv) * cache.head_dim)?;
    // Scores this far apart make attention peaked, so that a wrong key changes the output.
    let scale = 4.0 / (cache.head_dim as f32).sqrt();
    bench.result(Op::Attend(Attend { qkv, cache, scale, output }), &[output])
}

fn activate(bench: &mut Bench) -> Result<Vec<f32>> {
    let (count, width) = (bench.size(5), bench.size(700));
    let (gate_up, output) = (bench.scaled(count, 2 * width, F32, 8.0)?, bench.operand(count, width)?);
    bench.result(Op::Activate(Activate { gate_up, output }), &[output])
}

fn sum(bench: &mut Bench) -> Result<Vec<f32>> {
    let (ranks, width) = (bench.size(8), bench.size(700));
    let (parts, output) = (bench.tensor(ranks, width, F32)?, bench.tensor(1, width, F32)?);
    bench.result(Op::Sum(Sum { parts, output }), &[output])
}

fn sample(bench: &mut Bench) -> Result<Vec<f32>> {
    let settings = [(0.0, f32::NEG_INFINITY), (1.0, f32::NEG_INFINITY), (0.6, 2.0), (2.0, 100.0)];
    let wanted = settings.map(|(temperature, floor)| SampleRequest::new(bench.random.u64(..), temperature, floor));
    let width = bench.size(2500);
    let logits = bench.scaled(wanted.len(), width, F32, 6.0)?;
    let (requests, results) =
        (bench.place(wanted.len(), RECORD_WORDS, U32)?, bench.place(wanted.len(), RECORD_WORDS, U32)?);
    bench.device.write(requests.offset, bytemuck::cast_slice(&wanted))?;
    bench.device.run(Op::Sample(Sample { logits, first_token: 11, requests, results }))?;
    let mut found: [SampleResult; 4] = bytemuck::Zeroable::zeroed();
    bench.device.read(results.offset, bytemuck::cast_slice_mut(&mut found))?;
    Ok(found.iter().flat_map(|r| [r.min, r.max, r.total, r.mass, r.score, r.logit, r.token as f32]).collect())
}

/// Builds a case's tensors on one device.
struct Bench<'a> {
    device: &'a mut dyn Device,
    heads: Heads,
    random: fastrand::Rng,
    used: u64,
}

impl Bench<'_> {
    fn size(&mut self, most: usize) -> usize {
        self.random.usize(1..=most)
    }

    fn place(&mut self, rows: usize, columns: usize, element: Element) -> Result<Tensor> {
        let bytes = (rows * columns * element.bytes()) as u64;
        let region = Region { offset: self.used, bytes };
        self.used = region.end().next_multiple_of(256);
        Tensor::new(region, rows, columns, element)
    }

    /// Random values within `±scale`. Every format holds them exactly, so both devices get the same.
    fn scaled(&mut self, rows: usize, columns: usize, element: Element, scale: f32) -> Result<Tensor> {
        let tensor = self.place(rows, columns, element)?;
        let value = || f32::from(self.random.i8(..)) / 128.0 * scale;
        self.device
            .write(tensor.offset, &element.encode(&repeat_with(value).take(tensor.count()).collect::<Vec<_>>()))?;
        Ok(tensor)
    }

    fn tensor(&mut self, rows: usize, columns: usize, element: Element) -> Result<Tensor> {
        self.scaled(rows, columns, element, 1.0)
    }

    fn operand(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.tensor(rows, columns, self.device.operand())
    }

    fn packed(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let weights = self.tensor(rows, columns, Half(self.device.dtype()))?;
        self.device.run(Op::Pack(weights))?;
        Ok(weights)
    }

    fn indices(&mut self, values: &[u32]) -> Result<Tensor> {
        let tensor = self.place(1, values.len(), U32)?;
        self.device.write(tensor.offset, bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    /// A step with these positions of each sequence, over shuffled blocks that start full of stale values.
    fn rotation(&mut self, sequences: &[std::ops::Range<u32>], blocks: usize) -> Result<Rotate> {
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
            blocks: self.tensor(blocks + 1, KvCache::block_elements(kv_heads, head_dim), Half(self.device.dtype()))?,
            kv_heads,
            head_dim,
            positions: self.indices(&positions)?,
            table_starts: self.indices(&table_starts)?,
            tables: self.indices(&tables)?,
        };
        let qkv = self.tensor(positions.len(), kv_heads * (group + 2) * head_dim, F32)?;
        Ok(Rotate { qkv, frequencies: self.tensor(1, head_dim / 2, F32)?, cache })
    }

    fn result(&mut self, op: Op, outputs: &[Tensor]) -> Result<Vec<f32>> {
        self.device.run(op)?;
        Ok(outputs.iter().map(|output| self.device.read_floats(*output)).collect::<Result<Vec<_>>>()?.concat())
    }
}
