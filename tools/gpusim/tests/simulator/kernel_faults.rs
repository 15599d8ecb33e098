//! Broken kernels and launches, each of which must trip a check.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{self as cu, CUresult, CUresult::*};

use crate::device::{Device, OK, Shape, ptx, threads};
use crate::host::host;

/// Runs `body` on 64 threads, with a buffer of 100 bytes and 32 bytes of dynamic shared memory.
fn trips(body: &str, status: CUresult, message: &str) {
    host("A10G").prints(message).run(|| {
        let device = Device::open(0);
        let (kernel, buffer) = (device.kernel(&ptx(body), "test"), device.upload(&[0u8; 100]));
        assert_eq!(device.launch(kernel, Shape { shared: 32, ..threads(64) }, &[buffer]), OK);
        assert_eq!(device.synchronize(), status, "{body}");
    });
}

#[test]
fn a_fault_names_the_kernel_the_thread_and_the_line() {
    trips(
        "mad.wide.u32 %d0, %thread, 2, %pointer; st.global.u16 [%d0], 1;",
        CUDA_ERROR_ILLEGAL_ADDRESS,
        "GPU 0: kernel `test`, block [0, 0, 0], thread [50, 0, 0], PTX line 10 (`st.global.u16`)",
    );
}

#[test]
fn accesses_stay_in_bounds() {
    for (body, message) in [
        ("ld.global.v2.u32 {%r0, %r1}, [%pointer+96];", "offset 96 from one of 100 bytes"),
        ("ld.global.u8 %r0, [%pointer+-1];", "in no allocation"),
        ("st.shared.u32 [dynamic+32], 1;", "outside the 32 bytes of shared memory"),
        ("mov.u32 %r0, tile; ld.shared.u32 %r0, [%r0+-4];", "outside the 96 bytes of shared memory"),
        ("cvta.local.u64 %d0, frame; st.u32 [%d0+16], 1;", "outside the 16 bytes of local memory"),
        ("cvta.shared.u64 %d0, tile; ld.global.u32 %r0, [%d0];", "in no allocation"),
        ("ld.param.u32 %r0, [pointer+8];", "outside the 8 bytes of param memory"),
        ("cp.async.cg.shared.global [tile], [%pointer+96], 16;", "in no allocation"),
    ] {
        trips(body, CUDA_ERROR_ILLEGAL_ADDRESS, message);
    }
}

#[test]
fn accesses_are_aligned() {
    for (body, bytes) in [
        ("ld.global.v4.f32 {%r0, %r1, %r2, %r3}, [%pointer+8];", 16),
        ("st.shared.u32 [tile+2], 1;", 4),
        ("ld.local.u64 %d0, [frame+4];", 8),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+8];", 16),
    ] {
        trips(body, CUDA_ERROR_MISALIGNED_ADDRESS, &format!("is not aligned to {bytes} bytes"));
    }
}

