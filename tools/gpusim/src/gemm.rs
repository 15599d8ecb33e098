//! The matrix product behind `cublasGemmEx`, computed natively.

use std::fmt::{self, Display};

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::simd::vectorised;

/// Floats in a vector register.
const WIDTH: usize = 8;
/// Rows of the left matrix that are multiplied at once. With two columns, their sums fill eight registers.
const ROWS: usize = 4;

type Chunk = [f32; WIDTH];

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    F16,
    Bf16,
}

impl Element {
    #[inline(always)]
    pub fn widen(self, bits: &[u16], out: &mut [f32]) {
        match self {
            Self::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(out),
            Self::Bf16 => {
                for (out, &bits) in out.iter_mut().zip(bits) {
                    *out = f32::from_bits(u32::from(bits) << 16);
                }
            }
        }
    }
}

impl Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::F16 { "f16" } else { "bf16" })
    }
}

/// One side of the product, seen as `count` vectors along the summed dimension.
pub struct Factor<'a> {
    pub bits: &'a [u16],
    pub element: Element,
    pub count: usize,
    /// Elements from one vector to the next, and from one of a vector's values to the next.
    pub strides: (usize, usize),
}

impl Factor<'_> {
    /// Fills `out` with the start of vector `index`.
    #[inline(always)]
    fn widen(&self, index: usize, out: &mut [f32]) {
        let (start, step) = (index * self.strides.0, self.strides.1);
        let gathered: Vec<u16>;
        let bits = if step == 1 {
            &self.bits[start..][..out.len()]
        } else {
            gathered = self.bits[start..].iter().step_by(step).take(out.len()).copied().collect();
            &gathered
        };
        self.element.widen(bits, out);
    }
}

/// The dot product of every vector of `left` with every vector of `right`, the index into `left` running fastest.
pub fn multiply(left: &Factor, right: &Factor, depth: usize) -> Vec<f32> {
    let mut product = vec![0.0; left.count * right.count];
    if depth > 0 {
        vectorised(
            #[inline(always)]
            || multiply_into(&mut product, left, right, depth),
        );
    }
    product
}

#[inline(always)]
fn multiply_into(product: &mut [f32], left: &Factor, right: &Factor, depth: usize) {
    // Vectors are padded with zeros to whole chunks.
    let blank = vec![[0.0; WIDTH]; depth.div_ceil(WIDTH)];
    let mut columns = vec![blank.clone(); right.count];
    for (index, column) in columns.iter_mut().enumerate() {
        right.widen(index, &mut column.as_flattened_mut()[..depth]);
    }
    let (pairs, odd) = columns.as_chunks::<2>();
    let mut rows: [Vec<Chunk>; ROWS] = std::array::from_fn(|_| blank.clone());
    for first in (0..left.count).step_by(ROWS) {
        let height = ROWS.min(left.count - first);
        for (offset, row) in rows[..height].iter_mut().enumerate() {
            left.widen(first + offset, &mut row.as_flattened_mut()[..depth]);
        }
        let mut keep = |column: usize, sums: [f32; ROWS]| {
            product[column * left.count + first..][..height].copy_from_slice(&sums[..height]);
        };
        for (index, pair) in pairs.iter().enumerate() {
            let [even_sums, odd_sums] = tile(&rows, pair);
            keep(2 * index, even_sums);
            keep(2 * index + 1, odd_sums);
        }
        if let [last] = odd {
            keep(right.count - 1, tile(&rows, std::array::from_ref(last))[0]);
        }
    }
}

#[inline(always)]
fn tile<const COLUMNS: usize>(rows: &[Vec<Chunk>; ROWS], columns: &[Vec<Chunk>; COLUMNS]) -> [[f32; ROWS]; COLUMNS] {
    let chunks = rows[0].len();
    let rows = rows.each_ref().map(|row| &row[..chunks]);
    let columns = columns.each_ref().map(|column| &column[..chunks]);
    let mut sums = [[[0.0f32; WIDTH]; ROWS]; COLUMNS];
    for chunk in 0..chunks {
        for column in 0..COLUMNS {
            for row in 0..ROWS {
                let (a, b, sum) = (rows[row][chunk], columns[column][chunk], &mut sums[column][row]);
                for lane in 0..WIDTH {
                    sum[lane] = a[lane].mul_add(b[lane], sum[lane]);
                }
            }
        }
    }
    // Hidden from the optimiser, which would otherwise vectorise the loop above across rows to suit these sums.
    std::hint::black_box(sums).map(|column| column.map(|lanes| lanes.iter().sum()))
}
