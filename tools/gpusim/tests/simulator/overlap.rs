//! Kernels that may start before those ahead of them have ended.

use std::ptr::null_mut;

use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{self as cu, CUresult, CUresult::*};

use crate::device::{Device, INCREMENT, OK, ptx};
use crate::host::host;

const WAIT: &str = "griddepcontrol.wait;";

/// Launches two blocks of one thread over a word that starts as 5, and gives the word afterwards.
fn launch(body: &str, id: cu::CUlaunchAttributeID, is_allowed: bool) -> Result<u32, CUresult> {
    let device = Device::open(0);
    let (kernel, mut word) = (device.kernel(&ptx(body), "test"), device.upload(&[5u32; 4]));
    let value = cu::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: is_allowed.into() };
    let mut attribute = cu::CUlaunchAttribute { id, pad: [0; 4], value };
    #[rustfmt::skip]
    let config = cu::CUlaunchConfig {
        gridDimX: 2, gridDimY: 1, gridDimZ: 1, blockDimX: 1, blockDimY: 1, blockDimZ: 1,
        sharedMemBytes: 0, hStream: device.stream, attrs: &raw mut attribute, numAttrs: 1,
    };
    let mut arguments = [(&raw mut word).cast()];
    match [call!(cu::cuLaunchKernelEx, &config, kernel, arguments.as_mut_ptr(), null_mut()), device.synchronize()] {
        [OK, OK] => Ok(device.download(word, 1)[0]),
        [OK, status] | [status, _] => Err(status),
    }
}

fn early(body: &str) -> Result<u32, CUresult> {
    launch(body, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, true)
}

#[test]
fn before_its_wait_a_kernel_may_prefetch_and_read_what_never_changes() {
    host("H100").run(|| {
        let opening = "griddepcontrol.launch_dependents; prefetch.global.L2 [%pointer+4096]; \
                       ld.global.nc.u32 %r1, [%pointer+4];";
        assert_eq!(early(&format!("{opening} {WAIT} {INCREMENT}")), Ok(7));
        assert_eq!(launch(INCREMENT, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, false), Ok(7));
        assert_eq!(launch(INCREMENT, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, true), Err(CUDA_ERROR_NOT_SUPPORTED));
    });
}

#[test]
fn any_other_access_before_the_wait_is_a_race() {
    let in_the_second_block = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 1; @%p0 st.global.u32 [%pointer], 1;";
    for access in ["ld.u32 %r0, [%pointer];", "cp.async.cg.shared.global [tile], [%pointer], 16;", in_the_second_block]
    {
        host("H100")
            .prints("before `griddepcontrol.wait`")
            .run(|| assert_eq!(early(&format!("{access} {WAIT}")), Err(CUDA_ERROR_LAUNCH_FAILED)));
    }
}

#[test]
fn a_kernel_that_never_waits_breaks_the_order_of_the_stream() {
    host("H100").prints("`test` never waits").run(|| assert_eq!(early(""), Err(CUDA_ERROR_LAUNCH_FAILED)));
}
