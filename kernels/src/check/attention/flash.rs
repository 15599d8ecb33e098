//! The cases for attention.
//!
//! Each back end has its own cache layout, so the cache is filled by RoPE. That checks its writes too.

use std::num::NonZeroU32;

use super::cache::{frequencies, paged, rows_to_normalize};
use super::{latent, rope};
use crate::Element::{F32, Fp8, Half, U32};
use crate::check::fixture::Fixture;
use crate::{BLOCK, KvCache, NewKv, Op, PagedAttention, PositionBias, Queries, Region, Result, RopeAndCache, Tensor};

fn filled_cache<const N: usize>(fixture: &mut Fixture, lengths: [usize; N], has_options: bool) -> Result<KvCache> {
    let cache = paged(fixture, &lengths.map(|length| 0..length as u32))?;
    let op = if cache.latent_dim.is_some() {
        Op::LatentRopeAndCache(latent::rope(fixture, cache, 1)?)
    } else {
        let frequencies = Some(frequencies(fixture, cache, cache.head_dim / 2)?);
        let mut op = RopeAndCache { frequencies, ..rope::plain(fixture, cache, 1)? };
        if has_options {
            op = rope::with_common_options(fixture, op, cache.head_dim.div_ceil(4))?;
        }
        // A norm of these rows could round either way in FP8.
        Op::RopeAndCache(RopeAndCache { qk_norm: op.qk_norm.filter(|_| cache.blocks.element != Fp8), ..op })
    };
    fixture.device.run(op).map(|()| cache)
}

/// Causal attention of random queries, with no split planned yet. The rows have room for gates.
fn attention_of(fixture: &mut Fixture, cache: KvCache) -> Result<PagedAttention> {
    let (tokens, heads) = (cache.positions.columns, cache.kv_heads * fixture.heads.group);
    Ok(PagedAttention {
        qkv: fixture.tensor(tokens, 2 * heads * cache.head_dim, F32)?,
        cache,
        // Scores this far apart make attention peaked, so that a wrong key changes the output.
        scale: 4.0 / (cache.head_dim as f32).sqrt(),
        soft_cap: None,
        sinks: None,
        is_gated: false,
        window: None,
        key_counts: None,
        position_bias: None,
        split: None,
        output_scale: 0.75,
        output: fixture.place(tokens, heads * cache.value_dim(), fixture.device.activation_dtype())?,
    })
}

