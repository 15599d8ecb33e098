//! What the kernels are compiled for: the GPU, the formats, and the tile sizes.

use std::sync::LazyLock;

use super::attention_variant::AttentionVariant;
use super::overrides::tile_size;
use crate::{Mixers, Precision};

pub(super) const WARP: usize = 32;
/// The rows of weights that a warp of a matrix product multiplies.
pub(super) const STRIP: usize = 32;

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    /// The GPU's compute capability, such as 86 for sm_86. An NVRTC that is too old for it uses the newest that it
    /// knows.
    pub compute: u32,
    pub precision: Precision,
    pub mixers: Mixers,
}

impl Variant {
    pub(super) fn attention(self) -> AttentionVariant {
        AttentionVariant::new(self.mixers, self.precision)
    }

    /// Every tile size that `SHARDWRIGHT_TILE_SIZES` can change, with its value.
    pub fn tile_sizes(self) -> Vec<(String, usize)> {
        [self.attention().tile_sizes(), TILES.sizes()].concat()
    }
}

/// Defines [`MatMulTiles`], so that each size is named once. Its macro in `product.cuh` is that name in capitals.
macro_rules! matmul_tiles {
    ($($(#[$doc:meta])* $name:ident = $default:literal,)+) => {
        /// The tile sizes of `product.cuh`, which asserts that they can work together.
        pub(super) struct MatMulTiles {
            $($(#[$doc])* pub $name: usize,)+
        }

        pub(super) static TILES: LazyLock<MatMulTiles> =
            LazyLock::new(|| MatMulTiles { $($name: tile_size(&stringify!($name).to_uppercase(), $default),)+ });

        impl MatMulTiles {
            fn sizes(&self) -> Vec<(String, usize)> {
                vec![$((stringify!($name).to_uppercase(), self.$name),)+]
            }
        }
    };
}

matmul_tiles! {
    /// The input rows of a block of `few_rows`.
    few_tile = 16,
    /// The most warps that split its depth.
    few_warps = 8,
    /// How much of the depth each warp takes at a time.
    few_depth = 128,
    /// The input rows of a block of `many_rows`.
    many_tile = 64,
    /// Its warps, each with a strip of the weights.
    many_warps = 4,
    /// Its `cp.async` stages, for quantised weights.
    many_stages = 4,
    /// The same for 16-bit weights.
    many_half_stages = 4,
}

/// For a tile of `tile` input rows and `[width, depth]` weights: how many blocks cover the width, and their threads.
pub(super) fn blocks_and_threads(tile: usize, width: usize, depth: usize) -> (usize, usize) {
    if tile == TILES.many_tile {
        (width.div_ceil(STRIP * TILES.many_warps), WARP * TILES.many_warps)
    } else {
        (width.div_ceil(STRIP), WARP * depth.div_ceil(TILES.few_depth).min(TILES.few_warps))
    }
}
