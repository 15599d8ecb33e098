//! Which FP8 products cuBLASLt accepts, after "Narrow Precision Data Types Usage" in its manual.

use std::ffi::{c_int, c_uint};
use std::fmt::{self, Display};

use super::ALIGNMENT;
use super::descriptors::{Layout, Operation};
use crate::api::cublas::{COMPUTE_32F, R_16BF, R_16F, R_32F};
use crate::format::Format;
use crate::handles::Handle;
use crate::machine::Gpu;
use crate::matrix::{Matrix, OP_N, OP_T};
use crate::scaled_gemm::{ScaleMode, ScaledProduct, Scales};
use crate::status::{Result, Status, require};

const R_8F_E4M3: c_uint = 28;

/// The shapes and types of a product that cuBLASLt supports, without the addresses of its matrices.
#[derive(Clone, Copy)]
pub struct Problem {
    /// m, n and k.
    pub sizes: [c_int; 3],
    output: Format,
    scales: [Scales; 2],
    /// Of A, B, C and D.
    leading: [c_int; 4],
}

impl Problem {
    pub fn new(gpu: &Gpu, operation: Handle, layouts: [Handle; 4]) -> Result<Self> {
        let Operation { compute_type, scale_type, transposes, scales } = Operation::get(operation)?;
        let [a, b, c, d] = layouts.map(Layout::get);
        let layouts @ [a, b, c, d] = [a?, b?, c?, d?];
        let sm = gpu.model.sm;
        require!([a.datatype, b.datatype] == [R_8F_E4M3; 2], NotSupported, "only E4M3 times E4M3 is simulated");
        require!(sm >= 89, NotSupported, "FP8 needs sm_89, and GPU {} is sm_{sm}", gpu.index);
        require!((compute_type, scale_type) == (COMPUTE_32F, R_32F), NotSupported, "sums, alpha and beta must be f32");
        require!(transposes == [OP_T, OP_N], NotSupported, "FP8 needs A transposed, and B not");
        let output = match (c.datatype, d.datatype) {
            (R_32F, R_32F) => Format::F32,
            (R_16F, R_16F) => Format::F16,
            (R_16BF, R_16BF) => Format::Bf16,
            _ => return Err(Status::NotSupported.because("C and D must both be f32, f16 or bf16")),
        };

        let (m, n, k) = (a.columns, b.columns, a.rows);
        let shapes = [(k, m, 1), (k, n, 1), (m, n, output.size()), (m, n, output.size())];
        for ((name, Layout { rows, columns, leading, .. }), (height, width, size)) in
            "ABCD".chars().zip(layouts).zip(shapes)
        {
            require!(rows > 0 && columns > 0, InvalidValue, "{name} is empty");
            require!(
                (rows, columns) == (height, width),
                InvalidValue,
                "{name} is {rows} by {columns}, not {height} by {width}"
            );
            require!(leading >= rows, InvalidValue, "the leading dimension of {name} is {leading}, less than {rows}");
            let aligned = [rows, leading].iter().all(|&count| (count as u64 * size as u64).is_multiple_of(ALIGNMENT));
            require!(
                aligned,
                NotSupported,
                "a column of {name}, and its leading dimension, must be a multiple of {ALIGNMENT} bytes"
            );
        }
        check_scales(scales, sm, m, n)?;
        Ok(Self { sizes: [m, n, k], output, scales, leading: layouts.map(|layout| layout.leading) })
    }

    pub fn product(&self, [a, b, c, d]: [u64; 4], alpha: f32, beta: f32) -> Result<ScaledProduct> {
        let Self { sizes: [m, n, k], output, scales, leading: [lda, ldb, ldc, ldd] } = *self;
        require!(![a, b, d].contains(&0) && (c != 0 || beta == 0.0), InvalidValue, "a matrix is null");
        require!(c != d || ldc == ldd, InvalidValue, "C and D are one matrix, with two layouts");
        Ok(ScaledProduct {
            a: Matrix::new("A", a, 1, OP_T, (m, k), lda)?,
            b: Matrix::new("B", b, 1, OP_N, (k, n), ldb)?,
            c: Matrix::new("C", c, output.size(), OP_N, (m, n), ldc)?,
            d: Matrix::new("D", d, output.size(), OP_N, (m, n), ldd)?,
            output,
            scales,
            alpha,
            beta,
        })
    }
}

/// Prints everything that selects a kernel, so that the text identifies the kernel for lazy loading.
impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (output, [m, n, k], modes) = (self.output, self.sizes, self.scales.map(|scales| scales.mode));
        write!(f, "E4M3 scaled by {modes:?} into {output} at m {m}, n {n}, k {k}")
    }
}

fn check_scales(scales: [Scales; 2], sm: u32, m: c_int, n: c_int) -> Result {
    use ScaleMode::*;
    let modes = scales.map(|scales| scales.mode);
    let paired = matches!(
        modes,
        [Scalar, Scalar]
            | [OuterVector, OuterVector]
            | [Vector128, Vector128 | Block128x128]
            | [Block128x128, Vector128]
    );
    require!(paired, NotSupported, "the scale modes {modes:?} do not go together");
    let is_scalar = modes[0] == Scalar;
    require!(is_scalar || sm == 90, NotSupported, "scales for vectors and blocks exist on sm_90 only, not on sm_{sm}");
    let whole = !modes[0].is_blocked() || (m % 4 == 0 && n % 4 == 0);
    require!(whole, NotSupported, "with block scales, m and n must be multiples of 4, not {m} and {n}");
    let alignment = if is_scalar { 4 } else { ALIGNMENT };
    for (name, Scales { address, .. }) in "AB".chars().zip(scales) {
        require!(is_scalar || address != 0, InvalidValue, "the scales of {name} are null");
        require!(
            address.is_multiple_of(alignment),
            NotSupported,
            "the scales of {name} are not aligned to {alignment} bytes"
        );
    }
    Ok(())
}
