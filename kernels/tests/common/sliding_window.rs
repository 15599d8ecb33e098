//! Attention after the cache blocks that lie before a sliding window have been freed.

use std::num::NonZeroU32;
use std::ops::Range;

use shardwright_kernels::Element::{F32, U32};
use shardwright_kernels::{
    AttentionMask, BLOCK, Bytes, Device, Element, Heads, KvCache, Op, PagedAttention, Queries, Region, RopeAndCache,
    Tensor,
};

const WINDOW: u32 = 400;
/// Each sequence's positions in the step: two decode and four prefill. The last window starts on a block boundary.
const STEP: [Range<u32>; 6] = [430..431, 500..501, 3..9, 420..422, 840..880, 447..449];
const DECODING: usize = 2;
/// Far outside the arena.
const NO_BLOCK: u32 = 0x7fff_0000;

/// The table entries of a sequence that are still needed.
fn live_entries(positions: &Range<u32>) -> Range<usize> {
    (positions.start + 1).saturating_sub(WINDOW) as usize / BLOCK..(positions.end as usize).div_ceil(BLOCK)
}

struct Fixture<'a> {
    device: &'a mut dyn Device,
    heads: Heads,
    used: u64,
}

impl Fixture<'_> {
    fn take(&mut self, bytes: usize) -> Region {
        let region = Region { offset: self.used, bytes: bytes as u64 };
        self.used = region.end().next_multiple_of(256);
        region
    }

    fn put(&mut self, rows: usize, element: Element, bytes: &[u8]) -> Tensor {
        let tensor = Tensor::new(self.take(bytes.len()), rows, bytes.len() / element.bytes() / rows, element).unwrap();
        self.device.write(tensor.offset, bytes).unwrap();
        tensor
    }

    fn indices(&mut self, values: &[u32]) -> Tensor {
        self.put(1, U32, bytemuck::cast_slice(values))
    }

    /// Writes keys and values, which depend only on the number of tokens, at these positions.
    fn rope(&mut self, blocks: Tensor, positions: &[u32], table_starts: &[u32], tables: &[u32]) -> RopeAndCache {
        let Heads { kv_heads, group, head_dim, .. } = self.heads;
        let mut random = fastrand::Rng::with_seed(1);
        let values =
            Vec::from_iter((0..positions.len() * kv_heads * (group + 2) * head_dim).map(|_| random.f32() - 0.5));
        let qkv = self.put(positions.len(), F32, &F32.encode(&values));
        let frequencies = self.put(1, F32, &F32.encode(&[0.5; 4]));
        let [positions, table_starts, tables] = [positions, table_starts, tables].map(|list| self.indices(list));
        let cache =
            KvCache { page_start: 0, latent_dim: None, blocks, kv_heads, head_dim, positions, table_starts, tables };
        let op = RopeAndCache::plain(qkv, Some(frequencies), cache);
        self.device.run(Op::RopeAndCache(op)).unwrap();
        op
    }

    /// Runs the step with each sequence's table at these starts.
    fn step(&mut self, blocks: Tensor, starts: &[u32], tables: &[u32]) -> Vec<f32> {
        let (positions, table_starts) = by_token(&STEP, starts);
        let RopeAndCache { qkv, cache, .. } = self.rope(blocks, &positions, &table_starts, tables);
        let (window, room, heads) = (NonZeroU32::new(WINDOW), self.take(1 << 20), self.heads);
        let queries =
            Queries { positions: &positions, table_starts: &table_starts, key_counts: &[], decoding: DECODING };
        let split = queries
            .split(self.device, &[(heads, AttentionMask::causal(window))], room, Region::default())
            .unwrap()
            .pop();
        let (element, width) = (self.device.activation_dtype(), heads.kv_heads * heads.group * heads.head_dim);
        let output = self.put(qkv.rows, element, &element.encode(&vec![f32::NAN; qkv.rows * width]));
        let op = PagedAttention {
            soft_cap: None,
            sinks: None,
            is_gated: false,
            qkv,
            cache,
            scale: 2.0,
            window,
            key_counts: None,
            position_bias: None,
            split,
            output_scale: 1.0,
            output,
        };
        self.device.run(Op::PagedAttention(op)).unwrap();
        self.device.read_floats(output).unwrap()
    }
}

/// The position and the table start of every token.
fn by_token(sequences: &[Range<u32>], starts: &[u32]) -> (Vec<u32>, Vec<u32>) {
    sequences.iter().zip(starts).flat_map(|(positions, start)| positions.clone().map(|at| (at, *start))).unzip()
}

/// The output must not change by a bit, whatever has become of the freed blocks and their table entries.
pub fn assert_freed_blocks_are_not_read(device: &mut dyn Device, head_dim: usize) {
    device.allocate(Bytes::mib(16)).unwrap();
    let (heads, cached) = (Heads::new(1, 2, head_dim), device.precision().kv_cache_element());
    let mut fixture = Fixture { device, heads, used: 0 };

    // At first every sequence has a whole table. Slots that no token has written hold NaN.
    let (mut starts, mut whole) = (Vec::new(), Vec::new());
    for positions in &STEP {
        starts.push(whole.len() as u32);
        whole.extend((whole.len() as u32..).take(live_entries(positions).end));
    }
    let nan_block = cached.encode(&vec![f32::NAN; KvCache::block_elements(1, head_dim)]);
    let blocks = fixture.put(whole.len(), cached, &nan_block.repeat(whole.len()));
    let (positions, table_starts) = by_token(&STEP.map(|positions| 0..positions.start), &starts);
    fixture.rope(blocks, &positions, &table_starts, &whole);
    let expected = fixture.step(blocks, &starts, &whole);
    assert!(expected.iter().all(|value| value.is_finite()));

    // Then the freed blocks hold NaN, and their entries point outside the cache.
    let mut poisoned = whole.clone();
    for (positions, start) in STEP.iter().zip(&starts) {
        for entry in (*start as usize..).take(live_entries(positions).start) {
            fixture.device.write(blocks.part(entry..entry + 1).offset, &nan_block).unwrap();
            poisoned[entry] = NO_BLOCK;
        }
    }
    assert!(fixture.step(blocks, &starts, &poisoned) == expected, "poisoned entries change the output");

    // Then the entries are left out, so each table starts among those of the sequences before it.
    let (mut overlapping, mut compact) = (Vec::new(), vec![NO_BLOCK]);
    for (positions, start) in STEP.iter().zip(&starts) {
        overlapping.push((compact.len() - live_entries(positions).start) as u32);
        compact.extend(&whole[*start as usize..][live_entries(positions)]);
    }
    assert_eq!(overlapping[3], overlapping[4], "two sequences must have the same table start");
    assert!(fixture.step(blocks, &overlapping, &compact) == expected, "missing entries change the output");
}
