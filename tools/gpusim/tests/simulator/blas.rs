//! cuBLAS.

use std::ptr;

use cudarc::cublas::sys::cublasOperation_t::{self, CUBLAS_OP_N as N, CUBLAS_OP_T as T};
use cudarc::cublas::sys::cudaDataType_t::{self, *};
use cudarc::cublas::sys::{self as blas, cublasStatus_t, cublasStatus_t::*};
use cudarc::driver::sys::CUresult::{CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};

use crate::device::{Device, MIB, OK, samples, to_bf16, to_f16};
use crate::host::host;

#[derive(Clone, Copy)]
pub struct Gemm {
    handle: blas::cublasHandle_t,
    operations: [cublasOperation_t; 2],
    /// m, n and k.
    sizes: [i32; 3],
    input: cudaDataType_t,
    output: cudaDataType_t,
    matrices: [u64; 3],
    leading: [i32; 3],
    /// alpha and beta.
    scales: [f32; 2],
}

impl Gemm {
    /// (1 2) · (3 4)ᵀ, into a C that holds NaN.
    pub fn tiny(device: &Device) -> Self {
        let handle = fetch!(blas::cublasCreate_v2);
        assert_eq!(call!(blas::cublasSetStream_v2, handle, device.stream.cast()), CUBLAS_STATUS_SUCCESS);
        Self {
            handle,
            operations: [T, N],
            sizes: [1, 1, 2],
            input: CUDA_R_16BF,
            output: CUDA_R_32F,
            matrices: [
                device.upload(&to_bf16(&[1.0, 2.0])),
                device.upload(&to_bf16(&[3.0, 4.0])),
                device.upload(&[f32::NAN]),
            ],
            leading: [2, 2, 1],
            scales: [1.0, 0.0],
        }
    }

    pub fn with_depth(self, k: i32) -> Self {
        Self { sizes: [self.sizes[0], self.sizes[1], k], ..self }
    }

