//! The output of real compilers: NVRTC, found through `LD_LIBRARY_PATH`, and Triton.

use std::ffi::CString;
use std::ptr::{self, null};

use cudarc::driver::sys::CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU;
use cudarc::nvrtc::sys::{self as nvrtc, nvrtcResult::NVRTC_SUCCESS};

use crate::device::{Device, OK, Shape, samples, threads, to_bf16, to_f16};
use crate::host::host;

/// Gives the PTX and the cubin of the sample kernels.
fn compile(sm: u32) -> (String, Vec<u8>) {
    assert!(call!(nvrtc::is_culib_present), "NVRTC is not on LD_LIBRARY_PATH: run `make test`");
    let source = CString::new(include_str!("../cuda/samples.cu")).unwrap();
    let target = CString::new(format!("--gpu-architecture=sm_{sm}")).unwrap();
    let program = fetch!(nvrtc::nvrtcCreateProgram, source.as_ptr(), null(), 0, null(), null());
    assert_eq!(call!(nvrtc::nvrtcCompileProgram, program, 1, &target.as_ptr()), NVRTC_SUCCESS);
    let (mut ptx_size, mut cubin_size) = (0, 0);
    call!(nvrtc::nvrtcGetPTXSize, program, &mut ptx_size);
    call!(nvrtc::nvrtcGetCUBINSize, program, &mut cubin_size);
    let (mut ptx, mut cubin) = (vec![0u8; ptx_size], vec![0u8; cubin_size]);
    call!(nvrtc::nvrtcGetPTX, program, ptx.as_mut_ptr().cast());
    call!(nvrtc::nvrtcGetCUBIN, program, cubin.as_mut_ptr().cast());
    (CString::from_vec_with_nul(ptx).unwrap().into_string().unwrap(), cubin)
}

#[test]
fn nvrtc_output_runs_on_every_architecture() {
    for (gpu, sm) in [("A100-40GB", 80), ("A10G", 86), ("L4", 89), ("H100", 90), ("B200", 100), ("RTX5090", 120)] {
        host(gpu).run(|| {
            let (device, (ptx, cubin)) = (Device::open(0), compile(sm));
            assert_eq!(device.load(cubin), Err(CUDA_ERROR_NO_BINARY_FOR_GPU));
            for check in [functions, integers, softmax, narrow, collatz] {
                check(&device, &ptx);
            }
        });
    }
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f64]) {
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((f64::from(actual) - expected).abs() <= 1e-6 * expected.abs(), "{index}: {actual} is not {expected}");
    }
}

fn functions(device: &Device, ptx: &str) {
    let input: Vec<f32> = (0..70).map(|step| 1e-4 * 1.21f32.powi(step)).collect();
    let out = device.allocate(70 * 8 * 4);
    device.launch(device.kernel(ptx, "functions"), threads(70), &[device.upload(&input), out]);
    let expected = input.iter().map(|&x| f64::from(x)).flat_map(|x| {
        let (decay, root) = ((-x).exp(), x.sqrt());
        [
            decay,
            x.ln(),
            x.ln_1p(),
            1.0 / root,
            root / (1.0 + x),
            decay + (x + 2.0).log2(),
            (x * 65536.0).sin(),
            x * root,
        ]
    });
    assert_close(&device.download(out, 70 * 8), &expected.collect::<Vec<_>>());
}

fn integers(device: &Device, ptx: &str) {
    let input: Vec<u64> = (1..=101u64).map(|n| n.pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    let out = device.allocate(100 * 6 * 8);
    device.launch(device.kernel(ptx, "integers"), threads(100), &[device.upload(&input), out]);
    let expected = input.windows(2).enumerate().flat_map(|(thread, pair)| {
        let (a, b) = (pair[0], pair[1] >> (thread % 60) | 1);
        [
            a / b,
            (a as i64 % b as i64) as u64,
            (a / 1000).wrapping_add((a as i32 / 7) as u64),
            a.rotate_left(13) ^ ((u128::from(a) * u128::from(b)) >> 64) as u64,
            (i64::from((a as i16).min(b as i16)) * i64::from((a >> 8) as u8)) as u64,
            (a.count_ones() + a.trailing_zeros() + 1 + (b as u32).leading_zeros()).into(),
        ]
    });
    assert_eq!(device.download::<u64>(out, 600), expected.collect::<Vec<_>>());
}

fn softmax(device: &Device, ptx: &str) {
    #[repr(C)]
    struct Rows(u64, u64, i32, f32);

    let input = samples(6 * 171, 1);
    let rows = Rows(device.upload(&input), device.allocate(6 * 171 * 4), 171, 2.0);
    let shape = Shape { grid: [3, 2, 1], shared: 171 * 4, ..threads(128) };
    device.launch_with(device.kernel(ptx, "softmax"), shape, &[ptr::from_ref(&rows).cast()]);
    let expected = input.chunks(171).flat_map(|row| {
        let weights = row.iter().rev().map(|&x| f64::from(2.0 * x).exp());
        let sum: f64 = weights.clone().sum();
        weights.map(move |weight| weight / sum)
    });
    assert_close(&device.download(rows.1, input.len()), &expected.collect::<Vec<_>>());
}

fn narrow(device: &Device, ptx: &str) {
    let input: Vec<f32> = samples(128, 2).into_iter().map(f32::sinh).collect();
    let out = device.allocate(256);
    device.launch(device.kernel(ptx, "narrow"), threads(32), &[device.upload(&input), out]);
    let expected = input.chunks(4).flat_map(|four| [to_bf16(&four[..2]), to_f16(&four[2..])].concat());
    assert_eq!(device.download::<u16>(out, 128), expected.collect::<Vec<_>>());
}

fn collatz(device: &Device, ptx: &str) {
    let out = device.allocate(50 * 8 * 4);
    device.launch(device.kernel(ptx, "collatz"), Shape { block: [10, 5, 1], ..threads(1) }, &[out]);
    let expected = (1..=50).map(|mut n: usize| {
        let mut counts = [0; 8];
        while n != 1 {
            counts[n % 8] += 1;
            n = if n % 2 == 1 { 3 * n + 1 } else { n / 2 };
        }
        counts
    });
    assert_eq!(device.download::<[i32; 8]>(out, 50), expected.collect::<Vec<_>>());
}

/// `b_strides` are those of the summed index and of the result's column.
fn triton_product(ptx: &str, encode: fn(&[f32]) -> Vec<u16>, b_strides: (usize, usize)) {
    host("A10G").run(|| {
        let device = Device::open(0);
        let (a, b, c) = (samples(128 * 256, 1), samples(128 * 256, 2), device.allocate(128 * 128 * 4));
        let arguments = [device.upload(&encode(&a)), device.upload(&encode(&b)), c, 0, 0];
        let shape = Shape { grid: [2, 2, 1], shared: 16384, ..threads(128) };
        assert_eq!(device.launch(device.kernel(ptx, "matmul"), shape, &arguments), OK);
        for (index, actual) in device.download::<f32>(c, 128 * 128).into_iter().enumerate() {
            let (row, column) = (index / 128, index % 128);
            let expected: f32 = (0..256).map(|k| a[row * 256 + k] * b[k * b_strides.0 + column * b_strides.1]).sum();
            assert_eq!(actual, expected, "row {row}, column {column}");
        }
    });
}

#[test]
fn triton_multiplies_on_tensor_cores() {
    triton_product(include_str!("../triton/matmul_bf16_nt.ptx"), to_bf16, (1, 256));
    triton_product(include_str!("../triton/matmul_f16_nn.ptx"), to_f16, (128, 1));
}
