//! Matrix products by cuBLAS, and those in FP8 by cuBLASLt.

use std::cell::Cell;
use std::ptr::{from_ref, null_mut};

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t};
use cudarc::cublaslt::sys as lt;
use cudarc::driver::sys::CUdeviceptr;
use shardwright_ops::{Dtype, Region};

use super::arena::Arena;
use super::context::Context;
use super::library::{Library, call};
use crate::{Element, Error, Result, Tensor};

/// Its context must be current whenever it is used or dropped.
pub(super) struct Blas {
    handle: cublasHandle_t,
    /// Its address and size. cuBLASLt shares it, as both work in one stream.
    workspace: Cell<(CUdeviceptr, usize)>,
}

impl Blas {
    pub fn new(context: &Context) -> Result<Self> {
        Library::Cublas.probe()?;
        let mut handle = null_mut();
        // SAFETY: cuBLAS is loaded, and the pointer is to a live handle.
        unsafe { call!(cublas::cublasCreate_v2(&mut handle)) }?;
        let blas = Self { handle, workspace: Cell::default() };
        // Otherwise a product with a 16-bit output may add its parts up at 16 bits.
        let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is alive.
        unsafe { call!(cublas::cublasSetMathMode(handle, mode)) }?;
        blas.forget_workspace(context)?;
        Ok(blas)
    }

    /// Setting the stream also sends cuBLAS back to its own workspace.
    pub fn forget_workspace(&self, context: &Context) -> Result<()> {
        self.workspace.take();
        // SAFETY: the handle is alive, and the stream outlives it.
        unsafe { call!(cublas::cublasSetStream_v2(self.handle, context.stream.cast())) }
    }

    /// Holds until [`forget_workspace`](Self::forget_workspace), which must come before the arena is freed.
    pub fn set_workspace(&self, arena: &Arena, workspace: Region) -> Result<()> {
        let address = arena.checked_address(workspace.offset, workspace.bytes as usize)?;
        self.workspace.set((address, workspace.bytes as usize));
        // SAFETY: the handle is alive, and the workspace lies in the arena.
        unsafe { call!(cublas::cublasSetWorkspace_v2(self.handle, address as _, workspace.bytes as usize)) }
    }

    /// Fills the first columns of `output`, one for each row of `weights`.
    ///
    /// cuBLAS is column-major, so it is asked for `outputᵀ = weights · inputᵀ`.
    #[rustfmt::skip]
    pub fn multiply(&self, arena: &Arena, input: Tensor, weights: Tensor, output: Tensor) -> Result<()> {
        let half = if weights.element == Element::Half(Dtype::Bf16) { CUDA_R_16BF } else { CUDA_R_16F };
        let sums = if output.element == Element::F32 { CUDA_R_32F } else { half };
        let (width, count, depth) = (weights.rows as i32, input.rows as i32, input.columns as i32);
        // SAFETY: the op was validated, so what is read and written of the three matrices lies in the arena.
        unsafe {
            call!(cublas::cublasGemmEx(
                self.handle, CUBLAS_OP_T, CUBLAS_OP_N, width, count, depth,
                from_ref(&1f32).cast(), arena.address(weights) as _, half, depth,
                arena.address(input) as _, half, depth,
                from_ref(&0f32).cast(), arena.address(output) as _, sums, output.columns as i32,
                cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            ))
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and is not used again.
        let _ = unsafe { call!(cublas::cublasDestroy_v2(self.handle)) };
    }
}

/// Which values of an operand share a scale. The numbers are those of `cublasLtMatmulMatrixScale_t` in cuBLAS 12.9.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScaleMode {
    Unscaled = -1,
    Scalar = 0,
    OuterVector = 3,
    /// `[depth / 128][rows]`.
    Groups = 4,
    /// `[rows / 128][depth / 128]`, with the latter padded to a multiple of 4.
    Blocks = 5,
}

/// Row-major E4M3 codes, and their f32 scales.
#[derive(Clone, Copy)]
pub(super) struct Fp8Matrix {
    pub codes: CUdeviceptr,
    pub rows: usize,
    pub scales: CUdeviceptr,
    pub mode: ScaleMode,
}

/// `output = factor × input · weightsᵀ`. Every address and stride is a multiple of 16 bytes.
pub(super) struct Fp8Product {
    pub input: Fp8Matrix,
    pub weights: Fp8Matrix,
    pub depth: usize,
    pub factor: f32,
    pub output: CUdeviceptr,
    pub output_stride: usize,
    pub element: Element,
}

/// One of cuBLASLt's objects, with what destroys it.
struct Owned<T>(*mut T, fn(*mut T) -> Result<()>);

