//! Launches the kernel of `copy_blocks.cu`.

use super::launch::{THREADS, launch};
use super::module::Grid;
use super::state::Cuda;
use crate::{CopyBlocks, Result};

/// So many fill any GPU. The threads of a longer copy move several chunks each.
const MAX_BLOCKS_PER_COPY: usize = 1024;

impl Cuda {
    pub(super) fn copy_blocks(&self, CopyBlocks { blocks, pairs }: CopyBlocks) -> Result<()> {
        let chunks = blocks.columns * blocks.element.bytes() / 16;
        let grid = Grid::new(pairs.rows, chunks.div_ceil(THREADS).min(MAX_BLOCKS_PER_COPY), THREADS);
        let [blocks, pairs] = [blocks, pairs].map(|tensor| self.arena.address(tensor));
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"copy_blocks", grid; blocks, chunks as u32, pairs) }
    }
}
