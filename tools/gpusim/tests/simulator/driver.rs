//! Contexts, memory and copies.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::{fs, thread};

use cudarc::driver::sys::{self as cu, CUresult::*};

use crate::device::{Device, MIB, OK, ptx, threads};
use crate::host::host;

#[test]
fn calls_need_initialisation_and_a_live_context() {
    host("A10G").run(|| {
        assert_eq!(call!(cu::cuDeviceGetCount, &mut 0), CUDA_ERROR_NOT_INITIALIZED);
        let device = Device::open(0);
        assert_eq!(fetch!(cu::cuCtxGetCurrent), device.context);
        assert_eq!(call!(cu::cuMemAlloc_v2, null_mut(), 4), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(thread::spawn(|| call!(cu::cuMemAlloc_v2, &mut 0, 4)).join().unwrap(), CUDA_ERROR_INVALID_CONTEXT);
        drop(Device::open(0));
        assert_eq!(call!(cu::cuCtxSynchronize), OK);
        drop(device);
        assert_eq!(call!(cu::cuCtxSynchronize), CUDA_ERROR_CONTEXT_IS_DESTROYED);
        assert_eq!(call!(cu::cuDevicePrimaryCtxRelease_v2, 0), CUDA_ERROR_INVALID_CONTEXT);
    });
}

#[test]
fn errors_have_the_drivers_names() {
    host("").run(|| {
        for status in [CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_ILLEGAL_ADDRESS] {
            let mut name = std::ptr::null();
            assert_eq!(call!(cu::cuGetErrorName, status, &mut name), OK);
            assert_eq!(call!(CStr::from_ptr, name).to_string_lossy(), format!("{status:?}"));
            assert_eq!(call!(cu::cuGetErrorString, status, &mut name), OK);
        }
    });
}

#[test]
fn nothing_of_another_gpu_is_accepted() {
    host("2xA10G").run(|| {
        let other = Device::open(0);
        let (memory, module, kernel) =
            (other.allocate(4), other.load(ptx("")).unwrap(), other.kernel(&ptx(""), "test"));
        let device = Device::open(1);
        assert_eq!(other.synchronize(), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(call!(cu::cuStreamDestroy_v2, other.stream), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(call!(cu::cuModuleUnload, module), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(device.launch(kernel, threads(1), &[0]), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(device.write(memory, &[1u32]), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(call!(cu::cuMemFree_v2, memory), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(
            call!(cu::cuMemcpyDtoDAsync_v2, device.allocate(4), memory, 4, device.stream),
            CUDA_ERROR_INVALID_VALUE
        );
    });
}

#[test]
fn copies_are_checked() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let (buffer, stream) = (device.upload(&[1u8, 2, 3, 4, 5, 6]), device.stream);
        assert_eq!(call!(cu::cuMemcpyDtoDAsync_v2, buffer + 4, buffer, 2, stream), OK);
        assert_eq!(call!(cu::cuMemsetD8Async, buffer + 1, 9, 2, stream), OK);
        assert_eq!(device.download::<u8>(buffer, 6), [1, 9, 9, 4, 1, 2]);

        let pinned = fetch!(cu::cuMemHostAlloc, 7, 0);
        assert_eq!(call!(cu::cuMemcpyDtoHAsync_v2, pinned, buffer, 6, stream), OK);
        assert_eq!(call!(cu::cuMemcpyDtoHAsync_v2, pinned, buffer, 7, stream), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(device.write(buffer + 4, &[0u32]), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(call!(cu::cuMemsetD8Async, buffer, 0, 7, stream), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(call!(cu::cuMemcpyDtoDAsync_v2, buffer + 1, buffer, 2, stream), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(call!(cu::cuMemFreeHost, pinned), OK);
        assert_eq!(call!(cu::cuMemFreeHost, pinned), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn memory_runs_out() {
    host("A10G").prints("an allocation needs").run(|| {
        let device = Device::open(0);
        let free = device.free_bytes() / (2 * MIB) * (2 * MIB);
        assert_eq!(call!(cu::cuMemAlloc_v2, &mut 0, usize::MAX), CUDA_ERROR_OUT_OF_MEMORY);
        let everything = device.allocate(free);
        assert_eq!(call!(cu::cuMemAlloc_v2, &mut 0, 2 * MIB), CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(device.load(ptx("")), Err(CUDA_ERROR_OUT_OF_MEMORY));
        assert_eq!(call!(cu::cuMemFree_v2, everything), OK);
        device.allocate(free);
    });
}

#[test]
fn a_cleared_arena_costs_the_host_nothing() {
    host("H200").run(|| {
        let device = Device::open(0);
        let size = 128 << 30;
        let arena = device.allocate(size);
        let (middle, end) = (arena + (5 << 32), arena + size as u64 - 2);
        for address in [arena, middle, end] {
            assert_eq!(device.write(address, &[7u8, 7]), OK);
        }
        assert_eq!(call!(cu::cuMemsetD8Async, arena + 1, 0, size - 2, device.stream), OK);
        assert_eq!([arena, middle, end].map(|address| device.download::<u8>(address, 2)), [[7, 0], [0, 0], [0, 7]]);

        let status = fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
        assert!(peak.trim().parse::<u32>().unwrap() < 100_000, "{peak} KiB");
    });
}
