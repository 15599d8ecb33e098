//! What `cuModuleLoadData` refuses.

use cudarc::driver::sys::{self as cu, CUresult, CUresult::*};

use crate::device::{Device, OK, ptx, threads};
use crate::host::host;

fn refuses(gpu: &str, image: &str, status: CUresult, message: &str) {
    host(gpu).prints(message).run(|| {
        let device = Device::open(0);
        let free = device.free_bytes();
        assert_eq!(device.load(image), Err(status), "{image}");
        assert_eq!(device.free_bytes(), free);
    });
}

#[test]
fn what_is_unknown_is_named() {
    for (body, message) in [
        ("frobnicate.u32 %r0, %r1;", "PTX line 10: `frobnicate.u32`: unknown instruction"),
        ("add.cc.u32 %r0, %r1, %r2;", "unknown modifier `.cc`"),
        ("cvt.rz.bf16.f32 %h0, %r1;", "`cvt.rz.bf16.f32`"),
        ("mov.u32 %r5, 1;", "unknown name `%r5`"),
        ("mov.u32 %tid.x, 1;", "`%tid.x` cannot be written"),
        ("bra nowhere;", "unknown label `nowhere`"),
        ("add.u32 %r0, %r1;", "too few operands"),
        ("add.u32 %r0, %r1, %r2, %r3;", "too many operands"),
        ("ld.global.u32 %r0, [tile];", "`tile` is in another space"),
        (".shared .b8 huge[49153]; mov.u32 %r0, huge;", "49153 bytes of static shared memory"),
    ] {
        refuses("A10G", &ptx(body), CUDA_ERROR_INVALID_PTX, message);
    }
}

#[test]
fn the_target_and_the_version_must_suit_the_gpu() {
    refuses("T4", &ptx(""), CUDA_ERROR_INVALID_PTX, "PTX for sm_80 does not run on GPU 0, which is sm_75");
    refuses("B200", &ptx("").replace("sm_80", "sm_90a"), CUDA_ERROR_INVALID_PTX, "PTX for sm_90");
    refuses("A10G", &ptx("").replace("8.8", "10.0"), CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "PTX 10.0");
}

#[test]
fn damaged_ptx_never_causes_a_panic() {
    host("A10G").run(|| {
        let device = Device::open(0);
        let whole = ptx("/* é */ @!%p0 ld.v2.u16 {%h0, %h1}, [%d0+-0x10]; add.f32 %r0, 0f3F800000, 1.5;").into_bytes();
        for cut in 0..whole.len() {
            for image in [whole[..cut].to_vec(), [&whole[..cut], &whole[cut + 1..]].concat()] {
                assert_ne!(device.load(image), Err(CUDA_ERROR_UNKNOWN), "damaged at byte {cut}");
            }
        }
    });
}

#[test]
fn functions_go_with_their_module() {
    host("A10G").prints("no kernel `absent`").run(|| {
        let device = Device::open(0);
        let module = device.load(ptx("")).unwrap();
        let mut kernel = fetch!(cu::cuModuleGetFunction, module, c"test".as_ptr());
        assert_eq!(call!(cu::cuModuleGetFunction, &mut kernel, module, c"absent".as_ptr()), CUDA_ERROR_NOT_FOUND);
        assert_eq!(call!(cu::cuModuleUnload, module), OK);
        assert_eq!(device.launch(kernel, threads(1), &[0]), CUDA_ERROR_INVALID_HANDLE);
    });
}
