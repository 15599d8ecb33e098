//! The cases for what RoPE does to queries. What it writes to the cache shows in those for attention.

use super::cache::{paged, rows_to_normalize};
use crate::Element::F32;
use crate::check::fixture::Fixture;
use crate::{KvCache, NewKv, Op, QkSquares, QueryScaling, Result, RopeAndCache};

/// RoPE of whole heads, for so many query heads.
pub fn plain(fixture: &mut Fixture, cache: KvCache, heads: usize) -> Result<RopeAndCache> {
    let qkv = fixture.tensor(cache.positions.columns, (heads + 2 * cache.kv_heads) * cache.head_dim, F32)?;
    Ok(RopeAndCache::plain(qkv, Some(fixture.tensor(1, cache.head_dim / 2, F32)?), cache))
}

/// The same step with a bias, a QK norm and a magnitude, and with only `pairs` pairs of dimensions rotated.
pub fn with_common_options(fixture: &mut Fixture, plain: RopeAndCache, pairs: usize) -> Result<RopeAndCache> {
    Ok(RopeAndCache {
        bias: Some(fixture.vector(plain.qkv.columns)?),
        qk_norm: Some(fixture.rms(2 * plain.cache.head_dim, 0.25)?),
        frequencies: plain.frequencies.map(|all| all.slice(0..pairs)).transpose()?,
        magnitude: 1.125,
        ..plain
    })
}

/// The same step on new rows, with a norm over all heads. Two ranks are taken to have the same heads.
pub fn with_mean_squares(fixture: &mut Fixture, plain: RopeAndCache) -> Result<RopeAndCache> {
    let widths = [plain.heads, plain.cache.kv_heads].map(|heads| heads * plain.cache.head_dim);
    let qkv = rows_to_normalize(fixture, plain.cache, plain.qkv.columns)?;
    let (parts, scales) = (fixture.tensor(2 * qkv.rows, 2, F32)?, widths.map(|width| 0.5 / width as f32));
    for rank in 0..2 {
        fixture.device.run(Op::QkSquares(QkSquares { qkv, widths, scales, output: parts.expert(rank, 2) }))?;
    }
    let qk_norm = Some(fixture.rms(widths[0] + widths[1], 0.25)?);
    Ok(RopeAndCache { qkv, qk_norm, mean_squares: Some(parts), ..plain })
}

/// Each row's queries, and its columns after the values. The CPU also changes those between them.
fn results(fixture: &mut Fixture, op: RopeAndCache) -> Result<Vec<f32>> {
    let [queries_end, values_end] = [op.heads, op.all_heads()].map(|heads| heads * op.cache.head_dim);
    let rows = fixture.result(Op::RopeAndCache(op), &[op.qkv])?;
    Ok(rows.chunks(op.qkv.columns).flat_map(|row| [&row[..queries_end], &row[values_end..]].concat()).collect())
}

pub fn rope_and_cache(fixture: &mut Fixture) -> Result<Vec<f32>> {
    // Far positions, where a careless range reduction would show.
    let far = fixture.random.u32(..131_072);
    let cache = paged(fixture, &[0..2, far..far + 3])?;
    let (plain, pairs) = (plain(fixture, cache, cache.kv_heads * fixture.heads.group)?, cache.head_dim / 2);
    let (even, ragged) = (pairs.min(4 * fixture.size(pairs.div_ceil(8))), fixture.size(pairs));
    let (even, ragged) = (with_common_options(fixture, plain, even)?, with_common_options(fixture, plain, ragged)?);
    // In these two, columns are left over after the values, as gates are.
    let query_scaling = Some(QueryScaling { beta: 0.25, period: far / 3 + 1 });
    let shared_keys = RopeAndCache { new_kv: NewKv::KeysAsValues, query_scaling, ..even };
    let only_queries = RopeAndCache { new_kv: NewKv::None, qk_norm: Some(fixture.rms(cache.head_dim, 0.0)?), ..plain };
    let mut all = Vec::new();
    for op in [plain, even, ragged, shared_keys, only_queries] {
        let qkv = fixture.tensor(op.qkv.rows, op.qkv.columns, F32)?;
        all.extend(results(fixture, RopeAndCache { qkv, ..op })?);
    }
    Ok(all)
}

pub fn norm_over_all_heads(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let cache = paged(fixture, &[0..1, 20..22])?;
    let plain = plain(fixture, cache, cache.kv_heads * fixture.heads.group)?;
    let op = with_mean_squares(fixture, plain)?;
    let squares = op.mean_squares.map(|squares| fixture.device.read_floats(squares)).transpose()?;
    Ok([squares.unwrap_or_default(), results(fixture, op)?].concat())
}
