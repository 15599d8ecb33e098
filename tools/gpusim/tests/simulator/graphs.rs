//! Capture and its rules.

use std::ptr::null_mut;
use std::thread;

use cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use cudarc::driver::sys::{self as cu, CUresult, CUresult::*};

use crate::device::{Device, INCREMENT, OK, Pinned, ptx, threads};
use crate::host::host;

fn begin(device: &Device, mode: CUstreamCaptureMode) -> CUresult {
    call!(cu::cuStreamBeginCapture_v2, device.stream, mode)
}

#[test]
fn a_graph_replays_its_work_on_the_memory_of_the_moment() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let (kernel, buffer) = (device.kernel(&ptx(INCREMENT), "test"), device.allocate(8));
        let (input, output, free) = (Pinned::new(0), Pinned::new(0), device.free_bytes());
        let graph = device.capture(|| {
            input.upload(&device, buffer);
            let mut arguments = [buffer];
            device.launch(kernel, threads(1), &arguments);
            std::hint::black_box(&mut arguments)[0] = 0;
            call!(cu::cuMemcpyDtoDAsync_v2, buffer + 4, buffer, 4, device.stream);
            call!(cu::cuMemsetD8Async, buffer + 5, 1, 1, device.stream);
            output.download(&device, buffer + 4);
        });
        assert_eq!(free - device.free_bytes(), 5 * 4096);
        assert_eq!((device.synchronize(), output.get()), (OK, 0), "capturing runs nothing");
        for value in [10, 20] {
            input.set(value);
            assert_eq!([device.replay(graph), device.synchronize()], [OK; 2]);
            assert_eq!(output.get(), 0x100 + value + 1);
        }
        assert_eq!(call!(cu::cuGraphExecDestroy, graph), OK);
        assert_eq!((device.free_bytes(), device.replay(graph)), (free, CUDA_ERROR_INVALID_HANDLE));
    });
}

#[test]
fn a_prohibited_call_invalidates_the_capture() {
    host("A10G").prints("allocating is not allowed while a stream is being captured").run(|| {
        let device = Device::open(0);
        let (buffer, spare, event) = (device.upload(&[0u32]), device.allocate(4), fetch!(cu::cuEventCreate, 0));
        let (graph, pinned, module) = (device.capture(|| ()), Pinned::new(0), device.load(ptx("")).unwrap());
        let calls: [&dyn Fn() -> CUresult; 12] = [
            &|| device.synchronize(),
            &|| call!(cu::cuCtxSynchronize),
            &|| call!(cu::cuEventSynchronize, event),
            &|| call!(cu::cuMemAlloc_v2, &mut 0, 4),
            &|| call!(cu::cuMemFree_v2, spare),
            &|| call!(cu::cuMemHostAlloc, &mut null_mut(), 4, 0),
            &|| call!(cu::cuMemFreeHost, pinned.pointer()),
            &|| device.write(buffer, &[0u32]),
            &|| call!(cu::cuMemcpyDtoHAsync_v2, [0u32].as_mut_ptr().cast(), buffer, 4, device.stream),
            &|| device.replay(graph),
            &|| call!(cu::cuGraphExecDestroy, graph),
            &|| call!(cu::cuModuleUnload, module),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            assert_eq!(begin(&device, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), OK);
            assert_eq!(call(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "call {index}");
            assert_eq!(call!(cu::cuMemsetD8Async, buffer, 0, 4, device.stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
            assert_eq!(device.end_capture(), Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
            assert_eq!(call(), OK, "call {index}");
        }
    });
}

#[test]
fn the_mode_says_which_threads_may_allocate() {
    host("2xA10G").run(|| {
        let device = Device::open(0);
        let allocates = || call!(cu::cuMemAlloc_v2, &mut 0, 4) == OK;
        let elsewhere = move || {
            let _device = Device::open(1);
            allocates()
        };
        for (mode, there, here) in [
            (CU_STREAM_CAPTURE_MODE_GLOBAL, false, false),
            (CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, true, false),
            (CU_STREAM_CAPTURE_MODE_RELAXED, true, true),
        ] {
            assert_eq!(begin(&device, mode), OK);
            assert_eq!([thread::spawn(elsewhere).join().unwrap(), device.end_capture().is_ok()], [there; 2]);
            assert_eq!(begin(&device, mode), OK);
            assert_eq!([allocates(), device.end_capture().is_ok()], [here; 2]);
        }
    });
}

#[test]
fn a_capture_begins_and_ends_once_on_one_thread() {
    const MODE: CUstreamCaptureMode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    host("A10G").run(|| {
        let device = Device::open(0);
        assert_eq!(call!(cu::cuStreamBeginCapture_v2, null_mut(), MODE), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        assert_eq!(device.end_capture(), Err(CUDA_ERROR_ILLEGAL_STATE));
        assert_eq!([begin(&device, MODE), begin(&device, MODE)], [OK, CUDA_ERROR_ILLEGAL_STATE]);
        let stream = device.stream as usize;
        let stranger = thread::spawn(move || {
            let _device = Device::open(0);
            call!(cu::cuStreamEndCapture, stream as _, &mut null_mut())
        });
        assert_eq!(stranger.join().unwrap(), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    });
}

#[test]
fn the_default_stream_cannot_depend_on_a_capture() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let buffer = device.allocate(4);
        for (flags, status) in [(1, OK), (0, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)] {
            device.on_new_stream(flags, |other| {
                assert_eq!(begin(other, CU_STREAM_CAPTURE_MODE_RELAXED), OK);
                assert_eq!(call!(cu::cuMemsetD8Async, buffer, 0, 4, null_mut()), status);
                assert_eq!(other.end_capture().is_ok(), status == OK);
            });
        }
    });
}

#[test]
fn a_captured_event_cannot_be_waited_for() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let event = fetch!(cu::cuEventCreate, 0);
        let record = || assert_eq!(call!(cu::cuEventRecord, event, device.stream), OK);
        device.capture(record);
        assert_eq!(call!(cu::cuEventSynchronize, event), CUDA_ERROR_CAPTURED_EVENT);
        record();
        assert_eq!(call!(cu::cuEventSynchronize, event), OK);
    });
}

#[test]
fn a_graph_faults_on_what_was_freed() {
    for message in ["are in no allocation", "the pinned buffer was freed", "the module of `test` was unloaded"] {
        host("A10G").prints(message).run(|| {
            let device = Device::open(0);
            let (module, buffer, pinned) = (device.load(ptx(INCREMENT)).unwrap(), device.allocate(4), Pinned::new(0));
            let kernel = fetch!(cu::cuModuleGetFunction, module, c"test".as_ptr());
            let graph = device.capture(|| {
                pinned.upload(&device, buffer);
                device.launch(kernel, threads(1), &[buffer]);
            });
            assert_eq!(device.replay(graph), OK);
            let freed = match message {
                _ if message.contains("pinned") => call!(cu::cuMemFreeHost, pinned.pointer()),
                _ if message.contains("module") => call!(cu::cuModuleUnload, module),
                _ => call!(cu::cuMemFree_v2, buffer),
            };
            assert_eq!([freed, device.synchronize()], [OK; 2], "freeing waits for the launch before it");
            assert_eq!([device.replay(graph), device.synchronize()], [OK, CUDA_ERROR_ILLEGAL_ADDRESS]);
        });
    }
}
