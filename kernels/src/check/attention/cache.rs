//! The paged cache of a case, and the case for copying its blocks.

use std::ops::Range;

use crate::Element::{F32, Fp8};
use crate::check::fixture::Fixture;
use crate::{BLOCK, CopyBlocks, Heads, KvCache, Op, Result, Tensor};

/// A step with these positions of each sequence. Its blocks are shuffled, start full of stale values, and have other
/// layers' pages on both sides.
pub fn paged(fixture: &mut Fixture, sequences: &[Range<u32>]) -> Result<KvCache> {
    let heads @ Heads { kv_heads, head_dim, latent_dim, .. } = fixture.heads;
    let entries = |sequence: &Range<u32>| sequence.start as usize / BLOCK..(sequence.end as usize).div_ceil(BLOCK);
    let blocks = 1 + sequences.iter().flat_map(entries).count();
    let mut free: Vec<u32> = (0..blocks as u32).collect();
    fixture.random.shuffle(&mut free);
    let (mut positions, mut table_starts, mut tables) = (Vec::new(), Vec::new(), Vec::new());
    for sequence in sequences {
        positions.extend(sequence.clone());
        table_starts.resize(positions.len(), tables.len() as u32);
        tables.resize(tables.len() + entries(sequence).start, 0);
        tables.extend(free.drain(..entries(sequence).len()));
    }
    Ok(KvCache {
        blocks: fixture.tensor(blocks, heads.page_elements() + 96, fixture.device.precision().kv_cache_element())?,
        page_start: 32,
        kv_heads,
        head_dim,
        latent_dim,
        positions: fixture.indices(&positions)?,
        table_starts: fixture.indices(&table_starts)?,
        tables: fixture.indices(&tables)?,
    })
}

/// Rows that will be normalised and cached.
///
/// FP8 has three bits of mantissa, so a tiny difference in f32 could change how a key rounds. For it, the rows are all
/// ±0.5. A norm then gives one of a few values, none of which is near a tie.
pub fn rows_to_normalize(fixture: &mut Fixture, cache: KvCache, columns: usize) -> Result<Tensor> {
    let rows = fixture.tensor(cache.positions.columns, columns, F32)?;
    if cache.blocks.element == Fp8 {
        let halves = Vec::from_iter((0..rows.count()).map(|_| f32::from(fixture.random.bool()) - 0.5));
        fixture.device.write(rows.offset, &F32.encode(&halves))?;
    }
    Ok(rows)
}

/// For keys that will be cached. For the same reason they are zeros in FP8, so that RoPE only multiplies.
pub fn frequencies(fixture: &mut Fixture, cache: KvCache, pairs: usize) -> Result<Tensor> {
    fixture.scaled(1, pairs, F32, f32::from(cache.blocks.element != Fp8))
}

pub fn copy_blocks(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let size = 64 * fixture.size(50);
    let (blocks, pairs) = (
        fixture.tensor(5, size, fixture.device.precision().kv_cache_element())?,
        fixture.records(&[[3u32, 0], [3, 4], [1, 2]])?,
    );
    fixture.result(Op::CopyBlocks(CopyBlocks { blocks, pairs }), &[blocks])
}
