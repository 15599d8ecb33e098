//! The cases for the ops around latent attention.

use super::cache::{frequencies, paged, rows_to_normalize};
use crate::Element::{F32, Half};
use crate::check::fixture::Fixture;
use crate::{BatchedMatMul, Element, KvCache, LatentRopeAndCache, Op, Result};

/// A step that fills `cache`, for so many query heads.
pub fn rope(fixture: &mut Fixture, cache: KvCache, heads: usize) -> Result<LatentRopeAndCache> {
    let (tokens, rope_dim) = (cache.positions.columns, cache.head_dim - cache.value_dim());
    let nope_dim = 8 * fixture.size(16);
    Ok(LatentRopeAndCache {
        queries: fixture.tensor(tokens, heads * (nope_dim + rope_dim), F32)?,
        keys: rows_to_normalize(fixture, cache, cache.head_dim)?,
        norm: fixture.rms(cache.value_dim(), 0.25)?,
        frequencies: frequencies(fixture, cache, rope_dim / 2)?,
        magnitude: 1.125,
        is_interleaved: fixture.random.bool(),
        cache,
        unrotated: fixture.activations(tokens, heads * nope_dim)?,
        absorbed: fixture.tensor(tokens, heads * cache.head_dim, F32)?,
    })
}

pub fn rope_and_cache(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let far = fixture.random.u32(..131_072);
    let cache = paged(fixture, &[0..2, far..far + 3])?;
    let (op, mut results) = (rope(fixture, cache, fixture.heads.group)?, Vec::new());
    let frequencies = fixture.tensor(1, op.frequencies.columns, F32)?;
    for is_interleaved in [false, true] {
        let op = LatentRopeAndCache { frequencies, is_interleaved, ..op };
        results.extend(fixture.result(Op::LatentRopeAndCache(op), &[op.unrotated, op.absorbed])?);
    }
    Ok(results)
}

/// Each head's output is followed by `spare` columns, which must not change.
fn product(fixture: &mut Fixture, [tokens, depth, width, spare]: [usize; 4], element: Element) -> Result<Vec<f32>> {
    let heads = 2;
    let weights = fixture.tensor(heads * width, depth, Half(fixture.device.dtype()))?;
    (0..heads).try_for_each(|head| fixture.device.run(Op::Pack(weights.expert(head, heads))))?;
    let input = fixture.activations(tokens, heads * depth)?;
    let output = fixture.tensor(tokens, heads * (width + spare), element)?;
    fixture.result(Op::BatchedMatMul(BatchedMatMul { heads, input, weights, output }), &[output])
}

/// Into the latent, as queries go; and then odd sizes, for more tokens than share the weights on a GPU.
pub fn batched_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let latent_dim = fixture.heads.value_dim();
    let absorbing = [fixture.size(20), 8 * fixture.size(16), latent_dim, fixture.heads.head_dim - latent_dim];
    let ragged = [256 + fixture.size(20), fixture.size(70) | 1, fixture.size(40), 1];
    Ok([product(fixture, absorbing, F32)?, product(fixture, ragged, F32)?].concat())
}

/// Out of the latent, as attention's output goes.
pub fn narrow_batched_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let sizes = [fixture.size(80), fixture.heads.value_dim(), 16 * fixture.size(8), 0];
    product(fixture, sizes, fixture.device.activation_dtype())
}
