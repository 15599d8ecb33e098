//! cuBLASLt's FP8 product.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cudaDataType_t::{self, *};
use cudarc::cublaslt::sys::{self as lt, cublasLtMatmulAlgo_t, cublasStatus_t, cublasStatus_t::*};
use cudarc::driver::sys::CUresult::{CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};

use crate::device::{Device, MIB, samples, to_bf16, to_f16};
use crate::host::host;

const SCALAR: i32 = 0;
const OUTER_VECTOR: i32 = 3;
const VECTOR_128: i32 = 4;
const BLOCK_128X128: i32 = 5;

/// E4M3 codes and their values. f32 holds the sums of their products exactly.
const CODES: [(u8, f32); 5] = [(0x38, 1.0), (0xb8, -1.0), (0x44, 3.0), (0x00, 0.0), (0xb4, -0.75)];

#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    device: &'a Device,
    handle: lt::cublasLtHandle_t,
    /// m, n and k.
    sizes: [usize; 3],
    transposes: [i32; 2],
    output: cudaDataType_t,
    /// A, B, and C, which is D too.
    matrices: [u64; 3],
    scale_modes: [i32; 2],
    scales: [u64; 2],
    beta: f32,
}

fn attribute<T>(value: &T) -> (*const c_void, usize) {
    (ptr::from_ref(value).cast(), size_of::<T>())
}

impl<'a> Matmul<'a> {
    /// Ones times ones, so each of the 8 by 4 results is 16. There is room for larger sizes.
    pub fn tiny(device: &'a Device) -> Self {
        Self {
            device,
            handle: fetch!(lt::cublasLtCreate),
            sizes: [8, 4, 16],
            transposes: [1, 0],
            output: CUDA_R_32F,
            matrices: [device.upload(&[0x38u8; 256]), device.upload(&[0x38u8; 256]), device.allocate(256)],
            scale_modes: [SCALAR; 2],
            scales: [0; 2],
            beta: 0.0,
        }
    }

    /// The descriptors are gone by the time that the product runs.
    fn described<R>(self, work: impl FnOnce(lt::cublasLtMatmulDesc_t, [lt::cublasLtMatrixLayout_t; 3]) -> R) -> R {
        let operation = fetch!(lt::cublasLtMatmulDescCreate, lt::cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F);
        for (name, (value, size)) in [
            (CUBLASLT_MATMUL_DESC_TRANSA, attribute(&self.transposes[0])),
            (CUBLASLT_MATMUL_DESC_TRANSB, attribute(&self.transposes[1])),
            (CUBLASLT_MATMUL_DESC_A_SCALE_MODE, attribute(&self.scale_modes[0])),
            (CUBLASLT_MATMUL_DESC_B_SCALE_MODE, attribute(&self.scale_modes[1])),
            (CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, attribute(&self.scales[0])),
            (CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, attribute(&self.scales[1])),
            (CUBLASLT_MATMUL_DESC_FAST_ACCUM, attribute(&0i8)),
        ] {
            let set = |size| call!(lt::cublasLtMatmulDescSetAttribute, operation, name, value, size);
            assert_eq!([set(size - 1), set(size)], [CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_SUCCESS]);
        }
        let [m, n, k] = self.sizes.map(|size| size as u64);
        let layouts =
            [(CUDA_R_8F_E4M3, k, m), (CUDA_R_8F_E4M3, k, n), (self.output, m, n)].map(|(datatype, rows, columns)| {
                fetch!(lt::cublasLtMatrixLayoutCreate, datatype, rows, columns, rows as i64)
            });
        let result = work(operation, layouts);
        assert_eq!(layouts.map(|layout| call!(lt::cublasLtMatrixLayoutDestroy, layout)), [CUBLAS_STATUS_SUCCESS; 3]);
        assert_eq!(call!(lt::cublasLtMatmulDescDestroy, operation), CUBLAS_STATUS_SUCCESS);
        result
    }

    #[rustfmt::skip]
    fn run_with(self, algorithm: *const cublasLtMatmulAlgo_t, workspace: u64, size: usize) -> cublasStatus_t {
        let ([a, b, c], alpha, beta) = (self.matrices, attribute(&1.0f32).0, attribute(&self.beta).0);
        self.described(|operation, [a_layout, b_layout, c_layout]| call!(
            lt::cublasLtMatmul, self.handle, operation, alpha, a as _, a_layout, b as _, b_layout,
            beta, c as _, c_layout, c as _, c_layout, algorithm, workspace as _, size, self.device.stream.cast(),
        ))
    }

    pub fn run(self) -> cublasStatus_t {
        self.run_with(ptr::null(), 0, 0)
    }

