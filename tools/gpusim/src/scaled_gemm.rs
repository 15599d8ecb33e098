//! The FP8 product behind `cublasLtMatmul`, and the layouts of its scales.

use half::bf16;

use crate::e4m3;
use crate::format::Format;
use crate::gemm::{self, Element, Factor};
use crate::heap::Heap;
use crate::machine::{Traffic, wrong_value};
use crate::matrix::Matrix;
use crate::status::Result;

const BLOCK: usize = 128;

/// Which values share a scale. A vector is a row of op(A) or a column of B: `k` values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ScaleMode {
    #[default]
    Scalar,
    /// One for each vector.
    OuterVector,
    /// One for each 128 values of a vector. The index of the vector runs fastest.
    Vector128,
    /// One for each 128 values of 128 vectors. The index along `k` runs fastest, padded to a multiple of 4.
    Block128x128,
}

/// Scales in f32. A null address stands for a scalar of 1.
#[derive(Clone, Copy, Default)]
pub struct Scales {
    pub mode: ScaleMode,
    pub address: u64,
}

/// `D = alpha (A scaled) (B scaled) + beta C`, where A is transposed in memory.
pub struct ScaledProduct {
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub d: Matrix,
    pub output: Format,
    /// Of A and of B.
    pub scales: [Scales; 2],
    pub alpha: f32,
    pub beta: f32,
}

impl ScaleMode {
    pub fn is_blocked(self) -> bool {
        matches!(self, Self::Vector128 | Self::Block128x128)
    }
}

impl Scales {
    /// The scale of each of `vectors` vectors, in block `block` of `blocks` along `k`.
    fn read(self, heap: &Heap, vectors: usize, block: usize, blocks: usize) -> Result<Vec<f32>> {
        if self.address == 0 {
            return Ok(vec![1.0; vectors]);
        }
        let scale = |vector: usize| {
            let index = match self.mode {
                ScaleMode::Scalar => 0,
                ScaleMode::OuterVector => vector,
                ScaleMode::Vector128 => block * vectors + vector,
                ScaleMode::Block128x128 => vector / BLOCK * blocks.next_multiple_of(4) + block,
            };
            heap.read(self.address + 4 * index as u64, 4).map(bytemuck::pod_read_unaligned)
        };
        // A GPU fetches the padding too, so it must be there, though it need not have been written.
        let size = self.size(vectors, blocks);
        heap.check(self.address, size).and_then(|_| (0..vectors).map(scale).collect())
    }

    fn size(self, vectors: usize, blocks: usize) -> usize {
        4 * match self.mode {
            ScaleMode::Scalar => usize::from(self.address != 0),
            ScaleMode::OuterVector => vectors,
            ScaleMode::Vector128 => vectors * blocks,
            ScaleMode::Block128x128 => vectors.div_ceil(BLOCK) * blocks.next_multiple_of(4),
        }
    }
}

impl ScaledProduct {
    pub fn run(&self, heap: &mut Heap, corrupt: bool) -> Result<Traffic> {
        let Self { ref a, ref b, ref c, ref d, output, scales: [a_scales, b_scales], alpha, beta } = *self;
        let (m, n, k) = (a.rows, b.columns, a.columns);
        let (left, right) = (widen(a.elements(heap)?), widen(b.elements(heap)?));
        let depth = if a_scales.mode.is_blocked() { BLOCK } else { k };
        let blocks = k.div_ceil(depth);
        let mut values = vec![0.0; m * n];
        for block in 0..blocks {
            let start = block * depth;
            let sums = gemm::multiply(
                &Factor { bits: &left[start..], element: Element::Bf16, count: m, strides: (a.strides.0, 1) },
                &Factor { bits: &right[start..], element: Element::Bf16, count: n, strides: (b.strides.1, 1) },
                depth.min(k - start),
            );
            let row_scales =
                a_scales.read(heap, m, block, blocks).map_err(|error| error.illegal_in("cuBLAS, the scales of A"))?;
            let column_scales =
                b_scales.read(heap, n, block, blocks).map_err(|error| error.illegal_in("cuBLAS, the scales of B"))?;
            for ((values, sums), column_scale) in values.chunks_mut(m).zip(sums.chunks(m)).zip(column_scales) {
                for ((value, sum), row_scale) in values.iter_mut().zip(sums).zip(&row_scales) {
                    *value += sum * (row_scale * column_scale);
                }
            }
        }
        let reread = c.blend(heap, output, &mut values, alpha, beta)?;
        if corrupt {
            values.iter_mut().for_each(|value| *value = wrong_value(*value));
        }
        d.store(heap, output, &values)?;
        let scale_bytes = a_scales.size(m, blocks) + b_scales.size(n, blocks);
        Ok(Traffic::ideal(a.size() + b.size() + scale_bytes + reread, d.size()))
    }
}

/// To bf16, which holds every E4M3 value.
fn widen(bytes: &[u8]) -> Vec<u16> {
    let table: [u16; 256] = std::array::from_fn(|bits| bf16::from_f32(e4m3::decode(bits as u8)).to_bits());
    bytes.iter().map(|&bits| table[usize::from(bits)]).collect()
}
