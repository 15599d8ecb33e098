//! Work runs only when something waits for it.

use std::ptr::null_mut;

use cudarc::driver::sys::{self as cu, CUresult, CUresult::*};

use crate::device::{Device, INCREMENT, OK, Pinned, ptx, threads};
use crate::host::host;

#[test]
fn a_pinned_download_arrives_when_something_waits() {
    let waits: [fn(&Device) -> CUresult; 4] = [
        Device::synchronize,
        |_| call!(cu::cuCtxSynchronize),
        |device| call!(cu::cuMemFree_v2, device.allocate(4)),
        |_| call!(cu::cuMemFreeHost, Pinned::new(0).pointer()),
    ];
    host("A10G").run(|| {
        let device = Device::open(0);
        for wait in waits {
            let (buffer, pinned) = (device.upload(&[7u32]), Pinned::new(0));
            assert_eq!(pinned.download(&device, buffer), OK);
            device.free_bytes();
            device.upload(&[0u32]);
            assert_eq!(device.on_new_stream(1, Device::synchronize), OK);
            assert_eq!(pinned.get(), 0);
            assert_eq!((wait(&device), pinned.get()), (OK, 7));
        }
    });
}

#[test]
fn an_upload_reads_pinned_memory_late_and_pageable_memory_at_once() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let (buffer, pinned, mut pageable) = (device.allocate(12), Pinned::new(1), [1u32]);
        assert_eq!([pinned.upload(&device, buffer), device.synchronize()], [OK; 2]);
        assert_eq!([pinned.upload(&device, buffer + 4), device.write(buffer + 8, &pageable)], [OK; 2]);
        pinned.set(2);
        std::hint::black_box(&mut pageable)[0] = 2;
        assert_eq!(device.download::<u32>(buffer, 3), [1, 2, 1]);
    });
}

#[test]
fn a_copy_stays_within_its_pinned_buffer() {
    host("A10G").prints("overrun 4 pinned bytes").run(|| {
        let device = Device::open(0);
        let (buffer, pinned) = (device.allocate(8), Pinned::new(0).pointer());
        let upload = |size| call!(cu::cuMemcpyHtoDAsync_v2, buffer, pinned, size, device.stream);
        assert_eq!([4, 5].map(upload), [OK, CUDA_ERROR_INVALID_VALUE]);
    });
}

#[test]
fn an_event_waits_only_for_what_precedes_it() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let (buffer, event) = (device.upload(&[7u32]), fetch!(cu::cuEventCreate, 2));
        let (before, after) = (Pinned::new(0), Pinned::new(0));
        before.download(&device, buffer);
        assert_eq!((call!(cu::cuEventSynchronize, event), before.get()), (OK, 0), "it was never recorded");
        assert_eq!(call!(cu::cuEventRecord, event, device.stream), OK);
        after.download(&device, buffer);
        assert_eq!((call!(cu::cuEventSynchronize, event), before.get(), after.get()), (OK, 7, 0));
        assert_eq!(call!(cu::cuEventDestroy_v2, event), OK);
        assert_eq!(call!(cu::cuEventSynchronize, event), CUDA_ERROR_INVALID_HANDLE);
    });
}

#[test]
fn only_a_blocking_stream_takes_turns_with_the_default_one() {
    for (flags, expected) in [(0, [[0x0101_0101], [0x0101_0102]]), (1, [[0], [0x0101_0101]])] {
        host("A10G").run(|| {
            let device = Device::open(0);
            let (kernel, buffer) = (device.kernel(&ptx(INCREMENT), "test"), device.upload(&[0u32]));
            device.synchronize();
            assert_eq!(call!(cu::cuMemsetD8Async, buffer, 1, 4, null_mut()), OK);
            let seen_by_stream = device.on_new_stream(flags, |other| {
                let seen = other.download::<u32>(buffer, 1);
                other.launch(kernel, threads(1), &[buffer]);
                seen
            });
            assert_eq!(call!(cu::cuStreamSynchronize, null_mut()), OK);
            assert_eq!([seen_by_stream, device.download(buffer, 1)], expected);
        });
    }
}

#[test]
fn a_destroyed_stream_still_does_its_work() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let pinned = Pinned::new(0);
        pinned.download(&device, device.upload(&[7u32]));
        assert_eq!([call!(cu::cuStreamDestroy_v2, device.stream), call!(cu::cuCtxSynchronize)], [OK; 2]);
        assert_eq!(pinned.get(), 7);
    });
}

#[test]
fn unwritten_device_memory_cannot_be_read() {
    type Read = fn(&Device, u64) -> CUresult;
    let reads: [(&str, Read); 3] = [
        ("thread [0, 0, 0], PTX line 10 (`ld.global.u32`)", |device, address| {
            device.launch(device.kernel(&ptx(INCREMENT), "test"), threads(1), &[address])
        }),
        ("a copy to the host", |device, address| Pinned::new(0).download(device, address)),
        ("a copy within the device", |device, address| {
            call!(cu::cuMemcpyDtoDAsync_v2, device.allocate(4), address, 4, device.stream)
        }),
    ];
    for (reader, read) in reads {
        host("A10G").prints(reader).prints("(offset 7 in an allocation of 12 bytes), which was never written").run(
            || {
                let device = Device::open(0);
                // A kernel, a memset and a copy write all but byte 7.
                let buffer = device.allocate(12);
                device.launch(device.kernel(&ptx("st.global.u8 [%pointer], 1;"), "test"), threads(1), &[buffer]);
                call!(cu::cuMemsetD8Async, buffer + 1, 0, 6, device.stream);
                device.write(buffer + 8, &[0u32]);
                assert_eq!([read(&device, buffer), read(&device, buffer + 8), device.synchronize()], [OK; 3]);
                assert_eq!([read(&device, buffer + 4), device.synchronize()], [OK, CUDA_ERROR_ILLEGAL_ADDRESS]);
            },
        );
    }
}