    fn heuristic(
        self,
        workspace: u64,
        a_alignment: u32,
    ) -> Result<lt::cublasLtMatmulHeuristicResult_t, cublasStatus_t> {
        let preference = fetch!(lt::cublasLtMatmulPreferenceCreate);
        for (name, (value, size)) in [
            (CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, attribute(&workspace)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, attribute(&a_alignment)),
        ] {
            assert_eq!(
                call!(lt::cublasLtMatmulPreferenceSetAttribute, preference, name, value, size),
                CUBLAS_STATUS_SUCCESS
            );
        }
        let (mut result, mut count) = (MaybeUninit::zeroed(), -1);
        let status = self.described(|operation, [a, b, c]| {
            let out = result.as_mut_ptr();
            call!(
                lt::cublasLtMatmulAlgoGetHeuristic,
                self.handle,
                operation,
                a,
                b,
                c,
                c,
                preference,
                1,
                out,
                &mut count
            )
        });
        assert_eq!(call!(lt::cublasLtMatmulPreferenceDestroy, preference), CUBLAS_STATUS_SUCCESS);
        assert_eq!(count, i32::from(status == CUBLAS_STATUS_SUCCESS));
        if count == 1 { Ok(call!(MaybeUninit::assume_init, result)) } else { Err(status) }
    }

    fn first_result(self) -> f32 {
        assert_eq!(self.run(), CUBLAS_STATUS_SUCCESS);
        self.device.download(self.matrices[2], 1)[0]
    }
}

#[test]
fn scaled_products_equal_the_definition() {
    // Two blocks across m and n and three along k, the last of each partial.
    let sizes @ [m, n, k] = [136, 132, 272];
    let pick = |count, seed| -> (Vec<u8>, Vec<f32>) {
        samples(count, seed).iter().map(|sample| CODES[(sample * 8.0 + 16.0) as usize % CODES.len()]).unzip()
    };
    let index = |mode, vector: usize, vectors: usize, depth: usize| match mode {
        SCALAR => 0,
        OUTER_VECTOR => vector,
        VECTOR_128 => depth / 128 * vectors + vector,
        _ => vector / 128 * 4 + depth / 128,
    };
    host("H100").run(|| {
        let device = Device::open(0);
        let ((a_codes, a), (b_codes, b), c) = (pick(m * k, 1), pick(n * k, 2), samples(m * n, 3));
        let [a_scales, b_scales] = [4, 5].map(|seed| samples(3 * m, seed));
        let scales = [device.upload(&a_scales), device.upload(&b_scales)];
        for scale_modes @ [a_mode, b_mode] in
            [[SCALAR; 2], [OUTER_VECTOR; 2], [VECTOR_128; 2], [VECTOR_128, BLOCK_128X128], [BLOCK_128X128, VECTOR_128]]
        {
            let matrices = [device.upload(&a_codes), device.upload(&b_codes), device.upload(&c)];
            let matmul = Matmul { sizes, matrices, scale_modes, scales, beta: 0.5, ..Matmul::tiny(&device) };
            assert_eq!(matmul.run(), CUBLAS_STATUS_SUCCESS);
            for (at, &value) in device.download::<f32>(matrices[2], m * n).iter().enumerate().step_by(7) {
                let (i, j) = (at % m, at / m);
                let term = |p| {
                    a[i * k + p] * a_scales[index(a_mode, i, m, p)] * b[j * k + p] * b_scales[index(b_mode, j, n, p)]
                };
                assert_eq!(value, (0..k).map(term).sum::<f32>() + 0.5 * c[at], "{scale_modes:?} at {i}, {j}");
            }
        }
    });
}

#[test]
fn the_ends_of_e4m3_reach_every_output_type() {
    host("L4").run(|| {
        let device = Device::open(0);
        let tiny = Matmul::tiny(&device);
        // The largest value times the smallest, and 15 ones.
        device.write(tiny.matrices[0], &[0xfeu8]);
        device.write(tiny.matrices[1], &[0x01u8]);
        let expected = [15.0 - 448.0 / 512.0];
        assert_eq!([tiny.first_result()], expected);
        for (output, bits) in [(CUDA_R_16BF, to_bf16(&expected)), (CUDA_R_16F, to_f16(&expected))] {
            assert_eq!(Matmul { output, ..tiny }.run(), CUBLAS_STATUS_SUCCESS);
            assert_eq!(device.download::<u16>(tiny.matrices[2], 1), bits);
        }
        device.write(tiny.matrices[0], &[0x7fu8]);
        assert!(tiny.first_result().is_nan());
    });
}

#[test]
fn each_gpu_has_its_own_scale_modes() {
    host("A10G,L4,H100,B200").run(|| {
        let supported = [0, 1, 2, 3].map(|ordinal| {
            let device = Device::open(ordinal);
            let (tiny, scales) = (Matmul::tiny(&device), [device.upload(&[1.0f32; 8]); 2]);
            [SCALAR, OUTER_VECTOR, VECTOR_128].map(|mode| {
                let matmul = Matmul { scale_modes: [mode; 2], scales, ..tiny };
                let refusal = matmul.heuristic(0, 16).err();
                assert_eq!(matmul.run(), refusal.map_or(CUBLAS_STATUS_SUCCESS, |_| CUBLAS_STATUS_NOT_SUPPORTED));
                refusal.is_none()
            })
        });
        assert_eq!(supported, [[false; 3], [true, false, false], [true; 3], [true, false, false]]);
    });
}

