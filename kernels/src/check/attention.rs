//! The cases for the KV cache and attention.

use std::num::NonZeroU32;

use super::fixture::Fixture;
use crate::Element::{F32, Fp8, Half, U32};
use crate::{BLOCK, CopyBlocks, Op, PagedAttention, PositionBias, Queries, Region, Result, RopeAndCache, Tensor};

pub fn rope_and_cache(fixture: &mut Fixture) -> Result<Vec<f32>> {
    // Far positions, where a careless range reduction would show.
    let far = fixture.random.u32(..131_072);
    let plain = fixture.rope(&[0..2, far..far + 3], 3)?;
    let (pairs, queries) = (plain.cache.head_dim / 2, plain.cache.heads(plain.qkv) * plain.cache.head_dim);
    let (even, ragged) = (pairs.min(4 * fixture.size(pairs.div_ceil(8))), fixture.size(pairs));
    let mut results = Vec::new();
    for op in [plain, fixture.with_every_option(plain, even)?, fixture.with_every_option(plain, ragged)?] {
        let qkv = fixture.tensor(op.qkv.rows, op.qkv.columns, F32)?;
        let rows = fixture.result(Op::RopeAndCache(RopeAndCache { qkv, ..op }), &[qkv])?;
        results.extend(rows.chunks(qkv.columns).flat_map(|row| &row[..queries]));
    }
    Ok(results)
}

/// Each back end has its own cache layout, so the cache is filled by `RopeAndCache`. That checks its writes too.
fn filled_cache(fixture: &mut Fixture, lengths: [usize; 3], every_option: bool) -> Result<RopeAndCache> {
    let blocks = lengths.iter().map(|length| length.div_ceil(BLOCK)).sum();
    let mut rope = fixture.rope(&lengths.map(|length| 0..length as u32), blocks)?;
    if every_option {
        rope = fixture.with_every_option(rope, rope.cache.head_dim.div_ceil(4))?;
    }
    // FP8 has three bits of mantissa, so a tiny difference in f32 could change how a key rounds. With zero frequencies
    // and no norm, RoPE only multiplies by the magnitude, which is exact.
    if rope.cache.blocks.element == Fp8 {
        let frequencies = rope.frequencies.map(|own| fixture.scaled(1, own.columns, F32, 0.0)).transpose()?;
        rope = RopeAndCache { frequencies, qk_norm: None, ..rope };
    }
    fixture.device.run(Op::RopeAndCache(rope))?;
    Ok(rope)
}

/// Causal attention of a step's queries, with no split planned yet.
fn attention_of(fixture: &mut Fixture, RopeAndCache { qkv, cache, .. }: RopeAndCache) -> Result<PagedAttention> {
    let output = fixture.activations(qkv.rows, fixture.heads.kv_heads * fixture.heads.group * cache.head_dim)?;
    // Scores this far apart make attention peaked, so that a wrong key changes the output.
    let (scale, output_scale) = (4.0 / (cache.head_dim as f32).sqrt(), 0.75);
    let (window, key_counts, position_bias, split) = (None, None, None, None);
    Ok(PagedAttention { qkv, cache, scale, window, key_counts, position_bias, split, output_scale, output })
}

/// Runs `op`, with room for partial results if `may_split`.
fn run(fixture: &mut Fixture, op: PagedAttention, decoding: usize, may_split: bool) -> Result<Vec<f32>> {
    let (positions, table_starts) =
        (fixture.read_records(op.cache.positions)?, fixture.read_records(op.cache.table_starts)?);
    let key_counts = op.key_counts.map(|counts| fixture.read_records(counts)).transpose()?.unwrap_or_default();
    let queries = Queries {
        heads: fixture.heads,
        positions: &positions,
        table_starts: &table_starts,
        key_counts: &key_counts,
        decoding,
    };
    let region = |tensor: Tensor| Region { offset: tensor.offset, bytes: tensor.bytes() as u64 };
    let room = region(fixture.place(1, 2048, U32)?);
    let spare = if may_split { region(fixture.tensor(12, op.output.columns, F32)?) } else { Region::default() };
    let split = queries.split(fixture.device, &[op.mask()], room, spare)?.pop();
    let output = fixture.activations(op.output.rows, op.output.columns)?;
    fixture.result(Op::PagedAttention(PagedAttention { split, output, ..op }), &[output])
}