/// Runs `op`, with room for partial results if `may_split`.
fn run(fixture: &mut Fixture, op: PagedAttention, decoding: usize, may_split: bool) -> Result<Vec<f32>> {
    let (positions, table_starts) =
        (fixture.read_records(op.cache.positions)?, fixture.read_records(op.cache.table_starts)?);
    let key_counts = op.key_counts.map(|counts| fixture.read_records(counts)).transpose()?.unwrap_or_default();
    let queries = Queries { positions: &positions, table_starts: &table_starts, key_counts: &key_counts, decoding };
    let region = |tensor: Tensor| Region { offset: tensor.offset, bytes: tensor.bytes() as u64 };
    let room = region(fixture.place(1, 2560, U32)?);
    let spare = if may_split { region(fixture.tensor(12, op.output.columns, F32)?) } else { Region::default() };
    let split = queries.split(fixture.device, &[(fixture.heads, op.mask())], room, spare)?.pop();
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

/// The same with a soft cap, gates, and sinks that weigh about as much as so many keys.
fn with_every_option(fixture: &mut Fixture, op: PagedAttention, keys: f32) -> Result<PagedAttention> {
    let sinks = fixture.vector(op.heads())?;
    let scores = Vec::from_iter((0..op.heads()).map(|_| keys.ln() + 2.0 * fixture.random.f32() - 1.0));
    fixture.device.write(sinks.offset, &sinks.element.encode(&scores))?;
    // Both the sinks and the gates about halve the output.
    Ok(PagedAttention { soft_cap: Some(3.0), sinks: Some(sinks), is_gated: true, output_scale: 3.0, ..op })
}

/// Attends with and without a window, and with room for splits and for none.
fn attend(fixture: &mut Fixture, cache: KvCache, decoding: usize) -> Result<Vec<f32>> {
    let (narrow, wide) = (NonZeroU32::new(fixture.size(20) as u32), NonZeroU32::new(100 + fixture.size(30) as u32));
    let (op, mut results) = (attention_of(fixture, cache)?, Vec::new());
    let settings = [
        (op, false),
        (PagedAttention { window: narrow, ..with_every_option(fixture, op, 30.0)? }, true),
        (with_every_option(fixture, op, 600.0)?, true),
        (PagedAttention { window: wide, position_bias: position_bias(fixture, op)?, ..op }, true),
    ];
    for &(op, may_split) in &settings[..if decoding == 0 { 2 } else { 4 }] {
        results.extend(run(fixture, op, decoding, may_split)?);
    }
    Ok(results)
}

/// An encoder's attention, and then that of a decoder over the same keys.
pub fn bidirectional(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let lengths = [1, 33 + fixture.size(8), fixture.size(12)].map(|length| length as u32);
    let cache = paged(fixture, &lengths.map(|length| 0..length))?;
    let keys_and_values = RopeAndCache { frequencies: None, ..rope::plain(fixture, cache, 0)? };
    fixture.device.run(Op::RopeAndCache(keys_and_values))?;

    let key_counts = Some(fixture.indices(&lengths.map(|length| vec![length; length as usize]).concat())?);
    let op = PagedAttention { key_counts, ..attention_of(fixture, cache)? };
    let (position_bias, window) = (position_bias(fixture, op)?, NonZeroU32::new(fixture.size(20) as u32));
    let mut results = run(fixture, PagedAttention { position_bias, ..op }, 1, true)?;
    results.extend(run(fixture, PagedAttention { window, ..op }, 1, true)?);

    // Three beams share the second input, and two tokens of one sequence the third.
    let (positions, table_starts) = (fixture.indices(&[50, 50, 50, 0, 1])?, fixture.indices(&[1, 1, 1, 4, 4])?);
    let key_counts = Some(fixture.indices(&[1, 1, 1, 2, 2].map(|input| lengths[input]))?);
    let cross = attention_of(fixture, KvCache { positions, table_starts, ..cache })?;
    let only_queries = Tensor { columns: cross.output.columns, ..cross.qkv };
    Ok([results, run(fixture, PagedAttention { qkv: only_queries, key_counts, ..cross }, 3, true)?].concat())
}

pub fn prefill(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let lengths = [33 + fixture.size(40), 1, fixture.size(12)];
    let cache = filled_cache(fixture, lengths, false)?;
    attend(fixture, cache, 0)
}

/// Two sequences decode, and a third goes on with its long prompt in the same step. The first shares that prompt, and
/// is long enough to be split with any heads.
pub fn decode(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let lengths = [fixture.size(17), 400 + fixture.size(40)];
    let mut cache = filled_cache(fixture, lengths, true)?;
    let ([short, long], start) = (lengths.map(|length| length as u32), lengths[0].div_ceil(BLOCK) as u32);
    cache.positions = fixture.indices(&[long - 10, short - 1, long - 3, long - 2, long - 1])?;
    cache.table_starts = fixture.indices(&[start, 0, start, start, start])?;
    let mut results = attend(fixture, cache, 2)?;
    // The last three are now a decoding token and two drafts.
    let op = PagedAttention { window: NonZeroU32::new(300), ..attention_of(fixture, cache)? };
    results.extend(run(fixture, op, 5, true)?);
    Ok(results)
}

/// A cache of keys that are normalised values too, which a later layer leaves as it is; and one of keys that are
/// normalised over all heads.
pub fn normalized_cache(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let cache = paged(fixture, &[0..3, 0..1])?;
    let frequencies = Some(frequencies(fixture, cache, cache.head_dim / 2)?);
    let plain = RopeAndCache { frequencies, magnitude: 1.125, ..rope::plain(fixture, cache, 1)? };
    let shared_keys = RopeAndCache {
        qkv: rows_to_normalize(fixture, cache, (1 + cache.kv_heads) * cache.head_dim)?,
        new_kv: NewKv::KeysAsValues,
        qk_norm: Some(fixture.rms(2 * cache.head_dim, 0.25)?),
        normalizes_values: true,
        ..plain
    };
    let later_layer = RopeAndCache { new_kv: NewKv::None, ..plain };
    let over_all_heads = rope::with_mean_squares(fixture, plain)?;
    let (op, mut results) = (attention_of(fixture, cache)?, Vec::new());
    for writes in [&[shared_keys, later_layer][..], &[over_all_heads]] {
        writes.iter().try_for_each(|write| fixture.device.run(Op::RopeAndCache(*write)))?;
        results.extend(run(fixture, op, 0, false)?);
    }
    Ok(results)
}