#[test]
fn problems_without_a_kernel_are_refused() {
    host("H100").run(|| {
        let device = Device::open(0);
        let scales = device.upload(&[1.0f32; 16]);
        let tiny = Matmul { scales: [scales; 2], ..Matmul::tiny(&device) };
        let [a, b, c] = tiny.matrices;
        let refused = [
            Matmul { transposes: [0, 0], ..tiny },
            Matmul { sizes: [8, 4, 24], ..tiny },
            Matmul { sizes: [4, 4, 16], output: CUDA_R_16BF, ..tiny },
            Matmul { output: CUDA_R_8F_E4M3, ..tiny },
            Matmul { matrices: [a, b + 8, c], ..tiny },
            Matmul { scale_modes: [SCALAR, OUTER_VECTOR], ..tiny },
            Matmul { scale_modes: [BLOCK_128X128; 2], ..tiny },
            Matmul { scale_modes: [VECTOR_128; 2], sizes: [8, 3, 16], ..tiny },
            Matmul { scale_modes: [VECTOR_128; 2], scales: [scales, scales + 4], ..tiny },
        ];
        assert_eq!(refused.map(Matmul::run), [CUBLAS_STATUS_NOT_SUPPORTED; 9]);
        assert_eq!(
            Matmul { scale_modes: [OUTER_VECTOR; 2], scales: [0; 2], ..tiny }.run(),
            CUBLAS_STATUS_INVALID_VALUE
        );
        assert_eq!(Matmul { handle: null_mut(), ..tiny }.run(), CUBLAS_STATUS_NOT_INITIALIZED);
        assert_eq!(Matmul { sizes: [4, 3, 16], ..tiny }.first_result(), 16.0);
    });
}

#[test]
fn block_scales_must_be_padded() {
    host("H100").prints("the scales of A").run(|| {
        let device = Device::open(0);
        let scales = [device.upload(&[1.0f32]), device.upload(&[1.0f32; 4])];
        Matmul { scale_modes: [BLOCK_128X128, VECTOR_128], scales, ..Matmul::tiny(&device) }.run();
        assert_eq!(device.synchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn an_algorithm_holds_the_caller_to_its_preference() {
    host("L4").run(|| {
        let device = Device::open(0);
        let (tiny, workspace) = (Matmul::tiny(&device), device.allocate(4096));
        let [a, b, c] = tiny.matrices;
        let shifted = Matmul { matrices: [a + 16, b, c], ..tiny };
        let [loose, strict] = [16, 256].map(|alignment| tiny.heuristic(1024, alignment).unwrap());
        assert_eq!((loose.workspaceSize, loose.state), (1024, CUBLAS_STATUS_SUCCESS));
        assert_eq!(shifted.run_with(&loose.algo, workspace, 1024), CUBLAS_STATUS_SUCCESS);
        assert_eq!(shifted.run_with(&strict.algo, workspace, 1024), CUBLAS_STATUS_NOT_SUPPORTED);
        assert_eq!(tiny.run_with(&loose.algo, workspace, 512), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(tiny.run_with(&loose.algo, workspace + 16, 1024), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(tiny.run_with(&call!(mem::zeroed), workspace, 1024), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(tiny.heuristic(0, 8).err(), Some(CUBLAS_STATUS_NOT_SUPPORTED));
    });
}

#[test]
fn only_a_warm_fp8_product_can_be_captured() {
    let report = host("L4").prints("allocating for loading cuBLASLt").report(|| {
        let device = Device::open(0);
        let tiny = Matmul { scales: [device.upload(&[1.0f32]), 0], ..Matmul::tiny(&device) };
        device.begin_capture();
        assert_eq!(tiny.run(), CUBLAS_STATUS_EXECUTION_FAILED);
        assert_eq!(device.end_capture(), Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
        let before = device.free_bytes();
        assert_eq!(tiny.first_result(), 16.0);
        assert_eq!(before - device.free_bytes(), 32 * MIB);
        let graph = device.capture(|| assert_eq!(tiny.run(), CUBLAS_STATUS_SUCCESS));
        device.write(tiny.scales[0], &[2.0f32]);
        device.replay(graph);
        assert_eq!(device.download::<f32>(tiny.matrices[2], 1), [32.0]);
        assert_eq!(call!(lt::cublasLtDestroy, tiny.handle), CUBLAS_STATUS_SUCCESS);
    });
    let Some(report) = report else { return };
    let counters = &report[0]["kernels"]["cublasLtMatmul"];
    let fields = ["launches", "globalReadBytes", "globalWriteBytes"];
    assert_eq!(fields.map(|field| &counters[field]), [2, 2 * (128 + 64 + 4), 2 * 128]);
}

#[test]
fn fp8_can_be_made_wrong_or_slow() {
    host("2xL4").fault("wrong-fp8:0,slow-fp8:1").run(|| {
        assert_eq!(Matmul::tiny(&Device::open(0)).first_result(), 25.0);
        let device = Device::open(1);
        let (tiny, start) = (Matmul::tiny(&device), Instant::now());
        assert_eq!(tiny.first_result(), 16.0);
        assert!(start.elapsed() >= Duration::from_millis(250));
    });
}