/// Distances above `max_distance` occur in every case that has this.
fn position_bias(fixture: &mut Fixture, op: PagedAttention) -> Result<Option<PositionBias>> {
    let (count, max_distance) = (7, 4 + fixture.size(12));
    let buckets = Vec::from_iter((0..=2 * max_distance).map(|_| fixture.random.u32(..count as u32)));
    let weights = fixture.scaled(1, count * op.heads(), Half(fixture.device.dtype()), 4.0)?;
    Ok(Some(PositionBias { buckets: fixture.indices(&buckets)?, weights }))
}

/// Attends with and without a window, and with room for splits and for none.
fn attend(fixture: &mut Fixture, step: RopeAndCache, decoding: usize) -> Result<Vec<f32>> {
    let (narrow, wide) = (NonZeroU32::new(fixture.size(20) as u32), NonZeroU32::new(100 + fixture.size(30) as u32));
    let (op, mut results) = (attention_of(fixture, step)?, Vec::new());
    let bias = position_bias(fixture, op)?;
    let settings = [(None, None, false), (narrow, None, true), (None, None, true), (wide, bias, true)];
    for &(window, position_bias, may_split) in &settings[..if decoding == 0 { 2 } else { 4 }] {
        results.extend(run(fixture, PagedAttention { window, position_bias, ..op }, decoding, may_split)?);
    }
    Ok(results)
}

/// An encoder's attention, and then that of a decoder over the same keys.
pub fn bidirectional(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let lengths = [1, 33 + fixture.size(8), fixture.size(12)].map(|length| length as u32);
    let step = RopeAndCache { frequencies: None, ..fixture.rope(&lengths.map(|length| 0..length), 5)? };
    let keys_and_values = fixture.tensor(step.qkv.rows, 2 * step.cache.kv_heads * step.cache.head_dim, F32)?;
    fixture.device.run(Op::RopeAndCache(RopeAndCache { qkv: keys_and_values, ..step }))?;

    let key_counts = Some(fixture.indices(&lengths.map(|length| vec![length; length as usize]).concat())?);
    let op = PagedAttention { key_counts, ..attention_of(fixture, step)? };
    let (position_bias, window) = (position_bias(fixture, op)?, NonZeroU32::new(fixture.size(20) as u32));
    let mut results = run(fixture, PagedAttention { position_bias, ..op }, 1, true)?;
    results.extend(run(fixture, PagedAttention { window, ..op }, 1, true)?);

    // Three beams share the second input, and two tokens of one sequence the third.
    let mut cross = RopeAndCache { qkv: fixture.tensor(5, op.output.columns, F32)?, ..step };
    cross.cache.positions = fixture.indices(&[50, 50, 50, 0, 1])?;
    cross.cache.table_starts = fixture.indices(&[1, 1, 1, 4, 4])?;
    let key_counts = Some(fixture.indices(&[1, 1, 1, 2, 2].map(|input| lengths[input]))?);
    let op = PagedAttention { key_counts, ..attention_of(fixture, cross)? };
    Ok([results, run(fixture, op, 3, true)?].concat())
}

pub fn prefill(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let lengths = [33 + fixture.size(40), 1, fixture.size(12)];
    let step = filled_cache(fixture, lengths, false)?;
    attend(fixture, step, 0)
}

/// Two sequences decode, and a third goes on with its long prompt in the same step.
pub fn decode(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let lengths = [130 + fixture.size(40), fixture.size(17), 400 + fixture.size(40)];
    let mut step = filled_cache(fixture, lengths, true)?;
    let [first, second, third] = lengths.map(|length| length as u32);
    let starts = [0, first.div_ceil(BLOCK as u32), first.div_ceil(BLOCK as u32) + second.div_ceil(BLOCK as u32)];
    step.cache.positions = fixture.indices(&[first - 1, second - 1, third - 3, third - 2, third - 1])?;
    step.cache.table_starts = fixture.indices(&[0, 1, 2, 2, 2].map(|sequence| starts[sequence]))?;
    step.qkv = fixture.tensor(5, step.qkv.columns, F32)?;
    attend(fixture, step, 2)
}

pub fn copy_blocks(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let size = 64 * fixture.size(50);
    let (blocks, pairs) = (
        fixture.tensor(5, size, fixture.device.precision().kv_cache_element())?,
        fixture.records(&[[3u32, 0], [3, 4], [1, 2]])?,
    );
    fixture.result(Op::CopyBlocks(CopyBlocks { blocks, pairs }), &[blocks])
}