#[test]
fn bad_control_flow_is_reported() {
    for (body, message) in [
        ("setp.eq.u32 %p0, %thread, 40; @%p0 trap;", "thread [40, 0, 0]"),
        ("setp.lt.u32 %p0, %thread, 8; @%p0 bar.warp.sync -1; bar.sync 0;", "lanes that never arrive"),
        ("setp.lt.u32 %p0, %thread, 8; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "different barriers"),
        ("setp.lt.u32 %p0, %thread, 32; @%p0 bar.sync 0; @!%p0 bar.sync 1;", "different ids"),
        ("setp.lt.u32 %p0, %thread, 8; @%p0 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];", "never arrive"),
    ] {
        trips(body, CUDA_ERROR_LAUNCH_FAILED, message);
    }
    trips("shfl.sync.idx.b32 %r0, 1, 0, 31, 0xffff;", CUDA_ERROR_ILLEGAL_INSTRUCTION, "member mask");
    trips("cp.async.ca.shared.global [tile], [%pointer], 4, 8;", CUDA_ERROR_ILLEGAL_INSTRUCTION, "reads more");
}

#[test]
fn freed_and_foreign_memory_faults_and_the_fault_sticks() {
    host("2xA10G").run(|| {
        let other = Device::open(1);
        let foreign = other.upload(&[0u32]);
        for stale in [false, true] {
            let device = Device::open(0);
            let (kernel, freed) = (device.kernel(&ptx("st.global.u32 [%pointer], 1;"), "test"), device.allocate(4));
            assert_eq!(call!(cu::cuMemFree_v2, freed), OK);
            device.allocate(4);
            assert_eq!(device.launch(kernel, threads(1), &[if stale { freed } else { foreign }]), OK);
            assert_eq!(device.synchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
            assert_eq!(call!(cu::cuMemAlloc_v2, &mut 0, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        call!(cu::cuCtxSetCurrent, other.context);
        assert_eq!(other.download::<u32>(foreign, 1), [0]);
    });
}

#[test]
fn launch_limits_hold() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let with =
            |limit: &str| device.kernel(&ptx("mov.u32 %r0, tile;").replace(") {", &format!(") {limit} {{")), "test");
        let (kernel, one) = (with(""), threads(1));
        assert_eq!(device.launch(kernel, Shape { shared: 48 * 1024 - 64, ..threads(1024) }, &[0]), OK);
        for (kernel, shape) in [
            (kernel, Shape { shared: 48 * 1024 - 63, ..one }),
            (kernel, Shape { block: [32, 33, 1], ..one }),
            (kernel, Shape { block: [1, 1, 65], ..one }),
            (kernel, Shape { grid: [0, 1, 1], ..one }),
            (kernel, Shape { grid: [1, 65536, 1], ..one }),
            (with(".maxntid 128, 1, 1"), threads(129)),
            (with(".reqntid 128"), threads(64)),
        ] {
            assert_eq!(device.launch(kernel, shape, &[0]), CUDA_ERROR_INVALID_VALUE);
        }
        assert_eq!(device.launch_with(kernel, one, &[std::ptr::null()]), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(device.synchronize(), OK);
    });
}

#[test]
fn wrong_result_corrupts_one_gpu() {
    host("2xA10G").fault("wrong-result:1").run(|| {
        for (ordinal, expected) in [(0, 1.0), (1, 1.5)] {
            let device = Device::open(ordinal);
            let out = device.allocate(4);
            device.launch(device.kernel(&ptx("st.global.f32 [%pointer], 1.0;"), "test"), threads(1), &[out]);
            assert_eq!(device.download::<f32>(out, 1), [expected]);
        }
    });
}

#[test]
fn a_hung_gpu_takes_launches_and_never_finishes_them() {
    host("A10G").fault("hang:0:2").run(|| {
        let (progress, steps) = mpsc::channel();
        thread::spawn(move || {
            let device = Device::open(0);
            let kernel = device.kernel(&ptx(""), "test");
            for _ in 0..2 {
                progress.send(device.launch(kernel, threads(1), &[0])).unwrap();
                progress.send(device.synchronize()).unwrap();
            }
        });
        assert_eq!(steps.iter().take(3).collect::<Vec<_>>(), [OK; 3]);
        assert_eq!(steps.recv_timeout(Duration::from_millis(300)), Err(mpsc::RecvTimeoutError::Timeout));
    });
}

#[test]
fn a_busy_gpu_holds_up_no_other() {
    host("2xA10G").run(|| {
        let (starting, started) = mpsc::channel();
        thread::spawn(move || {
            let device = Device::open(0);
            let endless = device.kernel(&ptx("again: bra again;"), "test");
            starting.send(()).unwrap();
            device.launch(endless, threads(1), &[0]);
            device.synchronize();
        });
        started.recv().unwrap();
        thread::sleep(Duration::from_millis(100));
        let device = Device::open(1);
        assert_eq!(device.launch(device.kernel(&ptx(""), "test"), threads(1), &[0]), OK);
        assert_eq!(device.synchronize(), OK);
    });
}