impl<T> Owned<T> {
    fn new(create: impl FnOnce(*mut *mut T) -> Result<()>, destroy: fn(*mut T) -> Result<()>) -> Result<Self> {
        let mut object = null_mut();
        create(&mut object).map(|()| Self(object, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        let _ = self.1(self.0);
    }
}

/// Its context must be current whenever it is used or dropped.
pub(super) struct BlasLt(Owned<lt::cublasLtContext>);

impl BlasLt {
    pub fn new() -> Result<Self> {
        Library::CublasLt.probe()?;
        // SAFETY: the library is loaded, and `Owned` gives a live pointer, and destroys the handle once.
        unsafe { Owned::new(|out| call!(cublaslt::cublasLtCreate(out)), |it| call!(cublaslt::cublasLtDestroy(it))) }
            .map(Self)
    }

    /// As in [`Blas::multiply`], the weights are A, transposed. That is also the only form that FP8 may take.
    ///
    /// # Safety
    /// The three matrices and the scales must lie in the arena.
    #[rustfmt::skip]
    pub unsafe fn multiply(&self, context: &Context, blas: &Blas, product: Fp8Product) -> Result<()> {
        use lt::cublasLtMatmulDescAttributes_t::*;
        use lt::cublasLtMatmulPreferenceAttributes_t::*;
        use lt::cudaDataType_t as Type;

        let Fp8Product { input, weights, depth, factor, output, output_stride, element } = product;
        let (handle, (workspace, workspace_bytes)) = (self.0.0, blas.workspace.get());
        let sums = match element {
            Element::Half(Dtype::Bf16) => Type::CUDA_R_16BF,
            Element::Half(Dtype::F16) => Type::CUDA_R_16F,
            _ => Type::CUDA_R_32F,
        };
        // SAFETY: each object lives until the end, and is destroyed once. Each attribute is given with its own size,
        // and is copied. The heuristic's result is plain numbers. The caller vouches for the device's memory.
        unsafe {
            let compute = lt::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            let operation = Owned::new(
                |out| call!(cublaslt::cublasLtMatmulDescCreate(out, compute, Type::CUDA_R_32F)),
                |it| call!(cublaslt::cublasLtMatmulDescDestroy(it)),
            )?;
            let set = |name, value: &[u8]| {
                call!(cublaslt::cublasLtMatmulDescSetAttribute(operation.0, name, value.as_ptr().cast(), value.len()))
            };
            set(CUBLASLT_MATMUL_DESC_TRANSA, &(CUBLAS_OP_T as i32).to_ne_bytes())?;
            for (matrix, pointer, mode) in [
                (weights, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_A_SCALE_MODE),
                (input, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_MODE),
            ] {
                if matrix.mode != ScaleMode::Unscaled {
                    set(pointer, &matrix.scales.to_ne_bytes())?;
                }
                // Libraries before 12.8 know no modes.
                if !matches!(matrix.mode, ScaleMode::Unscaled | ScaleMode::Scalar) {
                    set(mode, &(matrix.mode as i32).to_ne_bytes())?;
                }
            }

            let layout = |kind, rows: usize, columns: usize, stride: usize| Owned::new(
                |out| call!(cublaslt::cublasLtMatrixLayoutCreate(out, kind, rows as _, columns as _, stride as _)),
                |it| call!(cublaslt::cublasLtMatrixLayoutDestroy(it)),
            );
            let a = layout(Type::CUDA_R_8F_E4M3, depth, weights.rows, depth)?;
            let b = layout(Type::CUDA_R_8F_E4M3, depth, input.rows, depth)?;
            let d = layout(sums, weights.rows, input.rows, output_stride)?;

            let preference = Owned::new(
                |out| call!(cublaslt::cublasLtMatmulPreferenceCreate(out)),
                |it| call!(cublaslt::cublasLtMatmulPreferenceDestroy(it)),
            )?;
            let prefer = |name, value: &[u8]| call!(cublaslt::cublasLtMatmulPreferenceSetAttribute(
                preference.0, name, value.as_ptr().cast(), value.len(),
            ));
            prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(workspace_bytes as u64).to_ne_bytes())?;
            let in_f32 = lt::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &in_f32.to_ne_bytes())?;
            for name in [
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                prefer(name, &16u32.to_ne_bytes())?;
            }

            // The library caches its answers.
            let (mut best, mut found) = (std::mem::zeroed::<lt::cublasLtMatmulHeuristicResult_t>(), 0);
            call!(cublaslt::cublasLtMatmulAlgoGetHeuristic(
                handle, operation.0, a.0, b.0, d.0, d.0, preference.0, 1, &raw mut best, &raw mut found,
            ))?;
            if found == 0 {
                return Err(Error::Call { call: "cublasLtMatmulAlgoGetHeuristic", code: "no algorithm".to_owned() });
            }
            call!(cublaslt::cublasLtMatmul(
                handle, operation.0,
                from_ref(&factor).cast(), weights.codes as _, a.0, input.codes as _, b.0,
                from_ref(&0f32).cast(), output as _, d.0, output as _, d.0,
                &raw const best.algo, workspace as _, workspace_bytes, context.stream.cast(),
            ))
        }
    }
}
