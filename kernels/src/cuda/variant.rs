//! What the kernels are compiled for: the GPU, the formats, and the tile sizes.

use std::sync::LazyLock;

use super::overrides::tile_size;
use crate::{Heads, MAX_HEAD_DIM, Precision};

pub(super) const WARP: usize = 32;
/// The rows of weights that a warp of a matrix product multiplies.
pub(super) const STRIP: usize = 32;
/// The rows of one `mma`. The query heads of one KV head must fit in them.
const WARP_ROWS: usize = 16;
const PARAMETERS: [&str; 4] = ["WARPS", "STRIPS", "STAGES", "KEYS"];

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    /// The GPU's compute capability, such as 86 for sm_86. An NVRTC that is too old for it uses the newest that it
    /// knows.
    pub compute: u32,
    pub precision: Precision,
    pub head_dim: usize,
}

impl Variant {
    /// Tensor cores take 16 dimensions at a time. Other head sizes go to the plain attention kernel.
    pub(super) fn flash_dim(self) -> usize {
        self.head_dim.clamp(1, MAX_HEAD_DIM).next_multiple_of(16)
    }

    /// Every tile size that `SHARDWRIGHT_TILE_SIZES` can change, with its value.
    pub fn tile_sizes(self) -> Vec<(String, usize)> {
        let attention = [FlashTile::prefill(self), FlashTile::decode(self)].into_iter().flat_map(FlashTile::sizes);
        attention.chain(TILES.sizes()).collect()
    }
}

/// The template parameters of `FlashTile` in `flash_tile.cuh`.
#[derive(Clone, Copy)]
pub(super) struct FlashTile {
    name: &'static str,
    warps: usize,
    strips: usize,
    stages: usize,
    keys: usize,
    variant: Variant,
}

impl FlashTile {
    pub fn prefill(variant: Variant) -> Self {
        // With a larger head, two strips would not fit in registers.
        let strips = if variant.flash_dim() <= 128 { 2 } else { 1 };
        Self::new("PREFILL", [4, strips, 2, 32], variant)
    }

    pub fn decode(variant: Variant) -> Self {
        Self::new("DECODE", [1, 1, 3, 16], variant)
    }

    fn new(name: &'static str, defaults: [usize; 4], variant: Variant) -> Self {
        let [warps, strips, stages, keys] =
            std::array::from_fn(|at| tile_size(&format!("{name}_{}", PARAMETERS[at]), defaults[at]));
        Self { name, warps, strips, stages, keys, variant }
    }

    /// The sizes, by the names of their macros in `flash.cu`.
    pub fn sizes(self) -> impl Iterator<Item = (String, usize)> {
        let names = PARAMETERS.into_iter().map(move |parameter| format!("{}_{parameter}", self.name));
        names.zip([self.warps, self.strips, self.stages, self.keys])
    }

    /// The size of `FlashTile::Shared`. For prefill at head size 256 this is exactly what sm_86 and sm_89 allow.
    pub fn shared_bytes(self) -> usize {
        let row = |element_bytes: usize| self.variant.flash_dim() * element_bytes + 16;
        self.rows() * row(size_of::<u16>())
            + 2 * self.stages * self.keys * row(self.variant.precision.kv_cache_element().bytes())
    }

    fn rows(self) -> usize {
        self.warps * self.strips * WARP_ROWS
    }

    pub fn threads(self) -> usize {
        self.warps * WARP
    }
}

/// The tokens in a prefill tile. None if the flash kernels do not support these heads.
pub(super) fn tile_tokens(variant: Variant, Heads { group, head_dim, .. }: Heads) -> Option<usize> {
    (head_dim == variant.flash_dim() && group <= WARP_ROWS).then(|| FlashTile::prefill(variant).rows() / group)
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
