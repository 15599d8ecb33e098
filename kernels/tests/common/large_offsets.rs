//! The KV cache past 2³¹ and 2³² elements, where a 32-bit offset would wrap.

use shardwright_kernels::Element::{F32, Half, U32};
use shardwright_kernels::{
    AttentionMask, CopyBlocks, Device, Element, Heads, KvCache, Op, PagedAttention, Queries, RopeAndCache, Tensor,
};
use shardwright_ops::{Bytes, Dtype, Region};

const CACHE_START: u64 = 1 << 20;

fn put(device: &mut dyn Device, slot: u64, rows: usize, values: &[f32], element: Element) -> Tensor {
    let tensor =
        Tensor::new(Region { offset: slot << 14, bytes: 1 << 14 }, rows, values.len() / rows, element).unwrap();
    device.write(tensor.offset, &element.encode(values)).unwrap();
    tensor
}

/// Each sequence stores one value in its block, and attention over one token must give that value back.
pub fn far_blocks_keep_their_own_values(device: &mut dyn Device, head_dim: usize) {
    let block = KvCache::block_elements(1, head_dim);
    let [past_31, past_32] = [1usize << 31, 1 << 32].map(|elements| (elements.div_ceil(block) + 1) as f32);
    let (count, half) = (past_32 as usize + 2, Half(Dtype::Bf16));
    let region = Region { offset: CACHE_START, bytes: (2 * count * block) as u64 };
    device.allocate(Bytes(region.end())).unwrap();

    let mut cache = KvCache {
        page_start: 0,
        latent_dim: None,
        blocks: Tensor::new(region, count, block, half).unwrap(),
        kv_heads: 1,
        head_dim,
        positions: put(device, 0, 1, &[0.0; 3], U32),
        table_starts: put(device, 1, 1, &[0.0, 1.0, 2.0], U32),
        tables: put(device, 2, 1, &[1.0, past_31, past_32], U32),
    };
    let rows_of = |width: usize| [1.0, 2.0, 3.0].map(|value| vec![value; width]).concat();
    let (qkv, frequencies) =
        (put(device, 3, 3, &rows_of(3 * head_dim), F32), Some(put(device, 4, 1, &vec![1.0; head_dim / 2], F32)));
    device.run(Op::RopeAndCache(RopeAndCache::plain(qkv, frequencies, cache))).unwrap();

    let last_block = cache.blocks.slice(past_32 as usize * block..(past_32 as usize + 1) * block).unwrap();
    assert!(device.read_floats(last_block).unwrap().contains(&3.0));

    let pairs = put(device, 5, 1, &[past_32, past_32 + 1.0], U32);
    device.run(Op::CopyBlocks(CopyBlocks { blocks: cache.blocks, pairs })).unwrap();
    cache.tables = put(device, 2, 1, &[1.0, past_31, past_32 + 1.0], U32);
    let operand = device.activation_dtype();
    let cross = Some(put(device, 8, 1, &[1.0; 3], U32));
    for (decoding, key_counts) in [(0, None), (3, None), (0, cross), (3, cross)] {
        let heads = Heads::new(1, 1, head_dim);
        let queries = Queries { positions: &[0; 3], table_starts: &[0, 1, 2], key_counts: &[1; 3], decoding };
        let room = Region { offset: 6 << 14, bytes: 1 << 14 };
        let mask = AttentionMask { is_causal: key_counts.is_none(), window: None };
        let split = queries.split(device, &[(heads, mask)], room, Region::default()).unwrap().pop();
        let output = put(device, 7, 3, &vec![0.0; 3 * head_dim], operand);
        let op = PagedAttention {
            soft_cap: None,
            sinks: None,
            is_gated: false,
            qkv,
            cache,
            scale: 0.01,
            window: None,
            key_counts,
            position_bias: None,
            split,
            output_scale: 1.0,
            output,
        };
        device.run(Op::PagedAttention(op)).unwrap();
        assert_eq!(device.read_floats(output).unwrap(), rows_of(head_dim));
    }
}