    #[rustfmt::skip]
    pub fn run(self) -> cublasStatus_t {
        let ([m, n, k], [a, b, c], [lda, ldb, ldc]) = (self.sizes, self.matrices, self.leading);
        let [alpha, beta] = self.scales.each_ref().map(|scale| ptr::from_ref(scale).cast());
        call!(
            blas::cublasGemmEx, self.handle, self.operations[0], self.operations[1], m, n, k,
            alpha, a as _, self.input, lda, b as _, self.input, ldb, beta, c as _, self.output, ldc,
            blas::cublasComputeType_t::CUBLAS_COMPUTE_32F, blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
}

#[test]
fn products_equal_the_definition() {
    const LEADING: usize = 50;
    let at = |matrix: &[f32], operation, row: usize, column: usize| {
        if operation == N { matrix[row + column * LEADING] } else { matrix[column + row * LEADING] }
    };
    host("A10G").run(|| {
        let device = Device::open(0);
        let [a, b, c] = [1, 2, 3].map(|seed| samples(LEADING * LEADING, seed));
        for (input, encode) in [(CUDA_R_16BF, to_bf16 as fn(&[f32]) -> _), (CUDA_R_16F, to_f16)] {
            for operations in [[T, N], [N, N], [N, T], [T, T]] {
                for [m, n, k] in [[1, 1, 1], [13, 5, 43], [8, 2, 16], [3, 3, 0]] {
                    let matrices = [device.upload(&encode(&a)), device.upload(&encode(&b)), device.upload(&c)];
                    let (sizes, leading) = ([m, n, k].map(|size| size as i32), [LEADING as i32; 3]);
                    let gemm =
                        Gemm { operations, sizes, input, matrices, leading, scales: [2.0, 0.5], ..Gemm::tiny(&device) };
                    assert_eq!(gemm.run(), CUBLAS_STATUS_SUCCESS);

                    let mut expected = c.clone();
                    for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                        let sum: f32 = (0..k).map(|p| at(&a, operations[0], i, p) * at(&b, operations[1], p, j)).sum();
                        expected[i + j * LEADING] = 2.0 * sum + 0.5 * c[i + j * LEADING];
                    }
                    assert_eq!(device.download::<f32>(matrices[2], c.len()), expected, "{operations:?} {sizes:?}");
                }
            }
        }
    });
}

#[test]
fn c_may_have_the_type_of_the_inputs() {
    host("A10G").run(|| {
        let device = Device::open(0);
        // The sum is rounded once: a partial sum of `large + 1` fits neither type.
        for (input, encode, large) in [(CUDA_R_16BF, to_bf16 as fn(&[f32]) -> _, 256.0), (CUDA_R_16F, to_f16, 2048.0)] {
            let matrices = [[large, 1.0], [1.0, 1.0], [1.0, 7.0]].map(|values| device.upload(&encode(&values)));
            let gemm = Gemm { input, output: input, matrices, scales: [1.0, 1.0], ..Gemm::tiny(&device) };
            assert_eq!(gemm.run(), CUBLAS_STATUS_SUCCESS);
            assert_eq!(device.download::<u16>(matrices[2], 2), encode(&[large + 2.0, 7.0]));
        }
        assert_eq!(Gemm { output: CUDA_R_16F, ..Gemm::tiny(&device) }.run(), CUBLAS_STATUS_NOT_SUPPORTED);
    });
}

#[test]
fn arguments_are_validated() {
    host("2xA10G").prints("the leading dimension of A is 1, less than 2").run(|| {
        let device = Device::open(0);
        let gemm = Gemm::tiny(&device);
        let [a, b, c] = gemm.matrices;
        assert_eq!(Gemm { leading: [1, 2, 1], ..gemm }.run(), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(Gemm { sizes: [1, -1, 2], ..gemm }.run(), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(Gemm { matrices: [a, b, c + 2], ..gemm }.run(), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(Gemm { input: CUDA_R_8I, ..gemm }.run(), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(call!(blas::cublasSetWorkspace_v2, gemm.handle, (a + 2) as _, 2), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(call!(blas::cublasSetWorkspace_v2, gemm.handle, a as _, 256), CUBLAS_STATUS_INVALID_VALUE);

        let other = Device::open(1);
        assert_eq!(gemm.run(), CUBLAS_STATUS_NOT_INITIALIZED);
        let handle = Gemm::tiny(&other).handle;
        assert_eq!(call!(blas::cublasSetStream_v2, handle, device.stream.cast()), CUBLAS_STATUS_NOT_INITIALIZED);
    });
}

#[test]
fn every_matrix_is_bounds_checked() {
    for (index, name) in ["matrix A", "matrix B", "matrix C"].into_iter().enumerate() {
        host("A10G").prints(name).run(|| {
            let device = Device::open(0);
            let mut gemm = Gemm::tiny(&device);
            gemm.matrices[index] = device.allocate(3);
            assert_eq!(gemm.run(), CUBLAS_STATUS_SUCCESS);
            assert_eq!(device.synchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
        });
    }
}

#[test]
fn the_first_product_takes_memory() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let (gemm, workspace) = (Gemm::tiny(&device), device.allocate(MIB));
        let cost = || {
            let before = device.free_bytes();
            gemm.run();
            (before - device.free_bytes()) / MIB
        };
        assert_eq!(
            call!(blas::cublasSetMathMode, gemm.handle, blas::cublasMath_t::CUBLAS_DEFAULT_MATH),
            CUBLAS_STATUS_SUCCESS
        );
        call!(blas::cublasSetWorkspace_v2, gemm.handle, workspace as _, MIB);
        assert_eq!([cost(), cost()], [64, 0]);
        call!(blas::cublasSetStream_v2, gemm.handle, device.stream.cast());
        assert_eq!([cost(), cost()], [32, 0], "setting the stream forgets the workspace");
        assert_eq!(call!(blas::cublasDestroy_v2, gemm.handle), CUBLAS_STATUS_SUCCESS);
    });
}

#[test]
fn only_a_warm_product_can_be_captured() {
    let report = host("A10G").prints("allocating for loading cuBLAS").report(|| {
        let device = Device::open(0);
        let gemm = Gemm::tiny(&device);
        device.begin_capture();
        assert_eq!(gemm.run(), CUBLAS_STATUS_EXECUTION_FAILED);
        assert_eq!(device.end_capture(), Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
        assert_eq!(gemm.run(), CUBLAS_STATUS_SUCCESS);
        let graph = device.capture(|| assert_eq!(Gemm { scales: [1.0, 2.0], ..gemm }.run(), CUBLAS_STATUS_SUCCESS));
        device.replay(graph);
        assert_eq!(device.download::<f32>(gemm.matrices[2], 1), [33.0]);
    });
    let Some(report) = report else { return };
    let counters = &report[0]["kernels"]["cublasGemmEx"];
    assert_eq!(["launches", "globalReadBytes", "globalWriteBytes"].map(|field| &counters[field]), [2, 8 + 12, 4 + 4]);
}

#[test]
fn a_product_reads_only_what_was_written() {
    host("A10G").prints("matrix C: it reads").run(|| {
        let device = Device::open(0);
        // A has a gap between its two elements.
        let (tiny, a) = (Gemm::tiny(&device), device.allocate(6));
        device.write(a, &to_bf16(&[1.0]));
        device.write(a + 4, &to_bf16(&[2.0]));
        for (beta, status) in [(0.0, OK), (1.0, CUDA_ERROR_ILLEGAL_ADDRESS)] {
            let matrices = [a, tiny.matrices[1], device.allocate(4)];
            Gemm { operations: [N, N], matrices, scales: [1.0, beta], ..tiny }.run();
            assert_eq!(device.synchronize(), status);
        }
    });
}

#[test]
fn wrong_gemm_corrupts_one_gpu() {
    host("2xA10G").fault("wrong-gemm:1").run(|| {
        for (ordinal, expected) in [(0, 11.0), (1, 17.5)] {
            let device = Device::open(ordinal);
            let gemm = Gemm::tiny(&device);
            gemm.run();
            assert_eq!(device.download::<f32>(gemm.matrices[2], 1), [expected]);
        }
    });
}
